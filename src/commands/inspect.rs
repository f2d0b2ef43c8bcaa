//! `sluice explain` and `sluice status`, answered by the daemon or from objects read on the spot.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;
use sluice_config::{Inspection, Settings};
use sluice_model::{Changes, Family, Planner};
use tracing::warn;

use super::client;
use crate::commands::output::print_answer;
use crate::serve::inspect::{self as serve, view::View};
use crate::source::Source;
use crate::state::store::Store;

pub(crate) async fn run(settings: &Settings, inspection: Inspection) -> anyhow::Result<()> {
    let Inspection { query, output, pid } = inspection;
    let has_source = !settings.manifests.is_empty()
        || settings.kubeconfig.is_some()
        || settings.master.is_some();
    let view = if has_source { Some(read(settings).await?) } else { None };
    let Some(query) = query else {
        let status = view.map_or_else(|| ask(pid, serve::STATUS), |it| Ok(it.status(None)))?;
        return print_answer(&status, output);
    };
    view.iter().flat_map(|it| &it.problems).for_each(|problem| warn!("{problem}"));
    let answer = view.map_or_else(|| ask(pid, &serve::path(&query)), |it| it.explain(&query))?;
    print_answer(&answer, output)?;
    ensure!(
        answer.no_frontend.is_none(),
        "{} matches no frontend of any Service; check the port and --protocol, or give NAMESPACE/SERVICE",
        query.target
    );
    ensure!(
        !answer.frontends.is_empty(),
        "each matching frontend of Service {} belongs to another Service; change its address or port",
        query.target
    );
    Ok(())
}

fn ask<T: DeserializeOwned>(pid: Option<i32>, path: &str) -> anyhow::Result<T> {
    serde_json::from_str(&client::ask(pid, path)?)
        .context("cannot read the daemon's answer; run the same version of sluice as the daemon")
}

async fn read(settings: &Settings) -> anyhow::Result<View> {
    let store = Store::default();
    Source::open(settings).await?.read_once(&store.writer()).await?;
    let Changes { services, node, service_cidrs, .. } = store.take();
    let mut planner = Planner::new(&settings.routing);
    planner.update(&settings.routing, node.as_ref(), &service_cidrs, services, &mut Vec::new());
    let host = planner.host().clone();
    Ok(View {
        plans: planner.plans().into_iter().map(|(name, it)| (name.clone(), it.clone())).collect(),
        node_addresses: Family::BOTH.iter().filter_map(|&it| host.stacks[it].primary_ip).collect(),
        refused: BTreeMap::new(),
        host: Some(host),
        problems: store.reader().read(|cluster| cluster.problems().cloned().collect()),
        proxy_healthy: true,
    })
}

//! `sluice explain` and `sluice status`, answered by the daemon or from objects that the command reads itself.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use http::StatusCode;
use serde::de::DeserializeOwned;
use sluice_config::{Inspection, Settings};
use sluice_model::Family;
use tracing::warn;

use super::client;
use super::objects::{self, Planned};
use super::output::print_answer;
use crate::serve::inspect::{self as serve, view::View};

pub(crate) async fn run(settings: &Settings, inspection: Inspection) -> anyhow::Result<()> {
    let Inspection { query, output, pid } = inspection;
    let has_source = !settings.manifests.is_empty()
        || settings.kubeconfig.is_some()
        || settings.master.is_some();
    let view = if has_source { Some(read(settings).await?) } else { None };
    let Some(query) = query else {
        let status = match view {
            Some(view) => view.status(None),
            None => ask(pid, serve::STATUS).await?,
        };
        return print_answer(&status, output);
    };
    view.iter().flat_map(|it| &it.problems).for_each(|problem| warn!("{problem}"));
    let answer = match view {
        Some(view) => view.explain(&query)?,
        None => ask(pid, &serve::path(&query)).await?,
    };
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

pub(super) async fn ask<T: DeserializeOwned>(pid: Option<i32>, path: &str) -> anyhow::Result<T> {
    let (code, body) = client::get(pid, path).await?;
    // A 404 carries the explanation of an address that matches no frontend.
    ensure!(matches!(code, StatusCode::OK | StatusCode::NOT_FOUND), "{}", body.trim_end());
    serde_json::from_str(&body)
        .context("cannot read the daemon's answer; run the same version of sluice as the daemon")
}

async fn read(settings: &Settings) -> anyhow::Result<View> {
    // The view finds the conflicts in the plans.
    let Planned { planner, problems, conflicts: _ } = objects::plan(settings).await?;
    let host = planner.host().clone();
    Ok(View {
        plans: planner.plans().into_iter().map(|(name, it)| (name.clone(), it.clone())).collect(),
        node_addresses: Family::BOTH.iter().filter_map(|&it| host.stacks[it].primary_ip).collect(),
        refused: BTreeMap::new(),
        host: Some(host),
        problems,
        proxy_healthy: true,
    })
}

//! Serves `/explain` and `/status` on the control socket.

mod status;
pub(crate) mod view;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use ::http::{StatusCode, Uri};
use anyhow::{Context, Error};
use jiff::Timestamp;
use sluice_config::Query;
use sluice_status::Diagnosis;
use sluice_status::failover::Failover;
use sluice_status::status::{Daemon, PendingDrain};
use tokio::sync::{Mutex, watch};
use tokio::task::spawn_blocking;

use self::view::View;
use crate::http::{self, ConnectInfo, Handler, Request, Response};
use crate::serve::health::NodeProbes;
use crate::state::committed::CommittedReader;
use crate::state::lease::WriteLease;
use crate::state::store::StoreReader;

pub(crate) const STATUS: &str = "/status";
const EXPLAIN: &str = "/explain";

/// Answers from the plans that are in the kernel, and leaves other paths to the probes.
#[derive(Clone)]
pub(crate) struct Inspector {
    pub(crate) probes: NodeProbes,
    pub(crate) store: StoreReader,
    pub(crate) committed: CommittedReader,
    pub(crate) lease: WriteLease,
    pub(crate) addresses: watch::Receiver<BTreeSet<IpAddr>>,
    /// `None` if the drain gate is off.
    pub(crate) pending_drains: Option<watch::Receiver<Vec<PendingDrain>>>,
    /// What keeps failover from ejecting endpoints. `None` if failover is off.
    pub(crate) failover: Option<watch::Receiver<Option<Diagnosis>>>,
    /// An answer may read every plan, so only one is worked out at a time.
    pub(crate) busy: Arc<Mutex<()>>,
}

impl Handler for Inspector {
    async fn answer(&self, request: Request, info: ConnectInfo) -> Response {
        if ![STATUS, EXPLAIN].contains(&request.uri.path()) {
            return self.probes.answer(request, info).await;
        }
        let (this, busy) = (self.clone(), self.busy.clone().lock_owned().await);
        let work = move || {
            let _busy = busy;
            this.body(&request.uri)
        };
        match spawn_blocking(work).await.unwrap_or_else(|crash| Err(crash.into())) {
            Ok((code, body)) => http::json(code, body),
            Err(error) => http::text(StatusCode::BAD_REQUEST, format!("{error:#}\n")),
        }
    }
}

impl Inspector {
    fn body(&self, uri: &Uri) -> anyhow::Result<(StatusCode, String)> {
        let view = self.view();
        if uri.path() == STATUS {
            let status = view.status(Some(self.daemon(&view)));
            return Ok((StatusCode::OK, serde_json::to_string(&status)?));
        }
        let answer = view.explain(&query(uri)?)?;
        let code = if answer.frontends.is_empty() { StatusCode::NOT_FOUND } else { StatusCode::OK };
        Ok((code, serde_json::to_string(&answer)?))
    }

    fn view(&self) -> View {
        let (host, plans, refused) = {
            let state = self.committed.borrow();
            (state.host.clone(), state.plans.clone(), state.refused.clone())
        };
        let problems = self.store.read(|it| it.problems().cloned().collect());
        let node_addresses = self.addresses.borrow().clone();
        let proxy_healthy = self.probes.health.keeps_up();
        View {
            host,
            plans: plans.into_iter().collect(),
            refused,
            problems,
            node_addresses,
            proxy_healthy,
        }
    }

    fn daemon(&self, view: &View) -> Daemon {
        let (last_sync, waiting) = (self.committed.borrow().last_sync, self.store.waiting_since());
        let behind = waiting.into_iter().chain(self.store.stale_since()).min();
        let gates = self.pending_drains.as_ref().map(|it| it.borrow().clone()).unwrap_or_default();
        Daemon {
            in_sync: view.host.is_some() && behind.is_none() && view.refused.is_empty(),
            standing_by: self.lease.is_following(),
            last_sync,
            behind_since: behind.and_then(|it| Timestamp::now().checked_sub(it.elapsed()).ok()),
            refused_services: view.refused.len(),
            refused: view.refused.keys().map(|name| name.as_str().into()).collect(),
            held_gates: gates.len(),
            gates,
            failover: Some(self.failover.as_ref().map_or(Failover::OffForNode, |_| Failover::On)),
            failover_problem: self.failover.as_ref().and_then(|it| it.borrow().clone()),
        }
    }
}

/// The path and query string that request `query`.
pub(crate) fn path(query: &Query) -> String {
    let mut pairs = form_urlencoded::Serializer::new(String::new());
    pairs.append_pair("target", &query.target.to_string());
    pairs.extend_pairs(query.from.map(|it| ("from", it.to_string())));
    pairs.extend_pairs(query.from_port.map(|it| ("fromPort", it.to_string())));
    pairs.extend_pairs(query.protocol.map(|it| ("protocol", it.to_string())));
    format!("{EXPLAIN}?{}", pairs.finish())
}

fn query(uri: &Uri) -> anyhow::Result<Query> {
    let pairs: HashMap<_, _> =
        form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).collect();
    let protocol = pairs.get("protocol").map(|it| Query::parse_protocol(it));
    Ok(Query {
        target: pairs.get("target").context("no target")?.parse().map_err(Error::msg)?,
        from: pairs.get("from").map(|it| it.parse()).transpose()?,
        from_port: pairs.get("fromPort").map(|it| it.parse()).transpose()?,
        protocol: protocol.transpose().map_err(Error::msg)?,
    })
}

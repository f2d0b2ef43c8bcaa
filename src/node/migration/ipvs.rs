//! Drains and removes what a kube-proxy in the ipvs mode has left.
//!
//! IPVS translates every packet of a connection, and sees only packets for the node's own
//! addresses. A connection therefore needs its virtual server and its address until it ends:
//!
//! 1. When kube-proxy has stopped, local routes replace `kube-ipvs0` ([`addresses`]).
//! 2. When our rules are in force, the [`canary`] is placed, the virtual servers stop taking new
//!    connections, and the [`chains`] stop dropping and masquerading.
//! 3. Each virtual server and each route goes when no connection needs it, and the chains and the
//!    [`sets`] go last.
//!
//! Every step reads its state from the kernel, so sluice can restart at any point. kube-proxy adds
//! `kube-ipvs0` in each sync, so the link serves as kube-proxy's own canary does in the
//! [`iptables`](super::iptables) mode: if it exists without the marker, a kube-proxy has come after us.

pub(crate) mod addresses;
pub(crate) mod canary;
mod chains;
mod owner;
mod sets;
mod sockets;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use sluice_config::{Mode, Settings};
use sluice_model::{Backoff, Destination, Family, MarkBit, Name, Plan, Protocol};
use sluice_netfilter::ipvs::{self, VirtualServer};
use sluice_netfilter::nft::{Connection, Operation};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use self::addresses::{LINK, Route};
pub(crate) use self::chains::NODE_PORT;
use self::owner::Evidence;
use super::iptables::marker;
use super::{CLEANUP, PAUSE};
use crate::node::nftables;
use crate::state::committed::{Committed, CommittedReader};
use crate::state::lease::WriteLease;

/// Between two looks at the connections, which can last for months.
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// Other programs that write to iptables can make a round fail.
const FAILURES_TO_WARN: usize = 5;

/// Notes that `kube-ipvs0` is older than sluice.
pub(super) fn note_predecessor(family: Family) -> anyhow::Result<()> {
    if addresses::has_link()? && chains::exist(family)? {
        nftables::commit(&mut Connection::open()?, &[(marker(family), Operation::AddTable)])?;
    }
    Ok(())
}

/// Notes that the kube-proxy that came before us has stopped. IPVS goes on routing. Call it while
/// the marker still exists.
pub(super) fn note_stop(family: Family) -> anyhow::Result<()> {
    if Connection::open()?.table_handle(marker(family))?.is_some() && chains::exist(family)? {
        addresses::replace_link()?;
    }
    Ok(())
}

/// What is left of the ipvs mode, apart from its chains and its link.
pub(crate) struct Remains {
    pub(crate) servers: Vec<VirtualServer>,
    pub(crate) routes: Vec<Route>,
}

impl Remains {
    /// `None` if there is no trace of the ipvs mode. No kernel module is loaded in that case.
    pub(crate) fn find(families: &[Family], excluded: &[IpNet]) -> anyhow::Result<Option<Self>> {
        let routes = addresses::routes()?;
        let mut is_found = !routes.is_empty();
        for &family in families {
            is_found = is_found || chains::exist(family)?;
        }
        if !is_found {
            return Ok(None);
        }
        let mut addresses = addresses::bound()?;
        addresses.extend(routes.iter().map(|it| it.address));
        let evidence = Evidence { frontends: sets::frontends()?, addresses, excluded };
        let all = ipvs::Connection::open()?.map(|mut it| it.virtual_servers()).transpose()?;
        let servers = all.into_iter().flatten().filter(|&it| evidence.owns(it)).collect();
        Ok(Some(Self { servers, routes }))
    }
}

/// Steps 2 and 3.
pub(super) struct Drain {
    families: Vec<Family>,
    /// Where other programs have their virtual servers.
    excluded: Vec<IpNet>,
    /// Whether the node needs the [`canary`] even with nothing to drain, as after a reboot.
    is_ipvs_mode: bool,
    masquerade_bit: MarkBit,
    has_begun: bool,
    has_met_successor: bool,
    /// The Services that have UDP or SCTP flows in IPVS, which must end with their frontend.
    watched: Vec<NamedPlan>,
}

impl Drain {
    pub(super) fn new(families: Vec<Family>, settings: &Settings) -> Self {
        Self {
            families,
            excluded: settings.ipvs_exclude_cidrs.clone(),
            is_ipvs_mode: settings.mode == Mode::Ipvs,
            masquerade_bit: settings.routing.masquerade_bit,
            has_begun: false,
            has_met_successor: false,
            watched: Vec::new(),
        }
    }

    /// Returns when nothing is left to do. Call it once kube-proxy has stopped.
    pub(super) async fn run(mut self, lease: WriteLease, mut committed: CommittedReader) {
        let (mut pause, mut failures) = (Backoff::new(PAUSE, LONGEST_PAUSE), 0);
        loop {
            // A hand-over waits for the permit, so it is held for one round only.
            if let Some(permit) = lease.permit().filter(|_| committed.borrow().is_written) {
                let plans = Vec::from_iter(committed.borrow().plans.clone());
                let round = spawn_blocking(move || {
                    let _permit = permit;
                    (self.round(&plans), self)
                });
                let Ok((outcome, drain)) = round.await else { return };
                self = drain;
                failures = if outcome.is_ok() { 0 } else { failures + 1 };
                match outcome {
                    Ok(Progress::Finished) => return,
                    Err(error) if failures == FAILURES_TO_WARN => warn!(
                        "cannot remove what kube-proxy's ipvs mode has left, and will try again: \
                         {error:#}"
                    ),
                    Ok(Progress::Waiting) | Err(_) => {}
                }
            }
            sleep(PAUSE).await;
            _ = timeout(pause.fail(), committed.wait_for(|it| self.has_changed(it))).await;
        }
    }

    fn has_changed(&self, committed: &Committed) -> bool {
        self.watched.iter().any(|(name, old)| {
            committed.plans.get(name).is_none_or(|new| !Arc::ptr_eq(&new.service, &old.service))
        })
    }

    fn round(&mut self, plans: &[NamedPlan]) -> anyhow::Result<Progress> {
        self.watched.clear();
        let remains = Remains::find(&self.families, &self.excluded)?;
        let has_successor = addresses::has_link()?;
        let is_first = !self.has_begun && !has_successor;
        if is_first && (self.is_ipvs_mode || remains.is_some()) {
            self.families.iter().try_for_each(|&it| canary::place(it, self.masquerade_bit))?;
        }
        let Some(Remains { mut servers, routes }) = remains else { return Ok(Progress::Finished) };
        let frontends = frontends(plans);
        if has_successor && !std::mem::replace(&mut self.has_met_successor, true) {
            warn!(
                "{LINK} and kube-proxy's virtual servers may be newer than sluice's rules, so they \
                 stay; to go back to kube-proxy, stop sluice; otherwise, {CLEANUP}"
            );
        }
        if !has_successor {
            servers = self.retire(servers, &frontends)?;
        }
        if is_first {
            self.families.iter().try_for_each(|&family| chains::remove_service_rules(family))?;
            self.has_begun = true;
            info!(
                "kube-proxy's ipvs mode takes no more connections; {} virtual servers stay until \
                 their connections end",
                servers.len()
            );
        }
        if release(&routes, &servers, &frontends)? > 0 || !has_successor && !servers.is_empty() {
            return Ok(Progress::Waiting);
        }
        if !has_successor {
            self.families.iter().try_for_each(|&family| chains::remove_guard(family))?;
            sets::remove()?;
            self.families.iter().try_for_each(|&family| chains::remove_last(family))?;
            info!("removed what kube-proxy left behind in the ipvs mode");
        }
        Ok(Progress::Finished)
    }

    /// Deletes the virtual servers that no connection needs, and returns the others.
    ///
    /// They lose their scheduler and not their weights, because kube-proxy restores a scheduler in
    /// every sync but a weight only in its first.
    fn retire(
        &mut self,
        servers: Vec<VirtualServer>,
        frontends: &Frontends<'_>,
    ) -> anyhow::Result<Vec<VirtualServer>> {
        let Some(mut ipvs) = ipvs::Connection::open()? else { return Ok(servers) };
        let mut kept = Vec::new();
        for server in servers {
            // As in conntrack, only TCP outlasts its frontend.
            let is_tcp = server.protocol == Protocol::Tcp.number();
            let service = service_of(server, frontends).filter(|_| !is_tcp);
            if server.is_scheduling {
                ipvs.stop_scheduling(server)?;
            }
            if (is_tcp || service.is_some()) && ipvs.has_connections(server)? {
                self.watched.extend(service.cloned());
                kept.push(server);
            } else {
                ipvs.delete(server)?;
            }
        }
        Ok(kept)
    }
}

enum Progress {
    Waiting,
    Finished,
}

type NamedPlan = (Name, Arc<Plan>);
type Frontends<'a> = HashMap<Destination, &'a NamedPlan>;

fn frontends(plans: &[NamedPlan]) -> Frontends<'_> {
    let mut all = HashMap::new();
    for (plan, family) in plans.iter().flat_map(|it| Family::BOTH.map(|family| (it, family))) {
        all.extend(plan.1.frontends(family).map(|(it, _)| (it.destination, plan)));
    }
    all
}

fn service_of<'a>(server: VirtualServer, frontends: &Frontends<'a>) -> Option<&'a NamedPlan> {
    let (address, port) = (server.address.ip(), server.address.port());
    let protocol = Protocol::from_number(server.protocol)?;
    let node_port = Destination::node_port(Family::of(address), protocol, port);
    frontends.get(&Destination::new(address, protocol, port)).or(frontends.get(&node_port)).copied()
}

/// Deletes the routes that nothing needs, and returns the number of the others.
fn release(
    routes: &[Route],
    servers: &[VirtualServer],
    frontends: &Frontends<'_>,
) -> anyhow::Result<usize> {
    if routes.is_empty() {
        return Ok(0);
    }
    let bound_again = addresses::bound()?;
    let routed = HashSet::<IpAddr>::from_iter(frontends.keys().map(|it| it.address));
    let mut in_use = sockets::sources()?;
    in_use.extend(servers.iter().map(|it| it.address.ip()));
    let (mut unused, mut replaced) = (Vec::new(), Vec::new());
    for &Route { address, source } in routes {
        let is_only_route = source.is_none() && routed.contains(&address);
        if bound_again.contains(&address) {
            replaced.push(address);
        } else if !in_use.contains(&address) && !is_only_route {
            unused.push(address);
        }
    }
    addresses::delete_routes(unused.iter().chain(&replaced).copied())?;
    sets::forget_addresses(&unused)?;
    Ok(routes.len() - unused.len() - replaced.len())
}

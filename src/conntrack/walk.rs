//! One walk of the kernel's conntrack table, and what it does to the flows that it finds.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use nix::time::ClockId;
use sluice_model::{
    Backend, Destination, Family, Flow, PerFamily, Protocol, RemovedEndpoints, StaleFlows,
    UnlistedEndpoints,
};
use sluice_netfilter::Error;
use sluice_netfilter::conntrack::{self, Connection, Filter};
use sluice_rules::DEAD_FLOW_MARK;

use super::unlisted::{Found, can_hang};

/// What a walk does, and where it counts the flows that it has done it to.
pub(super) enum Action<'a> {
    /// Deletes stale flows. It can [collect](Self::Collect) among the others on its way.
    Delete(&'a mut PerFamily<u64>, Option<&'a mut Found>),
    /// Marks the connections to endpoints that were removed by then, so that the rules reset them.
    ///
    /// Deleting the entry would not do. The next packet might be dropped, leave the node
    /// untranslated, or count as invalid, and its sender would go on waiting.
    Mark(Instant, &'a mut usize),
    /// Collects the connections to endpoints that their Service does not list.
    Collect(&'a mut Found),
    /// Counts the open connections to each port of these addresses.
    Count(&'a mut HashMap<IpAddr, BTreeMap<u16, usize>>),
}

/// What the commits so far say about flows.
#[derive(Default)]
pub(super) struct Criteria {
    pub(super) stale: StaleFlows,
    pub(super) removed: RemovedEndpoints,
    pub(super) unlisted: UnlistedEndpoints,
}

/// Applies `action` to each flow that `filter` admits and `criteria` select, on a node with the
/// addresses `own`. Before it changes a flow it calls `update`, since a later commit may have
/// brought the flow's endpoint back.
pub(super) fn walk(
    filter: Filter,
    action: &mut Action<'_>,
    own: &BTreeSet<IpAddr>,
    criteria: &mut Criteria,
    mut update: impl FnMut(&mut Criteria),
) -> Result<(), Error> {
    let is_stale =
        |it: &Criteria, flow: &_| describe(flow).is_some_and(|flow| it.stale.is_stale(&flow, own));
    let is_dead = |it: &Criteria, flow: &_, by| {
        describe(flow).is_some_and(|flow| it.removed.is_dead(&flow, own, by))
    };
    let is_unlisted = |it: &Criteria, flow: &_| {
        describe(flow).is_some_and(|flow| it.unlisted.is_unlisted(&flow, own))
    };
    let mut editor = Connection::open()?;
    Connection::open()?.list(filter, |flow| {
        match &mut *action {
            Action::Delete(deleted, _) if is_stale(criteria, flow) => {
                update(criteria);
                // Its handshake may have completed since it was listed.
                let flow = if flow.answered { Some(flow.clone()) } else { editor.refresh(flow)? };
                if let Some(flow) = flow.filter(|flow| is_stale(criteria, flow)) {
                    deleted[Family::of(flow.destination.ip())] += u64::from(editor.delete(&flow)?);
                }
            }
            Action::Mark(by, marked) if flow.open && is_dead(criteria, flow, *by) => {
                update(criteria);
                if is_dead(criteria, flow, *by) {
                    **marked += usize::from(editor.mark(flow, DEAD_FLOW_MARK)?);
                }
            }
            Action::Collect(found) | Action::Delete(_, Some(found))
                if can_hang(flow) && is_unlisted(criteria, flow) =>
            {
                found.add(flow)
            }
            Action::Count(counts) if flow.open => {
                let Backend { address, port } = backend(flow);
                counts.entry(address).and_modify(|it| *it.entry(port).or_default() += 1);
            }
            _ => {}
        }
        Ok(())
    })
}

/// This thread's, which includes the kernel's walk of the table.
pub(super) fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

pub(super) fn describe(flow: &conntrack::Flow) -> Option<Flow> {
    let (protocol, to) = (Protocol::from_number(flow.protocol)?, flow.destination);
    Some(Flow {
        client: flow.source.ip(),
        destination: Destination::new(to.ip(), protocol, to.port()),
        backend: backend(flow),
        answered: flow.answered,
    })
}

/// Replies come from the endpoint, whether this node translated the flow, another did, or none.
pub(super) fn backend(flow: &conntrack::Flow) -> Backend {
    Backend { address: flow.reply_source.ip(), port: flow.reply_source.port() }
}

#[cfg(test)]
mod tests {
    use sluice_lab::{Family::V4, Lab, POD_PORT};

    use super::*;

    /// This is how an offloaded entry is deleted on kernels that refuse the plain request.
    #[test]
    fn an_entry_can_be_ended_by_its_timeout() {
        let lab = Lab::new();
        let (node, pod) = (&lab.nodes[0], lab.nodes[0].pod("pod"));
        node.nft("table ip t { chain c { type filter hook output priority 0; ct state new; }; }");
        let to = pod.at(V4, POD_PORT);
        let mut client = node.connect(sluice_lab::Protocol::Udp, to).unwrap();
        assert_eq!(client.exchange().pod(), Some("pod"));
        let from = client.socket().local_addr().unwrap().as_socket().unwrap();

        let mut conntrack = node.netns().run(Connection::open).unwrap();
        let flow = conntrack.find(Protocol::Udp.number(), from, to).unwrap().unwrap();
        assert!(conntrack.expire(&flow).unwrap());
        assert!(conntrack.find(Protocol::Udp.number(), from, to).unwrap().is_none());
        assert!(!conntrack.expire(&flow).unwrap());
    }
}

//! The addresses of this node's interfaces, followed live.
//!
//! The kernel's notices only prompt a new dump. Their content is not used, so neither their order
//! nor their loss matters: an overflow of the socket is one more notice.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::MulticastGroup;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, warn};

/// Lets a burst of changes share a dump.
const PAUSE: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(5);

/// Every address of every interface, kept up to date for as long as a receiver lives.
pub(crate) async fn follow() -> anyhow::Result<watch::Receiver<BTreeSet<IpAddr>>> {
    let first = dump().await.context("cannot list the node's addresses over netlink")?;
    let (addresses, receiver) = watch::channel(first);
    tokio::spawn(async move {
        loop {
            tokio::select! {
                () = addresses.closed() => return,
                Err(error) = track(&addresses) => {
                    warn!("cannot follow the node's addresses, and will try again: {error:#}");
                }
            }
            sleep(RETRY).await;
        }
    });
    Ok(receiver)
}

/// Whether what comes from `ip` comes from the node itself.
pub(crate) fn is_own(addresses: &watch::Receiver<BTreeSet<IpAddr>>, ip: IpAddr) -> bool {
    ip.is_loopback() || addresses.borrow().contains(&ip)
}

/// Subscribes before it dumps, so that no change falls between the two.
async fn track(addresses: &watch::Sender<BTreeSet<IpAddr>>) -> anyhow::Result<()> {
    let groups = [MulticastGroup::Ipv4Ifaddr, MulticastGroup::Ipv6Ifaddr];
    let (connection, _handle, mut notices) = rtnetlink::new_multicast_connection(&groups)?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    loop {
        while let Some(Some(_)) = notices.next().now_or_never() {}
        let mut current = dump().await?;
        // A dump that races with a change can skip an address that stays.
        if !current.is_superset(&addresses.borrow()) {
            current.extend(dump().await?);
        }
        if current != *addresses.borrow() {
            debug!(addresses = ?current, "the node's addresses changed");
            addresses.send_replace(current);
        }
        sleep(PAUSE).await;
        if notices.next().await.is_none() {
            bail!("the netlink socket failed");
        }
    }
}

async fn dump() -> anyhow::Result<BTreeSet<IpAddr>> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    let messages = handle.address().get().execute();
    let addresses = messages.try_filter_map(async |message| Ok(own_address(&message)));
    tokio::select! {
        // When the socket fails, the messages just end: that must not pass for a whole list.
        biased;
        () = connection => bail!("the netlink socket failed"),
        addresses = addresses.try_collect() => Ok(addresses?),
    }
}

/// On a point-to-point link `Address` is the peer's and `Local` ours. IPv6 omits `Local` elsewhere.
fn own_address(message: &AddressMessage) -> Option<IpAddr> {
    let mut address = None;
    for attribute in &message.attributes {
        match *attribute {
            AddressAttribute::Local(local) => return Some(local),
            AddressAttribute::Address(other) => address = Some(other),
            _ => {}
        }
    }
    address
}

#[cfg(test)]
mod tests {
    use sluice_lab::{Family, Lab, tool, wait_for_eq};
    use tokio::runtime::Builder;
    use tokio::time::timeout;

    use super::*;

    #[test]
    fn follows_changes_even_when_notices_overflow() {
        let lab = Lab::new();
        let node = &lab.nodes[0];
        let ip = |script: &str| {
            let mut command = tool("ip");
            command.args(["-batch", "-"]);
            node.run(command, script).success();
        };
        // Nothing reads the notices between two calls of `block_on`.
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let mut addresses = node.netns().run(|| runtime.block_on(follow())).unwrap();
        let first = addresses.borrow().clone();
        assert!(Family::ALL.iter().all(|&family| first.contains(&node.ip(family))));
        let mut added = || {
            let change = async { timeout(PAUSE, addresses.changed()).await.is_ok() };
            node.netns().run(|| runtime.block_on(change));
            let addresses = addresses.borrow();
            addresses.difference(&first).filter(|ip| ip.is_ipv4()).copied().collect::<Vec<_>>()
        };

        ip("address add 192.0.2.1 peer 192.0.2.2 dev lo");
        wait_for_eq("the new addresses", &mut added, [IpAddr::from([192, 0, 2, 1])]);

        let many: Vec<_> = (0..2000).map(|n| IpAddr::V4((0x0a01_0000 + n).into())).collect();
        ip(&many.iter().map(|ip| format!("address add {ip} dev lo\n")).collect::<String>());
        ip("address del 192.0.2.1 peer 192.0.2.2 dev lo");
        wait_for_eq("the new addresses", &mut added, many);
    }
}

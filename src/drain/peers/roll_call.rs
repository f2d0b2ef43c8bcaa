//! Asks each peer once, for `sluice doctor`.

use std::net::{IpAddr, SocketAddr};

use futures_util::{StreamExt, stream};
use sluice_model::Name;

use super::nodes::{Nodes, Status};
use super::{Directory, FAN_OUT, Peers, fetch, protocol};

impl Peers {
    /// How many other nodes there are, and those that would hold a hook up, each with the reason.
    pub(crate) async fn call_roll(
        client: kube::Client,
        service: &Name,
        port: u16,
        own: &str,
    ) -> anyhow::Result<(usize, Vec<String>)> {
        let directory = Directory::read_once(client.clone(), service, own).await?;
        anyhow::ensure!(
            directory.is_known(),
            "the Service {service} has no endpoints; give --drain-peers the headless Service that \
             selects sluice's pods"
        );
        let (client, nodes) = (&client, &Nodes::default());
        let calls = stream::iter(directory.present()).map(|(node, addresses)| async move {
            let error = call(&node, &addresses, port).await.err()?;
            let counts = nodes.look_up(client, &node).await == Status::Counts;
            counts.then(|| format!("{node} ({error})"))
        });
        let answers: Vec<_> = calls.buffered(FAN_OUT).collect().await;
        Ok((answers.len(), answers.into_iter().flatten().collect()))
    }
}

/// One address that answers is enough, as it is for the gate.
async fn call(node: &str, addresses: &[IpAddr], port: u16) -> anyhow::Result<()> {
    let mut result = Ok(());
    for &address in addresses {
        result = fetch(SocketAddr::new(address, port), protocol::PATH, node).await.map(drop);
        if result.is_ok() {
            break;
        }
    }
    result
}

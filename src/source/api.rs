//! Objects from an API server: a list and then a watch of each kind, all kinds at once.
//!
//! kube supplies the client. Its watcher is not used, because that
//! builds whole objects, fails a list over one bad item, and can wait for ever on a silent server.

mod connect;
mod failure;
mod gzip;
mod kubeconfig;
mod objects;
mod peer_slices;
mod plugin;
mod proxy;
mod reflector;
mod renewal;
mod request;
mod retry;
mod step;
mod tls;
mod token;
mod transport;

use std::convert::Infallible;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Context;
use sluice_drain::PeerUpdate;
use sluice_model::{Kind, Name};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::warn;

use crate::state::progress::Progress;
use crate::state::store::{StoreReader, StoreWriter};
use crate::telemetry::metrics::Metrics;

const STALE_WARNING_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct ApiSource {
    client: kube::Client,
    /// The server's URL, for messages.
    server: Arc<str>,
    node_name: Arc<str>,
    /// False if the kubeconfig says `disable-compression`.
    compresses_lists: bool,
}

impl ApiSource {
    /// Async because the client spawns its worker on the current runtime.
    pub(super) async fn connect(
        kubeconfig: Option<&Path>,
        master: Option<&http::Uri>,
        node_name: &str,
    ) -> anyhow::Result<Self> {
        let config = connect::configure(kubeconfig, master)?;
        let server = config.cluster_url.to_string().into();
        let compresses_lists = !config.disable_compression;
        let client = renewal::client(config, kubeconfig)?;
        Ok(Self { client, server, node_name: node_name.into(), compresses_lists })
    }

    pub(super) fn count_requests(&mut self, metrics: &Arc<Metrics>) {
        self.client = metrics.count_requests(self.client(), &self.server);
    }

    pub(crate) fn client(&self) -> kube::Client {
        self.client.clone()
    }

    pub(super) async fn read_once(self, store: &StoreWriter) -> anyhow::Result<()> {
        let progress = Progress::new(store.reader(), true);
        let list = |kind| tokio::spawn(objects::reflector(&self, kind, store, &progress).once());
        // In order, so that the same fault always gives the same message.
        for list in Kind::ALL.map(list).map(tokio_util::task::AbortOnDropHandle::new) {
            list.await??;
        }
        Ok(())
    }

    pub(super) async fn follow(
        self,
        store: StoreWriter,
        progress: Progress,
    ) -> anyhow::Result<Infallible> {
        let mut tasks = JoinSet::new();
        for kind in Kind::ALL {
            let reflector = objects::reflector(&self, kind, &store, &progress);
            tasks.spawn(reflector.run(Some(progress.clone())));
        }
        tasks.spawn(warn_while_stale(store.reader()));
        let ended = tasks.join_next().await.context("nothing is watched")?;
        ended.context("a watch has crashed")
    }

    /// Lists the slices of the `--drain-peers` Service, and does not retry.
    pub(crate) async fn read_peers(&self, service: &Name) -> anyhow::Result<PeerUpdate> {
        let (sender, updates) = mpsc::channel();
        peer_slices::reflector(self, service, move |it| _ = sender.send(it)).once().await?;
        Ok(updates.try_recv()?)
    }

    /// Follows the slices of the `--drain-peers` Service until the process ends.
    pub(crate) fn follow_peers(&self, service: &Name, emit: impl Fn(PeerUpdate) + Send + 'static) {
        tokio::spawn(peer_slices::reflector(self, service, emit).run(None));
    }
}

/// Each failure is logged once, so without this a long outage would leave the log quiet.
async fn warn_while_stale(store: StoreReader) -> Infallible {
    loop {
        sleep(STALE_WARNING_INTERVAL).await;
        let stale = store.stale_since().map(|since| since.elapsed()).unwrap_or_default();
        if stale >= STALE_WARNING_INTERVAL {
            warn!("the rules may be stale: the API server has not been followed for {stale:.0?}");
        }
    }
}

#[cfg(test)]
mod tests;

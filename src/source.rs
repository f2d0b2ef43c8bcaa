//! Where the objects come from: an API server, or manifests.

mod api;
pub(crate) mod files;
mod manifests;

use std::convert::Infallible;
use std::sync::Arc;

use sluice_config::Settings;

pub(crate) use self::api::ApiSource;
use self::manifests::ManifestSource;
use crate::state::progress::Progress;
use crate::state::store::StoreWriter;
use crate::telemetry::metrics::Metrics;

/// Fills the store and keeps it current.
pub(crate) enum Source {
    Api(ApiSource),
    Manifests(ManifestSource),
}

impl Source {
    /// The manifests if there are any, else the cluster that the kubeconfig names, else the one
    /// that this pod is in. Nothing is read or sent yet.
    pub(crate) async fn open(settings: &Settings) -> anyhow::Result<Self> {
        let Settings { manifests, kubeconfig, master, node_name, .. } = settings;
        if manifests.is_empty() {
            ApiSource::connect(kubeconfig.as_deref(), master.as_ref(), node_name)
                .await
                .map(Self::Api)
        } else {
            ManifestSource::new(manifests, node_name).map(Self::Manifests)
        }
    }

    /// One complete read. Errors are returned, not retried.
    pub(crate) async fn read_once(self, store: &StoreWriter) -> anyhow::Result<()> {
        match self {
            Self::Api(source) => source.read_once(store).await,
            Self::Manifests(source) => source.read_once(store.clone()).await,
        }
    }

    /// Reads, then follows changes until it is dropped. It returns only a fatal error, such as a
    /// broken manifest at start-up.
    pub(crate) async fn follow(
        self,
        store: StoreWriter,
        progress: Progress,
    ) -> anyhow::Result<Infallible> {
        match self {
            Self::Api(source) => source.follow(store, progress).await,
            Self::Manifests(source) => source.follow(store).await,
        }
    }

    /// Has `metrics` count the requests to the API server.
    pub(crate) fn count_requests(&mut self, metrics: &Arc<Metrics>) {
        if let Self::Api(source) = self {
            source.count_requests(metrics);
        }
    }

    pub(crate) fn api(&self) -> Option<&ApiSource> {
        match self {
            Self::Api(source) => Some(source),
            Self::Manifests(_) => None,
        }
    }

    /// The connection to the API server, if there is one. It does not retry by itself.
    pub(crate) fn client(&self) -> Option<kube::Client> {
        self.api().map(ApiSource::client)
    }
}

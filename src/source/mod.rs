//! Where the objects come from: an API server, or manifests.

mod api;
mod manifests;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::api::ApiSource;
use self::manifests::ManifestSource;
use crate::inbox::Inbox;

/// Fills the [`Inbox`] and keeps it current.
pub(crate) enum Source {
    Api(ApiSource),
    Manifests(ManifestSource),
}

impl Source {
    /// The cluster that `kubeconfig` names, or else the one that this pod is in. `master` replaces
    /// the server's URL. Nothing is sent yet.
    pub(crate) async fn api(
        kubeconfig: Option<&Path>,
        master: Option<&http::Uri>,
        node_name: &str,
    ) -> anyhow::Result<Self> {
        ApiSource::connect(kubeconfig, master, node_name).await.map(Self::Api)
    }

    /// Files, folders, and `-` for standard input. Nothing is read yet.
    pub(crate) fn manifests(paths: &[PathBuf], node_name: &str) -> anyhow::Result<Self> {
        ManifestSource::new(paths, node_name).map(Self::Manifests)
    }

    /// One complete read. Errors are returned, not retried.
    pub(crate) async fn read_once(self, inbox: &Arc<Inbox>) -> anyhow::Result<()> {
        match self {
            Self::Api(source) => source.read_once(inbox).await,
            Self::Manifests(source) => source.read_once(Arc::clone(inbox)).await,
        }
    }

    /// Reads, then follows changes until it is dropped. It returns only a fatal error, such as a
    /// broken manifest at start-up.
    pub(crate) async fn follow(self, inbox: Arc<Inbox>) -> anyhow::Result<Infallible> {
        match self {
            Self::Api(source) => source.follow(inbox).await,
            Self::Manifests(source) => source.follow(inbox).await,
        }
    }

    /// The connection to the API server, if there is one. It does not retry by itself.
    pub(crate) fn client(&self) -> Option<kube::Client> {
        match self {
            Self::Api(source) => Some(source.client()),
            Self::Manifests(_) => None,
        }
    }
}

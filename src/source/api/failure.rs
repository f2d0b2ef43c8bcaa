//! How a list or a watch can fail, and what the operator can do about it.

use std::error::Error;
use std::iter;
use std::time::{Duration, Instant};

use sluice_model::{ApiStatus, Kind, StreamError};

use super::plugin::PluginError;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("{}", causes(.0))]
    Transport(#[from] kube::Error),
    #[error("the server has sent nothing for {0:?}")]
    Silent(Duration),
    #[error("the server answers {}: {:?}", .status.code, .status.message)]
    Refused { status: ApiStatus, retry_after: Option<Duration> },
    #[error("the server ended the watch with {}: {:?}", .0.code, .0.message)]
    Aborted(ApiStatus),
    #[error("the server closed the watch at once")]
    Closed,
    #[error("the server's resourceVersion has gone back from {seen} to {current}")]
    Regressed { seen: u64, current: u64 },
    #[error(transparent)]
    Malformed(#[from] StreamError),
}

impl Failure {
    pub(super) fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { status, .. } | Self::Aborted(status) => Some(status.code),
            _ => None,
        }
    }

    /// The earliest time at which this failure may have begun.
    pub(super) fn began(&self) -> Instant {
        let now = Instant::now();
        match self {
            Self::Silent(silence) => now.checked_sub(*silence).unwrap_or(now),
            _ => now,
        }
    }

    pub(super) fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Refused { retry_after, .. } => *retry_after,
            _ => None,
        }
    }

    /// Whether the server cannot serve the version asked for: it is too old (410), or too new
    /// (504), as after etcd has been restored from a backup.
    pub(super) fn rejects_version(&self) -> bool {
        match self {
            Self::Refused { status, .. } | Self::Aborted(status) => {
                status.code == 410 || status.message.contains("Too large resource version")
            }
            Self::Regressed { .. } => true,
            _ => false,
        }
    }

    /// Whether a request that fails so has found no API server running.
    pub(super) fn is_server_down(&self) -> bool {
        match self {
            Self::Transport(_) | Self::Silent(_) => true,
            Self::Refused { status, .. } => matches!(status.code, 502 | 503),
            _ => false,
        }
    }

    /// Whether a watch from the same version would fail in the same way.
    pub(super) fn needs_relist(&self) -> bool {
        match self {
            Self::Malformed(_) => true,
            Self::Aborted(status) => status.code != 429,
            _ => self.rejects_version(),
        }
    }

    pub(super) fn remedy(&self, kind: Kind) -> String {
        let group = kind.api_version().rsplit_once('/').map_or("", |(group, _)| group);
        let plural = kind.plural();
        match (self, self.code()) {
            (_, Some(401)) => "check that the token or client certificate is still valid".into(),
            (_, Some(403)) => format!(
                "grant sluice's account \"list\" and \"watch\" on \"{plural}\" in the API group \
                 \"{group}\", with a ClusterRole"
            ),
            (_, Some(404)) | (Self::Malformed(_), _) => {
                "check that the address is that of an API server, of Kubernetes 1.21 or later"
                    .into()
            }
            (Self::Transport(kube::Error::Service(cause)), _) if cause.is::<PluginError>() => {
                "check that the plugin works on this node".into()
            }
            (Self::Transport(_) | Self::Silent(_), _) => {
                "check the server's address and certificate, and that this node can reach it".into()
            }
            (Self::Regressed { .. }, _) => {
                "if etcd has been restored, restart every API server that has run since before"
                    .into()
            }
            _ => "check the API server's health and load".into(),
        }
    }
}

/// An error and its sources on one line. kube's errors repeat their source's text; this does not.
pub(super) fn causes(error: &(dyn Error + 'static)) -> String {
    let mut line = error.to_string();
    for source in iter::successors(error.source(), |&error| error.source()) {
        let source = source.to_string();
        if !line.contains(&source) {
            line = format!("{line}: {source}");
        }
    }
    line
}

//! Ports whose address is a setting, and which stay open as long as the daemon runs.

use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;

use anyhow::bail;
use sluice_model::Family;
use tracing::{info, warn};

use super::{Handler, ListenerEvent, ListenerSet, Server, wildcard};

#[derive(Clone, Copy)]
pub(crate) struct FixedPort {
    /// What it serves, for the log.
    pub(crate) paths: &'static str,
    /// The flag that sets `address`.
    pub(crate) flag: &'static str,
    /// `None` if it is turned off.
    pub(crate) address: Option<SocketAddr>,
    /// Whether a failure to bind is an error. Otherwise it is retried.
    pub(crate) hard_fail: bool,
}

impl FixedPort {
    /// Serves until the future is dropped. As in kube-proxy and any Go program, the wildcard address
    /// of either family listens in all `families`.
    pub(crate) async fn serve(
        self,
        server: &Server,
        families: &[Family],
        handler: impl Handler,
    ) -> anyhow::Result<Infallible> {
        let Self { paths, flag, address: Some(address), hard_fail } = self else {
            return pending().await;
        };
        let wildcards =
            families.iter().map(|&it| wildcard(it)).filter(|_| address.ip().is_unspecified());
        let mut listeners = ListenerSet::http(server.clone(), handler);
        // Each address is its own owner, so that each failure is logged.
        listeners.wanted(address.port()).extend(wildcards.chain([address.ip()]).map(|ip| (ip, ip)));
        loop {
            for event in listeners.sync().await {
                match event {
                    ListenerEvent::Opened(address) => info!("serving {paths} on {address}"),
                    ListenerEvent::Failed(_, error) if hard_fail => {
                        bail!("{flag}: {error}; --bind-address-hard-fail makes this fatal")
                    }
                    ListenerEvent::Failed(_, error) => warn!("{flag}: {error}; retrying"),
                    ListenerEvent::Recovered(..) => {}
                }
            }
            listeners.retry_due().await;
        }
    }
}

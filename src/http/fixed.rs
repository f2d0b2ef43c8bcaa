//! Ports whose address is a setting, and which stay open as long as the daemon runs.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::bail;
use futures_util::future::try_join_all;
use sluice_model::Family;
use tokio::time::sleep;
use tracing::{info, warn};

use super::sockets::Mode;
use super::{Handler, Listener, Server, wildcard};

const RETRY: Duration = Duration::from_secs(1);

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
    /// Serves until it is dropped. To kube-proxy, as to any Go program, either wildcard stands for
    /// all `families`.
    pub(crate) async fn serve(
        self,
        server: &Server,
        families: &[Family],
        handler: impl Handler,
    ) -> anyhow::Result<Infallible> {
        let mut addresses = BTreeSet::from_iter(self.address);
        if let Some(any) = self.address.filter(|address| address.ip().is_unspecified()) {
            addresses.extend(families.iter().map(|&it| SocketAddr::new(wildcard(it), any.port())));
        }
        let opening = addresses.into_iter().map(|address| self.open(server, address, &handler));
        let _listeners = try_join_all(opening).await?;
        pending().await
    }

    async fn open(
        self,
        server: &Server,
        address: SocketAddr,
        handler: &impl Handler,
    ) -> anyhow::Result<Listener> {
        let Self { paths, flag, .. } = self;
        let mut reported = false;
        loop {
            _ = server.sockets().modes().wait_for(|&mode| mode == Mode::Serving).await;
            match server.listen(address, handler.clone()) {
                Ok(listener) => {
                    info!("serving {paths} on {address}");
                    return Ok(listener);
                }
                Err(error) if self.hard_fail => {
                    bail!("{flag}: {error}; --bind-address-hard-fail makes this fatal")
                }
                Err(_) if reported => {}
                Err(error) => {
                    reported = true;
                    warn!("{flag}: {error}; retrying");
                }
            }
            sleep(RETRY).await;
        }
    }
}

//! Starts the parts of the daemon, and waits for its end.

use std::sync::Arc;
use std::thread;

use anyhow::{Context, bail};
use sluice_config::Settings;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tracing::info;

use crate::health::Health;
use crate::inbox::Inbox;
use crate::interfaces;
use crate::kernel::Kernel;
use crate::relay::Relay;
use crate::source::Source;
use crate::sync::Syncer;

/// Runs until a signal or a fatal error. The rules stay in the kernel either way.
pub(crate) async fn run(settings: Settings) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let source = Source::open(&settings).await?;
    let kernel = Kernel::open()?;
    info!("sluice {} starts on node {}", env!("CARGO_PKG_VERSION"), settings.node_name);

    let needs_node = source.client().is_some();
    let health = Health::new(settings.sync_period, needs_node, kernel.families());
    let addresses = interfaces::follow().await?;
    let servers = tokio::spawn(health.clone().serve(settings.healthz_address, addresses));

    let relay = Relay::new();
    tokio::spawn(relay.clone().serve(crate::http::Server::new()));

    let inbox = Arc::new(Inbox::default());
    let syncer = Syncer::new(settings, kernel, inbox.clone(), health, relay);
    let (alive, died) = oneshot::channel::<()>();
    let sync = move || {
        let _alive = alive;
        syncer.run()
    };
    thread::Builder::new().name("sync".into()).spawn(sync).context("cannot start a thread")?;

    tokio::select! {
        Err(error) = source.follow(inbox) => return Err(error),
        _ = died => bail!("the sync thread has crashed"),
        _ = servers => bail!("the health servers have crashed"),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping; the rules stay");
    Ok(())
}

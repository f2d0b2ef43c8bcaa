//! Starts the parts of the daemon, and waits for its end.

use std::sync::Arc;
use std::thread;

use anyhow::{Context, bail};
use sluice_config::Settings;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tracing::info;

use crate::configuration::{self, Configuration};
use crate::conntrack::Conntrack;
use crate::events::Events;
use crate::health::Health;
use crate::http::Server;
use crate::inbox::Inbox;
use crate::interfaces;
use crate::kernel::Kernel;
use crate::metrics::{self, Metrics};
use crate::relay::Relay;
use crate::source::Source;
use crate::sync::{Followers, Syncer};
use crate::{firewall, sysctl};

/// Runs until a signal or a fatal error. The rules stay in the kernel either way.
pub(crate) async fn run(settings: Settings, configuration: Configuration) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut source = Source::open(&settings).await?;
    let mut kernel = Kernel::open()?;
    kernel.check_features()?;
    info!("sluice {} starts on node {}", env!("CARGO_PKG_VERSION"), settings.node_name);
    sysctl::adjust_oom_score(settings.oom_score_adj);
    firewall::check();

    let inbox = Arc::new(Inbox::default());
    let alarm = inbox.clone();
    kernel.watch(move || alarm.wake())?;
    let metrics = Metrics::new(kernel.families());
    source.count_requests(&metrics);
    let events =
        Events::start(source.client(), &settings.node_name, inbox.clone(), metrics.clone());

    let needs_node = source.client().is_some();
    let health = Health::new(settings.sync_period, needs_node, kernel.families());
    let addresses = interfaces::follow().await?;
    let conntrack = Conntrack::start(addresses.clone(), metrics.clone())?;
    let server = Server::new();
    let health_ports =
        tokio::spawn(health.clone().serve_services(server.clone(), addresses, events.clone()));
    let mut own_ports = JoinSet::new();
    let (address, hard_fail) = (settings.healthz_address, settings.bind_hard_fail);
    own_ports.spawn(health.clone().serve_node(server.clone(), address, hard_fail, metrics.clone()));
    let in_force = configuration::follow(configuration, settings.clone(), inbox.clone())?;
    own_ports
        .spawn(metrics::Port::new(metrics.clone(), inbox.clone(), in_force.clone()).serve(server));

    let relay = Relay::new();
    tokio::spawn(relay.clone().serve(Server::new()));

    let followers = Followers { health, relay, conntrack };
    let syncer = Syncer::new(in_force, kernel, inbox.clone(), followers, metrics, events);
    let (alive, died) = oneshot::channel::<()>();
    let sync = move || {
        let _alive = alive;
        syncer.run()
    };
    thread::Builder::new().name("sync".into()).spawn(sync).context("cannot start a thread")?;

    tokio::select! {
        Err(error) = source.follow(inbox) => return Err(error),
        _ = died => bail!("the sync thread has crashed"),
        _ = health_ports => bail!("the health servers have crashed"),
        Some(ended) = own_ports.join_next() => match ended.context("a server has crashed")?? {},
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping; the rules stay");
    Ok(())
}

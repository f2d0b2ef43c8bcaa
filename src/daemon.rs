//! Starts the parts of the daemon, and waits for its end.

mod shutdown;

use std::num::NonZeroU16;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, bail};
use futures_util::future::OptionFuture;
use sluice_config::Settings;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use tracing::info;

use self::shutdown::Shutdown;
use crate::conntrack::Conntrack;
use crate::drain::{self, Drain};
use crate::failover;
use crate::handover::{Handover, Instance};
use crate::http::{Server, Sockets};
use crate::node::firewall::{self, Firewall};
use crate::node::interfaces;
use crate::node::migration::Migration;
use crate::node::sysctl;
use crate::reconcile::Reconciler;
use crate::reconcile::kernel::Kernel;
use crate::serve::balancers::Balancers;
use crate::serve::control;
use crate::serve::health::{Health, NodeProbes, Status};
use crate::serve::inspect::Inspector;
use crate::serve::metrics::{self, ServiceMeter};
use crate::serve::relay::Relay;
use crate::settings::{self, Configuration};
use crate::source::Source;
use crate::state::committed::{Publisher, Subscriber};
use crate::state::lease::WriteLease;
use crate::state::progress::Progress;
use crate::state::store::Store;
use crate::telemetry::events::Events;
use crate::telemetry::metrics::Metrics;

/// Runs until a signal or a fatal error. The rules stay in the kernel either way.
pub(crate) async fn run(settings: Settings, configuration: Configuration) -> anyhow::Result<()> {
    let shutdown = Shutdown::new(settings.shutdown_delay, settings.shutdown_timeout)?;
    let mut source = Source::open(&settings).await?;
    let mut kernel = Kernel::open()?;
    info!("sluice {} starts on node {}", env!("CARGO_PKG_VERSION"), settings.node_name);
    if let Some(replaced) = settings.replaced_scheduler() {
        info!("{replaced}");
    }
    sysctl::adjust_oom_score(settings.oom_score_adj);
    firewall::check(settings.mode);

    let (instance, control_socket) =
        Instance::register().context("cannot look for other instances")?;
    let (store, publisher) = (Store::default(), Publisher::default());
    let lease = WriteLease::new(publisher.clone(), instance.has_predecessor);
    let sockets = Arc::<Sockets>::default();
    if instance.has_predecessor {
        info!("another instance runs on this node; this one takes over once it is in sync");
        sockets.stand_by();
    }

    let migration = Migration::survey(kernel.families(), &settings, instance.has_predecessor)
        .context("cannot look for kube-proxy's tables")?;
    let has_rules = instance.has_predecessor || kernel.had_rules() || migration.is_some();
    let progress = Progress::new(store.reader(), has_rules);

    let metrics = Metrics::new(kernel.families());
    source.count_requests(&metrics);
    let (api, client) = (source.api().cloned(), source.client());
    // The lists take longest, so the rest of the start runs beside them.
    let following = source.follow(store.writer(), progress.clone());
    let following = AbortOnDropHandle::new(tokio::spawn(following));

    kernel.check_features(&settings.routing)?;
    // Only now, so that a sluice which cannot run on this kernel leaves kube-proxy's state alone.
    tokio::spawn(OptionFuture::from(
        migration.map(|it| it.finish(lease.clone(), publisher.reader())),
    ));
    let waker = store.waker();
    kernel.watch(move || waker.wake())?;
    let objects = store.reader();
    let service_uid = move |name: &_| objects.read(|it| it.service(name)?.uid.clone());
    let needs_node = client.is_some();
    let events = Events::start(client, &settings.node_name, service_uid, metrics.clone());
    let in_force = settings::follow(configuration, settings.clone(), store.waker())?;

    let status = Status::reader(store.reader(), publisher.reader(), in_force.clone(), needs_node);
    let addresses = interfaces::follow().await?;
    let conntrack =
        Conntrack::start(addresses.clone(), metrics.clone(), lease.clone(), store.reader())?;
    let has_failover = settings.routing.failover && kernel.has_failover();
    let start_failover = || {
        failover::start(failover::Parts {
            families: kernel.families().to_vec(),
            committed: publisher.reader(),
            health: store.health_writer(),
            lease: lease.clone(),
            addresses: addresses.clone(),
            events: events.clone(),
            metrics: metrics.clone(),
        })
    };
    let mut failover = has_failover.then(start_failover).transpose()?;
    let start_drain = |(peers, port): (_, NonZeroU16)| {
        let parts = drain::Parts {
            node_name: settings.node_name.as_str().into(),
            port: port.get(),
            unprobed_wait: settings.drain_unprobed_wait,
            committed: publisher.reader(),
            store: store.reader(),
            waker: store.waker(),
            lease: lease.clone(),
            sockets: sockets.clone(),
            conntrack: conntrack.clone(),
            addresses: addresses.clone(),
            events: events.clone(),
            metrics: metrics.clone(),
        };
        Drain::start(api.as_ref(), peers, parts)
    };
    let drain = settings.drain_peers.clone().zip(settings.routing.drain_port);
    let drain = drain.map(start_drain).transpose()?;
    let gate = drain.clone();
    let on_probe = move |probe| _ = gate.as_ref().map(|gate| gate.record_probe(probe));
    let health = Health::new(status, kernel.families(), on_probe);
    tokio::spawn(health.clone().answer_from_kernel(
        settings.routing.clone(),
        sockets.clone(),
        progress.list_failed.clone(),
    ));
    let server = Server::new(sockets.clone());
    let health_ports = tokio::spawn(health.clone().serve_services(
        server.clone(),
        addresses.clone(),
        events.clone(),
    ));
    let mut own_ports = JoinSet::new();
    let (address, hard_fail) = (settings.healthz_address, settings.bind_hard_fail);
    let leaving = shutdown.begun.clone();
    let probes = NodeProbes { health: health.clone(), metrics: metrics.clone(), leaving };
    own_ports.spawn(probes.clone().serve(server.clone(), address, hard_fail));
    let services = (settings.routing.service_metrics)
        .then(|| ServiceMeter::open(kernel.families(), publisher.reader()))
        .transpose()
        .context("cannot read the counters of --service-metrics")?;
    let metrics_port =
        metrics::Port::new(metrics.clone(), store.reader(), in_force.clone(), services);
    // With a pool of its own, so that scrapes which wait for each other evict no probe.
    own_ports.spawn(metrics_port.serve(Server::small(sockets.clone())));

    let balancers = Balancers::new(settings.late_connection_after)?;
    tokio::spawn(balancers.clone().report_symptoms(
        publisher.reader(),
        events.clone(),
        metrics.clone(),
    ));

    if let Some(drain) = drain.clone() {
        // With a pool of its own, so that a flood of the health ports evicts no held hook.
        own_ports.spawn(drain.serve(Server::new(sockets.clone()), kernel.families().to_vec()));
    }
    let inspector = Inspector {
        probes,
        store: store.reader(),
        committed: publisher.reader(),
        lease: lease.clone(),
        addresses,
        pending_drains: drain.as_ref().map(Drain::pending),
        failover: failover.clone(),
        busy: Arc::default(),
    };
    own_ports.spawn(control::serve(control_socket, server, inspector));
    let hooks = async { _ = OptionFuture::from(drain.as_ref().map(Drain::idle)).await };

    let relay = Relay::new();
    tokio::spawn(relay.clone().serve(Server::new(sockets.clone())));

    let firewall = Arc::<Firewall>::default();
    let open_firewall =
        firewall.clone().run(kernel.families().to_vec(), in_force.clone(), lease.clone());
    let open_firewall = tokio::spawn(open_firewall);

    let handover = Handover {
        instance,
        lease: lease.clone(),
        sockets: sockets.clone(),
        progress: progress.clone(),
        waker: store.waker(),
        committed: publisher.reader(),
        health: store.health_writer(),
        leaving: shutdown.begun.clone(),
    };
    let mut handover = tokio::spawn(handover.run());

    // The node reports a commit as made only when the parts before the publisher have followed it.
    let mut subscribers: Vec<Arc<dyn Subscriber>> =
        vec![relay, Arc::new(conntrack.clone()), health, balancers, firewall];
    subscribers.extend(drain.clone().map(|it| Arc::new(it) as _));
    subscribers.push(Arc::new(publisher));
    let families = kernel.families().to_vec();
    let reconciler =
        Reconciler::new(in_force, store, kernel, lease.clone(), subscribers, metrics, events);
    let (alive, died) = oneshot::channel::<()>();
    let sync = move || {
        let _alive = alive;
        reconciler.run()
    };
    thread::Builder::new().name("sync".into()).spawn(sync).context("cannot start a thread")?;

    let ended = tokio::select! {
        ended = following => ended.context("the source has crashed").flatten().map(|it| match it {}),
        _ = died => bail!("the sync thread has crashed"),
        () = conntrack.crashed() => bail!("the conntrack thread has crashed"),
        Some(_) = OptionFuture::from(failover.as_mut().map(|it| it.wait_for(|_| false))) => bail!("the failover thread has crashed"),
        _ = health_ports => bail!("the health servers have crashed"),
        Some(ended) = own_ports.join_next() => match ended.context("a server has crashed")?? {},
        ended = open_firewall => ended?.context("cannot keep the host's firewall open"),
        _ = &mut handover => bail!("the hand-over has crashed"),
        result = shutdown.run(&sockets, hooks) => result,
    };
    handover.abort();
    shutdown::release_precedence(&lease, &families).await;
    ended
}

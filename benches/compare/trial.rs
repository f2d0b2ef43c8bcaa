//! One trial: a proxy starts on a new node, and then follows a stream of changes.

use std::{
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use clap::ValueEnum;
use sluice_lab::{ControlPlane, Node, Process, ProxyCommand, wait_within};

use crate::{
    churn::{self, Churn, Probed},
    cluster::Cluster,
    connections::{Connections, Datapath},
    listing,
    prober::{Client, LIMIT, Prober},
    progress::progress,
    samples::Samples,
    server_load::{self, ServerLoad},
    usage,
};

/// With ten switches a second, this many Services let each switch take twelve seconds.
const MOST_PROBED: u32 = 120;
/// One start takes half as long again as another, when the API server collects its garbage in it.
const MOST_STARTS: usize = 15;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum ProxyVariant {
    /// On its defaults
    Sluice,
    /// With --service-metrics, scraped after the churn
    SluiceCounting,
    /// In nftables mode, on its defaults
    KubeProxy,
    /// The same with a min-sync-period of 0
    KubeProxyEager,
}

impl ProxyVariant {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Sluice => "sluice",
            Self::SluiceCounting => "sluice, counting",
            Self::KubeProxy => "kube-proxy",
            Self::KubeProxyEager => "kube-proxy, min-sync 0",
        }
    }

    fn command(self, node: &Node, control_plane: &ControlPlane) -> ProxyCommand {
        match self {
            Self::Sluice => node.sluice(control_plane),
            Self::SluiceCounting => node.sluice(control_plane).arg("--service-metrics"),
            Self::KubeProxy => node.kube_proxy(control_plane),
            // In nftables mode this flag sets the nftables period.
            Self::KubeProxyEager => {
                node.kube_proxy(control_plane).arg("--iptables-min-sync-period=0s")
            }
        }
    }
}

pub(crate) struct Trial {
    pub(crate) variant: ProxyVariant,
    /// Seconds until Services answer, in the median start.
    pub(crate) start: f64,
    pub(crate) start_load: ServerLoad,
    /// The median seconds of the listings between the starts, since a machine's speed can drift.
    pub(crate) listing: f64,
    pub(crate) churn: Churn,
    /// The peak resident bytes during the start and the churn.
    pub(crate) peak_memory: u64,
    /// The seconds and bytes of a scrape, if the proxy counts.
    pub(crate) scrape: Option<(f64, usize)>,
    pub(crate) datapath: Datapath,
    /// Filled in after the last trial, because all datapaths are measured together.
    pub(crate) connections: Connections,
}

#[derive(Clone, Copy)]
struct Start {
    seconds: f64,
    load: ServerLoad,
    peak_memory: u64,
}

pub(crate) fn run(cluster: &mut Cluster, variant: ProxyVariant, window: Duration) -> Trial {
    let population = cluster.population;
    let say = |message: &str| progress(&format!("{population}: {}: {message}", variant.name()));
    let node = cluster.new_node();
    let prober = Prober::new(&node);
    let pods = prober.pods();

    // The last Service leads to all pods. The probed ones are spread evenly over the rest.
    let wide = population.services - 1;
    let stride = population.services.div_ceil(MOST_PROBED).max(2);
    let (probed_indexes, others): (Vec<_>, Vec<_>) = (0..wide).partition(|it| it % stride == 0);
    let probed = Vec::from_iter(probed_indexes.iter().map(|&index| Probed {
        address: cluster.cluster_ip(index),
        versions: [pods[0], pods[1]].map(|pod| (pod, cluster.slice_of_pods(index, &node, &[pod]))),
    }));
    cluster.replace_all(&Vec::from_iter(probed.iter().map(|it| it.versions[0].1.clone())));
    cluster.api().replace(&cluster.slice_of_pods(wide, &node, &pods));
    let wide_address = cluster.cluster_ip(wide);
    let mut sampled = vec![wide_address];
    sampled.extend(probed.iter().step_by(8).map(|service| service.address));

    say("starting");
    let start_proxy = || {
        let command = variant.command(&node, &cluster.control_plane);
        let load = server_load::Meter::start(&cluster.control_plane);
        let started = Instant::now();
        let proxy = command.spawn();
        let ((seconds, load), peak_memory) = usage::with_peak_memory(&proxy, || {
            load.during(|| {
                prober.run_during_start(|client| time_start(&client, &proxy, &sampled, started))
            })
        });
        (proxy, Start { seconds, load, peak_memory })
    };
    let (began, mut starts, mut listings) = (Instant::now(), Vec::new(), Vec::new());
    let rest = || cluster.control_plane.with_api_server(|it| wait_until_idle(it, window / 10));
    let proxy = loop {
        rest();
        listings.push(listing::floor(&cluster.control_plane));
        rest();
        let (proxy, start) = start_proxy();
        starts.push(start);
        if starts.len() == MOST_STARTS || began.elapsed() > window {
            break proxy;
        }
        wait_until_idle(&proxy, window / 10);
        drop(proxy);
        node.nft("flush ruleset");
    };
    let peak_of_start = starts[starts.len() - 1].peak_memory;
    starts.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    let Start { seconds: start, load: start_load, .. } = starts[starts.len() / 2];
    let ((churn, scrape), peak_memory) = usage::with_peak_memory(&proxy, || {
        // The probes would otherwise fill the table that both proxies read.
        node.netns().sysctl(&[("netfilter/nf_conntrack_tcp_timeout_close", "1")]);
        wait_until_idle(&proxy, window);

        say(&format!("answered after {start:.2} s; churn for {window:?}"));
        let mut others = others.iter().cycle();
        let other_change = || cluster.next_slice(*others.next().expect("a cycle"));
        let churn = churn::run(cluster.api(), &prober, &proxy, probed, other_change, window);
        let scrape = (variant == ProxyVariant::SluiceCounting).then(|| time_scrape(&node));
        (churn, scrape)
    });

    say(&format!("followed in {:.1} ms", churn.lag.median() * 1e3));
    wait_until_idle(&proxy, window);
    proxy.assert_running();
    drop(proxy);
    let modified = probed_indexes.into_iter().chain([wide]);
    cluster.replace_all(&Vec::from_iter(modified.map(|index| cluster.next_slice(index))));
    let datapath = Datapath { prober, service: wide_address, _node: node };
    Trial {
        variant,
        start,
        start_load,
        listing: Samples::new(listings).median(),
        churn,
        peak_memory: peak_memory.max(peak_of_start),
        scrape,
        datapath,
        connections: Connections::default(),
    }
}

/// The seconds from `started` until every one of `services` has answered, to within 1% or 2 ms.
fn time_start(client: &Client, proxy: &Process, services: &[SocketAddr], started: Instant) -> f64 {
    for &service in services {
        while client.connect(service, Duration::from_millis(1)).is_none() {
            proxy.assert_running();
            assert!(started.elapsed() < LIMIT, "{service} never answered");
            thread::sleep(started.elapsed() / 100);
        }
    }
    started.elapsed().as_secs_f64()
}

fn time_scrape(node: &Node) -> (f64, usize) {
    let mut bytes = 0;
    let once = |_| {
        let started = Instant::now();
        let reply = node.get(([127, 0, 0, 1], 10249).into(), "/metrics").expect("scrape");
        assert!(reply.body.contains("sluice_service_connections_total{"), "nothing is counted");
        bytes = reply.body.len();
        started.elapsed().as_secs_f64()
    };
    (Samples::new((0..5).map(once)).median(), bytes)
}

/// Waits until the proxy uses almost no CPU, so that one phase does not pay for the one before.
fn wait_until_idle(proxy: &Process, window: Duration) {
    // At the default window this outlasts kube-proxy's pause between syncs.
    let interval = (window / 25).min(Duration::from_secs(2));
    let used = || {
        let before = usage::cpu_time(proxy);
        thread::sleep(interval);
        usage::cpu_time(proxy).saturating_sub(before)
    };
    wait_within(LIMIT, "the proxy to fall idle", used, |&used| used < interval / 20);
}

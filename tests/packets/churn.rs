//! Traffic while a Service changes, and the share of each endpoint.

use sluice_lab::{Family, Frontend, Pod, Protocol, Source, Traffic};

use crate::support::{Cluster, patient};

#[test]
fn no_connection_fails_under_back_to_back_changes() {
    const CHANGES: usize = 300;
    let cluster = Cluster::shared();
    let (outside, [a, b]) = (&cluster.lab.client, &cluster.lab.nodes);
    let client = a.pod("client");
    let local = Vec::from_iter((0..5).map(|n| a.pod(&format!("a-{n}"))));
    let remote = Vec::from_iter((0..4).map(|n| b.pod(&format!("b-{n}"))));
    let web = cluster.service("churn").exposed();
    let variants = [
        web.clone(),
        web.clone().external_local(),
        web.clone().external_local().internal_local().affinity(60),
        web.clone().affinity(600),
        web.clone().annotated("sluice/split", "a-1=1,b-=30"),
        web.clone().external_local().annotated("sluice/balance", "flow-hash"),
        web.clone().annotated("sluice/slow-start", "1s").annotated("sluice/port-ranges", "1-99"),
    ];
    cluster.apply(&web, &[local[0].ready()]);

    let traffic = [
        (&*client, Protocol::Tcp, Frontend::ClusterIp, Family::V4),
        (&*client, Protocol::Udp, Frontend::ClusterIp, Family::V6),
        (outside, Protocol::Tcp, Frontend::LoadBalancer, Family::V6),
        (outside, Protocol::Udp, Frontend::NodePort, Family::V4),
    ]
    .map(|(host, protocol, frontend, family)| {
        host.traffic(patient(protocol, web.address(frontend, family, a)))
    });

    // From one to nine endpoints, in any order, and always one on the node.
    let mut random = fastrand::Rng::with_seed(1);
    for change in 0..CHANGES {
        let mut some = |pods: &[Pod], fewest| {
            let mut pods = Vec::from_iter(pods);
            random.shuffle(&mut pods);
            pods.truncate(random.usize(fewest..=pods.len()));
            let state = |pod: &Pod| {
                if random.u8(..4) == 0 { pod.terminating() } else { pod.ready() }.of_pod(pod.name())
            };
            pods.into_iter().map(state).collect::<Vec<_>>()
        };
        let endpoints = [some(&local, 1), some(&remote, 0)].concat();
        cluster.control_plane.set_endpoints(&web, &endpoints);
        if change % 10 == 0 {
            cluster.control_plane.api.replace(&random.choice(&variants).unwrap().object());
        }
    }
    cluster.settle();

    for tally in traffic.map(Traffic::stop) {
        assert_eq!(tally.failures(), 0, "{tally:?}");
        assert!(tally.pods().len() >= local.len(), "the changes had no effect: {tally:?}");
    }
}

#[test]
fn endpoints_get_even_shares() {
    const EACH: usize = 400;
    // Six standard deviations at most.
    const TOLERANCE: usize = 120;
    let cluster = Cluster::shared();
    let node = &cluster.lab.nodes[0];
    let pods = Vec::from_iter((0..9).map(|n| node.pod(&format!("web-{n}"))));
    let web = cluster.service("even");
    cluster.apply(&web, &[]);

    // Growing and shrinking, from either end, across several powers of two.
    for (range, family) in
        [0..3, 0..9, 4..9, 2..8, 3..5].into_iter().zip(Family::ALL.iter().cycle())
    {
        let pods = &pods[range];
        cluster.set_endpoints(&web, &Vec::from_iter(pods.iter().map(Pod::ready)));
        let tally = node.tally(patient(Protocol::Tcp, web.cluster_ip(*family)), EACH * pods.len());
        assert_eq!(tally.failures(), 0, "{tally:?}");
        assert_eq!(tally.pods(), Vec::from_iter(pods.iter().map(|pod| pod.name())));
        let shares = tally.by_pod();
        assert!(shares.values().all(|share| share.abs_diff(EACH) < TOLERANCE), "{shares:?}");
    }
}

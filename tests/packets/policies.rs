//! Which endpoints are chosen, by traffic policy and by their conditions.

use sluice_lab::{Family, Frontend, Frontend::ClusterIp, Protocol, Source};

use crate::support::{
    Cluster,
    Expect::{Direct, Masqueraded, Refused, Silent},
    assert_routes,
};

const EXTERNAL: &[Frontend] = &Frontend::EXTERNAL;

#[test]
fn cluster_policy_takes_ready_endpoints_then_terminating_ones_then_refuses() {
    let cluster = Cluster::shared();
    let (outside, [a, b]) = (&cluster.lab.client, &cluster.lab.nodes);
    let (pod, near, far, sick) = (a.pod("client"), a.pod("near"), b.pod("far"), a.pod("sick"));
    let web = cluster.service("cluster").exposed();
    let expect = |for_pod, for_others| {
        assert_routes(
            a,
            &web,
            &[
                (&pod, &[ClusterIp], for_pod),
                (&pod, EXTERNAL, for_others),
                (a, &Frontend::ALL, for_others),
                (outside, &Frontend::ALL, for_others),
            ],
        );
    };
    let (only_far, both) = ([&far], [&near, &far]);

    cluster.apply(&web, &[near.terminating(), far.ready(), sick.unready()]);
    expect(Direct(&only_far), Masqueraded(&only_far));

    cluster.set_endpoints(&web, &[near.terminating(), far.terminating(), sick.not_serving()]);
    expect(Direct(&both), Masqueraded(&both));

    cluster.set_endpoints(&web, &[near.not_serving(), far.not_serving(), sick.unready()]);
    expect(Refused, Refused);

    cluster.set_endpoints(&web, &[far.ready()]);
    expect(Direct(&only_far), Masqueraded(&only_far));

    cluster.control_plane.delete(&web.slices(&[]));
    cluster.settle();
    expect(Refused, Refused);
}

#[test]
fn internal_local_policy_keeps_cluster_ip_traffic_on_the_node() {
    let cluster = Cluster::shared();
    let (outside, [a, b]) = (&cluster.lab.client, &cluster.lab.nodes);
    let (pod, near, old, far) = (a.pod("client"), a.pod("near"), a.pod("old"), b.pod("far"));
    let web = cluster.service("internal").exposed().internal_local();

    cluster.apply(&web, &[near.ready(), old.terminating(), far.ready()]);
    assert_routes(
        a,
        &web,
        &[
            (&pod, &[ClusterIp], Direct(&[&near])),
            (a, &[ClusterIp], Masqueraded(&[&near])),
            (outside, &[ClusterIp], Masqueraded(&[&near])),
            (outside, EXTERNAL, Masqueraded(&[&near, &far])),
        ],
    );
    assert_routes(b, &web, &[(b, &[ClusterIp], Masqueraded(&[&far]))]);

    cluster.set_endpoints(&web, &[near.not_serving(), old.terminating(), far.ready()]);
    assert_routes(
        a,
        &web,
        &[(&pod, &[ClusterIp], Direct(&[&old])), (outside, EXTERNAL, Masqueraded(&[&far]))],
    );

    cluster.set_endpoints(&web, &[old.not_serving(), far.ready()]);
    assert_routes(
        a,
        &web,
        &[
            (&pod, &[ClusterIp], Silent),
            (a, &[ClusterIp], Silent),
            (outside, EXTERNAL, Masqueraded(&[&far])),
        ],
    );

    cluster.set_endpoints(&web, &[]);
    assert_routes(a, &web, &[(&pod, &Frontend::ALL, Refused), (a, &Frontend::ALL, Refused)]);
}

#[test]
fn external_local_policy_keeps_outside_traffic_on_the_node_with_its_source() {
    let cluster = Cluster::shared();
    let (outside, [a, b]) = (&cluster.lab.client, &cluster.lab.nodes);
    let (pod, near, old, far) = (a.pod("client"), a.pod("near"), a.pod("old"), b.pod("far"));
    let web = cluster.service("external").external_local();
    // The policy binds outside clients only: the node and its pods still reach the whole cluster.
    let expect = |for_outside, in_cluster: &[_]| {
        assert_routes(
            a,
            &web,
            &[
                (outside, EXTERNAL, for_outside),
                (outside, &[ClusterIp], Masqueraded(in_cluster)),
                (&pod, &Frontend::ALL, Direct(in_cluster)),
                (a, &Frontend::ALL, Masqueraded(in_cluster)),
            ],
        );
    };
    let (only_near, only_old) = ([&near], [&old]);

    cluster.apply(&web, &[near.ready(), old.terminating(), far.ready()]);
    expect(Direct(&only_near), &[&near, &far]);

    cluster.set_endpoints(&web, &[near.not_serving(), old.terminating(), far.ready()]);
    expect(Direct(&only_old), &[&far]);

    cluster.set_endpoints(&web, &[old.not_serving(), far.ready()]);
    expect(Silent, &[&far]);

    cluster.set_endpoints(&web, &[far.terminating()]);
    expect(Silent, &[&far]);
    cluster.lab.send_service_traffic_to(&web, b);
    assert_routes(b, &web, &[(outside, EXTERNAL, Direct(&[&far]))]);

    cluster.set_endpoints(&web, &[far.not_serving()]);
    assert_routes(b, &web, &[(outside, &Frontend::ALL, Refused), (b, &Frontend::ALL, Refused)]);
}

#[test]
fn a_change_of_policy_applies_to_a_live_service() {
    let cluster = Cluster::shared();
    let (outside, [a, b]) = (&cluster.lab.client, &cluster.lab.nodes);
    let (near, far) = (a.pod("near"), b.pod("far"));
    let endpoints = [near.ready(), far.ready()];
    let wide = cluster.service("switch").exposed();
    let local = wide.clone().external_local().internal_local();

    for _ in 0..2 {
        cluster.apply(&wide, &endpoints);
        assert_routes(a, &wide, &[(outside, &Frontend::ALL, Masqueraded(&[&near, &far]))]);

        cluster.apply(&local, &endpoints);
        assert_routes(
            a,
            &local,
            &[
                (outside, EXTERNAL, Direct(&[&near])),
                (outside, &[ClusterIp], Masqueraded(&[&near])),
            ],
        );
    }
}

#[test]
fn open_connections_keep_their_backend() {
    let cluster = Cluster::shared();
    let (outside, [a, b]) = (&cluster.lab.client, &cluster.lab.nodes);
    let (pod, old, new) = (a.pod("client"), a.pod("old"), b.pod("new"));
    let web = cluster.service("open").external_local();
    cluster.apply(&web, &[old.ready()]);

    let mut open = Vec::new();
    for client in [&pod, &**a, outside] {
        for family in Family::ALL {
            for address in Frontend::ALL.map(|frontend| web.address(frontend, family, a)) {
                let label = format!("{} to {address}", client.name());
                open.push((label, client.connect(Protocol::Tcp, address).unwrap()));
            }
        }
    }
    let mut assert_all_on_old = |when: &str| {
        for (label, connection) in &mut open {
            let outcome = connection.exchange();
            assert_eq!(outcome.pod(), Some("old"), "{label}, {when}: {outcome:?}");
        }
    };

    for (when, endpoints) in [
        ("terminating", &[old.terminating(), new.ready()][..]),
        ("new connections are dropped", &[old.not_serving(), new.ready()]),
        ("new connections are refused", &[old.not_serving()]),
        ("no longer listed", &[new.ready()]),
    ] {
        cluster.set_endpoints(&web, endpoints);
        assert_all_on_old(when);
    }
    cluster.control_plane.delete_service(&web);
    cluster.settle();
    assert_all_on_old("the Service is deleted");
}

use std::num::NonZeroU16;

use super::*;
use crate::{
    Conditions, Endpoint, Host, Name, PerFamily, Protocol, Routing, Service, ServicePort, Slice,
    SlicePort,
};

const READY: Conditions = Conditions { ready: true, serving: true, terminating: false };
const STARTING: Conditions = Conditions { ready: false, serving: false, terminating: false };
const DRAINING: Conditions = Conditions { ready: false, serving: true, terminating: true };
const STOPPED: Conditions = Conditions { ready: false, serving: false, terminating: true };
const PUBLISHED: Conditions = Conditions { ready: true, ..DRAINING };
const NONE: EndpointUsage = EndpointUsage {
    live: false,
    cluster: false,
    external_local: false,
    internal_local: false,
    published: false,
};

fn backend(host: u8) -> Backend {
    Backend { address: [10, 0, 0, host].into(), port: 1 }
}

/// A NodePort Service with endpoint 1 on this node and endpoint 2 on another.
fn plan(here: Conditions, there: Conditions, edit: fn(&mut Service)) -> SelectedPlan {
    let (port, protocol) = (NonZeroU16::MIN, Protocol::Tcp);
    let mut service = Service {
        cluster_ips: PerFamily { v4: Some([10, 96, 0, 1].into()), v6: None },
        ports: [ServicePort {
            name: "".into(),
            protocol,
            port,
            last_port: None,
            node_port: Some(port),
        }]
        .into(),
        ..Service::default()
    };
    edit(&mut service);
    let endpoint = |host, conditions, node| {
        let address = backend(host).address;
        Endpoint {
            address,
            pod: Default::default(),
            conditions,
            node,
            node_hint: Place::Unstated,
            zone_hint: None,
        }
    };
    let slice = Slice {
        service: Name::new("default", "web"),
        family: Family::V4,
        ports: [SlicePort { name: "".into(), protocol: service.ports[0].protocol, port }].into(),
        endpoints: [endpoint(1, here, Place::Here), endpoint(2, there, Place::Elsewhere)].into(),
        zone_hints: Box::default(),
        local_pods: Box::default(),
        pod_names: Default::default(),
        weight: 1,
    };
    let host = Host::new(&Routing::default(), None, &[]).into();
    let (service, slices) = (service.into(), [slice.into()].into());
    SelectedPlan::new(Plan { service, slices, lost: Box::default(), host, observed: None }.into())
}

#[test]
fn a_terminating_endpoint_is_chosen_only_if_none_is_ready() {
    for (here, there, expected) in [
        (READY, READY, EndpointUsage { live: true, cluster: true, ..NONE }),
        (STARTING, READY, EndpointUsage { live: true, ..NONE }),
        (DRAINING, READY, NONE),
        (DRAINING, STARTING, EndpointUsage { cluster: true, ..NONE }),
        (STOPPED, STARTING, NONE),
        (PUBLISHED, READY, EndpointUsage { cluster: true, published: true, ..NONE }),
    ] {
        assert_eq!(plan(here, there, |_| {}).usage(backend(1)), expected, "{here:?} {there:?}");
    }
    assert_eq!(plan(READY, READY, |_| {}).usage(backend(3)), NONE);
}

#[test]
fn local_policies_keep_the_nodes_last_endpoint() {
    let usage = |edit| plan(DRAINING, READY, edit).usage(backend(1));
    let external = usage(|it| it.external_policy = Policy::Local);
    assert_eq!(external, EndpointUsage { external_local: true, ..NONE });
    let internal = usage(|it| it.internal_policy = Policy::Local);
    assert_eq!(internal, EndpointUsage { internal_local: true, ..NONE });
}

#[test]
fn local_endpoints_are_listed_in_any_state() {
    let listed = plan(STOPPED, READY, |_| {}).local_endpoints();
    assert_eq!(listed, [LocalEndpoint { backend: backend(1), pod: None }]);
}

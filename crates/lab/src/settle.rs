//! Uses packets to find out when a proxy has caught up with its source.

use std::{net::SocketAddr, time::Duration};

use parking_lot::Mutex;

use crate::{
    Backend, Endpoint, Family, Host, POD_PORT, Probe, Protocol, Service, Source, wait_for,
};

/// A Service that moves to a new port each time a test waits for the proxies.
#[derive(Debug)]
pub(crate) struct Marker {
    port: Mutex<u16>,
    endpoint: Endpoint,
    _backend: Backend,
}

impl Marker {
    pub(crate) fn new(host: &Host) -> Self {
        let endpoint = Endpoint::new(host.ips(), host.name());
        Self { port: Mutex::new(0), endpoint, _backend: host.serve(POD_PORT) }
    }

    /// Moves the Service to its next port, and waits until each of `nodes` routes that port.
    #[track_caller]
    pub(crate) fn advance<'a>(
        &self,
        source: &(impl Source + ?Sized),
        nodes: impl Iterator<Item = &'a Host>,
    ) {
        let mut port = self.port.lock();
        *port += 1;
        // The port's name joins Service and slices, so an answer shows that both watches, each of
        // which is in order, have come this far.
        let name = format!("marker-{port}");
        let marker = Service::new("lab-marker", 65_000).protocols(&[]);
        let marker = marker.port(&name, Protocol::Tcp, *port, POD_PORT);
        source.apply_service(&marker, std::slice::from_ref(&self.endpoint));
        for node in nodes {
            for family in Family::ALL {
                let address = SocketAddr::new(marker.cluster_ip(family).ip(), *port);
                let probe = Probe::new(Protocol::Tcp, address).timeout(Duration::from_millis(20));
                let what = format!("the proxy on {} to catch up in {}", node.name(), family.name());
                wait_for(&what, || node.send(probe), |outcome| outcome.pod().is_some());
            }
        }
    }
}

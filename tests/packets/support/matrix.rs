//! Every way to a Service: client, frontend, both policies, endpoint states, protocol and family.

use std::{
    collections::BTreeSet,
    fmt,
    net::SocketAddr,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use serde_json::{Value, json};
use sluice_lab::{Endpoint, Family, Frontend, Host, Lab, Node, Outcome, Pod, Protocol, Service};

use super::{Expect, routes::observe};

/// Each case makes fewer connections than other tests do, because each set of endpoints is met by
/// dozens of cases.
const FEWEST_PROBES: usize = 4;
const WORKERS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Ready,
    Terminating,
    NotServing,
    Unready,
    Absent,
}

/// The states of two endpoints on the node, and of one on another.
const STATES: [[State; 3]; 10] = {
    use State::*;
    [
        [Ready, Ready, Ready],
        [Ready, Terminating, Absent],
        [Unready, Ready, Terminating],
        [Absent, Absent, Ready],
        [NotServing, Unready, Ready],
        [Terminating, NotServing, Ready],
        [Terminating, Terminating, Terminating],
        [Unready, Absent, Terminating],
        [NotServing, Unready, NotServing],
        [Absent, Absent, Absent],
    ]
};

/// Who connects.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Client {
    Pod,
    /// The first endpoint on the node.
    Endpoint,
    Node,
    Outside,
}

/// What sets one Service of the matrix apart.
#[derive(Clone, Copy, Debug)]
struct Shape {
    internal_local: bool,
    external_local: bool,
    /// The one client that its source ranges admit.
    only: Option<Client>,
    states: [State; 3],
}

/// Services of every shape, as the first node of a lab routes them.
pub(crate) struct Matrix<'a> {
    lab: &'a Lab,
    pub(crate) endpoints: [Pod; 3],
    bystander: Pod,
    services: Vec<(Shape, Service)>,
}

/// One kind of connection.
pub(crate) struct Case<'a> {
    shape: Shape,
    pub(crate) service: &'a Service,
    pub(crate) client: &'a Host,
    pub(crate) frontend: Frontend,
    pub(crate) protocol: Protocol,
    pub(crate) address: SocketAddr,
    /// Every outcome that it can have. The differential test checks this against kube-proxy.
    pub(crate) expected: BTreeSet<Outcome>,
}

impl fmt::Display for Case<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shape, client, frontend, protocol, address, .. } = self;
        write!(f, "{} to {frontend:?} {address}/{protocol:?} of {shape:?}", client.name())
    }
}

impl<'a> Matrix<'a> {
    pub(crate) fn new(lab: &'a Lab) -> Self {
        let [a, b] = &lab.nodes;
        let endpoints = [a.pod("one"), a.pod("two"), b.pod("far")];
        let mut matrix = Self { lab, endpoints, bystander: a.pod("pod"), services: Vec::new() };
        for states in STATES {
            for internal_local in [false, true] {
                for external_local in [false, true] {
                    matrix.add(Shape { internal_local, external_local, only: None, states });
                }
            }
        }
        for states in [[State::Ready; 3], [State::Absent; 3]] {
            for (only, external_local) in [(Client::Outside, true), (Client::Node, false)] {
                matrix.add(Shape {
                    internal_local: false,
                    external_local,
                    only: Some(only),
                    states,
                });
            }
        }
        matrix
    }

    fn add(&mut self, shape: Shape) {
        let number = self.services.len() as u16 + 1;
        let mut service = Service::new(&format!("matrix-{number}"), number).exposed();
        if shape.internal_local {
            service = service.internal_local();
        }
        if shape.external_local {
            service = service.external_local();
        }
        if let Some(client) = shape.only {
            let range = |family| ipnet::IpNet::from(self.host(client).ip(family));
            let ranges = Family::ALL.map(range);
            service = service.with(json!({"spec": {"loadBalancerSourceRanges": ranges}}));
        }
        self.services.push((shape, service));
    }

    pub(crate) fn node(&self) -> &Node {
        &self.lab.nodes[0]
    }

    /// The Services and their slices.
    pub(crate) fn objects(&self) -> Vec<Value> {
        let endpoint = |(pod, state): (&Pod, State)| match state {
            State::Ready => Some(pod.ready()),
            State::Terminating => Some(pod.terminating()),
            State::NotServing => Some(pod.not_serving()),
            State::Unready => Some(pod.unready()),
            State::Absent => None,
        };
        let objects = |(shape, service): &(Shape, Service)| {
            let endpoints: Vec<Endpoint> =
                self.endpoints.iter().zip(shape.states).filter_map(endpoint).collect();
            service.objects(&endpoints)
        };
        self.services.iter().flat_map(objects).collect()
    }

    /// The address of each health port, in each family.
    pub(crate) fn health_ports(&self) -> impl Iterator<Item = SocketAddr> {
        (self.services.iter().filter(|(shape, _)| shape.external_local))
            .flat_map(|(_, it)| Family::ALL.map(|family| self.node().at(family, it.health_port())))
    }

    pub(crate) fn cases(&self) -> Vec<Case<'_>> {
        let mut cases = Vec::new();
        for &(shape, ref service) in &self.services {
            for client in [Client::Pod, Client::Endpoint, Client::Node, Client::Outside] {
                for frontend in Frontend::ALL {
                    for family in Family::ALL {
                        cases.extend(Protocol::ALL.map(|protocol| Case {
                            shape,
                            service,
                            client: self.host(client),
                            frontend,
                            protocol,
                            address: service.address(frontend, family, self.node()),
                            expected: self.expected(shape, client, frontend, family),
                        }));
                    }
                }
            }
        }
        cases
    }

    fn host(&self, client: Client) -> &Host {
        match client {
            Client::Pod => &self.bystander,
            Client::Endpoint => &self.endpoints[0],
            Client::Node => self.node(),
            Client::Outside => &self.lab.client,
        }
    }

    fn expected(
        &self,
        shape: Shape,
        client: Client,
        frontend: Frontend,
        family: Family,
    ) -> BTreeSet<Outcome> {
        let serving = |pods: &[Pod]| -> Vec<usize> {
            let those =
                |state| Vec::from_iter((0..pods.len()).filter(|&it| shape.states[it] == state));
            Some(those(State::Ready))
                .filter(|it| !it.is_empty())
                .unwrap_or(those(State::Terminating))
        };
        let (cluster, local) = (serving(&self.endpoints), serving(&self.endpoints[..2]));
        let (stays_local, masqueraded) = match frontend {
            Frontend::ClusterIp => {
                (shape.internal_local, matches!(client, Client::Node | Client::Outside))
            }
            _ if shape.external_local => (client == Client::Outside, client == Client::Node),
            _ => (false, true),
        };
        let chosen = if stays_local { &local } else { &cluster };
        let pods = Vec::from_iter(chosen.iter().map(|&index| &self.endpoints[index]));
        let barred =
            frontend == Frontend::LoadBalancer && shape.only.is_some_and(|it| it != client);
        let expect = if cluster.is_empty() && !barred {
            Expect::Refused
        } else if pods.is_empty() || barred {
            Expect::Silent
        } else if masqueraded {
            Expect::Masqueraded(&pods)
        } else {
            Expect::Direct(&pods)
        };
        expect.outcomes(self.host(client), self.node(), family)
    }
}

/// The outcomes that each case has now.
pub(crate) fn probe(cases: &[Case<'_>]) -> Vec<BTreeSet<Outcome>> {
    let probe = |index: usize| {
        let Case { client, protocol, address, expected, .. } = &cases[index];
        (index, observe(client, *protocol, *address, expected, FEWEST_PROBES))
    };
    let (silent, answered): (Vec<_>, Vec<_>) =
        (0..cases.len()).partition(|&index| cases[index].expected.contains(&Outcome::Silent));
    let mut seen = Vec::new();
    // Waiting for a timeout takes no CPU, so many cases run at once.
    for (indices, workers) in [(silent, 200), (answered, WORKERS)] {
        let next = AtomicUsize::new(0);
        let take = || indices.get(next.fetch_add(1, Ordering::Relaxed)).copied();
        let work = || Vec::from_iter(std::iter::from_fn(take).map(probe));
        thread::scope(|scope| {
            let workers = Vec::from_iter((0..workers).map(|_| scope.spawn(work)));
            seen.extend(workers.into_iter().flat_map(|worker| worker.join().unwrap()));
        });
    }
    seen.sort();
    seen.into_iter().map(|(_, outcomes)| outcomes).collect()
}

//! One Service, its clients and a model of the rules, on a made-up clock.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_model::*;

use crate::{Action, Attempt, Detector, Failure, Observations, PortId, Probe, ProbeOutcome};

const STEP: Duration = Duration::from_millis(10);
const SECOND: Duration = Duration::from_secs(1);
const CLUSTER_IP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 96, 0, 1));

#[derive(Clone, Debug, Default)]
pub(super) struct Server {
    pub(super) is_local: bool,
    pub(super) pod: &'static str,
    /// How it fails everyone.
    pub(super) fault: Option<FailureCause>,
    /// How long it takes to answer.
    pub(super) delay: Duration,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Client {
    /// How a policy makes every endpoint fail it.
    pub(super) denied: Option<FailureCause>,
    /// It sends everything from one port.
    pub(super) has_one_flow: bool,
}

enum Event {
    Report(Failure),
    Probed(Probe, ProbeOutcome),
    Answer(Backend, IpAddr),
}

pub(super) struct World {
    pub(super) now: Instant,
    pub(super) servers: Vec<Server>,
    /// Each sends something every 10 ms.
    pub(super) clients: Vec<Client>,
    /// How a policy makes the endpoints on other nodes fail this node's probes.
    pub(super) probes_denied: Option<FailureCause>,
    pub(super) service: Service,
    pub(super) detector: Detector,
    pub(super) ejections: usize,
    pub(super) probes: usize,
    pub(super) reassigned: Vec<Attempt>,
    rules: Rules,
    events: BTreeMap<Instant, Vec<Event>>,
    sent: usize,
}

struct Rules {
    now: Instant,
    planner: Planner,
    answers: HashMap<Backend, Instant>,
    served: HashMap<IpAddr, Instant>,
}

impl Observations for Rules {
    fn plan(&mut self, service: &Name) -> Option<Arc<Plan>> {
        self.planner.plan(service).cloned()
    }

    fn last_answer(&mut self, _: Protocol, backend: Backend) -> Option<Duration> {
        Some(self.now - *self.answers.get(&backend)?).filter(|&age| age < SECOND)
    }

    fn has_served(&mut self, client: IpAddr, _: Destination) -> bool {
        self.served.get(&client).is_some_and(|&it| self.now - it < 5 * SECOND)
    }
}

pub(super) fn backend(index: usize) -> Backend {
    Backend { address: std::net::Ipv4Addr::from(0x0a00_0000 + index as u32).into(), port: 1 }
}

fn index(backend: Backend) -> u32 {
    let IpAddr::V4(address) = backend.address else { unreachable!() };
    address.to_bits() - 0x0a00_0000
}

impl World {
    pub(super) fn new(protocol: Protocol, port: u16, servers: Vec<Server>) -> Self {
        let (now, port) = (Instant::now(), NonZeroU16::new(port).unwrap());
        let service = Service {
            cluster_ips: PerFamily { v4: Some(CLUSTER_IP), v6: None },
            ports: [ServicePort {
                name: "".into(),
                protocol,
                port,
                last_port: None,
                node_port: None,
            }]
            .into(),
            ..Service::default()
        };
        let planner = Planner::new(&Routing::default());
        let mut world = Self {
            now,
            servers,
            clients: vec![Client::default()],
            probes_denied: None,
            service,
            detector: Detector::new(index),
            ejections: 0,
            probes: 0,
            reassigned: Vec::new(),
            rules: Rules { now, planner, answers: HashMap::new(), served: HashMap::new() },
            events: BTreeMap::new(),
            sent: 0,
        };
        world.sync();
        world
    }

    pub(super) fn with_affinity(mut self) -> Self {
        self.service.affinity = NonZeroU32::new(60);
        self.sync();
        self
    }

    /// Commits the Service and its servers as they now are.
    pub(super) fn sync(&mut self) {
        let endpoint = |(index, server): (usize, &Server)| Endpoint {
            address: backend(index).address,
            pod: PodId::new([server.pod]),
            conditions: Conditions { ready: true, serving: true, terminating: false },
            node: if server.is_local { Place::Here } else { Place::Elsewhere },
            node_hint: Place::Unstated,
            zone_hint: None,
        };
        let PortId { service, key } = self.port();
        let slice = Slice {
            service: service.clone(),
            family: Family::V4,
            ports: [SlicePort { name: "".into(), protocol: key.protocol, port: NonZeroU16::MIN }]
                .into(),
            endpoints: self.servers.iter().enumerate().map(endpoint).collect(),
            zone_hints: Box::default(),
            local_pods: Box::default(),
            pod_names: Default::default(),
            weight: 1,
        };
        let snapshot =
            Snapshot { service: Some(self.service.clone().into()), slices: [slice.into()].into() };
        self.rules.planner.update(
            &Routing::default(),
            None,
            &[],
            vec![(service, snapshot)],
            &mut Vec::new(),
        );
    }

    fn port(&self) -> PortId {
        PortId {
            service: Name::new("default", "web"),
            key: PortKey::new(Family::V4, &self.service.ports[0]),
        }
    }

    fn port_plan(&self) -> PortPlan {
        let PortId { service, key } = self.port();
        self.rules.planner.plan(&service).unwrap().select_port(key).unwrap()
    }

    /// The servers that are ejected, or have yet to pass their trial.
    pub(super) fn out(&self) -> Vec<usize> {
        let port = self.port_plan();
        let out =
            port.observed().filter(|(_, it)| it.ejection().is_some() || *it == Health::OnTrial);
        out.map(|(it, _)| index(it.backend) as usize).collect()
    }

    /// The server that gets an attempt after `failed` has failed it.
    pub(super) fn retry_after(&self, failed: usize) -> Option<usize> {
        let next = self.port_plan().distribution(Policy::Cluster)?.after(backend(failed))?;
        Some(index(next) as usize)
    }

    pub(super) fn run(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.step();
        }
    }

    /// Time passes, in which the detector does not run.
    pub(super) fn stall(&mut self, time: Duration) {
        self.now += time;
    }

    /// The server answers a client now.
    pub(super) fn answer(&mut self, server: usize) {
        self.rules.answers.insert(backend(server), self.now);
    }

    /// Some server answers `client` now.
    pub(super) fn serve(&mut self, client: IpAddr) {
        self.rules.served.insert(client, self.now);
    }

    /// How long it takes until exactly the servers `wanted` are out. Gives up after ten minutes.
    pub(super) fn time_until_out(&mut self, wanted: &[usize]) -> Duration {
        let began = self.now;
        while self.out() != wanted && self.now - began < 600 * SECOND {
            self.step();
        }
        self.now - began
    }

    /// The rules report a failure, whether or not there was one.
    pub(super) fn report(
        &mut self,
        server: usize,
        cause: FailureCause,
        client: SocketAddr,
        at: Instant,
    ) {
        let port = self.port();
        let destination = Destination::new(CLUSTER_IP, port.key.protocol, port.key.number.get());
        let failure = Failure { port, cause, client, destination, pin: server as u32, at };
        self.events.entry(at).or_default().push(Event::Report(failure));
    }

    fn step(&mut self) {
        self.now += STEP;
        self.rules.now = self.now;
        (0..self.clients.len()).for_each(|client| self.send(client));
        while let Some(due) = self.events.first_entry().filter(|it| *it.key() <= self.now) {
            for event in due.remove() {
                match event {
                    Event::Report(it) => {
                        self.detector.handle_failure(&it, &mut self.rules, self.now)
                    }
                    Event::Probed(it, outcome) => {
                        self.detector.handle_probe(&it, outcome, &mut self.rules, self.now)
                    }
                    Event::Answer(backend, client) => {
                        self.rules.answers.insert(backend, self.now);
                        self.rules.served.insert(client, self.now);
                    }
                }
            }
            self.act();
        }
        if self.detector.poll_timeout().is_some_and(|at| at <= self.now) {
            self.detector.handle_timeout(&mut self.rules, self.now);
            self.act();
        }
    }

    fn send(&mut self, number: usize) {
        let (port, Client { denied, has_one_flow }) =
            (self.port_plan(), self.clients[number].clone());
        self.sent += 1;
        let turn = if has_one_flow { number } else { self.sent / self.clients.len() + number };
        let to =
            port.distribution(Policy::Cluster).unwrap().choose(([0; 4], 0).into(), turn as u64);
        let client = SocketAddr::new([192, 168, 0, number as u8].into(), turn as u16);
        let (server, is_tcp) = (index(to) as usize, port.port.protocol == Protocol::Tcp);
        let (fault, delay) = (denied.or(self.servers[server].fault), self.servers[server].delay);
        let is_cold = self.rules.last_answer(port.port.protocol, to).is_none();
        let is_served =
            self.rules.served.get(&client.ip()).is_some_and(|&it| self.now - it < 5 * SECOND);
        if is_cold && (port.on_trial().contains(&to) || !is_tcp && is_served) {
            self.report(server, FailureCause::Unanswered, client, self.now);
        }
        match fault {
            None => self
                .events
                .entry(self.now + delay)
                .or_default()
                .push(Event::Answer(to, client.ip())),
            Some(FailureCause::Unanswered) => {}
            Some(cause) if is_tcp => self.report(server, cause, client, self.now),
            Some(_) if is_cold && is_served => {
                self.report(server, FailureCause::Unreachable, client, self.now)
            }
            Some(_) => {}
        }
        if is_tcp && (fault == Some(FailureCause::Unanswered) || fault.is_none() && delay > SECOND)
        {
            self.report(server, FailureCause::Unanswered, client, self.now + SECOND);
        }
    }

    fn act(&mut self) {
        while let Some(action) = self.detector.poll_action() {
            match action {
                Action::Probe(probe) => {
                    self.probes += 1;
                    let server = &self.servers[index(probe.backend) as usize];
                    let fault = self.probes_denied.filter(|_| !server.is_local).or(server.fault);
                    let wait = if fault == Some(FailureCause::Unanswered) {
                        Probe::TIMEOUT
                    } else {
                        server.delay + STEP
                    };
                    self.events
                        .entry(self.now + wait)
                        .or_default()
                        .push(Event::Probed(probe, fault.map_or(Ok(()), Err)));
                }
                Action::Reassign(attempt) => self.reassigned.push(attempt),
                Action::Publish(port, health) => {
                    _ = self.rules.planner.set_health(&port.service, port.key, health)
                }
                Action::Ejected(..) => self.ejections += 1,
                Action::Returned(..) => {}
            }
        }
    }
}

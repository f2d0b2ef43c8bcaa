//! What nodes, pods and the client have in common.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    process::Command,
    sync::Arc,
    time::Duration,
};

use crate::{
    Backend, Connection, Family, Finished, Netns, Outcome, Probe, Process, Protocol, Response,
    Tally, Traffic, http, links::Links, probe::SourcePorts, process, tool, traffic, wait_for,
};

const LAB_SYSCTLS: &[(&str, &str)] = &[
    // Rate limits would turn some refusals into silence.
    ("ipv4/icmp_ratemask", "0"),
    ("ipv6/icmp/ratemask", "\n"),
    // A node forwards out of the interface that a packet came in on.
    ("ipv4/conf/all/send_redirects", "0"),
    ("ipv4/conf/default/send_redirects", "0"),
    // These are inherited from the machine.
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
];

/// A namespace with a name and, on its `eth0`, an address in each family.
#[derive(Clone, Debug)]
pub struct Host {
    name: String,
    ips: [IpAddr; 2],
    netns: Netns,
    pub(crate) links: Links,
    source_ports: Arc<SourcePorts>,
}

impl Host {
    pub(crate) fn new(name: &str, ips: [IpAddr; 2]) -> Self {
        let netns = Netns::new();
        netns.sysctl(LAB_SYSCTLS);
        netns.sysctl(&[
            ("ipv6/conf/all/accept_dad", "0"),
            ("ipv6/conf/default/accept_dad", "0"),
            ("ipv6/conf/default/accept_redirects", "0"),
            // It is inherited from the machine.
            ("ipv4/ip_forward", "0"),
        ]);
        let links = Links::open(&netns);
        links.set_up("lo");
        Self { name: name.into(), ips, netns, links, source_ports: Arc::default() }
    }

    /// A host with no link but loopback.
    pub fn isolated() -> Self {
        Self::new("isolated", Family::ALL.map(Family::loopback))
    }

    /// Makes it send redirects and limit its ICMP errors, as the kernel does by default, and check
    /// reverse paths strictly, as many distributions do.
    pub fn use_stock_sysctls(&self) {
        self.netns.sysctl(&[
            ("ipv4/icmp_ratemask", "6168"),
            ("ipv6/icmp/ratemask", "0-1,3-127"),
            ("ipv4/conf/all/send_redirects", "1"),
            ("ipv4/conf/all/rp_filter", "1"),
        ]);
    }

    /// Returns to the settings of a new host.
    pub fn use_lab_sysctls(&self) {
        self.netns.sysctl(LAB_SYSCTLS);
    }

    /// Its name, which its backends put in their answers.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its own address.
    pub fn ip(&self, family: Family) -> IpAddr {
        family.pick(self.ips[0], self.ips[1])
    }

    /// Its own addresses, IPv4 first.
    pub fn ips(&self) -> [IpAddr; 2] {
        self.ips
    }

    /// Its own address, with a port.
    pub fn at(&self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip(family), port)
    }

    /// Its namespace.
    pub fn netns(&self) -> &Netns {
        &self.netns
    }

    /// Gives `eth0` one more address.
    pub fn add_address(&self, ip: IpAddr) {
        self.links.add_address("eth0", ip.into());
    }

    /// This host under another name, and known by other addresses that it has.
    pub fn alias(&self, name: &str, ips: [IpAddr; 2]) -> Self {
        Self { name: name.into(), ips, ..self.clone() }
    }

    /// Takes back an address given by [`add_address`](Self::add_address).
    pub fn remove_address(&self, ip: IpAddr) {
        self.links.remove_address("eth0", ip.into());
    }

    /// Sends what is for `to` through a neighbour on `eth0`.
    pub fn route(&self, to: ipnet::IpNet, gateway: IpAddr) {
        self.links.route(to, "eth0", Some(gateway));
    }

    /// Answers probes on `port` of its own addresses, in all protocols.
    pub fn serve(&self, port: u16) -> Backend {
        Backend::start(&self.netns, &self.name, self.ips, port)
    }

    /// Makes one new connection.
    pub fn probe(&self, protocol: Protocol, to: SocketAddr) -> Outcome {
        self.send(Probe::new(protocol, to))
    }

    /// Makes one new connection, with a chosen source or timeout.
    pub fn send(&self, probe: Probe) -> Outcome {
        self.netns.run(|| probe.send(|| self.source_ports.for_probe()))
    }

    /// Makes `count` new connections, one after another.
    pub fn tally(&self, probe: Probe, count: usize) -> Tally {
        self.netns
            .run(|| (0..count).map(|_| probe.send(|| self.source_ports.for_probe())).collect())
    }

    /// Makes new connections in the background until it is stopped.
    pub fn traffic(&self, probe: Probe) -> Traffic {
        self.parallel_traffic(probe, 1, traffic::PAUSE)
    }

    /// Like [`traffic`](Self::traffic), with several clients that each pause between connections.
    pub fn parallel_traffic(&self, probe: Probe, clients: usize, pause: Duration) -> Traffic {
        Traffic::start(&self.netns, &self.source_ports, probe, clients, pause)
    }

    /// Starts so many new connections each second, in the background.
    pub fn load(&self, probe: Probe, per_second: u32) -> crate::Load {
        crate::Load::start(&self.netns, self.source_ports.clone(), probe, per_second)
    }

    /// Opens a TCP or UDP flow for any number of exchanges.
    pub fn connect(&self, protocol: Protocol, to: SocketAddr) -> Result<Connection, Outcome> {
        self.open(Probe::new(protocol, to))
    }

    /// Like [`connect`](Self::connect), with a chosen source or timeout.
    pub fn open(&self, probe: Probe) -> Result<Connection, Outcome> {
        self.netns.run(|| probe.connect(|| self.source_ports.for_probe()))
    }

    /// Sends an HTTP GET.
    pub fn get(&self, to: SocketAddr, path: &str) -> io::Result<Response> {
        self.netns.run(|| http::get(to, path))
    }

    /// Starts a program here.
    pub fn spawn(&self, command: Command) -> Process {
        Process::spawn(&self.netns, &self.name, command)
    }

    /// Runs a program here to its end, with `input` as its standard input.
    pub fn run(&self, command: Command, input: &str) -> Finished {
        process::run(&self.netns, &self.name, command, input)
    }

    /// Runs an `nft` script, such as `list ruleset`, and returns what it prints. It must succeed.
    #[track_caller]
    pub fn nft(&self, script: &str) -> String {
        let mut nft = tool("nft");
        nft.args(["-f", "-"]);
        self.run(nft, script).success()
    }

    /// Runs commands of `ip`, one on each line, such as `link set eth0 down`. They must succeed.
    #[track_caller]
    pub fn iproute(&self, script: &str) {
        let mut ip = tool("ip");
        ip.args(["-batch", "-"]);
        self.run(ip, &format!("{script}\n")).success();
    }

    /// A new link drops packets until the kernel's deferred work has brought it up.
    pub(crate) fn wait_until_reaches(&self, peers: [IpAddr; 2]) {
        const CLOSED_PORT: u16 = 9;
        for peer in peers {
            let probe = Probe::new(Protocol::Udp, SocketAddr::new(peer, CLOSED_PORT));
            wait_for(
                &format!("{} to reach {peer}", self.name),
                || self.send(probe.timeout(Duration::from_millis(50))),
                |outcome| *outcome == Outcome::Refused,
            );
        }
    }
}

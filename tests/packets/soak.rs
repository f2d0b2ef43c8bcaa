//! Every kind of fault, at random and under traffic. `SOAK=600` runs it for ten minutes, and
//! `SEED=N` picks another sequence.

use std::time::{Duration, Instant};
use std::{env, fs};

use fastrand::Rng;
use sluice_lab::{
    Family, Lab, Node, Pod, Probe, Protocol, Proxy, ProxyCommand, Service, Signal, Source, StubApi,
    wait_for,
};

use crate::support::{Changes, Tables};

/// Each half has every fault at least this often, however slow the machine.
const FEWEST_ROUNDS: u32 = 2;
/// What the allocator may keep without there being a leak.
const MEMORY_SLACK: u64 = 3 << 20;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Outage,
    Relist,
    /// The kernel refuses the next batch, since elements that it edits have gone.
    FailedBatch,
    /// More change notices than the socket holds: ENOBUFS.
    Flood,
    Kill,
}

struct Soak<'a> {
    lab: &'a Lab,
    api: StubApi,
    rng: Rng,
    changes: Changes,
    pods: [Pod; 3],
    /// Takes the traffic. It always has an endpoint, but not the same.
    steady: Service,
    /// Takes the damage.
    victim: Service,
}

#[test]
fn faults_under_traffic_lose_no_connection_and_leak_nothing() {
    let number = |name, default| env::var(name).map_or(default, |it| it.parse().expect(name));
    let (seed, half) = (number("SEED", 1), Duration::from_secs(number("SOAK", 10)) / 2);
    let lab = Lab::new();
    let [node, other] = &lab.nodes;
    let mut soak = Soak {
        lab: &lab,
        api: StubApi::start(&lab),
        rng: Rng::with_seed(seed),
        changes: Changes::new(seed, node),
        pods: [node.pod("one"), node.pod("two"), other.pod("far")],
        steady: Service::new("steady", 100),
        victim: Service::new("victim", 101).exposed(),
    };
    soak.api.apply(&[node.object()]);
    soak.api.apply(&[soak.steady.object(), soak.victim.object()]);
    soak.change();
    let mut proxy = soak.sluice().start();
    let client = node.pod("client");
    let traffic =
        Family::ALL.map(|it| client.traffic(Probe::new(Protocol::Tcp, soak.steady.cluster_ip(it))));

    let lasting = [Fault::Outage, Fault::Relist, Fault::FailedBatch, Fault::Flood];
    soak.run(&mut proxy, &[&lasting[..], &[Fault::Kill; 2]].concat(), half);
    // The rest is one process's life, which first meets every fault once.
    soak.run(&mut proxy, &lasting, Duration::ZERO);
    let (memory, descriptors) = usage(&proxy);
    soak.run(&mut proxy, &lasting, half);

    Tables::compiled(soak.sluice()).wait_until_alone(soak.node());
    for tally in traffic.map(|traffic| traffic.stop()) {
        println!("{tally:?}");
        assert!(tally.failures() == 0 && tally.pods().len() == 3, "seed {seed}: {tally:?}");
    }
    let what = format!("no more than {memory} bytes and {descriptors} descriptors");
    let flat = |now: &(u64, usize)| now.0 <= memory + MEMORY_SLACK && now.1 <= descriptors;
    println!("{what}: {:?}", wait_for(&what, || usage(&proxy), flat));
}

/// Its memory, and its descriptors but for listeners, whose number follows the Services.
fn usage(proxy: &Proxy) -> (u64, usize) {
    let count = |table| {
        let sockets = fs::read_to_string(format!("/proc/{}/net/{table}", proxy.id())).unwrap();
        sockets.lines().filter(|line| line.split_whitespace().nth(3) == Some("0A")).count()
    };
    let open = fs::read_dir(format!("/proc/{}/fd", proxy.id())).unwrap().count();
    (proxy.memory().anonymous, open - count("tcp") - count("tcp6"))
}

/// Commits to another table until the socket of the frozen `proxy` has overflowed.
fn flood(node: &Node, proxy: &Proxy) {
    let drops = || {
        let sockets = fs::read_to_string(format!("/proc/{}/net/netlink", proxy.id())).unwrap();
        let counts = sockets.lines().filter_map(|line| line.split_whitespace().nth(8));
        counts.filter_map(|count| count.parse::<u64>().ok()).sum::<u64>()
    };
    let (before, elements) =
        (drops(), Vec::from_iter((1..2000).map(|it| it.to_string())).join(","));
    // The socket's filter passes only tables whose name starts as ours does.
    let table = "table ip sluice-flood";
    let commit = || {
        node.nft(&format!("{table} {{ set s {{ type mark; elements = {{ {elements} }}; }}; }}"));
        node.nft(&format!("delete {table}"));
        drops()
    };
    wait_for("notices to be lost", commit, |&now| now > before);
}

impl Soak<'_> {
    fn node(&self) -> &Node {
        &self.lab.nodes[0]
    }

    fn sluice(&self) -> ProxyCommand {
        self.node().sluice(&self.api).arg("--detect-local-mode=NodeCIDR")
    }

    fn run(&mut self, proxy: &mut Proxy, faults: &[Fault], at_least: Duration) {
        let (started, mut faults) = (Instant::now(), faults.to_vec());
        for round in 0.. {
            if round >= FEWEST_ROUNDS && started.elapsed() >= at_least {
                break;
            }
            self.rng.shuffle(&mut faults);
            for &fault in &faults {
                self.change();
                self.inflict(fault, proxy);
                self.change();
                self.lab.settle(&self.api, [self.node()]);
            }
        }
    }

    fn change(&mut self) {
        for _ in 0..self.rng.u8(1..12) {
            self.changes.make_one(&self.api);
            let chosen = self.rng.u8(1..8);
            let state = |(index, pod): (usize, &Pod)| match chosen >> index & 1 {
                1 => pod.ready(),
                _ => pod.terminating(),
            };
            let endpoints = Vec::from_iter(self.pods.iter().enumerate().map(state));
            self.api.set_endpoints(&self.steady, &endpoints);
            self.api.set_endpoints(&self.victim, &endpoints);
        }
    }

    fn inflict(&mut self, fault: Fault, proxy: &mut Proxy) {
        let lab = self.lab;
        let node = &lab.nodes[0];
        match fault {
            Fault::Outage => {
                lab.control.nft(
                    "table inet outage { chain in { type filter hook input priority 0; \
                     meta l4proto tcp reject with tcp reset; }; }",
                );
                self.change();
                lab.control.nft("delete table inet outage");
            }
            Fault::Relist => self.api.expire_watches(),
            Fault::FailedBatch | Fault::Flood => {
                proxy.signal(Signal::SIGSTOP);
                if matches!(fault, Fault::Flood) {
                    flood(node, proxy);
                }
                node.nft(
                    "flush map ip sluice nodeport-backends; flush map ip6 sluice nodeport-routes",
                );
                self.change();
                proxy.signal(Signal::SIGCONT);
            }
            Fault::Kill => {
                proxy.kill();
                self.change();
                *proxy = self.sluice().spawn();
            }
        }
    }
}

//! The measurements at one size.

use std::net::UdpSocket;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;
use sluice_lab::{
    Endpoint, Family, Lab, Node, Pod, Population, Probe, Protocol, Proxy, Service, Source, StubApi,
    wait_within,
};

/// Longer than the default min-sync-period, so that each change comes after an idle period.
const QUIET: Duration = Duration::from_millis(15);
const LONGEST: Duration = Duration::from_secs(300);
const SAMPLES: u32 = 200;
const FLOWS: u32 = 250_000;

struct Run<'a> {
    size: Population,
    node: &'a Node,
    api: StubApi,
    pods: [Pod; 2],
    /// Moves from one pod to the other.
    probed: Service,
    switches: usize,
    changes: u32,
    rows: Vec<(&'static str, String)>,
}

pub(crate) fn measure(size: Population) -> Vec<(&'static str, String)> {
    eprintln!("{size}");
    let lab = Lab::new();
    let (node, api) = (&lab.nodes[0], StubApi::start(&lab));
    let pods = [node.pod("one"), node.pod("other")];
    let probed = Service::new("zz-probed", 1).only(Family::V4).protocols(&[Protocol::Tcp]);
    api.apply(&[node.object()]);
    api.apply_service(&probed, &[pods[0].ready()]);
    (0..size.services).for_each(|index| api.apply(&[size.service(index), size.slice(index, 0)]));

    let mut run = Run { size, node, api, pods, probed, switches: 0, changes: 0, rows: Vec::new() };
    let proxy = run.start("Start until Services answer");
    run.memory(&proxy);
    run.single_changes(&proxy);
    run.large_service(&proxy);
    run.burst(&proxy);
    run.idle(&proxy);
    run.relist(&proxy);
    run.full_conntrack(&proxy);
    let longest = field(&proxy.log(), "longest_commit").map(duration).max().expect("a commit");
    run.row("Longest commit", millis(longest));
    drop(proxy);
    let proxy = run.start("Restart until in sync");
    run.row("Peak memory of the restart", megabytes(proxy.memory().peak));
    run.rows
}

impl Run<'_> {
    fn row(&mut self, label: &'static str, value: String) {
        eprintln!("  {label}: {value}");
        self.rows.push((label, value));
    }

    fn start(&mut self, label: &'static str) -> Proxy {
        let started = Instant::now();
        let proxy = self.node.sluice(&self.api).arg("--v=3").spawn();
        wait_for_log(&proxy, "in force", 1);
        self.wait_for_switch();
        self.row(label, format!("{:.2} s", started.elapsed().as_secs_f64()));
        proxy
    }

    fn memory(&mut self, proxy: &Proxy) {
        sleep(Duration::from_secs(2));
        let memory = proxy.memory();
        self.row("Peak memory of the start", megabytes(memory.peak));
        self.row("Memory after it", megabytes(memory.resident));
    }

    fn single_changes(&mut self, proxy: &Proxy) {
        let latency = self.median_switch();
        self.row("Change until a new flow follows it, median", millis(latency));
        let cpu = median((0..SAMPLES).map(|_| {
            let before = proxy.cpu_time();
            self.replace_a_pod();
            sleep(QUIET);
            proxy.cpu_time() - before
        }));
        self.row("CPU for one endpoint change, median", millis(cpu));

        let size = self.size;
        let grown = Population::new(size.services, size.endpoints * 2);
        let cpu = median((0..10).map(|round| {
            let before = proxy.cpu_time();
            self.api.apply(&[[grown, size][round % 2].slice(0, 0)]);
            sleep(QUIET * 10);
            proxy.cpu_time() - before
        }));
        self.row("CPU for a change of class, median", millis(cpu));
    }

    fn large_service(&mut self, proxy: &Proxy) {
        let large = Service::new("large", 2).only(Family::V4).protocols(&[Protocol::Tcp]);
        let slice = |number: u8, skipped: usize| {
            let endpoint = |host| Endpoint::new([[100, 127, number, host].into(); 2], "far");
            let endpoints = Vec::from_iter((1..=100).skip(skipped).map(endpoint));
            large.slice(&format!("large-{number}"), Family::V4, &endpoints)
        };
        self.api.apply(&Vec::from_iter((0..50).map(|it| slice(it, 0)).chain([large.object()])));
        self.switch();
        let (logged, before) = (proxy.log().len(), proxy.cpu_time());
        for number in 0..50 {
            sleep(QUIET * 2);
            self.api.apply(&[slice(number, 1)]);
        }
        sleep(QUIET * 2);
        let cpu = (proxy.cpu_time() - before) / 50;
        let log = proxy.log();
        let most = field(&log[logged..], "operations").map(|it| it.parse::<u32>().unwrap()).max();
        let cost = format!("{} elements, {}", most.expect("a sync"), millis(cpu));
        self.row("One endpoint of 5,000 goes", cost);
    }

    fn burst(&mut self, proxy: &Proxy) {
        let (started, before) = (Instant::now(), proxy.cpu_time());
        for count in 1..=20_000 {
            self.replace_a_pod();
            sleep((Duration::from_micros(500) * count).saturating_sub(started.elapsed()));
        }
        let seconds = started.elapsed().as_secs_f64();
        let load = 100.0 * (proxy.cpu_time() - before).as_secs_f64() / seconds;
        let backlog = self.switch();
        let (rate, backlog) = (20_000.0 / seconds, millis(backlog));
        self.row(
            "10 s of changes: rate, CPU, lag at the end",
            format!("{rate:.0}/s, {load:.0}%, {backlog}"),
        );
    }

    fn idle(&mut self, proxy: &Proxy) {
        // The conntrack cleanup that the burst has caused can wait up to 15 s.
        sleep(Duration::from_secs(17));
        let memory = proxy.memory();
        let endpoints = u64::from(self.size.services * self.size.endpoints);
        let each = memory.anonymous / endpoints;
        self.row("Memory in the steady state", megabytes(memory.resident));
        self.row("Its heap and stacks, for each endpoint", format!("{each} B"));

        let before = proxy.cpu_time();
        sleep(Duration::from_secs(5));
        self.row("CPU in 5 idle seconds", millis(proxy.cpu_time() - before));

        let logged = proxy.log().len();
        let mut service = self.size.service(0);
        service["metadata"]["annotations"] = json!({"note": "unused"});
        self.api.apply(&[service]);
        sleep(QUIET * 10);
        let syncs = field(&proxy.log()[logged..], "operations").count();
        self.row("Syncs for a change to an unused field", syncs.to_string());
    }

    fn relist(&mut self, proxy: &Proxy) {
        let (before, lists) = (proxy.memory().resident, proxy.log().matches("listed").count());
        std::fs::write(format!("/proc/{}/clear_refs", proxy.id()), "5").expect("reset the peak");
        self.api.expire_watches();
        wait_for_log(proxy, "listed", lists + 4);
        let growth = proxy.memory().peak as f64 / before as f64;
        self.row("Peak memory of a relist, to that before", format!("{growth:.2}x"));
    }

    /// Each switch causes a conntrack cleanup, since the Service now has a UDP port too.
    fn full_conntrack(&mut self, proxy: &Proxy) {
        self.probed = self.probed.clone().protocols(&[Protocol::Tcp, Protocol::Udp]);
        self.api.apply(&[self.probed.object()]);
        self.node.netns().sysctl(&[("netfilter/nf_conntrack_udp_timeout", "600")]);
        self.node.netns().run(|| {
            for host in 0..5 {
                let socket = UdpSocket::bind(("127.0.0.1", 0)).expect("bind");
                for port in 1..=(FLOWS / 5) as u16 {
                    socket
                        .send_to(&[], (std::net::Ipv4Addr::new(127, 0, 1, host), port))
                        .expect("send");
                }
            }
        });
        let logged = proxy.log().len();
        let latency = self.median_switch();
        let log = proxy.log();
        let entries = field(&log[logged..], "entries").last().expect("a sweep").to_owned();
        let slowest = (log[logged..].lines().filter(|line| line.contains("synced")))
            .flat_map(|line| field(line, "took").map(duration))
            .max();
        let (latency, slowest) = (millis(latency), millis(slowest.expect("a sync")));
        self.row(
            "Under conntrack sweeps: entries, median change, slowest sync",
            format!("{entries}, {latency}, {slowest}"),
        );
        self.node.netns().run(|| sluice_lab::tool("conntrack").arg("-F").output()).expect("flush");
    }

    fn replace_a_pod(&mut self) {
        let (index, round) = (self.changes % self.size.services, self.changes / self.size.services);
        self.changes += 1;
        self.api.apply(&[self.size.slice(index, round + 1)]);
    }

    fn median_switch(&mut self) -> Duration {
        median((0..SAMPLES).map(|_| {
            sleep(QUIET);
            self.switch()
        }))
    }

    fn switch(&mut self) -> Duration {
        self.switches += 1;
        let started = Instant::now();
        self.api.set_endpoints(&self.probed, &[self.pods[self.switches % 2].ready()]);
        self.wait_for_switch();
        started.elapsed()
    }

    fn wait_for_switch(&self) {
        let probe = Probe::new(Protocol::Tcp, self.probed.cluster_ip(Family::V4)).timeout(QUIET);
        let (wanted, started) = (self.pods[self.switches % 2].name(), Instant::now());
        while self.node.send(probe).pod() != Some(wanted) {
            assert!(started.elapsed() < LONGEST, "no connection has reached {wanted}");
            sleep(started.elapsed() / 20);
        }
    }
}

fn wait_for_log(proxy: &Proxy, text: &str, count: usize) {
    wait_within(LONGEST, text, || proxy.log().matches(text).count(), |&seen| seen >= count);
}

/// The values of a field in a log.
fn field<'a>(log: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    log.split_whitespace().filter_map(move |word| word.strip_prefix(name)?.strip_prefix('='))
}

fn duration(text: &str) -> Duration {
    let units = [("ns", 1e-9), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0)];
    let seconds =
        |(unit, size): (_, f64)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * size);
    Duration::from_secs_f64(units.into_iter().find_map(seconds).expect("a duration"))
}

fn median(samples: impl Iterator<Item = Duration>) -> Duration {
    let mut samples = Vec::from_iter(samples);
    samples.sort();
    samples[samples.len() / 2]
}

fn millis(time: Duration) -> String {
    let millis = time.as_secs_f64() * 1e3;
    format!("{millis:.*} ms", if millis < 10.0 { 2 } else { 0 })
}

fn megabytes(bytes: u64) -> String {
    format!("{:.0} MB", bytes as f64 / 1e6)
}

//! The measurements at one size.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;
use sluice_lab::measure::figures::{size, time, times};
use sluice_lab::measure::samples::Samples;
use sluice_lab::{
    Family, Lab, Node, Pod, Population, Probe, Protocol, Proxy, Service, Source, StubApi,
    wait_within,
};

/// Longer than the default min-sync-period, so that each change comes after an idle period.
const QUIET: Duration = Duration::from_millis(15);
const LONGEST: Duration = Duration::from_secs(300);
const SAMPLES: u32 = 200;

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
    let proxy = run.start();
    run.memory(&proxy);
    run.single_changes(&proxy);
    run.burst(&proxy);
    run.idle(&proxy);
    run.relist(&proxy);
    run.rows
}

impl Run<'_> {
    fn row(&mut self, label: &'static str, value: String) {
        eprintln!("  {label}: {value}");
        self.rows.push((label, value));
    }

    fn start(&self) -> Proxy {
        let proxy = self.node.sluice(&self.api).arg("--v=3").spawn();
        wait_for_log(&proxy, "in force", 1);
        self.wait_for_switch();
        proxy
    }

    fn memory(&mut self, proxy: &Proxy) {
        sleep(Duration::from_secs(2));
        self.row("Memory after the start", size(proxy.memory().resident as f64));
    }

    fn single_changes(&mut self, proxy: &Proxy) {
        let cpu = Samples::new((0..SAMPLES).map(|_| {
            let before = proxy.cpu_time();
            self.replace_a_pod();
            sleep(QUIET);
            (proxy.cpu_time() - before).as_secs_f64()
        }));
        self.row("CPU for one endpoint change, median", time(cpu.median()));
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
        let (rate, backlog) = (20_000.0 / seconds, time(backlog.as_secs_f64()));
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
        self.row("Memory in the steady state", size(memory.resident as f64));
        self.row("Its heap and stacks, for each endpoint", format!("{each} B"));

        let before = proxy.cpu_time();
        sleep(Duration::from_secs(5));
        self.row("CPU in 5 idle seconds", time((proxy.cpu_time() - before).as_secs_f64()));

        let logged = proxy.log().len();
        let mut service = self.size.service(0);
        service["metadata"]["annotations"] = json!({"note": "unused"});
        self.api.apply(&[service]);
        sleep(QUIET * 10);
        let syncs = proxy.log()[logged..].matches("operations=").count();
        self.row("Syncs for a change to an unused field", syncs.to_string());
    }

    fn relist(&mut self, proxy: &Proxy) {
        let (before, lists) = (proxy.memory().resident, proxy.log().matches("listed").count());
        std::fs::write(format!("/proc/{}/clear_refs", proxy.id()), "5").expect("reset the peak");
        self.api.expire_watches();
        wait_for_log(proxy, "listed", lists + 4);
        let growth = proxy.memory().peak as f64 / before as f64;
        self.row("Peak memory of a relist, to that before", times(growth));
    }

    fn replace_a_pod(&mut self) {
        let (index, round) = (self.changes % self.size.services, self.changes / self.size.services);
        self.changes += 1;
        self.api.apply(&[self.size.slice(index, round + 1)]);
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

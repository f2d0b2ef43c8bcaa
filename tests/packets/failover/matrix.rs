//! Each kind of failure is rescued for every client, policy and family, with and without affinity,
//! and at each kind of frontend.
//!
//! Each case has a Service of its own, so that no case profits from an ejection that another has
//! caused. Its client is the hardest to serve: it makes one connection at a time, repeats a SYN
//! only after 1 and 3 s, and gives up after 5 s.

use std::fmt;
use std::thread;
use std::time::Duration;

use sluice_lab::Frontend::{ClusterIp, LoadBalancer, NodePort};
use sluice_lab::addresses::LAN;
use sluice_lab::{
    Backend, Endpoint, Family, Frontend, Host, Node, POD_PORT, Pod, Protocol, Service, Source,
    Tally, wait_for,
};

use super::{fail, metric, tcp, use_exponential_syn_timers};
use crate::support::Site;

const STAGGER: Duration = Duration::from_millis(25);

#[test]
fn refusals_are_rescued() {
    let site = Site::new();
    let ([a, b], [client, survivor, _]) = (&site.lab.nodes, &site.pods);
    let (near, far) = (a.pod("closed-here"), b.pod("closed-there"));
    let hosts = [host_network(a, "closed-on-node", 100), host_network(b, "closed-on-other", 101)];
    let victims = [near.ready(), far.ready(), hosts[0].0.clone(), hosts[1].0.clone()];
    Matrix::new(&site, client, survivor.ready(), &victims).assert_rescued(&[], || {
        near.stop();
        far.stop();
        hosts.iter().for_each(|(_, server)| server.stop());
    });
}

#[test]
fn icmp_errors_are_rescued() {
    let site = Site::new();
    let ([a, b], [client, survivor, _]) = (&site.lab.nodes, &site.pods);
    let pods = [a.pod("rejects"), a.pod("no-route"), a.pod("no-arp"), b.pod("no-route-there")];
    let [rejects, no_route, no_arp, no_route_there] = &pods;
    let victims = pods.each_ref().map(Pod::ready);
    let matrix = Matrix::new(&site, client, survivor.ready(), &victims);
    matrix.without_the_node_as_client_of(no_route).assert_rescued(&[], || {
        fail(rejects, "reject with icmpx admin-prohibited");
        replace_route(no_route, "unreachable");
        replace_route(no_route_there, "unreachable");
        stop_answering_arp(no_arp);
    });
}

#[test]
fn silence_is_rescued() {
    let site = Site::new();
    let (node, [client, survivor, _]) = (site.node(), &site.pods);
    let lost_node = site.lab.extra_node(3);
    for family in Family::ALL {
        node.route(lost_node.pod_cidrs().net(family), lost_node.ip(family));
        lost_node.route(node.pod_cidrs().net(family), node.ip(family));
    }
    let pods = [node.pod("drops"), node.pod("black-hole"), node.pod("filtered")];
    let ([drops, black_hole, filtered], lost) = (&pods, lost_node.pod("lost"));
    let (on_lost_node, _server) = host_network(&lost_node, "on-lost-node", 100);
    let victims = [&pods.each_ref().map(Pod::ready)[..], &[lost.ready(), on_lost_node]].concat();
    let matrix = Matrix::new(&site, client, survivor.ready(), &victims);
    matrix.without_the_node_as_client_of(black_hole).assert_rescued(&[], || {
        fail(drops, "drop");
        replace_route(black_hole, "blackhole");
        let [v4, v6] = filtered.ips();
        let rules = format!("priority 0; ip daddr {v4} drop; ip6 daddr {v6} drop;");
        node.nft(&format!(
            "table inet firewall {{
                chain forward {{ type filter hook forward {rules} }}
                chain output {{ type filter hook output {rules} }}
            }}"
        ));
        lost_node.iproute("link set eth0 down");
    });
}

#[test]
fn a_host_network_endpoint_on_this_node_takes_over_and_fails() {
    let site = Site::new();
    let (node, [client, closed, _]) = (site.node(), &site.pods);
    let [(survivor, _a), (drops, _b), (rejects, _c)] =
        [("survivor", 100), ("drops", 101), ("rejects", 102)]
            .map(|(name, number)| host_network(node, name, number));
    let rules = [(&drops, "drop"), (&rejects, "reject")].map(|(endpoint, verdict)| {
        let [v4, v6] = endpoint.ips;
        format!("ip daddr {v4} {verdict}; th dport {POD_PORT} ip6 daddr {v6} {verdict}")
    });
    Matrix::new(&site, client, survivor, &[closed.ready(), drops, rejects]).assert_rescued(
        &[],
        || {
            closed.stop();
            rules.iter().for_each(|rules| fail(node, rules));
        },
    );
}

#[test]
fn pods_on_a_bridge_are_rescued_with_br_netfilter() {
    assert_rescued_on_a_bridge("1", &[]);
}

/// Replies then cross the bridge untranslated, so no Service works unless it masquerades.
#[test]
fn pods_on_a_bridge_are_rescued_without_br_netfilter() {
    assert_rescued_on_a_bridge("0", &["--masquerade-all"]);
}

fn assert_rescued_on_a_bridge(br_netfilter: &str, flags: &[&str]) {
    let site = Site::new();
    let node = site.node();
    node.netns().sysctl(&[
        ("bridge/bridge-nf-call-iptables", br_netfilter),
        ("bridge/bridge-nf-call-ip6tables", br_netfilter),
    ]);
    let [client, survivor] = ["pod", "survivor"].map(|name| node.bridged_pod(name));
    let pods = ["closed", "rejects", "drops", "deleted"].map(|name| node.bridged_pod(name));
    let ([closed, rejects, drops, deleted], victims) = (&pods, pods.each_ref().map(Pod::ready));
    let mut matrix = Matrix::new(&site, &client, survivor.ready(), &victims);
    // Not even `--masquerade-all` masquerades a pod at the external frontends of a Local Service.
    matrix.cases.retain(|it| {
        br_netfilter == "1"
            || !(it.is_local && it.frontend != ClusterIp && it.client.name() == "pod")
    });
    matrix.assert_rescued(flags, || {
        closed.stop();
        fail(rejects, "reject");
        fail(drops, "drop");
        deleted.unplug();
        node.iproute("neigh flush dev cni0");
    });
}

#[test]
fn a_pod_is_rescued_from_itself_and_by_itself() {
    let site = Site::new();
    let [one, two, _] = &site.pods;
    Matrix::new(&site, one, one.ready(), &[two.ready()]).assert_rescued(&[], || two.stop());

    let site = Site::new();
    let [one, two, _] = &site.pods;
    Matrix::new(&site, one, two.ready(), &[one.ready()]).assert_rescued(&[], || one.stop());
}

/// A server on one more address of `node`.
fn host_network(node: &Node, name: &str, number: u32) -> (Endpoint, Backend) {
    let ips = LAN.pair(number);
    ips.into_iter().for_each(|ip| node.add_address(ip));
    (Endpoint::new(ips, node.name()), node.alias(name, ips).serve(POD_PORT))
}

/// Replaces the route from its node to `pod` by one of another `kind`.
fn replace_route(pod: &Pod, kind: &str) {
    pod.node().iproute(&pod.ips().map(|ip| format!("route replace {kind} {ip}")).join("\n"));
}

fn stop_answering_arp(pod: &Pod) {
    pod.iproute("address flush dev eth0");
    pod.node().iproute(&pod.ips().map(|ip| format!("neigh flush to {ip}")).join("\n"));
}

struct Case<'a> {
    service: Service,
    victim: &'a Endpoint,
    client: &'a Host,
    frontend: Frontend,
    is_local: bool,
    has_affinity: bool,
}

impl fmt::Display for Case<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { service, victim, client, frontend, is_local, has_affinity } = self;
        write!(f, "{}: {} fails {} at {frontend:?}", service.name(), victim.ips[0], client.name())?;
        write!(f, ", Local: {is_local}, affinity: {has_affinity}")
    }
}

/// Each Service has one victim, the survivor on this node, and the pod `far` on the other.
struct Matrix<'a> {
    site: &'a Site,
    survivor: Endpoint,
    cases: Vec<Case<'a>>,
}

impl<'a> Matrix<'a> {
    fn new(site: &'a Site, pod: &'a Host, survivor: Endpoint, victims: &'a [Endpoint]) -> Self {
        let mut cases = Vec::new();
        for client in [pod, site.node(), &site.lab.client] {
            use_exponential_syn_timers(client);
            for victim in victims {
                let variants = [(false, false), (false, true), (true, false), (true, true)];
                let possible = |(is_local, _): &_| !is_local || victim.node == site.node().name();
                for (is_local, has_affinity) in variants.into_iter().filter(possible) {
                    // The frontends take turns, which keeps the number of Services small.
                    let frontend = [ClusterIp, NodePort, LoadBalancer][cases.len() % 3];
                    let service = service(cases.len() as u16 + 1, is_local, has_affinity);
                    cases.push(Case { service, victim, client, frontend, is_local, has_affinity });
                }
            }
        }
        Self { site, survivor, cases }
    }

    /// If the node has no route for a SYN of its own, the kernel drops it within the translation,
    /// and no rule sees where it was going.
    fn without_the_node_as_client_of(mut self, unroutable: &Pod) -> Self {
        let node = self.site.node().name();
        self.cases.retain(|it| it.client.name() != node || it.victim.ips != unroutable.ips());
        self
    }

    /// Pins the clients to the victims, breaks those, and connects until every Service has ejected
    /// its victim. That shows that each case has met the failure.
    fn assert_rescued(&self, flags: &[&str], break_victims: impl FnOnce()) {
        let Self { site, survivor, cases } = self;
        let objects = |others: &[Endpoint]| {
            let endpoints = |case: &Case<'_>| [std::slice::from_ref(case.victim), others].concat();
            Vec::from_iter(cases.iter().flat_map(|it| it.service.objects(&endpoints(it))))
        };
        site.manifests.apply(&objects(&[]));
        let _proxy = site.sluice().arg("--min-sync-period=0").args(flags.iter().copied()).start();
        let mut tallies = vec![Tally::default(); 2 * cases.len()];
        self.connect(1, &mut tallies.clone());
        site.apply(&objects(&[survivor.clone(), site.pods[2].ready()]));

        break_victims();
        let causes = ["refused", "unreachable", "unanswered"];
        let ejected = || {
            self.connect(8, &mut tallies);
            causes.map(|cause| metric(site.node(), "ejections_total", cause) as usize)
        };
        let all = 2 * cases.len();
        wait_for(&format!("{all} ejections"), ejected, |it| it.iter().sum::<usize>() >= all);
        self.connect(2, &mut tallies);
    }

    /// Makes `count` more connections for each case and family, and judges all so far.
    fn connect(&self, count: usize, tallies: &mut [Tally]) {
        let runs = self.cases.iter().flat_map(|case| Family::ALL.map(|family| (case, family)));
        let wrong = thread::scope(|scope| {
            let threads = Vec::from_iter(runs.zip(tallies).map(|((case, family), tally)| {
                // A debug build on a busy machine cannot eject hundreds of endpoints in one instant.
                thread::sleep(STAGGER);
                scope.spawn(move || {
                    let to = case.service.address(case.frontend, family, self.site.node());
                    for _ in 0..count {
                        *tally.0.entry(case.client.send(tcp(to))).or_default() += 1;
                        if !self.is_right(case, tally) {
                            return Some(format!("{case}, {family:?}: {tally:?}"));
                        }
                    }
                    None
                })
            }));
            Vec::from_iter(threads.into_iter().filter_map(|it| it.join().unwrap()))
        });
        assert!(wrong.is_empty(), "{} cases went wrong:\n{}", wrong.len(), wrong.join("\n"));
    }

    fn is_right(&self, case: &Case<'_>, tally: &Tally) -> bool {
        // The external policy does not bind clients inside the cluster.
        let is_bound =
            case.frontend == ClusterIp || case.client.name() == self.site.lab.client.name();
        let has_left_node = case.is_local && is_bound && tally.pods().contains(&"far");
        let has_moved_twice = case.has_affinity && tally.pods().len() > 1;
        tally.failures() == 0 && !has_left_node && !has_moved_twice
    }
}

fn service(number: u16, is_local: bool, has_affinity: bool) -> Service {
    let service = Service::new(&format!("web-{number}"), number).protocols(&[Protocol::Tcp]);
    let service =
        if is_local { service.external_local().internal_local() } else { service.exposed() };
    if has_affinity { service.affinity(600) } else { service }
}

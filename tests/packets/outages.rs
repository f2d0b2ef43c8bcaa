//! The API server fails. No connection and no health check may, and afterwards the rules catch up.

use std::{
    fs,
    sync::mpsc::{self, RecvTimeoutError::Timeout},
    thread,
    time::Duration,
};

use serde_json::{Value, json};
use sluice_lab::{
    ApiFault, ControlPlane, Family, Family::V4, HEALTHZ_PORT, Lab, Node, Pod, Probe, Protocol::Tcp,
    Proxy, Service, Source, StubApi, User, addresses::LAN, wait_for, wait_for_eq, wait_within,
    write_atomically,
};

use crate::metrics::Scrape;

/// Enough for a busy machine to restart an API server, and for the longest pause after that.
const LONG_WAIT: Duration = Duration::from_secs(120);
/// One for each kind.
const WATCHES: usize = 4;

/// A Service that must work throughout, and two that change during the outage.
struct Scene {
    lab: Lab,
    old: Pod,
    new: Pod,
    steady: Service,
    moved: Service,
    deleted: Service,
}

impl Scene {
    fn new() -> Self {
        let lab = Lab::new();
        let [old, new] = ["old", "new"].map(|name| lab.nodes[0].pod(name));
        // Its name comes last, so half a list lacks it.
        let steady = Service::new("steady", 1).external_local();
        let (moved, deleted) = (Service::new("moved", 2), Service::new("deleted", 3));
        Self { lab, old, new, steady, moved, deleted }
    }

    fn with_stub() -> (Self, StubApi, Proxy) {
        let scene = Self::new();
        let api = StubApi::start(&scene.lab);
        api.apply(&[scene.node().object()]);
        scene.populate(&api);
        let proxy = scene.node().sluice(&api).start();
        wait_for_eq("the open watches", || api.open_watches(), WATCHES);
        (scene, api, proxy)
    }

    fn node(&self) -> &Node {
        &self.lab.nodes[0]
    }

    fn populate(&self, source: &impl Source) {
        for service in [&self.steady, &self.moved, &self.deleted] {
            source.apply_service(service, &[self.old.ready()]);
        }
    }

    fn change(&self, source: &impl Source) {
        source.set_endpoints(&self.moved, &[self.new.ready()]);
        source.delete_service(&self.deleted);
    }

    fn assert_unchanged(&self, node: &Node) {
        for service in [&self.moved, &self.deleted] {
            assert_eq!(node.probe(Tcp, service.cluster_ip(V4)).pod(), Some("old"));
        }
    }

    /// Waits for the rules of [`change`](Self::change), and for the metric to say so.
    #[track_caller]
    fn wait_until_current(&self, node: &Node, limit: Duration) {
        let pod = |service: &Service| {
            let probe = Probe::new(Tcp, service.cluster_ip(V4));
            node.send(probe.timeout(Duration::from_millis(200))).pod().map(String::from)
        };
        let observe = || (staleness(node), pod(&self.moved), pod(&self.deleted));
        wait_within(limit, "the changes", observe, |it| *it == (0.0, Some("new".into()), None));
    }

    /// Runs `fault` beside new connections and a load balancer's checks, none of which may fail.
    fn without_loss(&self, fault: impl FnOnce()) {
        let (client, node) = (&self.lab.client, self.node());
        let health = |port, path| client.get(node.at(V4, port), path).map(|it| it.status);
        let round = || {
            let outcome = client.probe(Tcp, self.steady.load_balancer(V4));
            let checks = [health(HEALTHZ_PORT, "/healthz"), health(self.steady.health_port(), "/")];
            let passed = outcome.pod().is_some() && matches!(checks, [Ok(200), Ok(200)]);
            (!passed).then(|| format!("{outcome:?}, {checks:?}"))
        };
        wait_for("the first answers", round, Option::is_none);
        let (running, ended) = mpsc::channel::<()>();
        let failures = thread::scope(|scope| {
            let traffic = scope.spawn(move || {
                let mut failures = Vec::new();
                while ended.recv_timeout(Duration::from_millis(25)) == Err(Timeout) {
                    failures.extend(round());
                }
                failures
            });
            let running = running;
            fault();
            drop(running);
            traffic.join().unwrap()
        });
        assert_eq!(failures, [""; 0]);
    }
}

fn staleness(node: &Node) -> f64 {
    Scrape::of(node).value("sluice_watch_stale_seconds").expect("the metric")
}

#[track_caller]
fn wait_for_requests(api: &StubApi, text: &str, more: usize) {
    let goal = api.requests(text).len() + more;
    wait_for(text, || api.requests(text).len(), |&count| count >= goal);
}

#[track_caller]
fn wait_long_for_log(proxy: &Proxy, text: &str) {
    wait_within(LONG_WAIT, text, || proxy.log().contains(text), |&found| found);
}

pub(crate) fn a_silent_server_is_given_up() {
    let (scene, api, proxy) = Scene::with_stub();
    scene.without_loss(|| {
        api.abandon_watches();
        api.set_fault(Some(ApiFault::Status(503)));
        scene.change(&api);
        wait_long_for_log(&proxy, "the server has sent nothing for 85s");
        assert!(staleness(scene.node()) >= 85.0, "the silence itself counts");
        wait_long_for_log(&proxy, "the rules may be stale");
        scene.assert_unchanged(scene.node());

        api.set_fault(None);
        scene.wait_until_current(scene.node(), LONG_WAIT);
    });
}

#[test]
fn errors_are_retried_ever_more_slowly() {
    // The least that the pauses between so many requests can add up to.
    for (code, requests, least_ms) in [(500, 6, 1550), (429, 3, 2000)] {
        let (scene, api, proxy) = Scene::with_stub();
        scene.without_loss(|| {
            let before = api.requests("/services?").len();
            api.set_fault(Some(ApiFault::Status(code)));
            scene.change(&api);
            wait_for_requests(&api, "/services?", requests);
            let times = api.requests("/services?").split_off(before);
            assert!(times[requests - 1] - times[0] >= Duration::from_millis(least_ms), "{times:?}");
            assert!(staleness(scene.node()) > 1.0);
            scene.assert_unchanged(scene.node());

            api.set_fault(None);
            scene.wait_until_current(scene.node(), LONG_WAIT);
        });
        let log = proxy.log();
        let warnings = log.lines().filter(|it| it.contains("cannot watch services"));
        assert_eq!(warnings.filter(|it| it.contains(&format!("answers {code}"))).count(), 1);
        proxy.wait_for_log("watching services again");
        assert_eq!(api.requests("/services?resourceVersion=").len(), 1, "one list is enough");
    }
}

#[test]
fn a_relist_counts_only_when_it_is_whole() {
    for (fault, lists) in
        [(ApiFault::CutLists, 3), (ApiFault::SlowLists, 1), (ApiFault::Status(410), 3)]
    {
        let (scene, api, _proxy) = Scene::with_stub();
        scene.without_loss(|| {
            // The watches miss the changes, and then cannot be resumed.
            api.set_fault(Some(ApiFault::Status(503)));
            scene.change(&api);
            api.expire_watches();
            api.set_fault(Some(fault));
            let count =
                || api.requests("/v1/services?").len() - api.requests("/services?watch").len();
            wait_for("relists", count, |&count| count > lists);
            wait_for("staleness", || staleness(scene.node()), |&seconds| seconds > 1.0);
            scene.assert_unchanged(scene.node());

            api.set_fault(None);
            scene.wait_until_current(scene.node(), LONG_WAIT);
        });
    }
}

#[test]
fn a_first_list_counts_only_with_its_last_page() {
    let scene = Scene::new();
    let api = StubApi::start(&scene.lab);
    scene.populate(&api);
    scene.change(&api);
    api.set_page_size(1);

    // A page that fails is asked for again from the start. After a 410 the list comes in one piece.
    // Only a node without rules asks for pages, so each case has its own.
    for (node, cure) in scene.lab.nodes.iter().zip([None, Some(ApiFault::LaterPages(410))]) {
        api.apply(&[node.object()]);
        api.set_fault(Some(ApiFault::LaterPages(500)));
        let proxy = node.sluice(&api).spawn();
        wait_for_requests(&api, "/services?continue=", 3);
        proxy.wait_for_status("/healthz", 503);
        assert_eq!(node.nft("list tables"), "");

        api.set_fault(cure);
        proxy.wait_until_healthy();
        scene.wait_until_current(node, LONG_WAIT);
        assert_eq!(node.probe(Tcp, scene.steady.cluster_ip(V4)).pod(), Some("old"));
    }
}

#[test]
fn a_process_that_starts_during_an_outage_answers_from_the_kernel() {
    let (scene, api, predecessor) = Scene::with_stub();
    let (balancer, node) = (&scene.lab.client, scene.node());
    let (steady, idle) = (&scene.steady, Service::new("idle", 4).external_local());
    api.apply_service(steady, &[scene.old.ready(), scene.new.ready()]);
    api.apply_service(&idle, &[scene.old.terminating()]);
    scene.lab.settle(&api, [node]);
    let (balancer_ip, unnamed_ip) = (steady.load_balancer(V4).ip(), LAN.nth(V4, 100));
    node.iproute(&format!("route add local {balancer_ip} dev eth0"));
    node.add_address(unnamed_ip);
    let ask = |address| balancer.get(address, "/").ok().map(|it| (it.status, it.body));
    let answers = || {
        let on_node = |it: &Service| Family::ALL.map(|family| node.at(family, it.health_port()));
        let elsewhere = [balancer_ip, unnamed_ip].map(|ip| (ip, steady.health_port()).into());
        [on_node(steady), on_node(&idle), elsewhere].map(|addresses| addresses.map(ask))
    };
    let statuses = || answers().map(|pair| pair.map(|it| it.map(|(status, _)| status)));
    wait_for_eq("the health ports", statuses, [[Some(200); 2], [Some(503); 2], [Some(200), None]]);
    let before = answers();

    // A server that refuses, and one that hangs. Each process starts beside its predecessor, as in a
    // rollout, and then loses it.
    let mut proxy = predecessor;
    for fault in [ApiFault::Status(503), ApiFault::SlowLists] {
        api.set_fault(Some(fault));
        let successor = node.sluice(&api).spawn();
        successor.wait_for_log("another instance runs");
        proxy = successor;
        proxy.wait_for_status("/healthz", 200);
        wait_for_eq("the health ports", answers, before.clone());
        proxy.wait_for_status("/readyz", 503);
    }
    drop(proxy);
    let proxy = node.sluice(&api).spawn();
    proxy.wait_for_status("/healthz", 200);
    wait_for_eq("the health ports", answers, before);

    scene.without_loss(|| {
        api.delete_service(&idle);
        api.set_endpoints(steady, &[scene.new.ready()]);
        api.set_fault(None);
        proxy.wait_until_healthy();
        wait_for_eq("the deleted Service's port", || ask(node.at(V4, idle.health_port())), None);
    });
}

#[test]
fn a_machine_that_comes_back_without_its_connections_is_noticed() {
    let (scene, api, _proxy) = Scene::with_stub();
    let (control, port) = (&scene.lab.control, api.address().port());
    scene.without_loss(|| {
        control.nft(&format!(
            "table ip cut {{
                chain out {{ type filter hook output priority 0; tcp sport {port} drop; }}
            }}"
        ));
        api.set_fault(Some(ApiFault::Reset));
        wait_for_eq("the open watches", || api.open_watches(), 0);
        api.set_fault(None);
        scene.change(&api);
        scene.assert_unchanged(scene.node());

        control.nft("delete table ip cut");
        // Well before the limit on silence.
        scene.wait_until_current(scene.node(), sluice_lab::DEADLINE);
    });
}

/// One restart serves both nodes: the second meets only that, and the first then a 401 and a 403.
#[test]
fn a_restart_a_rotated_token_and_a_missing_permission_are_outlasted() {
    let scene = Scene::new();
    let (cluster, [node, other]) = (ControlPlane::start(&scene.lab), &scene.lab.nodes);
    scene.populate(&cluster);

    let read = |user| serde_json::from_slice::<Value>(&fs::read(cluster.kubeconfig(user)).unwrap());
    let token = |user| read(user).unwrap()["users"][0]["user"]["token"].take();
    let beside = |name| cluster.kubeconfig(User::Admin).with_file_name(name);
    let (token_file, kubeconfig) = (beside("rotated.token"), beside("rotated.kubeconfig"));
    let mut config = read(User::KubeProxy).unwrap();
    config["users"][0]["user"] = json!({"tokenFile": token_file});
    write_atomically(&kubeconfig, &config.to_string());
    write_atomically(&token_file, token(User::KubeProxy).as_str().unwrap());
    let proxy = node.sluice(&cluster).arg(format!("--kubeconfig={}", kubeconfig.display())).start();
    let as_admin = format!("--kubeconfig={}", cluster.kubeconfig(User::Admin).display());
    let _other = other.sluice(&cluster).arg(as_admin).start();

    scene.without_loss(|| {
        cluster.stop_api_server();
        proxy.wait_for_log("check the server's address");
        wait_for("staleness", || staleness(other), |&seconds| seconds > 0.0);
        cluster.revoke(User::KubeProxy);
        cluster.restart_api_server();
        scene.change(&cluster);
        scene.wait_until_current(other, LONG_WAIT);

        wait_long_for_log(&proxy, "check that the token");
        write_atomically(&token_file, token(User::Newcomer).as_str().unwrap());
        let missing =
            r#""list" and "watch" on "endpointslices" in the API group "discovery.k8s.io""#;
        wait_long_for_log(&proxy, missing);
        scene.assert_unchanged(node);

        const RBAC: &str = "rbac.authorization.k8s.io";
        cluster.api.create(&json!({
            "apiVersion": format!("{RBAC}/v1"),
            "kind": "ClusterRoleBinding",
            "metadata": {"name": "newcomer"},
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "system:node-proxier"},
            "subjects": [{"apiGroup": RBAC, "kind": "User", "name": User::Newcomer.name()}],
        }));
        scene.wait_until_current(node, LONG_WAIT);
    });
}

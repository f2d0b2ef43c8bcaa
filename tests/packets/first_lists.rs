//! What a start reads and writes while its list of slices is still arriving.

use serde_json::json;
use sluice_lab::{
    ApiFault, Family, Population, Protocol, Proxy, Service, Source, StubApi, wait_for,
};

use crate::support::{Site, Tables, patient};

const WRITTEN_EARLY: &str = "wrote Services ahead of the first sync";
const READ_EARLY: &str = "read the tables ahead of the first sync";

/// So many Services that half of them are worth writing early.
struct Scene {
    site: Site,
    api: StubApi,
    /// By their names, these are in the first half of a list.
    early: [Service; 2],
    late: Service,
}

impl Scene {
    fn new() -> Self {
        let site = Site::new();
        let (api, many) = (StubApi::start(&site.lab), Population::new(600, 2));
        api.apply(&[site.node().object()]);
        (0..many.services).for_each(|it| api.apply(&[many.service(it), many.slice(it, 0)]));
        let early = [Service::new("aardvark", 1), Service::new("antelope", 2)];
        let late = Service::new("zebra", 3);
        for service in early.iter().chain([&late]) {
            api.apply_service(service, &[site.pods[0].ready()]);
        }
        Self { site, api, early, late }
    }

    /// A daemon that has half the slices, and has logged `line`.
    #[track_caller]
    fn pause_at(&self, line: &str) -> Proxy {
        self.api.set_fault(Some(ApiFault::SlowSlices));
        let proxy = self.site.node().sluice(&self.api).arg("-v=3").spawn();
        proxy.wait_for_log(line);
        proxy
    }

    /// Lets the list end, and checks the rules of the first sync.
    #[track_caller]
    fn finish(&self, proxy: &Proxy) {
        self.api.set_fault(None);
        proxy.wait_for_log("the rules are in force");
        assert_eq!([&self.early[0], &self.late].map(|it| self.reaches(it)), [true; 2]);
        self.assert_current();
        assert!(!proxy.log().contains("ERROR"), "{}", proxy.log());
    }

    #[track_caller]
    fn assert_current(&self) {
        let node = self.site.node();
        Tables::compiled(node.sluice(&self.api)).wait_until_alone(node);
    }

    fn reaches(&self, service: &Service) -> bool {
        let probe = patient(Protocol::Tcp, service.cluster_ip(Family::V4));
        self.site.node().send(probe).pod().is_some()
    }

    fn remove_route_of(&self, service: &Service) {
        let ip = service.cluster_ip(Family::V4).ip();
        self.site
            .node()
            .nft(&format!("delete element ip sluice address-routes {{ {ip} . tcp . 80 }}"));
    }
}

#[test]
fn new_tables_are_filled_early_but_meet_no_packet_before_the_lists_are_whole() {
    let scene = Scene::new();
    let (node, proxy) = (scene.site.node(), scene.pause_at(WRITTEN_EARLY));
    let tables = node.nft("list ruleset");
    assert!(tables.contains("default/aardvark") && !tables.contains("default/zebra"));
    assert!(!tables.contains(" hook "), "{tables}");
    proxy.wait_for_status("/healthz", 503);

    scene.api.delete_service(&scene.early[1]);
    scene.api.apply_service(&scene.early[0].clone().exposed(), &[scene.site.pods[1].ready()]);
    scene.finish(&proxy);
    assert_eq!(proxy.log().matches("read the tables").count(), 1, "{}", proxy.log());
}

#[test]
fn early_work_is_not_trusted_after_another_program_has_changed_the_tables() {
    let scene = Scene::new();
    for line in [WRITTEN_EARLY, READ_EARLY] {
        let proxy = scene.pause_at(line);
        scene.remove_route_of(&scene.early[0]);
        scene.finish(&proxy);
        assert!(!proxy.log().contains("repaired"), "the first sync has missed it");
    }
}

#[test]
fn early_work_is_not_used_after_the_node_has_changed() {
    let scene = Scene::new();
    let proxy = scene.pause_at(WRITTEN_EARLY);
    let mut node = scene.site.node().object();
    node["status"]["addresses"] = json!([{"type": "InternalIP", "address": "192.0.2.7"}]);
    scene.api.apply(&[node]);
    scene.finish(&proxy);
}

#[test]
fn half_filled_tables_are_taken_over_after_a_kill_and_in_a_hand_over() {
    let scene = Scene::new();
    let node = scene.site.node();
    scene.pause_at(WRITTEN_EARLY).kill();
    let proxy = scene.pause_at(READ_EARLY);
    let from_cache = scene.api.requests("/endpointslices?resourceVersion=0");
    assert_eq!(from_cache.len(), 2, "a node without rules needs no etcd");
    scene.finish(&proxy);
    drop(proxy);

    node.nft("flush ruleset");
    let old = scene.pause_at(WRITTEN_EARLY);
    let new = scene.pause_at("another instance runs");
    scene.finish(&new);
    assert!(!new.log().contains("ahead of the first sync"), "{}", new.log());
    drop(new);
    scene.api.delete_service(&scene.early[1]);
    wait_for(
        "the old instance to write",
        || node.nft("list ruleset"),
        |it| !it.contains("antelope"),
    );
    scene.assert_current();
    old.assert_running();
}

#[test]
fn the_early_version_of_a_service_that_is_then_refused_never_comes_into_force() {
    let scene = Scene::new();
    let (node, refused) = (scene.site.node(), &scene.early[1]);
    scene.pause_at(WRITTEN_EARLY).kill();
    // It has room for only one of the Service's three ports.
    let key = "ipv4_addr . inet_proto . inet_service . ipv4_addr";
    node.nft(&format!("table ip sluice {{ set allowed-sources-8 {{ type {key}; size 1; }}; }}"));
    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["10.0.0.0/8"]}});
    scene.api.apply_service(&refused.clone().exposed().with(ranges), &[scene.site.pods[0].ready()]);
    scene.api.set_fault(None);

    let proxy = node.sluice(&scene.api).start();
    assert!(proxy.wait_for_log("set aside").contains("default/antelope"));
    assert!(scene.reaches(&scene.early[0]));
    assert!(!node.nft("list table ip sluice").contains("default/antelope"));
}

//! Someone else changes our tables, and the kernel refuses our changes.

use std::panic::{self, AssertUnwindSafe};
use std::process::{Child, Stdio};
use std::{fs, io::Write, time::Duration};

use nix::sys::{ptrace, wait};
use nix::unistd::Pid;

use serde_json::json;
use sluice_lab::{
    Family, Host, POD_PORT, Population, Probe, Protocol, Service, Source, StubApi, tool, wait_for,
    wait_for_eq,
};

use crate::{
    inspect::{ask, sluice},
    metrics::{Scrape, wait_for_value},
    support::{Site, Tables, patient},
};

const REPAIRS: &str = "sluice_repairs_total";
const READINGS: &str =
    r#"kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family="IPv4"}"#;
const REFUSED: &str = r#"sluice_objects_with_problems{reason="RulesRefused"}"#;
/// It has room for one frontend with source ranges.
pub(crate) const CRAMPED: &str = "table ip sluice {
    set restricted { type ipv4_addr . inet_proto . inet_service; size 1; }
}";

/// Replaces sluice's IPv4 table by one with an owner, which no one else can change. That table goes
/// when this is dropped.
pub(crate) struct TableLock(Child);

impl TableLock {
    pub(crate) fn new(node: &Host) -> Self {
        let mut nft = tool("nft");
        nft.arg("-i").stdin(Stdio::piped()).stdout(Stdio::null());
        let owner = node.netns().run(|| nft.spawn()).unwrap();
        let seize = b"delete table ip sluice; add table ip sluice { flags owner; }\n";
        owner.stdin.as_ref().unwrap().write_all(seize).unwrap();
        wait_for("an owner", || node.nft("list ruleset ip"), |it| it.contains("flags owner"));
        Self(owner)
    }
}

impl Drop for TableLock {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        _ = self.0.wait();
    }
}

#[track_caller]
fn assert_reaches(client: &Host, service: &Service, pod: &str) {
    let outcome = client.send(patient(Protocol::Tcp, service.cluster_ip(Family::V4)));
    assert_eq!(outcome.pod(), Some(pod), "{}: {outcome:?}", service.name());
}

#[test]
fn every_kind_of_damage_is_repaired_counted_and_put_down_to_its_author() {
    let site = Site::new();
    let (node, web) = (site.node(), Service::new("web", 1));
    site.manifests.apply_service(&web, &[site.pods[0].ready()]);
    let sluice = || site.sluice().arg("--sync-period=1h");
    let whole = Tables::compiled(sluice());
    let ip = web.cluster_ip(Family::V4).ip();
    let frontend = format!("{ip} . tcp . 80");
    let damages = [
        "flush ruleset".to_owned(),
        "flush table ip sluice".into(),
        "delete table ip6 sluice".into(),
        "add table ip sluice { flags dormant; }".into(),
        "flush chain ip sluice output; delete chain ip sluice output".into(),
        "add chain ip sluice output { policy drop; }".into(),
        "add chain ip sluice extra { type filter hook forward priority 0; policy drop; }".into(),
        "flush chain ip sluice services".into(),
        "insert rule ip sluice cluster-ip-4 drop".into(),
        "flush map ip sluice address-backends".into(),
        "flush map ip sluice routes".into(),
        format!("delete element ip sluice address-routes {{ {frontend} }}"),
        format!(
            "delete element ip sluice address-routes {{ {frontend} }}
            add element ip sluice address-routes {{ {frontend} : 7 }}
            add element ip sluice routes {{ 7 : drop }}"
        ),
        format!("add element ip sluice address-routes {{ {ip} . tcp . 81 : 7 }}"),
    ];
    // More for one process would be slowed down.
    for damages in damages.chunks(5) {
        let proxy = sluice().start();
        for (count, damage) in (1..).zip(damages) {
            println!("{damage}");
            node.nft(damage);
            wait_for_value(node, REPAIRS, count);
            whole.wait_until_alone(node);
            assert_reaches(node, &web, "one");
        }
        let report = proxy.wait_for_log("repaired the rules");
        assert!(report.contains(r#""nft" (process "#), "{report}");
    }
}

#[test]
fn a_flow_that_began_without_rules_is_translated_after_the_repair() {
    let site = Site::new();
    let (node, web) = (site.node(), Service::new("web", 1));
    let many = Population::new(1000, 2);
    let objects = (0..many.services).flat_map(|it| [many.service(it), many.slice(it, 0)]);
    site.manifests.apply(&Vec::from_iter(objects));
    site.manifests.apply_service(&web, &[site.pods[0].ready()]);
    let proxy = site.sluice().arg("-v=4").start();
    proxy.wait_for_log("swept conntrack");

    proxy.signal(sluice_lab::Signal::SIGSTOP);
    // The rule keeps conntrack and NAT at work, as a CNI's does.
    node.nft(
        "flush ruleset
        table ip cni { chain out { type nat hook postrouting priority 100; oif 9999 masquerade; }; }",
    );
    let mut flow = site.pods[1].connect(Protocol::Udp, web.cluster_ip(Family::V4)).unwrap();
    assert_eq!(flow.exchange().pod(), None);
    proxy.signal(sluice_lab::Signal::SIGCONT);

    wait_for("the flow to be answered", || flow.exchange(), |it| it.pod() == Some("one"));
    println!("{}", proxy.wait_for_log("repaired the rules"));
}

#[test]
fn other_tables_stay_and_neither_their_commits_nor_ours_cause_a_reading() {
    let site = Site::new();
    let (node, web) = (site.node(), Service::new("web", 1));
    node.nft("table ip cni { set pods { type mark; }; }");
    let _proxy = site.sluice().arg("--sync-period=100ms").start();
    // Enough for a commit during which sluice does not listen.
    let many = Population::new(30, 100);
    let objects = (0..many.services).flat_map(|it| [many.service(it), many.slice(it, 0)]);
    site.apply(&Vec::from_iter(objects));
    for round in 0..10 {
        node.nft(&format!("add element ip cni pods {{ {round} }}"));
        site.apply(&web.objects(&[site.pods[round % 2].ready()]));
    }
    assert_eq!(Scrape::of(node).value(READINGS), Some(1.0));

    let theirs = node.nft("list table ip cni");
    node.nft("delete table ip sluice");
    wait_for_value(node, REPAIRS, 1);
    assert_eq!(node.nft("list table ip cni"), theirs);
}

#[test]
fn repeated_damage_slows_repairs_down_but_does_not_end_them() {
    let site = Site::new();
    let (node, web) = (site.node(), Service::new("web", 1));
    site.manifests.apply_service(&web, &[site.pods[0].ready()]);
    let proxy = site.sluice().start();
    for count in 1..=6 {
        node.nft("flush ruleset");
        wait_for_value(node, REPAIRS, count);
    }
    proxy.wait_for_log("the next repair waits 1s");
    assert_reaches(node, &web, "one");
}

#[test]
fn writes_that_keep_failing_fail_the_health_checks() {
    let site = Site::new();
    let (node, balancer) = (site.node(), &site.lab.client);
    let web = Service::new("web", 1).external_local();
    site.manifests.apply_service(&web, &[site.pods[0].ready()]);
    let proxy = site.sluice().arg("--sync-period=200ms").start();
    let wait_for_all = |status| {
        for path in ["/healthz", "/livez"] {
            proxy.wait_for_status(path, status);
        }
        let ask = || balancer.get(node.at(Family::V4, web.health_port()), "/");
        wait_for_eq("the health port", || ask().ok().map(|it| it.status), Some(status));
    };
    wait_for_all(200);

    let lock = TableLock::new(node);
    wait_for_all(503);
    assert_eq!(Scrape::of(node).value(REFUSED), Some(0.0));

    drop(lock);
    wait_for_all(200);
    assert_reaches(node, &web, "one");
}

#[test]
fn a_sync_thread_that_is_stuck_between_syncs_fails_the_health_checks() {
    let site = Site::new();
    let proxy = site.sluice().arg("--sync-period=200ms").start();
    let threads =
        fs::read_dir(format!("/proc/{}/task", proxy.id())).unwrap().map(|it| it.unwrap().path());
    let mut threads = threads.filter(|it| fs::read_to_string(it.join("comm")).unwrap() == "sync\n");
    let path = threads.next().expect("a thread named sync");
    let thread = Pid::from_raw(path.file_name().unwrap().to_str().unwrap().parse().unwrap());
    let is_idle = || fs::read_to_string(path.join("wchan")).unwrap();
    wait_for("the thread to wait for a change", is_idle, |it| it.contains("futex"));

    // A tracer can stop one thread, and leave the others running.
    ptrace::seize(thread, ptrace::Options::empty()).expect("the right to trace a child");
    ptrace::interrupt(thread).unwrap();
    wait::waitpid(thread, Some(wait::WaitPidFlag::__WALL)).unwrap();
    site.manifests.apply_service(&Service::new("web", 1), &[site.pods[0].ready()]);
    let status = || proxy.get("/livez").map(|it| it.status).ok();
    let failed = panic::catch_unwind(AssertUnwindSafe(|| wait_for_eq("/livez", status, Some(503))));
    // A traced thread cannot be reaped, so it is released even if the test fails.
    ptrace::detach(thread, None).unwrap();
    failed.unwrap();
    proxy.wait_for_status("/livez", 200);
}

#[test]
fn a_service_that_the_kernel_refuses_keeps_its_rules_and_holds_up_no_other() {
    let site = Site::new();
    let (node, balancer) = (site.node(), &site.lab.client);
    let [one, two, _] = &site.pods;
    node.nft(CRAMPED);
    let service = |name, number| {
        let open = Service::new(name, number).protocols(&[]);
        open.port("http", Protocol::Tcp, 80, POD_PORT).external_local()
    };
    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["0.0.0.0/1", "::/1"]}});
    let first = service("first", 1).with(ranges.clone());
    let (second, other) = (service("second", 2), service("the-other", 3));
    site.manifests.apply_service(&first, &[one.ready()]);
    site.manifests.apply_service(&second, &[one.ready()]);
    let proxy = site.sluice().start();
    let weight = || {
        let reply = balancer.get(node.at(Family::V4, second.health_port()), "/").ok()?;
        reply.header("X-Load-Balancing-Endpoint-Weight")?.parse::<u32>().ok()
    };
    wait_for_eq("the health port's count", weight, Some(1));
    let traffic = node.traffic(Probe::new(Protocol::Tcp, second.cluster_ip(Family::V4)));

    let refused = second.clone().with(ranges.clone()).objects(&[one.ready(), two.ready()]);
    site.apply(&[refused, other.objects(&[two.ready()])].concat());
    wait_for_value(node, REFUSED, 1);
    assert!(proxy.wait_for_log("set aside").contains("default/second"));
    let daemon = &ask(node, &["status"])["daemon"];
    assert_eq!(daemon["refused"], json!(["default/second"]));
    assert!(daemon["refusedServices"] == 1 && daemon["inSync"] == false, "{daemon}");
    assert!(sluice(node, &["status"]).success().contains(" default/second\n"));
    let outdated = |service| ask(node, &["explain", service])["outdated"].clone();
    assert_eq!(["default/first", "default/second"].map(outdated), [false, true]);
    assert_reaches(node, &other, "two");
    site.apply(&other.objects(&[one.ready()]));
    assert_reaches(node, &other, "one");

    // Neither its changes nor its timed retries make the other Services wait for a read-back.
    let (readings, tries) =
        (Scrape::of(node).value(READINGS), || proxy.log().matches("set aside").count());
    let goal = tries() + 3;
    for pods in [&[two.ready()][..], &[one.ready(), two.ready()]] {
        site.apply(&second.clone().with(ranges.clone()).objects(pods));
    }
    wait_for("three more tries", tries, |&count| count >= goal);
    assert_eq!(Scrape::of(node).value(READINGS), readings);

    traffic.wait_for_more(50);
    let tally = traffic.stop();
    assert_eq!((tally.failures(), tally.pods()), (0, vec!["one"]), "{tally:?}");
    assert_eq!(weight(), Some(1));
    proxy.wait_until_healthy();

    site.manifests.delete_service(&first);
    wait_for_value(node, REFUSED, 0);
    assert_eq!(weight(), Some(2));
    let probe = Probe::new(Protocol::Tcp, second.cluster_ip(Family::V4));
    assert_eq!(node.tally(probe.timeout(Duration::from_secs(10)), 64).pods(), ["one", "two"]);
}

#[test]
fn a_service_refused_in_the_first_sync_gets_one_event_however_often_it_is_tried() {
    let site = Site::new();
    let (node, api) = (site.node(), StubApi::start(&site.lab));
    node.nft(CRAMPED);
    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["0.0.0.0/1", "::/1"]}});
    let refused = Service::new("refused", 1).exposed().with(ranges);
    let other = Service::new("the-other", 2);
    api.apply(&[node.object()]);
    for service in [&refused, &other] {
        api.apply_service(service, &[site.pods[0].ready()]);
    }
    let _proxy = node.sluice(&api).start();
    assert_reaches(node, &other, "one");

    let limited = || Scrape::of(node).value(r#"sluice_events_total{outcome="limited"}"#);
    wait_for("another try", limited, |&count| count >= Some(1.0));
    let posted = || api.posted().into_iter().filter(|it| it["reason"] == "RulesRefused").collect();
    let events = wait_for("the Event", posted, |it: &Vec<_>| !it.is_empty());
    let [event] = &events[..] else { panic!("{events:?}") };
    assert_eq!(event["type"], "Warning");
    assert_eq!(event["regarding"]["name"], "refused");
    assert!(event["note"].as_str().unwrap().contains("set aside"), "{event}");
}

#[test]
fn a_service_refused_after_a_restart_keeps_its_old_rules_until_it_is_accepted_or_deleted() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    node.nft(CRAMPED);
    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["0.0.0.0/1", "::/1"]}});
    let service = |name, number| Service::new(name, number).protocols(&[Protocol::Tcp]).exposed();
    let first = service("first", 1).with(ranges.clone());
    // It has chains that no other Service needs.
    let (mended, deleted) = (service("mended", 2).affinity(600), service("to-delete", 3));
    site.manifests.apply_service(&first, &[two.ready()]);
    for service in [&mended, &deleted] {
        site.manifests.apply_service(service, &[one.ready()]);
    }
    let old = site.sluice().start();
    let traffic = one.traffic(Probe::new(Protocol::Tcp, mended.cluster_ip(Family::V4)));
    old.kill();

    for service in [&mended, &deleted] {
        site.manifests.apply_service(&service.clone().with(ranges.clone()), &[two.ready()]);
    }
    let proxy = site.sluice().start();
    wait_for_value(node, REFUSED, 2);
    assert_reaches(node, &deleted, "one");
    for target in ["default/to-delete", &deleted.cluster_ip(Family::V4).to_string()] {
        let finished = sluice(node, &["explain", target]);
        assert!(finished.stderr.contains("the kernel refuses"), "{finished:?}");
    }
    let tries = || proxy.log().matches("set aside").count();
    wait_for("two more tries of each", tries, |&count| count >= 6);
    let other = Service::new("the-other", 4);
    for pod in [one, two] {
        site.apply(&other.objects(&[pod.ready()]));
        assert_reaches(node, &other, pod.name());
    }
    traffic.wait_for_more(50);
    let tally = traffic.stop();
    assert_eq!((tally.failures(), tally.pods()), (0, vec!["one"]), "{tally:?}");

    // As a client it stays pinned, so only its slots count.
    let has_slot = || node.nft("list ruleset").contains(&format!(": {} . ", one.ip(Family::V4)));
    assert!(has_slot());
    site.manifests.delete_service(&deleted);
    site.apply(&mended.objects(&[two.ready()]));
    wait_for_value(node, REFUSED, 0);
    assert_reaches(node, &mended, "two");
    wait_for_eq("whether the old pod has a slot", has_slot, false);
    assert!(!node.nft("list ruleset").contains("to-delete"));
    assert!(!proxy.log().contains("cannot"), "{}", proxy.log());
}

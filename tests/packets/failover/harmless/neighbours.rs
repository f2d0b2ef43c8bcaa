//! Failover leaves alone what other programs and other parts of the node rely on.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use sluice_lab::Family::V4;
use sluice_lab::addresses::LAN;
use sluice_lab::{
    DEADLINE, Family, HEALTHZ_PORT, Outcome, Protocol, Proxy, Service, Source, wait_for,
};

use super::super::{tcp, wait_for_ejected};
use super::refusals::refusal_and_syns;
use super::{Case, ICMP, RESET, assert_none_ejected, ip};
use crate::support::Site;

#[test]
fn the_health_ports_count_ejected_endpoints() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let case = Case::new(1, &[one, two]).with(Service::external_local);
    site.manifests.apply(&case.objects());
    let _proxy = site.start(&[]);
    let ask = |port| site.lab.client.get(node.at(V4, port), "/healthz").ok();
    let health = || ask(case.service.health_port()).map(|it| (it.status, it.body));
    let before = wait_for("the health port", health, Option::is_some);

    let _load = site.lab.client.load(tcp(case.service.load_balancer(V4)), 20);
    for (pod, ejected) in [(one, 1), (two, 2)] {
        case.filter(pod, "input", RESET);
        wait_for_ejected(node, "refused", ejected);
        site.apply(&[]);
        assert_eq!((health(), ask(HEALTHZ_PORT).unwrap().status), (before.clone(), 200));
    }
}

#[test]
fn another_programs_translation_is_not_retried() {
    let site = Site::new();
    let (node, [one, two, far]) = (site.node(), &site.pods);
    let case = Case::new(1, &[one, two]).with(Service::exposed);
    site.manifests.apply(&case.objects());
    let _proxy = site.start(&[]);
    // NodePorts are served only on the node's primary address.
    let second = LAN.nth(V4, 100);
    node.add_address(second);
    for (number, refusal) in [(2, RESET), (3, ICMP)] {
        let foreign = Case::new(number, &[far]);
        foreign.filter(far, "input", refusal);
        for to in [node.at(V4, 7000), SocketAddr::new(second, case.service.node_port())] {
            let (address, port, target) = (to.ip(), to.port(), far.at(V4, foreign.port));
            node.nft(&format!(
                "table ip hostports {{ chain in {{ type nat hook prerouting priority dstnat; ip daddr {address} tcp dport {port} dnat to {target}; }}; }}"
            ));
            assert_eq!(refusal_and_syns(one, to), (Outcome::Refused, 1), "{to}: {refusal}");
            node.nft("delete table ip hostports");
        }
    }
}

#[test]
fn refusals_are_rescued_while_another_program_holds_the_log_group() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let case = Case::new(1, &[one, two]);
    case.filter(one, "input", RESET);
    site.manifests.apply(&case.objects());
    let held = node.netns().run(|| sluice_netfilter::log::listen(sluice_rules::LOG_GROUP)).unwrap();
    let proxy = site.start(&[]);
    proxy.wait_for_log("if another program listens to NFLOG group");
    let probe = tcp(case.service.cluster_ip(V4));
    assert_eq!(node.tally(probe, 30).failures(), 0);
    assert_none_ejected(&proxy, node);

    drop(held);
    let _load = node.load(probe, 20);
    wait_for_ejected(node, "refused", 1);
}

#[test]
fn path_mtu_discovery_works() {
    const SIZE: usize = 100_000;
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let mut case = Case::new(1, &[]);
    case.endpoints = vec![one.ready(), two.ready()];
    site.manifests.apply(&case.objects());
    let (proxy, client) = (site.start(&[]), node.pod("client"));
    for (family, pod) in Family::ALL.into_iter().flat_map(|it| [(it, one), (it, two)]) {
        let link = if pod.name() == "one" { "pod2" } else { "pod3" };
        ip(node, &format!("route replace {} dev {link} mtu lock 1300", pod.ip(family)));
        let listener = pod.netns().run(|| TcpListener::bind(pod.at(family, case.port))).unwrap();
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            stream.read_exact(&mut vec![0; SIZE]).unwrap();
            stream.write_all(b"!").unwrap();
        });
    }
    for family in Family::ALL {
        let to = case.service.cluster_ip(family);
        // The first datagram of a flow meets the error before any answer, as a failure would.
        let flow = client.connect(Protocol::Udp, to).unwrap();
        flow.socket().send(&[0; 1400]).unwrap();
        let error = wait_for("the error", || flow.socket().take_error().unwrap(), Option::is_some);
        assert_eq!(error.unwrap().raw_os_error(), Some(nix::libc::EMSGSIZE));
        ip(&client, &format!("{} route flush cache", family.pick("-4", "-6")));

        let connection = client.connect(Protocol::Tcp, to).unwrap();
        let mut stream = connection.socket();
        stream.set_write_timeout(Some(DEADLINE)).unwrap();
        stream.write_all(&vec![0; SIZE]).unwrap();
        stream.read_exact(&mut [0]).unwrap();
    }
    assert_none_ejected(&proxy, node);
}

/// The rules pass a number from one look-up to the next in the priority of a packet that may show
/// a failure, and then clear it. That leaves SYNs, and datagrams to a silent endpoint.
#[test]
fn marks_are_kept_and_so_is_the_priority_of_established_connections() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let case = Case::new(1, &[one, two]);
    case.filter(one, "input", RESET);
    site.manifests.apply(&case.objects());
    site.start(&[]).kill();
    let tag = "meta l4proto tcp meta mark set 0x10100 meta priority set 0x10002";
    let check = "meta l4proto tcp jump check";
    node.nft(&format!(
        "table inet cni {{
            counter seen {{}}
            counter changed {{}}
            chain check {{
                counter name seen
                meta mark & 0xffffbfff != 0x10100 counter name changed
                tcp flags & (syn | rst) == 0 meta priority != 0x10002 counter name changed
            }}
            chain before-in {{ type filter hook prerouting priority -300; {tag}; }}
            chain before-out {{ type filter hook output priority -300; {tag}; }}
            chain after-in {{ type filter hook prerouting priority 300; {check}; }}
            chain after-out {{ type filter hook output priority 300; {check}; }}
        }}"
    ));
    for (client, family) in [&*node.pod("client"), node].into_iter().zip(Family::ALL) {
        assert_eq!(client.tally(tcp(case.service.cluster_ip(family)), 30).failures(), 0);
    }
    let is_zero = |name| node.nft(&format!("list counter inet cni {name}")).contains("packets 0 ");
    assert_eq!((is_zero("seen"), is_zero("changed")), (false, true));
}

#[test]
fn the_failover_thread_sleeps_while_nothing_fails() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let case = Case::new(1, &[one, two]);
    site.manifests.apply(&case.objects());
    let proxy = site.start(&[]);
    let load = node.load(tcp(case.service.cluster_ip(V4)), 20);
    let wait_until_asleep = || {
        let wake_ups = || {
            let before = context_switches(&proxy);
            std::thread::sleep(Duration::from_secs(3));
            context_switches(&proxy) - before
        };
        wait_for("3 s without a wake-up", wake_ups, |&it| it == 0);
    };
    wait_until_asleep();

    let before = context_switches(&proxy);
    case.filter(one, "input", RESET);
    wait_for_ejected(node, "refused", 1);
    case.unfilter(one);
    wait_for_ejected(node, "refused", 0);
    assert!(context_switches(&proxy) > before);
    wait_until_asleep();
    load.stop();
}

fn context_switches(proxy: &Proxy) -> u64 {
    let tasks = fs::read_dir(format!("/proc/{}/task", proxy.id())).unwrap();
    let mut statuses =
        tasks.filter_map(|it| fs::read_to_string(it.ok()?.path().join("status")).ok());
    let status = statuses.find(|it| it.starts_with("Name:\tfailover\n")).expect("the thread");
    let counts = status.lines().filter_map(|it| it.split_once("ctxt_switches:\t"));
    counts.map(|(_, count)| count.parse::<u64>().unwrap()).sum()
}

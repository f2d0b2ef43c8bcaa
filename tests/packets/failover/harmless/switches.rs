//! Turning failover off, and what is left of it when its sets are full.

use std::net::Ipv4Addr;

use serde_json::json;
use sluice_lab::Family::V4;
use sluice_lab::{Family, Host, Outcome, Service, Source, write_atomically};

use super::super::{assert_none_failed, tcp, wait_for_ejected};
use super::{Case, RESET, assert_none_ejected};
use crate::support::Site;

fn annotated(service: Service, value: &str) -> Service {
    service.with(json!({"metadata": {"annotations": {"sluice/failover": value}}}))
}

/// Of two endpoints, `one` refuses.
#[track_caller]
fn assert_not_rescued(client: &Host, case: &Case) {
    for family in Family::ALL {
        let tally = client.tally(tcp(case.service.cluster_ip(family)), 100);
        let refused = tally.0.get(&Outcome::Refused).copied().unwrap_or(0);
        assert!((25..=75).contains(&refused) && tally.failures() == refused, "{tally:?}");
    }
}

#[test]
fn the_flag_turns_it_off_and_switching_loses_nothing() {
    let site = Site::new();
    let (node, [one, two, far]) = (site.node(), &site.pods);
    let broken = Case::new(1, &[one, two]);
    let sticky = Case::new(2, &[one, two]).with(|it| it.affinity(600));
    let plain = Case::new(3, &[one, two, far]);
    broken.filter(one, "input", RESET);
    site.manifests.apply(&[&broken, &sticky, &plain].map(Case::objects).concat());
    let (mut proxy, client) = (site.start(&[]), node.pod("client"));
    let address = |case: &Case| case.service.cluster_ip(V4);
    let mut open = client.connect(sluice_lab::Protocol::Tcp, address(&plain)).unwrap();
    let first = open.exchange();
    let loads = [&sticky, &plain].map(|case| client.load(tcp(address(case)), 100));

    for is_on in [false, true, false] {
        proxy.kill();
        proxy = site.sluice().arg(format!("--failover={is_on}")).start();
        loads[0].wait_for_more(20);
        let chains = node.nft("list chains");
        assert_eq!(chains.contains("failover-prerouting"), is_on, "{chains}");
        assert_eq!(
            chains.matches("type filter hook prerouting").count(),
            Family::ALL.len(),
            "{chains}"
        );
        if is_on {
            assert_eq!(client.tally(tcp(address(&broken)), 50).failures(), 0);
            wait_for_ejected(node, "refused", 1);
        } else {
            assert_not_rescued(&client, &broken);
        }
    }
    assert_eq!(open.exchange(), first);
    let [pinned, spread] = loads.map(|it| it.stop());
    [&pinned, &spread].into_iter().for_each(assert_none_failed);
    assert_eq!(pinned.tally().pods().len(), 1);
}

#[test]
fn the_annotation_turns_it_off_and_ends_an_ejection() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let case = Case::new(1, &[one, two]).with(|it| annotated(it, "false"));
    case.filter(one, "input", RESET);
    site.manifests.apply(&case.objects());
    let (proxy, client) = (site.start(&[]), &node.pod("client"));
    assert_not_rescued(client, &case);
    assert_none_ejected(&proxy, node);

    let case = case.with(|it| annotated(it, "off"));
    site.apply(&case.objects());
    let line = proxy.wait_for_log("metadata.annotations[sluice/failover]");
    assert!(line.contains("default/case-1") && line.contains(r#""true" or "false""#), "{line}");
    assert_eq!(client.tally(tcp(case.service.cluster_ip(V4)), 50).failures(), 0);
    wait_for_ejected(node, "refused", 1);

    // People leave out the quotes, which makes the value a boolean in YAML.
    let objects = [case.objects(), vec![node.object()]].concat();
    let documents = Vec::from_iter(objects.iter().map(|it| it.to_string()));
    write_atomically(
        &site.manifests.path(),
        &documents.join("\n---\n").replace(r#""off""#, "false"),
    );
    wait_for_ejected(node, "refused", 0);
    assert_not_rescued(client, &case);
}

#[test]
fn routing_is_as_without_failover_when_a_set_is_full() {
    let site = Site::new();
    let (node, [one, two, far]) = (site.node(), &site.pods);
    let (healthy, broken) = (Case::new(1, &[one, two, far]), Case::new(2, &[one, two]));
    let sticky = Case::new(3, &[one, two, far]).with(|it| it.affinity(600));
    broken.filter(one, "input", RESET);
    site.manifests.apply(&[&healthy, &broken, &sticky].map(Case::objects).concat());
    // It would eject the endpoint, and take the elements for another program's changes.
    site.start(&[]).kill();
    let client = node.pod("client");

    let connection = |it: u32| format!("{} . 1 . 10.0.0.1 . 1", Ipv4Addr::from_bits(it));
    let sets: [(&str, &dyn Fn(u32) -> String); 3] = [
        ("attempts", &|it| format!("{it} timeout 1h : 0:1")),
        ("tried", &|it| format!("{} . 0:1 timeout 1h", connection(it))),
        ("refused", &|it| format!("{} timeout 1h", connection(it))),
    ];
    for (set, element) in sets {
        let set = format!("ip sluice failover-{set}");
        node.nft(&format!("flush {} {set}", if set.ends_with("attempts") { "map" } else { "set" }));
        // Without privilege a transaction must be small.
        for chunk in Vec::from_iter((0..65_535).map(element)).chunks(2500) {
            node.nft(&format!("add element {set} {{ {} }}", chunk.join(",")));
        }
        let tally = |case: &Case| client.tally(tcp(case.service.cluster_ip(V4)), 100);
        let (spread, pinned, refused) = (tally(&healthy), tally(&sticky), tally(&broken));
        assert_eq!((spread.failures(), spread.pods().len()), (0, 3), "{set}");
        assert_eq!((pinned.failures(), pinned.pods().len()), (0, 1), "{set}");
        assert_eq!(refused.0.get(&Outcome::Refused), Some(&refused.failures()), "{set}");
        assert_eq!(refused.pods(), ["two"], "{set}");
        node.nft(&format!("flush {} {set}", if set.ends_with("attempts") { "map" } else { "set" }));
    }
}

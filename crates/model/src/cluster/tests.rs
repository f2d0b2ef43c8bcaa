use super::*;
use crate::{Balancing, Family, Reason};

fn name(name: &str) -> Name {
    Name::new("", name)
}

fn service(called: &str) -> Update {
    Update::present(name(called), Object::Service(Service::default()))
}

fn slice(called: &str, service: &str) -> Update {
    let (ports, endpoints, zone_hints) = Default::default();
    let slice = Slice {
        service: name(service),
        family: Family::V4,
        ports,
        endpoints,
        zone_hints,
        local_pods: Box::default(),
        pod_names: Default::default(),
        weight: 1,
    };
    let triggered = Some(Timestamp::UNIX_EPOCH);
    Update { triggered, ..Update::present(name(called), Object::Slice(slice)) }
}

fn node() -> Update {
    Update::present(
        name("node"),
        Object::Node(Node { zone: Some("east".into()), ..Node::default() }),
    )
}

fn service_cidr() -> Update {
    Update::present(name("main"), Object::ServiceCidr(vec![IpNet::default()]))
}

fn unreadable(Update { key, .. }: Update) -> Update {
    let reason = Reason::InvalidObject;
    let problem = Problem { object: key.clone(), uid: None, reason, message: "bad".into() };
    Update {
        key,
        content: Content::Unreadable,
        problems: vec![problem],
        triggered: None,
        version: 0,
    }
}

fn list(cluster: &mut Cluster, kind: Kind, items: &[Update]) {
    let mut listing = Listing::new(kind);
    for item in items.iter().filter(|item| item.key.kind == kind) {
        cluster.stage(&mut listing, item.clone());
    }
    cluster.finish(listing);
}

fn synced(items: &[Update]) -> Cluster {
    let mut cluster = Cluster::default();
    Kind::ALL.into_iter().for_each(|kind| list(&mut cluster, kind, items));
    cluster.take_changes();
    cluster
}

/// Each changed Service, with its number of slices or as gone.
fn changed(cluster: &mut Cluster) -> Vec<String> {
    let describe = |(name, snapshot): (Name, Snapshot)| match snapshot.service {
        Some(_) => format!("{name}:{}", snapshot.slices.len()),
        None => format!("{name}:gone"),
    };
    let mut changed: Vec<_> = cluster.take_changes().services.into_iter().map(describe).collect();
    changed.sort();
    changed
}

#[test]
fn nothing_is_offered_until_every_kind_is_listed() {
    for items in [vec![], vec![service("a")]] {
        let mut cluster = Cluster::default();
        for kind in Kind::ALL {
            assert!(!cluster.has_changes());
            list(&mut cluster, kind, &items);
        }
        assert!(cluster.has_changes());
    }
}

#[test]
fn services_with_slices_can_be_taken_early_once_the_node_is_known() {
    let slow_start = Some(std::time::Duration::from_secs(30));
    let balancing = Some(Arc::new(Balancing { slow_start, ..Balancing::default() }));
    let slow = Object::Service(Service { balancing, ..Service::default() });
    let mut cluster = Cluster::default();
    let services = ["a", "b", "lone"].map(service);
    list(
        &mut cluster,
        Kind::Service,
        &[&services[..], &[Update::present(name("slow"), slow)]].concat(),
    );
    let mut listing = Listing::new(Kind::EndpointSlice);
    for of in ["a", "b", "slow", "unknown"] {
        cluster.stage(&mut listing, slice(of, of));
    }
    for kind in [Kind::Node, Kind::ServiceCidr] {
        assert_eq!(cluster.early_services(), 0);
        list(&mut cluster, kind, &[node(), service_cidr()]);
    }
    assert_eq!(cluster.early_services(), 3);
    let early = cluster.take_early();
    assert_eq!(BTreeSet::from_iter(early.services.iter().map(|it| it.0.name())), ["a", "b"].into());
    assert!(early.node.is_some() && early.service_cidrs.len() == 1);

    cluster.stage(&mut listing, slice("b-2", "b"));
    cluster.finish(listing);
    assert_eq!(changed(&mut cluster), ["b:2", "lone:0", "slow:1"]);
}

#[test]
fn a_relist_removes_what_has_gone() {
    let mut cluster =
        synced(&[service("a"), service("b"), service("c"), slice("b-1", "b"), service_cidr()]);
    list(&mut cluster, Kind::Service, &[service("b"), service("c"), service("d")]);
    assert_eq!(changed(&mut cluster), ["a:gone", "d:0"]);
    list(&mut cluster, Kind::EndpointSlice, &[]);
    assert_eq!(changed(&mut cluster), ["b:0"]);
    assert_eq!(cluster.take_changes().service_cidrs.len(), 1);
    list(&mut cluster, Kind::ServiceCidr, &[]);
    assert!(cluster.has_changes() && cluster.take_changes().service_cidrs.is_empty());
}

#[test]
fn a_relabelled_slice_leaves_its_old_service() {
    let mut cluster = synced(&[service("a"), service("b"), slice("1", "a"), slice("2", "a")]);
    cluster.apply(slice("1", "b"));
    assert_eq!(changed(&mut cluster), ["a:1", "b:1"]);
}

#[test]
fn slices_wait_for_their_service_and_outlast_it() {
    let mut cluster = synced(&[]);
    cluster.apply(slice("1", "a"));
    assert!(!cluster.has_changes());
    for _ in 0..2 {
        cluster.apply(service("a"));
        assert_eq!(changed(&mut cluster), ["a:1"]);
        cluster.apply(Update::absent(service("a").key));
        assert_eq!(changed(&mut cluster), ["a:gone"]);
    }
    cluster.apply(Update::absent(slice("1", "a").key));
    assert!(cluster.services.is_empty() && cluster.slices.is_empty());
}

#[test]
fn only_slices_that_cause_a_sync_leave_a_trigger_time() {
    let mut cluster = synced(&[]);
    cluster.apply(slice("1", "a"));
    cluster.apply(service("a"));
    cluster.apply(slice("2", "a"));
    assert_eq!(cluster.pending_updates(), (1, 2));
    assert_eq!(cluster.take_changes().triggers, [(name("a"), Family::V4, Timestamp::UNIX_EPOCH)]);
}

#[test]
fn outdated_events_and_unfinished_lists_leave_no_trace() {
    let items = [service("a"), slice("1", "a"), node(), service_cidr(), unreadable(service("b"))];
    let mut cluster = synced(&items);
    items.iter().for_each(|item| cluster.apply(item.clone()));
    for kind in Kind::ALL {
        list(&mut cluster, kind, &items);
        cluster.apply(Update::absent(Key { kind, name: name("unknown") }));
    }
    cluster.stage(&mut Listing::new(Kind::Service), service("c"));
    assert!(!cluster.has_changes());
    assert_eq!(cluster.pending_updates(), (0, 0));
    assert_eq!(cluster.take_changes().triggers, []);
}

#[test]
fn an_unreadable_version_keeps_the_last_and_is_a_problem_while_it_lasts() {
    let mut cluster = synced(&[service("a")]);
    list(&mut cluster, Kind::Service, &[unreadable(service("a")), unreadable(service("b"))]);
    let changes = cluster.take_changes();
    assert_eq!((changes.services.len(), changes.problems.len()), (0, 2));
    list(&mut cluster, Kind::Service, &[service("a")]);
    assert!(!cluster.has_changes());
    assert_eq!(cluster.problems().count(), 0);
}

#[test]
fn a_deleted_node_is_remembered_as_leaving() {
    let mut cluster = synced(&[node()]);
    list(&mut cluster, Kind::Node, &[]);
    assert!(cluster.has_changes());
    let last = cluster.take_changes().node.unwrap();
    assert!(last.leaving && last.zone.is_some());
    cluster.apply(node());
    assert!(!cluster.take_changes().node.unwrap().leaving);
}

#[test]
fn a_slice_that_takes_its_service_over_the_limit_is_ignored() {
    let with_ports = |called: &str, count: u16| {
        let json = serde_json::json!({
            "metadata": {"name": called, "labels": {"kubernetes.io/service-name": "web"}},
            "addressType": "IPv4",
            "ports": vec![serde_json::json!({"port": 80}); count.into()],
            "endpoints": vec![serde_json::json!({"addresses": ["10.244.0.1"]}); 1000],
        });
        crate::decode_object(Kind::EndpointSlice, json.to_string().as_bytes(), "node").update
    };
    let mut cluster = Cluster::default();
    for (called, ports, slices, problems) in
        [("a", 600, 1, 0), ("b", 401, 1, 1), ("b", 400, 2, 0), ("a", 601, 2, 1), ("a", 599, 2, 0)]
    {
        cluster.apply(with_ports(called, ports));
        assert_eq!((cluster.slices.len(), cluster.problems().count()), (slices, problems));
    }
}

#[test]
fn slice_versions_tell_events_from_changes_and_follow_a_restore() {
    let mut cluster = synced(&[service("web")]);
    let at = |reached, changed, lists| SliceVersions { reached, changed, lists };
    cluster.apply(Update { version: 5, ..slice("web-1", "web") });
    cluster.apply(Update { version: 7, ..slice("web-1", "web") });
    cluster.apply(service("other"));
    assert_eq!(cluster.take_changes().slice_versions, at(7, 5, 0));
    cluster.apply(Update { version: 8, ..Update::absent(slice("web-1", "web").key) });
    assert_eq!(cluster.take_changes().slice_versions, at(8, 8, 0));

    // A restored etcd is behind those versions, or has passed them with other changes.
    for (version, lists) in [(3, 1), (20, 2)] {
        cluster.listed_at(Kind::EndpointSlice, version, 2);
        assert!(cluster.has_changes());
        assert_eq!(cluster.take_changes().slice_versions, at(version, 2, lists));
    }
}

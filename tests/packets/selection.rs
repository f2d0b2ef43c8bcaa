//! Which objects and endpoints count.

use serde_json::{Value, json};
use sluice_lab::{
    Endpoint, Family, Frontend, Frontend::*, POD_PORT, Protocol, SERVICE_PORT, Service, Source,
};

use crate::support::{
    Expect::{self, Direct, Masqueraded, Refused, Silent},
    Site, assert_routes, patient,
};

fn web() -> Service {
    Service::new("web", 1)
}

/// Applies each row's objects in turn, and checks the ClusterIP of [`web`] from the node.
#[track_caller]
fn assert_rows(site: &Site, rows: &[(&str, Vec<Value>, Expect)]) {
    let _proxy = site.start(&[]);
    for (what, objects, expect) in rows {
        println!("{what}");
        site.apply(objects);
        assert_routes(site.node(), &web(), &[(site.node(), &[ClusterIp], *expect)]);
    }
}

#[test]
fn some_objects_are_ignored() {
    const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";
    const HEADLESS: &str = "service.kubernetes.io/headless";
    const OWNER: &str = "kubernetes.io/service-name";
    let site = Site::new();
    let pod = &site.pods[0];
    let service = |fields| web().with(fields).objects(&[pod.ready()]);
    let slices = |edit: fn(&mut Value)| {
        let mut slices = web().slices(&[pod.ready()]);
        slices.iter_mut().for_each(edit);
        [slices, vec![web().object()]].concat()
    };
    let routed = Masqueraded(&[pod]);
    #[rustfmt::skip]
    assert_rows(&site, &[
        ("a headless label on a Service", service(json!({"metadata": {"labels": {HEADLESS: ""}}})), routed),
        ("no ClusterIP", service(json!({"spec": {"clusterIP": "None", "clusterIPs": ["None"]}})), Silent),
        ("an ExternalName", service(json!({"spec": {"type": "ExternalName"}})), Silent),
        ("another proxy's", service(json!({"metadata": {"labels": {PROXY_NAME: ""}}})), Silent),
        ("a proxy's name on a slice", slices(|it| it["metadata"]["labels"][PROXY_NAME] = "x".into()), routed),
        ("a headless slice", slices(|it| it["metadata"]["labels"][HEADLESS] = "".into()), Refused),
        ("a slice of no Service", slices(|it| it["metadata"]["labels"] = json!({})), Refused),
        ("a slice of another Service", slices(|it| it["metadata"]["labels"][OWNER] = "x".into()), Refused),
        ("a slice of names", slices(|it| it["addressType"] = "FQDN".into()), Refused),
        ("no address", slices(|it| it["endpoints"][0]["addresses"] = json!([])), Refused),
        ("no port number", slices(|it| it["ports"] = json!([{"name": "tcp"}])), Refused),
        ("another port name", slices(|it| it["ports"] = json!([{"name": "x", "port": 8080}])), Refused),
    ]);
}

#[test]
fn missing_conditions_are_ready_serving_and_not_terminating() {
    let site = Site::new();
    let [one, two, _] = &site.pods;
    let beside_terminating = |conditions: Value| {
        let mut slices = web().objects(&[one.ready(), two.terminating()]);
        slices[..2].iter_mut().for_each(|it| it["endpoints"][0]["conditions"] = conditions.clone());
        slices
    };
    #[rustfmt::skip]
    assert_rows(&site, &[
        ("none", beside_terminating(Value::Null), Masqueraded(&[one])),
        ("only not serving", beside_terminating(json!({"serving": false})), Masqueraded(&[one])),
        ("only terminating", beside_terminating(json!({"terminating": true})), Masqueraded(&[one])),
        ("only unready", beside_terminating(json!({"ready": false})), Masqueraded(&[two])),
        ("draining", beside_terminating(json!({"ready": false, "terminating": true})), Masqueraded(&[one, two])),
    ]);
}

#[test]
fn hints_narrow_the_choice_only_when_they_are_complete_and_name_this_place() {
    let site = Site::new();
    let [one, two, far] = &site.pods;
    site.manifests.apply(&[site.node_in("east")]);
    let names =
        |names: &str| Vec::from_iter(names.split_whitespace().map(|it| json!({"name": it})));
    let hinted = |endpoint: Endpoint, zones, nodes| {
        endpoint.with(json!({"hints": {"forZones": names(zones), "forNodes": names(nodes)}}))
    };
    let ready = |zones: [&'static str; 3], nodes: [&'static str; 3]| {
        web().objects(&[0, 1, 2].map(|it| hinted(site.pods[it].ready(), zones[it], nodes[it])))
    };
    let (zones, none, all) = (["west", "west east", "east"], [""; 3], [one, two, far]);
    let draining = [hinted(one.terminating(), "east", ""), hinted(two.terminating(), "west", "")];
    let with_far = web().objects(&[draining[0].clone(), hinted(far.ready(), "west", "")]);
    let local = web().internal_local().object();
    #[rustfmt::skip]
    assert_rows(&site, &[
        ("zones", ready(zones, none), Masqueraded(&[two, far])),
        ("a zone hint is missing", ready(["", "west", "east"], none), Masqueraded(&all)),
        ("none for this zone", ready(["west"; 3], none), Masqueraded(&all)),
        ("nodes before zones", ready(zones, ["node-a", "node-b", "node-b"]), Masqueraded(&[one])),
        ("a node hint is missing", ready(zones, ["node-a", "", "node-b"]), Masqueraded(&[two, far])),
        ("none for this node", ready(zones, ["node-b"; 3]), Masqueraded(&[two, far])),
        ("ready elsewhere, terminating here", with_far, Masqueraded(&[far])),
        ("all terminating", web().objects(&draining), Masqueraded(&[one, two])),
        ("the policy Local", [ready(zones, none), vec![local]].concat(), Masqueraded(&[one, two])),
        ("the Node moves", [ready(zones, none), vec![site.node_in("west")]].concat(), Masqueraded(&[one, two])),
        ("the Node has no zone", vec![site.node().object()], Masqueraded(&all)),
    ]);
}

#[test]
fn a_live_copy_of_an_address_beats_a_terminating_one_in_any_order() {
    let site = Site::new();
    let [one, two, far] = &site.pods;
    let split = |first: &Endpoint, second: &Endpoint| {
        let slices = Family::ALL.map(|family| {
            let name = format!("more-{}", family.name().to_lowercase());
            web().slice(&name, family, std::slice::from_ref(second))
        });
        [web().objects(&[first.clone(), two.ready()]), slices.into()].concat()
    };
    let was_here = Endpoint { node: "node-a".into(), ..far.terminating() };
    let (with_one, with_far) = ([one, two], [far, two]);
    let mut rows = Vec::new();
    for (live, old, pods) in [
        (one.ready(), one.terminating(), &with_one),
        (one.ready(), one.not_serving(), &with_one),
        (far.ready(), was_here, &with_far),
    ] {
        rows.push(("the live copy first", split(&live, &old), Masqueraded(pods)));
        rows.push(("the live copy last", split(&old, &live), Masqueraded(pods)));
    }
    assert_rows(&site, &rows);
}

#[test]
fn one_address_with_two_ports_is_two_endpoints() {
    let site = Site::new();
    let [one, two, _] = &site.pods;
    let same_addresses = one.ips();
    let _sidecar = one.alias("sidecar", same_addresses).serve(POD_PORT + 1);
    let on = |target| web().protocols(&[]).port("", Protocol::Tcp, SERVICE_PORT, target);
    site.manifests.apply_service(&on(POD_PORT), &[one.ready()]);
    site.manifests.apply(&Family::ALL.map(|family| {
        on(POD_PORT + 1).slice(&family.name().to_lowercase(), family, &[one.ready()])
    }));
    let _proxy = site.start(&[]);
    for family in Family::ALL {
        let tally = two.tally(patient(Protocol::Tcp, web().cluster_ip(family)), 64);
        assert_eq!((tally.pods(), tally.failures()), (vec!["one", "sidecar"], 0));
    }
}

#[test]
fn a_load_balancer_that_is_a_proxy_gets_its_own_traffic() {
    let site = Site::new();
    let [one, two, _] = &site.pods;
    let (node, outside) = (site.node(), &site.lab.client);
    let _proxy = site.start(&[]);
    for (mode, expect) in [("VIP", Masqueraded(&[one])), ("Proxy", Silent)] {
        let ingress =
            Family::ALL.map(|it| json!({"ip": web().load_balancer(it).ip(), "ipMode": mode}));
        let web = web().exposed().with(json!({"status": {"loadBalancer": {"ingress": ingress}}}));
        site.apply(&web.objects(&[one.ready()]));
        let balancer: &[Frontend] = &[LoadBalancer];
        assert_routes(
            node,
            &web,
            &[
                (outside, balancer, expect),
                (node, balancer, expect),
                (two, balancer, expect),
                (outside, &[NodePort, ExternalIp], Masqueraded(&[one])),
                (two, &[ClusterIp], Direct(&[one])),
            ],
        );
    }
}

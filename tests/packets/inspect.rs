//! `sluice explain` and `sluice status`.

mod addresses;

use std::collections::{BTreeSet, HashMap};
use std::{net::SocketAddr, process::Command};

use serde_json::{Value, json};
use sluice_lab::{
    Family, Finished, Frontend, Host, Node, Outcome, POD_PORT, Pod, Proxy, Service, Source,
    sluice_binary, tool, wait_for,
};

use crate::support::matrix::{Case, Matrix};
use crate::support::{Expect, Site};

pub(crate) fn sluice(node: &Host, arguments: &[&str]) -> Finished {
    let mut command = Command::new(sluice_binary());
    command.args(arguments);
    node.run(command, "")
}

pub(crate) fn ask(node: &Host, arguments: &[&str]) -> Value {
    serde_json::from_str(&sluice(node, &[arguments, &["-o", "json"]].concat()).success()).unwrap()
}

fn status_in_sync(node: &Host) -> Value {
    wait_for("a sync", || ask(node, &["status"]), |it| it["daemon"]["inSync"] == true)
}

fn full_name(service: &Service) -> String {
    format!("{}/{}", service.object()["metadata"]["namespace"].as_str().unwrap(), service.name())
}

fn address(of: &Value) -> SocketAddr {
    of["address"].as_str().unwrap().parse().unwrap()
}

/// What the running daemon says that each case will meet. The differential test sends the packets.
pub(crate) fn foretell(matrix: &Matrix<'_>, cases: &[Case<'_>]) -> Vec<BTreeSet<Outcome>> {
    /// Asking by address takes a process for each case. A prime visits every kind of case.
    const BY_ADDRESS_EVERY: usize = 43;
    let (node, mut answers) = (matrix.node(), HashMap::new());
    let foretell = |(index, case): (usize, &Case<'_>)| {
        let family = Family::of(case.address.ip());
        let from = case.client.ip(family).to_string();
        let answer = answers
            .entry((full_name(case.service), from.clone()))
            .or_insert_with(|| ask(node, &["explain", &full_name(case.service), "--from", &from]));
        let to = match case.frontend {
            Frontend::NodePort => SocketAddr::new(family.unspecified(), case.address.port()),
            _ => case.address,
        };
        let protocol = format!("{:?}", case.protocol).to_lowercase();
        let mut frontends = answer["frontends"].as_array().unwrap().iter();
        let frontend =
            frontends.find(|it| it["protocol"] == protocol && address(it) == to).unwrap();
        if index % BY_ADDRESS_EVERY == 0 {
            let to = case.address.to_string();
            let answer = ask(node, &["explain", &to, "--from", &from, "--protocol", &protocol]);
            assert_eq!(answer["frontends"], json!([frontend]), "{case}");
        }
        outcomes(frontend, &matrix.endpoints, case.client, node)
    };
    cases.iter().enumerate().map(foretell).collect()
}

/// All that `client` can meet, if the only route of `frontend` is true.
fn outcomes(frontend: &Value, pods: &[Pod], client: &Host, node: &Node) -> BTreeSet<Outcome> {
    let family = Family::of(address(frontend).ip());
    let [route] = &frontend["routes"].as_array().unwrap()[..] else { panic!("{frontend}") };
    let pod = |endpoint: &Value| {
        let pod = pods.iter().find(|pod| pod.at(family, POD_PORT) == address(endpoint));
        pod.unwrap_or_else(|| panic!("no pod is at {endpoint}"))
    };
    let endpoints = route["endpoints"].as_array().unwrap().iter();
    let used = Vec::from_iter(endpoints.filter(|it| it["used"] == true).map(pod));
    let told = match (route["verdict"].as_str(), route["masquerade"].as_bool(), used.len()) {
        (Some("reject"), Some(false), 0) => Expect::Refused,
        (Some("drop"), Some(false), 0) => Expect::Silent,
        (Some("forward"), Some(true), 1..) => Expect::Masqueraded(&used),
        (Some("forward"), Some(false), 1..) => Expect::Direct(&used),
        _ => panic!("a route that contradicts itself: {route}"),
    };
    told.outcomes(client, node, family)
}

#[test]
fn the_daemon_and_manifests_tell_of_a_fallback_alike() {
    let site = Site::new();
    let (node, [one, two, far]) = (site.node(), &site.pods);
    let web = Service::new("web", 1).exposed().external_local();
    site.manifests.apply_service(&web, &[one.terminating(), two.unready(), far.ready()]);
    site.manifests.apply_service(&Service::new("empty", 2), &[]);
    let _proxy = site.sluice().start();

    let mut status = status_in_sync(node);
    assert_eq!(status["onFallback"][0]["service"], full_name(&web));
    assert_eq!(status["onFallback"][0]["policy"], "Local");
    assert_eq!(status["withoutEndpoints"][0]["policy"], "Cluster");

    let to = node.at(Family::V4, web.node_port()).to_string();
    let from = site.lab.client.ip(Family::V4).to_string();
    let explain = ["explain", &to, "--from", &from];
    let text = sluice(node, &explain).success();
    for words in [
        "no ready endpoint on this node: falling back to 1 terminating",
        "says 503",
        "not ready",
        "not on this node",
    ] {
        assert!(text.contains(words), "{text}");
    }

    let flags = [site.manifests.flags(), vec![format!("--hostname-override={}", node.name())]];
    let flags = Vec::from_iter(flags.iter().flatten().map(String::as_str));
    let elsewhere = &site.lab.client;
    assert_eq!(sluice(elsewhere, &[&explain[..], &flags].concat()).success(), text);
    status["daemon"] = json!(null);
    assert_eq!(ask(elsewhere, &[&["status"][..], &flags].concat()), status);
    assert!(sluice(node, &["status"]).success().contains("On fallback    "));
}

#[test]
fn text_is_coloured_only_on_a_terminal_that_wants_it() {
    let site = Site::new();
    let _proxy = site.start(&[]);
    for words in ["status", "doctor"] {
        let is_coloured = |no_color| {
            let mut script = tool("script");
            script.args(["-qc", &format!(r#""$SLUICE" {words}"#), "/dev/null"]);
            script.env("SLUICE", sluice_binary()).env("NO_COLOR", no_color);
            site.node().run(script, "").stdout.contains("\x1b[32m")
        };
        assert_eq!([is_coloured(""), is_coloured("1")], [true, false], "{words}");
        assert!(!sluice(site.node(), &[words]).stdout.contains('\x1b'), "{words}");
    }
}

#[test]
fn status_tells_which_instance_stands_by() {
    let site = Site::new();
    let daemons = [site.start(&[]), site.start(&[])];
    let stands_by = |it: &Proxy| {
        ask(site.node(), &["status", &format!("--pid={}", it.id())])["daemon"]["standingBy"] == true
    };
    wait_for("a hand-over", || daemons.each_ref().map(stands_by), |it| *it == [true, false]);
}

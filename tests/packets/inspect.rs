//! `sluice explain` and `sluice status`.

use std::{collections::HashMap, net::SocketAddr, process::Command};

use serde_json::{Value, json};
use sluice_lab::{
    Family, Finished, Frontend, Host, Lab, Manifests, Pod, Service, Source, sluice_binary, wait_for,
};

use crate::support::{Expect, Site, matrix::Matrix};

fn sluice(node: &Host, arguments: &[&str]) -> Finished {
    let mut command = Command::new(sluice_binary());
    command.args(arguments);
    node.run(command, "")
}

fn ask(node: &Host, arguments: &[&str]) -> Value {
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

#[test]
fn explanations_are_what_packets_meet_across_the_matrix() {
    let (lab, manifests) = (Lab::new(), Manifests::new());
    let matrix = Matrix::new(&lab);
    let node = matrix.node();
    manifests.apply(&[vec![node.object()], matrix.objects()].concat());
    let _proxy = node.sluice(&manifests).start();
    status_in_sync(node);

    let mut answers = HashMap::new();
    for case in matrix.cases() {
        let family = if case.address.is_ipv4() { Family::V4 } else { Family::V6 };
        let from = case.client.ip(family);
        let answer = answers.entry((case.service.name(), from)).or_insert_with(|| {
            ask(node, &["explain", &full_name(case.service), "--from", &from.to_string()])
        });
        let to = match case.frontend {
            Frontend::NodePort => SocketAddr::new(family.unspecified(), case.address.port()),
            _ => case.address,
        };
        let protocol = format!("{:?}", case.protocol).to_lowercase();
        let mut frontends = answer["frontends"].as_array().unwrap().iter();
        let frontend =
            frontends.find(|it| it["protocol"] == protocol && address(it) == to).unwrap();
        let [route] = &frontend["routes"].as_array().unwrap()[..] else { panic!("{frontend}") };
        let is_used = |pod: &&Pod| {
            let mut endpoints = route["endpoints"].as_array().unwrap().iter();
            endpoints.any(|it| it["used"] == true && address(it).ip() == pod.ip(family))
        };
        let pods = Vec::from_iter(matrix.endpoints.iter().filter(is_used));
        let told = match route["verdict"].as_str().unwrap() {
            "reject" => Expect::Refused,
            "drop" => Expect::Silent,
            _ if route["masquerade"] == true => Expect::Masqueraded(&pods),
            _ => Expect::Direct(&pods),
        };
        assert_eq!(told.outcomes(case.client, node, family), case.expected, "{case}: {route}");
    }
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
    assert!(!sluice(node, &["explain", "192.0.2.1:9"]).status.success());

    let flags = [site.manifests.flags(), vec![format!("--hostname-override={}", node.name())]];
    let flags = Vec::from_iter(flags.iter().flatten().map(String::as_str));
    let elsewhere = &site.lab.client;
    assert_eq!(sluice(elsewhere, &[&explain[..], &flags].concat()).success(), text);
    status["daemon"] = json!(null);
    assert_eq!(ask(elsewhere, &[&["status"][..], &flags].concat()), status);
    assert!(sluice(node, &["status"]).success().contains("On fallback    "));
}

//! `sluice doctor`: each fault is named with its remedy, and nothing is changed.

use serde_json::Value;
use sluice_lab::{Finished, Node, Source, sluice_binary, tool};

use crate::support::Site;

pub(crate) fn doctor(node: &Node, source: &impl Source, flags: &[&str]) -> Finished {
    let mut command = std::process::Command::new(sluice_binary());
    command.args(["doctor", "--hostname-override", node.name()]).args(source.flags()).args(flags);
    node.run(command, "")
}

#[test]
fn faults_are_named_and_left_as_they_are() {
    let site = Site::new();
    let node = site.node();
    let text = doctor(node, &site.manifests, &[]).success();
    assert!(text.contains("ok       leftovers   nothing of kube-proxy's remains\n"), "{text}");

    node.netns().sysctl(&[("ipv4/ip_forward", "0")]);
    node.nft(
        "add table ip kube-proxy; add table ip6 nat; add chain ip6 nat KUBE-SERVICES
         add table inet wall
         add chain inet wall through { type filter hook forward priority 0; policy drop; }",
    );
    let mut ip = tool("ip");
    ip.args(["-batch", "-"]);
    node.run(ip, "link add kube-ipvs0 type veth\naddress add 192.0.2.1 dev kube-ipvs0\n").success();
    let before = node.nft("list ruleset");

    let finished = doctor(node, &site.manifests, &["--output", "json"]);
    assert_eq!(finished.status.code(), Some(1));
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    for (check, status, message, remedy) in [
        ("forwarding", "failure", "is 0", "sysctl -w net.ipv4.ip_forward=1"),
        ("firewall", "warning", "inet wall through", "ct status dnat accept"),
        ("leftovers", "warning", "ip kube-proxy", "nft delete table ip kube-proxy"),
        ("leftovers", "warning", "ip6 nat", "kube-proxy --cleanup"),
        ("leftovers", "warning", "kube-ipvs0 (1)", "kube-proxy --cleanup"),
    ] {
        let has = |text: &Value, part: &str| text.as_str().is_some_and(|it| it.contains(part));
        let is_it = |it: &Value| {
            (it["check"] == check && it["status"] == status)
                && (has(&it["message"], message) && has(&it["remedy"], remedy))
        };
        assert!(report["findings"].as_array().unwrap().iter().any(is_it), "{message}: {report:#}");
    }
    assert_eq!(node.nft("list ruleset"), before);
}

//! Faults at start: each ends the daemon with a message that names the cause and the remedy.

use std::fs;

use sluice_lab::{Lab, Manifests, Node, ProxyCommand, scratch_dir};

#[track_caller]
fn assert_fails(node: &Node, sluice: ProxyCommand, mentions: &[&str]) {
    let finished = sluice.run("");
    assert!(matches!(finished.status.code(), Some(1 | 2)), "{finished:?}");
    for text in mentions {
        assert!(finished.stderr.contains(text), "{text:?} is not in:\n{}", finished.stderr);
    }
    assert_eq!(finished.stdout, "");
    assert_eq!(node.nft("list ruleset"), "");
}

#[test]
fn missing_privilege() {
    let (lab, manifests) = (Lab::new(), Manifests::new());
    let node = &lab.nodes[0];
    assert_fails(node, node.sluice(&manifests).unprivileged(), &["NET_ADMIN"]);
}

#[test]
fn a_bad_kubeconfig() {
    let (lab, dir) = (Lab::new(), scratch_dir());
    let node = &lab.nodes[0];
    for (name, content) in [
        ("missing", None),
        ("not-yaml", Some("clusters: [oops")),
        ("no-context", Some("apiVersion: v1\nkind: Config\ncurrent-context: gone\n")),
    ] {
        let path = dir.path().join(name).display().to_string();
        if let Some(content) = content {
            fs::write(&path, content).unwrap();
        }
        let sluice = node.sluice_without_source().arg(format!("--kubeconfig={path}"));
        assert_fails(node, sluice, &["kubeconfig", &path]);
    }
}

#[test]
fn no_source_outside_a_cluster() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    assert_fails(node, node.sluice_without_source(), &["--kubeconfig", "-f"]);
}

#[test]
fn a_bad_flag() {
    let (lab, manifests) = (Lab::new(), Manifests::new());
    let node = &lab.nodes[0];
    for (flag, mentions) in [
        ("--cluster-cdir=10.0.0.0/8", &["--cluster-cdir", "--cluster-cidr"][..]),
        ("--cluster-cidr=10.0.0.0/33", &["cluster-cidr", "10.0.0.0/33"]),
        ("--cluster-cidr=10.0.0.0/8,172.16.0.0/12", &["cluster-cidr", "family"]),
        ("--nodeport-addresses=everywhere", &["nodeport-addresses", "everywhere", "primary"]),
        ("--healthz-bind-address=nowhere", &["healthz-bind-address", "nowhere"]),
        ("--min-sync-period=5", &["min-sync-period", "unit"]),
        ("--sync-period=0", &["sync-period"]),
        ("--output=xml", &["--output", "json"]),
    ] {
        assert_fails(node, node.sluice(&manifests).arg(flag), mentions);
    }
}

#[test]
fn a_broken_or_missing_manifest() {
    let (lab, dir) = (Lab::new(), scratch_dir());
    let node = &lab.nodes[0];
    let path = dir.path().join("web.yaml").display().to_string();
    let sluice = || node.sluice_without_source().args(["-f", &path]);
    assert_fails(node, sluice(), &[&path]);

    fs::write(&path, "apiVersion: v1\nkind: Service\nmetadata: name: web\n").unwrap();
    assert_fails(node, sluice(), &[&format!("{path}:3")]);
    assert_fails(node, sluice().arg("--dry-run"), &[&format!("{path}:3")]);
}

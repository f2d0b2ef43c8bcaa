//! `-f`: objects from files, a folder or standard input.

use std::{fs, path::Path};

use serde_json::Value;
use sluice_lab::{
    Family, Frontend, Lab, Node, Protocol, Proxy, Service, scratch_dir, wait_for_eq,
    write_atomically,
};

use crate::support::{Expect::Masqueraded, Tables, assert_routes};

/// JSON is YAML, so this is a stream of YAML documents.
fn documents(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{object:#}\n")).collect()
}

fn start(node: &Node, paths: &[&Path]) -> Proxy {
    let flags = paths.iter().flat_map(|path| ["-f".into(), path.display().to_string()]);
    node.sluice_without_source().args(flags).start()
}

#[track_caller]
fn wait_for_pod(node: &Node, service: &Service, expected: Option<&str>) {
    for family in Family::ALL {
        let pod = || node.probe(Protocol::Tcp, service.cluster_ip(family)).pod().map(str::to_owned);
        wait_for_eq(&format!("the pod of {}", service.name()), pod, expected.map(str::to_owned));
    }
}

#[test]
fn a_manifest_as_people_write_it_routes() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let pod = node.pod("web");
    let address = pod.ip(Family::V4);
    let manifest = format!(
        "\u{feff}# Neither namespace, protocol nor conditions.
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.10
  ports:
    - port: 80
---
---
apiVersion: apps/v1
kind: Deployment
metadata: {{name: web}}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-1
  labels: {{kubernetes.io/service-name: web}}
addressType: IPv4
ports:
  - port: 8080
endpoints:
  - addresses: [{address}]
"
    );
    let dir = scratch_dir();
    let file = dir.path().join("web.yaml");
    fs::write(&file, manifest.replace('\n', "\r\n")).unwrap();

    let _proxy = start(node, &[&file]);
    assert_eq!(node.probe(Protocol::Tcp, "10.96.0.10:80".parse().unwrap()).pod(), Some("web"));
}

#[test]
fn edits_to_files_and_folders_are_followed() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let (old, new) = (node.pod("old"), node.pod("new"));
    let (web, extra) = (Service::new("web", 1).exposed(), Service::new("extra", 2));
    let (dir, folder) = (scratch_dir(), scratch_dir());
    let slices = dir.path().join("slices.yaml");
    fs::write(&slices, documents(&web.slices(&[old.ready()]))).unwrap();
    fs::write(folder.path().join("web.json"), web.object().to_string()).unwrap();

    let _proxy = start(node, &[&slices, folder.path()]);
    assert_routes(node, &web, &[(&lab.client, &Frontend::ALL, Masqueraded(&[&old]))]);

    // Some editors write in place, others rename a new file over the old.
    for _ in 0..2 {
        fs::write(&slices, documents(&web.slices(&[new.ready()]))).unwrap();
        wait_for_pod(node, &web, Some("new"));
        write_atomically(&slices, &documents(&web.slices(&[old.ready()])));
        wait_for_pod(node, &web, Some("old"));
    }

    let added = folder.path().join("extra.yaml");
    fs::write(&added, documents(&extra.objects(&[new.ready()]))).unwrap();
    wait_for_pod(node, &extra, Some("new"));
    fs::remove_file(&added).unwrap();
    wait_for_pod(node, &extra, None);
    wait_for_pod(node, &web, Some("old"));
}

#[test]
fn a_broken_file_keeps_the_last_good_rules() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let (old, new) = (node.pod("old"), node.pod("new"));
    let web = Service::new("web", 1);
    let dir = scratch_dir();
    let file = dir.path().join("web.yaml");
    fs::write(&file, documents(&web.objects(&[old.ready()]))).unwrap();
    let proxy = start(node, &[&file]);
    let rules = Tables::without_history(node);

    // The good documents before the fault must not take effect either.
    let good = documents(&web.objects(&[new.ready()]));
    write_atomically(&file, &format!("{good}---\nkind: Service: oops\n"));
    let report = proxy.wait_for_log(&format!("web.yaml:{}", good.lines().count() + 2));
    assert_routes(node, &web, &[(node, &[Frontend::ClusterIp], Masqueraded(&[&old]))]);
    assert_eq!(Tables::without_history(node), rules, "after {report}");
    assert_eq!(proxy.get("/healthz").unwrap().status, 200);

    write_atomically(&file, &good);
    wait_for_pod(node, &web, Some("new"));
}

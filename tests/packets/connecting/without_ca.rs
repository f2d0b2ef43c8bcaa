//! A kubeconfig that names no CA.

use serde_json::json;
use sluice_lab::{Source, StubApi};

use super::Cases;

pub(super) fn check(cases: &Cases) {
    let sluice = |cluster| cases.sluice(cluster, cases.user());
    let insecure = json!({"certificate-authority": null, "insecure-skip-tls-verify": true});
    cases.connects("insecure-skip-tls-verify", sluice(insecure));

    // kube-apiserver has no plain port. `kubectl proxy` and its like do.
    let stub = StubApi::start(&cases.lab);
    stub.apply(&[cases.lab.nodes[0].object()]);
    let server = format!("http://{}", stub.address());
    cases.connects("http", sluice(json!({"certificate-authority": null, "server": server})));

    let no_ca = || sluice(json!({"certificate-authority": "", "certificate-authority-data": ""}));
    cases.fails("no CA anywhere", no_ca(), "set certificate-authority");
    let ca = cases.lab_kubeconfig()["clusters"][0]["cluster"]["certificate-authority"].take();
    cases.connects("the system's CAs", no_ca().env("SSL_CERT_FILE", ca.as_str().unwrap()));
}

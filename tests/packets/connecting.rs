//! The kubeconfigs and environments with which kube-proxy reaches its API server.
//!
//! The cases share one API server. They run `--dry-run`, which connects as the daemon does.

mod certificates;
mod plugins;
mod proxies;
mod proxy_server;
mod tokens;
mod without_ca;

use std::{cell::RefCell, fs, path::PathBuf};

use serde_json::{Value, json};
use sluice_lab::{ControlPlane, Lab, ProxyCommand, User, scratch_dir};
use tempfile::TempDir;

#[test]
fn sluice_connects_wherever_kube_proxy_does() {
    let (lab, dir) = (Lab::new(), scratch_dir());
    let flags = certificates::issue_all(dir.path());
    let cluster = ControlPlane::start_with(&lab, flags);
    let cases = Cases { lab, cluster, dir, failures: RefCell::default() };

    tokens::check(&cases);
    without_ca::check(&cases);
    proxies::check(&cases);
    certificates::check(&cases);
    plugins::check(&cases);

    let failures = cases.failures.take();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

struct Cases {
    cluster: ControlPlane,
    lab: Lab,
    /// Holds the kubeconfig, whose relative paths start here.
    dir: TempDir,
    /// Collected, so that one run shows them all.
    failures: RefCell<Vec<String>>,
}

impl Cases {
    fn path(&self, file: &str) -> PathBuf {
        self.dir.path().join(file)
    }

    fn lab_kubeconfig(&self) -> Value {
        serde_json::from_slice(&fs::read(self.cluster.kubeconfig(User::KubeProxy)).unwrap())
            .unwrap()
    }

    /// A user that the API server accepts.
    fn user(&self) -> Value {
        self.lab_kubeconfig()["users"][0]["user"].take()
    }

    /// sluice as in its image, with no system CAs. Its kubeconfig is the lab's, but for these
    /// fields of the cluster and this user.
    fn sluice(&self, cluster: Value, user: Value) -> ProxyCommand {
        let (mut kubeconfig, path) = (self.lab_kubeconfig(), self.path("kubeconfig"));
        for (field, value) in cluster.as_object().unwrap() {
            kubeconfig["clusters"][0]["cluster"][field] = value.clone();
        }
        kubeconfig["users"][0] = json!({"name": "lab", "user": user});
        fs::write(&path, kubeconfig.to_string()).unwrap();
        (self.lab.nodes[0].sluice_without_source())
            .arg(format!("--kubeconfig={}", path.display()))
            .env("SSL_CERT_FILE", self.path("missing"))
            .env("SSL_CERT_DIR", self.path("missing"))
    }

    fn expect(&self, case: &str, holds: bool, seen: &str) {
        if !holds {
            self.failures.borrow_mut().push(format!("{case}: {}", seen.trim()));
        }
    }

    fn connects(&self, case: &str, sluice: ProxyCommand) {
        let finished = sluice.arg("--dry-run").run("");
        self.expect(case, finished.status.success(), &finished.stderr);
    }

    /// Returns the error.
    fn fails(&self, case: &str, sluice: ProxyCommand, mention: &str) -> String {
        let finished = sluice.arg("--dry-run").run("");
        let holds = finished.status.code() == Some(1) && finished.stderr.contains(mention);
        self.expect(case, holds, &format!("expected {mention:?} in {:?}", finished.stderr));
        finished.stderr
    }
}

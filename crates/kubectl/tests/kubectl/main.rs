//! `kubectl sluice` against a real API server.

mod kubelet;
mod preflight;
mod survey;

use std::path::Path;
use std::{env, iter};

use serde_json::{Value, json};
use sluice_lab::{ControlPlane, Finished, Lab, User, scratch_dir, tool, wait_for};

const RBAC: &str = "rbac.authorization.k8s.io";

struct Cluster {
    control_plane: ControlPlane,
    lab: Lab,
}

impl Cluster {
    fn start(flags: &'static [&str]) -> Self {
        let lab = Lab::new();
        Self { control_plane: ControlPlane::start_with(&lab, flags), lab }
    }

    /// Runs a line of shell, in which kubectl finds the plugin on the `PATH`, and no cluster but ours.
    fn shell(&self, user: User, line: &str) -> Finished {
        let folder = Path::new(env!("CARGO_BIN_EXE_kubectl-sluice")).parent().unwrap();
        let (inherited, home) = (env::var_os("PATH").unwrap(), scratch_dir());
        let path = iter::once(folder.to_owned()).chain(env::split_paths(&inherited));
        let mut shell = tool("sh");
        shell.args(["-c", line]).env_clear().env("HOME", home.path());
        shell.env("PATH", env::join_paths(path).unwrap());
        shell.env("KUBECONFIG", self.control_plane.kubeconfig(user));
        self.lab.control.run(shell, "")
    }

    /// Runs the plugin, and returns its output and its errors.
    #[track_caller]
    fn plugin(&self, user: User, args: &str, exit: i32) -> String {
        let Finished { status, stdout, stderr } =
            self.shell(user, &format!("kubectl sluice {args}"));
        println!("$ kubectl sluice {args}\n{stderr}{stdout}");
        assert_eq!(status.code(), Some(exit), "{args}");
        if args.contains("-o json") { stdout } else { stderr + &stdout }
    }

    #[track_caller]
    fn json(&self, user: User, args: &str, exit: i32) -> Value {
        serde_json::from_str(&self.plugin(user, &format!("{args} -o json"), exit)).unwrap()
    }

    /// Lets [`User::Newcomer`] use `verb` on a resource of the core group.
    fn allow(&self, verb: &str, resource: &str, namespace: Option<&str>) {
        let kind = if namespace.is_some() { "Role" } else { "ClusterRole" };
        let name = format!("{verb}-{}", resource.replace('/', "-"));
        let metadata = json!({"name": name, "namespace": namespace});
        self.control_plane.api.create(&json!({
            "apiVersion": format!("{RBAC}/v1"), "kind": kind, "metadata": metadata,
            "rules": [{"apiGroups": [""], "resources": [resource], "verbs": [verb]}],
        }));
        self.control_plane.api.create(&json!({
            "apiVersion": format!("{RBAC}/v1"), "kind": format!("{kind}Binding"), "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": name},
            "subjects": [{"apiGroup": RBAC, "kind": "User", "name": User::Newcomer.name()}],
        }));
        let question = format!(
            "kubectl auth can-i {verb} {} -n {}",
            resource.replace('/', " --subresource="),
            namespace.unwrap_or("default")
        );
        wait_for(&question, || self.shell(User::Newcomer, &question), |it| it.status.success());
    }
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

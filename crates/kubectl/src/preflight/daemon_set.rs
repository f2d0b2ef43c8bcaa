//! Whether kube-proxy's DaemonSet can run sluice's image.

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Container, PodSpec};
use kube::ResourceExt;

use super::report::{Check, Finding};

/// The ways to name a program that sluice's image has.
const PROGRAMS: [&str; 4] =
    ["/usr/local/bin/kube-proxy", "kube-proxy", "/usr/bin/sluice", "sluice"];
const SHELLS: [&str; 4] = ["sh", "bash", "ash", "dash"];

/// A DaemonSet, and the container in it that runs kube-proxy.
pub(super) struct Proxy<'a> {
    daemon_set: &'a DaemonSet,
    pub(super) pod: &'a PodSpec,
    pub(super) container: &'a Container,
}

impl<'a> Proxy<'a> {
    pub(super) fn of(daemon_set: &'a DaemonSet) -> Option<Self> {
        let pod = daemon_set.spec.as_ref()?.template.spec.as_ref()?;
        let named = pod.containers.iter().find(|it| it.name == "kube-proxy");
        Some(Self { daemon_set, pod, container: named.or(pod.containers.first())? })
    }

    /// The words after the program. Behind a shell or another wrapper, they are those that follow
    /// kube-proxy's name, up to the end of that command.
    pub(super) fn arguments(&self) -> Option<Vec<String>> {
        let Container { command, args, .. } = self.container;
        let words = command.iter().chain(args).flatten().cloned();
        let Some(program) = self.program() else { return Some(words.collect()) };
        if PROGRAMS.contains(&program) {
            return Some(words.skip(1).collect());
        }
        let words: Vec<_> = match is_shell(program) {
            true => words.filter_map(|it| shlex::split(&it)).flatten().collect(),
            false => words.collect(),
        };
        let start = words.iter().position(|it| file_name(it) == "kube-proxy")?;
        let rest = words.into_iter().skip(start + 1);
        Some(rest.take_while(|it| !it.contains(['>', '<', '|', '&', ';'])).collect())
    }

    /// `None` if the image's entry point runs.
    fn program(&self) -> Option<&str> {
        self.container.command.as_ref()?.first().map(String::as_str)
    }

    pub(super) fn check(&self, name: &str) -> Vec<Finding> {
        let check = Check::DaemonSet;
        let container = format!("the container {} of {name}", self.container.name);
        let command = format!("set its command to {}, with the flags after it", PROGRAMS[0]);
        let mut findings = vec![match self.program() {
            Some(program) if is_shell(program) => check.failure(
                format!("{container} starts with the shell {program}, and sluice's image has none"),
                format!("{command} and no redirection, or install sluice's own DaemonSet"),
            ),
            Some(program) if !PROGRAMS.contains(&program) => check.failure(
                format!("{container} runs {program}, which sluice's image does not have"),
                format!("{command}, or install sluice's own DaemonSet"),
            ),
            _ => check.ok(format!(
                "sluice's image can run the command of {container}, whose image is now {}",
                self.container.image.as_deref().unwrap_or("not set")
            )),
        }];
        findings.extend(self.other_programs().filter(|it| !PROGRAMS.contains(&it.1)).map(
            |(field, program)| {
                check.failure(
                    format!(
                        "the {field} of {container} runs {program}, which sluice's image lacks"
                    ),
                    "remove it, or replace it with an httpGet of /livez on port 10256",
                )
            },
        ));
        let strategy = self.daemon_set.spec.as_ref().and_then(|it| it.update_strategy.as_ref());
        if strategy.and_then(|it| it.type_.as_deref()) == Some("OnDelete") {
            findings.push(check.warning(
                format!("{name} has the updateStrategy OnDelete, so a new image replaces no pod"),
                "delete the pods one by one after the swap, and again after an undo",
            ));
        }
        if let Some(manager) = self.manager() {
            findings.push(check.warning(
                format!("{name} is managed by {manager}, which may put kube-proxy's image back"),
                "change the image there, or turn its kube-proxy off and install sluice's own DaemonSet",
            ));
        }
        findings
    }

    /// The programs of the container's probes and hooks, each with its field.
    fn other_programs(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let it = self.container;
        let probes = [
            ("startupProbe", &it.startup_probe),
            ("livenessProbe", &it.liveness_probe),
            ("readinessProbe", &it.readiness_probe),
        ];
        let probes = probes.map(|(field, it)| (field, it.as_ref().and_then(|it| it.exec.as_ref())));
        let hooks = it.lifecycle.iter().flat_map(|it| {
            [("postStart hook", &it.post_start), ("preStop hook", &it.pre_stop)]
                .map(|(field, it)| (field, it.as_ref().and_then(|it| it.exec.as_ref())))
        });
        (probes.into_iter().chain(hooks))
            .filter_map(|(field, exec)| Some((field, exec?.command.as_ref()?.first()?.as_str())))
    }

    fn manager(&self) -> Option<String> {
        let label = |key| self.daemon_set.labels().get(key);
        let reconciled = label("addonmanager.kubernetes.io/mode").filter(|it| *it == "Reconcile");
        let owner = self.daemon_set.owner_references().first();
        (reconciled.map(|_| "the add-on manager".to_owned()))
            .or(owner.map(|it| format!("the {} {}", it.kind, it.name)))
            .or(label("app.kubernetes.io/managed-by").cloned())
    }
}

fn is_shell(program: &str) -> bool {
    SHELLS.contains(&file_name(program))
}

/// The path is a node's, so its separator is the same wherever this program runs.
fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

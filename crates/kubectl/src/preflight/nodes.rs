//! Whether sluice can run on the Nodes.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::daemon_set::Proxy;
use super::report::{Check, Finding};
use crate::api::Api;
use crate::words::{Predicate, count};

const CHECK: Check = Check::Nodes;
const MIN_KERNEL: (u32, u32) = (6, 1);
const ARCHITECTURES: [&str; 2] = ["amd64", "arm64"];

/// What sets a Node apart. Nodes with the same trait share a finding.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Trait {
    OldKernel(String),
    UnknownKernel(String),
    Windows,
    Architecture(String),
    NotReady,
    NotSelected,
    Suitable,
}

pub(super) async fn check(api: &Api, proxy: Option<&Proxy<'_>>) -> Vec<Finding> {
    let selector = proxy.and_then(|it| it.pod.node_selector.clone()).unwrap_or_default();
    let mut nodes = BTreeMap::<Trait, Vec<String>>::new();
    let mut architectures = BTreeSet::new();
    let add = |node: Node| {
        for it in traits(&node, &selector) {
            if it == Trait::Suitable {
                let info = node.status.as_ref().and_then(|it| it.node_info.as_ref());
                architectures
                    .extend(info.map(|it| it.architecture.clone()).filter(|it| !it.is_empty()));
            }
            nodes.entry(it).or_default().push(node.name_any());
        }
    };
    match api.for_each::<Node, _>(None, None, add).await {
        Err(error) => vec![CHECK.unreadable("the Nodes", &error)],
        Ok(()) if nodes.is_empty() => {
            vec![CHECK.unchecked("the cluster has no Nodes", "run this again once it has some")]
        }
        Ok(()) => {
            nodes.iter().map(|(it, names)| it.finding(names)).chain(mixed(architectures)).collect()
        }
    }
}

fn mixed(architectures: BTreeSet<String>) -> Option<Finding> {
    (architectures.len() > 1).then(|| {
        CHECK.warning(
            format!(
                "the nodes have several architectures ({}), and each build of sluice's image has one",
                Vec::from_iter(architectures).join(", ")
            ),
            "push an image for each, and name a manifest list of them all as the image",
        )
    })
}

fn traits(node: &Node, selector: &BTreeMap<String, String>) -> Vec<Trait> {
    let status = node.status.as_ref();
    let info = status.and_then(|it| it.node_info.clone()).unwrap_or_default();
    let os = node.labels().get("kubernetes.io/os");
    if info.operating_system == "windows" || os.is_some_and(|it| it == "windows") {
        return vec![Trait::Windows];
    }
    if selector.iter().any(|(key, value)| node.labels().get(key) != Some(value)) {
        return vec![Trait::NotSelected];
    }
    let mut traits = vec![match kernel_version(&info.kernel_version) {
        Some(version) if version >= MIN_KERNEL => Trait::Suitable,
        Some(_) => Trait::OldKernel(info.kernel_version),
        None => Trait::UnknownKernel(info.kernel_version),
    }];
    if !info.architecture.is_empty() && !ARCHITECTURES.contains(&info.architecture.as_str()) {
        traits.push(Trait::Architecture(info.architecture));
    }
    let mut conditions = status.into_iter().flat_map(|it| it.conditions.iter().flatten());
    if conditions.any(|it| it.type_ == "Ready" && it.status != "True") {
        traits.push(Trait::NotReady);
    }
    traits
}

/// The first two numbers of a release such as `6.1.0-18-amd64`.
fn kernel_version(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|it: char| !it.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

impl Trait {
    fn finding(&self, nodes: &[String]) -> Finding {
        let runs = |what: String| Predicate::new("runs", "run", what).of(nodes);
        let needed = format!("Linux {}.{} or later", MIN_KERNEL.0, MIN_KERNEL.1);
        let finding = match self {
            Self::Suitable => {
                return CHECK.ok(format!("{needed} is on {}", count(nodes.len(), "node")));
            }
            Self::OldKernel(release) => CHECK.failure(
                runs(format!("Linux {release}, and sluice needs {needed}")),
                "upgrade the kernel, or keep kube-proxy there and install sluice's own DaemonSet on \
                 the other nodes",
            ),
            Self::UnknownKernel(release) => CHECK.unchecked(
                Predicate::has(format!("the kernelVersion {release:?}, which is no version")).of(nodes),
                format!("check with `uname -r` that the kernel is {needed}"),
            ),
            Self::Windows => CHECK.warning(
                runs("Windows, where sluice does not run".to_owned()),
                "keep kube-proxy there, in a DaemonSet other than the one whose image you swap",
            ),
            Self::Architecture(name) => CHECK.warning(
                runs(format!("on {name}, for which sluice has no release")),
                "build an image that includes this architecture",
            ),
            Self::NotReady => CHECK.warning(
                Predicate::is("not ready, which can hold up the rollout and its undo").of(nodes),
                "repair or delete such nodes first",
            ),
            Self::NotSelected => CHECK.note(
                Predicate::is("outside the DaemonSet's nodeSelector, and would not change").of(nodes),
            ),
        };
        Finding { objects: nodes.to_vec(), ..finding }
    }
}

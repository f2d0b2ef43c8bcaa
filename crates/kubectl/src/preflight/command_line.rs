//! What the kubelet would make of a container's arguments and mounts.

use k8s_openapi::api::core::v1::{Container, EnvVar, PodSpec};

/// These stand for the values that differ from node to node.
pub(super) const NODE_NAME: &str = "node";
const NODE_ADDRESS: &str = "192.0.2.1";

/// The arguments with each `$(NAME)` replaced, and apart from them the flags that refer to a value
/// which is not in the pod's template.
pub(super) fn expand(container: &Container, words: Vec<String>) -> (Vec<String>, Vec<String>) {
    let (mut known, mut unknown) = (Vec::<String>::new(), Vec::new());
    for word in words {
        match expand_word(container, &word) {
            Some(word) => known.push(word),
            None if word.starts_with('-') => unknown.push(word),
            None => unknown.push(format!("{} {word}", known.pop().unwrap_or_default())),
        }
    }
    (known, unknown)
}

fn expand_word(container: &Container, word: &str) -> Option<String> {
    let (mut expanded, mut rest) = (String::new(), word);
    while let Some((before, after)) = rest.split_once("$(")
        && let Some((name, after)) = after.split_once(')')
    {
        expanded += before;
        match container.env.iter().flatten().rfind(|it| it.name == name) {
            Some(variable) => expanded += value(variable)?,
            None if container.env_from.iter().flatten().next().is_some() => return None,
            // The kubelet leaves a reference to an undefined variable as it is.
            None => expanded += &format!("$({name})"),
        }
        rest = after;
    }
    Some(expanded + rest)
}

fn value(variable: &EnvVar) -> Option<&str> {
    let Some(source) = &variable.value_from else {
        return Some(variable.value.as_deref().unwrap_or_default()).filter(|it| !it.contains("$("));
    };
    match source.field_ref.as_ref()?.field_path.as_str() {
        "spec.nodeName" => Some(NODE_NAME),
        "status.hostIP" | "status.podIP" => Some(NODE_ADDRESS),
        _ => None,
    }
}

/// The name of the ConfigMap and the key that the container sees at `path`.
pub(super) fn config_map_key(
    pod: &PodSpec,
    container: &Container,
    path: &str,
) -> Option<(String, String)> {
    let mounts = container.volume_mounts.iter().flatten().filter_map(|mount| {
        let rest = path.strip_prefix(mount.mount_path.trim_end_matches('/'))?;
        (rest.is_empty() || rest.starts_with('/')).then_some((mount, rest))
    });
    let (mount, rest) = mounts.min_by_key(|(_, rest)| rest.len())?;
    let file = format!("{}{rest}", mount.sub_path.as_deref().unwrap_or_default());
    let file = file.trim_start_matches('/');
    let volume = pod.volumes.iter().flatten().find(|it| it.name == mount.name)?;
    let source = volume.config_map.as_ref()?;
    let key = match source.items.as_deref() {
        None | Some([]) => file,
        Some(items) => &items.iter().find(|it| it.path == file)?.key,
    };
    Some((source.name.clone(), key.to_owned()))
}

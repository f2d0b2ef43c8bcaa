//! Reads kube-proxy's flags and configuration file as sluice would.

use k8s_openapi::api::core::v1::ConfigMap;
use sluice_config::{Action, Arguments, Notices, Settings};

use super::command_line::{self, NODE_NAME};
use super::daemon_set::Proxy;
use super::report::{Check, Finding};
use crate::api::Api;

const CHECK: Check = Check::Settings;
/// kubeadm's ConfigMap, which is read if the DaemonSet's command line is not known.
const DEFAULT_SOURCE: (&str, &str) = ("kube-proxy", "config.conf");

/// Returns the settings if they are known and usable.
pub(super) async fn check(
    api: &Api,
    namespace: &str,
    proxy: Option<&Proxy<'_>>,
    findings: &mut Vec<Finding>,
) -> Option<Settings> {
    match read(api, namespace, proxy, findings).await {
        Ok((settings, notices)) => {
            findings.extend(differences(&settings, notices));
            Some(settings)
        }
        Err(finding) => {
            findings.push(finding);
            None
        }
    }
}

async fn read(
    api: &Api,
    namespace: &str,
    proxy: Option<&Proxy<'_>>,
    findings: &mut Vec<Finding>,
) -> Result<(Settings, Notices), Finding> {
    let given = proxy.and_then(|it| Some((it, it.arguments()?)));
    let (arguments, source) = match given {
        Some((proxy, words)) => {
            let (known, unknown) = command_line::expand(proxy.container, words);
            findings.extend(unknown.iter().map(|flag| {
                CHECK.warning(
                    format!("{flag} was left out, because its value is not in the DaemonSet"),
                    "compare the value with `sluice --help`",
                )
            }));
            let arguments = parse(known)?;
            let source = arguments.config().map(|it| source_of(proxy, &it.to_string_lossy()));
            (arguments, source.transpose()?)
        }
        None => (parse(Vec::new())?, Some((DEFAULT_SOURCE.0.into(), DEFAULT_SOURCE.1.into()))),
    };
    let (origin, file) = match source {
        None => ("the flags".to_owned(), None),
        Some((name, key)) => {
            let origin = format!("{key} in the ConfigMap {namespace}/{name}");
            let map = api.get::<ConfigMap>(namespace, &name).await;
            let map = map.map_err(|error| CHECK.unreadable(&origin, &error))?;
            let file = map.data.and_then(|mut it| it.remove(&key)).ok_or_else(|| {
                CHECK.unchecked(format!("there is no {origin}"), "check kube-proxy's --config")
            })?;
            (origin, Some(file))
        }
    };
    let read = arguments.settings(NODE_NAME, file.as_deref().map(str::as_bytes));
    let (settings, notices) = read.map_err(|error| {
        CHECK.failure(format!("sluice would not start with {origin}: {error}"), "correct it first")
    })?;
    let mode = settings.mode.name();
    findings
        .push(CHECK.ok(format!("sluice accepts {origin}, and keeps the {mode} mode's defaults")));
    if let Some(file) = &file {
        findings.extend(overriding_flags(&settings, file));
    }
    Ok((settings, notices))
}

fn parse(words: Vec<String>) -> Result<Arguments, Finding> {
    let refusal = |cause: &str| {
        CHECK.failure(
            format!("sluice would not run with the DaemonSet's flags: {cause}"),
            "correct the flags; `sluice --help` lists them",
        )
    };
    let line = ["kube-proxy".to_owned()].into_iter().chain(words).map(Into::into);
    let arguments = Arguments::from_words(line).map_err(|error| {
        refusal(error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "))
    })?;
    match arguments.action() {
        Ok(Action::Run) => Ok(arguments),
        Ok(_) => Err(refusal("they make it do one thing and exit")),
        Err(error) => Err(refusal(&error.to_string())),
    }
}

fn source_of(proxy: &Proxy<'_>, path: &str) -> Result<(String, String), Finding> {
    command_line::config_map_key(proxy.pod, proxy.container, path).ok_or_else(|| {
        CHECK.unchecked(
            format!("the file {path} of --config does not come from a ConfigMap"),
            format!("on a node, run `sluice --config={path} --write-config-to=-`"),
        )
    })
}

/// Beside a file kube-proxy discards most flags, and sluice obeys them.
fn overriding_flags(settings: &Settings, file: &str) -> Option<Finding> {
    let (alone, _) = parse(Vec::new()).ok()?.settings(NODE_NAME, Some(file.as_bytes())).ok()?;
    let differing = [
        ("the mode", alone.mode != settings.mode),
        ("routing", alone.routing != settings.routing),
        ("conntrack", alone.conntrack != settings.conntrack),
        ("the health address", alone.healthz_address != settings.healthz_address),
        ("the metrics address", alone.metrics_address != settings.metrics_address),
        ("the kubeconfig", alone.kubeconfig != settings.kubeconfig),
        ("the sync period", alone.sync_period != settings.sync_period),
        ("the minimum sync period", alone.min_sync_period != settings.min_sync_period),
    ];
    let differing = Vec::from_iter(differing.iter().filter(|it| it.1).map(|it| it.0));
    (!differing.is_empty()).then(|| {
        CHECK.warning(
            format!(
                "flags that kube-proxy discards beside --config would take effect, and change: {}",
                differing.join(", ")
            ),
            "remove those flags from the DaemonSet, unless you want their values",
        )
    })
}

fn differences(settings: &Settings, Notices { ignored, warnings }: Notices) -> Vec<Finding> {
    let mistake = |it| CHECK.warning(it, "correct the ConfigMap");
    let mut findings = Vec::from_iter(warnings.into_iter().map(mistake));
    findings.extend(settings.replaced_scheduler().map(|replaced| {
        match settings.ipvs_scheduler.as_deref() {
            None | Some("rr") => CHECK.note(replaced),
            Some(_) => CHECK.warning(
                replaced,
                "annotate the Services that need more with sluice/balance, sluice/slow-start or \
                 sluice/split",
            ),
        }
    }));
    if let Some(name @ ("sh" | "mh")) = settings.ipvs_scheduler.as_deref() {
        findings.push(CHECK.note(format!(
            "the IPVS scheduler {name:?} is replaced by sluice's source hashing, so each client may \
             move to another endpoint once"
        )));
    }
    if !ignored.is_empty() {
        findings.push(CHECK.note(format!("sluice ignores {}", ignored.join(", "))));
    }
    if settings.routing.failover {
        findings.push(CHECK.note(
            "sluice retries a failed connection attempt on another endpoint, and ejects endpoints \
             that fail; the annotation sluice/failover: \"false\" turns that off for a Service",
        ));
    }
    findings
}

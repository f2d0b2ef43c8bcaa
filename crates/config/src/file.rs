//! The `--config` file. It fills in what the flags leave open.

mod document;

use std::convert::Infallible;
use std::fmt::Display;
use std::time::Duration;

use serde_json::Value;

use self::document::{Document, scalar};
use crate::partial::PartialSettings;
use crate::v1alpha1::{API_VERSION, KIND};
use crate::values::{self, Invalid, ListenAddress, NodePortEntries, or_empty};
use crate::{Mode, Notices, duration, ignored};

/// Why a file cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FileError {
    /// Neither YAML nor JSON.
    #[error("not valid YAML or JSON: {0}")]
    Syntax(String),
    /// Some other object, or none.
    #[error("it has no `kind: {KIND}`; make such a file with --write-config-to")]
    Kind,
    /// Another version of the format.
    #[error("apiVersion is {0}; write {API_VERSION}")]
    Version(String),
    /// A bad value.
    #[error("{field} is {value}: {cause}")]
    Field {
        /// The dotted path.
        field: String,
        /// The value, as JSON.
        value: String,
        /// What is wrong, and the remedy.
        cause: String,
    },
}

pub(crate) fn fill_in(given: &mut PartialSettings, bytes: &[u8]) -> Result<Notices, FileError> {
    let mut file = Document::parse(bytes)?;
    let mode = given.proxy_mode.flatten().or(file.get("mode", values::mode)?);
    let mode = mode.unwrap_or(Mode::Iptables);
    given.proxy_mode = Some(Some(mode));
    source(given, &mut file)?;
    routing(given, &mut file)?;
    mode_sections(given, &mut file, mode)?;
    kernel(given, &mut file)?;
    monitoring(given, &mut file)?;

    let mut ignored = Vec::new();
    for &(field, default) in ignored::FIELDS {
        let is_set = |value: &Value| !is_zero(value) && scalar(value).as_deref() != Some(default);
        if file.value(field)?.is_some_and(is_set) {
            ignored.push(field.to_owned());
        }
    }
    let scheduler = file.get("ipvs.scheduler", text)?;
    if mode == Mode::Ipvs {
        given.ipvs_scheduler =
            given.ipvs_scheduler.take().filter(|it| !it.is_empty()).or(scheduler);
    } else {
        ignored.extend(scheduler.map(|_| "ipvs.scheduler".to_owned()));
    }
    Ok(Notices { ignored, warnings: file.finish() })
}

/// The field is checked even if a flag beats it.
fn fill<T, E: Display>(
    flag: &mut Option<T>,
    file: &mut Document,
    field: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<(), FileError> {
    *flag = flag.take().or(file.get(field, parse)?);
    Ok(())
}

/// The same for a flag that may be given empty, which leaves it open.
fn fill_empty<T>(
    flag: &mut Option<Option<T>>,
    file: &mut Document,
    field: &str,
    parse: fn(&str) -> Result<T, Invalid>,
) -> Result<(), FileError> {
    flag.take_if(|value| value.is_none());
    fill(flag, file, field, or_empty(parse))
}

fn source(given: &mut PartialSettings, file: &mut Document) -> Result<(), FileError> {
    given.hostname_override.take_if(|name| name.is_empty());
    fill(&mut given.hostname_override, file, "hostnameOverride", text)?;
    given.kubeconfig.take_if(|path| path.is_empty());
    let kubeconfig = file.get("clientConnection.kubeconfig", text)?;
    if given.filename.is_empty() {
        given.kubeconfig = given.kubeconfig.take().or(kubeconfig.map(Into::into));
    }
    Ok(())
}

fn routing(given: &mut PartialSettings, file: &mut Document) -> Result<(), FileError> {
    given.cluster_cidr.take_if(|ranges| ranges.v4.or(ranges.v6).is_none());
    fill(&mut given.cluster_cidr, file, "clusterCIDR", values::cluster_cidrs)?;
    fill_empty(&mut given.detect_local_mode, file, "detectLocalMode", values::detect_local)?;
    for (flag, field) in [
        (&mut given.pod_bridge_interface, "detectLocal.bridgeInterface"),
        (&mut given.pod_interface_name_prefix, "detectLocal.interfaceNamePrefix"),
    ] {
        fill_empty(flag, file, field, values::interface)?;
    }
    given.listens_on_ipv6 = file.get("bindAddress", values::ip)?.is_some_and(|ip| ip.is_ipv6());
    fill_empty(&mut given.bind_address, file, "bindAddress", values::ip)?;
    let entries = file.get("nodePortAddresses", values::nodeport_entries)?;
    if NodePortEntries::sum(&given.nodeport_addresses).is_none() {
        given.nodeport_addresses.extend(entries);
    }
    fill(&mut given.iptables_localhost_nodeports, file, "iptables.localhostNodePorts", boolean)
}

/// Only the sections of `mode` count, and the others are not even checked.
fn mode_sections(
    given: &mut PartialSettings,
    file: &mut Document,
    mode: Mode,
) -> Result<(), FileError> {
    for other in Mode::ALL {
        for name in ["syncPeriod", "minSyncPeriod"] {
            file.value(&format!("{}.{name}", other.name()))?;
        }
        for name in ["masqueradeAll", "masqueradeBit"] {
            file.value(&format!("{}.{name}", other.masquerade_section()))?;
        }
    }
    for (flag, name) in
        [(&mut given.sync_period, "syncPeriod"), (&mut given.min_sync_period, "minSyncPeriod")]
    {
        let period = file.get(&format!("{}.{name}", mode.name()), duration::parse)?;
        *flag = flag.or(period.filter(|&period| period != Duration::ZERO));
    }
    let section = mode.masquerade_section();
    fill(&mut given.masquerade_all, file, &format!("{section}.masqueradeAll"), boolean)?;
    fill(&mut given.masquerade_bit, file, &format!("{section}.masqueradeBit"), values::mark_bit)
}

/// A zero is a value in all of these: it leaves the kernel's setting alone.
fn kernel(given: &mut PartialSettings, file: &mut Document) -> Result<(), FileError> {
    fill(&mut given.conntrack_max_per_core, file, "conntrack.maxPerCore", values::count)?;
    fill(&mut given.conntrack_min, file, "conntrack.min", values::count)?;
    for (flag, field) in [
        (&mut given.conntrack_tcp_timeout_established, "conntrack.tcpEstablishedTimeout"),
        (&mut given.conntrack_tcp_timeout_close_wait, "conntrack.tcpCloseWaitTimeout"),
        (&mut given.conntrack_udp_timeout, "conntrack.udpTimeout"),
        (&mut given.conntrack_udp_timeout_stream, "conntrack.udpStreamTimeout"),
    ] {
        fill(flag, file, field, duration::parse)?;
    }
    fill(&mut given.conntrack_tcp_be_liberal, file, "conntrack.tcpBeLiberal", boolean)?;
    let excluded = file.get("ipvs.excludeCIDRs", text)?;
    if given.ipvs_exclude_cidrs.is_empty() {
        given.ipvs_exclude_cidrs.extend(excluded);
    }
    fill(&mut given.oom_score_adj, file, "oomScoreAdj", values::oom_score)
}

fn monitoring(given: &mut PartialSettings, file: &mut Document) -> Result<(), FileError> {
    // YAML takes a bare `off` for a boolean.
    let address = |text: &str| values::listen_address(if text == "false" { "off" } else { text });
    for (flag, field) in [
        (&mut given.healthz_bind_address, "healthzBindAddress"),
        (&mut given.metrics_bind_address, "metricsBindAddress"),
    ] {
        flag.take_if(|address| matches!(address, ListenAddress::Default));
        fill(flag, file, field, address)?;
    }
    fill(&mut given.bind_address_hard_fail, file, "bindAddressHardFail", boolean)?;
    fill(&mut given.verbosity, file, "logging.verbosity", values::count)?;
    fill_empty(&mut given.logging_format, file, "logging.format", values::log_format)
}

fn text(text: &str) -> Result<String, Infallible> {
    Ok(text.to_owned())
}

/// With the further spellings of YAML 1.1, which kube-proxy reads.
fn boolean(text: &str) -> Result<bool, Invalid> {
    match text.to_lowercase().as_str() {
        "y" | "yes" | "on" => Ok(true),
        "n" | "no" | "off" => Ok(false),
        other => values::boolean(other),
    }
}

/// Whether it is what Go writes for a field that nobody has set.
fn is_zero(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_zero),
        other => matches!(scalar(other).as_deref(), Some("" | "0" | "0s" | "false")),
    }
}

#[cfg(test)]
mod tests;

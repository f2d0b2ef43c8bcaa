//! kube-proxy's flags and fields that sluice ignores. They are accepted, and named in a notice.

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use crate::partial::Switch;

const VALUED: &[&str] = &[
    "boot-id-file",
    "config-sync-period",
    "feature-gates",
    "ipvs-tcp-timeout",
    "ipvs-tcpfin-timeout",
    "ipvs-udp-timeout",
    "kube-api-burst",
    "kube-api-content-type",
    "kube-api-qps",
    "log-flush-frequency",
    "log-json-info-buffer-size",
    "log-text-info-buffer-size",
    "machine-id-file",
    "show-hidden-metrics-for-version",
    "vmodule",
    // Flags of earlier releases, which are still found in DaemonSets.
    "log-backtrace-at",
    "log-dir",
    "log-file",
    "log-file-max-size",
    "proxy-port-range",
    "resource-container",
    "stderrthreshold",
    "udp-timeout",
];

const SWITCHES: &[&str] = &[
    "ipvs-strict-arp",
    "log-json-split-stream",
    "log-text-split-stream",
    "profiling",
    // Those of earlier releases.
    "add-dir-header",
    "alsologtostderr",
    "cleanup-ipvs",
    "logtostderr",
    "one-output",
    "skip-headers",
    "skip-log-headers",
];

/// Each field, and kube-proxy's default if that is not empty. A default is not worth a notice.
pub(crate) const FIELDS: &[(&str, &str)] = &[
    ("clientConnection.acceptContentTypes", ""),
    ("clientConnection.burst", "10"),
    ("clientConnection.contentType", "application/vnd.kubernetes.protobuf"),
    ("clientConnection.qps", "5"),
    ("configSyncPeriod", "15m0s"),
    ("enableProfiling", ""),
    ("featureGates", ""),
    ("ipvs.strictARP", ""),
    ("ipvs.tcpFinTimeout", ""),
    ("ipvs.tcpTimeout", ""),
    ("ipvs.udpTimeout", ""),
    ("logging.flushFrequency", "5s"),
    ("logging.options", ""),
    ("logging.vmodule", ""),
    ("portRange", ""),
    ("showHiddenMetricsForVersion", ""),
    ("windowsRunAsService", ""),
    ("winkernel", ""),
    // Those of earlier releases.
    ("conntrack.max", ""),
    ("resourceContainer", "/kube-proxy"),
    ("udpIdleTimeout", "250ms"),
];

/// The ignored flags that were given.
#[derive(Clone, Debug)]
pub(crate) struct IgnoredFlags(pub(crate) Vec<String>);

fn names() -> impl Iterator<Item = &'static str> {
    VALUED.iter().chain(SWITCHES).copied()
}

/// The end of `--help`.
pub(crate) fn help() -> String {
    let flags = Vec::from_iter(names().map(|name| format!("--{name}")));
    format!("These flags of kube-proxy are accepted and ignored:\n{}", flags.join(" "))
}

impl Args for IgnoredFlags {
    fn augment_args(command: Command) -> Command {
        let flag =
            |name: &&'static str| Arg::new(name).long(name).hide(true).action(ArgAction::Set);
        command.args(VALUED.iter().map(flag)).args(SWITCHES.iter().map(flag).map(Arg::switch))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for IgnoredFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = names().filter(|name| matches.contains_id(name));
        Ok(Self(given.map(|name| format!("--{name}")).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

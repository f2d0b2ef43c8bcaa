//! The annotations that are in use.

use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess};
use serde_json::value::RawValue;

use super::check::{self, Check, Quoted};
use super::mapping::{Entries, Filter};
use super::text::Entry;
use crate::{HealthCheckAnnotations, Kind};

pub(super) const TRIGGER_TIME: &str = "endpoints.kubernetes.io/last-change-trigger-time";
const OURS: &str = "sluice/";
const CLOUDS: &str = "service.beta.kubernetes.io/";
/// No cloud allows a longer interval, and none nearly so many probes.
const MAX_HEALTH_CHECK_VALUE: u32 = 300;

/// One of our own annotations.
#[derive(Clone, Copy)]
pub(super) struct Known {
    key: &'static str,
    example: &'static str,
    on: Kind,
}

const fn on_service(key: &'static str, example: &'static str) -> Known {
    Known { key, example, on: Kind::Service }
}

pub(super) const FAILOVER: Known = on_service("sluice/failover", "false");
pub(super) const LOCAL_OVERFLOW: Known = on_service("sluice/local-overflow", "true");
pub(super) const SPLIT: Known = on_service("sluice/split", "web-canary-=5");
pub(super) const SLOW_START: Known = on_service("sluice/slow-start", "30s");
pub(super) const BALANCE: Known = on_service("sluice/balance", "source-hash");
pub(super) const PORT_RANGES: Known =
    on_service("sluice/port-ranges", "8000-8999/UDP,9000-9099/TCP");
pub(super) const WEIGHT: Known =
    Known { key: "sluice/weight", example: "3", on: Kind::EndpointSlice };
const KNOWN: [Known; 7] =
    [FAILOVER, LOCAL_OVERFLOW, SPLIT, SLOW_START, BALANCE, PORT_RANGES, WEIGHT];

pub(super) struct Annotations<'a>(pub(super) &'a [Entry]);

impl Annotations<'_> {
    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.each().find(|it| it.0 == key).map(|it| it.1)
    }

    /// The value of one of our own annotations. `None` if it is missing, or if `parse` finds a fault,
    /// which is then reported with the example.
    pub(super) fn parse<T>(
        &self,
        Known { key, example, .. }: Known,
        check: &mut Check<'_>,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        let in_any_case = || self.each().find(|it| it.0.eq_ignore_ascii_case(key)).map(|it| it.1);
        let value = self.get(key).or_else(in_any_case)?.to_ascii_lowercase();
        let parsed =
            parse(&value).map_err(|fault| format!("{fault}; for example {key}: {example:?}"));
        check.keep(format_args!("metadata.annotations[{key}]"), parsed)
    }

    /// `None` if it is missing, or is neither true nor false.
    pub(super) fn switch(&self, known: Known, check: &mut Check<'_>) -> Option<bool> {
        self.parse(known, check, |value| {
            value.parse().map_err(|_| check::unknown(value, r#""true" or "false""#))
        })
    }

    /// Reports the keys that begin like ours, but mean nothing on an object of this kind.
    pub(super) fn report_unknown(&self, kind: Kind, check: &mut Check<'_>) {
        for (key, _) in self.each().filter(|(key, _)| is_ours(key.as_bytes())) {
            let lower = String::from_iter(key.chars().take(100)).to_ascii_lowercase();
            let distance = |it: &&Known| strsim::damerau_levenshtein(&lower, it.key);
            let same = KNOWN.iter().find(|it| it.key == lower);
            let nearest = same.or_else(|| KNOWN.iter().min_by_key(distance));
            let Some(Known { key: meant, example, on }) = nearest else { continue };
            let fault = match (lower == *meant, *on == kind) {
                (true, true) => continue,
                (true, false) => format!("it has no meaning here; move it to the {on}"),
                (false, _) => format!(
                    "sluice has no such annotation; the nearest is {meant}: {example:?}, on the {on}"
                ),
            };
            check.skip(format_args!("metadata.annotations[{}]", Quoted(key)), fault);
        }
    }

    pub(super) fn health_check(
        &self,
        check: &mut Check<'_>,
    ) -> Option<Box<HealthCheckAnnotations>> {
        let mut all = HealthCheckAnnotations::default();
        for (key, value) in self.each() {
            let setting = match key.strip_prefix(CLOUDS).unwrap_or_default() {
                "aws-load-balancer-healthcheck-interval" => &mut all.aws.interval,
                "aws-load-balancer-healthcheck-unhealthy-threshold" => &mut all.aws.threshold,
                "aws-load-balancer-healthcheck-timeout" => &mut all.aws.timeout,
                "azure-load-balancer-health-probe-interval" => &mut all.azure.interval,
                "azure-load-balancer-health-probe-num-of-probe" => &mut all.azure.threshold,
                // Azure also takes them for single ports. The slowest one counts.
                name => match azure_port_setting(name) {
                    Some("interval") => &mut all.azure.interval,
                    Some("num-of-probe") => &mut all.azure.threshold,
                    _ => continue,
                },
            };
            let number = value.parse().ok().filter(|it| (1..=MAX_HEALTH_CHECK_VALUE).contains(it));
            let fault = || {
                format!(
                    "{} is not a number from 1 to {MAX_HEALTH_CHECK_VALUE}; correct it",
                    Quoted(value)
                )
            };
            let field = format_args!("metadata.annotations[{key}]");
            *setting = (*setting).max(check.keep(field, number.ok_or_else(fault)));
        }
        (all != HealthCheckAnnotations::default()).then(|| all.into())
    }

    fn each(&self) -> impl Iterator<Item = (&str, &str)> {
        let entries = self.0.iter().filter(|entry| is_in_use(&entry.key));
        entries.filter_map(|entry| Some((str::from_utf8(&entry.key).ok()?, entry.value().trim())))
    }
}

/// The last part of a name such as `port_443_health-probe_interval`.
fn azure_port_setting(name: &str) -> Option<&str> {
    let (port, setting) = name.strip_prefix("port_")?.split_once("_health-probe_")?;
    port.parse::<u16>().is_ok().then_some(setting)
}

fn is_in_use(key: &[u8]) -> bool {
    is_ours(key) || [TRIGGER_TIME, CLOUDS].iter().any(|start| key.starts_with(start.as_bytes()))
}

fn is_ours(key: &[u8]) -> bool {
    key.get(..OURS.len()).is_some_and(|start| start.eq_ignore_ascii_case(OURS.as_bytes()))
}

/// Keeps only the annotations in use. A manifest that leaves out the quotes has a boolean or a
/// number, so a value that is no string is kept as it was written.
pub(super) fn deserialize<'de, D: Deserializer<'de>>(map: D) -> Result<Vec<Entry>, D::Error> {
    map.deserialize_option(Entries(InUse))
}

struct InUse;

impl Filter for InUse {
    fn value<'de, A: MapAccess<'de>>(
        &self,
        key: &str,
        map: &mut A,
    ) -> Result<Option<String>, A::Error> {
        if !is_in_use(key.as_bytes()) {
            return map.next_value().map(|IgnoredAny| None);
        }
        let raw = map.next_value::<Option<&RawValue>>()?;
        Ok(raw.map(|raw| serde_json::from_str(raw.get()).unwrap_or_else(|_| raw.to_string())))
    }
}

#[cfg(test)]
mod tests;

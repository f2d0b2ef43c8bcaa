//! The standard `process_*` metrics, read at each scrape. What cannot be read is left out.
//!
//! The `prometheus` crate's collector counts whole CPU seconds, of which sluice may use one an hour.

use std::fs;

use jiff::Timestamp;
use nix::sys::resource::{Resource, UsageWho, getrlimit, getrusage};
use nix::sys::time::TimeValLike;
use prometheus::proto::MetricFamily;
use prometheus::{Registry, register_counter_with_registry, register_gauge_with_registry};

pub(super) fn gather(started: Timestamp) -> prometheus::Result<Vec<MetricFamily>> {
    let registry = Registry::default();
    if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
        let micros = (usage.user_time() + usage.system_time()).num_microseconds();
        let (name, help) = ("process_cpu_seconds_total", "User and system CPU time");
        register_counter_with_registry!(name, help, registry)?.inc_by(micros as f64 / 1e6);
    }

    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let bytes = |field| number(&status, field).map(|kibibytes| kibibytes * 1024.0);
    let limit = |resource| getrlimit(resource).ok().map(|(soft, _)| soft as f64);
    let open = fs::read_dir("/proc/self/fd").ok().map(|entries| entries.count() as f64);
    for (name, help, value) in [
        ("process_resident_memory_bytes", "Resident memory", bytes("VmRSS:")),
        ("process_virtual_memory_bytes", "Address space in use", bytes("VmSize:")),
        ("process_virtual_memory_max_bytes", "Limit on address space", limit(Resource::RLIMIT_AS)),
        ("process_open_fds", "Open file descriptors", open),
        ("process_max_fds", "Limit on file descriptors", limit(Resource::RLIMIT_NOFILE)),
        ("process_threads", "Threads", number(&status, "Threads:")),
        (
            "process_start_time_seconds",
            "When it started",
            Some(started.as_duration().as_secs_f64()),
        ),
    ] {
        if let Some(value) = value {
            register_gauge_with_registry!(name, help, registry)?.set(value);
        }
    }
    Ok(registry.gather())
}

fn number(status: &str, field: &str) -> Option<f64> {
    status
        .lines()
        .find_map(|line| line.strip_prefix(field))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

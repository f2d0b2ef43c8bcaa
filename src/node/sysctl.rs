//! The kernel's settings. Failing to write one stops nothing.
//!
//! The size of the conntrack table belongs to the whole machine, so it is only ever raised. The
//! other conntrack settings belong to the network namespace.

use std::num::NonZero;
use std::path::Path;
use std::time::Duration;
use std::{fs, io, thread};

use sluice_config::Conntrack;
use tracing::{debug, info, warn};

const PREFIX: &str = "proc/sys/net/netfilter/nf_conntrack_";
const MAX: &str = "proc/sys/net/netfilter/nf_conntrack_max";
const HASH_SIZE: &str = "sys/module/nf_conntrack/parameters/hashsize";
const ONLINE_CPUS: &str = "sys/devices/system/cpu/online";

/// Keeps a machine with hundreds of CPUs from giving gigabytes to the table.
const LARGEST_PRODUCT: u32 = 1 << 20;
const ENTRIES_PER_BUCKET: u32 = 4;

/// Applies the conntrack settings.
///
/// The settings exist only once the `nf_conntrack` module is loaded, as it is after the first sync.
pub(crate) fn apply(conntrack: &Conntrack) {
    apply_under(Path::new("/"), conntrack);
}

/// Lowering the score takes a privilege that a pod with only `NET_ADMIN` lacks, by design.
pub(crate) fn adjust_oom_score(score: i16) {
    if let Err(error) = fs::write("/proc/self/oom_score_adj", score.to_string()) {
        debug!("cannot set --oom-score-adj to {score}: {error}");
    }
}

fn apply_under(root: &Path, conntrack: &Conntrack) {
    size_table(root, conntrack);
    // Rounded up, as a timeout of 0 would forget a flow at once.
    let seconds = |timeout: Duration| timeout.as_nanos().div_ceil(1_000_000_000);
    for (name, wanted) in [
        ("tcp_timeout_established", seconds(conntrack.tcp_established)),
        ("tcp_timeout_close_wait", seconds(conntrack.tcp_close_wait)),
        ("udp_timeout", seconds(conntrack.udp)),
        ("udp_timeout_stream", seconds(conntrack.udp_stream)),
        ("tcp_be_liberal", conntrack.tcp_be_liberal.into()),
    ] {
        let path = root.join(format!("{PREFIX}{name}"));
        if wanted != 0
            && let Err(error) = set(&path, &wanted.to_string())
        {
            warn!(
                "cannot set {} to {wanted}: {error}; set it on the host or with --init-only in a \
                 privileged container, or pass --conntrack-{}=0 to leave it alone",
                path.display(),
                name.replace('_', "-")
            );
        }
    }
}

/// Writes only a value that differs, so that a read-only `/proc` with the right one is no fault.
fn set(path: &Path, wanted: &str) -> io::Result<()> {
    let current = fs::read_to_string(path)?;
    if current.trim() != wanted {
        fs::write(path, wanted)?;
        info!("changed {} from {} to {wanted}", path.display(), current.trim());
    }
    Ok(())
}

fn size_table(root: &Path, conntrack: &Conntrack) {
    if conntrack.max_per_core == 0 {
        return;
    }
    let product = conntrack.max_per_core.saturating_mul(cpus(root));
    let max = product.min(LARGEST_PRODUCT).max(conntrack.min);
    for (setting, wanted) in [(MAX, max), (HASH_SIZE, max / ENTRIES_PER_BUCKET)] {
        let path = root.join(setting);
        if let Err(error) = raise(&path, wanted) {
            warn!(
                "cannot raise {} to {wanted}: {error}; set it on the host, or pass \
                 --conntrack-max-per-core=0 to leave it alone",
                path.display()
            );
        }
    }
}

fn raise(path: &Path, wanted: u32) -> io::Result<()> {
    let current: u32 = fs::read_to_string(path)?.trim().parse().map_err(io::Error::other)?;
    // A maximum of 0 is no limit.
    if (1..wanted).contains(&current) {
        fs::write(path, wanted.to_string())?;
        info!("raised {} from {current} to {wanted}", path.display());
    }
    Ok(())
}

/// The machine's CPUs, of which this process may be allowed only a few.
fn cpus(root: &Path) -> u32 {
    let online = fs::read_to_string(root.join(ONLINE_CPUS)).ok();
    online.as_deref().and_then(count_cpus).unwrap_or_else(|| {
        thread::available_parallelism().map_or(1, NonZero::get).try_into().unwrap_or(u32::MAX)
    })
}

/// Counts a list such as `0-3,8`.
fn count_cpus(list: &str) -> Option<u32> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let others = last.parse::<u16>().ok()?.checked_sub(first.parse().ok()?)?;
        Some(u32::from(others) + 1)
    };
    list.trim().split(',').map(count).sum()
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    fn machine(cpus: &str, [max, hash_size]: [u32; 2]) -> TempDir {
        let root = TempDir::new().unwrap();
        for (file, text) in
            [(ONLINE_CPUS, cpus), (MAX, &max.to_string()), (HASH_SIZE, &hash_size.to_string())]
        {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        root
    }

    fn read(root: &TempDir, setting: &str) -> u32 {
        fs::read_to_string(root.path().join(setting)).unwrap().trim().parse().unwrap()
    }

    #[test]
    fn sizes() {
        let default = Conntrack::default();
        for (cpus, conntrack, before, after) in [
            ("0", default, [9, 9], [131_072, 32_768]),
            ("0-3,8,10-12", default, [9, 9], [262_144, 65_536]),
            ("0-255", default, [9, 9], [1_048_576, 262_144]),
            ("0-3", Conntrack { max_per_core: 1 << 30, ..default }, [9, 9], [1_048_576, 262_144]),
            ("0", Conntrack { min: 4_000_000, ..default }, [9, 9], [4_000_000, 1_000_000]),
            ("0", Conntrack { max_per_core: 0, ..default }, [9, 9], [9, 9]),
            ("0", default, [500_000, 500_000], [500_000, 500_000]),
            ("0", default, [0, 9], [0, 32_768]),
        ] {
            let root = machine(cpus, before);
            apply_under(root.path(), &conntrack);
            assert_eq!([MAX, HASH_SIZE].map(|setting| read(&root, setting)), after, "{cpus}");
        }
    }

    #[test]
    fn one_setting_failing_does_not_stop_the_other() {
        let root = machine("0", [9, 9]);
        fs::remove_file(root.path().join(MAX)).unwrap();
        apply_under(root.path(), &Conntrack::default());
        assert_eq!(read(&root, HASH_SIZE), 32_768);
    }
}

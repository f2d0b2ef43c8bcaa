//! The size of the kernel's conntrack table. It belongs to the whole machine, so it is only ever
//! raised, and failing to raise it stops nothing.

use std::num::NonZero;
use std::path::Path;
use std::{fs, io, thread};

use sluice_config::Conntrack;
use tracing::{info, warn};

const MAX: &str = "proc/sys/net/netfilter/nf_conntrack_max";
const HASH_SIZE: &str = "sys/module/nf_conntrack/parameters/hashsize";
const ONLINE_CPUS: &str = "sys/devices/system/cpu/online";

/// Keeps a machine with hundreds of CPUs from giving gigabytes to the table.
const LARGEST_PRODUCT: u32 = 1 << 20;
const ENTRIES_PER_BUCKET: u32 = 4;

/// Raises the table to the configured size.
///
/// The settings exist only once the `nf_conntrack` module is loaded, as it is after the first sync.
pub(crate) fn apply(conntrack: &Conntrack) {
    apply_under(Path::new("/"), conntrack);
}

fn apply_under(root: &Path, conntrack: &Conntrack) {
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

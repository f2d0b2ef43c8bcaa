//! Gives the process the right to make namespaces, and a scratch space that dies with it.

use std::{env, fs, io, sync::OnceLock};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::{getegid, geteuid},
};
use tempfile::TempDir;

const SCRATCH: &str = "/dev/shm";
const CAP_NET_ADMIN: u64 = 1 << 12;
const CAP_SYS_ADMIN: u64 = 1 << 21;

struct Sandbox {
    privilege: io::Result<()>,
    private_scratch: bool,
}

static SANDBOX: OnceLock<Sandbox> = OnceLock::new();

// Only a process with one thread may enter a user namespace, and the test harness starts its
// threads before any test runs.
#[allow(unsafe_code)]
#[used]
// SAFETY: the loader calls each entry of this section as a C function, which `enter` is.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = enter;

extern "C" fn enter() {
    let privilege = if is_privileged() { Ok(()) } else { enter_user_namespace() };
    let private_scratch = privilege.is_ok() && mount_private_scratch().is_ok();
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // Each host holds several descriptors, and many tests run at once.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
    let _ = SANDBOX.set(Sandbox { privilege, private_scratch });
}

fn is_privileged() -> bool {
    let needed = CAP_NET_ADMIN | CAP_SYS_ADMIN;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    effective
        .and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok())
        .is_some_and(|capabilities| capabilities & needed == needed)
}

fn enter_user_namespace() -> io::Result<()> {
    let (uid, gid) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {gid} 1"))
}

fn mount_private_scratch() -> io::Result<()> {
    if env::current_exe()?.starts_with(SCRATCH) {
        return Err(io::Error::other("the mount would hide the build"));
    }
    let none = None::<&str>;
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
    Ok(mount(Some("lab"), SCRATCH, Some("tmpfs"), MsFlags::empty(), none)?)
}

fn sandbox() -> &'static Sandbox {
    SANDBOX.get().expect("the sandbox is entered before main")
}

/// Whether this process may make network namespaces; if not, the cause and the remedy.
pub fn check_privilege() -> Result<(), String> {
    sandbox().privilege.as_ref().copied().map_err(|error| {
        format!(
            "cannot enter a user namespace: {error}. Run as root, or allow user namespaces \
             (sysctl user.max_user_namespaces above 0; on Ubuntu also \
             kernel.apparmor_restrict_unprivileged_userns=0)"
        )
    })
}

/// A directory that only this process and its children see, and that even SIGKILL cannot leave
/// behind. Where mounts are forbidden it is an ordinary temporary directory.
pub fn scratch_dir() -> TempDir {
    let parent = if sandbox().private_scratch { SCRATCH.into() } else { env::temp_dir() };
    TempDir::with_prefix_in("sluice-lab-", parent).expect("make a scratch directory")
}

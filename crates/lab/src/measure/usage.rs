//! What a proxy uses together with its children: kube-proxy leaves much of its work to `nft`.

use std::{
    fs,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use crate::Process;

/// The unit of times in `/proc`.
const TICK: Duration = Duration::from_millis(10);
const SAMPLE_PERIOD: Duration = Duration::from_millis(20);
/// The fields of `/proc/PID/stat`, numbered as in its manual, where a user time precedes a system
/// time.
const OWN_TIMES: usize = 14;
const REAPED_TIMES: usize = 16;

/// The CPU time of the process, of its running children and of those that have ended.
pub fn cpu_time(process: &Process) -> Duration {
    let pid = process.id();
    loop {
        let reaped = times(pid, REAPED_TIMES);
        let running: Duration = children(pid).into_iter().map(|it| times(it, OWN_TIMES)).sum();
        // A child that ended meanwhile would be missed.
        if times(pid, REAPED_TIMES) == reaped {
            return process.cpu_time() + reaped + running;
        }
    }
}

/// Runs `work`, and gives the most bytes that the process and its children had resident at once.
pub fn with_peak_memory<T>(process: &Process, work: impl FnOnce() -> T) -> (T, u64) {
    let (working, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let sampler = scope.spawn(move || {
            let (pid, mut peak) = (process.id(), 0);
            while ended.recv_timeout(SAMPLE_PERIOD) == Err(RecvTimeoutError::Timeout) {
                // Until it calls exec, a child reports its parent's memory as its own.
                let program = |pid| fs::read_link(format!("/proc/{pid}/exe")).ok();
                let others = children(pid).into_iter().filter(|&it| program(it) != program(pid));
                peak = peak.max(resident(pid) + others.map(resident).sum::<u64>());
            }
            peak.max(process.memory().peak)
        });
        let result = work();
        drop(working);
        (result, sampler.join().expect("sample the memory"))
    })
}

fn children(pid: u32) -> Vec<u32> {
    let tasks = format!("/proc/{pid}/task");
    assert!(
        fs::exists(format!("{tasks}/{pid}/children")).unwrap_or(false),
        "cannot list the proxy's children: it has ended, or the kernel lacks CONFIG_PROC_CHILDREN"
    );
    let mut children = Vec::new();
    for task in fs::read_dir(tasks).into_iter().flatten().flatten() {
        let list = fs::read_to_string(task.path().join("children")).unwrap_or_default();
        children.extend(list.split_whitespace().filter_map(|pid| pid.parse::<u32>().ok()));
    }
    children
}

/// Zero if the process has gone.
fn times(pid: u32, field: usize) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    // The second field is a name in brackets, which may hold spaces.
    let from_third = stat.rsplit_once(')').unwrap_or_default().1.split_whitespace();
    from_third.skip(field - 3).take(2).map(|ticks| TICK * ticks.parse().expect("a number")).sum()
}

/// Zero if the process has gone.
fn resident(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    1024 * line.and_then(|line| line.trim_end_matches("kB").trim().parse().ok()).unwrap_or(0)
}

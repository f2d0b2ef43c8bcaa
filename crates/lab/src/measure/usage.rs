//! What a proxy uses together with its children: kube-proxy leaves much of its work to `nft`.

use std::{
    fs,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use nix::{sys::signal::kill, unistd::Pid};

use crate::{Process, Signal, wait_within};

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

/// Waits until the process has had no child and used almost no CPU for `interval`, or for `limit`
/// in all.
pub fn wait_until_idle(process: &Process, interval: Duration, limit: Duration) {
    let started = Instant::now();
    while started.elapsed() < limit {
        let before = cpu_time(process);
        thread::sleep(interval);
        if cpu_time(process) < before + interval / 20 && children(process.id()).is_empty() {
            return;
        }
    }
}

/// Kills the process and its children, and waits until the kernel has done with their work.
pub fn kill_with_children(process: &Process) {
    // A stopped process starts no child and reaps none, so their ids stay theirs.
    process.signal(Signal::SIGSTOP);
    wait_for_state(process.id(), 'T');
    for child in children(process.id()) {
        kill(Pid::from_raw(child.cast_signed()), Signal::SIGKILL).expect("kill a child");
        wait_for_state(child, 'Z');
    }
    process.kill();
}

fn wait_for_state(pid: u32, state: char) {
    // It may be in the middle of a very long commit.
    let limit = Duration::from_secs(600);
    let observe = || stat_from_third(pid).chars().next();
    wait_within(limit, &format!("process {pid} to stop"), observe, |&it| it == Some(state));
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
    let stat = stat_from_third(pid);
    let ticks = stat.split_whitespace().skip(field - 3).take(2);
    ticks.map(|ticks| TICK * ticks.parse().expect("a number")).sum()
}

/// The fields of `/proc/PID/stat` after the second, a name in brackets that may hold spaces.
fn stat_from_third(pid: u32) -> String {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").unwrap_or_default().1.into()
}

/// Zero if the process has gone.
fn resident(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    1024 * line.and_then(|line| line.trim_end_matches("kB").trim().parse().ok()).unwrap_or(0)
}

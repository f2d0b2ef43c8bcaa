//! What a process has used, without its children.

use std::{fs, time::Duration};

use nix::{time::ClockId, unistd::Pid};

use crate::Process;

/// Resident memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// The whole resident set.
    pub resident: u64,
    /// The part that is not the program's own file.
    pub anonymous: u64,
    /// The peak of the resident set.
    pub peak: u64,
}

impl Process {
    /// The CPU time of all its threads, the kernel's work for them included.
    pub fn cpu_time(&self) -> Duration {
        let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(self.id().cast_signed()));
        clock.and_then(ClockId::now).expect("read a process's CPU clock").into()
    }

    /// The CPU time of its thread with this name.
    pub fn thread_cpu_time(&self, name: &str) -> Duration {
        let mut threads = fs::read_dir(format!("/proc/{}/task", self.id())).expect("list threads");
        let nanoseconds = threads.find_map(|thread| {
            let read = |file| fs::read_to_string(thread.as_ref().ok()?.path().join(file)).ok();
            read("comm").filter(|it| it.trim_end() == name)?;
            read("schedstat")?.split(' ').next()?.parse().ok()
        });
        Duration::from_nanos(nanoseconds.expect("a thread of that name"))
    }

    /// Its memory.
    pub fn memory(&self) -> Memory {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.id())).expect("read status");
        let bytes = |name: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(name));
            let kibibytes = line.and_then(|line| line.trim_end_matches("kB").trim().parse().ok());
            1024 * kibibytes.unwrap_or(0_u64)
        };
        Memory { resident: bytes("VmRSS:"), anonymous: bytes("RssAnon:"), peak: bytes("VmHWM:") }
    }
}

//! Programs that run inside a namespace and cannot outlive the test.

use std::{
    env,
    fs::File,
    io,
    os::unix::{fs::FileExt, process::CommandExt},
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc,
    thread,
};

use nix::{
    errno::Errno,
    libc,
    sys::{
        prctl,
        signal::{self, Signal},
    },
    unistd::{Pid, getpid, getppid},
};
use parking_lot::Mutex;

use crate::{Netns, wait_for};

const LOG_LINES_SHOWN: usize = 60;
/// Where `tests/run` puts what it fetches.
const INSTALLED_TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/tools/bin");

/// A command for an installed program. A missing one fails the test, by name.
#[track_caller]
pub fn tool(name: &str) -> Command {
    let path = env::var_os("PATH").unwrap_or_default();
    // An ordinary user's PATH leaves out the directories where nft lives.
    let further = ["/usr/sbin", "/sbin", INSTALLED_TOOLS].map(Into::into);
    let path = Vec::from_iter(env::split_paths(&path).chain(further));
    let Some(program) = path.iter().map(|dir| dir.join(name)).find(|file| file.is_file()) else {
        panic!("this test needs `{name}`, which is not on PATH; tests/run installs it");
    };
    let mut command = Command::new(program);
    command.env("PATH", env::join_paths(path).expect("directories that came from PATH"));
    command
}

/// Makes `command` start with no capabilities.
#[allow(unsafe_code)]
pub fn unprivileged(command: &mut Command) {
    // With this bit, being user 0 no longer grants capabilities at exec.
    let no_root = libc::SECBIT_NOROOT as libc::c_ulong;
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            Errno::result(libc::prctl(libc::PR_SET_SECUREBITS, no_root, 0, 0, 0))?;
            Ok(())
        });
    }
}

#[allow(unsafe_code)]
fn die_with_parent(command: &mut Command) {
    let parent = getpid();
    // SAFETY: the closure makes system calls only, which are safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() == parent { Ok(()) } else { Err(Errno::ESRCH.into()) }
        });
    }
}

/// A running program. Dropping it kills it, and prints the end of its log if the test is failing.
#[derive(Debug)]
pub struct Process {
    label: String,
    child: Mutex<Child>,
    log: Capture,
    _parent_thread: mpsc::Sender<()>,
}

impl Process {
    pub(crate) fn spawn(netns: &Netns, host_name: &str, mut command: Command) -> Self {
        let log = Capture::new();
        command.stdin(Stdio::null()).stdout(log.stdio());
        Self::start(netns, host_name, command, log)
    }

    fn start(netns: &Netns, host_name: &str, mut command: Command, log: Capture) -> Self {
        let program = Path::new(command.get_program()).file_name().unwrap_or_default();
        let label = format!("{} on {}", program.display(), host_name);
        die_with_parent(command.stderr(log.stdio()));
        // The machine's HTTP proxy cannot be reached from the lab.
        let variables = ["HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"];
        for variable in variables.into_iter().flat_map(|it| [it.into(), it.to_lowercase()]) {
            if command.get_envs().all(|(name, _)| name != variable.as_str()) {
                command.env_remove(variable);
            }
        }

        // PR_SET_PDEATHSIG fires when the parent *thread* ends, so each child gets its own thread.
        let (started, child) = mpsc::channel();
        let (parent_thread, dropped) = mpsc::channel();
        netns.thread(move || {
            let _ = started.send(command.spawn());
            let _ = dropped.recv();
        });
        let child = child.recv().expect("the parent thread reports");
        let child = child.unwrap_or_else(|error| panic!("cannot start {label}: {error}"));
        Self { label, child: Mutex::new(child), log, _parent_thread: parent_thread }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.lock().id()
    }

    /// All that it has written to standard output and error.
    pub fn log(&self) -> String {
        self.log.text()
    }

    /// Prints the end of its log.
    pub fn print_log(&self) {
        let log = self.log();
        let lines = Vec::from_iter(log.lines());
        let tail = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
        eprintln!("---- {}, end of log ----\n{tail}", self.label);
    }

    /// Waits for a line of its log that contains `text`, and returns that line.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        let find = || {
            let exited = self.status();
            let line = self.log().lines().find(|line| line.contains(text)).map(str::to_owned);
            assert!(line.is_some() || exited.is_none(), "{} ended without {text:?}", self.label);
            line
        };
        wait_for(&format!("{} to log {text:?}", self.label), find, Option::is_some).unwrap()
    }

    /// Sends it a signal.
    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        self.assert_running();
        signal::kill(Pid::from_raw(self.id().cast_signed()), signal).expect("send a signal");
    }

    /// Kills it, and waits until it has gone.
    pub fn kill(&self) {
        let mut child = self.child.lock();
        let _ = child.kill();
        let _ = child.wait();
    }

    /// How it ended, if it has.
    pub fn status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().expect("ask for a child's status")
    }

    /// Waits for it to end.
    #[track_caller]
    pub fn wait(&self) -> ExitStatus {
        wait_for(&format!("{} to end", self.label), || self.status(), Option::is_some).unwrap()
    }

    /// Fails the test if it has ended.
    #[track_caller]
    pub fn assert_running(&self) {
        if let Some(status) = self.status() {
            panic!("{} ended with {status}", self.label);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            self.print_log();
        }
    }
}

/// A program that has run to its end.
#[derive(Debug)]
pub struct Finished {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Finished {
    /// Its standard output; it must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{}:\n{}", self.status, self.stderr);
        self.stdout
    }
}

pub(crate) fn run(netns: &Netns, host_name: &str, mut command: Command, input: &str) -> Finished {
    let (stdin, stdout) = (Capture::new(), Capture::new());
    stdin.0.write_all_at(input.as_bytes(), 0).expect("store a program's input");
    command.stdin(stdin.stdio()).stdout(stdout.stdio());
    let process = Process::start(netns, host_name, command, Capture::new());
    Finished { status: process.wait(), stdout: stdout.text(), stderr: process.log() }
}

/// A file with no name. Unlike a pipe it never blocks its writer.
#[derive(Debug)]
struct Capture(File);

impl Capture {
    fn new() -> Self {
        Self(tempfile::tempfile().expect("make a temporary file"))
    }

    fn stdio(&self) -> Stdio {
        self.0.try_clone().expect("duplicate a descriptor").into()
    }

    fn text(&self) -> String {
        // The child shares the file's offset, which a plain read would move.
        let read = || -> io::Result<_> {
            let mut bytes = vec![0; self.0.metadata()?.len() as usize];
            self.0.read_exact_at(&mut bytes, 0)?;
            Ok(bytes)
        };
        String::from_utf8_lossy(&read().expect("read a program's output")).into_owned()
    }
}

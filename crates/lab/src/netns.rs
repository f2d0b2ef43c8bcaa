//! Unnamed network namespaces.

use std::{
    fs::{self, File},
    os::fd::{AsFd, BorrowedFd},
    panic,
    sync::Arc,
    thread::{self, JoinHandle},
};

use nix::sched::{CloneFlags, setns, unshare};

use crate::check_privilege;

/// A network namespace. Only a descriptor holds it, so it goes with its last user.
#[derive(Clone, Debug)]
pub struct Netns(Arc<File>);

impl Netns {
    pub(crate) fn new() -> Self {
        check_privilege().unwrap_or_else(|message| panic!("{message}"));
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).expect("make a network namespace");
            Self(Arc::new(File::open("/proc/thread-self/ns/net").expect("open the namespace")))
        })
    }

    /// Runs `work` inside. Sockets that it returns stay in this namespace.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        // From a user namespace there is no way back to the machine's network namespace, so the
        // calling thread must not move.
        on_own_thread(|| {
            self.enter();
            work()
        })
    }

    /// Starts a thread inside.
    pub fn thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let netns = self.clone();
        thread::spawn(move || {
            netns.enter();
            work()
        })
    }

    /// Sets kernel settings of this namespace, named by their path below `/proc/sys/net`.
    pub fn sysctl(&self, settings: &[(&str, &str)]) {
        self.run(|| {
            for (name, value) in settings {
                fs::write(format!("/proc/sys/net/{name}"), value)
                    .unwrap_or_else(|error| panic!("set net/{name} to {value}: {error}"));
            }
        });
    }

    pub(crate) fn enter(&self) {
        setns(self, CloneFlags::CLONE_NEWNET).expect("enter a network namespace");
    }
}

impl AsFd for Netns {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|why| panic::resume_unwind(why))
}

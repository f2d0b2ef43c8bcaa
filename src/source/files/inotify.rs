//! What inotify says about files: when to scan them again, and which are being written.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, mem};

use anyhow::{Context, anyhow};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use tracing::warn;

const WATCHED: Mask = Mask::IN_MODIFY
    .union(Mask::IN_CLOSE_WRITE)
    .union(Mask::IN_ATTRIB)
    .union(Mask::IN_CREATE)
    .union(Mask::IN_DELETE)
    .union(Mask::IN_MOVE);

/// All paths here are real ones, without symbolic links.
#[derive(Default)]
pub(crate) struct FileWatch {
    /// `None` in the default, which reports nothing and leaves all changes to the periodic scan.
    inotify: Option<Inotify>,
    watches: HashMap<WatchDescriptor, PathBuf>,
    /// Files that have been written to and not yet closed, and the watch that said so.
    open: HashMap<PathBuf, WatchDescriptor>,
    /// Files written to since [`Self::take_written`].
    written: HashSet<PathBuf>,
    /// Whether something has happened that calls for another scan.
    needs_scan: bool,
    warned: bool,
}

impl FileWatch {
    pub(crate) fn new() -> anyhow::Result<Self> {
        let inotify =
            Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).map_err(|error| {
                anyhow!("cannot follow edits: {error}; raise fs.inotify.max_user_instances")
            })?;
        Ok(Self { inotify: Some(inotify), ..Self::default() })
    }

    /// Watches these files and folders, and no others.
    pub(super) fn watch(&mut self, paths: &BTreeSet<PathBuf>) {
        let Some(inotify) = &self.inotify else { return };
        let mut before = mem::take(&mut self.watches);
        for path in paths {
            match inotify.add_watch(path, WATCHED) {
                Ok(watch) => {
                    // What happened there before the watch began went unreported.
                    self.needs_scan |= before.remove(&watch).is_none();
                    self.watches.insert(watch, path.clone());
                }
                Err(Errno::ENOENT) => self.needs_scan = true,
                Err(error) if !mem::replace(&mut self.warned, true) => warn!(
                    "cannot watch {}: {error}; edits there may be noticed late or half-written. \
                     Check its permissions and fs.inotify.max_user_watches",
                    path.display()
                ),
                Err(_) => {}
            }
        }
        for stale in before.into_keys() {
            // The kernel has removed it already if the file is gone.
            let _ = inotify.rm_watch(stale);
            self.open.retain(|_, watch| *watch != stale);
        }
    }

    /// Returns when a scan is needed, or after `limit`.
    pub(super) fn wait(&mut self, limit: Duration) -> anyhow::Result<()> {
        let deadline = Instant::now() + limit;
        loop {
            self.drain()?;
            let left = deadline.saturating_duration_since(Instant::now());
            if mem::take(&mut self.needs_scan) || left.as_millis() == 0 {
                return Ok(());
            }
            let readable = self.inotify.iter().map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN));
            let mut readable = Vec::from_iter(readable);
            match poll(&mut readable, PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX)) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error).context("cannot wait for edits to files"),
            }
        }
    }

    /// Takes in all that the kernel has reported so far.
    pub(super) fn drain(&mut self) -> anyhow::Result<()> {
        while let Some(inotify) = &self.inotify {
            match inotify.read_events() {
                Ok(events) => events.into_iter().for_each(|event| self.note(event)),
                Err(Errno::EAGAIN) => break,
                Err(Errno::EINTR) => {}
                Err(error) => return Err(error).context("cannot read inotify's events"),
            }
        }
        Ok(())
    }

    fn note(&mut self, InotifyEvent { wd, mask, name, .. }: InotifyEvent) {
        // A write alone needs no scan, because the file is read when it is closed.
        self.needs_scan |= !mask.contains(Mask::IN_MODIFY);
        if mask.contains(Mask::IN_Q_OVERFLOW) {
            // The close that one of them waits for may have been lost.
            self.open.clear();
        }
        let Some(watched) = self.watches.get(&wd) else { return };
        let path = name.map_or_else(|| watched.clone(), |name| watched.join(name));
        // A new link is never closed, so only an empty file is taken to be awaiting its content.
        let is_blank = || fs::symlink_metadata(&path).is_ok_and(|it| it.is_file() && it.len() == 0);
        if mask.contains(Mask::IN_MODIFY) || (mask.contains(Mask::IN_CREATE) && is_blank()) {
            self.written.insert(path.clone());
            self.open.insert(path, wd);
        } else if mask.intersects(Mask::IN_CLOSE_WRITE | Mask::IN_DELETE | Mask::IN_MOVE) {
            self.open.remove(&path);
        }
    }

    pub(super) fn is_open(&self, path: &Path) -> bool {
        self.open.contains_key(path)
    }

    pub(super) fn was_written(&self, path: &Path) -> bool {
        self.written.contains(path)
    }

    pub(super) fn take_written(&mut self) -> HashSet<PathBuf> {
        mem::take(&mut self.written)
    }
}

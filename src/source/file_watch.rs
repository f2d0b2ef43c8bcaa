//! What inotify says about files: when to look again, and which are being written.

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

/// The kernel reports a write only after it has taken effect, and an editor that saves by moving
/// the old file away leaves none for an instant. Both are over well within this.
pub(crate) const SETTLE: Duration = Duration::from_millis(20);
/// inotify misses edits on network file systems, and swaps of links far up a path.
pub(crate) const RESCAN: Duration = Duration::from_secs(5);

const WATCHED: Mask = Mask::IN_MODIFY
    .union(Mask::IN_CLOSE_WRITE)
    .union(Mask::IN_ATTRIB)
    .union(Mask::IN_CREATE)
    .union(Mask::IN_DELETE)
    .union(Mask::IN_MOVE);

/// All paths here are real ones, without symbolic links.
pub(crate) struct FileWatch {
    inotify: Inotify,
    watches: HashMap<WatchDescriptor, PathBuf>,
    /// Files that have been written to and not yet closed, and the watch that said so.
    open: HashMap<PathBuf, WatchDescriptor>,
    /// Files written to since [`Self::take_written`].
    written: HashSet<PathBuf>,
    /// Something has happened that calls for another look.
    news: bool,
    warned: bool,
}

impl FileWatch {
    pub(crate) fn new() -> anyhow::Result<Self> {
        let inotify =
            Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).map_err(|error| {
                anyhow!("cannot follow edits: {error}; raise fs.inotify.max_user_instances")
            })?;
        let (watches, open, written) = Default::default();
        Ok(Self { inotify, watches, open, written, news: false, warned: false })
    }

    /// Watches these files and folders, and no others.
    pub(crate) fn watch(&mut self, places: &BTreeSet<PathBuf>) {
        let mut before = mem::take(&mut self.watches);
        for place in places {
            match self.inotify.add_watch(place, WATCHED) {
                Ok(watch) => {
                    // What happened there before the watch began went unreported.
                    self.news |= before.remove(&watch).is_none();
                    self.watches.insert(watch, place.clone());
                }
                Err(Errno::ENOENT) => self.news = true,
                Err(error) if !mem::replace(&mut self.warned, true) => warn!(
                    "cannot watch {}: {error}; edits there may be noticed late or half-written. \
                     Check its permissions and fs.inotify.max_user_watches",
                    place.display()
                ),
                Err(_) => {}
            }
        }
        for stale in before.into_keys() {
            // The kernel has removed it already if the file is gone.
            let _ = self.inotify.rm_watch(stale);
            self.open.retain(|_, watch| *watch != stale);
        }
    }

    /// Returns when there is news, or after `limit`.
    pub(crate) fn wait(&mut self, limit: Duration) -> anyhow::Result<()> {
        let deadline = Instant::now() + limit;
        loop {
            self.drain()?;
            let left = deadline.saturating_duration_since(Instant::now());
            if mem::take(&mut self.news) || left.as_millis() == 0 {
                return Ok(());
            }
            let mut readable = [PollFd::new(self.inotify.as_fd(), PollFlags::POLLIN)];
            match poll(&mut readable, PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX)) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error).context("cannot wait for edits to files"),
            }
        }
    }

    /// Takes in all that the kernel has reported so far.
    pub(crate) fn drain(&mut self) -> anyhow::Result<()> {
        loop {
            match self.inotify.read_events() {
                Ok(events) => events.into_iter().for_each(|event| self.note(event)),
                Err(Errno::EAGAIN) => return Ok(()),
                Err(Errno::EINTR) => {}
                Err(error) => return Err(error).context("cannot learn of edits to files"),
            }
        }
    }

    fn note(&mut self, InotifyEvent { wd, mask, name, .. }: InotifyEvent) {
        // A write alone is no news: the file is read when it is closed.
        self.news |= !mask.contains(Mask::IN_MODIFY);
        if mask.contains(Mask::IN_Q_OVERFLOW) {
            // The close that one of them waits for may have been lost.
            self.open.clear();
        }
        let Some(place) = self.watches.get(&wd) else { return };
        let path = name.map_or_else(|| place.clone(), |name| place.join(name));
        // A new link is never closed, so only an empty file is taken to be awaiting its content.
        let is_blank = || fs::symlink_metadata(&path).is_ok_and(|it| it.is_file() && it.len() == 0);
        if mask.contains(Mask::IN_MODIFY) || (mask.contains(Mask::IN_CREATE) && is_blank()) {
            self.written.insert(path.clone());
            self.open.insert(path, wd);
        } else if mask.intersects(Mask::IN_CLOSE_WRITE | Mask::IN_DELETE | Mask::IN_MOVE) {
            self.open.remove(&path);
        }
    }

    pub(crate) fn is_open(&self, path: &Path) -> bool {
        self.open.contains_key(path)
    }

    pub(crate) fn was_written(&self, path: &Path) -> bool {
        self.written.contains(path)
    }

    pub(crate) fn take_written(&mut self) -> HashSet<PathBuf> {
        mem::take(&mut self.written)
    }
}

/// The real paths at which a change to `path` shows. The parent shows a replacement, and the path
/// itself a write to a bind mount.
pub(crate) fn places_of(path: &Path) -> impl Iterator<Item = PathBuf> {
    let parent = std::path::absolute(path).ok().and_then(|it| fs::canonicalize(it.parent()?).ok());
    parent.into_iter().chain(fs::canonicalize(path))
}

//! Follows edits to files, and never reports one that is half-written.
//!
//! A file that is open for writing is left alone. One that seemed closed is read, and the result
//! is held back for a moment: if a write shows up meanwhile, the result is thrown away.

mod inotify;
mod paths;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;
use std::{io, thread};

use tracing::debug;

pub(crate) use self::inotify::FileWatch;
pub(crate) use self::paths::{FileId, Paths, ReadError, STDIN};
use self::paths::{Scan, Stamp};

/// The kernel reports a write only after it has taken effect, and an editor that saves by moving
/// the old file away leaves none for an instant. Both are over well within this.
const SETTLE: Duration = Duration::from_millis(20);
/// inotify misses edits on network file systems, and swaps of links far up a path.
pub(crate) const RESCAN: Duration = Duration::from_secs(5);

pub(crate) enum FileEvent<T> {
    /// A file is new or may have changed, and this is what reading it gave.
    Read(FileId, T),
    /// A file has left its folder.
    Removed(FileId),
    /// Reported once, although the file is tried again at each scan.
    Unreadable(ReadError),
}

pub(crate) struct FileFollower {
    paths: Paths,
    watch: FileWatch,
    known: BTreeMap<FileId, Known>,
    /// The flags whose path is missing, and has been reported.
    missing: BTreeSet<usize>,
    is_complete: bool,
}

/// How the last reading of a file ended.
#[derive(PartialEq)]
enum Known {
    Read(Stamp),
    /// It has been written to since.
    Outdated,
    Failed(io::ErrorKind),
}

impl FileFollower {
    pub(crate) fn new(paths: Paths, mut watch: FileWatch) -> Self {
        watch.watch(&paths.scan().watch_paths);
        Self { paths, watch, known: BTreeMap::new(), missing: BTreeSet::new(), is_complete: false }
    }

    /// Whether there has been a scan by which every file had been reported.
    pub(crate) fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Returns when something may have changed.
    pub(crate) fn wait(&mut self) -> anyhow::Result<()> {
        self.watch.wait(RESCAN)
    }

    /// Passes the files that have changed to `read`. The events belong together, as those of one
    /// update to a ConfigMap do.
    pub(crate) fn poll<T>(
        &mut self,
        read: impl Fn(&Path) -> io::Result<T>,
    ) -> anyhow::Result<Vec<FileEvent<T>>> {
        self.watch.drain()?;
        let scan = self.paths.scan();
        self.watch.watch(&scan.watch_paths);
        let changed = self.changed(&scan).into_iter();
        let readings = Vec::from_iter(changed.map(|(file, stamp)| (file, stamp, read(&file.path))));
        let gone = Vec::from_iter(self.known.keys().filter(|it| is_gone(it, &scan)).cloned());
        let newly_missing = scan.failures.keys().any(|flag| !self.missing.contains(flag));
        self.missing.retain(|flag| scan.failures.contains_key(flag));
        let mut events = Vec::new();
        if self.is_complete && readings.is_empty() && gone.is_empty() && !newly_missing {
            return Ok(events);
        }

        thread::sleep(SETTLE);
        let later = self.paths.scan();
        self.watch.drain()?;
        // If a ConfigMap was swapped during the reading, some files may be old and some new.
        let swapped = |(file, stamp): (&FileId, &Stamp)| {
            later.files.get(file).is_some_and(|now| now.real_path != stamp.real_path)
        };
        if scan.files.len() > 1 && scan.files.iter().any(swapped) {
            return Ok(events);
        }
        for (file, stamp, content) in readings {
            if self.is_unchanged(stamp, later.files.get(file)) {
                events.extend(self.record(file, stamp, content));
            }
        }
        for file in gone.into_iter().filter(|file| is_gone(file, &later)) {
            self.known.remove(&file);
            events.push(FileEvent::Removed(file));
        }
        for (flag, error) in later.failures {
            if scan.failures.contains_key(&flag) && self.missing.insert(flag) {
                events.push(FileEvent::Unreadable(error));
            }
        }
        self.is_complete |=
            scan.failures.is_empty() && scan.files.keys().all(|it| self.known.contains_key(it));
        Ok(events)
    }

    /// The files that must be read, and that nobody is writing to.
    fn changed<'a>(&mut self, scan: &'a Scan) -> Vec<(&'a FileId, &'a Stamp)> {
        let written = self.watch.take_written();
        let mut changed = Vec::new();
        for (file, stamp) in &scan.files {
            match self.known.get_mut(file) {
                // Two writes within one tick of the file system's clock leave the same stamp.
                Some(known) if written.contains(&stamp.real_path) => *known = Known::Outdated,
                Some(Known::Read(known)) if known == stamp => continue,
                _ => {}
            }
            if self.watch.is_open(&stamp.real_path) {
                debug!("waiting for {} to be closed", file.path.display());
            } else {
                changed.push((file, stamp));
            }
        }
        changed
    }

    fn is_unchanged(&self, before: &Stamp, now: Option<&Stamp>) -> bool {
        let was_written = |stamp: &Stamp| self.watch.was_written(&stamp.real_path);
        !was_written(before) && now.is_some_and(|it| !it.is_rewrite_of(before) && !was_written(it))
    }

    fn record<T>(
        &mut self,
        file: &FileId,
        stamp: &Stamp,
        content: io::Result<T>,
    ) -> Option<FileEvent<T>> {
        match content {
            Ok(content) => {
                self.known.insert(file.clone(), Known::Read(stamp.clone()));
                Some(FileEvent::Read(file.clone(), content))
            }
            // A lack of descriptors or a network file system's fault passes without an edit.
            Err(error) => {
                let before = self.known.insert(file.clone(), Known::Failed(error.kind()));
                let is_new = before != Some(Known::Failed(error.kind()));
                is_new.then(|| FileEvent::Unreadable(ReadError::new(&file.path, error)))
            }
        }
    }
}

/// Whether a file has left its folder. A path that was given and cannot be found is an error instead.
fn is_gone(file: &FileId, scan: &Scan) -> bool {
    !scan.files.contains_key(file) && !scan.failures.contains_key(&file.flag)
}

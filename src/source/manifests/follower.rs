//! Follows edits to the manifests, and never applies a file that is half-written.
//!
//! A file that is open for writing is left alone. One that seemed closed is read, and the result
//! is held back for a moment: if a write shows up meanwhile, the result is thrown away.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;

use sluice_model::Update;
use tracing::{debug, error, info};

use super::catalog::Catalog;
use super::inputs::{Origin, Scan, Stamp, Unreadable};
use super::{ManifestSource, parse};
use crate::source::file_watch::{FileWatch, RESCAN, SETTLE};
use crate::state::store::StoreWriter;

pub(super) struct Follower {
    source: ManifestSource,
    store: StoreWriter,
    files: FileWatch,
    catalog: Catalog,
    /// Each file as it was last read, well or not; `None` if it must be read again.
    known: BTreeMap<Origin, Option<Stamp>>,
    /// The files whose last version could not be read, and what has been reported of each.
    broken: BTreeMap<Origin, String>,
    /// The flags whose path is missing, and has been reported.
    missing: BTreeSet<usize>,
    /// Until all files have been read once, nothing is published and any fault is fatal.
    started: bool,
}

type Reading = (Origin, Stamp, anyhow::Result<Vec<Update>>);

impl Follower {
    /// Reads everything, and fails if any of it is broken.
    pub(super) fn start(source: ManifestSource, store: StoreWriter) -> anyhow::Result<Self> {
        let mut files = FileWatch::new()?;
        files.watch(&source.inputs.scan().places);
        let mut catalog = Catalog::default();
        for origin in source.inputs.streams() {
            catalog.replace(&origin, parse::read(&origin.path, &source.node_name)?);
        }
        let (known, broken, missing) = Default::default();
        let mut follower =
            Self { source, store, files, catalog, known, broken, missing, started: false };
        follower.refresh()?;
        while !follower.started {
            follower.wait()?;
            follower.refresh()?;
        }
        Ok(follower)
    }

    /// Returns when something may have changed.
    pub(super) fn wait(&mut self) -> anyhow::Result<()> {
        self.files.wait(RESCAN)
    }

    /// Reads the files that have changed, and publishes the outcome as one edit.
    pub(super) fn refresh(&mut self) -> anyhow::Result<()> {
        self.files.drain()?;
        let mut scan = self.source.inputs.scan();
        self.files.watch(&scan.places);
        if !self.started
            && let Some((_, error)) = scan.failures.pop_first()
        {
            return Err(error);
        }
        let readings = self.read_changed(&scan);
        let gone: Vec<_> = self.known.keys().filter(|it| is_gone(it, &scan)).cloned().collect();
        let newly_missing = scan.failures.keys().any(|flag| !self.missing.contains(flag));
        self.missing.retain(|flag| scan.failures.contains_key(flag));
        if self.started && readings.is_empty() && gone.is_empty() && !newly_missing {
            return Ok(());
        }

        thread::sleep(SETTLE);
        let later = self.source.inputs.scan();
        self.files.drain()?;
        // If a ConfigMap was swapped during the reading, some files may be old and some new.
        let swapped = |(origin, stamp): (&Origin, &Stamp)| {
            later.files.get(origin).is_some_and(|now| now.real_path != stamp.real_path)
        };
        if scan.files.len() > 1 && scan.files.iter().any(swapped) {
            return Ok(());
        }
        for reading in readings {
            self.accept(reading, &later)?;
        }
        for origin in gone.iter().filter(|origin| is_gone(origin, &later)) {
            debug!("{} is gone", origin.path.display());
            self.known.remove(origin);
            self.broken.remove(origin);
            self.catalog.replace(origin, Vec::new());
        }
        for (flag, error) in &later.failures {
            if scan.failures.contains_key(flag) && self.missing.insert(*flag) {
                error!("{error:#}. Its last good objects stay in force");
            }
        }
        self.started |= scan.files.keys().all(|origin| self.known.contains_key(origin));
        if self.started {
            self.catalog.publish(&self.store);
        }
        Ok(())
    }

    fn read_changed(&mut self, scan: &Scan) -> Vec<Reading> {
        let written = self.files.take_written();
        let mut readings = Vec::new();
        for (origin, stamp) in &scan.files {
            if let Some(known) = self.known.get_mut(origin) {
                // Two writes within one tick of the file system's clock leave the same stamp.
                known.take_if(|_| written.contains(&stamp.real_path));
                if known.as_ref() == Some(stamp) {
                    continue;
                }
            }
            if self.files.is_open(&stamp.real_path) {
                debug!("waiting for {} to be closed", origin.path.display());
            } else {
                let objects = parse::read(&origin.path, &self.source.node_name);
                readings.push((origin.clone(), stamp.clone(), objects));
            }
        }
        readings
    }

    fn accept(&mut self, (origin, stamp, objects): Reading, later: &Scan) -> anyhow::Result<()> {
        let disturbed = later
            .files
            .get(&origin)
            .is_none_or(|now| now.is_rewrite_of(&stamp) || self.files.was_written(&now.real_path));
        if disturbed || self.files.was_written(&stamp.real_path) {
            return Ok(());
        }
        let path = origin.path.display();
        // A lack of descriptors or a network file system's fault passes without an edit.
        let may_pass = objects.as_ref().is_err_and(|error| error.is::<Unreadable>());
        match objects {
            Ok(objects) => {
                debug!(objects = objects.len(), "read {path}");
                if self.broken.remove(&origin).is_some() {
                    info!("{path} can be read again");
                }
                self.catalog.replace(&origin, objects);
            }
            Err(error) if self.started => {
                let report = format!("{error:#}. The file's last good objects stay in force");
                if !may_pass || self.broken.get(&origin) != Some(&report) {
                    error!("{report}");
                }
                self.broken.insert(origin.clone(), report);
            }
            Err(error) => return Err(error),
        }
        self.known.insert(origin, (!may_pass).then_some(stamp));
        Ok(())
    }
}

/// A file that has left its folder takes its objects along. A path given to `-f` that cannot be
/// found is a fault instead, and keeps them.
fn is_gone(origin: &Origin, scan: &Scan) -> bool {
    !scan.files.contains_key(origin) && !scan.failures.contains_key(&origin.flag)
}

#[cfg(test)]
mod tests;

//! Objects from manifests: files, folders and standard input.
//!
//! `parse` and `yaml` read a file, and `index` decides which file's version of an object counts.

mod error;
mod index;
mod parse;
mod yaml;

use std::collections::HashSet;
use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::Context;
use sluice_model::Update;
use sluice_status::Diagnosis;
use tokio::sync::oneshot;
use tracing::{debug, error, info};

use self::error::ParseError;
use self::index::ObjectIndex;
use super::files::{FileEvent, FileFollower, FileId, FileWatch, Paths, ReadError, STDIN};
use crate::state::store::StoreWriter;

const MAX_FILE_BYTES: u64 = 1 << 30;

pub(crate) struct ManifestSource {
    paths: Paths,
    node_name: String,
}

impl ManifestSource {
    pub(super) fn new(paths: &[PathBuf], node_name: &str) -> anyhow::Result<Self> {
        Ok(Self { paths: Paths::new(paths).map_err(unreadable)?, node_name: node_name.to_owned() })
    }

    pub(super) async fn read_once(self, store: StoreWriter) -> anyhow::Result<()> {
        on_own_thread(move |_| {
            let files = self.paths.files().map_err(unreadable)?;
            self.index(self.paths.streams().chain(files))?.publish(&store);
            Ok(())
        })
        .await
    }

    pub(super) async fn follow(self, store: StoreWriter) -> anyhow::Result<Infallible> {
        on_own_thread(move |abandoned| {
            let mut follower = ManifestFollower::start(self, store)?;
            while !abandoned() {
                follower.files.wait()?;
                follower.refresh()?;
            }
            anyhow::bail!("the manifests are no longer followed")
        })
        .await
    }

    fn index(&self, files: impl Iterator<Item = FileId>) -> anyhow::Result<ObjectIndex> {
        let mut index = ObjectIndex::default();
        for file in files {
            let objects = read(&file.path, &self.node_name);
            let objects = objects.map_err(|it| unreadable(ReadError::new(name(&file.path), it)))?;
            index.replace(&file, objects?);
        }
        Ok(index)
    }
}

struct ManifestFollower {
    files: FileFollower,
    node_name: String,
    store: StoreWriter,
    index: ObjectIndex,
    /// The paths for which an error has been logged since they were last read.
    failed: HashSet<PathBuf>,
}

impl ManifestFollower {
    /// Reads everything, and fails if any of it is broken.
    fn start(source: ManifestSource, store: StoreWriter) -> anyhow::Result<Self> {
        let index = source.index(source.paths.streams())?;
        let files = FileFollower::new(source.paths, FileWatch::new()?);
        let (node_name, failed) = (source.node_name, HashSet::new());
        let mut follower = Self { files, node_name, store, index, failed };
        follower.refresh()?;
        while !follower.files.is_complete() {
            follower.files.wait()?;
            follower.refresh()?;
        }
        Ok(follower)
    }

    /// Reads the files that have changed, and publishes the outcome as one edit. Until all files
    /// have been read once, nothing is published and any fault is fatal.
    fn refresh(&mut self) -> anyhow::Result<()> {
        let has_started = self.files.is_complete();
        for event in self.files.poll(|path| read(path, &self.node_name))? {
            let (path, error) = match event {
                FileEvent::Read(file, Ok(objects)) => {
                    debug!(objects = objects.len(), "read {}", file.path.display());
                    if self.failed.remove(&*file.path) {
                        info!("{} can be read again", file.path.display());
                    }
                    self.index.replace(&file, objects);
                    continue;
                }
                FileEvent::Removed(file) => {
                    debug!("{} is gone", file.path.display());
                    self.failed.remove(&*file.path);
                    self.index.replace(&file, Vec::new());
                    continue;
                }
                FileEvent::Read(file, Err(error)) => (file.path.to_path_buf(), error),
                FileEvent::Unreadable(error) => (error.path.clone(), unreadable(error)),
            };
            if !has_started {
                return Err(error);
            }
            error!("{error:#}. The objects that were last read from it stay in force");
            self.failed.insert(path);
        }
        if self.files.is_complete() {
            self.index.publish(&self.store);
        }
        Ok(())
    }
}

/// The objects in a file. The inner error is about its content.
fn read(path: &Path, node_name: &str) -> io::Result<anyhow::Result<Vec<Update>>> {
    let (input, size): (Box<dyn Read>, _) = if path == Path::new(STDIN) {
        (Box::new(io::stdin()), 0)
    } else {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        (Box::new(file), size)
    };
    let (mut bytes, name) = (Vec::new(), name(path).display());
    if size <= MAX_FILE_BYTES {
        bytes.reserve_exact(size as usize);
        input.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    }
    if size.max(bytes.len() as u64) > MAX_FILE_BYTES {
        let problem = format!("{name} is over the limit of 1 GiB");
        return Ok(Err(Diagnosis::new(problem, "split it").into()));
    }
    let objects = parse::parse(&bytes, node_name);
    Ok(objects.map_err(|ParseError { line, problem, remedy }| {
        Diagnosis::new(format!("{name}:{line}: {problem}"), remedy).into()
    }))
}

/// What messages call the file.
fn name(path: &Path) -> &Path {
    if path == Path::new(STDIN) { Path::new("standard input") } else { path }
}

fn unreadable(ReadError { path, cause }: ReadError) -> anyhow::Error {
    let problem = format!("cannot read {}: {cause}", path.display());
    Diagnosis::new(problem, "check the path given to -f and its permissions").into()
}

/// Runs `work`, which can ask whether its caller has gone. The runtime waits for its own blocking
/// threads when it shuts down, and a read of standard input may never end.
async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce(&dyn Fn() -> bool) -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let (sender, outcome) = oneshot::channel();
    let thread = thread::Builder::new().name("manifests".into()).stack_size(yaml::STACK_BYTES);
    let started = thread.spawn(move || {
        let result = work(&|| sender.is_closed());
        drop(sender.send(result));
    });
    started.context("cannot start a thread to read the manifests")?;
    outcome.await.context("the thread that reads the manifests has crashed")?
}

#[cfg(test)]
mod tests;

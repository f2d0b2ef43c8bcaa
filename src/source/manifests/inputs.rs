//! The files that the `-f` flags stand for at one moment.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use crate::source::file_watch::places_of;

pub(super) const STDIN: &str = "-";
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// A file, and its rank: by flag, then by name. Of two versions of an object, the later counts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Origin {
    pub(super) flag: usize,
    pub(super) path: Arc<Path>,
}

/// Differs whenever a file's content may.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    /// Its path without symbolic links, under which the kernel reports writes to it.
    pub(super) real_path: PathBuf,
    inode: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

impl Stamp {
    pub(super) fn of(path: &Path) -> io::Result<Self> {
        let real_path = fs::canonicalize(path)?;
        let file = fs::metadata(&real_path)?;
        if !file.is_file() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
        }
        let (inode, changed) = ((file.dev(), file.ino()), (file.ctime(), file.ctime_nsec()));
        Ok(Self { real_path, inode, size: file.len(), changed })
    }

    /// Whether the same file has been written to since `earlier`, rather than replaced.
    pub(super) fn is_rewrite_of(&self, earlier: &Self) -> bool {
        self.inode == earlier.inode && self != earlier
    }
}

#[derive(Default)]
pub(super) struct Scan {
    pub(super) files: BTreeMap<Origin, Stamp>,
    /// The flags whose files are unknown, and why.
    pub(super) failures: BTreeMap<usize, anyhow::Error>,
    /// The real paths at which a change would show.
    pub(super) places: BTreeSet<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    File,
    Folder,
    /// Standard input or a pipe, which can be read only once.
    Stream,
}

pub(super) struct Inputs(Vec<(Arc<Path>, Shape)>);

impl Inputs {
    pub(super) fn new(paths: &[PathBuf]) -> anyhow::Result<Self> {
        let mut inputs = Vec::new();
        for path in paths {
            let shape = if path == Path::new(STDIN) {
                Shape::Stream
            } else {
                match fs::metadata(path).map_err(|error| unreadable(path, &error))? {
                    found if found.is_dir() => Shape::Folder,
                    // A shell's here-document is a file that has been deleted already.
                    found if found.is_file() && found.nlink() > 0 => Shape::File,
                    _ => Shape::Stream,
                }
            };
            inputs.push((Arc::from(path.as_path()), shape));
        }
        Ok(Self(inputs))
    }

    pub(super) fn streams(&self) -> impl Iterator<Item = Origin> {
        let streams = self.0.iter().enumerate().filter(|(_, (_, shape))| *shape == Shape::Stream);
        streams.map(|(flag, (path, _))| Origin { flag, path: Arc::clone(path) })
    }

    pub(super) fn scan(&self) -> Scan {
        let mut scan = Scan::default();
        for (flag, (path, shape)) in self.0.iter().enumerate() {
            let found = match shape {
                Shape::Stream => continue,
                Shape::File => Stamp::of(path)
                    .map(|stamp| vec![(Arc::clone(path), stamp)])
                    .map_err(|error| unreadable(path, &error)),
                Shape::Folder => list_folder(path),
            };
            scan.places.extend(places_of(path));
            match found {
                Ok(files) => {
                    for (path, stamp) in files {
                        scan.places.extend(stamp.real_path.parent().map(Path::to_owned));
                        scan.files.insert(Origin { flag, path }, stamp);
                    }
                }
                Err(error) => drop(scan.failures.insert(flag, error)),
            }
        }
        scan
    }
}

fn list_folder(folder: &Path) -> anyhow::Result<Vec<(Arc<Path>, Stamp)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).map_err(|error| unreadable(folder, &error))? {
        let path = entry.map_err(|error| unreadable(folder, &error))?.path();
        if !is_manifest(&path) {
            continue;
        }
        match Stamp::of(&path) {
            Ok(stamp) => files.push((path.into(), stamp)),
            // A ConfigMap's removed key leaves a dangling link for a moment.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
            Err(error) => return Err(unreadable(&path, &error)),
        }
    }
    Ok(files)
}

/// Hidden names are editors' scratch files and a ConfigMap's own workings.
fn is_manifest(path: &Path) -> bool {
    let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let extension = path.extension().unwrap_or_default();
    !hidden && EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// The system would not hand a file over, which says nothing about its content.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}; check the path given to -f and its permissions", .path.display())]
pub(super) struct Unreadable {
    path: PathBuf,
    cause: String,
}

pub(super) fn unreadable(path: &Path, error: &io::Error) -> anyhow::Error {
    Unreadable { path: path.to_owned(), cause: error.to_string() }.into()
}

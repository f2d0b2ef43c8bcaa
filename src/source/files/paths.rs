//! The files that a list of paths, such as those of the `-f` flags, stands for at one moment.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

pub(crate) const STDIN: &str = "-";
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// A file, ordered by the position of its flag and then by its name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FileId {
    pub(super) flag: usize,
    pub(crate) path: Arc<Path>,
}

/// The metadata of a file, which changes whenever its content may have changed.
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
    pub(super) files: BTreeMap<FileId, Stamp>,
    /// The flags whose files are unknown, and why.
    pub(super) failures: BTreeMap<usize, ReadError>,
    /// The real paths at which a change would show.
    pub(super) watch_paths: BTreeSet<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
enum PathType {
    File,
    Folder,
    /// Standard input or a pipe, which can be read only once.
    Stream,
}

pub(crate) struct Paths(Vec<(Arc<Path>, PathType)>);

impl Paths {
    pub(crate) fn new(paths: &[PathBuf]) -> Result<Self, ReadError> {
        let mut inputs = Vec::new();
        for path in paths {
            let r#type = if path == Path::new(STDIN) {
                PathType::Stream
            } else {
                match fs::metadata(path).map_err(|error| ReadError::new(path, error))? {
                    found if found.is_dir() => PathType::Folder,
                    // A shell's here-document is a file that has been deleted already.
                    found if found.is_file() && found.nlink() > 0 => PathType::File,
                    _ => PathType::Stream,
                }
            };
            inputs.push((Arc::from(path.as_path()), r#type));
        }
        Ok(Self(inputs))
    }

    /// One regular file, whether or not it exists now.
    pub(crate) fn file(path: &Path) -> Self {
        Self(vec![(path.into(), PathType::File)])
    }

    pub(crate) fn streams(&self) -> impl Iterator<Item = FileId> {
        let streams =
            self.0.iter().enumerate().filter(|(_, (_, r#type))| *r#type == PathType::Stream);
        streams.map(|(flag, (path, _))| FileId { flag, path: Arc::clone(path) })
    }

    /// The files that are there now, other than the streams.
    pub(crate) fn files(&self) -> Result<Vec<FileId>, ReadError> {
        let mut scan = self.scan();
        scan.failures.pop_first().map_or(Ok(scan.files.into_keys().collect()), |(_, it)| Err(it))
    }

    pub(super) fn scan(&self) -> Scan {
        let mut scan = Scan::default();
        for (flag, (path, r#type)) in self.0.iter().enumerate() {
            let found = match r#type {
                PathType::Stream => continue,
                PathType::File => Stamp::of(path)
                    .map(|stamp| vec![(Arc::clone(path), stamp)])
                    .map_err(|error| ReadError::new(path, error)),
                PathType::Folder => list_folder(path),
            };
            scan.watch_paths.extend(watch_paths(path));
            match found {
                Ok(files) => {
                    for (path, stamp) in files {
                        scan.watch_paths.extend(stamp.real_path.parent().map(Path::to_owned));
                        scan.files.insert(FileId { flag, path }, stamp);
                    }
                }
                Err(error) => drop(scan.failures.insert(flag, error)),
            }
        }
        scan
    }
}

fn list_folder(folder: &Path) -> Result<Vec<(Arc<Path>, Stamp)>, ReadError> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).map_err(|error| ReadError::new(folder, error))? {
        let path = entry.map_err(|error| ReadError::new(folder, error))?.path();
        if !is_manifest(&path) {
            continue;
        }
        match Stamp::of(&path) {
            Ok(stamp) => files.push((path.into(), stamp)),
            // A ConfigMap's removed key leaves a dangling link for a moment.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
            Err(error) => return Err(ReadError::new(&path, error)),
        }
    }
    Ok(files)
}

/// Hidden names are editors' scratch files and the internal links of a mounted ConfigMap.
fn is_manifest(path: &Path) -> bool {
    let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let extension = path.extension().unwrap_or_default();
    !hidden && EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// The real paths at which a change to `path` shows. The parent shows a replacement, and the path
/// itself a write to a bind mount.
fn watch_paths(path: &Path) -> impl Iterator<Item = PathBuf> {
    let parent = std::path::absolute(path).ok().and_then(|it| fs::canonicalize(it.parent()?).ok());
    parent.into_iter().chain(fs::canonicalize(path))
}

/// A file cannot be found, opened or read, which says nothing about its content.
#[derive(Debug)]
pub(crate) struct ReadError {
    pub(crate) path: PathBuf,
    pub(crate) cause: io::Error,
}

impl ReadError {
    pub(crate) fn new(path: &Path, cause: io::Error) -> Self {
        Self { path: path.to_owned(), cause }
    }
}

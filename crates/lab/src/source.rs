//! Where a proxy gets its objects.

use std::{
    collections::BTreeMap,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::{Endpoint, Service, scratch_dir};

/// A store of objects that a proxy can follow: [`Manifests`] or a
/// [`ControlPlane`](crate::ControlPlane).
pub trait Source: Sync {
    /// Creates or replaces objects, with their status.
    fn apply(&self, objects: &[Value]);

    /// Deletes objects.
    fn delete(&self, objects: &[Value]);

    /// The flags that point a proxy here.
    fn flags(&self) -> Vec<String>;

    /// Creates or replaces a Service and its slices.
    fn apply_service(&self, service: &Service, endpoints: &[Endpoint]) {
        self.apply(&service.objects(endpoints));
    }

    /// Creates or replaces a Service's slices.
    fn set_endpoints(&self, service: &Service, endpoints: &[Endpoint]) {
        self.apply(&service.slices(endpoints));
    }

    /// Deletes a Service and its slices.
    fn delete_service(&self, service: &Service) {
        self.delete(&service.objects(&[]));
    }
}

/// One manifest file for `sluice -f`, which each change replaces whole. It needs no control plane.
#[derive(Debug)]
pub struct Manifests {
    dir: TempDir,
    objects: Mutex<BTreeMap<String, Value>>,
}

impl Manifests {
    /// A file with no objects.
    pub fn new() -> Self {
        let manifests = Self { dir: scratch_dir(), objects: Mutex::default() };
        manifests.apply(&[]);
        manifests
    }

    /// The file.
    pub fn path(&self) -> PathBuf {
        self.dir.path().join("objects.json")
    }

    fn edit(&self, change: impl FnOnce(&mut BTreeMap<String, Value>)) {
        let mut objects = self.objects.lock();
        change(&mut objects);
        let items = Vec::from_iter(objects.values());
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        write_atomically(&self.path(), &format!("{list}\n"));
    }
}

impl Default for Manifests {
    fn default() -> Self {
        Self::new()
    }
}

impl Source for Manifests {
    fn apply(&self, objects: &[Value]) {
        self.edit(|all| all.extend(objects.iter().map(|object| (key(object), object.clone()))));
    }

    fn delete(&self, objects: &[Value]) {
        self.edit(|all| {
            for object in objects {
                all.remove(&key(object));
            }
        });
    }

    fn flags(&self) -> Vec<String> {
        vec!["-f".into(), self.path().display().to_string()]
    }
}

fn key(object: &Value) -> String {
    let metadata = &object["metadata"];
    format!("{} {} {}", object["kind"], metadata["namespace"], metadata["name"])
}

/// Replaces a file by a rename, so that no reader sees half of it.
pub fn write_atomically(path: &Path, text: &str) {
    let write = || {
        let mut file = NamedTempFile::new_in(path.parent().expect("a file in a directory"))?;
        file.write_all(text.as_bytes())?;
        fs::rename(file.into_temp_path().keep()?, path)
    };
    write().unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
}

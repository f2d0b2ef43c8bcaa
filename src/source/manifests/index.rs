//! Which objects each file holds, and which version counts where files overlap.

use std::collections::{HashMap, HashSet};
use std::mem;

use sluice_model::{Content, Key, Kind, Listing, Update};
use tracing::warn;

use crate::source::files::FileId;
use crate::state::store::StoreWriter;

#[derive(Default)]
pub(super) struct ObjectIndex {
    keys: HashMap<FileId, Vec<Key>>,
    /// Each file's version of an object, in the files' order. The last one counts.
    versions: HashMap<Key, Vec<(FileId, Update)>>,
    /// The objects that may differ from what has been published.
    changed: HashSet<Key>,
    published: bool,
}

impl ObjectIndex {
    /// Records what a file holds now.
    pub(super) fn replace(&mut self, file: &FileId, updates: Vec<Update>) {
        let mut keys = HashSet::with_capacity(updates.len());
        // Backwards, so that the first version met is the one that counts.
        for update in updates.into_iter().rev() {
            if keys.insert(update.key.clone()) {
                self.insert(file, update);
            } else {
                let path = file.path.display();
                warn!("{} is in {path} more than once; the last one counts", update.key);
            }
        }
        let before = self.keys.remove(file).unwrap_or_default();
        for key in before.into_iter().filter(|key| !keys.contains(key)) {
            if let Some(versions) = self.versions.get_mut(&key) {
                versions.retain(|(holder, _)| holder != file);
            }
            self.changed.insert(key);
        }
        if !keys.is_empty() {
            self.keys.insert(file.clone(), keys.into_iter().collect());
        }
    }

    fn insert(&mut self, file: &FileId, update: Update) {
        let key = update.key.clone();
        let versions = self.versions.entry(key.clone()).or_insert_with(|| Vec::with_capacity(1));
        match versions.binary_search_by(|(holder, _)| holder.cmp(file)) {
            Ok(index) if versions[index].1 == update => return,
            Ok(index) => versions[index].1 = update,
            Err(index) => versions.insert(index, (file.clone(), update)),
        }
        self.changed.insert(key);
    }

    /// Hands all changes to the sync thread as one.
    pub(super) fn publish(&mut self, store: &StoreWriter) {
        let changed = mem::take(&mut self.changed);
        let updates: Vec<_> = changed.into_iter().map(|key| self.resolve(key)).collect();
        let first = !mem::replace(&mut self.published, true);
        if first && !updates.iter().any(is_service) {
            warn!("the manifests hold no Service with a clusterIP, so there is nothing to route");
        }
        store.edit(|cluster| {
            if first {
                // Empty lists make the store complete; the objects follow under the same lock.
                Kind::ALL.into_iter().for_each(|kind| cluster.finish(Listing::new(kind)));
            }
            updates.into_iter().for_each(|update| cluster.apply(update));
        });
    }

    fn resolve(&mut self, key: Key) -> Update {
        match self.versions.get(&key).map_or(&[][..], Vec::as_slice) {
            [] => {
                self.versions.remove(&key);
                Update::absent(key)
            }
            [(_, only)] => only.clone(),
            [.., (loser, lost), (winner, update)] => {
                if lost != update {
                    let (loser, winner) = (loser.path.display(), winner.path.display());
                    warn!("{key} is in both {loser} and {winner}; the one in {winner} counts");
                }
                update.clone()
            }
        }
    }
}

fn is_service(update: &Update) -> bool {
    update.key.kind == Kind::Service && matches!(update.content, Content::Present(_))
}

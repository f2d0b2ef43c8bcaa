//! The slices of the `--drain-peers` Service. They are headless, so the main watch leaves them out.

use std::collections::HashSet;
use std::mem;

use sluice_drain::PeerUpdate;
use sluice_model::{Content, Name, Peer, PeerSlices, Update};
use tracing::warn;

use super::ApiSource;
use super::reflector::{Event, Reflector, Target};
use super::request::Collection;

pub(super) fn reflector(
    source: &ApiSource,
    service: &Name,
    emit: impl Fn(PeerUpdate) + Send + 'static,
) -> Reflector<PeerSlices> {
    let target = Target {
        collection: Collection::slices_of(service),
        schema: PeerSlices,
        subject: "the slices of --drain-peers",
        consequence: "preStop hooks are held",
    };
    let mut state = State::default();
    Reflector::new(source, target, move |event| state.handle(event, &emit))
}

#[derive(Default)]
struct State {
    listing: Vec<Update<Vec<Peer>>>,
    /// The slices that cannot be read. They may name further nodes, so they count as a stale watch.
    unreadable: HashSet<String>,
    is_stale: bool,
}

impl State {
    fn handle(&mut self, event: Event<Vec<Peer>>, mut emit: impl FnMut(PeerUpdate)) {
        let is_stale = |state: &Self| state.is_stale || !state.unreadable.is_empty();
        let was_stale = is_stale(self);
        match event {
            Event::ListStarted => self.listing.clear(),
            Event::ListItems(items) => self.listing.extend(items),
            Event::Listed { .. } => {
                self.unreadable.clear();
                let slices = mem::take(&mut self.listing).into_iter();
                emit(PeerUpdate::Listed(slices.filter_map(|it| self.read(it)).collect()));
            }
            Event::Changed { update, .. } => {
                if let Some((name, peers)) = self.read(update) {
                    emit(PeerUpdate::Changed(name, peers));
                }
            }
            Event::Stale(_) => self.is_stale = true,
            Event::Current => self.is_stale = false,
            Event::Bookmark(_) | Event::Unavailable => {}
        }
        if is_stale(self) != was_stale {
            emit(PeerUpdate::Stale(!was_stale));
        }
    }

    fn read(&mut self, update: Update<Vec<Peer>>) -> Option<(String, Vec<Peer>)> {
        let name = update.key.name.name().to_owned();
        self.unreadable.remove(&name);
        match update.content {
            Content::Present(peers) => Some((name, peers)),
            Content::Absent => Some((name, Vec::new())),
            Content::Unreadable => {
                update
                    .problems
                    .iter()
                    .for_each(|it| warn!("{it}. preStop hooks are held until then"));
                self.unreadable.insert(name);
                None
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use sluice_model::{Key, Kind};

    use super::*;

    #[test]
    fn an_unreadable_slice_makes_the_peers_stale_until_it_changes() {
        let (mut state, mut updates) = (State::default(), Vec::new());
        let deleted = Update::absent(Key { kind: Kind::EndpointSlice, name: Name::new("a", "s") });
        let unreadable = Update { content: Content::Unreadable, ..deleted.clone() };
        let changed = |update| Event::Changed { update, version: 1 };
        for event in [changed(unreadable), Event::Current, changed(deleted)] {
            state.handle(event, |update| updates.push(format!("{update:?}")));
        }
        assert_eq!(updates, ["Stale(true)", r#"Changed("s", [])"#, "Stale(false)"]);
    }
}

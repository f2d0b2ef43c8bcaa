//! Lists the [maps that were read by key](UnlistedMap) on a thread of its own, and finds the
//! elements in them that nothing wants.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::thread;

use sluice_netfilter::Error;
use sluice_netfilter::nft::{Bytes, Connection, Operation};
use sluice_rules::{Ruleset, Step, UnlistedMap};
use tracing::warn;

pub(super) type Alarm = Arc<dyn Fn() + Send + Sync>;

/// It yields each map with the keys that the reading had not found.
#[derive(Default)]
pub(super) struct StraySearch(Option<Receiver<(UnlistedMap, Vec<Bytes>)>>);

impl StraySearch {
    /// Does nothing while an earlier search runs. `alarm` is called when there may be strays.
    pub(super) fn start(&mut self, maps: Vec<UnlistedMap>, alarm: Option<Alarm>) {
        if maps.is_empty() || self.0.is_some() {
            return;
        }
        let (sender, receiver) = channel();
        let search = move || {
            for map in maps {
                match unknown_keys(&map) {
                    Ok(keys) if keys.is_empty() => {}
                    Ok(keys) => {
                        _ = sender.send((map, keys));
                        alarm.iter().for_each(|alarm| alarm());
                    }
                    Err(error) => warn!("cannot look for stray elements: {error}"),
                }
            }
        };
        match thread::Builder::new().name("strays".into()).spawn(search) {
            Ok(_) => self.0 = Some(receiver),
            Err(error) => warn!("cannot look for stray elements: {error}"),
        }
    }

    /// The step that deletes the strays found so far. The kernel must hold all of `ruleset`.
    pub(super) fn removal(
        &mut self,
        ruleset: &Ruleset,
        connection: &mut Connection,
    ) -> Result<Step, Error> {
        let mut step = Step::default();
        while let Some(receiver) = &self.0 {
            let (map, keys) = match receiver.try_recv() {
                Ok(found) => found,
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => {
                    self.0 = None;
                    break;
                }
            };
            // An element may have been ours, and have gone since it was listed.
            let (table, name) = map.name();
            let unwanted = keys.into_iter().filter(|key| !map.is_wanted(key, ruleset));
            connection.look_up_elements(table, &name, unwanted.map(|key| vec![key]), |it| {
                step.change.push((table, Operation::DeleteElement(name.clone(), it)));
            })?;
        }
        Ok(step)
    }
}

fn unknown_keys(map: &UnlistedMap) -> Result<Vec<Bytes>, Error> {
    let ((table, name), mut keys) = (map.name(), Vec::new());
    Connection::open()?.read_elements(table, &name, |element| {
        keys.extend(Some(element.key).filter(|key| !map.was_found(key)));
    })?;
    Ok(keys)
}

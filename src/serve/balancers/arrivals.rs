//! Reads what the rules have recorded about new connections. Reading takes no lock in the kernel.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sluice_model::Destination;
use sluice_netfilter::Error;
use sluice_netfilter::nft::{Bytes, Connection};
use sluice_rules::RecentConnections;

pub(crate) struct Arrivals(Mutex<Connection>);

#[derive(Default)]
pub(super) struct Listing {
    /// When each frontend last had a connection, if that was recent.
    pub(super) last: HashMap<Destination, Instant>,
    senders: HashMap<(RecentConnections, Bytes), IpAddr>,
}

impl Listing {
    pub(super) fn sender(&self, to: Destination) -> Option<IpAddr> {
        self.senders.get(&(RecentConnections::of(to), RecentConnections::sender_key(to))).copied()
    }
}

impl Arrivals {
    pub(crate) fn open() -> Result<Self, Error> {
        Ok(Self(Mutex::new(Connection::open()?)))
    }

    /// How long ago `to` had its last connection; [`Duration::MAX`] if none is recorded. Unlike a
    /// listing, a look-up cannot miss an element.
    pub(crate) fn age(&self, to: Destination) -> Result<Duration, Error> {
        let (sets, keys, mut age) =
            (RecentConnections::of(to), [vec![RecentConnections::key(to)]], Duration::MAX);
        self.0.lock().look_up_elements(sets.table(), &sets.arrivals(), keys.into_iter(), |it| {
            age = sets.arrival(&it).map_or(Duration::ZERO, |arrival| arrival.age);
        })?;
        Ok(age)
    }

    pub(super) fn list(&self, watched: &BTreeSet<RecentConnections>) -> Result<Listing, Error> {
        let (mut listing, mut connection) = (Listing::default(), self.0.lock());
        for sets in watched {
            let now = Instant::now();
            connection.sample_elements(sets.table(), &sets.arrivals(), |element| {
                let arrival = sets.arrival(&element);
                listing.last.extend(arrival.and_then(|it| Some((it.to, now.checked_sub(it.age)?))));
            })?;
            connection.sample_elements(sets.table(), &sets.senders(), |element| {
                listing.senders.extend(sets.sender(&element).map(|it| ((*sets, element.key), it)));
            })?;
        }
        Ok(listing)
    }
}

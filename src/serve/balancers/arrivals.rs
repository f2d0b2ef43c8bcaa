//! Reads what the rules have noted of new connections. Reading takes no lock in the kernel.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sluice_model::Destination;
use sluice_netfilter::Error;
use sluice_netfilter::nft::{Bytes, Connection};
use sluice_rules::RecentConnections;

pub(super) struct Arrivals(Mutex<Connection>);

#[derive(Default)]
pub(super) struct Seen {
    /// When each frontend last had a connection, if that was lately.
    pub(super) last: HashMap<Destination, Instant>,
    senders: HashMap<(RecentConnections, Bytes), IpAddr>,
}

impl Seen {
    pub(super) fn sender(&self, to: Destination) -> Option<IpAddr> {
        self.senders.get(&(RecentConnections::of(to), RecentConnections::sender_key(to))).copied()
    }
}

impl Arrivals {
    pub(super) fn open() -> Result<Self, Error> {
        Ok(Self(Mutex::new(Connection::open()?)))
    }

    /// Whether `to` has had a connection in the last `period`. Unlike a listing, it misses nothing.
    pub(super) fn any_within(&self, to: Destination, period: Duration) -> Result<bool, Error> {
        let (book, keys, mut found) =
            (RecentConnections::of(to), [vec![RecentConnections::key(to)]], false);
        self.0.lock().look_up_elements(book.table(), &book.arrivals(), keys.into_iter(), |it| {
            found = book.arrival(&it).is_none_or(|arrival| arrival.age < period);
        })?;
        Ok(found)
    }

    pub(super) fn all(&self, books: &BTreeSet<RecentConnections>) -> Result<Seen, Error> {
        let (mut seen, mut connection) = (Seen::default(), self.0.lock());
        for book in books {
            let now = Instant::now();
            connection.read_elements(book.table(), &book.arrivals(), |element| {
                let arrival = book.arrival(&element);
                seen.last.extend(arrival.and_then(|it| Some((it.to, now.checked_sub(it.age)?))));
            })?;
            connection.read_elements(book.table(), &book.senders(), |element| {
                seen.senders.extend(book.sender(&element).map(|it| ((*book, element.key), it)));
            })?;
        }
        Ok(seen)
    }
}

//! Finds the Services whose session affinity has met its limit on clients.

use std::collections::BTreeSet;

use sluice_model::{Destination, Family};
use sluice_netfilter::Error;
use sluice_netfilter::nft::Connection;
use sluice_rules::AffinityOverflows;

/// The destinations at which a client has recently not been pinned.
pub(crate) fn overflows(families: &[Family]) -> Result<BTreeSet<Destination>, Error> {
    let (mut connection, mut found) = (Connection::open()?, BTreeSet::new());
    for overflows in families.iter().copied().map(AffinityOverflows) {
        let (table, set) = overflows.set();
        connection.sample_elements(table, &set, |it| found.extend(overflows.read(&it)))?;
    }
    Ok(found)
}

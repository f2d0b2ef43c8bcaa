//! The nftables ruleset of sluice. This crate does no I/O, and `docs/architecture.md` gives the
//! reasons for its design. It has four layers, each of which uses only those before it:
//!
//! | Layer | Job |
//! |---|---|
//! | `layout` | The sets, the chains and their rules, in the grammar of `nft` |
//! | `compile` | From the plan of a Service to its elements |
//! | `reconcile` | From what the kernel holds to the operations that correct it |
//! | `print` | The ruleset and its changes as text and JSON |

#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

mod compile;
mod layout;
mod print;
mod reconcile;

pub use layout::affinity::{AffinityOverflows, MAX_PINNED_CLIENTS};
pub use layout::arrivals::{Arrival, RecentConnections};
pub use layout::counters::Counters;
pub use layout::evidence::{RECORDS_PER_SET, Record, Report, Reports, Rescues, record_sets};
pub use layout::failover::{LOG_GROUP, PROBE_PRIORITY};
pub use layout::pin::pin;
pub use layout::port_ranges::range_pin;
pub use layout::precedence::Precedence;
pub use layout::reset::ResetTable;
pub use layout::rules::DEAD_FLOW_MARK;
pub use layout::set::CounterKind;
pub use layout::table::table;
pub use print::diff::Diff;
pub use reconcile::health_record::{HealthRecord, RecordedCheck};
pub use reconcile::kernel_table::KernelTable;
pub use reconcile::read::{Queries, Query};
pub use reconcile::ruleset::Ruleset;
pub use reconcile::step::Step;
pub use reconcile::strays::UnlistedMap;
pub use reconcile::unhooked::Unhooked;

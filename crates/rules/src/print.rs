//! Prints the ruleset and its changes, as `nft` syntax and as libnftables JSON.

pub(crate) mod diff;
mod json;
mod listing;
mod syntax;
mod text;

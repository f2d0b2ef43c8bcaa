//! The nftables ruleset of sluice.

//! The machine that sluice runs on: its addresses, kernel settings, firewalls and earlier proxy.

pub(crate) mod affinity;
pub(crate) mod firewall;
pub(crate) mod interfaces;
pub(crate) mod memory;
pub(crate) mod migration;
pub(crate) mod nftables;
pub(crate) mod sysctl;

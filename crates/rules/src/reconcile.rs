//! Keeps the kernel's tables equal to what the plans [compile](crate::compile) to.

mod chains;
mod garbage;
pub(crate) mod health_record;
pub(crate) mod kernel_table;
mod layout_1;
pub(crate) mod numbers;
mod port_ranges;
pub(crate) mod read;
pub(crate) mod ruleset;
pub(crate) mod step;
pub(crate) mod strays;
pub(crate) mod table;
mod take_over;
pub(crate) mod unhooked;

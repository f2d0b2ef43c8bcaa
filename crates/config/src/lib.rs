//! The command line and settings of sluice.
//!
//! Each value is parsed where it is given, and may be absent there. [`Arguments::settings`] then
//! fills in from the file, then from the defaults, and checks the values against one another.

#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

mod arguments;
mod duration;
mod file;
mod ignored;
mod inspection;
mod partial;
mod settings;
mod v1alpha1;
mod values;

pub use arguments::{Action, Arguments, Format, Notices, Probe, ProbeKind};
pub use duration::{Invalid as InvalidDuration, parse as parse_duration};
pub use file::FileError;
pub use inspection::{Inspection, Query, Target};
pub use settings::{Conntrack, Error, LogFormat, Mode, Settings};

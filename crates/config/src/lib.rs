//! The command line and settings of sluice.
//!
//! Each value is parsed where it is given, and may be absent there. [`Arguments::settings`] then
//! fills in the defaults and checks the values against one another.

mod arguments;
mod duration;
mod given;
mod settings;
mod v1alpha1;
mod values;

pub use arguments::{Action, Arguments, Format};
pub use settings::{Conntrack, Error, LogFormat, Mode, Settings};

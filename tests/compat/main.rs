//! Checks this build against an earlier release. `tests/compat/run` builds that release and then
//! runs these tests, which a plain `cargo test` ignores.
//!
//! The tests know neither version's table layout or log lines. They use only packets, the command
//! line and HTTP, so that they keep working when the internals change.

mod cluster;
mod command_line;
mod drain;
mod json;
mod manual;
mod outputs;
mod release;
mod upgrade;

//! The command line and settings of sluice.

//! sluice: a replacement for kube-proxy.

mod health;
mod http;
mod inbox;
mod interfaces;
mod logging;
mod source;
mod sysctl;

fn main() {}

//! sluice: a replacement for kube-proxy.

mod inbox;

fn main() {}

//! What the topics have in common.

mod cluster;
mod routes;

pub(crate) use cluster::{Cluster, proxy};
pub(crate) use routes::{Expect, assert_routes, patient};

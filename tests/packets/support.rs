//! What the topics have in common.

mod changes;
mod cluster;
pub(crate) mod matrix;
mod routes;
mod site;
mod tables;
mod vigil;

pub(crate) use changes::Changes;
pub(crate) use cluster::{Cluster, proxy};
pub(crate) use routes::{Expect, assert_routes, patient};
pub(crate) use site::{Site, service_cidr};
pub(crate) use tables::Tables;
pub(crate) use vigil::{Vigil, probe};

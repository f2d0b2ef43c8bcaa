//! Fixtures and assertions that several topics use.

mod availability;
mod changes;
mod cluster;
mod go;
pub(crate) mod matrix;
mod routes;
mod site;
mod tables;

pub(crate) use availability::{AvailabilityMonitor, probe};
pub(crate) use changes::Changes;
pub(crate) use cluster::{Cluster, proxy};
pub(crate) use go::build_go;
pub(crate) use routes::{Expect, assert_routes, patient};
pub(crate) use site::{Site, service_cidr};
pub(crate) use tables::Tables;

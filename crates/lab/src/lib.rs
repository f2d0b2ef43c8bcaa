//! Test support for sluice: namespaces, a control plane and traffic.
//!
//! A [`Lab`] is a small dual-stack cluster of network namespaces, with no link to the machine's
//! own network. The API blocks, and panics with the cause where the lab itself fails.
//!
//! ```no_run
//! use sluice_lab::{Family::V4, Lab, Manifests, Protocol::Tcp, Service, Source};
//!
//! let lab = Lab::new();
//! let node = &lab.nodes[0];
//! let pod = node.pod("web-1");
//! let web = Service::new("web", 1);
//!
//! let manifests = Manifests::new(); // or ControlPlane::start(&lab)
//! manifests.apply_service(&web, &[pod.ready()]);
//! let _proxy = node.sluice(&manifests).start();
//!
//! assert_eq!(node.probe(Tcp, web.cluster_ip(V4)).pod(), Some("web-1"));
//! ```
//!
//! A program that links this crate enters a user namespace before `main` unless it is privileged
//! already, so plain `cargo test` needs no root.

pub mod addresses;
#[cfg(feature = "control-plane")]
mod api;
mod backend;
#[cfg(feature = "control-plane")]
mod balancer;
#[cfg(feature = "control-plane")]
mod control_plane;
mod host;
mod http;
mod links;
mod load;
pub mod measure;
mod netns;
mod objects;
mod outcome;
mod population;
mod probe;
mod process;
mod proxy;
#[cfg(feature = "control-plane")]
pub mod rollout;
mod runtime;
mod sandbox;
mod sctp;
mod settle;
mod source;
mod stub_api;
mod topology;
mod traffic;
mod usage;
mod wait;

pub use crate::http::Response;
pub use addresses::{DRAIN_PORT, Family, HEALTHZ_PORT};
#[cfg(feature = "control-plane")]
pub use api::{Api, Method};
pub use backend::Backend;
#[cfg(feature = "control-plane")]
pub use control_plane::{ControlPlane, User};
pub use host::Host;
pub use load::{Load, Sample, Samples};
pub use netns::Netns;
pub use nix::sys::signal::Signal;
pub use objects::{Endpoint, Frontend, POD_PORT, SERVICE_PORT, Service, merge};
pub use outcome::{Answer, Outcome};
pub use population::Population;
pub use probe::{Connection, Probe, Protocol};
pub use process::{Finished, Process, tool, unprivileged};
pub use proxy::{Proxy, ProxyCommand, sluice_binary};
pub use sandbox::{check_privilege, scratch_dir};
pub use source::{Manifests, Source, write_atomically};
pub use stub_api::{ApiFault, StubApi};
pub use topology::{Lab, Node, Pod};
pub use traffic::{Tally, Traffic};
pub use usage::Memory;
pub use wait::{DEADLINE, wait_for, wait_for_eq, wait_within};

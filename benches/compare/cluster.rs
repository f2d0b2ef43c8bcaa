//! The API server and the objects in it.

use std::{
    net::{IpAddr, SocketAddr},
    ops::Range,
    thread,
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use sluice_lab::{Api, ControlPlane, Lab, Node, Population, SERVICE_PORT};

const WRITERS: usize = 16;

pub(crate) struct Cluster {
    pub(crate) control_plane: ControlPlane,
    pub(crate) population: Population,
    /// The generation of each Service's slice.
    generations: Mutex<Vec<u32>>,
    node_numbers: Range<u8>,
    lab: Lab,
}

impl Cluster {
    pub(crate) fn start(endpoints: u32) -> Self {
        let lab = Lab::new();
        let (control_plane, population) =
            (ControlPlane::start(&lab), Population::new(0, endpoints));
        Self { control_plane, population, generations: Mutex::default(), node_numbers: 3..90, lab }
    }

    pub(crate) fn api(&self) -> &Api {
        &self.control_plane.api
    }

    pub(crate) fn grow_to(&mut self, services: u32) {
        let new = Vec::from_iter(self.population.services..services);
        self.population.services = services;
        self.generations.lock().resize(services as usize, 0);
        in_parallel(&new, |&index| {
            self.api().create(&self.population.service(index));
            self.api().create(&self.population.slice(index, 0));
        });
    }

    /// A node that has never had a rule or a conntrack entry.
    pub(crate) fn new_node(&mut self) -> Node {
        let node = self.lab.extra_node(self.node_numbers.next().expect("too many trials"));
        self.api().create(&node.object());
        node
    }

    pub(crate) fn cluster_ip(&self, index: u32) -> SocketAddr {
        let service = self.population.service(index);
        let ip = service["spec"]["clusterIP"].as_str().and_then(|ip| ip.parse().ok());
        SocketAddr::new(ip.expect("a ClusterIP"), SERVICE_PORT)
    }

    /// A Service's slice with one more of its pods replaced.
    pub(crate) fn next_slice(&self, index: u32) -> Value {
        let generation = &mut self.generations.lock()[index as usize];
        *generation += 1;
        self.population.slice(index, *generation)
    }

    /// A Service's slice in which only `pods` are ready. Unready endpoints keep it at full size.
    pub(crate) fn slice_of_pods(&self, index: u32, node: &Node, pods: &[IpAddr]) -> Value {
        let endpoints = self.population.endpoints.max(pods.len() as u32);
        let mut slice = Population { endpoints, ..self.population }.slice(index, 0);
        let endpoints = slice["endpoints"].as_array_mut().expect("a slice with endpoints");
        for (position, endpoint) in endpoints.iter_mut().enumerate() {
            if let Some(pod) = pods.get(position) {
                endpoint["addresses"] = json!([pod]);
                endpoint["nodeName"] = json!(node.name());
            } else {
                endpoint["conditions"] =
                    json!({"ready": false, "serving": false, "terminating": false});
            }
        }
        slice
    }

    pub(crate) fn replace_all(&self, objects: &[Value]) {
        in_parallel(objects, |object| self.api().replace(object));
    }
}

fn in_parallel<T: Sync>(items: &[T], work: impl Fn(&T) + Sync) {
    thread::scope(|scope| {
        for share in items.chunks(items.len().div_ceil(WRITERS).max(1)) {
            scope.spawn(|| share.iter().for_each(&work));
        }
    });
}

//! The endpoints on this node, indexed by each of the things that a hook can know its pod by.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use sluice_model::{LocalEndpoint, Name};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum PodKey {
    Address(IpAddr),
    /// Host-network pods share their addresses, and differ in their ports.
    Port(u16),
    Name(Name),
}

#[derive(Default)]
pub(crate) struct LocalEndpoints {
    by_service: HashMap<Name, Vec<LocalEndpoint>>,
    by_key: HashMap<PodKey, BTreeMap<Name, Vec<LocalEndpoint>>>,
}

impl LocalEndpoints {
    /// Replaces the endpoints of `service`. Returns the keys of the new ones, if any has changed.
    pub(crate) fn set(
        &mut self,
        service: &Name,
        endpoints: Vec<LocalEndpoint>,
    ) -> BTreeSet<PodKey> {
        let mut changed = BTreeSet::new();
        if *self.by_service.get(service).unwrap_or(&Vec::new()) == endpoints {
            return changed;
        }
        for key in self.by_service.remove(service).iter().flatten().flat_map(keys) {
            let Some(services) = self.by_key.get_mut(&key) else { continue };
            services.remove(service);
            if services.is_empty() {
                self.by_key.remove(&key);
            }
        }
        for endpoint in &endpoints {
            for key in keys(endpoint) {
                let services = self.by_key.entry(key.clone()).or_default();
                services.entry(service.clone()).or_default().push(endpoint.clone());
                changed.insert(key);
            }
        }
        if !endpoints.is_empty() {
            self.by_service.insert(service.clone(), endpoints);
        }
        changed
    }

    /// Each endpoint that has `key`, with its Service.
    pub(crate) fn find<'a>(
        &'a self,
        key: &PodKey,
    ) -> impl Iterator<Item = (&'a Name, &'a LocalEndpoint)> + use<'a> {
        let services = self.by_key.get(key).into_iter().flatten();
        services.flat_map(|(service, all)| all.iter().map(move |it| (service, it)))
    }
}

fn keys(LocalEndpoint { backend, pod }: &LocalEndpoint) -> impl Iterator<Item = PodKey> {
    let name = pod.as_ref().map(|pod| PodKey::Name(pod.name.clone()));
    [PodKey::Address(backend.address), PodKey::Port(backend.port)].into_iter().chain(name)
}

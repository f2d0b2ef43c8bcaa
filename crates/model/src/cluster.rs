//! The objects as last heard of, and which of them have changed since the last sync.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem;
use std::sync::Arc;

use ipnet::IpNet;
use jiff::Timestamp;

use crate::{Family, Key, Kind, Name, Node, Object, Problem, Reason, Service, Slice};

/// Endpoints times ports, over all slices of a Service.
const MAX_BACKENDS: usize = 1_000_000;

/// The new state of one object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Update<T = Object> {
    /// The object.
    pub key: Key,
    /// What it now is.
    pub content: Content<T>,
    /// What is wrong with it.
    pub problems: Vec<Problem>,
    /// For a slice, when the change to a pod or Service that led to this version was made.
    pub triggered: Option<Timestamp>,
    /// For a slice, its `resourceVersion`; otherwise, or if that is not a number, 0.
    pub version: u64,
}

/// How far the slices have been followed, in resource versions, which are the same on every node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SliceVersions {
    /// Every change up to this version is known.
    pub reached: u64,
    /// The last change to a field in use. Unlike the version of a list, every node's watch gets there.
    pub changed: u64,
    /// Counts this instance's lists. etcd may have been restored before any of them, so versions
    /// can be compared only between two lists.
    pub lists: u64,
}

/// How far one kind has been followed, in resource versions. A list can lower each of them, as
/// after etcd has been restored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ResourceVersions {
    /// The last list, event or bookmark. No change up to this version is missing.
    pub seen: u64,
    /// The last list or event. Another client need not be sent the same bookmarks.
    pub reached: u64,
    /// The last event that changed a field in use, or the newest object of the last list. Only
    /// slices record this.
    pub changed: u64,
}

/// What an object has become.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content<T = Object> {
    /// It exists, with this content.
    Present(T),
    /// It is deleted, or no concern of a Service proxy.
    Absent,
    /// It cannot be read, so the version before stays in force.
    Unreadable,
}

impl Update {
    /// An object without problems.
    pub fn present(name: Name, object: Object) -> Self {
        let kind = match object {
            Object::Service(_) => Kind::Service,
            Object::Slice(_) => Kind::EndpointSlice,
            Object::Node(_) => Kind::Node,
            Object::ServiceCidr(_) => Kind::ServiceCidr,
        };
        Self { content: Content::Present(object), ..Self::absent(Key { kind, name }) }
    }
}

impl<T> Update<T> {
    /// A deletion.
    pub fn absent(key: Key) -> Self {
        Self { key, content: Content::Absent, problems: Vec::new(), triggered: None, version: 0 }
    }
}

/// A list of one kind that is still arriving. Dropping it changes nothing that has been synced.
#[derive(Debug)]
pub struct Listing {
    kind: Kind,
    seen: HashSet<Name>,
    differing: Vec<Update>,
}

impl Listing {
    /// An empty list.
    pub fn new(kind: Kind) -> Self {
        Self { kind, seen: HashSet::new(), differing: Vec::new() }
    }
}

/// A Service and its slices at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    /// `None` if there is no such Service.
    pub service: Option<Arc<Service>>,
    /// Its slices, in no particular order.
    pub slices: Box<[Arc<Slice>]>,
}

/// Everything that has changed since the last call of [`Cluster::take_changes`].
#[derive(Debug, Default)]
pub struct Changes {
    /// The Services whose rules may differ.
    pub services: Vec<(Name, Snapshot)>,
    /// The Node as last seen, changed or not. It is marked as leaving once deleted.
    pub node: Option<Node>,
    /// All ServiceCIDR ranges, changed or not.
    pub service_cidrs: Vec<IpNet>,
    /// The problems that are new.
    pub problems: Vec<Problem>,
    /// [`Update::triggered`] of each changed slice, with its Service and its family.
    pub triggers: Vec<(Name, Family, Timestamp)>,
    /// How many changes to Services were merged into this.
    pub service_updates: u64,
    /// How many changes to slices were merged into this.
    pub slice_updates: u64,
    /// How far the slices had been followed.
    pub slice_versions: SliceVersions,
}

/// The store that sources write to and the sync loop reads from.
#[derive(Debug, Default)]
pub struct Cluster {
    services: HashMap<Name, Snapshot>,
    slices: HashMap<Name, Arc<Slice>>,
    node: Option<(Name, Node)>,
    service_cidrs: BTreeMap<Name, Vec<IpNet>>,
    problems: BTreeMap<Key, Vec<Problem>>,
    listed: BTreeSet<Kind>,
    changed_services: HashSet<Name>,
    /// Those of them that have changed since they were last taken [as recent](Self::take_recent) or
    /// [early](Self::take_early). During the first lists, only those that have a slice.
    recent: HashSet<Name>,
    host_changed: bool,
    versions: BTreeMap<Kind, ResourceVersions>,
    slice_lists: u64,
    pending: Changes,
}

impl Cluster {
    /// Applies an update. One that changes no field in use causes no sync.
    pub fn apply(&mut self, update: Update) {
        let Update { key, content, problems, triggered, version } = self.bounded(update);
        self.watched_to(key.kind, version);
        if problems.is_empty() {
            self.problems.remove(&key);
        } else {
            let known = self.problems.insert(key.clone(), problems.clone()).unwrap_or_default();
            self.pending.problems.extend(problems.into_iter().filter(|new| !known.contains(new)));
        }
        if self.already_has(&key, &content) {
            return;
        }
        let versions = self.versions.entry(key.kind).or_default();
        versions.changed = versions.changed.max(version);
        let name = key.name;
        match (content, key.kind) {
            (Content::Unreadable, _) => {}
            (Content::Present(Object::Service(service)), _) => {
                self.set_service(name, Some(service))
            }
            (Content::Absent, Kind::Service) => self.set_service(name, None),
            (Content::Present(Object::Slice(slice)), _) => {
                // A slice without a Service causes no sync, so its times would only pile up.
                let triggered = triggered.filter(|_| self.service(&slice.service).is_some());
                self.pending
                    .triggers
                    .extend(triggered.map(|time| (slice.service.clone(), slice.family, time)));
                self.set_slice(name, Some(slice));
            }
            (Content::Absent, Kind::EndpointSlice) => self.set_slice(name, None),
            (Content::Present(Object::Node(node)), _) => self.node = Some((name, node)),
            // A deleted Node's machine still routes, at the addresses that it had.
            (Content::Absent, Kind::Node) => {
                self.node.iter_mut().for_each(|(_, node)| node.leaving = true)
            }
            (Content::Present(Object::ServiceCidr(ranges)), _) => {
                self.service_cidrs.insert(name, ranges);
            }
            (Content::Absent, Kind::ServiceCidr) => {
                self.service_cidrs.remove(&name);
            }
        }
        self.host_changed |= matches!(key.kind, Kind::Node | Kind::ServiceCidr);
    }

    /// Adds an item to a list. What is already known is dropped at once, so a relist needs little
    /// memory. Nothing is in force before the first list ends, so its items need not be held back.
    pub fn stage(&mut self, listing: &mut Listing, update: Update) {
        let Update { key, content, problems, .. } = &update;
        listing.seen.insert(key.name.clone());
        let known_problems = self.problems.get(key).map_or(&[][..], Vec::as_slice);
        if !self.listed.contains(&listing.kind) {
            self.apply(update);
        } else if !self.already_has(key, content) || known_problems != problems {
            listing.differing.push(update);
        }
    }

    /// Applies a complete list, and removes the objects of its kind that it lacks.
    pub fn finish(&mut self, listing: Listing) {
        let Listing { kind, seen, differing } = listing;
        let gone: Vec<_> = self.names(kind).filter(|name| !seen.contains(name)).cloned().collect();
        drop(seen);
        for name in gone {
            self.apply(Update::absent(Key { kind, name }));
        }
        for update in differing {
            self.apply(update);
        }
        self.host_changed |= self.listed.insert(kind);
    }

    /// Records the version of a complete list, and that of its `newest` object. No earlier version
    /// is kept, because after a restore of etcd no other node might ever reach it.
    pub fn listed_at(&mut self, kind: Kind, version: u64, newest: u64) {
        let changed = newest.min(version);
        self.versions.insert(kind, ResourceVersions { seen: version, reached: version, changed });
        if kind == Kind::EndpointSlice {
            self.slice_lists += 1;
            // The drain gate learns of the new versions from a commit, even if no slice differs.
            self.host_changed = true;
        }
    }

    /// Records the version of a watch event that has been applied.
    pub fn watched_to(&mut self, kind: Kind, version: u64) {
        let versions = self.versions.entry(kind).or_default();
        versions.seen = versions.seen.max(version);
        versions.reached = versions.reached.max(version);
    }

    /// Records the version of a bookmark.
    pub fn bookmarked_at(&mut self, kind: Kind, version: u64) {
        self.versions.entry(kind).or_default().seen = version;
    }

    /// How far `kind` has been followed.
    pub fn versions(&self, kind: Kind) -> ResourceVersions {
        self.versions.get(&kind).copied().unwrap_or_default()
    }

    /// The versions that the drain gate compares between nodes.
    pub fn slice_versions(&self) -> SliceVersions {
        let ResourceVersions { reached, changed, .. } = self.versions(Kind::EndpointSlice);
        SliceVersions { reached, changed, lists: self.slice_lists }
    }

    /// Whether every kind has been listed once. Until then, rules made from it would be wrong.
    pub fn is_complete(&self) -> bool {
        self.listed.len() == Kind::ALL.len()
    }

    /// Whether there is anything to sync.
    pub fn has_changes(&self) -> bool {
        self.is_complete()
            && (self.host_changed
                || !self.changed_services.is_empty()
                || !self.pending.problems.is_empty())
    }

    /// How many changes to Services, and to slices, await a sync.
    pub fn pending_updates(&self) -> (u64, u64) {
        (self.pending.service_updates, self.pending.slice_updates)
    }

    /// Whether `service` has changes that no sync has taken.
    pub fn has_changed(&self, service: &Name) -> bool {
        self.changed_services.contains(service)
    }

    /// Whether [`Self::take_recent`] would return anything.
    pub fn has_recent(&self) -> bool {
        !self.recent.is_empty()
    }

    /// The Services that have changed since the last call. Their changes stay for the next sync.
    pub fn take_recent(&mut self) -> Vec<(Name, Snapshot)> {
        let names = mem::take(&mut self.recent).into_iter();
        names.map(|name| (name.clone(), self.snapshot(&name))).collect()
    }

    /// Hands over what has changed, and starts afresh.
    pub fn take_changes(&mut self) -> Changes {
        self.recent = HashSet::new();
        self.host_changed = false;
        let services = mem::take(&mut self.changed_services).into_iter().map(|name| {
            let snapshot = self.snapshot(&name);
            (name, snapshot)
        });
        Changes {
            services: services.collect(),
            node: self.node().cloned(),
            service_cidrs: self.service_cidrs(),
            slice_versions: self.slice_versions(),
            ..mem::take(&mut self.pending)
        }
    }

    /// About how many Services [`Self::take_early`] would return. The rules of each depend on the
    /// Node and the ServiceCIDRs, so there are none until those are listed.
    pub fn early_services(&self) -> usize {
        let knows_host = [Kind::Node, Kind::ServiceCidr].iter().all(|it| self.listed.contains(it));
        if knows_host { self.recent.len() } else { 0 }
    }

    /// During the first lists, hands over the Services that have got a slice. One that gets another
    /// comes again. Its further endpoints would then look new, so slow start must wait for the end.
    pub fn take_early(&mut self) -> Changes {
        let mut services = self.take_recent();
        services.retain(|(_, it)| it.service.as_ref().is_none_or(|it| it.slow_start().is_none()));
        services.iter().for_each(|(name, _)| _ = self.changed_services.remove(name));
        let (node, service_cidrs) = (self.node().cloned(), self.service_cidrs());
        Changes { services, node, service_cidrs, ..Changes::default() }
    }

    fn service_cidrs(&self) -> Vec<IpNet> {
        self.service_cidrs.values().flatten().copied().collect()
    }

    /// The problems that objects have now.
    pub fn problems(&self) -> impl Iterator<Item = &Problem> {
        self.problems.values().flatten()
    }

    /// This machine's Node, if it has been seen.
    pub fn node(&self) -> Option<&Node> {
        self.node.as_ref().map(|(_, node)| node)
    }

    /// A Service as last heard of.
    pub fn service(&self, name: &Name) -> Option<&Service> {
        self.services.get(name)?.service.as_deref()
    }

    /// A Service and its slices as last heard of.
    pub fn snapshot(&self, name: &Name) -> Snapshot {
        self.services.get(name).cloned().unwrap_or_default()
    }

    /// Ignores a slice that would take its Service over [`MAX_BACKENDS`].
    fn bounded(&self, update: Update) -> Update {
        let Content::Present(Object::Slice(new)) = &update.content else { return update };
        let size = |slice: &Slice| slice.endpoints.len() * slice.ports.len().max(1);
        let replaced = self.slices.get(&update.key.name).filter(|old| old.service == new.service);
        let known = self.services.get(&new.service).into_iter().flat_map(|known| &known.slices);
        let total = known.map(|slice| size(slice)).sum::<usize>() + size(new)
            - replaced.map_or(0, |old| size(old));
        if total <= MAX_BACKENDS {
            return update;
        }
        let message = format!(
            "with it, the endpoints times ports of its Service are over the limit of \
             {MAX_BACKENDS}; split the Service"
        );
        let (object, reason) = (update.key.clone(), Reason::InvalidObject);
        let problems = vec![Problem { object, uid: None, reason, message }];
        Update { content: Content::Unreadable, problems, ..update }
    }

    /// Whether storing `content` would change nothing.
    fn already_has(&self, Key { kind, name }: &Key, content: &Content) -> bool {
        let node = || self.node.as_ref().filter(|(ours, _)| ours == name).map(|(_, node)| node);
        match (content, kind) {
            (Content::Unreadable, _) => true,
            (Content::Present(Object::Service(new)), _) => self.service(name) == Some(new),
            (Content::Present(Object::Slice(new)), _) => {
                self.slices.get(name).is_some_and(|old| **old == *new)
            }
            (Content::Present(Object::Node(new)), _) => node() == Some(new),
            (Content::Present(Object::ServiceCidr(new)), _) => {
                self.service_cidrs.get(name) == Some(new)
            }
            (Content::Absent, Kind::Service) => self.service(name).is_none(),
            (Content::Absent, Kind::EndpointSlice) => !self.slices.contains_key(name),
            (Content::Absent, Kind::Node) => node().is_none_or(|node| node.leaving),
            (Content::Absent, Kind::ServiceCidr) => !self.service_cidrs.contains_key(name),
        }
    }

    fn names(&self, kind: Kind) -> impl Iterator<Item = &Name> {
        let stored: Box<dyn Iterator<Item = &Name>> = match kind {
            Kind::Service => Box::new(self.services.keys()),
            Kind::EndpointSlice => Box::new(self.slices.keys()),
            Kind::Node => Box::new(self.node.iter().map(|(name, _)| name)),
            Kind::ServiceCidr => Box::new(self.service_cidrs.keys()),
        };
        stored.chain(self.problems.keys().filter(move |key| key.kind == kind).map(|key| &key.name))
    }

    fn set_service(&mut self, name: Name, service: Option<Service>) {
        self.pending.service_updates += 1;
        let name = self.shared(name);
        self.edit(&name, |known| known.service = service.map(Arc::new));
    }

    fn set_slice(&mut self, name: Name, slice: Option<Slice>) {
        self.pending.slice_updates += 1;
        // The label that names the Service can be edited, so the old version may be filed elsewhere.
        if let Some(old) = self.slices.remove(&name) {
            self.edit(&old.service, |known| {
                known.slices =
                    known.slices.iter().filter(|kept| !Arc::ptr_eq(kept, &old)).cloned().collect();
            });
        }
        if let Some(slice) = slice {
            let new = Arc::new(Slice { service: self.shared(slice.service), ..slice });
            self.edit(&new.service, |known| {
                known.slices = known.slices.iter().chain([&new]).cloned().collect();
            });
            self.slices.insert(name, new);
        }
    }

    /// The stored copy of a Service's name, so that its text is in memory once.
    fn shared(&self, name: Name) -> Name {
        self.services.get_key_value(&name).map_or(name, |(stored, _)| stored.clone())
    }

    fn edit(&mut self, service: &Name, edit: impl FnOnce(&mut Snapshot)) {
        let known = self.services.entry(service.clone()).or_default();
        let existed = known.service.is_some();
        edit(known);
        if existed || known.service.is_some() {
            self.changed_services.insert(service.clone());
            if !known.slices.is_empty() || self.listed.len() == Kind::ALL.len() {
                self.recent.insert(service.clone());
            }
        }
        if known.service.is_none() && known.slices.is_empty() {
            self.services.remove(service);
        }
    }
}

#[cfg(test)]
mod tests;

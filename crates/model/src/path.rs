//! The one decision on a new connection: which endpoints serve which client, who is masqueraded,
//! and what happens when there are none. The rules are a translation of it, and `explain` runs it.

use crate::{
    Backend, Basis, Candidate, Family, FrontendKind, Host, Policy, PortPlan, Selection, Service,
};

/// How a frontend treats its clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TrafficPath {
    /// A ClusterIP under the policy Cluster.
    Internal,
    /// A ClusterIP under the policy Local.
    InternalLocal,
    /// Any other frontend under the policy Cluster.
    External,
    /// Any other frontend under the policy Local.
    ExternalLocal,
    /// The same with `sluice/local-overflow`, while only other nodes have a ready endpoint.
    ExternalOverflow,
}

/// The kinds of client that the rules tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Client {
    /// What the rules take for a pod.
    Pod,
    /// This node itself.
    Node,
    /// Anyone else.
    Outside,
}

/// Whom a [`Clause`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clients {
    /// Everyone.
    All,
    /// What the rules take for a pod.
    Pods,
    /// Everyone else.
    NotPods,
    /// This node itself.
    Node,
}

/// One step of a [`TrafficPath`]. A connection passes them in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clause {
    /// Others pass it by.
    pub clients: Clients,
    /// Whether it asks for masquerade.
    pub masquerade: bool,
    /// The policy whose endpoints get the connection; `None` leaves that to a later clause.
    pub policy: Option<Policy>,
}

/// What becomes of a new connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It goes to one of the endpoints in use.
    Forward,
    /// It is refused at once.
    Reject,
    /// It gets no answer.
    Drop,
}

impl TrafficPath {
    /// Its steps. The last one takes everyone. Pods are named only where they can be detected.
    pub fn clauses(self, host: &Host, family: Family) -> Vec<Clause> {
        let knows_pods = host.stacks[family].pods.is_some();
        let send =
            |clients, policy, masquerade| Clause { clients, masquerade, policy: Some(policy) };
        let (main, mut clauses) = (self.main_policy(), Vec::new());
        match self {
            Self::Internal | Self::InternalLocal => {
                if knows_pods && !host.masquerade_all {
                    clauses.push(Clause {
                        clients: Clients::NotPods,
                        masquerade: true,
                        policy: None,
                    });
                }
                clauses.push(send(Clients::All, main, host.masquerade_all));
            }
            Self::External => clauses.push(send(Clients::All, main, true)),
            Self::ExternalOverflow => {
                clauses.extend(knows_pods.then(|| send(Clients::Pods, main, false)));
                clauses.push(send(Clients::All, main, true));
            }
            // The policy is for what a load balancer sends. Pods and the node have passed none.
            Self::ExternalLocal => {
                clauses.extend(knows_pods.then(|| send(Clients::Pods, main, false)));
                clauses.push(send(Clients::Node, main, true));
                clauses.push(send(Clients::All, Policy::Local, false));
            }
        }
        clauses
    }

    /// The policy for the node itself, and for every client but those of [`Self::outside_policy`].
    pub fn main_policy(self) -> Policy {
        if self == Self::InternalLocal { Policy::Local } else { Policy::Cluster }
    }

    /// The policy for clients from outside, if they have one of their own.
    pub fn outside_policy(self) -> Option<Policy> {
        (self == Self::ExternalLocal).then_some(Policy::Local)
    }

    /// The policies of all its clients.
    pub fn policies(self) -> impl Iterator<Item = Policy> {
        [self.main_policy()].into_iter().chain(self.outside_policy())
    }

    /// Takes `client` through the clauses: its policy, and whether it is masqueraded.
    pub(crate) fn follow(self, client: Client, host: &Host, family: Family) -> (Policy, bool) {
        let (mut policy, mut masquerade) = (None, false);
        for clause in self.clauses(host, family) {
            if policy.is_none() && clause.clients.include(client) {
                (policy, masquerade) = (clause.policy, masquerade || clause.masquerade);
            }
        }
        (policy.expect("the last clause takes everyone"), masquerade)
    }
}

impl Clients {
    fn include(self, client: Client) -> bool {
        match self {
            Self::All => true,
            Self::Pods => client == Client::Pod,
            Self::NotPods => client != Client::Pod,
            Self::Node => client == Client::Node,
        }
    }
}

impl Service {
    /// The paths through the ClusterIP and through the other frontends of a port with these
    /// selections.
    pub(crate) fn paths(&self, cluster: &Selection, local: &Selection) -> [TrafficPath; 2] {
        let is_ready = |it: &Selection| !matches!(it.basis, Basis::Terminating | Basis::Nothing);
        let overflows = self.local_overflow && is_ready(cluster) && !is_ready(local);
        let internal = match self.internal_policy {
            Policy::Cluster => TrafficPath::Internal,
            Policy::Local => TrafficPath::InternalLocal,
        };
        let external = match self.external_policy {
            Policy::Cluster => TrafficPath::External,
            Policy::Local if overflows => TrafficPath::ExternalOverflow,
            Policy::Local => TrafficPath::ExternalLocal,
        };
        [internal, external]
    }
}

impl PortPlan {
    /// The path through a frontend of this kind.
    pub fn path(&self, kind: FrontendKind) -> TrafficPath {
        self.paths[usize::from(kind != FrontendKind::ClusterIp)]
    }

    /// The policy that is in effect for a frontend of this kind, and for its clients from outside.
    pub fn policy(&self, kind: FrontendKind) -> Policy {
        let path = self.path(kind);
        path.outside_policy().unwrap_or(path.main_policy())
    }

    /// The listed endpoint with this address and port.
    pub fn candidate(&self, backend: Backend) -> Option<&Candidate> {
        let index = self.candidates.binary_search_by_key(&backend, |it| it.backend).ok()?;
        Some(&self.candidates[index])
    }

    /// Whether a frontend with this `path` has `backend` selected, for any client.
    pub fn selects(&self, path: TrafficPath, backend: Backend) -> bool {
        path.policies().any(|policy| self.selection(policy).contains(backend))
    }

    /// The endpoints in use under `policy`.
    pub fn selection(&self, policy: Policy) -> &Selection {
        match policy {
            Policy::Cluster => &self.cluster,
            Policy::Local => &self.local,
        }
    }

    /// What a client meets under `policy`. Where another node could serve it, silence lets it retry.
    pub fn verdict(&self, policy: Policy) -> Verdict {
        if self.cluster.backends.is_empty() {
            Verdict::Reject
        } else if self.selection(policy).backends.is_empty() {
            Verdict::Drop
        } else {
            Verdict::Forward
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{InterfaceName, PodDetection, Routing};

    /// The rules keep slots for these two policies only.
    #[test]
    fn every_client_gets_a_policy_that_the_path_declares() {
        let bridge = PodDetection::BridgeInterface(InterfaceName::new("cni0").unwrap());
        for pod_detection in [Routing::default().pod_detection, bridge] {
            for masquerade_all in [false, true] {
                let pod_detection = pod_detection.clone();
                let routing = Routing { pod_detection, masquerade_all, ..Routing::default() };
                let host = Host::new(&routing, None, &[]);
                for path in [
                    TrafficPath::Internal,
                    TrafficPath::InternalLocal,
                    TrafficPath::External,
                    TrafficPath::ExternalLocal,
                    TrafficPath::ExternalOverflow,
                ] {
                    let policy = |client| path.follow(client, &host, Family::V4).0;
                    let main = path.main_policy();
                    assert_eq!(policy(Client::Node), main);
                    assert_eq!(policy(Client::Outside), path.outside_policy().unwrap_or(main));
                }
            }
        }
    }
}

//! Asks the other nodes whether they have given an endpoint up. Nothing is sent while no hook waits.

mod directory;
mod nodes;
mod roll_call;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sluice_model::Name;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::debug;

use self::directory::{Directory, MOST_VANISHED};
use self::nodes::Nodes;
use super::hold::{Hold, Silence};
use super::protocol::{self, Answer, LONG_POLL, MOST_QUESTIONS, Question};
use crate::http;
use crate::source::ApiSource;

/// Requests under way at once.
const FAN_OUT: usize = 128;
/// Between two rounds over the peers. It also lets the questions of one rollout share requests.
/// A round's work grows with the peers, so each thousand of them adds as much again.
const ROUND: Duration = Duration::from_millis(10);
/// Before a peer that has failed, or has answered without waiting, is asked again.
const RETRY: Duration = Duration::from_millis(200);
/// Most peers confirm within this, and their Nodes are never looked up.
const PATIENCE: Duration = Duration::from_millis(200);
/// How many nodes a message names.
const NAMED: usize = 5;

type NodeName = Arc<str>;

#[derive(Clone)]
pub(crate) struct Peers(Arc<Shared>);

struct Shared {
    service: Name,
    port: u16,
    /// `None` without a cluster, where there are no other nodes.
    directory: Option<Arc<Mutex<Directory>>>,
    nodes: Nodes,
    open: Mutex<Vec<Weak<Asked>>>,
    asked: Notify,
    /// The peers that are not to be asked before then, and whether for a failure.
    resting: Mutex<HashMap<NodeName, (Instant, bool)>>,
}

struct Asked {
    question: Question,
    since: Instant,
    /// `false` while a request is under way.
    confirmed: Mutex<HashMap<NodeName, bool>>,
    /// The nodes that peers have seen vanish. They are never passed on, so that a node which has
    /// left sluice for good is forgotten once the witnesses have restarted.
    reported: Mutex<BTreeSet<NodeName>>,
}

/// A question, which is asked until this is dropped.
pub(super) struct Ticket(Arc<Asked>, Peers);

impl Peers {
    /// Follows the slices of the headless `service`, whose endpoints listen on `port`.
    pub(crate) fn start(api: Option<&ApiSource>, service: Name, port: u16, own: &str) -> Self {
        let directory = api.map(|api| Directory::follow(api, &service, own));
        let (open, asked, resting, nodes) = Default::default();
        let peers =
            Self(Arc::new(Shared { service, port, directory, nodes, open, asked, resting }));
        if let Some(api) = api {
            tokio::spawn(peers.clone().run(api.client()));
        }
        peers
    }

    pub(super) fn ask(&self, question: Question) -> Ticket {
        let (confirmed, reported) = Default::default();
        let asked = Arc::new(Asked { question, since: Instant::now(), confirmed, reported });
        if self.0.directory.is_some() {
            self.0.open.lock().push(Arc::downgrade(&asked));
            self.0.asked.notify_one();
        }
        Ticket(asked, self.clone())
    }

    /// The nodes whose pods this instance saw leave the slices last.
    pub(super) fn vanished(&self) -> Vec<NodeName> {
        self.0.directory.as_ref().map(|directory| directory.lock().vanished()).unwrap_or_default()
    }

    async fn run(self, client: kube::Client) {
        loop {
            self.0.asked.notified().await;
            // The requests that are left end with the last question.
            tokio::select! {
                () = self.ask_around() => {}
                () = self.excuse(&client) => {}
            }
            self.0.resting.lock().clear();
        }
    }

    fn open(&self) -> Vec<Arc<Asked>> {
        let mut open = self.0.open.lock();
        open.retain(|asked| asked.strong_count() > 0);
        open.iter().filter_map(Weak::upgrade).collect()
    }

    async fn ask_around(&self) {
        let Some(directory) = &self.0.directory else { return };
        let (mut requests, mut attempt) = (JoinSet::new(), 0);
        while !self.open().is_empty() {
            let thousands = directory.lock().all().size_hint().0 / 1000;
            sleep(ROUND * (1 + thousands as u32)).await;
            let mut due = VecDeque::from_iter(directory.lock().present());
            attempt += 1;
            while let Some((node, addresses)) = due.pop_front() {
                while requests.try_join_next().is_some() {}
                let resting = self.0.resting.lock().get(&node).copied();
                if resting.is_some_and(|(until, _)| until > Instant::now()) {
                    continue;
                }
                if requests.len() >= FAN_OUT {
                    requests.join_next().await;
                }
                let is_new = |it: &Arc<Asked>| !it.confirmed.lock().contains_key(&node);
                let batch =
                    Vec::from_iter(self.open().into_iter().filter(is_new).take(MOST_QUESTIONS));
                if !batch.is_empty() && !self.0.nodes.is_excused(&node) {
                    // After a failure, its address in the other family may do better.
                    let turn = if resting.is_some() { attempt % addresses.len() } else { 0 };
                    let address = SocketAddr::new(addresses[turn], self.0.port);
                    requests.spawn(self.clone().request(node, address, &batch));
                }
            }
        }
    }

    fn request(
        self,
        node: NodeName,
        address: SocketAddr,
        batch: &[Arc<Asked>],
    ) -> impl Future<Output = ()> + use<> {
        batch.iter().for_each(|asked| _ = asked.confirmed.lock().insert(node.clone(), false));
        let path = protocol::path(batch.iter().map(|asked| &asked.question));
        let batch = Vec::from_iter(batch.iter().map(Arc::downgrade));
        async move {
            let started = Instant::now();
            let answer = fetch(address, &path, &node).await;
            let (confirmed, vanished) = match &answer {
                Ok(answer) => (&answer.confirmed[..], &answer.vanished[..]),
                Err(_) => Default::default(),
            };
            for (index, asked) in
                batch.iter().enumerate().filter_map(|(i, it)| Some((i, it.upgrade()?)))
            {
                // First, as the confirmation may be the last that the hook waits for.
                asked.reported.lock().extend(vanished.iter().take(MOST_VANISHED).cloned());
                match confirmed.contains(&index) {
                    true => asked.confirmed.lock().insert(node.clone(), true),
                    false => asked.confirmed.lock().remove(&node),
                };
            }
            if let Err(error) = &answer {
                debug!("cannot ask node {node:?} at {address}: {error:#}");
            }
            let mut resting = self.0.resting.lock();
            match confirmed.is_empty() {
                true => resting.insert(node, (started + RETRY, answer.is_err())),
                false => resting.remove(&node),
            };
        }
    }

    /// Looks up the Nodes that hold a question up, as far as the first that is not excused.
    async fn excuse(&self, client: &kube::Client) {
        let Some(directory) = &self.0.directory else { return };
        loop {
            sleep(PATIENCE / 4).await;
            for asked in self.open().iter().filter(|asked| asked.since.elapsed() >= PATIENCE) {
                while let Some((node, _)) = self.unconfirmed(asked, 1).pop() {
                    match self.0.nodes.look_up(client, &node).await {
                        nodes::Status::Deleted => directory.lock().forget(&node),
                        nodes::Status::NotReady => {}
                        nodes::Status::Counts => break,
                    }
                }
            }
        }
    }

    fn unconfirmed(&self, asked: &Asked, most: usize) -> Vec<(NodeName, Silence)> {
        let Some(directory) = &self.0.directory else { return Vec::new() };
        let (directory, confirmed) = (directory.lock(), asked.confirmed.lock());
        let why = |(node, is_present): (&NodeName, bool)| {
            let failed = self.0.resting.lock().get(node).is_some_and(|(_, failed)| *failed);
            let silence = if failed { Silence::Unreachable } else { Silence::Lags };
            (node.clone(), if is_present { silence } else { Silence::Vanished })
        };
        let counts = |(node, _): &(&NodeName, _)| {
            confirmed.get(*node) != Some(&true) && !self.0.nodes.is_excused(node)
        };
        let reported = asked.reported.lock();
        let unknown = reported.iter().filter(|node| !directory.has(node)).map(|node| (node, false));
        directory.all().chain(unknown).filter(counts).take(most).map(why).collect()
    }
}

impl Ticket {
    /// `None` once every node that counts has confirmed.
    pub(super) fn hold(&self) -> Option<Hold> {
        let Self(asked, peers) = self;
        if let Some(directory) = peers.0.directory.as_ref().map(|it| it.lock()) {
            if !directory.is_known() {
                return Some(Hold::PeersUnknown(peers.0.service.clone()));
            }
            if directory.is_stale() {
                return Some(Hold::PeersStale);
            }
        }
        Some(peers.unconfirmed(asked, NAMED)).filter(|it| !it.is_empty()).map(Hold::Peers)
    }
}

async fn fetch(address: SocketAddr, path: &str, node: &str) -> anyhow::Result<Answer> {
    let reply = timeout(LONG_POLL + Duration::from_secs(1), http::get(address, path)).await??;
    anyhow::ensure!(reply.status().is_success(), "it answers {}", reply.status());
    let answer: Answer = serde_json::from_slice(reply.body())?;
    // The address may have passed to another machine. An endpoint without a node has only that.
    let is_expected = answer.node == node || node == address.ip().to_string();
    anyhow::ensure!(is_expected, "node {:?} answers there", answer.node);
    Ok(answer)
}

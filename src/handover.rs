//! Several instances on one node, as in a surge upgrade: which of them writes and answers probes.
//!
//! [`election`] makes the decisions. This file connects it to the other instances, the write lease
//! and the ports.

mod claim;
mod ejections;
mod election;
mod link;
mod ramps;
pub(crate) mod registry;

use std::convert::Infallible;
use std::future::pending;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io, mem};

use anyhow::Context;
use socket2::Socket;
use tokio::net::UnixListener;
use tokio::sync::mpsc;
use tokio::time::{sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use self::claim::{Outcome, claim, others};
use self::election::{Action, Election, Input, RETRY, SyncStatus, Task};
use self::link::{Link, Message, PROTOCOL, Rank};
use self::registry::{Group, Id, SocketKind};
use crate::http::Sockets;
use crate::state::committed::CommittedReader;
use crate::state::lease::{Role, WriteLease};
use crate::state::progress::Progress;
use crate::state::store::{HealthWriter, SyncWaker};

const BACKLOG: i32 = 128;
/// The pause after a failed `accept`.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// How often an instance that is still listing checks whether the others have gone.
const REGISTRY_POLL: Duration = Duration::from_millis(500);

type Inputs = mpsc::UnboundedSender<Input<Arc<Link>>>;

/// This daemon's entry in the registry, and the socket on which other instances reach it.
pub(crate) struct Instance {
    id: Id,
    started: u64,
    listener: UnixListener,
    /// Whether another instance was running when this one started.
    pub(crate) has_predecessor: bool,
}

impl Instance {
    /// Registers this daemon, and also returns its control socket.
    pub(crate) fn register() -> anyhow::Result<(Self, Socket)> {
        let id = Id::random();
        let listen = |kind| id.bind(kind).and_then(|it| it.listen(BACKLOG).map(|()| it));
        let (listener, control) = (listen(SocketKind::Handover)?, listen(SocketKind::Control)?);
        // The sync thread outlives the runtime, so these must last until the process ends.
        mem::forget((id.register(Group::Daemons)?, listener.try_clone()?, control.try_clone()?));
        let listener = UnixListener::from_std(OwnedFd::from(listener).into())?;
        let has_predecessor = !others(id)?.is_empty();
        Ok((Self { id, started: start_time()?, listener, has_predecessor }, control))
    }
}

/// When the process started, so that a restart in place does not make an old instance the newest.
fn start_time() -> anyhow::Result<u64> {
    let stat = fs::read_to_string("/proc/self/stat").context("cannot read /proc/self/stat")?;
    let field = stat.rsplit(')').next().and_then(|rest| rest.split_whitespace().nth(19));
    field.and_then(|it| it.parse().ok()).context("/proc/self/stat has no start time")
}

pub(crate) struct Handover {
    pub(crate) instance: Instance,
    pub(crate) lease: WriteLease,
    pub(crate) sockets: Arc<Sockets>,
    pub(crate) progress: Progress,
    pub(crate) waker: SyncWaker,
    pub(crate) committed: CommittedReader,
    pub(crate) health: HealthWriter,
    /// Cancelled when a shutdown begins.
    pub(crate) leaving: CancellationToken,
}

impl Handover {
    pub(crate) async fn run(self) -> Infallible {
        let (inputs, mut queue) = mpsc::unbounded_channel();
        let Instance { id, started, .. } = self.instance;
        let mut election = Election::new(Rank { staying: true, started, id: id.0 });
        let drive = async {
            loop {
                let input = tokio::select! {
                    biased;
                    Some(input) = queue.recv() => input,
                    () = self.leaving.cancelled(), if !election.is_shutting_down() => {
                        Input::ShuttingDown
                    }
                    input = self.run_task(election.task()) => input,
                };
                let (is_listed, has_written) = (self.lease.is_asked(), self.lease.has_written());
                let was_writer = self.lease.role() == Role::Writer;
                election.handle(input, SyncStatus { is_listed, has_written }, Instant::now());
                while let Some(action) = election.poll_action() {
                    self.perform(action, was_writer, &inputs).await;
                }
            }
        };
        tokio::select! {
            never = drive => never,
            never = self.accept_claims(&inputs) => never,
        }
    }

    async fn accept_claims(&self, inputs: &Inputs) -> Infallible {
        loop {
            match Link::accept(&self.instance.listener).await {
                Ok(Some(link)) => {
                    let (versions, inputs) = (self.progress.versions(), inputs.clone());
                    tokio::spawn(async move {
                        link.send(&Message::Hello { protocol: PROTOCOL, versions }).await?;
                        if let (Message::Claim { rank, .. }, _) = link.receive().await? {
                            _ = inputs.send(Input::Claimed(rank, link.into()));
                        }
                        io::Result::Ok(())
                    });
                }
                Ok(None) => {
                    debug!("refused a hand-over to a process that has not shown CAP_NET_ADMIN");
                    // Callers must not be able to keep the servers' thread busy.
                    sleep(ACCEPT_PAUSE / 10).await;
                }
                Err(error) => {
                    debug!("cannot accept a connection from another instance: {error}");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    async fn run_task(&self, task: Task) -> Input<Arc<Link>> {
        match task {
            Task::Idle => pending().await,
            Task::AwaitLists => {
                while timeout(REGISTRY_POLL, self.lease.asked()).await.is_err() {
                    if others(self.instance.id).is_ok_and(|it| it.is_empty()) {
                        return Input::Alone;
                    }
                }
                Input::WaitEnded
            }
            Task::Sleep(until) => {
                sleep_until(until.into()).await;
                Input::WaitEnded
            }
            Task::Claim(rank) => self.claim(rank).await,
            Task::AwaitFirstSync => {
                Input::FirstSyncEnded { succeeded: self.lease.first_sync().await }
            }
        }
    }

    async fn claim(&self, rank: Rank) -> Input<Arc<Link>> {
        match claim(rank, &self.progress).await {
            Ok(Outcome::Won { links, sockets, ejections, ramps }) => {
                if !links.is_empty() || self.lease.role() == Role::Follower {
                    info!(others = links.len(), sockets = sockets.len(), "taking over");
                }
                self.sockets.inherit(sockets);
                ejections::import(ejections, &self.health);
                self.health.adopt(ramps);
                Input::ClaimWon(links.into_iter().map(Arc::new).collect())
            }
            Ok(Outcome::Lost(rank, link)) => {
                info!("instance {} writes the rules; this one stands by", Id(rank.id));
                Input::ClaimDenied(rank, link.into())
            }
            Err(error) if has_hung_up(&error) => Input::ClaimInterrupted,
            Err(error) => {
                warn!("cannot take over, and will try again in {RETRY:?}: {error}");
                Input::ClaimFailed
            }
        }
    }

    async fn perform(&self, action: Action<Arc<Link>>, was_writer: bool, inputs: &Inputs) {
        match action {
            Action::StartWriting => {
                if !self.lease.assume() {
                    self.waker.wake();
                }
            }
            Action::StopWriting(role) => self.lease.resign(role).await,
            Action::Grant(rank, link) => {
                if was_writer {
                    info!("handing over to instance {}; this one has stopped writing", Id(rank.id));
                }
                let (listeners, versions) =
                    (self.sockets.export_listeners(), self.progress.versions());
                let (ejections, ramps) = if was_writer {
                    let committed = self.committed.borrow();
                    (ejections::export(&committed), ramps::export(&committed))
                } else {
                    Default::default()
                };
                follow(rank, inputs.clone(), async move {
                    link.send_sockets(listeners?).await?;
                    for some in ramps.chunks(ramps::PER_MESSAGE) {
                        link.send(&Message::Ramps { ramps: some.into() }).await?;
                    }
                    link.send(&Message::Granted { versions, ejections }).await?;
                    Ok(link)
                });
            }
            Action::Follow(rank, link) => follow(rank, inputs.clone(), async { Ok(link) }),
            // These two fail only if the other instance has gone, and then it needs no answer.
            Action::Deny(rank, link) => _ = link.send(&Message::Denied { rank }).await,
            Action::NotifyServing(link) => _ = link.send(&Message::Serving).await,
            Action::Close(link) => drop(link),
            Action::ServePorts => self.sockets.serve(),
            Action::ResumePorts => self.sockets.resume(),
            Action::PausePorts => self.sockets.stand_by(),
            Action::AbandonTakeOver => {
                warn!(
                    "the first sync has failed, so this instance is leaving the rules to the other \
                     instance, and will try again in {RETRY:?}"
                );
                self.sockets.expire_inherited();
            }
        }
    }
}

/// Reports what the instance with `rank` says on its link, and then the end of that link.
fn follow(
    rank: Rank,
    inputs: Inputs,
    link: impl Future<Output = io::Result<Arc<Link>>> + Send + 'static,
) {
    tokio::spawn(async move {
        let listen = async {
            let link = link.await?;
            loop {
                if link.receive().await?.0 == Message::Serving {
                    _ = inputs.send(Input::Serving(rank));
                }
            }
        };
        let Err(error): io::Result<Infallible> = listen.await;
        if !has_hung_up(&error) {
            warn!("the hand-over to instance {} has failed: {error}", Id(rank.id));
        }
        _ = inputs.send(Input::Released(rank));
    });
}

fn has_hung_up(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

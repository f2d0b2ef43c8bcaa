//! Several instances on one node, as in a surge upgrade: which of them writes and answers probes.
//!
//! An instance writes only after every other on the [roster] has granted its claim, and it stops
//! before it grants one itself. That alone keeps two from writing. [`Rank`] decides who gives way.

mod claim;
mod link;
pub(crate) mod roster;

use std::convert::Infallible;
use std::future::pending;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io, mem};

use anyhow::Context;
use socket2::Socket;
use tokio::net::UnixListener;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use self::claim::{Outcome, claim, others};
use self::link::{Link, Message, PROTOCOL, Rank};
use self::roster::{Door, Group, Id};
use crate::http::Sockets;
use crate::state::lease::{Role, WriteLease};
use crate::state::progress::Progress;
use crate::state::store::SyncWaker;

const BACKLOG: i32 = 128;
const PAUSE: Duration = Duration::from_millis(50);
/// How often an instance that is still listing looks whether it has been left alone.
const LOOK_AROUND: Duration = Duration::from_millis(500);
/// How long the others are left to work after we have failed to take over.
const RETRY: Duration = Duration::from_secs(5);

/// This daemon's entry in the roster, and the sockets that it vouches for.
pub(crate) struct Instance {
    id: Id,
    started: u64,
    door: UnixListener,
    /// Another was running when this one started.
    pub(crate) has_predecessor: bool,
}

impl Instance {
    /// Also returns its control socket.
    pub(crate) fn enrol() -> anyhow::Result<(Self, Socket)> {
        let id = Id::random();
        let listen = |door| id.bind(door).and_then(|it| it.listen(BACKLOG).map(|()| it));
        let (door, control) = (listen(Door::Handover)?, listen(Door::Control)?);
        // The sync thread outlives the runtime, so these must last until the process ends.
        mem::forget((id.enrol(Group::Daemons)?, door.try_clone()?, control.try_clone()?));
        let door = UnixListener::from_std(OwnedFd::from(door).into())?;
        let has_predecessor = !others(id)?.is_empty();
        Ok((Self { id, started: start_time()?, door, has_predecessor }, control))
    }
}

/// That of the process, so that a restart in place does not make an old instance the newest.
fn start_time() -> anyhow::Result<u64> {
    let stat = fs::read_to_string("/proc/self/stat").context("cannot read /proc/self/stat")?;
    let field = stat.rsplit(')').next().and_then(|rest| rest.split_whitespace().nth(19));
    field.and_then(|it| it.parse().ok()).context("/proc/self/stat has no start time")
}

pub(crate) struct Handover {
    pub(crate) instance: Instance,
    pub(crate) lease: WriteLease,
    pub(crate) sockets: Arc<Sockets>,
    pub(crate) progress: Arc<Progress>,
    pub(crate) waker: SyncWaker,
    /// Cancelled when a shutdown begins.
    pub(crate) leaving: CancellationToken,
}

enum Event {
    Claimed(Rank, Link),
    /// An instance to which we have given way says that the node is served.
    Serving(Rank),
    /// One of those has died, is leaving, or has given up.
    Released(Rank),
}

/// Where we stand with the others.
struct Standing {
    rank: Rank,
    /// Those to which we have given way. We claim nothing while one of them outranks us.
    superiors: Vec<Rank>,
    /// Those that have given way to us. Dropping a link makes its instance claim again.
    inferiors: Vec<Link>,
    /// After a failure we neither claim nor deny until then.
    resting_until: Instant,
    events: mpsc::UnboundedSender<Event>,
}

impl Handover {
    pub(crate) async fn run(self) -> Infallible {
        let (events, mut queue) = mpsc::unbounded_channel();
        let rank = Rank { staying: true, started: self.instance.started, id: self.instance.id.0 };
        let mut standing = Standing {
            rank,
            superiors: Vec::new(),
            inferiors: Vec::new(),
            resting_until: Instant::now(),
            events: events.clone(),
        };
        let decide = async {
            loop {
                let staying = standing.rank.staying;
                // Any event abandons a claim that is under way, along with its grants.
                tokio::select! {
                    biased;
                    Some(event) = queue.recv() => self.handle(event, &mut standing).await,
                    () = self.leaving.cancelled(), if staying => {
                        standing.rank.staying = false;
                        standing.inferiors.clear();
                    }
                    () = self.advance(&mut standing) => {}
                }
            }
        };
        tokio::select! {
            never = decide => never,
            never = self.answer_calls(events) => never,
        }
    }

    async fn answer_calls(&self, events: mpsc::UnboundedSender<Event>) -> Infallible {
        loop {
            match Link::answer(&self.instance.door).await {
                Ok(Some(link)) => {
                    let (versions, events) = (self.progress.versions(), events.clone());
                    tokio::spawn(async move {
                        link.send(&Message::Hello { protocol: PROTOCOL, versions }).await?;
                        if let (Message::Claim { rank, .. }, _) = link.receive().await? {
                            _ = events.send(Event::Claimed(rank, link));
                        }
                        io::Result::Ok(())
                    });
                }
                Ok(None) => {
                    debug!("refused a hand-over to a process that has not shown CAP_NET_ADMIN");
                    // Callers must not be able to keep the servers' thread busy.
                    sleep(PAUSE / 10).await;
                }
                Err(error) => {
                    debug!("cannot answer another instance: {error}");
                    sleep(PAUSE).await;
                }
            }
        }
    }

    async fn handle(&self, event: Event, standing: &mut Standing) {
        match event {
            Event::Released(rank) => {
                let place = standing.superiors.iter().position(|&it| it == rank);
                place.map(|place| standing.superiors.swap_remove(place));
            }
            Event::Serving(_) if self.lease.role() == Role::Writer => {}
            Event::Serving(rank) => {
                self.sockets.stand_by();
                if rank > standing.rank {
                    self.lease.resign(Role::Follower).await;
                }
            }
            Event::Claimed(rank, link) => {
                let contending = self.lease.is_asked() && standing.resting_until <= Instant::now();
                if rank > standing.rank || !contending {
                    self.grant(rank, link, standing).await;
                } else if link.send(&Message::Denied { rank: standing.rank }).await.is_ok() {
                    if self.lease.role() == Role::Follower {
                        _ = link.send(&Message::Serving).await;
                    }
                    standing.inferiors.push(link);
                }
            }
        }
    }

    async fn grant(&self, rank: Rank, link: Link, standing: &mut Standing) {
        // A follower passes `/healthz`, so there must be rules by then.
        let before = self.lease.role();
        let has_rules = before == Role::Follower || self.lease.has_written();
        self.lease.resign(if has_rules { Role::Follower } else { Role::Undecided }).await;
        if before == Role::Writer {
            info!("handing over to instance {}; this one has stopped writing", Id(rank.id));
        }
        let (listeners, versions) = (self.sockets.export_listeners(), self.progress.versions());
        standing.give_way(rank, async move {
            link.send_sockets(listeners?).await?;
            link.send(&Message::Granted { versions }).await?;
            Ok(link)
        });
    }

    /// Takes one step towards being the writer, or waits for ever if there is none to take.
    async fn advance(&self, standing: &mut Standing) {
        if standing.superiors.iter().any(|&it| it > standing.rank) {
            return pending().await;
        }
        if self.lease.role() == Role::Writer {
            return self.lead(standing).await;
        }
        if self.lease.role() == Role::Follower {
            // The claim may have to wait for the API server, and probes must not.
            self.sockets.stand_in();
        }
        while timeout(LOOK_AROUND, self.lease.asked()).await.is_err() {
            if others(self.instance.id).is_ok_and(|it| it.is_empty()) {
                self.sockets.serve();
            }
        }
        if standing.resting_until > Instant::now() {
            sleep_until(standing.resting_until).await;
        }
        match claim(standing.rank, &self.progress).await {
            Ok(Outcome::Won { links, sockets }) => {
                if !links.is_empty() || self.lease.role() == Role::Follower {
                    info!(others = links.len(), sockets = sockets.len(), "taking over");
                }
                self.sockets.inherit(sockets);
                standing.inferiors.extend(links);
                if !self.lease.assume() {
                    self.waker.wake();
                }
            }
            Ok(Outcome::Lost(rank, link)) => {
                info!("instance {} writes the rules; this one stands by", Id(rank.id));
                standing.give_way(rank, async { Ok(link) });
            }
            Err(error) if has_hung_up(&error) => sleep(PAUSE).await,
            Err(error) => {
                warn!("cannot take over, and will try again in {RETRY:?}: {error}");
                standing.rest();
            }
        }
    }

    /// Takes the ports over, once our answers on them are as good as those of the others.
    async fn lead(&self, standing: &mut Standing) {
        let must_prove = !self.lease.has_written() && !standing.inferiors.is_empty();
        if must_prove && !self.lease.first_sync().await {
            warn!("leaving the rules to the other instance, and will try again in {RETRY:?}");
            standing.rest();
            self.sockets.expire_inherited();
            return self.lease.resign(Role::Undecided).await;
        }
        self.sockets.serve();
        for link in &standing.inferiors {
            // One that has gone needs no telling.
            _ = link.send(&Message::Serving).await;
        }
        pending().await
    }
}

impl Standing {
    /// Counts `rank` as a superior until its link ends.
    fn give_way(
        &mut self,
        rank: Rank,
        link: impl Future<Output = io::Result<Link>> + Send + 'static,
    ) {
        self.superiors.push(rank);
        let events = self.events.clone();
        tokio::spawn(async move {
            let listen = async {
                let link = link.await?;
                loop {
                    if link.receive().await?.0 == Message::Serving {
                        _ = events.send(Event::Serving(rank));
                    }
                }
            };
            let Err(error): io::Result<Infallible> = listen.await;
            if !has_hung_up(&error) {
                warn!("the hand-over to instance {} has failed: {error}", Id(rank.id));
            }
            _ = events.send(Event::Released(rank));
        });
    }

    fn rest(&mut self) {
        self.resting_until = Instant::now() + RETRY;
        self.inferiors.clear();
    }
}

fn has_hung_up(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

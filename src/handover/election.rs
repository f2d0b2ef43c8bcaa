//! Decides which instance on the node writes the rules. It owns no socket and reads no clock.
//!
//! An instance writes only after every other has granted its claim, and it stops writing before it
//! grants a claim itself. That alone keeps two from writing. [`Rank`] decides which one yields.
//! An instance that starts alone has no other to ask, and [writes at once](crate::state::lease::WriteLease::early_permit).

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::link::Rank;
use crate::state::lease::Role;

/// How long the other instances are left to write after this one has failed to take over.
pub(super) const RETRY: Duration = Duration::from_secs(5);
/// The wait before the next claim, when another instance has hung up during the last one.
const RECONNECT: Duration = Duration::from_millis(50);

/// One instance's part in the election. `L` is a connection to another instance.
///
/// Perform each [`poll_action`](Self::poll_action) in order, then run the [`task`](Self::task)
/// until it or something else gives an [`Input`], and pass that to [`handle`](Self::handle). Any
/// input cancels the task, so a claim that is under way is abandoned along with its grants.
pub(super) struct Election<L> {
    rank: Rank,
    role: Role,
    /// The instances to which this one has yielded. It makes no claim while one of them outranks it.
    yielded_to: Vec<Rank>,
    /// The instances that have yielded to this one. Closing a link makes its instance claim again.
    followers: Vec<Follower<L>>,
    /// After a failed take-over, this instance neither claims nor denies until then.
    retry_at: Option<Instant>,
    task: Task,
    actions: VecDeque<Action<L>>,
}

struct Follower<L> {
    link: L,
    /// Whether it has been told that the node is served.
    is_notified: bool,
}

/// How far this instance's sync thread has come.
#[derive(Clone, Copy)]
pub(super) struct SyncStatus {
    /// Every kind has been listed, so there are rules to write.
    pub(super) is_listed: bool,
    /// A sync has succeeded at some time.
    pub(super) has_written: bool,
}

pub(super) enum Input<L> {
    /// This instance has begun to shut down.
    ShuttingDown,
    /// Another instance asks this one to stop writing.
    Claimed(Rank, L),
    /// An instance to which this one has yielded says that the node is served.
    Serving(Rank),
    /// An instance to which this one has yielded has died, is shutting down, or has given up.
    Released(Rank),
    /// The wait of [`Task::AwaitLists`] or [`Task::Sleep`] is over.
    WaitEnded,
    /// No other instance is registered any longer.
    Alone,
    /// Every other instance has granted the claim, over these links.
    ClaimWon(Vec<L>),
    ClaimDenied(Rank, L),
    /// Another instance hung up during the claim.
    ClaimInterrupted,
    ClaimFailed,
    FirstSyncEnded {
        succeeded: bool,
    },
}

/// What the driver does while there is no other input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Task {
    Idle,
    /// Wait until every kind has been listed, and report [`Input::Alone`] meanwhile.
    AwaitLists,
    Sleep(Instant),
    /// Ask every other instance to stop writing.
    Claim(Rank),
    /// Wait for the end of the first sync since [`Action::StartWriting`].
    AwaitFirstSync,
}

#[derive(Debug, PartialEq)]
pub(super) enum Action<L> {
    StartWriting,
    /// Take this role. The next action must wait until the last write has ended.
    StopWriting(Role),
    /// Send the listening sockets and the grant to that instance, and then [`Self::Follow`] it.
    Grant(Rank, L),
    /// Refuse the claim, and name this instance's rank.
    Deny(Rank, L),
    /// Report [`Input::Serving`] and [`Input::Released`] for that instance.
    Follow(Rank, L),
    NotifyServing(L),
    Close(L),
    /// Open all ports, on inherited sockets where there are any.
    ServePorts,
    /// Accept again on the ports that are open, but open no new one.
    ResumePorts,
    /// Stop accepting, because another instance answers.
    PausePorts,
    /// The first sync has failed, so the inherited sockets will not be used.
    AbandonTakeOver,
}

impl<L: Clone> Election<L> {
    pub(super) fn new(rank: Rank) -> Self {
        Self {
            rank,
            role: Role::Undecided,
            yielded_to: Vec::new(),
            followers: Vec::new(),
            retry_at: None,
            task: Task::AwaitLists,
            actions: VecDeque::new(),
        }
    }

    pub(super) fn poll_action(&mut self) -> Option<Action<L>> {
        self.actions.pop_front()
    }

    pub(super) fn task(&self) -> Task {
        self.task
    }

    pub(super) fn is_shutting_down(&self) -> bool {
        !self.rank.staying
    }

    pub(super) fn handle(&mut self, input: Input<L>, sync: SyncStatus, now: Instant) {
        self.retry_at.take_if(|at| *at <= now);
        match input {
            Input::ShuttingDown => {
                self.rank.staying = false;
                self.release_followers();
            }
            Input::Claimed(rank, link) => self.answer_claim(rank, link, sync),
            Input::Serving(_) if self.role == Role::Writer => {}
            Input::Serving(rank) => {
                self.actions.push_back(Action::PausePorts);
                if rank > self.rank {
                    self.stop_writing(Role::Follower);
                }
            }
            Input::Released(rank) => {
                // An instance that has claimed twice is listed twice, once for each link.
                if let Some(index) = self.yielded_to.iter().position(|&it| it == rank) {
                    self.yielded_to.swap_remove(index);
                }
            }
            Input::WaitEnded => {}
            Input::Alone => self.actions.push_back(Action::ServePorts),
            Input::ClaimWon(links) => {
                let followers = links.into_iter().map(|link| Follower { link, is_notified: false });
                self.followers.extend(followers);
                self.role = Role::Writer;
                self.actions.push_back(Action::StartWriting);
            }
            Input::ClaimDenied(rank, link) => {
                self.yielded_to.push(rank);
                self.actions.push_back(Action::Follow(rank, link));
            }
            Input::ClaimInterrupted => return self.task = Task::Sleep(now + RECONNECT),
            Input::ClaimFailed => self.retry_later(now),
            Input::FirstSyncEnded { succeeded: true } => return self.task = self.serve(),
            Input::FirstSyncEnded { succeeded: false } => {
                self.actions.push_back(Action::AbandonTakeOver);
                self.stop_writing(Role::Undecided);
                self.retry_later(now);
            }
        }
        self.task = self.next_task(sync);
    }

    fn answer_claim(&mut self, rank: Rank, link: L, sync: SyncStatus) {
        let is_candidate = sync.is_listed && self.retry_at.is_none();
        if rank > self.rank || !is_candidate {
            // A follower passes `/healthz`, so the node must have rules by then.
            let has_rules = self.role == Role::Follower || sync.has_written;
            self.stop_writing(if has_rules { Role::Follower } else { Role::Undecided });
            self.yielded_to.push(rank);
            return self.actions.push_back(Action::Grant(rank, link));
        }
        self.actions.push_back(Action::Deny(self.rank, link.clone()));
        let is_notified = self.role == Role::Follower;
        if is_notified {
            self.actions.push_back(Action::NotifyServing(link.clone()));
        }
        self.followers.push(Follower { link, is_notified });
    }

    /// The next step towards being the writer.
    fn next_task(&mut self, sync: SyncStatus) -> Task {
        if self.yielded_to.iter().any(|&it| it > self.rank) {
            return Task::Idle;
        }
        match self.role {
            // The others answer the probes until this instance's answers are as good as theirs.
            Role::Writer if !sync.has_written && !self.followers.is_empty() => {
                return Task::AwaitFirstSync;
            }
            Role::Writer => return self.serve(),
            // The claim may have to wait for the API server, and probes must not.
            Role::Follower => self.actions.push_back(Action::ResumePorts),
            Role::Undecided => {}
        }
        match self.retry_at {
            _ if !sync.is_listed => Task::AwaitLists,
            Some(at) => Task::Sleep(at),
            None => Task::Claim(self.rank),
        }
    }

    fn serve(&mut self) -> Task {
        self.actions.push_back(Action::ServePorts);
        for follower in self.followers.iter_mut().filter(|it| !it.is_notified) {
            follower.is_notified = true;
            self.actions.push_back(Action::NotifyServing(follower.link.clone()));
        }
        Task::Idle
    }

    fn stop_writing(&mut self, role: Role) {
        self.role = role;
        self.actions.push_back(Action::StopWriting(role));
    }

    fn retry_later(&mut self, now: Instant) {
        self.retry_at = Some(now + RETRY);
        self.release_followers();
    }

    fn release_followers(&mut self) {
        self.actions.extend(self.followers.drain(..).map(|it| Action::Close(it.link)));
    }
}

#[cfg(test)]
mod tests;

use std::iter;

use super::Action::*;
use super::Input::*;
use super::*;

const OLDER: Rank = rank(1);
const OURS: Rank = rank(2);
const NEWER: Rank = rank(3);
const NEWEST: Rank = rank(4);

const fn rank(started: u64) -> Rank {
    Rank { staying: true, started, id: 0 }
}

/// An instance with the rank [`OURS`], on a made-up clock. Its links are names.
struct Instance {
    election: Election<&'static str>,
    sync: SyncStatus,
    now: Instant,
}

impl Instance {
    fn listing() -> Self {
        let sync = SyncStatus { is_listed: false, has_written: false };
        Self { election: Election::new(OURS), sync, now: Instant::now() }
    }

    fn claiming() -> Self {
        let mut this = Self::listing();
        this.sync.is_listed = true;
        this.expect(WaitEnded, [], Task::Claim(OURS));
        this
    }

    fn writing() -> Self {
        let mut this = Self::claiming();
        this.expect(ClaimWon(vec![]), [StartWriting, ServePorts], Task::Idle);
        this.sync.has_written = true;
        this
    }

    /// It has written, and has then granted the claim of [`NEWER`].
    fn handed_over() -> Self {
        let mut this = Self::writing();
        let actions = [StopWriting(Role::Follower), Grant(NEWER, "newer")];
        this.expect(Claimed(NEWER, "newer"), actions, Task::Idle);
        this
    }

    /// It has won against a predecessor, and has not synced yet.
    fn taking_over() -> Self {
        let mut this = Self::claiming();
        this.expect(ClaimWon(vec!["older"]), [StartWriting], Task::AwaitFirstSync);
        this
    }

    #[track_caller]
    fn expect<const N: usize>(
        &mut self,
        input: Input<&'static str>,
        actions: [Action<&'static str>; N],
        task: Task,
    ) {
        self.election.handle(input, self.sync, self.now);
        assert_eq!(Vec::from_iter(iter::from_fn(|| self.election.poll_action())), actions);
        assert_eq!(self.election.task(), task);
    }
}

#[test]
fn an_instance_that_is_left_alone_while_it_lists_opens_its_ports_but_does_not_claim() {
    Instance::listing().expect(Alone, [ServePorts], Task::AwaitLists);
}

#[test]
fn a_successor_takes_the_ports_only_after_its_first_sync() {
    let input = FirstSyncEnded { succeeded: true };
    Instance::taking_over().expect(input, [ServePorts, NotifyServing("older")], Task::Idle);
}

#[test]
fn a_predecessor_answers_probes_until_its_successor_serves() {
    let actions = [PausePorts, StopWriting(Role::Follower)];
    Instance::handed_over().expect(Serving(NEWER), actions, Task::Idle);
}

#[test]
fn a_successor_whose_first_sync_fails_yields_until_its_retry() {
    let mut this = Instance::taking_over();
    let retry = Task::Sleep(this.now + RETRY);
    let actions = [AbandonTakeOver, StopWriting(Role::Undecided), Close("older")];
    this.expect(FirstSyncEnded { succeeded: false }, actions, retry);
    let actions = [StopWriting(Role::Undecided), Grant(OLDER, "again")];
    this.expect(Claimed(OLDER, "again"), actions, retry);
    this.expect(Serving(OLDER), [PausePorts], retry);
    this.now += RETRY;
    this.expect(WaitEnded, [], Task::Claim(OURS));
}

#[test]
fn a_predecessor_resumes_when_its_successor_dies() {
    let mut this = Instance::handed_over();
    this.expect(Released(NEWER), [ResumePorts], Task::Claim(OURS));
    this.expect(ClaimWon(vec![]), [StartWriting, ServePorts], Task::Idle);
}

#[test]
fn an_instance_that_has_written_before_serves_without_waiting_for_a_sync() {
    let mut this = Instance::handed_over();
    this.expect(Released(NEWER), [ResumePorts], Task::Claim(OURS));
    let actions = [StartWriting, ServePorts, NotifyServing("newer")];
    this.expect(ClaimWon(vec!["newer"]), actions, Task::Idle);
}

#[test]
fn of_two_claims_at_once_the_higher_rank_wins() {
    let actions = [StopWriting(Role::Undecided), Grant(NEWER, "newer")];
    Instance::claiming().expect(Claimed(NEWER, "newer"), actions, Task::Idle);
    Instance::claiming().expect(Claimed(OLDER, "older"), [Deny(OURS, "older")], Task::Claim(OURS));
}

#[test]
fn a_denied_instance_becomes_a_follower_once_the_node_is_served() {
    let mut this = Instance::claiming();
    this.expect(ClaimDenied(NEWER, "newer"), [Follow(NEWER, "newer")], Task::Idle);
    this.expect(Serving(NEWER), [PausePorts, StopWriting(Role::Follower)], Task::Idle);
    // It has never written, but the node has rules, so it stays a follower.
    let actions = [StopWriting(Role::Follower), Grant(NEWEST, "newest")];
    this.expect(Claimed(NEWEST, "newest"), actions, Task::Idle);
}

#[test]
fn an_instance_that_is_still_listing_grants_any_claim_and_makes_its_own_later() {
    let mut this = Instance::listing();
    let actions = [StopWriting(Role::Undecided), Grant(OLDER, "older")];
    this.expect(Claimed(OLDER, "older"), actions, Task::AwaitLists);
    this.sync.is_listed = true;
    this.expect(WaitEnded, [], Task::Claim(OURS));
}

#[test]
fn a_writer_and_a_follower_both_tell_a_denied_instance_that_the_node_is_served() {
    let actions = [Deny(OURS, "older"), ServePorts, NotifyServing("older")];
    Instance::writing().expect(Claimed(OLDER, "older"), actions, Task::Idle);
    let actions = [Deny(OURS, "older"), NotifyServing("older")];
    Instance::handed_over().expect(Claimed(OLDER, "older"), actions, Task::Idle);
}

#[test]
fn a_writer_ignores_a_late_report_that_another_serves() {
    Instance::writing().expect(Serving(OLDER), [ServePorts], Task::Idle);
}

#[test]
fn no_claim_is_made_until_every_higher_instance_has_gone() {
    let mut this = Instance::handed_over();
    for rank in [NEWEST, NEWER] {
        let actions = [StopWriting(Role::Follower), Grant(rank, "link")];
        this.expect(Claimed(rank, "link"), actions, Task::Idle);
    }
    this.expect(Released(NEWEST), [], Task::Idle);
    this.expect(Released(NEWER), [], Task::Idle);
    this.expect(Released(NEWER), [ResumePorts], Task::Claim(OURS));
}

#[test]
fn a_writer_that_shuts_down_writes_until_an_older_instance_claims() {
    let mut this = Instance::taking_over();
    this.sync.has_written = true;
    this.expect(ShuttingDown, [Close("older"), ServePorts], Task::Idle);
    let actions = [StopWriting(Role::Follower), Grant(OLDER, "again")];
    this.expect(Claimed(OLDER, "again"), actions, Task::Idle);
}

#[test]
fn a_failed_claim_releases_the_followers_and_an_interrupted_one_keeps_them() {
    let mut this = Instance::claiming();
    this.expect(Claimed(OLDER, "older"), [Deny(OURS, "older")], Task::Claim(OURS));
    this.expect(ClaimInterrupted, [], Task::Sleep(this.now + RECONNECT));
    this.expect(WaitEnded, [], Task::Claim(OURS));
    this.expect(ClaimFailed, [Close("older")], Task::Sleep(this.now + RETRY));
}

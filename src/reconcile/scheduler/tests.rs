use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Each sync takes this many milliseconds.
const SYNC: u64 = 3;

/// Runs the loop on a made-up clock, with changes at these times, and returns when each sync began.
/// The first `failures` of them fail.
fn syncs(min_period: u64, changes: &[u64], failures: usize) -> Vec<u64> {
    let start = Instant::now();
    let mut scheduler = SyncScheduler::new(Duration::from_millis(min_period));
    let (mut now, mut waiting, mut began) = (0, changes, Vec::new());
    loop {
        let at = |millis| start + Duration::from_millis(millis);
        match (scheduler.next(at(now), false), waiting.first()) {
            (Next::Sync, _) => {
                waiting = &waiting[waiting.partition_point(|&time| time <= now)..];
                began.push(now);
                now += SYNC;
                scheduler.synced(at(now), began.len() > failures);
            }
            (Next::Hold(until), _) => now = (until - start).as_millis() as u64,
            (Next::AwaitChange(None), Some(&time)) => {
                now = now.max(time);
                scheduler.changed();
            }
            (Next::AwaitChange(None), None) => return began,
            (other, _) => panic!("{other:?} without garbage"),
        }
    }
}

#[test]
fn a_change_after_a_quiet_spell_is_written_at_once() {
    assert_eq!(syncs(1000, &[0, 1003, 9000], 0), [0, 1003, 9000]);
}

#[test]
fn changes_merge_until_the_period_has_passed_since_the_last_sync_ended() {
    assert_eq!(syncs(1000, &[0, 1, 500, 1002, 1004], 0), [0, 1003, 2006]);
}

#[test]
fn a_period_of_zero_holds_nothing() {
    assert_eq!(syncs(0, &[0, 1, 2, 7], 0), [0, 3, 7]);
}

#[test]
fn failures_back_off_up_to_a_cap_and_a_success_ends_that() {
    let began = syncs(10, &[0, 50, 40_000, 40_001], 9);
    let waits = Vec::from_iter(began.windows(2).map(|pair| pair[1] - pair[0] - SYNC));
    assert_eq!(waits[..9], [100, 200, 400, 800, 1600, 3200, 6400, 10_000, 10_000]);
    assert_eq!(began[10..], [40_000, 40_013]);
}

#[test]
fn a_retry_keeps_the_period_too() {
    assert_eq!(syncs(1000, &[0], 1), [0, 1003]);
}

#[test]
fn garbage_waits_and_holds_up_no_sync() {
    let start = Instant::now();
    let due = start + GARBAGE_PERIOD;
    let mut scheduler = SyncScheduler::new(Duration::ZERO);
    assert_eq!(scheduler.next(start, true), Next::AwaitChange(Some(due)));
    scheduler.changed();
    assert_eq!(scheduler.next(due, true), Next::Sync);
    scheduler.synced(due, true);
    assert_eq!(scheduler.next(due, true), Next::CollectGarbage);
    assert_eq!(scheduler.next(due, false), Next::AwaitChange(None));
}

#[test]
fn a_failed_collection_is_retried_ever_later() {
    let (mut scheduler, now) = (SyncScheduler::new(Duration::ZERO), Instant::now());
    for seconds in [1, 2, 4] {
        scheduler.collected(now, false);
        let due = now + Duration::from_secs(seconds);
        assert_eq!(scheduler.next(now, true), Next::AwaitChange(Some(due)));
        assert_eq!(scheduler.next(due, true), Next::CollectGarbage);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_period_is_kept_and_no_change_waits_longer(
        period in 0..50_u64,
        changes in prop::collection::btree_set(0..300_u64, 1..40),
    ) {
        let changes = Vec::from_iter(changes);
        let began = syncs(period, &changes, 0);
        prop_assert!(began.windows(2).all(|pair| pair[1] >= pair[0] + SYNC + period));
        for change in changes {
            prop_assert!(began.iter().any(|at| (change..=change + SYNC + period).contains(at)));
        }
    }
}

use super::*;

/// Each delay of an outage, with the time at which it starts.
fn outage(seed: u64) -> Vec<(Duration, Duration)> {
    let mut delays = RetryDelays::new(fastrand::Rng::with_seed(seed));
    let mut now = Duration::ZERO;
    let step = |_| {
        let delay = delays.after_failure(now, None);
        now += delay;
        (now - delay, delay)
    };
    (0..40).map(step).collect()
}

#[test]
fn delays_grow_but_stay_short_in_a_short_outage() {
    for seed in 0..100 {
        let delays = outage(seed);
        assert!(delays[0].1 <= FIRST_DELAY);
        assert!(delays[..5].is_sorted_by_key(|(_, delay)| delay));
        for &(start, delay) in &delays {
            assert!(delay.as_secs_f64() <= if start.as_secs() < 30 { 3.0 } else { 30.0 });
        }
        assert!(delays[39].1.as_secs() >= 15);
    }
}

#[test]
fn nodes_do_not_retry_in_step() {
    assert_ne!(outage(1), outage(2));
}

#[test]
fn retry_after_is_honoured_up_to_half_the_cap() {
    for (outage, asked, least, most) in
        [(0, 1, 1.0, 2.0), (0, u64::MAX, 1.5, 3.0), (30, 8, 8.0, 16.0), (30, 60, 15.0, 30.0)]
    {
        for seed in 0..100 {
            let mut delays = RetryDelays::new(fastrand::Rng::with_seed(seed));
            let delay =
                delays.after_failure(Duration::from_secs(outage), Some(Duration::from_secs(asked)));
            assert!((least..=most).contains(&delay.as_secs_f64()), "{asked}: {delay:?}");
        }
    }
}

#[test]
fn a_relist_adds_little_to_the_last_delay_but_cannot_spin() {
    let mut delays = RetryDelays::new(fastrand::Rng::with_seed(1));
    let last = (0..20).map(|_| delays.after_failure(SHORT_OUTAGE / 2, None)).max().unwrap();
    let quick_retries = Vec::from_iter((0..20).filter_map(|_| delays.quick_retry()));
    assert_eq!(quick_retries.len(), 2);
    assert!(last + quick_retries.iter().sum() < Duration::from_secs(4));
}

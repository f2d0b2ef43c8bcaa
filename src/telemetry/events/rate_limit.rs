//! One Event about a subject in each interval, in bounded memory.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(10 * 60);
/// Also the most Events that one node sends in an interval.
const SUBJECTS: usize = 2048;

#[derive(Default)]
pub(super) struct RateLimit {
    recent: HashSet<u64>,
    by_age: VecDeque<(Instant, u64)>,
}

impl RateLimit {
    pub(super) fn admits(&mut self, subject: u64, now: Instant) -> bool {
        while let Some((_, old)) = self.by_age.pop_front_if(|(time, _)| *time + INTERVAL <= now) {
            self.recent.remove(&old);
        }
        let admitted = self.recent.len() < SUBJECTS && self.recent.insert(subject);
        if admitted {
            self.by_age.push_back((now, subject));
        }
        admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_and_floods_wait_for_the_interval() {
        let (mut limit, start) = (RateLimit::default(), Instant::now());
        assert!(limit.admits(0, start));
        assert!(!limit.admits(0, start + INTERVAL / 2));
        let flood = (1..10_000).filter(|&subject| limit.admits(subject, start + INTERVAL / 2));
        assert_eq!(flood.count(), SUBJECTS - 1);
        assert!(limit.admits(0, start + INTERVAL));
        assert!(!limit.admits(1, start + INTERVAL));
    }
}

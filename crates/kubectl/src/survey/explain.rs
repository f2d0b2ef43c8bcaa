//! Compares the nodes' answers to `explain`.

use std::collections::BTreeSet;

use jiff::Timestamp;
use sluice_status::explain::{Explanation, Verdict};

use super::Answer;
use super::status::forget_times;
use crate::words::{Predicate, list};

impl Answer for Explanation {
    fn comparable(mut self) -> Self {
        for route in self.frontends.iter_mut().flat_map(|it| &mut it.routes) {
            // The words may differ between versions, and only restate the rest.
            route.reason.clear();
            route.endpoints.sort_by_key(|it| it.address);
            for endpoint in &mut route.endpoints {
                endpoint.reason.clear();
                endpoint.ejection.iter_mut().for_each(forget_times);
            }
        }
        self
    }

    fn remarks(&self, _: Timestamp) -> Vec<Predicate> {
        let routes = || self.frontends.iter().flat_map(|it| &it.routes);
        let ejected = routes().flat_map(|it| &it.endpoints).filter(|it| it.ejection.is_some());
        let ejected = Vec::from_iter(BTreeSet::from_iter(ejected.map(|it| it.address.ip())));
        let forwards = routes().any(|it| it.verdict == Verdict::Forward);
        let remarks = [
            self.frontends.is_empty().then(|| Predicate::has("no such frontend")),
            (!self.frontends.is_empty() && !forwards)
                .then(|| Predicate::new("forwards", "forward", "no connection")),
            self.outdated.then(|| Predicate::has("outdated rules")),
            (!ejected.is_empty()).then(|| Predicate::has(format!("ejected {}", list(&ejected)))),
        ];
        remarks.into_iter().flatten().collect()
    }

    fn is_bad(&self, _: Timestamp) -> bool {
        self.frontends.is_empty() || self.outdated
    }
}

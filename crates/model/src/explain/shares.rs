//! Says how large an endpoint's share is, and why.

use std::collections::HashMap;

use crate::balancing::basis_points;
use crate::{Backend, Candidate, Distribution, PortPlan, Weighting};

/// Rounded to four decimals.
pub(super) fn percentages(distribution: &Distribution) -> HashMap<Backend, f64> {
    let rounded = distribution.shares().into_iter().map(|share| (share * 1e6).round() / 1e4);
    distribution.backends().iter().copied().zip(rounded).collect()
}

/// Continues the reason why `candidate` is in use.
pub(super) fn describe(port: &PortPlan, candidate: &Candidate) -> String {
    let Weighting { tenths, weight, .. } = candidate.weighting;
    let parts = [
        (!port.split().is_empty()).then(|| group(port, candidate)),
        (weight != 1).then(|| format!("sluice/weight is {weight}")),
        (tenths < Weighting::FULL).then(|| format!("in slow start, at {tenths}0% of a full share")),
        port.is_weightless(candidate).then(|| "used because no other endpoint can be".into()),
    ];
    parts.into_iter().flatten().map(|part| format!("; {part}")).collect()
}

/// Why a selected endpoint that is not ejected has no share.
pub(super) fn why_weightless(port: &PortPlan, candidate: &Candidate) -> String {
    match candidate.weighting.weight {
        0 => "sluice/weight is 0".into(),
        _ => group(port, candidate),
    }
}

fn group(port: &PortPlan, candidate: &Candidate) -> String {
    let group = candidate.weighting.group;
    let percent = f64::from(basis_points(port.split(), group)) / 100.0;
    match port.split().get(usize::from(group)) {
        Some(it) => format!("sluice/split gives {percent}% to {}*", it.prefix),
        None => format!("sluice/split leaves {percent}% to the other pods"),
    }
}

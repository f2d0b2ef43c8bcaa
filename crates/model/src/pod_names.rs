//! The names of the pods in a slice.
//!
//! A Service can gain `sluice/split` at any time, so every slice keeps them. They differ only in
//! their last letters, and each is stored as its difference from the one before.

use crate::SplitGroup;

/// For each endpoint: how many bytes it shares with the name before, how many follow, and those.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodNames(Box<[u8]>);

impl PodNames {
    /// One name for each endpoint, which is empty if it has no pod.
    pub fn new<'a>(names: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let (mut bytes, mut previous) = (Vec::new(), &[][..]);
        for name in names {
            // No pod has so long a name, and no group so long a prefix.
            let name = &name[..name.len().min(u8::MAX.into())];
            let shared = name.iter().zip(previous).take_while(|(a, b)| a == b).count();
            bytes.extend([shared as u8, (name.len() - shared) as u8]);
            bytes.extend(&name[shared..]);
            previous = name;
        }
        Self(bytes.into())
    }

    /// The [group](crate::Weighting::group) of each endpoint. It never ends.
    pub(crate) fn groups<'a>(&'a self, split: &'a [SplitGroup]) -> impl Iterator<Item = u8> + 'a {
        let mut rest = if split.is_empty() { &[] } else { &*self.0 };
        let mut name = Vec::new();
        std::iter::repeat_with(move || {
            let mut group = None;
            if let [shared, length, after @ ..] = rest {
                let (suffix, after) = after.split_at(usize::from(*length));
                name.truncate(usize::from(*shared));
                name.extend(suffix);
                rest = after;
                group = split.iter().position(|it| name.starts_with(it.prefix.as_bytes()));
            }
            group.unwrap_or(split.len()) as u8
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pod_is_in_the_first_group_that_matches() {
        let long = "web-canary-".repeat(40);
        let names = ["web-1", "web-canary-b-1", "web-canary-2", "", "web-can", &long];
        let split = ["web-canary-b-", "web-canary-"]
            .map(|prefix| SplitGroup { prefix: prefix.into(), basis_points: 1 });
        let names = PodNames::new(names.map(str::as_bytes));
        assert_eq!(Vec::from_iter(names.groups(&split).take(7)), [2, 0, 1, 2, 2, 1, 2]);
    }
}

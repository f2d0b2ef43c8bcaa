//! Assigns the [numbers](crate::layout::dispatch) of chains and Service ports.
//!
//! A number is a hash of the name, so that it is the same on every node and in every process. Only
//! where two hashes collide does it depend on history, and then the kernel's table tells it.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroU32;

use sluice_model::jhash;
use sluice_netfilter::nft::{Element, Name, Value};

use crate::layout::dispatch::NumberKind;
use crate::layout::key::Packer;
use crate::layout::pin::{MODULUS, SEED};

/// A number that lies so close behind a name's hash was given to that name after a collision.
const NEAR: usize = 8;

/// The numbers of one kind.
#[derive(Clone, Debug, Default)]
pub(crate) struct Numbers {
    /// Each name's number, and how many frontends use it.
    assigned: HashMap<Name, (NonZeroU32, u32)>,
    in_use: HashSet<NonZeroU32>,
    /// The numbers that the kernel's table had. They go only to the names that had them.
    pub(super) reserved: HashSet<NonZeroU32>,
}

impl Numbers {
    pub(super) fn contains(&self, name: &str) -> bool {
        self.assigned.contains_key(name)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (NonZeroU32, &Name)> {
        self.assigned.iter().map(|(name, (number, _))| (*number, name))
    }

    /// Adds a user of `name`, and returns its number and whether that is new. `found` is the number
    /// that it seems to have in the kernel.
    pub(super) fn acquire(&mut self, name: Name, found: Option<u32>) -> (NonZeroU32, bool) {
        if let Some((number, users)) = self.assigned.get_mut(&name) {
            *users += 1;
            return (*number, false);
        }
        let free = || candidates(&name).filter(|it| !self.in_use.contains(it));
        let number = (free().take(NEAR).find(|it| Some(it.get()) == found))
            .or_else(|| free().find(|it| !self.reserved.contains(it)))
            .expect("there are fewer names than numbers");
        self.in_use.insert(number);
        self.assigned.insert(name, (number, 1));
        (number, true)
    }

    /// Adds a user that never goes.
    pub(super) fn hold(&mut self, name: Name, number: NonZeroU32) {
        self.in_use.insert(number);
        self.assigned.entry(name).or_insert((number, 0)).1 += 1;
    }

    /// Removes a user of `name`, and returns its number if that was the last.
    pub(super) fn release(&mut self, name: &str) -> Option<NonZeroU32> {
        let (number, users) = self.assigned.get_mut(name)?;
        *users -= 1;
        let number = (*users == 0).then_some(*number)?;
        self.assigned.remove(name);
        self.in_use.remove(&number);
        Some(number)
    }
}

/// The element that leads from `number` to the chain `name`, if numbers of this kind name chains.
pub(crate) fn element(kind: NumberKind, number: u32, name: Name) -> Option<Element> {
    let (key, value) = (Packer::default().number(number).0, Value::Verdict(kind.verdict(name)?));
    Some(Element { key, value, ..Element::default() })
}

fn candidates(name: &str) -> impl Iterator<Item = NonZeroU32> + use<> {
    (jhash(name.as_bytes(), SEED) % MODULUS..).filter_map(NonZeroU32::new)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_whose_hashes_collide_keep_their_numbers_in_any_order() {
        let mut seen = HashMap::new();
        let mut names = (0..).map(|it| Name::from(format!("shop/web-{it}/tcp/80")));
        let collide =
            |name: Name| Some([seen.insert(candidates(&name).next(), name.clone())?, name]);
        let [first, second] = names.find_map(collide).unwrap();

        let mut before = Numbers::default();
        let [one, other] = [&first, &second].map(|it| before.acquire(it.clone(), None).0);
        assert_ne!(one, other);

        let mut after = Numbers { reserved: [one, other].into(), ..Numbers::default() };
        assert_eq!(after.acquire(second, Some(other.get())), (other, true));
        assert_eq!(after.acquire(first, Some(one.get())), (one, true));
        let (stranger, _) = after.acquire("shop/api/tcp/80".into(), Some(one.get()));
        assert!(![one, other].contains(&stranger));
    }
}

//! A frontend's endpoints fill numbered slots, from which the rules draw at random.

/// The power of two below which slots are drawn. Each class needs chains of its own, so classes
/// are coarse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SizeClass(u32);

impl SizeClass {
    /// With this minimum, a Service of one to four replicas keeps its class during a rollout.
    const SMALLEST: u32 = 4;
    /// More than half of the slots are full, so all these tries miss less than once in 4,096.
    const TRIES: usize = 12;

    /// `None` if there are no endpoints.
    pub(crate) fn of(endpoints: usize) -> Option<Self> {
        (endpoints > 0).then(|| Self((endpoints as u32).next_power_of_two().max(Self::SMALLEST)))
    }

    /// The classes for up to 32,768 endpoints.
    pub(crate) fn usual() -> impl Iterator<Item = Self> {
        (Self::SMALLEST.ilog2()..=15).map(|power| Self(1 << power))
    }

    pub(crate) fn size(self) -> u32 {
        self.0
    }

    /// The moduli to draw with, until a draw finds an endpoint.
    ///
    /// A commit may have emptied slots since the packet read its class. Slot 0 is always full, but
    /// a look-up can miss an element at the moment it is replaced, so it is tried twice.
    pub(crate) fn draws(self) -> impl Iterator<Item = u32> {
        std::iter::repeat_n(self.0, Self::TRIES).chain([self.0 / 2, 1, 1])
    }
}

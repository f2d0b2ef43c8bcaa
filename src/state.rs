//! What the stages of the daemon share: the objects, the committed state and the right to write.

pub(crate) mod committed;
pub(crate) mod lease;
pub(crate) mod progress;
pub(crate) mod store;

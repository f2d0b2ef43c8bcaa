//! The allocator. That of musl takes a fifth of the CPU time of a change, and that of glibc keeps
//! the peak of a start for ever.

use mimalloc::{MiMalloc, sys};

#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

/// Work on fewer objects than this leaves too little to be worth a walk through the heap.
const MANY_OBJECTS: usize = 1000;

/// Has freed pages given back at once. Otherwise that waits for a later allocation, which an idle
/// daemon never makes.
pub(crate) fn configure() {
    mimalloc::option_set(sys::mi_option_purge_delay, 0);
}

/// Call it on the thread whose work on so many objects has ended.
pub(crate) fn release_after(objects: usize) {
    if objects >= MANY_OBJECTS {
        mimalloc::collect(true);
    }
}

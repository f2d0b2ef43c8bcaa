//! Gives freed memory back to the system. Left alone, glibc keeps the peak of a start for ever.

/// Work on fewer objects than this leaves too little to be worth a walk through the heap.
const MANY_OBJECTS: usize = 1000;

/// Call it before any thread starts.
#[allow(unsafe_code)]
pub(crate) fn configure() {
    // Setting the threshold keeps it from rising, so large blocks stay mappings of their own. With
    // one arena, what one thread frees another can use.
    // SAFETY: these calls take no pointers, and no other thread is allocating.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 256 << 10);
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
    }
}

/// Call it when work on so many objects has ended.
#[allow(unsafe_code)]
pub(crate) fn release_after(objects: usize) {
    if objects >= MANY_OBJECTS {
        // SAFETY: the call takes no pointer, and locks the heap itself.
        #[cfg(target_env = "gnu")]
        unsafe {
            nix::libc::malloc_trim(0);
        }
    }
}

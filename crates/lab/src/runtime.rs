//! The lab's tokio runtime.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

/// Drives backends and netlink sockets. A socket stays in the namespace where it was made, so
/// these threads serve every host.
pub(crate) fn runtime() -> &'static Runtime {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(2).enable_all().build().expect("start the lab's runtime")
    });
    &RUNTIME
}

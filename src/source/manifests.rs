//! Objects from manifests: files, folders and standard input.
//!
//! `inputs` finds the files, `parse` and `yaml` read them, `catalog` settles which file's version
//! of an object counts, and `follower` looks again at each edit.

mod catalog;
mod follower;
mod inputs;
mod parse;
mod yaml;

use std::convert::Infallible;
use std::path::PathBuf;
use std::thread;

use anyhow::Context;
use tokio::sync::oneshot;

use self::catalog::Catalog;
use self::follower::Follower;
use self::inputs::Inputs;
use crate::state::store::StoreWriter;

pub(crate) struct ManifestSource {
    inputs: Inputs,
    node_name: String,
}

impl ManifestSource {
    pub(super) fn new(paths: &[PathBuf], node_name: &str) -> anyhow::Result<Self> {
        Ok(Self { inputs: Inputs::new(paths)?, node_name: node_name.to_owned() })
    }

    pub(super) async fn read_once(self, store: StoreWriter) -> anyhow::Result<()> {
        on_own_thread(move |_| {
            let scan = self.inputs.scan();
            if let Some((_, error)) = scan.failures.into_iter().next() {
                return Err(error);
            }
            let mut catalog = Catalog::default();
            for origin in self.inputs.streams().chain(scan.files.into_keys()) {
                catalog.replace(&origin, parse::read(&origin.path, &self.node_name)?);
            }
            catalog.publish(&store);
            Ok(())
        })
        .await
    }

    pub(super) async fn follow(self, store: StoreWriter) -> anyhow::Result<Infallible> {
        on_own_thread(move |abandoned| {
            let mut follower = Follower::start(self, store)?;
            while !abandoned() {
                follower.wait()?;
                follower.refresh()?;
            }
            anyhow::bail!("nobody needs the manifests any longer")
        })
        .await
    }
}

/// Runs `work`, which can ask whether its caller has gone. The runtime waits for its own blocking
/// threads when it shuts down, and a read of standard input may never end.
async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce(&dyn Fn() -> bool) -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let (sender, outcome) = oneshot::channel();
    let thread = thread::Builder::new().name("manifests".into());
    let started = thread.spawn(move || {
        let result = work(&|| sender.is_closed());
        drop(sender.send(result));
    });
    started.context("cannot start a thread to read the manifests")?;
    outcome.await.context("the thread that reads the manifests has crashed")?
}

//! Follows the `--config` file, on a thread of its own.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{env, fs, mem, thread};

use anyhow::{Context, bail};
use sluice_config::Settings;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tracing::{error, info, warn};

use super::{Configuration, read};
use crate::node::sysctl;
use crate::source::Source;
use crate::source::file_watch::{FileWatch, RESCAN, SETTLE, places_of};
use crate::state::store::SyncWaker;
use crate::telemetry::logging;

/// Publishes the settings in force, starting with `settings`, and asks for a sync at each change.
pub(crate) fn follow(
    configuration: Configuration,
    settings: Settings,
    waker: SyncWaker,
) -> anyhow::Result<watch::Receiver<Arc<Settings>>> {
    let (in_force, receiver) = watch::channel(Arc::new(settings));
    // A pipe can be read only once.
    if let Some(path) = configuration.arguments.config().filter(|path| path.is_file()) {
        let (path, runtime) = (path.to_owned(), Handle::current());
        let reloader = Reloader { configuration, path, in_force, waker, runtime, missing: false };
        let thread = thread::Builder::new().name("config".into());
        thread.spawn(|| reloader.run()).context("cannot start a thread")?;
    }
    Ok(receiver)
}

struct Reloader {
    configuration: Configuration,
    path: PathBuf,
    in_force: watch::Sender<Arc<Settings>>,
    waker: SyncWaker,
    runtime: Handle,
    /// The file cannot be read, and that has been reported.
    missing: bool,
}

impl Reloader {
    fn run(mut self) {
        if let Err(error) = self.follow_edits() {
            warn!("{error:#}. --config is read every {RESCAN:?} instead");
        }
        while !self.in_force.is_closed() {
            thread::sleep(RESCAN);
            if let Some(content) = self.read_if_changed() {
                self.take(content);
            }
        }
    }

    fn follow_edits(&mut self) -> anyhow::Result<()> {
        let mut files = FileWatch::new()?;
        while !self.in_force.is_closed() {
            let real_path = fs::canonicalize(&self.path).unwrap_or_default();
            let folder = real_path.parent().map(Path::to_owned);
            files.watch(&BTreeSet::from_iter(places_of(&self.path).chain(folder)));
            files.drain()?;
            files.take_written();
            let content = self.read_if_changed();
            files.drain()?;
            // The first half of a file may well be valid.
            let disturbed = files.is_open(&real_path) || files.was_written(&real_path);
            if let Some(content) = content.filter(|_| !disturbed) {
                self.take(content);
            }
            files.wait(RESCAN)?;
        }
        Ok(())
    }

    /// The file's content, if that is new and holds still.
    fn read_if_changed(&mut self) -> Option<anyhow::Result<Vec<u8>>> {
        let first = read(&self.path).ok();
        self.missing &= first.is_none();
        if self.missing || first == self.configuration.content {
            return None;
        }
        thread::sleep(SETTLE);
        Some(read(&self.path)).filter(|second| second.as_ref().ok() == first.as_ref())
    }

    fn take(&mut self, content: anyhow::Result<Vec<u8>>) {
        self.missing = content.is_err();
        if let Err(error) = content.and_then(|content| self.apply(content)) {
            error!("{error:#}. The old settings stay in force");
        }
    }

    fn apply(&mut self, content: Vec<u8>) -> anyhow::Result<()> {
        self.configuration.content = Some(content);
        let (new, remarks) = self.configuration.settings()?;
        self.configuration.report(remarks);
        let old = self.in_force.borrow().clone();
        if let Some(field) = needs_restart(&old, &new) {
            let context = || format!("--config {}: {field} has changed", self.path.display());
            return self.restart(&new, field).with_context(context);
        }
        logging::set_verbosity(new.verbosity);
        if new.oom_score_adj != old.oom_score_adj {
            sysctl::adjust_oom_score(new.oom_score_adj);
        }
        let changed = *old != new;
        self.in_force.send_if_modified(|it| *mem::replace(it, Arc::new(new)) != **it);
        if changed {
            self.waker.wake();
        }
        info!(changed, "reloaded {}", self.path.display());
        Ok(())
    }

    /// Starts afresh in this process, so that the container stays up. The rules stay throughout.
    /// Returns only an error.
    fn restart(&self, new: &Settings, field: &str) -> anyhow::Result<()> {
        let is_stream = |path: &PathBuf| path == "-" || !(path.is_file() || path.is_dir());
        if new.manifests.iter().any(is_stream) {
            bail!("that needs a restart, and -f cannot be read twice; restart sluice yourself");
        }
        // A kubeconfig that cannot be loaded would end the new process at once.
        self.runtime.block_on(Source::open(new))?;
        info!("restarting in place, as {field} has changed; the rules stay");
        let mut arguments = env::args_os();
        let mut command = Command::new(env::current_exe()?);
        command.arg0(arguments.next().unwrap_or_default()).args(arguments);
        Err(command.exec()).context("cannot restart")
    }
}

/// A field that differs and is read only at start.
fn needs_restart(old: &Settings, new: &Settings) -> Option<&'static str> {
    let fields = [
        (old.node_name != new.node_name, "hostnameOverride"),
        (old.kubeconfig != new.kubeconfig, "clientConnection.kubeconfig"),
        (old.healthz_address != new.healthz_address, "healthzBindAddress"),
        (old.metrics_address != new.metrics_address, "metricsBindAddress"),
        (old.bind_hard_fail != new.bind_hard_fail, "bindAddressHardFail"),
        (old.log_format != new.log_format, "logging.format"),
    ];
    fields.into_iter().find_map(|(differs, field)| differs.then_some(field))
}

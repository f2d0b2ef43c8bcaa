//! Follows the `--config` file, on a thread of its own.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::{env, fs, mem, thread};

use anyhow::{Context, bail};
use sluice_config::Settings;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tracing::{error, info, warn};

use super::{Configuration, unreadable};
use crate::node::sysctl;
use crate::source::Source;
use crate::source::files::{FileEvent, FileFollower, FileWatch, Paths, RESCAN};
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
        let reloader = Reloader { configuration, path, in_force, waker, runtime };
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
}

impl Reloader {
    fn run(mut self) {
        let Err(error) = FileWatch::new().and_then(|watch| self.follow_edits(watch)) else {
            return;
        };
        warn!("{error:#}. --config is checked every {RESCAN:?} instead");
        if let Err(error) = self.follow_edits(FileWatch::default()) {
            error!("{error:#}. Changes to --config need a restart from now on");
        }
    }

    fn follow_edits(&mut self, watch: FileWatch) -> anyhow::Result<()> {
        let mut files = FileFollower::new(Paths::file(&self.path), watch);
        while !self.in_force.is_closed() {
            for event in files.poll(|path| fs::read(path))? {
                let outcome = match event {
                    FileEvent::Read(_, content) => self.apply(content),
                    FileEvent::Unreadable(error) => Err(unreadable(&self.path, &error.cause)),
                    FileEvent::Removed(_) => Ok(()),
                };
                if let Err(error) = outcome {
                    error!("{error:#}. The old settings stay in force");
                }
            }
            files.wait()?;
        }
        Ok(())
    }

    fn apply(&mut self, content: Vec<u8>) -> anyhow::Result<()> {
        if self.configuration.content.as_ref() == Some(&content) {
            return Ok(());
        }
        self.configuration.content = Some(content);
        let (new, notices) = self.configuration.settings()?;
        self.configuration.report(notices);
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
        logging::flush();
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

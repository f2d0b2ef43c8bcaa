//! `sluice probe`: asks this container's daemon whether it is ready or live.

use anyhow::{Context, ensure};
use sluice_config::{Probe, Question};

use super::client::{find, get};
use super::output;

pub(crate) fn run(Probe { question, pid }: Probe) -> anyhow::Result<()> {
    let (path, quality) = match question {
        Question::Ready => ("/readyz", "ready"),
        Question::Live => ("/livez", "live"),
    };
    let (code, body) = get(find(pid)?, path).context("the daemon does not answer")?;
    output::print(format!("{}\n", body.trim_end()))?;
    ensure!(code == Some(200), "the daemon is not {quality}");
    Ok(())
}

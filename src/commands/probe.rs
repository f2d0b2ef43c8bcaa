//! `sluice probe`: asks this container's daemon whether it is ready or live.

use anyhow::ensure;
use http::StatusCode;
use sluice_config::{Probe, ProbeKind};

use super::{client, output};

pub(crate) async fn run(Probe { kind, pid }: Probe) -> anyhow::Result<()> {
    let (path, state) = match kind {
        ProbeKind::Ready => ("/readyz", "ready"),
        ProbeKind::Live => ("/livez", "live"),
    };
    let (code, body) = client::get(pid, path).await?;
    output::print(format!("{}\n", body.trim_end()))?;
    ensure!(code == StatusCode::OK, "the daemon is not {state}");
    Ok(())
}

//! Reads the objects once and plans them, for the commands that work without a daemon.

use sluice_config::Settings;
use sluice_model::{Changes, Planner, Problem};

use crate::source::Source;
use crate::state::store::Store;

/// Lists every object of `source`.
pub(super) async fn read(source: Source) -> anyhow::Result<Changes> {
    let store = Store::default();
    source.read_once(&store.writer()).await?;
    // These are ordered by object, while those of `take` are in the order of their arrival.
    let problems = store.reader().read(|cluster| cluster.problems().cloned().collect());
    Ok(Changes { problems, ..store.take() })
}

/// The plans that a daemon with these settings would start from.
pub(super) struct Planned {
    pub(super) planner: Planner,
    /// What is wrong with single objects.
    pub(super) problems: Vec<Problem>,
    /// The Services that have lost a frontend to another.
    pub(super) conflicts: Vec<Problem>,
}

pub(super) async fn plan(settings: &Settings) -> anyhow::Result<Planned> {
    let Changes { services, node, service_cidrs, problems, .. } =
        read(Source::open(settings).await?).await?;
    let (mut planner, mut conflicts) = (Planner::new(&settings.routing), Vec::new());
    planner.update(&settings.routing, node.as_ref(), &service_cidrs, services, &mut conflicts);
    Ok(Planned { planner, problems, conflicts })
}

//! The successor's side: asking every other instance to stop writing.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::time::Duration;

use sluice_model::Ramp;
use tokio::time::timeout;
use tracing::warn;

use super::ejections::Ejected;
use super::link::{Link, Message, PROTOCOL, Rank};
use super::ramps::Ramping;
use super::registry::{self, Group, Id};
use crate::state::progress::{Progress, Versions};

/// How long this instance may take to reach the resource versions of another.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(30);
const SLOW_ANSWER: Duration = Duration::from_secs(5);

pub(super) enum Outcome {
    /// Nobody else writes, and our view is no older than any that was written.
    Won { links: Vec<Link>, sockets: Vec<OwnedFd>, ejections: Vec<Ejected>, ramps: Vec<Ramp> },
    /// The instance with this rank has denied the claim.
    Lost(Rank, Link),
}

pub(super) async fn claim(rank: Rank, progress: &Progress) -> io::Result<Outcome> {
    let mut links = Vec::new();
    // No instance is asked to stop until all have answered and this one has caught up with them.
    for peer in others(Id(rank.id))? {
        let Some(link) = Link::connect(peer)? else { continue };
        match answer(peer, &link).await? {
            (Message::Hello { versions, .. }, _) => catch_up(progress, &versions).await?,
            (other, _) => return Err(unexpected(&other)),
        }
        links.push((peer, link));
    }
    let (mut granted, mut sockets, mut ejections) = (Vec::new(), Vec::new(), Vec::new());
    let mut ramps = Vec::new();
    for (peer, link) in links {
        link.send(&Message::Claim { protocol: PROTOCOL, rank }).await?;
        loop {
            match answer(peer, &link).await? {
                (Message::Sockets, more) => sockets.extend(more),
                (Message::Ramps { ramps: more }, _) => {
                    ramps.extend(more.into_iter().filter_map(Ramping::decode));
                }
                (Message::Granted { versions, ejections: more }, _) => {
                    ejections.extend(more);
                    break catch_up(progress, &versions).await?;
                }
                (Message::Denied { rank }, _) => return Ok(Outcome::Lost(rank, link)),
                (other, _) => return Err(unexpected(&other)),
            }
        }
        granted.push(link);
    }
    Ok(Outcome::Won { links: granted, sockets, ejections, ramps })
}

pub(super) fn others(own: Id) -> io::Result<Vec<Id>> {
    Ok(registry::members(Group::Daemons)?.into_iter().filter(|&it| it != own).collect())
}

/// Waits without a time limit, because a frozen instance may be in the middle of a sync and can
/// continue it at any moment.
async fn answer(peer: Id, link: &Link) -> io::Result<(Message, Vec<OwnedFd>)> {
    let mut answer = pin!(link.receive());
    if let Ok(answer) = timeout(SLOW_ANSWER, &mut answer).await {
        return answer;
    }
    warn!(
        "instance {peer} does not answer, and this one writes nothing until it does or ends; if \
         it is frozen, kill it (`ss -xlp src @sluice/{peer}/handover` names the process)"
    );
    answer.await
}

async fn catch_up(progress: &Progress, versions: &Versions) -> io::Result<()> {
    timeout(CATCH_UP_TIMEOUT, progress.catch_up(versions)).await.map_err(|_| {
        io::Error::other(
            "another instance has seen newer objects than the API server gives to this one",
        )
    })
}

fn unexpected(message: &Message) -> io::Error {
    io::Error::new(
        ErrorKind::InvalidData,
        format!("another instance sent an unexpected {message:?}"),
    )
}

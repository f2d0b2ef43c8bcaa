//! Connects to an endpoint, and turns to others if that fails.
//!
//! The relay connects to an endpoint's own address, so the kernel's rules for failover do not apply.

use std::io;
use std::iter::once;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use sluice_model::{Backend, Distribution};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

/// For all attempts together.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough for the first endpoint to answer a repeated SYN, so that one lost packet moves no pin.
const FIRST_DELAY: Duration = Duration::from_millis(1250);
const LATER_DELAY: Duration = Duration::from_millis(250);
const MOST_RETRIES: usize = 7;

/// Returns the endpoint that has accepted, with the connection.
pub(super) async fn connect(
    first: Backend,
    distribution: &Distribution,
) -> io::Result<(Backend, TcpStream)> {
    timeout(TIMEOUT, race(first, distribution)).await?
}

/// An attempt that gets no answer stays open beside the next, since its endpoint may only be slow.
async fn race(first: Backend, distribution: &Distribution) -> io::Result<(Backend, TcpStream)> {
    let attempt =
        |to: Backend| async move { Ok((to, TcpStream::connect((to.address, to.port)).await?)) };
    let mut attempts = FuturesUnordered::from_iter([attempt(first)]);
    let mut retries = once(first).flat_map(|it| retries(it, distribution));
    let mut delay = FIRST_DELAY;
    loop {
        let error = tokio::select! {
            Some(result) = attempts.next() => match result {
                Ok(connected) => return Ok(connected),
                Err(error) => Some(error),
            },
            () = sleep(delay) => None,
        };
        match (retries.next(), error) {
            (Some(next), _) => attempts.push(attempt(next)),
            (None, Some(error)) if attempts.is_empty() => return Err(error),
            (None, _) => {}
        }
        delay = LATER_DELAY;
    }
}

/// The endpoints to try after `failed`, in order. There are none if failover is off.
fn retries(failed: Backend, distribution: &Distribution) -> Vec<Backend> {
    let Some(next) = distribution.after(failed) else { return Vec::new() };
    let all = distribution.backends();
    let (before, after) = all.split_at(fastrand::usize(..all.len()));
    let others = after.iter().chain(before).copied().filter(|it| ![failed, next].contains(it));
    once(next).chain(others).take(MOST_RETRIES).collect()
}

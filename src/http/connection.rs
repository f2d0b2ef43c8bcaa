//! Serves the HTTP requests of one connection.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use ::http::header::{CONNECTION, HeaderValue};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::trace;

use super::pool::{Activity, ConnectionPermit};
use super::turns::Turns;
use super::{ConnectInfo, Handler};

/// A longer request head is answered with 431.
const HEAD_BYTES: usize = 16 * 1024;

/// How long a client may take.
#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    /// The time to send the whole head of its first request.
    pub(super) first_request: Duration,
    /// The time to read an answer and send the next head.
    pub(super) idle: Duration,
}

/// `idle` is above the usual pause between probes or scrapes, so that a connection is not closed
/// just as a request is sent on it.
pub(super) const TIMEOUTS: Timeouts =
    Timeouts { first_request: Duration::from_secs(10), idle: Duration::from_secs(150) };

/// Answers requests until the client closes or stalls, or the connection is evicted. After `closing`, the
/// request under way, or the first if none has come yet, is the last.
pub(super) async fn serve<H: Handler>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    info: ConnectInfo,
    handler: H,
    permit: ConnectionPermit,
    turns: Turns,
    closing: CancellationToken,
    timeouts: Timeouts,
) {
    // `None` until the first request.
    let (activity, mut activities) = watch::channel(None);
    let least = if handler.is_privileged(info) { Activity::Privileged } else { Activity::Idle };
    if least > Activity::Idle {
        permit.begin(least);
    }
    let begin = |next: Activity| {
        permit.begin(next.max(least));
        activity.send_replace(Some(next));
    };
    let service = service_fn(|request: hyper::Request<Incoming>| {
        let (begin, handler, closing, turns, permit) =
            (&begin, &handler, &closing, &turns, &permit);
        async move {
            // It counts as idle meanwhile, so that a flood is evicted before a new probe is.
            begin(Activity::Idle);
            tokio::select! {
                () = turns.wait() => {}
                // This is its last chance of an answer.
                () = permit.evicted() => {}
            }
            let request = request.into_parts().0;
            begin(if H::is_evicted_last(&request) { Activity::Held } else { Activity::Busy });
            let mut response = handler.answer(request, info).await;
            if closing.is_cancelled() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            begin(Activity::Idle);
            Ok::<_, Infallible>(response)
        }
    });
    let mut connection = pin!(
        http1::Builder::new()
            .max_header_size(HEAD_BYTES)
            .max_buf_size(2 * HEAD_BYTES)
            // The timeout below also covers a client that stalls in a body, or does not read.
            .header_read_timeout(None)
            .half_close(!H::CANCELS_ON_EOF)
            // As in Go's server, which existing probes were written against.
            .title_case_headers(true)
            .serve_connection(TokioIo::new(stream), service)
    );
    let mut keep_alive = true;
    loop {
        let current = *activities.borrow_and_update();
        let timeout = if current.is_some() { timeouts.idle } else { timeouts.first_request };
        tokio::select! {
            biased;
            result = &mut connection => {
                if let Err(error) = result {
                    trace!(peer = %info.peer, local = %info.local, "connection failed: {error}");
                }
                return;
            }
            () = permit.evicted() => return,
            () = closing.cancelled(), if keep_alive && current.is_some() => {
                keep_alive = false;
                connection.as_mut().graceful_shutdown();
            }
            _ = activities.changed() => {}
            () = sleep(timeout), if current.is_none_or(|it| it == Activity::Idle) => return,
        }
    }
}

#[cfg(test)]
mod tests;

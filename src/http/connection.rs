//! One connection, from its first byte to its end.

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

use super::pool::{Activity, Seat};
use super::{Ends, Handler};

/// A longer request head is answered with 431.
const HEAD_BYTES: usize = 16 * 1024;

/// How long a client may take.
#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    /// To send the whole head of its first request.
    pub(super) first_request: Duration,
    /// To read an answer and send the next head.
    pub(super) idle: Duration,
}

/// `idle` is above the usual pause between probes or scrapes, so that a close does not cross one.
pub(super) const TIMEOUTS: Timeouts =
    Timeouts { first_request: Duration::from_secs(10), idle: Duration::from_secs(150) };

/// Answers requests until the client closes or stalls, or the seat is needed. After `closing`, the
/// request under way, or the first if none has come yet, is the last.
pub(super) async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    ends: Ends,
    handler: impl Handler,
    seat: Seat,
    closing: CancellationToken,
    timeouts: Timeouts,
) {
    // `None` until the first request.
    let (activity, mut activities) = watch::channel(None);
    let begin = |next| {
        seat.begin(next);
        activity.send_replace(Some(next));
    };
    let service = service_fn(|request: hyper::Request<Incoming>| {
        let (begin, handler, closing) = (&begin, &handler, &closing);
        async move {
            begin(Activity::Busy);
            let mut response = handler.answer(request.into_parts().0, ends).await;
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
            // Ours below also covers a client that stalls in a body, or does not read.
            .header_read_timeout(None)
            // Both as in Go's server, against which probes have been written.
            .half_close(true)
            .title_case_headers(true)
            .serve_connection(TokioIo::new(stream), service)
    );
    let mut keep_alive = true;
    loop {
        let current = *activities.borrow_and_update();
        let patience = if current.is_some() { timeouts.idle } else { timeouts.first_request };
        tokio::select! {
            biased;
            result = &mut connection => {
                if let Err(error) = result {
                    trace!(peer = %ends.peer, local = %ends.local, "connection failed: {error}");
                }
                return;
            }
            () = seat.evicted() => return,
            () = closing.cancelled(), if keep_alive && current.is_some() => {
                keep_alive = false;
                connection.as_mut().graceful_shutdown();
            }
            _ = activities.changed() => {}
            () = sleep(patience), if current != Some(Activity::Busy) => return,
        }
    }
}

#[cfg(test)]
mod tests;

//! Asks another sluice.

use std::net::SocketAddr;
use std::time::Duration;

use ::http::header::{CONNECTION, HOST};
use anyhow::anyhow;
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

/// Enough for one lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
const BODY_BYTES: usize = 64 * 1024;

/// One request on a connection of its own. The caller limits the wait for the answer.
pub(crate) async fn get(
    address: SocketAddr,
    path: &str,
) -> anyhow::Result<::http::Response<Bytes>> {
    let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let request =
        ::http::Request::get(path).header(HOST, address.to_string()).header(CONNECTION, "close");
    let (head, body) =
        sender.send_request(request.body(Empty::<Bytes>::new())?).await?.into_parts();
    let body = Limited::new(body, BODY_BYTES).collect().await.map_err(|error| anyhow!(error))?;
    Ok(::http::Response::from_parts(head, body.to_bytes()))
}

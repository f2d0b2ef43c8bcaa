//! The HTTP client, for other instances of sluice and for kube-proxy.

use std::net::SocketAddr;
use std::time::Duration;

use ::http::header::{CONNECTION, HOST};
use ::http::{Request, Response};
use anyhow::anyhow;
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

/// Long enough for one SYN to be lost.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
const MAX_BODY_BYTES: usize = 64 * 1024;

/// Sends one request on a new TCP connection. The caller must limit the wait for the response.
pub(crate) async fn get(address: SocketAddr, path: &str) -> anyhow::Result<Response<Bytes>> {
    let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    get_on(stream, &address.to_string(), path, MAX_BODY_BYTES).await
}

/// Sends one request on `stream`. The caller must limit the wait for the response.
pub(crate) async fn get_on(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    host: &str,
    path: &str,
    max_body_bytes: usize,
) -> anyhow::Result<Response<Bytes>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let request = Request::get(path).header(HOST, host).header(CONNECTION, "close");
    let (head, body) =
        sender.send_request(request.body(Empty::<Bytes>::new())?).await?.into_parts();
    let body =
        Limited::new(body, max_body_bytes).collect().await.map_err(|error| anyhow!(error))?;
    Ok(Response::from_parts(head, body.to_bytes()))
}

//! Opens the connection that carries the API server's traffic, directly or through a proxy.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use rustls::ClientConfig;
use tower::{BoxError, Service, ServiceExt};

use super::{Credentials, Protocol, Proxy};

#[derive(Clone)]
pub(in crate::source::api) struct Connector {
    pub(in crate::source::api) tcp: HttpConnector,
    pub(in crate::source::api) proxy: Option<Proxy>,
    /// For an `https` proxy. As in client-go, it must satisfy the same CAs as the API server.
    pub(in crate::source::api) tls: Arc<ClientConfig>,
}

impl Connector {
    async fn connect(self, server: Uri) -> Result<Stream, BoxError> {
        let Some(proxy) = self.proxy else {
            return Ok(Stream::to_server(self.tcp.oneshot(server).await?));
        };
        let address = proxy.address.clone();
        if proxy.protocol == Protocol::Socks5 {
            let mut socks = SocksV5::new(address, self.tcp);
            if let Some(Credentials { user, password }) = &proxy.credentials {
                let [user, password] = [user, password].map(|it| String::from_utf8_lossy(it));
                socks = socks.with_auth(user.into(), password.into());
            }
            return Ok(Stream::to_server(socks.oneshot(server).await?));
        }
        let to_proxy = HttpsConnector::from((self.tcp, self.tls));
        if proxy.forwards_to(&server) {
            return Ok(Stream { io: Box::pin(to_proxy.oneshot(address).await?), is_proxy: true });
        }
        let mut tunnel = Tunnel::new(address, to_proxy);
        if let Some(header) = proxy.authorization() {
            tunnel = tunnel.with_auth(header);
        }
        Ok(Stream::to_server(tunnel.oneshot(server).await?))
    }
}

impl Service<Uri> for Connector {
    type Response = Stream;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Stream, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        Box::pin(self.clone().connect(server))
    }
}

trait Io: Read + Write + Send {}

impl<T: Read + Write + Send> Io for T {}

/// One type for every kind of connection, so that the HTTP client is compiled once.
pub(in crate::source::api) struct Stream {
    io: Pin<Box<dyn Io>>,
    /// Whether a proxy reads the requests, which must then name the server in their first line.
    is_proxy: bool,
}

impl Stream {
    fn to_server(io: impl Io + 'static) -> Self {
        Self { io: Box::pin(io), is_proxy: false }
    }
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.is_proxy)
    }
}

impl Read for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_read(context, buffer)
    }
}

impl Write for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.io.as_mut().poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_shutdown(context)
    }
}

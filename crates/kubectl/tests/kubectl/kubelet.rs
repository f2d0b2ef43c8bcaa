//! The part of a kubelet that answers `exec`. It runs the real sluice in the node's namespace.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::json;
use sluice_lab::{Family, Host, sluice_binary};
use tungstenite::Message;
use tungstenite::handshake::server::{Request, Response};

pub(crate) const PORT: u16 = 10250;
/// Without this the API server would translate to SPDY.
pub(crate) const API_SERVER_FLAG: &str =
    "--feature-gates=TranslateStreamCloseWebsocketRequests=false";
/// The pods whose names begin so have an image without sluice.
pub(crate) const STOCK_POD: &str = "stock";
const PROGRAM: &str = "/usr/bin/sluice";

pub(crate) struct Kubelet {
    host: Host,
    stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Kubelet {
    /// The API server does not verify a kubelet's certificate, so its own in `certs` will do.
    pub(crate) fn start(host: &Host, certs: &Path) -> Self {
        let chain = CertificateDer::pem_file_iter(certs.join("apiserver.crt")).unwrap();
        let key = PrivateKeyDer::from_pem_file(certs.join("apiserver.key")).unwrap();
        #[allow(deprecated, reason = "a stand-in in a test needs no post-quantum algorithms")]
        let provider = rustls::crypto::ring::default_provider();
        let config = ServerConfig::builder_with_provider(provider.into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config =
            Arc::new(config.with_single_cert(chain.map(Result::unwrap).collect(), key).unwrap());
        let (listener, stopped) = (listen(host), Arc::new(AtomicBool::new(false)));
        let (its_host, is_stopped) = (host.clone(), stopped.clone());
        let thread = host.netns().thread(move || {
            for stream in listener.incoming().take_while(|_| !is_stopped.load(Ordering::SeqCst)) {
                let tls = ServerConnection::new(config.clone()).unwrap();
                exec(&its_host, StreamOwned::new(tls, stream.unwrap()));
            }
        });
        Self { host: host.clone(), stopped, thread: Some(thread) }
    }
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        _ = self.host.netns().run(|| TcpStream::connect(address(&self.host)));
        _ = self.thread.take().map(JoinHandle::join);
    }
}

pub(crate) fn listen(host: &Host) -> TcpListener {
    host.netns().run(|| TcpListener::bind(address(host))).unwrap()
}

fn address(host: &Host) -> SocketAddr {
    host.at(Family::V4, PORT)
}

fn exec(host: &Host, stream: StreamOwned<ServerConnection, TcpStream>) {
    let mut uri = None;
    #[allow(clippy::result_large_err, reason = "the library sets the type")]
    let accept = |request: &Request, mut response: Response| {
        uri = Some(request.uri().clone());
        response
            .headers_mut()
            .insert("Sec-WebSocket-Protocol", "v4.channel.k8s.io".parse().unwrap());
        Ok(response)
    };
    let mut socket = tungstenite::accept_hdr(stream, accept).unwrap();
    let uri = uri.unwrap();
    let query = form_urlencoded::parse(uri.query().unwrap().as_bytes());
    let words = Vec::from_iter(query.filter(|it| it.0 == "command").map(|it| it.1.into_owned()));
    assert_eq!(words[0], PROGRAM);

    let failure = |message: String| json!({"status": "Failure", "message": message});
    let (stdout, stderr, status) = if uri.path().contains(&format!("/{STOCK_POD}")) {
        let message = format!("OCI runtime exec failed: stat {PROGRAM}: no such file or directory");
        (String::new(), String::new(), failure(message))
    } else {
        let mut command = Command::new(sluice_binary());
        command.args(&words[1..]);
        let run = host.run(command, "");
        let status = match run.status.success() {
            true => json!({"status": "Success"}),
            false => failure(format!("command terminated with {}", run.status)),
        };
        (run.stdout, run.stderr, status)
    };
    for (channel, text) in [(1, stdout), (2, stderr), (3, status.to_string())] {
        socket.send(Message::binary([&[channel], text.as_bytes()].concat())).unwrap();
    }
    _ = socket.close(None);
}

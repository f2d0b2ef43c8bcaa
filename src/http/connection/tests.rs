use std::sync::Arc;

use ::http::StatusCode;
use sluice_lab::DEADLINE;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::Barrier;
use tokio::time::timeout;

use super::*;
use crate::http::pool::Pool;
use crate::http::{Request, Response, text};

const NEVER: Duration = Duration::from_secs(3600);
const PATIENT: Timeouts = Timeouts { first_request: NEVER, idle: NEVER };

/// Names the two ends. For `/slow` and `/held` it meets the test at the barrier twice first.
#[derive(Clone)]
struct Echo(Arc<Barrier>);

impl Handler for Echo {
    fn is_evicted_last(request: &Request) -> bool {
        request.uri == "/held"
    }

    fn is_privileged(&self, info: ConnectInfo) -> bool {
        info.peer.ip().is_loopback()
    }

    async fn answer(&self, request: Request, info: ConnectInfo) -> Response {
        if request.uri == "/slow" || request.uri == "/held" {
            self.0.wait().await;
            self.0.wait().await;
        }
        text(StatusCode::OK, format!("{} to {}$", info.peer, info.local))
    }
}

struct Port {
    pool: Pool,
    timeouts: Timeouts,
    slow: Arc<Barrier>,
    closing: CancellationToken,
}

impl Port {
    fn new(capacity: usize, timeouts: Timeouts) -> Self {
        let slow = Arc::new(Barrier::new(2));
        Self { pool: Pool::new(capacity), timeouts, slow, closing: CancellationToken::new() }
    }

    async fn connect(&self, first_bytes: &str) -> Client {
        self.connect_from("192.0.2.1:1", first_bytes).await
    }

    async fn connect_from(&self, peer: &str, first_bytes: &str) -> Client {
        let (client, server) = duplex(4 * HEAD_BYTES);
        let mut client = Client(client);
        client.send(first_bytes).await;
        let [peer, local] = [peer, "192.0.2.2:2"].map(|end| end.parse().unwrap());
        let permit = timeout(DEADLINE, self.pool.admit()).await.expect("a permit");
        let (echo, closing) = (Echo(self.slow.clone()), self.closing.clone());
        tokio::spawn(serve(
            server,
            ConnectInfo { peer, local, original: local },
            echo,
            permit,
            Turns::default(),
            closing,
            self.timeouts,
        ));
        client
    }
}

struct Client(DuplexStream);

const GET: &str = "GET / HTTP/1.1\r\n\r\n";
const GET_SLOW: &str = "GET /slow HTTP/1.1\r\n\r\n";

impl Client {
    async fn send(&mut self, text: &str) {
        self.0.write_all(text.as_bytes()).await.unwrap();
    }

    /// Reads to the end of one answer, or of the stream.
    async fn read(&mut self) -> String {
        let mut text = String::new();
        while !text.ends_with('$') {
            match timeout(DEADLINE, self.0.read_u8()).await.expect("a byte or a close") {
                Ok(byte) => text.push(byte.into()),
                Err(_) => break,
            }
        }
        text
    }

    async fn expect_answer(&mut self) {
        let answer = self.read().await;
        assert!(answer.starts_with("HTTP/1.1 200 OK\r\n"), "{answer:?}");
    }

    async fn expect_close(&mut self) {
        assert_eq!(self.read().await, "");
    }
}

#[tokio::test]
async fn answers_a_client_that_has_shut_down_writing() {
    let mut client = Port::new(1, PATIENT).connect(GET).await;
    client.0.shutdown().await.unwrap();
    let answer = client.read().await;
    assert!(answer.contains("\r\nX-Content-Type-Options: nosniff\r\n"), "{answer}");
    assert!(answer.ends_with("\r\n\r\n192.0.2.1:1 to 192.0.2.2:2$"), "{answer}");
}

#[tokio::test]
async fn refuses_a_huge_head_and_nonsense() {
    let port = Port::new(2, PATIENT);
    let huge = format!("GET / HTTP/1.1\r\nCookie: {}\r\n\r\n", "a".repeat(HEAD_BYTES));
    assert!(port.connect(&huge).await.read().await.starts_with("HTTP/1.1 431"));
    assert!(port.connect("\x16\x03\x01\r\n\r\n").await.read().await.starts_with("HTTP/1.1 400"));
}

#[tokio::test]
async fn a_client_that_stalls_is_closed() {
    let port = Port::new(2, Timeouts { first_request: Duration::ZERO, ..PATIENT });
    port.connect("").await.expect_close().await;
    port.connect("GET / HT").await.expect_close().await;

    let port = Port::new(2, Timeouts { idle: Duration::ZERO, ..PATIENT });
    for request in [GET, "POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\n"] {
        let mut client = port.connect(request).await;
        client.expect_answer().await;
        client.expect_close().await;
    }
}

#[tokio::test]
async fn the_longest_idle_connection_makes_room() {
    let port = Port::new(3, PATIENT);
    let mut busy = port.connect(GET_SLOW).await;
    port.slow.wait().await;
    let mut regular = port.connect("").await;
    let mut stalled = port.connect("GET / HT").await;
    regular.send(GET).await;
    regular.expect_answer().await;

    port.connect(GET).await.expect_answer().await;

    stalled.expect_close().await;
    regular.send(GET).await;
    regular.expect_answer().await;
    port.slow.wait().await;
    busy.expect_answer().await;
}

#[tokio::test]
async fn a_privileged_client_that_has_not_been_read_yet_outlasts_a_flood() {
    let port = Port::new(2, PATIENT);
    let mut privileged = port.connect_from("127.0.0.1:1", "GET / HT").await;
    let mut flood = Vec::new();
    for _ in 0..5 {
        flood.push(port.connect(GET).await);
        flood.last_mut().unwrap().expect_answer().await;
    }
    privileged.send("TP/1.1\r\n\r\n").await;
    privileged.expect_answer().await;
}

#[tokio::test]
async fn a_lack_of_descriptors_closes_the_older_half() {
    let port = Port::new(9, PATIENT);
    let older = [port.connect("").await, port.connect("").await];
    let mut newest = port.connect("").await;
    port.pool.evict_half();
    for mut client in older {
        client.expect_close().await;
    }
    newest.send(GET).await;
    newest.expect_answer().await;
}

#[tokio::test]
async fn a_burst_of_more_connections_than_the_limit_is_served_in_full() {
    let port = Port::new(2, PATIENT);
    let clients = futures_util::future::join_all((0..20).map(|_| port.connect(GET))).await;
    for mut client in clients {
        client.expect_answer().await;
    }
}

#[tokio::test]
async fn closing_loses_no_request() {
    let port = Port::new(3, PATIENT);
    let mut idle = port.connect(GET).await;
    idle.expect_answer().await;
    let mut fresh = port.connect("").await;
    let busy = port.connect(GET_SLOW).await;
    port.slow.wait().await;

    port.closing.cancel();

    idle.expect_close().await;
    fresh.send(GET).await;
    port.slow.wait().await;
    for mut client in [fresh, busy] {
        client.expect_answer().await;
        client.expect_close().await;
    }
}

#[tokio::test]
async fn a_held_request_outlasts_younger_busy_ones() {
    let port = Port::new(2, PATIENT);
    let mut held = port.connect("GET /held HTTP/1.1\r\n\r\n").await;
    port.slow.wait().await;
    // Its own barrier keeps this request apart from the held one.
    let other = Port { pool: port.pool.clone(), ..Port::new(2, PATIENT) };
    let mut busy = other.connect(GET_SLOW).await;
    other.slow.wait().await;

    port.connect(GET).await.expect_answer().await;
    busy.expect_close().await;
    port.slow.wait().await;
    held.expect_answer().await;
}

//! A proxy that speaks HTTP and SOCKS5, leads to one server only, and records what it is asked.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use sluice_lab::{Family, Host};
use socket2::SockRef;

/// It refuses these credentials, and accepts any others or none.
pub(super) const REFUSED: &str = "user:outdated";

pub(super) struct ProxyServer {
    listener: TcpListener,
    requests: Arc<Mutex<Vec<String>>>,
}

impl ProxyServer {
    pub(super) fn start(host: &Host, server: SocketAddr) -> Self {
        let listener = host.netns().run(|| TcpListener::bind(host.at(Family::V4, 0))).unwrap();
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let (accepting, record) = (listener.try_clone().unwrap(), requests.clone());
        // New threads inherit the namespace.
        host.netns().thread(move || {
            for client in accepting.incoming().map_while(Result::ok) {
                let record = record.clone();
                thread::spawn(move || serve(&client, server, &record));
            }
        });
        Self { listener, requests }
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.listener.local_addr().unwrap()
    }

    /// The distinct requests, each as `METHOD TARGET CREDENTIALS`.
    pub(super) fn requests(&self) -> Vec<String> {
        let mut requests = self.requests.lock().clone();
        requests.dedup();
        requests
    }
}

impl Drop for ProxyServer {
    fn drop(&mut self) {
        _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

fn serve(client: &TcpStream, server: SocketAddr, record: &Mutex<Vec<String>>) -> io::Result<()> {
    let (mut input, upstream) = (BufReader::new(client), TcpStream::connect(server)?);
    let request = match input.fill_buf()?.first() {
        Some(5) => accept_socks(&mut input)?,
        _ => accept_http(&mut input, &upstream)?,
    };
    // Before any answer is relayed, so the request is on record when sluice has ended.
    record.lock().push(request.trim().into());
    let relay = |from: &mut dyn Read, mut to: &TcpStream| {
        _ = io::copy(from, &mut to);
        to.shutdown(Shutdown::Write)
    };
    thread::scope(|scope| {
        scope.spawn(|| relay(&mut &upstream, client));
        relay(&mut input, &upstream)
    })
}

fn accept_http(input: &mut BufReader<&TcpStream>, mut upstream: &TcpStream) -> io::Result<String> {
    let lines = input.by_ref().lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let mut words = head.first().ok_or(io::ErrorKind::UnexpectedEof)?.split(' ');
    let (method, target) = (words.next().unwrap(), words.next().unwrap());
    let credentials = head.iter().find_map(|line| {
        let (name, encoded) = line.split_once(": Basic ")?;
        name.eq_ignore_ascii_case("proxy-authorization").then(|| BASE64_STANDARD.decode(encoded))
    });
    let credentials = String::from_utf8(credentials.transpose().unwrap().unwrap_or_default());
    let (credentials, mut client) = (credentials.unwrap(), *input.get_ref());
    if credentials == REFUSED {
        client.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    match method {
        "CONNECT" => client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n")?,
        _ => write!(upstream, "{}\r\n\r\n", head.join("\r\n"))?,
    }
    Ok(format!("{method} {} {credentials}", target.split("/api").next().unwrap()))
}

/// It expects a password and an IPv4 address.
fn accept_socks(input: &mut BufReader<&TcpStream>) -> io::Result<String> {
    fn bytes<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        input.read_exact(&mut bytes).map(|()| bytes)
    }
    fn text(input: &mut impl Read) -> io::Result<String> {
        let [length] = bytes(input)?;
        io::read_to_string(input.take(length.into()))
    }
    let mut client = *input.get_ref();
    let (_version, _methods) = (bytes::<1>(input)?, text(input)?);
    client.write_all(&[5, 2])?;
    let (_version, user, password) = (bytes::<1>(input)?, text(input)?, text(input)?);
    client.write_all(&[1, 0])?;
    let (_command, ip, port) = (bytes::<4>(input)?, bytes::<4>(input)?, bytes(input)?);
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    Ok(format!("SOCKS {} {user}:{password}", SocketAddr::from((ip, u16::from_be_bytes(port)))))
}

//! A stand-in for the API server, for sizes and rates that the real one cannot reach here.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, BufWriter, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};
use socket2::SockRef;

use crate::{Family, Lab, Source};

/// Lists and watches over plain HTTP, on the lab's control host. It heeds no selector.
#[derive(Debug)]
pub struct StubApi {
    address: SocketAddr,
    listener: TcpListener,
    shared: Arc<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    news: Condvar,
}

#[derive(Debug, Default)]
struct State {
    /// By resource and name.
    objects: BTreeMap<(String, String), Arc<str>>,
    /// The version, resource, type and object of each event since `oldest`.
    events: Vec<(u64, String, &'static str, Arc<str>)>,
    oldest: u64,
    version: u64,
}

impl StubApi {
    /// Starts to serve.
    pub fn start(lab: &Lab) -> Self {
        let any_port = lab.control.at(Family::V4, 0);
        let listener = lab.control.netns().run(|| TcpListener::bind(any_port)).expect("listen");
        let (shared, address) = (Arc::<Shared>::default(), listener.local_addr().expect("listen"));
        let (accepting, served) = (listener.try_clone().expect("listen"), shared.clone());
        thread::spawn(move || {
            for stream in accepting.incoming().map_while(Result::ok) {
                let shared = served.clone();
                thread::spawn(move || shared.serve(&stream));
            }
        });
        Self { address, listener, shared }
    }

    /// Forgets its history, so that every watch ends in a 410 and its client lists again.
    pub fn expire_watches(&self) {
        let mut state = self.shared.state.lock();
        state.version += 1;
        state.oldest = state.version;
        state.events.clear();
        self.shared.news.notify_all();
    }

    fn record(&self, objects: &[Value], event: &'static str) {
        for object in objects {
            let resource = format!("{}s", object["kind"].as_str().expect("a kind").to_lowercase());
            let key = (resource.clone(), object["metadata"]["name"].to_string());
            let mut state = self.shared.state.lock();
            state.version += 1;
            let (version, mut object) = (state.version, object.clone());
            object["metadata"]["resourceVersion"] = json!(version.to_string());
            let text = Arc::<str>::from(object.to_string());
            match event {
                "DELETED" => state.objects.remove(&key),
                _ => state.objects.insert(key, text.clone()),
            };
            state.events.push((version, resource, event, text));
        }
        self.shared.news.notify_all();
    }
}

impl Source for StubApi {
    fn apply(&self, objects: &[Value]) {
        self.record(objects, "MODIFIED");
    }

    fn delete(&self, objects: &[Value]) {
        self.record(objects, "DELETED");
    }

    fn flags(&self) -> Vec<String> {
        vec![format!("--master=http://{}", self.address)]
    }
}

impl Drop for StubApi {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
        self.expire_watches();
    }
}

impl Shared {
    /// Answers one request. The end of the connection is the end of the body.
    fn serve(&self, stream: &TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let head = BufReader::new(stream).lines().map_while(Result::ok);
        let head = Vec::from_iter(head.take_while(|line| !line.is_empty()));
        let target = head.first().and_then(|line| line.strip_prefix("GET ")?.split(' ').next());
        let mut out = BufWriter::with_capacity(1 << 16, stream);
        let Some((path, query)) = target.and_then(|target| target.split_once('?')) else {
            return out.write_all(b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\n\r\n");
        };
        out.write_all(b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n")?;
        out.write_all(b"Connection: close\r\n\r\n")?;
        let resource = path.rsplit('/').next().unwrap_or_default();
        let from =
            query.split('&').find_map(|it| it.strip_prefix("resourceVersion=")?.parse().ok());
        match from.filter(|_| query.contains("watch=true")) {
            Some(from) => self.watch(resource, from, &mut out),
            None => self.list(resource, &mut out),
        }
    }

    fn list(&self, resource: &str, out: &mut impl Write) -> io::Result<()> {
        let state = self.state.lock();
        let items = state.objects.iter().filter(|((of, _), _)| of == resource);
        let (items, version) = (Vec::from_iter(items.map(|(_, it)| it.clone())), state.version);
        drop(state);
        write!(out, r#"{{"metadata":{{"resourceVersion":"{version}"}},"items":["#)?;
        for (index, item) in items.iter().enumerate() {
            write!(out, "{}{item}", if index == 0 { "" } else { "," })?;
        }
        writeln!(out, "]}}")
    }

    fn watch(&self, resource: &str, mut from: u64, out: &mut impl Write) -> io::Result<()> {
        loop {
            out.flush()?;
            let mut state = self.state.lock();
            self.news.wait_while(&mut state, |state| state.version == from);
            if from < state.oldest {
                return writeln!(out, r#"{{"type":"ERROR","object":{{"code":410}}}}"#);
            }
            let new = &state.events[state.events.partition_point(|event| event.0 <= from)..];
            let new = Vec::from_iter(new.iter().filter(|event| event.1 == resource).cloned());
            from = state.version;
            drop(state);
            for (_, _, event, object) in new {
                writeln!(out, r#"{{"type":"{event}","object":{object}}}"#)?;
            }
        }
    }
}

//! The stub's answers. Each connection has one request, and its end is the end of the body.

use std::{
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    net::TcpStream,
    str::FromStr,
    time::{Duration, Instant},
};

use socket2::SockRef;

use super::{ApiFault, Shared, State};

/// Why a watch is over.
enum End {
    Close,
    Reset,
    Abandon,
}

impl Shared {
    pub(super) fn serve(&self, stream: &TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let (mut input, mut out) =
            (BufReader::new(stream), BufWriter::with_capacity(1 << 16, stream));
        let head = input.by_ref().lines().map_while(Result::ok);
        let head = Vec::from_iter(head.take_while(|line| !line.is_empty()));
        let target = head.first().and_then(|line| line.strip_prefix("GET ")?.split(' ').next());
        let Some(target) = target else { return self.post(&head, input, &mut out) };
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let resource = path.rsplit('/').next().unwrap_or_default();

        let mut state = self.state.lock();
        state.requests.push((Instant::now(), target.into()));
        match state.fault {
            Some(ApiFault::Status(code)) => return begin(&mut out, code),
            Some(ApiFault::LaterPages(code)) if query.contains("continue=") => {
                return begin(&mut out, code);
            }
            _ => drop(state),
        }
        begin(&mut out, 200)?;
        if !query.contains("watch=true") {
            return self.list(resource, query, &mut out);
        }
        let end = self.watch(resource, query, &mut out);
        self.state.lock().open_watches -= 1;
        match end? {
            End::Close => Ok(()),
            End::Reset => SockRef::from(stream).set_linger(Some(Duration::ZERO)),
            End::Abandon => io::copy(&mut input, &mut io::sink()).map(drop),
        }
    }

    fn post(&self, head: &[String], mut input: impl Read, out: &mut impl Write) -> io::Result<()> {
        let length = |line: &String| line.strip_prefix("content-length: ")?.parse().ok();
        let mut body = vec![0; head.iter().find_map(length).unwrap_or(0)];
        input.read_exact(&mut body)?;
        self.state.lock().posted.push(serde_json::from_slice(&body)?);
        begin(out, 201)?;
        out.write_all(&body)
    }

    fn list(&self, resource: &str, query: &str, out: &mut impl Write) -> io::Result<()> {
        let mut state = self.state.lock();
        let (version, mut items) = match parameter::<usize>(query, "continue") {
            Some(token) => state.continuations[token].clone(),
            None => {
                let items = state
                    .objects
                    .iter()
                    .filter(|((of, _), it)| of == resource && is_selected(it, query));
                (state.version, Vec::from_iter(items.map(|(_, it)| it.clone())))
            }
        };
        let mut token = String::new();
        let page_size = state.page_size.filter(|_| query.contains("limit="));
        if let Some(size) = page_size.filter(|&size| size < items.len()) {
            token = state.continuations.len().to_string();
            state.continuations.push((version, items.split_off(size)));
        }
        drop(state);

        let metadata = format!(r#"{{"resourceVersion":"{version}","continue":"{token}"}}"#);
        write!(out, r#"{{"metadata":{metadata},"items":["#)?;
        for (index, item) in items.iter().enumerate() {
            if index == items.len() / 2 {
                out.flush()?;
                let mut state = self.state.lock();
                self.news.wait_while(&mut state, |it| it.fault == Some(ApiFault::SlowLists));
                if state.fault == Some(ApiFault::CutLists) {
                    return Ok(());
                }
            }
            write!(out, "{}{item}", if index == 0 { "" } else { "," })?;
        }
        writeln!(out, "]}}")
    }

    fn watch(&self, resource: &str, query: &str, out: &mut impl Write) -> io::Result<End> {
        let mut from = parameter(query, "resourceVersion").unwrap_or(0);
        let seconds = parameter(query, "timeoutSeconds").unwrap_or(3600);
        let deadline = Instant::now() + Duration::from_secs(seconds);
        let abandonments = {
            let mut state = self.state.lock();
            state.open_watches += 1;
            state.abandonments
        };
        let end = |state: &State| match state.fault {
            _ if state.abandonments != abandonments => Some(End::Abandon),
            Some(ApiFault::Reset) => Some(End::Reset),
            Some(ApiFault::Status(_)) => Some(End::Close),
            _ => (Instant::now() >= deadline).then_some(End::Close),
        };
        loop {
            out.flush()?;
            let mut state = self.state.lock();
            let idle = |state: &mut State| state.version == from && end(state).is_none();
            self.news.wait_while_until(&mut state, idle, deadline);
            if let Some(end) = end(&state) {
                return Ok(end);
            }
            if from < state.oldest {
                writeln!(out, r#"{{"type":"ERROR","object":{{"code":410}}}}"#)?;
                return Ok(End::Close);
            }
            let new = &state.events[state.events.partition_point(|event| event.0 <= from)..];
            let new = Vec::from_iter(new.iter().filter(|event| event.1 == resource).cloned());
            from = state.version;
            drop(state);
            for (_, _, event, object) in new.into_iter().filter(|it| is_selected(&it.3, query)) {
                writeln!(out, r#"{{"type":"{event}","object":{object}}}"#)?;
            }
        }
    }
}

fn is_selected(object: &str, query: &str) -> bool {
    let fields = parameter::<String>(query, "fieldSelector").unwrap_or_default();
    let name = fields.strip_prefix("metadata.name%3D");
    if name.is_some_and(|name| !object.contains(&format!(r#""name":"{name}""#))) {
        return false;
    }
    let selector = parameter::<String>(query, "labelSelector").unwrap_or_default();
    let service = selector.split_once("service-name%3D").map(|(_, name)| name);
    service.is_none_or(|name| object.contains(&format!(r#"service-name":"{name}""#)))
}

fn begin(out: &mut impl Write, code: u16) -> io::Result<()> {
    let retry = if code == 429 { "Retry-After: 1\r\n" } else { "" };
    write!(out, "HTTP/1.1 {code} Stub\r\nContent-Type: application/json\r\n")?;
    write!(out, "{retry}Connection: close\r\n\r\n")
}

fn parameter<T: FromStr>(query: &str, name: &str) -> Option<T> {
    query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
}

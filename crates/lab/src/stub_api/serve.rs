//! The stub's answers. Each connection has one request, and its end is the end of the body.

use std::{
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    net::TcpStream,
    str::FromStr,
    sync::Arc,
    time::{Duration, Instant},
};

use flate2::{Compression, write::GzEncoder};
use socket2::SockRef;

use super::{
    ApiFault, Shared, State,
    encoding::{Encoding, Object},
    protobuf::{self, Resource},
};

/// The API server compresses no shorter answer.
const GZIP_THRESHOLD: usize = 128 << 10;

struct Page {
    version: u64,
    /// Empty on the last page.
    token: String,
    items: Vec<Arc<Object>>,
}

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
        let plural = path.rsplit('/').next().unwrap_or_default();
        let header =
            |name| head.iter().find_map(|line| line.strip_prefix(name)).unwrap_or_default();

        let mut state = self.state.lock();
        state.requests.push((Instant::now(), target.into()));
        let accept = if state.knows_only_json { "" } else { header("accept: ") };
        let (encoding, fault) = (Encoding::accepted(accept), state.fault);
        drop(state);
        let resource = match (fault, protobuf::resource(plural)) {
            (Some(ApiFault::Status(code)), _) => return self.refuse(code, encoding, &mut out),
            (Some(ApiFault::LaterPages(code)), _) if query.contains("continue=") => {
                return self.refuse(code, encoding, &mut out);
            }
            (_, None) => return self.refuse(404, encoding, &mut out),
            (_, Some(resource)) => resource,
        };
        if !query.contains("watch=true") {
            let accepts_gzip = header("accept-encoding: ").contains("gzip");
            return self.list(
                resource,
                &self.page(plural, query),
                encoding,
                accepts_gzip,
                &mut out,
            );
        }
        self.begin(&mut out, 200, &encoding.content_type(true), "")?;
        let end = self.watch(plural, query, encoding, &mut out);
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
        self.begin(out, 201, "application/json", "")?;
        out.write_all(&body)
    }

    fn begin(
        &self,
        out: &mut impl Write,
        code: u16,
        content_type: &str,
        more: &str,
    ) -> io::Result<()> {
        let headers = format!("Content-Type: {content_type}\r\n{more}Connection: close\r\n");
        self.state.lock().answers.push(headers.clone());
        write!(out, "HTTP/1.1 {code} Stub\r\n{headers}\r\n")
    }

    fn refuse(&self, code: u16, encoding: Encoding, out: &mut impl Write) -> io::Result<()> {
        let retry = if code == 429 { "Retry-After: 1\r\n" } else { "" };
        self.begin(out, code, &encoding.content_type(false), retry)?;
        out.write_all(&encoding.object(&Object::status(code)))
    }

    fn page(&self, resource: &str, query: &str) -> Page {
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
        Page { version, token, items }
    }

    fn list(
        &self,
        resource: &Resource,
        page: &Page,
        encoding: Encoding,
        accepts_gzip: bool,
        out: &mut impl Write,
    ) -> io::Result<()> {
        let size: usize = page.items.iter().map(|item| encoding.size(item)).sum();
        if !accepts_gzip || size < GZIP_THRESHOLD {
            self.begin(out, 200, &encoding.content_type(false), "")?;
            return self.write_page(resource, page, encoding, out);
        }
        self.begin(out, 200, &encoding.content_type(false), "Content-Encoding: gzip\r\n")?;
        let mut out = GzEncoder::new(out, Compression::fast());
        self.write_page(resource, page, encoding, &mut out)?;
        out.try_finish()
    }

    fn write_page(
        &self,
        resource: &Resource,
        Page { version, token, items }: &Page,
        encoding: Encoding,
        out: &mut impl Write,
    ) -> io::Result<()> {
        out.write_all(&encoding.list_start(
            resource,
            *version,
            token,
            items.iter().map(|it| &**it),
        ))?;
        for (index, item) in items.iter().enumerate() {
            if index == items.len() / 2 {
                out.flush()?;
                let mut state = self.state.lock();
                self.news.wait_while(&mut state, |it| match it.fault {
                    Some(ApiFault::SlowSlices) => resource.kind == "EndpointSlice",
                    fault => fault == Some(ApiFault::SlowLists),
                });
                if state.fault == Some(ApiFault::CutLists) {
                    return Ok(());
                }
            }
            encoding.write_item(index, item, out)?;
        }
        out.write_all(encoding.list_end())
    }

    fn watch(
        &self,
        resource: &str,
        query: &str,
        encoding: Encoding,
        out: &mut impl Write,
    ) -> io::Result<End> {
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
                out.write_all(&encoding.event("ERROR", &Object::status(410)))?;
                return Ok(End::Close);
            }
            let new = &state.events[state.events.partition_point(|event| event.0 <= from)..];
            let new = Vec::from_iter(new.iter().filter(|event| event.1 == resource).cloned());
            from = state.version;
            drop(state);
            for (_, _, event, object) in new.into_iter().filter(|it| is_selected(&it.3, query)) {
                out.write_all(&encoding.event(event, &object))?;
            }
        }
    }
}

fn is_selected(object: &Object, query: &str) -> bool {
    let fields = parameter::<String>(query, "fieldSelector").unwrap_or_default();
    let name = fields.strip_prefix("metadata.name%3D");
    if name.is_some_and(|name| !object.json.contains(&format!(r#""name":"{name}""#))) {
        return false;
    }
    let selector = parameter::<String>(query, "labelSelector").unwrap_or_default();
    let service = selector.split_once("service-name%3D").map(|(_, name)| name);
    service.is_none_or(|name| object.json.contains(&format!(r#"service-name":"{name}""#)))
}

fn parameter<T: FromStr>(query: &str, name: &str) -> Option<T> {
    query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
}

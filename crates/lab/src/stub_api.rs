//! A stand-in for the API server, for sizes, rates and faults that the real one cannot give here.

mod encoding;
mod protobuf;
mod serve;

use std::{
    collections::BTreeMap,
    net::{Shutdown, SocketAddr, TcpListener},
    sync::Arc,
    thread,
    time::Instant,
};

use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};
use socket2::SockRef;

use self::encoding::{Encoding, Object};
use crate::{Family, Lab, Source};

/// Lists and watches over plain HTTP, on the lab's control host. The only selectors that it
/// knows are those for a name and for the slices of one Service. Like a real server, it answers
/// in protobuf if it is asked to, and compresses long lists.
#[derive(Debug)]
pub struct StubApi {
    address: SocketAddr,
    listener: TcpListener,
    shared: Arc<Shared>,
}

/// A way in which a [`StubApi`] fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApiFault {
    /// Watches end, and every request gets this status; a 429 with `Retry-After: 1`.
    Status(u16),
    /// Lists are closed after half their items.
    CutLists,
    /// Lists pause after half their items, until the fault is over.
    SlowLists,
    /// Only the lists of EndpointSlices do.
    SlowSlices,
    /// Every page but the first is answered with this status.
    LaterPages(u16),
    /// Watches are reset, as by a machine that has forgotten their connections.
    Reset,
}

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    news: Condvar,
}

#[derive(Debug, Default)]
struct State {
    /// By resource and name.
    objects: BTreeMap<(String, String), Arc<Object>>,
    /// The version, resource, type and object of each event since `oldest`.
    events: Vec<(u64, String, &'static str, Arc<Object>)>,
    oldest: u64,
    version: u64,
    fault: Option<ApiFault>,
    page_size: Option<usize>,
    /// The version and the remaining items of each list that is to be continued, by its token.
    continuations: Vec<(u64, Vec<Arc<Object>>)>,
    /// A watch that began at a lower count than this sends no more.
    abandonments: u64,
    open_watches: usize,
    /// The time and target of each GET.
    requests: Vec<(Instant, String)>,
    /// The headers of each answer.
    answers: Vec<String>,
    knows_only_json: bool,
    posted: Vec<Value>,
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

    /// The body of a list of these objects in protobuf, uncompressed.
    pub fn protobuf_list(plural: &str, objects: &[Value]) -> Vec<u8> {
        let resource = protobuf::resource(plural).expect("a kind that the stub knows");
        let items = Vec::from_iter(objects.iter().map(|object| Object::new(plural, object)));
        let mut list = Encoding::Protobuf.list_start(resource, 1, "", items.iter());
        for (index, item) in items.iter().enumerate() {
            Encoding::Protobuf.write_item(index, item, &mut list).expect("write to memory");
        }
        list.extend(Encoding::Protobuf.list_end());
        list
    }

    /// Forgets its history, so that every watch ends in a 410 and its client lists again.
    pub fn expire_watches(&self) {
        let mut state = self.shared.state.lock();
        state.version += 1;
        state.oldest = state.version;
        state.events.clear();
        self.shared.news.notify_all();
    }

    /// Starts or ends a fault.
    pub fn set_fault(&self, fault: Option<ApiFault>) {
        self.shared.state.lock().fault = fault;
        self.shared.news.notify_all();
    }

    /// Splits the lists that ask for a limit into pages of `items`.
    pub fn set_page_size(&self, items: usize) {
        self.shared.state.lock().page_size = Some(items);
    }

    /// Answers in JSON whatever it is asked for, as some proxies do.
    pub fn answer_in_json(&self) {
        self.shared.state.lock().knows_only_json = true;
    }

    /// Sends nothing more on the watches that are open, and leaves their connections open.
    pub fn abandon_watches(&self) {
        self.shared.state.lock().abandonments += 1;
    }

    /// How many watches it is serving.
    pub fn open_watches(&self) -> usize {
        self.shared.state.lock().open_watches
    }

    /// When each GET came whose path and query contain `text`.
    pub fn requests(&self, text: &str) -> Vec<Instant> {
        let state = self.shared.state.lock();
        state.requests.iter().filter(|(_, target)| target.contains(text)).map(|it| it.0).collect()
    }

    /// How many answers had `text` in their headers.
    pub fn answers(&self, text: &str) -> usize {
        self.shared.state.lock().answers.iter().filter(|head| head.contains(text)).count()
    }

    /// The objects that clients have sent, such as Events.
    pub fn posted(&self) -> Vec<Value> {
        self.shared.state.lock().posted.clone()
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    fn record(&self, objects: &[Value], event: &'static str) {
        for object in objects {
            let resource = format!("{}s", object["kind"].as_str().expect("a kind").to_lowercase());
            let key = (resource.clone(), object["metadata"]["name"].to_string());
            let mut state = self.shared.state.lock();
            state.version += 1;
            let (version, mut object) = (state.version, object.clone());
            object["metadata"]["resourceVersion"] = json!(version.to_string());
            let object = Arc::new(Object::new(&resource, &object));
            match event {
                "DELETED" => state.objects.remove(&key),
                _ => state.objects.insert(key, object.clone()),
            };
            state.events.push((version, resource, event, object));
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
        self.set_fault(Some(ApiFault::Status(503)));
    }
}

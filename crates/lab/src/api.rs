//! A blocking client for the lab's API server.

use std::{error::Error, path::Path};

pub use http::Method;
use http::{Request, Response, header::CONTENT_TYPE};
use kube::{
    Client, Config,
    client::Body,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use crate::{DEADLINE, Netns};

/// A client that keeps its connections open. Several threads may use it at once.
///
/// Methods that take an object read its kind, namespace and name, and panic if the server refuses.
pub struct Api {
    client: Client,
    runtime: Runtime,
}

impl Api {
    pub(crate) fn connect(netns: &Netns, kubeconfig: &Path) -> Result<Self, Box<dyn Error>> {
        let netns = netns.clone();
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .on_thread_start(move || netns.enter())
            .enable_all()
            .build()?;
        let kubeconfig = Kubeconfig::read_from(kubeconfig)?;
        let client = runtime.block_on(async {
            let options = KubeConfigOptions::default();
            let mut config = Config::from_custom_kubeconfig(kubeconfig, &options).await?;
            config.proxy_url = None;
            config.read_timeout = Some(DEADLINE * 4);
            Ok::<_, Box<dyn Error>>(Client::try_from(config)?)
        })?;
        Ok(Self { client, runtime })
    }

    /// Sends any request, and returns the body of the reply. A PATCH is a JSON merge patch.
    pub fn request(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<String, Box<kube::Error>> {
        let content_type = match method {
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let request =
            Request::builder().method(method).uri(path).header(CONTENT_TYPE, content_type);
        let body = body.map(Value::to_string).unwrap_or_default();
        let request = request.body(body.into_bytes()).expect("a valid path");
        // Only the runtime's own threads are in the lab, so the request must run there.
        let client = self.client.clone();
        let reply = self.runtime.spawn(async move {
            match client.request_text(request.clone()).await {
                // The server closes an idle connection, and a request can cross that.
                Err(kube::Error::Service(_)) => client.request_text(request).await,
                reply => reply,
            }
        });
        self.runtime.block_on(reply).expect("the request's task").map_err(Box::new)
    }

    /// Sends a GET with these headers, and returns the reply as it came, whatever its status.
    #[track_caller]
    pub fn fetch(&self, path: &str, headers: &[(&str, &str)]) -> Response<Vec<u8>> {
        let request =
            headers.iter().fold(Request::get(path), |it, &(key, value)| it.header(key, value));
        let (request, client) = (request.body(()).expect("a valid request"), self.client.clone());
        let reply = self.runtime.spawn(async move {
            let send = || client.send(request.clone().map(|()| Body::empty()));
            let (head, body) = match send().await {
                Err(kube::Error::Service(_)) => send().await,
                reply => reply,
            }?
            .into_parts();
            Ok::<_, Box<kube::Error>>(Response::from_parts(
                head,
                body.collect_bytes().await?.into(),
            ))
        });
        let reply = self.runtime.block_on(reply).expect("the request's task");
        reply.unwrap_or_else(|error| panic!("GET {path}: {error}"))
    }

    /// Reads the JSON at `path`.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        serde_json::from_str(&self.must(Method::GET, path, None)).expect("a reply in JSON")
    }

    /// Creates an object in one request, which ignores the status of most kinds.
    #[track_caller]
    pub fn create(&self, object: &Value) {
        self.must(Method::POST, &collection(object), Some(object));
    }

    /// Replaces an object in one request, which ignores its status.
    #[track_caller]
    pub fn replace(&self, object: &Value) {
        self.must(Method::PUT, &path(object), Some(object));
    }

    /// Creates or replaces an object, then sets the status that it carries.
    #[track_caller]
    pub fn apply(&self, object: &Value) {
        match self.request(Method::PUT, &path(object), Some(object)).map_err(|error| *error) {
            Ok(_) => {}
            Err(kube::Error::Api(status)) if status.code == 404 => self.create(object),
            Err(error) => panic!("PUT {}: {error}", path(object)),
        }
        if let Some(status) = object.get("status") {
            self.set_status(object, status);
        }
    }

    /// Merges `patch` into an object.
    #[track_caller]
    pub fn patch(&self, object: &Value, patch: &Value) {
        self.must(Method::PATCH, &path(object), Some(patch));
    }

    /// Merges `status` into an object's status.
    #[track_caller]
    pub fn set_status(&self, object: &Value, status: &Value) {
        let path = format!("{}/status", path(object));
        self.must(Method::PATCH, &path, Some(&json!({"status": status})));
    }

    /// Deletes an object, with its own grace period if it is a Pod.
    #[track_caller]
    pub fn delete(&self, object: &Value) {
        self.must(Method::DELETE, &path(object), None);
    }

    /// Deletes a Pod with a grace period; 0 does what the kubelet does once the Pod has stopped.
    #[track_caller]
    pub fn delete_with_grace(&self, object: &Value, seconds: u32) {
        self.must(Method::DELETE, &format!("{}?gracePeriodSeconds={seconds}", path(object)), None);
    }

    #[track_caller]
    fn must(&self, method: Method, path: &str, body: Option<&Value>) -> String {
        match self.request(method.clone(), path, body) {
            Ok(reply) => reply,
            Err(error) => panic!("{method} {path}: {error}"),
        }
    }
}

fn collection(object: &Value) -> String {
    let version = object["apiVersion"].as_str().expect("an object with an apiVersion");
    let kind = object["kind"].as_str().expect("an object with a kind").to_lowercase();
    let root = if version.contains('/') { "apis" } else { "api" };
    match object["metadata"]["namespace"].as_str() {
        Some(namespace) => format!("/{root}/{version}/namespaces/{namespace}/{kind}s"),
        None => format!("/{root}/{version}/{kind}s"),
    }
}

fn path(object: &Value) -> String {
    let name = object["metadata"]["name"].as_str().expect("an object with a name");
    format!("{}/{name}", collection(object))
}

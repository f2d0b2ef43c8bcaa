//! Requests to the API server, each under the user's own rights and with a timeout.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, anyhow};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::api::{AttachParams, GetParams, ListParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::Request;
use kube::{Client, Config, Resource};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::arguments::Connection;

const PAGE_SIZE: u32 = 500;
/// A status can list every Service. Anything longer than this is not an answer of sluice.
const MAX_OUTPUT_BYTES: u64 = 64 << 20;

pub(crate) struct Api {
    client: Client,
    timeout: Duration,
}

/// Why a request has failed.
#[derive(Debug)]
pub(crate) enum Error {
    Forbidden(String),
    NotFound(String),
    TimedOut(Duration),
    Other(String),
}

/// What a command in a container has left.
#[derive(Debug)]
pub(crate) struct Output {
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    /// The container runtime's message, unless the command has succeeded.
    pub(crate) failure: Option<String>,
}

impl Api {
    /// Fails unless the API server answers and accepts the credentials.
    pub(crate) async fn connect(flags: &Connection, timeout: Duration) -> anyhow::Result<Self> {
        let mut config = load(flags).await.map_err(|error| {
            anyhow!("cannot use the kubeconfig: {error}; check --kubeconfig and --context")
        })?;
        if let Some(server) = &flags.server {
            config.cluster_url = server.clone();
        }
        if let Some(user) = &flags.as_user {
            config.auth_info.impersonate = Some(user.clone());
        }
        if !flags.as_group.is_empty() {
            config.auth_info.impersonate_groups = Some(flags.as_group.clone());
        }
        let server = config.cluster_url.to_string().trim_end_matches('/').to_owned();
        let client = Client::try_from(config)
            .map_err(Error::from)
            .with_context(|| format!("cannot use the kubeconfig's credentials for {server}"))?;
        let api = Self { client, timeout };
        match api.within_timeout(async { Ok(api.client.apiserver_version().await?) }).await {
            Ok(_) | Err(Error::Forbidden(_)) => Ok(api),
            Err(error) => Err(anyhow!(
                "cannot use the API server at {server}: {error}; check that `kubectl version` works with \
                 the same flags"
            )),
        }
    }

    pub(crate) fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub(crate) async fn get<K>(&self, namespace: &str, name: &str) -> Result<K, Error>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        let request = Request::new(K::url_path(&(), Some(namespace)));
        self.send(request.get(name, &GetParams::default())).await
    }

    /// Hands over each object of the kind `K` as a `T`, a page at a time.
    pub(crate) async fn for_each<K: Resource<DynamicType = ()>, T: DeserializeOwned>(
        &self,
        namespace: Option<&str>,
        selector: Option<&str>,
        mut each: impl FnMut(T),
    ) -> Result<(), Error> {
        #[derive(Deserialize)]
        struct Page<T> {
            metadata: ListMeta,
            items: Option<Vec<T>>,
        }

        let request = Request::new(K::url_path(&(), namespace));
        let mut params = ListParams::default().limit(PAGE_SIZE);
        params.label_selector = selector.map(str::to_owned);
        loop {
            let page: Page<T> = self.send(request.list(&params)).await?;
            page.items.into_iter().flatten().for_each(&mut each);
            params.continue_token = page.metadata.continue_.filter(|it| !it.is_empty());
            if params.continue_token.is_none() {
                return Ok(());
            }
        }
    }

    pub(crate) async fn exec(
        &self,
        namespace: &str,
        pod: &str,
        container: &str,
        command: &[String],
    ) -> Result<Output, Error> {
        let pods = kube::Api::<Pod>::namespaced(self.client.clone(), namespace);
        let params = AttachParams::default().container(container);
        self.within_timeout(async {
            let mut process = pods.exec(pod, command, &params).await?;
            let status = process.take_status();
            let (stdout, stderr) =
                tokio::try_join!(read(process.stdout()), read(process.stderr()))?;
            let status = match status {
                Some(status) => status.await,
                None => None,
            };
            let failure = match status {
                Some(status) if status.status.as_deref() == Some("Success") => None,
                Some(status) => Some(status.message.unwrap_or_default()),
                None => Some("the connection closed before the command had ended".to_owned()),
            };
            Ok(Output { stdout, stderr, failure })
        })
        .await
    }

    async fn send<T: DeserializeOwned>(
        &self,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<T, Error> {
        let request = request.map_err(kube::Error::BuildRequest)?;
        self.within_timeout(async { Ok(self.client.request(request).await?) }).await
    }

    async fn within_timeout<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        tokio::time::timeout(self.timeout, work).await.unwrap_or(Err(Error::TimedOut(self.timeout)))
    }
}

async fn load(flags: &Connection) -> Result<Config, kube::config::KubeconfigError> {
    let Connection { context, cluster, user, .. } = flags;
    let options = KubeConfigOptions {
        context: context.clone(),
        cluster: cluster.clone(),
        user: user.clone(),
    };
    if let Some(path) = &flags.kubeconfig {
        return Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await;
    }
    // A pod's service account must never stand in for a cluster that the user has named.
    let is_named = context.is_some()
        || cluster.is_some()
        || user.is_some()
        || flags.server.is_some()
        || std::env::var_os("KUBECONFIG").is_some();
    match Config::from_kubeconfig(&options).await {
        Err(error) if !is_named => Config::incluster().or(Err(error)),
        other => other,
    }
}

async fn read(stream: Option<impl AsyncRead + Unpin>) -> Result<String, Error> {
    let mut bytes = Vec::new();
    if let Some(stream) = stream {
        let read = stream.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await;
        if read.map_err(|error| Error::Other(error.to_string()))? as u64 == MAX_OUTPUT_BYTES {
            return Err(Error::Other(format!("the output exceeds {} MiB", MAX_OUTPUT_BYTES >> 20)));
        }
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => match status.code {
                403 => Self::Forbidden(status.message),
                404 => Self::NotFound(status.message),
                _ => Self::Other(status.message.trim().to_owned()),
            },
            // Each layer repeats the one below it, and only the last says what has happened.
            other => Self::Other(anyhow::Error::new(other).root_cause().to_string()),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Forbidden(text) | Self::NotFound(text) | Self::Other(text) => f.write_str(text),
            Self::TimedOut(limit) => write!(f, "no answer within {limit:?} (--request-timeout)"),
        }
    }
}

impl std::error::Error for Error {}

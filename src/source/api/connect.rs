//! Finds the API server and the credentials for it.

use std::path::Path;
use std::sync::Arc;

use anyhow::{anyhow, bail};
use http::header::{HeaderValue, USER_AGENT};
use http::uri::{Scheme, Uri};
use http::{Request, StatusCode};
use kube::client::Body;
use kube::{Client, Config};
use parking_lot::Mutex;
use sluice_status::Diagnosis;
use tokio::task::spawn_blocking;
use tracing::debug;

use super::failure::causes;
use super::proxy::Proxy;
use super::{kubeconfig, transport};

pub(super) async fn configure(
    kubeconfig: Option<&Path>,
    master: Option<&Uri>,
) -> anyhow::Result<Config> {
    let mut config = match (kubeconfig, master) {
        (Some(path), _) => kubeconfig::load(path, master).await?,
        (None, Some(master)) => {
            // The pod's token is never sent in the clear.
            let secure = master.scheme() == Some(&Scheme::HTTPS);
            let mut config = (Config::incluster().ok().filter(|_| secure))
                .unwrap_or_else(|| Config::new(master.clone()));
            config.cluster_url = master.clone();
            config
        }
        (None, None) => Config::incluster().map_err(|error| {
            let cause = causes(&error);
            Diagnosis::new(
                format!("there is no cluster to watch: this is not a pod with a service account ({cause})"),
                "pass --kubeconfig FILE, or -f PATH to read manifests instead",
            )
        })?,
    };
    let url = &config.cluster_url;
    if kubeconfig.is_none() && master.is_none() {
        tracing::warn!(
            "the API server's address is not set, so sluice uses the Service address {url}, which \
             a node that has just booted cannot reach; pass --master=https://HOST:PORT"
        );
    }
    if !matches!(url.scheme_str(), Some("https" | "http")) {
        let problem = format!("the API server's address {url} is not a URL");
        bail!(Diagnosis::new(problem, "use https://HOST:PORT"));
    }
    let agent = HeaderValue::from_static(concat!("sluice/", env!("CARGO_PKG_VERSION")));
    config.headers.push((USER_AGENT, agent));
    Ok(config)
}

pub(super) fn client(config: &Config) -> anyhow::Result<Client> {
    transport::client(config, Proxy::choose(config)?).map_err(|error| {
        if error.is::<Diagnosis>() {
            return error;
        }
        anyhow!(Diagnosis::new(
            format!("cannot set up a client for {}: {}", config.cluster_url, causes(&*error)),
            "check the certificates, key and token that the kubeconfig or the service account supplies",
        ))
    })
}

/// A client that reads its credentials afresh after each 401. A token file would otherwise be read
/// again only after a minute, and a certificate never.
pub(super) fn renewing(first: Client, config: &Config, kubeconfig: Option<&Path>) -> Client {
    let current = Arc::new(Mutex::new(first));
    let origin = Arc::new((kubeconfig.map(Path::to_owned), config.clone()));
    let send = move |request: Request<Body>| {
        let (current, origin) = (current.clone(), origin.clone());
        async move {
            let client = current.lock().clone();
            let response = client.send(request).await?;
            if response.status() == StatusCode::UNAUTHORIZED {
                match renew(origin.0.as_deref(), &origin.1).await {
                    Ok(renewed) => *current.lock() = renewed,
                    Err(error) => debug!("the old credentials stay: {error}"),
                }
            }
            Ok::<_, kube::Error>(response)
        }
    };
    Client::new(tower::service_fn(send), &config.default_namespace)
}

async fn renew(kubeconfig: Option<&Path>, first: &Config) -> anyhow::Result<Client> {
    let config = match kubeconfig {
        Some(_) => configure(kubeconfig, Some(&first.cluster_url)).await?,
        // It names the service account's token file, which a new client reads.
        None => first.clone(),
    };
    // A kubeconfig may name a program that makes the token.
    spawn_blocking(move || client(&config)).await?
}

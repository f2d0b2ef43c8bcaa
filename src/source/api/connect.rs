//! Finds the API server and the credentials for it.

use std::path::Path;

use anyhow::{anyhow, bail};
use http::header::{HeaderValue, USER_AGENT};
use http::uri::{Scheme, Uri};
use kube::{Client, Config};
use sluice_status::Diagnosis;

use super::failure::causes;
use super::proxy::Proxy;
use super::{kubeconfig, transport};

pub(super) fn configure(kubeconfig: Option<&Path>, master: Option<&Uri>) -> anyhow::Result<Config> {
    let mut config = match (kubeconfig, master) {
        (Some(path), _) => kubeconfig::load(path, master)?,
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

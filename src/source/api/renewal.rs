//! A client that gets new credentials after each 401, and when those of a plugin expire.
//!
//! A token file would otherwise be read again only after a minute, and a certificate never.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use http::{Request, Response, StatusCode};
use jiff::{SignedDuration, Timestamp};
use kube::client::Body;
use kube::{Client, Config};
use tokio::sync::Mutex;
use tracing::debug;

use super::connect;
use super::plugin::{Plugin, PluginError};

/// Credentials must not expire on their way to the server.
const EXPIRY_MARGIN: SignedDuration = SignedDuration::from_secs(10);

struct Renewal {
    kubeconfig: Option<PathBuf>,
    first: Config,
    /// Held while a plugin runs, so that one run serves all the requests that wait.
    current: Mutex<Current>,
}

struct Current {
    /// Without a plugin's credentials.
    config: Config,
    plugin: Option<Plugin>,
    client: Client,
    /// When the plugin must run next, unless that is never.
    expires: Option<Timestamp>,
}

/// A plugin first runs for the first request, so its failure is retried like any other.
pub(super) fn client(config: Config, kubeconfig: Option<&Path>) -> anyhow::Result<Client> {
    let (current, namespace) = (Current::new(config.clone())?, config.default_namespace.clone());
    let kubeconfig = kubeconfig.map(Path::to_owned);
    let renewal = Arc::new(Renewal { kubeconfig, first: config, current: Mutex::new(current) });
    Ok(Client::new(tower::service_fn(move |request| renewal.clone().send(request)), namespace))
}

impl Renewal {
    async fn send(self: Arc<Self>, request: Request<Body>) -> kube::Result<Response<Body>> {
        let client = self.current.lock().await.client(Timestamp::now()).await;
        let response = client.map_err(|it| kube::Error::Service(it.into()))?.send(request).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            let renewed = self.read_again();
            let mut current = self.current.lock().await;
            match renewed {
                Ok(renewed) => *current = renewed,
                Err(error) => {
                    debug!("the old settings for the API server stay: {error}");
                    current.expires = Some(Timestamp::MIN);
                }
            }
        }
        Ok(response)
    }

    fn read_again(&self) -> anyhow::Result<Current> {
        Current::new(match self.kubeconfig.as_deref() {
            Some(path) => connect::configure(Some(path), Some(&self.first.cluster_url))?,
            // It names the service account's token file, which a new client reads.
            None => self.first.clone(),
        })
    }
}

impl Current {
    fn new(mut config: Config) -> anyhow::Result<Self> {
        let plugin = Plugin::take(&mut config.auth_info)?;
        let client = connect::client(&config)?;
        Ok(Self { config, plugin, client, expires: Some(Timestamp::MIN) })
    }

    async fn client(&mut self, now: Timestamp) -> Result<Client, PluginError> {
        if let Some(plugin) = &self.plugin
            && self.expires.is_some_and(|at| now.duration_until(at) <= EXPIRY_MARGIN)
        {
            let mut config = self.config.clone();
            let renewed = (plugin.run(&mut config.auth_info).await)
                .and_then(|expires| Ok((connect::client(&config)?, expires)));
            (self.client, self.expires) = renewed.map_err(|cause| plugin.error(cause))?;
        }
        Ok(self.client.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn a_plugin_runs_again_after_a_failure_and_when_its_credentials_expire() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("credential");
        let mut config = Config::new("http://127.0.0.1:1".parse().unwrap());
        let exec = json!({"command": "cat", "args": [path]});
        config.auth_info.exec = Some(serde_json::from_value(exec).unwrap());
        let mut current = Current::new(config).unwrap();
        let at = |second| Timestamp::from_second(second).unwrap();
        let error = current.client(at(0)).await.err().unwrap().to_string();
        assert!(error.contains("exit status: 1") && error.contains("credential"), "{error}");

        for (now, offered, held) in [
            (0, Some(100), Some(100)),
            (89, Some(200), Some(100)),
            (90, Some(200), Some(200)),
            (500, None, None),
            (9000, Some(9900), None),
        ] {
            let status = json!({"token": "a", "expirationTimestamp": offered.map(at)});
            fs::write(&path, json!({"status": status}).to_string()).unwrap();
            current.client(at(now)).await.unwrap();
            assert_eq!(current.expires, held.map(at), "at {now}");
        }
    }
}

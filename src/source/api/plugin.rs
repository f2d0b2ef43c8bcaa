//! Credentials that a kubeconfig's user gets from an `exec` plugin or an `auth-provider`.
//!
//! They become the user's `token` and client certificate, and are then read like any others. kube
//! would run a plugin twice and without a time limit, and never show us what it has returned.

use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use kube::config::{AuthInfo, ExecConfig};
use serde::Deserialize;
use serde_json::json;
use sluice_status::Diagnosis;
use tokio::process::Command;
use tokio::time::timeout;

/// Shorter than the wait for an answer, so that a hung plugin is not reported as a silent server.
const TIME_LIMIT: Duration = Duration::from_secs(60);

/// The plugin has given no usable credentials.
#[derive(Debug, thiserror::Error)]
#[error("the kubeconfig's exec plugin {command:?} has failed: {cause:#}")]
pub(super) struct PluginError {
    command: String,
    cause: anyhow::Error,
}

#[derive(Clone)]
pub(super) struct Plugin(ExecConfig);

#[derive(Deserialize)]
struct ExecCredential {
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
}

impl Plugin {
    /// Removes `exec` and `auth-provider` from `user`, so that kube does not act on them. As in
    /// client-go, a plugin runs only for a user who has no other credentials.
    pub(super) fn take(user: &mut AuthInfo) -> anyhow::Result<Option<Self>> {
        if let Some(mut provider) = user.auth_provider.take() {
            let Some(token) = provider.config.remove("id-token") else {
                bail!(Diagnosis::new(
                    format!("the kubeconfig's auth-provider {:?} has no id-token", provider.name),
                    "give the user an exec plugin, a tokenFile or a client certificate instead",
                ));
            };
            user.token = Some(token.into());
        }
        let has_credentials = user.token.is_some()
            || user.token_file.is_some()
            || user.username.is_some()
            || user.client_certificate.is_some()
            || user.client_certificate_data.is_some();
        Ok(user.exec.take().filter(|_| !has_credentials).map(Self))
    }

    /// Gives `user` the plugin's credentials, and returns when they expire.
    pub(super) async fn run(&self, user: &mut AuthInfo) -> anyhow::Result<Option<Timestamp>> {
        let output = self.output().await?;
        // client-go takes YAML too. The parser's error would quote the credentials.
        let credential = serde_saphyr::from_slice::<ExecCredential>(&output).ok();
        let status = credential.context("its output is no ExecCredential with a status")?.status;
        let [token, certificate, key] =
            [status.token, status.client_certificate_data, status.client_key_data]
                .map(|field| field.filter(|it| !it.is_empty()));
        ensure!(token.is_some() || certificate.is_some(), "it has given no token or certificate");
        user.token = token.map(Into::into);
        user.client_certificate_data = certificate.map(|pem| BASE64_STANDARD.encode(pem));
        user.client_key_data = key.map(|pem| BASE64_STANDARD.encode(pem).into());
        Ok(status.expiration_timestamp)
    }

    pub(super) fn error(&self, cause: anyhow::Error) -> PluginError {
        PluginError { command: self.0.command.clone().unwrap_or_default(), cause }
    }

    async fn output(&self) -> anyhow::Result<Vec<u8>> {
        let ExecConfig { api_version, command, args, env, cluster, .. } = &self.0;
        let mut spec = json!({"interactive": false});
        if let Some(cluster) = cluster {
            spec["cluster"] = serde_json::to_value(cluster)?;
        }
        let input = json!({"apiVersion": api_version, "kind": "ExecCredential", "spec": spec});
        let variables = env.iter().flatten().filter_map(|it| it.get("name").zip(it.get("value")));
        // Its standard error is captured, because a write to ours may block.
        let running = Command::new(command.as_ref().context("exec.command is not set")?)
            .args(args.iter().flatten())
            .envs(variables)
            .env("KUBERNETES_EXEC_INFO", input.to_string())
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output();
        let ended = timeout(TIME_LIMIT, running).await.ok();
        let ended = ended.with_context(|| format!("it has not ended in {TIME_LIMIT:?}"))?;
        let Output { status, stdout, stderr } = ended.context("it cannot be started")?;
        let stderr = String::from_utf8_lossy(&stderr);
        let last_line = stderr.trim().lines().next_back().unwrap_or_default();
        ensure!(status.success(), "{status}, after it wrote {last_line:?}");
        Ok(stdout)
    }
}

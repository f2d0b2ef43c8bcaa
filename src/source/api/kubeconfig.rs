//! Reads a kubeconfig file as client-go does.

use std::{fs, path::Path};

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use kube::Config;
use kube::config::{AuthInfo, Cluster, Kubeconfig, KubeconfigError};
use secrecy::ExposeSecret;
use sluice_status::Diagnosis;

pub(super) fn load(path: &Path, master: Option<&Uri>) -> anyhow::Result<Config> {
    read(path, master).map_err(|error| {
        // A parse error goes on to quote the file, which holds secrets.
        let cause = match error.downcast_ref::<KubeconfigError>() {
            Some(error) => error.to_string(),
            None => format!("{error:#}"),
        };
        let cause = cause.lines().next().unwrap_or_default();
        anyhow::Error::new(Diagnosis::new(
            format!("cannot use the kubeconfig {}: {cause}", path.display()),
            "pass --kubeconfig a file that works with kubectl, or in a pod unset it and \
             clientConnection.kubeconfig to use the service account",
        ))
    })
}

/// kube's own loader also reads `HTTPS_PROXY` and, if another crate of the build turns its proxy
/// features on, `NO_PROXY`. It refuses the whole kubeconfig over values of them that Go accepts.
fn read(path: &Path, master: Option<&Uri>) -> anyhow::Result<Config> {
    let Kubeconfig { current_context, contexts, clusters, auth_infos, .. } =
        Kubeconfig::read_from(path)?;
    let name = current_context.ok_or(KubeconfigError::CurrentContextNotSet)?;
    let context = contexts.into_iter().find(|it| it.name == name).and_then(|it| it.context);
    let context = context.ok_or(KubeconfigError::LoadContext(name))?;
    let cluster = clusters.into_iter().find(|it| it.name == context.cluster);
    let mut cluster = (cluster.and_then(|it| it.cluster))
        .ok_or(KubeconfigError::LoadClusterOfContext(context.cluster))?;
    let user = auth_infos.into_iter().find(|it| Some(&it.name) == context.user.as_ref());
    let mut user = user.and_then(|it| it.auth_info).unwrap_or_default();

    // kube has joined each relative path, even an empty one, to the file's folder.
    let empty_path = path.parent().unwrap_or(path).join("").display().to_string();
    unset_empty_cluster_fields(&mut cluster, &empty_path);
    unset_empty_user_fields(&mut user, &empty_path);
    if let Some(data) = &mut cluster.certificate_authority_data {
        // `base64` wraps its lines, and Go's decoder skips the breaks.
        data.retain(|it| !matches!(it, '\r' | '\n'));
    }
    if let Some(master) = master {
        cluster.server = Some(master.to_string().trim_end_matches('/').into());
    }
    if let Some(exec) = user.exec.as_mut().filter(|it| it.provide_cluster_info) {
        exec.cluster = Some((&cluster).try_into()?);
    }

    let server = cluster.server.as_deref().ok_or(KubeconfigError::MissingClusterUrl)?;
    let mut config = Config::new(server.parse().map_err(KubeconfigError::ParseClusterUrl)?);
    config.root_cert = authorities(&cluster).context("failed to load certificate authority")?;
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify == Some(true);
    config.disable_compression = cluster.disable_compression == Some(true);
    let proxy_url = cluster.proxy_url.map(|it| it.parse()).transpose();
    config.proxy_url = proxy_url.map_err(KubeconfigError::ParseProxyUrl)?;
    config.tls_server_name = cluster.tls_server_name;
    config.auth_info = user;
    if let Some(namespace) = context.namespace {
        config.default_namespace = namespace;
    }
    Ok(config)
}

/// The certificates in DER, if the cluster names any.
fn authorities(cluster: &Cluster) -> anyhow::Result<Option<Vec<Vec<u8>>>> {
    let bundle = match (&cluster.certificate_authority_data, &cluster.certificate_authority) {
        (Some(data), _) => BASE64_STANDARD.decode(data).context("certificate-authority-data")?,
        (None, Some(path)) => fs::read(path).with_context(|| path.clone())?,
        (None, None) => return Ok(None),
    };
    let blocks = pem::parse_many(bundle)?.into_iter().filter(|it| it.tag() == "CERTIFICATE");
    Ok(Some(blocks.map(pem::Pem::into_contents).collect()))
}

/// Go does not tell an empty field from a missing one, and templates leave such fields.
fn unset_empty_cluster_fields(cluster: &mut Cluster, empty_path: &str) {
    let Cluster { certificate_authority_data, tls_server_name, proxy_url, .. } = cluster;
    for text in [certificate_authority_data, tls_server_name, proxy_url] {
        text.take_if(|it| it.is_empty());
    }
    cluster.certificate_authority.take_if(|it| it == empty_path);
}

fn unset_empty_user_fields(user: &mut AuthInfo, empty_path: &str) {
    for secret in [&mut user.token, &mut user.client_key_data] {
        secret.take_if(|it| it.expose_secret().is_empty());
    }
    for path in [&mut user.token_file, &mut user.client_certificate, &mut user.client_key] {
        path.take_if(|it| it == empty_path);
    }
    for text in [&mut user.client_certificate_data, &mut user.username] {
        text.take_if(|it| it.is_empty());
    }
}

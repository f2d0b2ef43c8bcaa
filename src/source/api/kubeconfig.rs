//! Reads a kubeconfig file as client-go does.

use std::path::Path;

use http::Uri;
use kube::Config;
use kube::config::{AuthInfo, Cluster, KubeConfigOptions, Kubeconfig, KubeconfigError};
use secrecy::ExposeSecret;
use sluice_status::Diagnosis;

/// Stands in for a missing `proxy-url`. kube would otherwise read `HTTPS_PROXY` in its place, and
/// refuse the whole kubeconfig over a value that it cannot parse.
const UNSET_PROXY: &str = "http://unset.invalid/";

pub(super) async fn load(path: &Path, master: Option<&Uri>) -> anyhow::Result<Config> {
    let unusable = |error: KubeconfigError| {
        // A parse error goes on to quote the file, which holds secrets.
        let cause = error.to_string();
        let cause = cause.lines().next().unwrap_or_default();
        Diagnosis::new(
            format!("cannot use the kubeconfig {}: {cause}", path.display()),
            "pass --kubeconfig a file that works with kubectl, or in a pod unset it and \
             clientConnection.kubeconfig to use the service account",
        )
    };
    let mut file = Kubeconfig::read_from(path).map_err(unusable)?;
    // kube has joined each relative path, even an empty one, to the file's folder.
    let empty_path = path.parent().unwrap_or(path).join("").display().to_string();
    for cluster in file.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        unset_empty_cluster_fields(cluster, &empty_path);
        if let Some(data) = &mut cluster.certificate_authority_data {
            // `base64` wraps its lines, and Go's decoder skips the breaks.
            data.retain(|it| !matches!(it, '\r' | '\n'));
        }
        cluster.proxy_url.get_or_insert_with(|| UNSET_PROXY.into());
        if let Some(master) = master {
            cluster.server = Some(master.to_string().trim_end_matches('/').into());
        }
    }
    let options = KubeConfigOptions::default();
    let mut config = Config::from_custom_kubeconfig(file, &options).await.map_err(unusable)?;
    unset_empty_user_fields(&mut config.auth_info, &empty_path);
    config.proxy_url.take_if(|url| *url == UNSET_PROXY);
    if let Some(cluster) = config.auth_info.exec.as_mut().and_then(|exec| exec.cluster.as_mut()) {
        cluster.proxy_url.take_if(|url| url == UNSET_PROXY);
    }
    Ok(config)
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

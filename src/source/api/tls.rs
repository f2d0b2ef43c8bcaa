//! The TLS settings for the API server: kube's, with what client-go accepts beyond them.

use anyhow::bail;
use kube::Config;
use kube::client::{ConfigExt, RustlsTlsError};
use rustls::ClientConfig;
use sluice_status::Diagnosis;

/// `is_used` says whether any connection will use TLS.
pub(super) fn client_config(config: &Config, is_used: bool) -> anyhow::Result<ClientConfig> {
    let mut config = config.clone();
    if !is_used || config.accept_invalid_certs {
        // Without a list of CAs kube loads the system's, and fails in an image that has none.
        config.root_cert = Some(Vec::new());
    }
    let tls = match config.rustls_client_config() {
        Err(kube::Error::RustlsTls(RustlsTlsError::AddRootCertificate(cause)))
            if config.root_cert.is_none() =>
        {
            bail!(Diagnosis::new(
                format!("no CA is given to verify the server, and the system has none ({cause})"),
                "set certificate-authority in the kubeconfig, or mount CAs at /etc/ssl/certs",
            ))
        }
        other => other?,
    };
    Ok(tls)
}

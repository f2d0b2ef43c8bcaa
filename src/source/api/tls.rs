//! The TLS settings for the API server: kube's, with what client-go accepts beyond them.

mod ecdsa;
mod identity;

use std::sync::Arc;

use anyhow::bail;
use kube::Config;
use kube::client::{ConfigExt, RustlsTlsError};
use rustls::ClientConfig;
use rustls::sign::SingleCertAndKey;
use sluice_status::Diagnosis;

/// `is_used` says whether any connection will use TLS.
pub(super) fn client_config(config: &Config, is_used: bool) -> anyhow::Result<ClientConfig> {
    let provider = ecdsa::install_provider();
    let mut config = config.clone();
    let identity = identity::take(&mut config.auth_info, provider)?;
    if !is_used || config.accept_invalid_certs {
        // Without a list of CAs kube loads the system's, and fails in an image that has none.
        config.root_cert = Some(Vec::new());
    }
    let mut tls = match config.rustls_client_config() {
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
    if let Some(identity) = identity {
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    Ok(tls)
}

//! The client certificate of a kubeconfig, and its key.
//!
//! rustls compares the two with a parser for servers' certificates, which refuses X.509 version 1.
//! Whether a client's certificate is acceptable is for the API server to say.

use std::fs;

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::AuthInfo;
use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use secrecy::ExposeSecret;

/// Loads them, and removes them from `user` so that kube does not.
pub(super) fn take(
    user: &mut AuthInfo,
    provider: &CryptoProvider,
) -> anyhow::Result<Option<CertifiedKey>> {
    let (data, file) = (user.client_certificate_data.take(), user.client_certificate.take());
    let chain = load("client-certificate", data.as_deref(), file.as_deref())?;
    let (data, file) = (user.client_key_data.take(), user.client_key.take());
    let key = load("client-key", data.as_ref().map(|it| it.expose_secret()), file.as_deref())?;
    match (chain, key) {
        (Some(chain), Some(key)) => parse(&chain, &key, provider).map(Some),
        (Some(_), None) => bail!("client-certificate is set, but client-key is not"),
        // client-go ignores a key that has no certificate.
        (None, _) => Ok(None),
    }
}

fn load(field: &str, data: Option<&str>, file: Option<&str>) -> anyhow::Result<Option<Vec<u8>>> {
    let decode = |data: &str| {
        // Go's decoder skips line breaks. Ours would quote a part of the key in its error.
        let decoded = BASE64_STANDARD.decode(data.replace(['\r', '\n'], "")).ok();
        decoded.with_context(|| format!("{field}-data is not base64"))
    };
    let read = |file| fs::read(file).with_context(|| format!("cannot read the {field} {file}"));
    data.map(decode).or_else(|| file.map(read)).transpose()
}

fn parse(chain: &[u8], key: &[u8], provider: &CryptoProvider) -> anyhow::Result<CertifiedKey> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(chain).collect();
    let chain = chain.context("client-certificate is not valid PEM")?;
    let leaf = chain.first().context("client-certificate holds no certificate in PEM")?;
    let key = PrivateKeyDer::from_pem_slice(key).ok();
    let key = key.context("client-key holds no unencrypted private key in PEM")?;
    let key = provider.key_provider.load_private_key(key).context("client-key cannot be used")?;
    if let (Some(certified), Some(actual)) = (public_key(leaf), key.public_key()) {
        ensure!(actual.ends_with(&certified), "client-key is not the key of client-certificate");
    }
    Ok(CertifiedKey::new(chain, key))
}

/// The SubjectPublicKeyInfo without its outer tag and length. The parser for CAs reads version 1.
fn public_key(certificate: &CertificateDer<'_>) -> Option<Vec<u8>> {
    let mut store = RootCertStore::empty();
    store.add(certificate.clone()).ok()?;
    Some(store.roots.pop()?.subject_public_key_info.to_vec())
}

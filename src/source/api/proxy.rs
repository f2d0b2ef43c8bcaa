//! Which proxy, if any, leads to the API server. The rules are those of Go's `httpproxy`.
//!
//! The matchers of kube and hyper-util differ from it on ports, loopback and malformed entries.

mod connector;
mod no_proxy;

use std::{env, fmt};

use anyhow::anyhow;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderValue;
use http::uri::{Authority, Scheme, Uri};
use kube::Config;
use percent_encoding::percent_decode_str;
use sluice_status::Diagnosis;
use tracing::warn;

pub(super) use self::connector::Connector;

/// It has no `Debug`, and its errors do not quote the URL, because that may hold a password.
#[derive(Clone)]
pub(super) struct Proxy {
    protocol: Protocol,
    /// With a port and without credentials, as a connector needs it.
    address: Uri,
    credentials: Option<Credentials>,
    /// The variable or field that names it.
    setting: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Protocol {
    Http,
    Https,
    Socks5,
}

#[derive(Clone)]
struct Credentials {
    user: Vec<u8>,
    password: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
enum InvalidProxy {
    #[error("its scheme is not http, https or socks5")]
    Scheme,
    #[error("its host or port is not valid")]
    Address,
}

impl Proxy {
    /// The kubeconfig's `proxy-url` wins over the environment, `NO_PROXY` included.
    pub(super) fn choose(config: &Config) -> anyhow::Result<Option<Self>> {
        let Some(url) = &config.proxy_url else {
            return Ok(Self::from_variables(&config.cluster_url, |name| env::var(name).ok()));
        };
        Self::parse(&url.to_string(), "proxy-url").map(Some).map_err(|error| {
            let problem = format!("the kubeconfig's proxy-url cannot be used: {error}");
            anyhow!(Diagnosis::new(problem, "use http://HOST:PORT"))
        })
    }

    fn from_variables(server: &Uri, variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let first_set = |names: [&'static str; 2]| {
            let set = |name| Some((name, variable(name).filter(|value| !value.is_empty())?));
            names.into_iter().find_map(set)
        };
        let (names, default_port) = match server.scheme_str() {
            Some("https") => (["HTTPS_PROXY", "https_proxy"], 443),
            _ => (["HTTP_PROXY", "http_proxy"], 80),
        };
        let (name, url) = first_set(names)?;
        let (_, exempt) = first_set(["NO_PROXY", "no_proxy"]).unwrap_or_default();
        if no_proxy::covers(&exempt, server.host()?, server.port_u16().unwrap_or(default_port)) {
            return None;
        }
        let ignore = |error: &_| warn!("{name} is ignored, as {error}; use http://HOST:PORT");
        Self::parse(&url, name).inspect_err(ignore).ok()
    }

    /// `Uri` would refuse characters that people leave unescaped, such as that in `DOMAIN\user`.
    fn parse(url: &str, setting: &'static str) -> Result<Self, InvalidProxy> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        let (protocol, scheme, default_port) = match scheme.to_ascii_lowercase().as_str() {
            "http" => (Protocol::Http, "http", 80),
            "https" => (Protocol::Https, "https", 443),
            "socks5" | "socks5h" => (Protocol::Socks5, "http", 1080),
            _ => return Err(InvalidProxy::Scheme),
        };
        let (credentials, rest) = match rest.rsplit_once('@') {
            Some((credentials, rest)) => (Some(Credentials::parse(credentials)), rest),
            None => (None, rest),
        };
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        let parsed: Authority = authority.parse().map_err(|_| InvalidProxy::Address)?;
        let host = parsed.host();
        let port = match authority.strip_prefix(host).map(|it| it.trim_start_matches(':')) {
            Some("") => default_port,
            _ => parsed.port_u16().filter(|_| !host.is_empty()).ok_or(InvalidProxy::Address)?,
        };
        let address = format!("{scheme}://{host}:{port}").parse();
        Ok(Self {
            protocol,
            address: address.map_err(|_| InvalidProxy::Address)?,
            credentials,
            setting,
        })
    }

    pub(super) fn uses_tls(&self) -> bool {
        self.protocol == Protocol::Https
    }

    /// Whether the proxy is sent the requests for `server` themselves, and opens no tunnel.
    pub(super) fn forwards_to(&self, server: &Uri) -> bool {
        self.protocol != Protocol::Socks5 && server.scheme() == Some(&Scheme::HTTP)
    }

    /// The value of `Proxy-Authorization`.
    pub(super) fn authorization(&self) -> Option<HeaderValue> {
        let Credentials { user, password } = self.credentials.as_ref()?;
        let encoded = BASE64_STANDARD.encode([&user[..], b":", password].concat());
        let mut header = HeaderValue::try_from(format!("Basic {encoded}")).ok()?;
        header.set_sensitive(true);
        Some(header)
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = self.address.authority().map_or("", Authority::as_str);
        write!(formatter, "the proxy {address} that {} names", self.setting)
    }
}

impl Credentials {
    fn parse(text: &str) -> Self {
        let (user, password) = text.split_once(':').unwrap_or((text, ""));
        let [user, password] = [user, password].map(|it| percent_decode_str(it).collect());
        Self { user, password }
    }
}

#[cfg(test)]
mod tests;

//! The bearer token of a kubeconfig or a service account, read as client-go reads it.
//!
//! kube does not trim a token file, prefers `token` to it, and panics on a `token` with a newline.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use http::HeaderValue;
use kube::config::AuthInfo;
use parking_lot::Mutex;
use secrecy::ExposeSecret;
use tracing::debug;

/// The kubelet replaces a token at least two minutes before it expires.
const REREAD_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub(super) enum TokenError {
    #[error("cannot read the token file {}", .0.display())]
    Unreadable(PathBuf, #[source] io::Error),
    #[error("the token file {} is empty, or holds more than one line", .0.display())]
    MalformedFile(PathBuf),
    #[error("the token is blank, or holds more than one line")]
    Malformed,
}

pub(super) struct BearerToken {
    file: Option<PathBuf>,
    current: Mutex<Current>,
}

struct Current {
    header: HeaderValue,
    read_at: Instant,
}

impl BearerToken {
    /// The file wins. `token` serves until the file can be read.
    pub(super) fn of(user: &AuthInfo) -> Result<Option<Self>, TokenError> {
        let file = user.token_file.as_ref().map(PathBuf::from);
        let header = match (file.as_deref().map(read), &user.token) {
            (None, None) => return Ok(None),
            (Some(Ok(header)), _) => header,
            (_, Some(token)) => header(token.expose_secret()).ok_or(TokenError::Malformed)?,
            (Some(Err(error)), None) => return Err(error),
        };
        Ok(Some(Self { file, current: Mutex::new(Current { header, read_at: Instant::now() }) }))
    }

    /// The value of `Authorization` for a request that is sent at `now`.
    pub(super) fn header(&self, now: Instant) -> HeaderValue {
        let mut current = self.current.lock();
        if let Some(file) = &self.file
            && now.duration_since(current.read_at) >= REREAD_INTERVAL
        {
            current.read_at = now;
            match read(file) {
                Ok(header) => current.header = header,
                Err(error) => debug!("the old token stays: {error}"),
            }
        }
        current.header.clone()
    }
}

fn read(path: &Path) -> Result<HeaderValue, TokenError> {
    let bytes = fs::read(path).map_err(|it| TokenError::Unreadable(path.into(), it))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    header(&text).ok_or_else(|| TokenError::MalformedFile(path.into()))
}

fn header(token: &str) -> Option<HeaderValue> {
    let token = Some(token.trim()).filter(|token| !token.is_empty())?;
    let mut header = HeaderValue::try_from(format!("Bearer {token}")).ok()?;
    header.set_sensitive(true);
    Some(header)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_is_read_each_minute_and_the_last_good_token_stays() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("token");
        let user = AuthInfo {
            token: Some("inline".into()),
            token_file: Some(path.display().to_string()),
            ..AuthInfo::default()
        };
        let token = BearerToken::of(&user).unwrap().unwrap();
        let mut now = Instant::now();
        assert_eq!(token.header(now), "Bearer inline");
        for (content, expected) in [("a\n", "a"), ("", "a"), ("b\nc", "a"), ("\u{feff} d\r\n", "d")]
        {
            fs::write(&path, content).unwrap();
            now += REREAD_INTERVAL;
            assert_eq!(token.header(now), format!("Bearer {expected}"));
        }
        fs::write(&path, "too-soon").unwrap();
        assert_eq!(token.header(now), "Bearer d");
    }
}

//! The result of a probe: a backend's answer, or the way in which the connection failed.

use std::{
    io::{self, ErrorKind},
    net::IpAddr,
};

/// What a backend said.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Answer {
    /// The name of its host.
    pub pod: String,
    /// The source address that it saw.
    pub source: IpAddr,
}

impl Answer {
    pub(crate) fn to_line(&self) -> String {
        format!("{} {}\n", self.pod, self.source)
    }

    pub(crate) fn parse(line: &[u8]) -> io::Result<Self> {
        let line = String::from_utf8_lossy(line);
        (line.trim_end().split_once(' '))
            .and_then(|(pod, source)| Some(Self { pod: pod.into(), source: source.parse().ok()? }))
            .ok_or_else(|| io::Error::other(format!("not a backend's answer: {line:?}")))
    }
}

/// What became of a probe.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// A backend answered.
    Answered(Answer),
    /// An ICMP error or a reset answered the first packet.
    Refused,
    /// Nothing came back.
    Silent,
    /// An open connection was reset or closed.
    Reset,
    /// Any other error.
    Failed(String),
}

impl Outcome {
    /// The outcome in which `pod` answers and sees `source`.
    pub fn answered(pod: &str, source: IpAddr) -> Self {
        Self::Answered(Answer { pod: pod.into(), source })
    }

    /// The name of the pod that answered, if one did.
    pub fn pod(&self) -> Option<&str> {
        match self {
            Self::Answered(answer) => Some(&answer.pod),
            _ => None,
        }
    }
}

impl From<io::Error> for Outcome {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::Refused,
            ErrorKind::TimedOut | ErrorKind::WouldBlock => Self::Silent,
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof => {
                Self::Reset
            }
            _ => Self::Failed(error.to_string()),
        }
    }
}

/// A send fails with EPERM when the sender's own rules drop or reject the packet. What comes
/// back tells the two apart.
pub(crate) fn ignore_local_drop(sent: io::Result<usize>) -> io::Result<()> {
    match sent {
        Err(error) if error.kind() != ErrorKind::PermissionDenied => Err(error),
        _ => Ok(()),
    }
}

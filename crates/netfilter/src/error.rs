use std::io;

use nix::errno::Errno;

/// Why a request to netfilter failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel refused the request. If that was a batch, none of it was applied.
    #[error("the kernel refused to {request}: {}", .errno.desc())]
    Refused {
        /// The request, as words that can follow "refused to".
        request: String,
        /// The kernel's reason.
        errno: Errno,
    },
    /// The socket failed or replies were lost. A batch may or may not have been applied.
    #[error("netlink: {0}")]
    Socket(#[from] io::Error),
    /// A reply could not be understood.
    #[error("the kernel sent a malformed netlink reply")]
    Malformed,
}

impl Error {
    /// The system's error number, if there is one.
    pub fn errno(&self) -> Option<Errno> {
        match self {
            Self::Refused { errno, .. } => Some(*errno),
            Self::Socket(error) => error.raw_os_error().map(Errno::from_raw),
            Self::Malformed => None,
        }
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::Socket(errno.into())
    }
}

impl From<netlink_packet_core::DecodeError> for Error {
    fn from(_: netlink_packet_core::DecodeError) -> Self {
        Self::Malformed
    }
}

//! Why a control call was refused.

use std::fmt;

use crate::{Gid, QpKind, QpState};

/// The result of a control call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A kind of object that an adapter holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Resource {
    Pd,
    Uar,
    Key,
    Cq,
    Srq,
    /// A QP or a DCT.
    Qp,
    /// Memory that is registered for rings and doorbell records.
    Umem,
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pd => "protection domain",
            Self::Uar => "UAR page",
            Self::Key => "memory key",
            Self::Cq => "CQ",
            Self::Srq => "SRQ",
            Self::Qp => "QP",
            Self::Umem => "umem",
        })
    }
}

/// Why a control call was refused. A refused call changes nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("there is no {resource} {number:#x}")]
    NotFound { resource: Resource, number: u32 },
    #[error("{resource} {number:#x} is still in use; destroy what refers to it first")]
    Busy { resource: Resource, number: u32 },
    #[error("the adapter holds at most {limit} {resource}s; release one first")]
    Exhausted { resource: Resource, limit: u32 },
    #[error("pinning {requested} bytes on top of {pinned} exceeds the memlock limit of {limit}")]
    Memlock {
        requested: u64,
        pinned: u64,
        limit: u64,
    },
    #[error("{kind:?} QP {qpn:#x} cannot go from {from:?} to {to:?}{detail}")]
    Transition {
        qpn: u32,
        kind: QpKind,
        from: QpState,
        to: QpState,
        detail: String,
    },
    #[error("{requested} bytes of device memory on top of {used} exceed the adapter's {limit}")]
    NoDeviceMemory {
        requested: u64,
        used: u64,
        limit: u64,
    },
    #[error("no port on the fabric has the GID {0}")]
    Unreachable(Gid),
    #[error("this adapter has no {0}")]
    Unsupported(&'static str),
    #[error("the adapter has had a fatal error; only destroying objects works")]
    Fatal,
    #[error("the call failed because a fault was injected")]
    Injected,
    #[error("{call} failed: {}", std::io::Error::from_raw_os_error(*errno))]
    Os { call: &'static str, errno: i32 },
}

impl Error {
    /// The `errno` that the kernel gives in this case.
    #[doc(hidden)]
    pub fn errno(&self) -> i32 {
        match self {
            Self::Invalid(_) | Self::NotFound { .. } | Self::Transition { .. } => libc::EINVAL,
            Self::Busy { .. } => libc::EBUSY,
            Self::Exhausted { .. }
            | Self::Memlock { .. }
            | Self::NoDeviceMemory { .. }
            | Self::Injected => libc::ENOMEM,
            Self::Unreachable(_) => libc::ETIMEDOUT,
            Self::Unsupported(_) => libc::EOPNOTSUPP,
            Self::Fatal => libc::EIO,
            Self::Os { errno, .. } => *errno,
        }
    }

    pub(crate) fn os(call: &'static str, error: &std::io::Error) -> Self {
        let errno = error.raw_os_error().unwrap_or(libc::EIO);
        Self::Os { call, errno }
    }
}

/// Refuses with [`Error::Invalid`] unless `condition` holds.
pub(crate) fn require(condition: bool, problem: impl FnOnce() -> String) -> Result<()> {
    if condition {
        Ok(())
    } else {
        Err(Error::Invalid(problem()))
    }
}

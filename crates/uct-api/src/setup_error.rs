//! Errors of the control path: opening, registering and connecting.

use std::io;

/// Why a device, an interface, memory or an endpoint could not be set up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// A setting is outside what the transport or the device allows.
    #[error("{name} is {value}; set it to {allowed}")]
    #[non_exhaustive]
    InvalidSetting {
        /// The setting.
        name: &'static str,
        /// Its value.
        value: String,
        /// What it accepts.
        allowed: String,
    },
    /// Bytes from a peer are not a valid address or key.
    #[error("malformed {what}: {problem}; pass the peer's bytes whole and unchanged")]
    #[non_exhaustive]
    Malformed {
        /// What the bytes should have been.
        what: &'static str,
        /// What is wrong with them.
        problem: String,
    },
    /// The peer's address is valid, but this interface cannot reach it.
    #[error("the peer is unreachable: {0}")]
    Unreachable(String),
    /// The endpoint already has a peer.
    #[error("the endpoint is already connected; create a new endpoint for another peer")]
    AlreadyConnected,
    /// The interface has as many endpoints as it may.
    #[error(
        "the interface has its limit of {0} endpoints; close some and call progress(), or raise \
         max_endpoints"
    )]
    TooManyEndpoints(usize),
    /// The operating system has no memory to give.
    #[error("cannot allocate {bytes} bytes: {source}; ask for less, or shorten the queues")]
    #[non_exhaustive]
    OutOfMemory {
        /// The size of the request.
        bytes: usize,
        /// What the system said.
        source: io::Error,
    },
    /// An error that operations have too.
    #[error(transparent)]
    Operation(#[from] crate::Error),
}

impl SetupError {
    /// An [`InvalidSetting`](SetupError::InvalidSetting). `allowed` completes "set it to".
    pub fn invalid_setting(
        name: &'static str,
        value: impl ToString,
        allowed: impl Into<String>,
    ) -> SetupError {
        SetupError::InvalidSetting {
            name,
            value: value.to_string(),
            allowed: allowed.into(),
        }
    }

    /// A [`Malformed`](SetupError::Malformed).
    pub fn malformed(what: &'static str, problem: impl Into<String>) -> SetupError {
        SetupError::Malformed {
            what,
            problem: problem.into(),
        }
    }

    /// Checks that a numeric setting lies in `allowed`.
    pub fn check_setting(
        name: &'static str,
        value: usize,
        allowed: std::ops::RangeInclusive<usize>,
    ) -> Result<(), SetupError> {
        if allowed.contains(&value) {
            return Ok(());
        }
        let range = format!("a value from {} to {}", allowed.start(), allowed.end());
        Err(SetupError::invalid_setting(name, value, range))
    }
}

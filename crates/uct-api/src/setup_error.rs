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
    /// libibverbs and libmlx5 are missing or too old. The text says what to install.
    #[error("{0}")]
    NoRdmaCore(String),
    /// No device has this name.
    #[error("there is no RDMA device {name:?}; {}", choices(.available))]
    NoDevice {
        /// The name asked for.
        name: String,
        /// The names that exist.
        available: Vec<String>,
    },
    /// The device exists but cannot carry traffic, as when its port is down.
    #[error("cannot use {device}: {reason}")]
    Unusable {
        /// The device.
        device: String,
        /// The cause and its remedy.
        reason: String,
    },
    /// The process may not lock this much memory.
    #[error(
        "cannot pin {requested} bytes for a {what} on top of {pinned}: the locked-memory limit is \
         {limit} bytes; raise it with `ulimit -l unlimited`, memlock in /etc/security/limits.conf, \
         or LimitMEMLOCK= in the unit of the service that starts this process"
    )]
    MemlockLimit {
        /// What the memory was for.
        what: &'static str,
        /// Bytes asked for.
        requested: u64,
        /// Bytes that the process had pinned already.
        pinned: u64,
        /// `RLIMIT_MEMLOCK`.
        limit: u64,
    },
    /// The device has run out of one kind of object.
    #[error(
        "{device} has no room for another {what}{}: {source}; release some and try again, or, if \
         few are in use, free host memory",
        .limit.map_or(String::new(), |limit| format!(" (it holds {limit} for all processes together)"))
    )]
    Exhausted {
        /// The device.
        device: String,
        /// The kind of object.
        what: &'static str,
        /// How many the device holds, if it says.
        limit: Option<usize>,
        /// What the driver said.
        source: io::Error,
    },
    /// The driver refused a call for another reason.
    #[error("{call} failed on {device}: {source}; {remedy}")]
    Driver {
        /// The device.
        device: String,
        /// The call.
        call: &'static str,
        /// What the driver said.
        source: io::Error,
        /// What to try.
        remedy: &'static str,
    },
    /// The device was opened before a `fork`, and this is the child.
    #[error("{0} was opened by the parent of this forked process; open it again in the child")]
    Forked(String),
    /// An error that operations have too.
    #[error(transparent)]
    Operation(#[from] crate::Error),
}

fn choices(available: &[String]) -> String {
    if available.is_empty() {
        return "this host shows none: load the kernel modules mlx5_ib and ib_uverbs, give a \
                container /dev/infiniband, or use the emulator with `mlx5-emu run -- COMMAND`"
            .into();
    }
    format!("use one of {}", available.join(", "))
}

/// A runtime on top of this library can report its own settings and addresses in the same words.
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

    /// A [`Malformed`](SetupError::Malformed). `what` names the bytes, as in "worker address", and
    /// `problem` is a clause such as "its version is 3".
    pub fn malformed(what: &'static str, problem: impl Into<String>) -> SetupError {
        SetupError::Malformed {
            what,
            problem: problem.into(),
        }
    }

    /// Checks that a numeric setting lies in `allowed`. If not, the error is an
    /// [`InvalidSetting`](SetupError::InvalidSetting) that gives the range.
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

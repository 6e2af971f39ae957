//! UCX's status codes, and how our errors and panics become them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use uct::{Cause, Error, SetupError};

use crate::host::{Level, log};

/// `ucs_status_t`, which is a packed enumeration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(i8);

impl Status {
    pub const OK: Status = Status(0);
    pub const IN_PROGRESS: Status = Status(1);
    pub const NO_RESOURCE: Status = Status(-2);
    pub const IO_ERROR: Status = Status(-3);
    pub const NO_MEMORY: Status = Status(-4);
    pub const INVALID_PARAM: Status = Status(-5);
    pub const UNREACHABLE: Status = Status(-6);
    pub const NO_DEVICE: Status = Status(-14);
    pub const BUSY: Status = Status(-15);
    pub const CANCELED: Status = Status(-16);
    pub const EXCEEDS_LIMIT: Status = Status(-21);
    pub const UNSUPPORTED: Status = Status(-22);
    pub const NOT_CONNECTED: Status = Status(-24);
    pub const CONNECTION_RESET: Status = Status(-25);
    pub const ENDPOINT_TIMEOUT: Status = Status(-80);

    /// As the result of a call that otherwise returns a length.
    pub const fn as_length(self) -> isize {
        self.0 as isize
    }

    #[inline(always)]
    pub fn of(result: Result<(), impl Into<Status>>) -> Status {
        result.map_or_else(Into::into, |()| Status::OK)
    }
}

impl From<Cause> for Status {
    fn from(cause: Cause) -> Status {
        match cause {
            Cause::PeerUnreachable | Cause::ReceiverNotReady => Status::ENDPOINT_TIMEOUT,
            Cause::RemoteAccess | Cause::RemoteRejected | Cause::Invalidated => {
                Status::CONNECTION_RESET
            }
            Cause::Canceled | Cause::Closed => Status::CANCELED,
            _ => Status::IO_ERROR,
        }
    }
}

/// A status has no room for the numbers, so the caller's mistakes are also logged.
impl From<Error> for Status {
    #[cold]
    fn from(error: Error) -> Status {
        let status = match error {
            Error::NoResource => return Status::NO_RESOURCE,
            Error::Failed(cause) => return cause.into(),
            Error::Unsupported(_) => Status::UNSUPPORTED,
            Error::NotConnected => Status::NOT_CONNECTED,
            _ => Status::INVALID_PARAM,
        };
        log(Level::Error, &error);
        status
    }
}

impl From<SetupError> for Status {
    fn from(error: SetupError) -> Status {
        log(Level::Error, &error);
        Status::quietly(&error)
    }
}

impl Status {
    pub fn quietly(error: &SetupError) -> Status {
        match error {
            SetupError::InvalidSetting { .. } | SetupError::Malformed { .. } => {
                Status::INVALID_PARAM
            }
            SetupError::Unreachable(_) => Status::UNREACHABLE,
            SetupError::OutOfMemory { .. } => Status::NO_MEMORY,
            SetupError::NoDevice { .. } | SetupError::Unusable { .. } => Status::NO_DEVICE,
            SetupError::MemlockLimit { .. } | SetupError::TooManyEndpoints(_) => {
                Status::EXCEEDS_LIMIT
            }
            _ => Status::IO_ERROR,
        }
    }
}

/// Runs the body of a function that C calls. A panic gives `failure`.
#[inline(always)]
pub fn guard<T>(failure: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(failure)
}

/// [`guard`] for a body that uses `?`.
#[inline(always)]
pub fn attempt(body: impl FnOnce() -> Result<(), Status>) -> Status {
    guard(Status::IO_ERROR, || Status::of(body()))
}

/// Stands for any call that we do not offer, whether it returns a status or a length.
pub extern "C" fn unsupported() -> isize {
    Status::UNSUPPORTED.as_length()
}

/// Stands for any call that leaves us nothing to do.
pub extern "C" fn succeed() -> Status {
    Status::OK
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_reaches_c_as_a_status() {
        assert_eq!(attempt(|| panic!("a bug")), Status::IO_ERROR);
        assert_eq!(attempt(|| Err(Status::BUSY)), Status::BUSY);
    }
}

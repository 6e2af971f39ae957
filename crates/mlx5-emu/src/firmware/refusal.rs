//! Why a command was refused, and the status for each error of the adapter.

use mlx5_abi::cmd::Status;

use crate::Error;

/// Why a command was refused. Hardware gives only the status, and an undocumented syndrome.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason} (status {status})")]
#[non_exhaustive]
pub struct Refusal {
    /// What the output mailbox says.
    pub status: Status,
    /// The cause, in words.
    pub reason: String,
    pub(crate) cause: Error,
}

pub type Result<T = ()> = std::result::Result<T, Refusal>;

pub fn refuse<T>(status: Status, reason: impl Into<String>) -> Result<T> {
    let reason = reason.into();
    let cause = Error::Invalid(reason.clone());
    Err(Refusal {
        status,
        reason,
        cause,
    })
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::NotFound { .. } => Status::BAD_RESOURCE,
            Error::Busy { .. } => Status::RESOURCE_BUSY,
            Error::Exhausted { .. } => Status::EXCEEDS_LIMIT,
            Error::Memlock { .. } | Error::NoDeviceMemory { .. } | Error::Injected => {
                Status::NO_RESOURCES
            }
            Error::Transition { .. } => Status::BAD_QP_STATE,
            Error::Fatal | Error::Os { .. } => Status::INTERNAL_ERROR,
            Error::Invalid(_) | Error::Unreachable(_) | Error::Unsupported(_) => Status::BAD_PARAM,
        };
        let reason = error.to_string();
        Self {
            status,
            reason,
            cause: error,
        }
    }
}

//! How a peer finds a worker.

use uct::SetupError;

use crate::Error;
use crate::wire::{Card, frame};

/// The address of a worker, with all its interfaces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(pub(crate) Card);

impl Address {
    /// The worker's [`name`](crate::Config::name).
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The address as bytes, which carry the version of their format.
    pub fn pack(&self) -> Vec<u8> {
        frame::seal(&self.0)
    }

    /// Reads what [`Address::pack`] wrote.
    pub fn unpack(bytes: &[u8]) -> Result<Address, Error> {
        let malformed = |problem| SetupError::malformed("worker address", problem);
        let card: Card = frame::open(bytes).map_err(malformed)?;
        match card.is_valid() {
            true => Ok(Address(card)),
            false => Err(malformed("one of its values is out of range".into()).into()),
        }
    }
}

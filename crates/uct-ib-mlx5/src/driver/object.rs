//! Ownership of what a driver creates, when destroying it can fail.

use std::any::Any;
use std::io;

use uct_support::log;

use super::refusal::{Refusal, Result};

/// A driver's own type for one of the adapter's objects.
///
/// Dropping one that could not be destroyed leaks whatever memory of its own the adapter can reach.
pub(super) trait Resource: Any + Send + Sync {
    /// Destroys the adapter's object. After an error that object works as before, and the call can
    /// be repeated. After success the value is only dropped.
    ///
    /// The default suits an object through which the adapter reaches no host memory, and leaves it
    /// to `Drop`.
    fn destroy(&mut self) -> Result<()> {
        Ok(())
    }

    /// Drops it, with the promise that the memory which it was given is never freed.
    fn leak(self: Box<Self>) {}
}

/// What is left of a destroyed object.
impl Resource for () {}

/// Something that a driver created. Dropping it destroys it, and logs a failure.
pub struct Object(Box<dyn Resource>);

impl Object {
    pub(super) fn new(resource: impl Resource) -> Object {
        Object(Box::new(resource))
    }

    /// Success proves that the adapter has let go of it. After an error it works as before.
    /// Repeating the call is harmless either way.
    pub fn destroy(&mut self) -> Result<()> {
        self.0.destroy()?;
        self.0 = Box::new(());
        Ok(())
    }

    /// As [`Resource::leak`].
    pub fn leak(&mut self) {
        std::mem::replace(&mut self.0, Box::new(())).leak();
    }

    /// The driver's own type behind it.
    pub(super) fn downcast<T: Resource>(&self) -> Result<&T> {
        (&*self.0 as &dyn Any).downcast_ref().ok_or_else(|| {
            let problem = "it is destroyed, or belongs to another device";
            let error = io::Error::new(io::ErrorKind::InvalidInput, problem);
            Refusal::new("using a queue", error)
        })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if let Err(Refusal { call, error, .. }) = self.0.destroy() {
            log::error!(call, %error, "leaking an object of the adapter, and its memory");
        }
    }
}

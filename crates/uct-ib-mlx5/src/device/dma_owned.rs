//! Memory that an interface's queues may read or write.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use uct_support::log;

use super::context::QueueContext;

/// A value that owns memory which may be posted to the queues; see
/// [`Queues::dma_owned`](crate::Queues::dma_owned).
///
/// Dropping it [halts all the queues](crate::Queues::halt_all) first. If they cannot be halted, the
/// value is leaked. So the order in which a transport drops its parts does not matter.
pub struct DmaOwned<T> {
    value: ManuallyDrop<T>,
    context: Arc<QueueContext>,
}

impl<T> DmaOwned<T> {
    pub(super) fn new(context: &Arc<QueueContext>, value: T) -> Self {
        Self {
            value: ManuallyDrop::new(value),
            context: Arc::clone(context),
        }
    }
}

impl<T> Deref for DmaOwned<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for DmaOwned<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for DmaOwned<T> {
    fn drop(&mut self) {
        match self.context.halt_all() {
            // SAFETY: nothing uses the value after this.
            Ok(_) => unsafe { ManuallyDrop::drop(&mut self.value) },
            Err(error) => log::error!(
                %error,
                owner = std::any::type_name::<T>(),
                "leaking an interface's buffers: its queues cannot be stopped, so the adapter may \
                 still use them"
            ),
        }
    }
}

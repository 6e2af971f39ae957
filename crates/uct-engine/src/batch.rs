//! [`Sender::batch`](uct_api::Sender::batch), and the guard that keeps it right across a panic.

use uct_support::Finally;

/// The two ends of a doorbell batch.
pub trait Batching {
    /// Defers doorbells. Returns false if they were deferred already.
    fn begin_batch(&mut self) -> bool;

    /// Rings the deferred doorbells, and defers no more.
    fn end_batch(&mut self);
}

/// Runs `post` inside a batch, which ends with the outermost call.
#[inline(always)]
pub fn batch<S: Batching, R>(sender: &mut S, post: impl FnOnce(&mut S) -> R) -> R {
    let outermost = sender.begin_batch();
    let sender = Finally(sender, |sender: &mut S| {
        if outermost {
            sender.end_batch();
        }
    });
    post(sender.0)
}

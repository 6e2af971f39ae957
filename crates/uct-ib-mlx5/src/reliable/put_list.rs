//! Many puts with one doorbell and one completion.

use mlx5_abi::Opcode;
use mlx5_abi::wqe::flags;
use uct_api::transport::Held;
use uct_api::{Error, Limit, Remote, Span};

use super::ops::{Ending, Op};
use super::{Kind, Need, Operations, Route};

impl<R: Route> Operations<R> {
    /// Each piece is a WQE of one block. They are admitted together, so all are posted or none.
    ///
    /// # Safety
    /// As for [`Ep::put_list_raw`](uct_api::Ep::put_list_raw), unless what `hold` returns keeps the
    /// spans alive.
    pub(super) unsafe fn write_list(
        &mut self,
        pieces: impl ExactSizeIterator<Item = Result<(Span, Remote), Error>> + Clone,
        token: u64,
        hold: impl FnOnce() -> Held,
    ) -> Result<(), Error> {
        // A DCI may be taken from an endpoint between two WQEs, and its WQEs vary in size.
        if R::MAX_ADDRESS != 0 {
            return Err(Error::Unsupported("put_list; use put_zcopy inside batch()"));
        }
        let (ep, count, resources) = (self.0.id(), pieces.len(), self.0.resources());
        Error::check_limit(Limit::Spans, count, resources.sizes.max_put_list)?;
        if count == 0 {
            return Err(Error::Unsupported("an empty put_list"));
        }
        for piece in pieces.clone() {
            let (span, _) = piece?;
            resources.domain.check(&span)?;
            Error::check_limit(Limit::PutZcopy, span.len(), resources.sizes.max_message)?;
        }
        let need = Need {
            kind: Kind::Put,
            blocks: count as u16,
            signaled: true,
        };
        if !resources.ops.has_room() {
            return Err(super::admission::refuse_shared(self.0.reborrow(), need));
        }
        let mut post = self.0.admit(need)?;
        let granted = post.permit.flags;
        let outermost = post.resources.doorbell.begin_batch();
        for (n, (span, to)) in pieces.flatten().enumerate() {
            let fence = if n == 0 { flags::FENCE_MASK } else { 0 };
            let signal = if n + 1 == count {
                flags::COMPLETION_MASK
            } else {
                0
            };
            (post.permit.blocks, post.permit.flags) = (1, granted & (fence | signal));
            let target = post.target(to);
            // SAFETY: three segments fit a block, and the caller answers for the span.
            unsafe {
                post.write(Opcode::RDMA_WRITE, 0, 0, |wqe| {
                    wqe.push(&target);
                    wqe.push_data(span.as_ptr(), span.len(), span.local_key());
                });
            }
        }
        if outermost {
            // No other ring can have been deferred since.
            let doorbell = &mut post.resources.doorbell;
            doorbell.end_batch();
            doorbell.next_deferred();
            doorbell.ring_deferred(&mut post.queue.ring);
        }
        post.resources.counters.puts += count as u64;
        let mut op = Op::new(Ending::Notify, token);
        op.held = hold();
        post.track(ep, op);
        Ok(())
    }
}

//! Remote flush: a read, which PCIe lets pass no earlier write, of a word that every peer knows.

use mlx5_abi::wqe::SEG_SIZE;
use mlx5_abi::{Opcode, RemoteAddrSeg};
use uct_api::Error;

use super::ops::{Ending, Op};
use super::{Kind, Operations, Route};

impl<R: Route> Operations<R> {
    pub(super) fn read_flush_key(&mut self, token: u64) -> Result<(), Error> {
        let (ep, need) = (self.0.id(), self.need(Kind::Read, 2 * SEG_SIZE, true));
        let Some(key) = self.0.peer_keys().flush_key() else {
            // An endpoint that has failed, or has no peer yet, says so.
            return Err(match self.0.probe(need) {
                Ok(()) | Err(Error::NoResource) => Error::Unsupported(
                    "flush_remote to a peer whose address has no flush key, which needs DEVX there",
                ),
                Err(error) => error,
            });
        };
        let resources = self.0.resources();
        if resources.port.limits().offloads.out_of_order || resources.copies.is_some() {
            self.0.fence();
        }
        let has_room = self.0.resources().ops.has_room();
        self.admit(need, has_room, |post| {
            let mut post = post?;
            let resources = &*post.resources;
            let unread = resources.reply_slot(resources.ops.capacity());
            let local_key = resources.replies.local_key();
            // SAFETY: the blocks were counted above, and the reply goes to the slot that nobody reads.
            unsafe {
                post.write(Opcode::RDMA_READ, 0, 0, |wqe| {
                    wqe.push(&RemoteAddrSeg::new(0, key));
                    wqe.push_data(unread.cast(), size_of::<u64>(), local_key);
                });
            }
            post.resources.counters.flushes += 1;
            post.track(ep, Op::new(Ending::Notify, token));
            Ok(())
        })
    }
}

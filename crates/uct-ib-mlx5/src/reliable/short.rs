//! Messages and puts whose data is in the WQE.

use mlx5_abi::wqe::{BLOCK_SIZE, SEG_SIZE, flags};
use mlx5_abi::{InlineSeg, Opcode};
use uct_api::transport::passes;
use uct_api::{AmId, Error, Remote};

use super::admission::out_of_line;
use super::{AM_HEADER, Kind, Need, Operations, Route, long_short};
use crate::ring::Wqe;

/// A leaf of its own for a WQE of one block, which needs no loop and no call to copy.
const fn one_block(kind: Kind) -> Need {
    Need {
        kind,
        blocks: 1,
        signaled: false,
    }
}

impl<R: Route> Operations<R> {
    #[inline(always)]
    pub(super) fn send_short<'a>(
        &mut self,
        id: AmId,
        parts: impl AsRef<[&'a [u8]]>,
    ) -> Result<(), Error> {
        let lengths = parts.as_ref().iter().map(|part| part.len());
        let len = lengths.fold(0, usize::saturating_add);
        let room = Wqe::inline_room(BLOCK_SIZE, SEG_SIZE + AM_HEADER);
        let address = self.0.address_size();
        if passes(address <= room) && len <= room - address {
            return self.send_inline(id, parts, len, one_block(Kind::Am));
        }
        if len > Self::WQE.am_short {
            let route = self.0.reborrow();
            return out_of_line(move || long_short::send(route, id, parts.as_ref(), len));
        }
        let need = self.need(Kind::Am, size_of::<InlineSeg>() + AM_HEADER + len, false);
        self.send_inline(id, parts, len, need)
    }

    #[inline(always)]
    fn send_inline<'a>(
        &mut self,
        id: AmId,
        parts: impl AsRef<[&'a [u8]]>,
        len: usize,
        need: Need,
    ) -> Result<(), Error> {
        self.admit(
            need,
            true,
            #[inline(always)]
            move |post| {
                let mut post = post?;
                let header = post.am_header(id);
                post.resources.counters.am_sent += 1;
                // SAFETY: the caller counted `len` and the blocks, and inline data names no memory.
                unsafe {
                    post.write(
                        Opcode::SEND,
                        flags::SOLICITED,
                        0,
                        #[inline(always)]
                        |wqe| wqe.push_inline(header, parts.as_ref(), len),
                    );
                }
                Ok(())
            },
        )
    }

    #[inline(always)]
    pub(super) fn write_short(&mut self, data: &[u8], to: Remote) -> Result<(), Error> {
        let room = Wqe::inline_room(BLOCK_SIZE, 2 * SEG_SIZE);
        let address = self.0.address_size();
        if passes(address <= room) && data.len().wrapping_sub(1) < room - address {
            return self.write_inline(data, to, one_block(Kind::Put));
        }
        if data.len() > Self::WQE.put_short {
            let route = self.0.reborrow();
            return out_of_line(move || long_short::put(route, data, to));
        }
        let inline = match data.len() {
            0 => 0,
            len => Wqe::inline_size(len),
        };
        self.write_inline(data, to, self.need(Kind::Put, SEG_SIZE + inline, false))
    }

    #[inline(always)]
    fn write_inline(&mut self, data: &[u8], to: Remote, need: Need) -> Result<(), Error> {
        self.admit(
            need,
            true,
            #[inline(always)]
            move |post| {
                let mut post = post?;
                let target = post.target(to);
                post.resources.counters.puts += 1;
                // SAFETY: the caller counted the blocks, and inline data names no memory.
                unsafe {
                    post.write(
                        Opcode::RDMA_WRITE,
                        0,
                        0,
                        #[inline(always)]
                        |wqe| {
                            wqe.push_target(target);
                            if !data.is_empty() {
                                wqe.push_inline([], &[data], data.len());
                            }
                        },
                    );
                }
                Ok(())
            },
        )
    }
}

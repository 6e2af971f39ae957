//! Operations whose data passes through a bounce buffer.

use mlx5_abi::wqe::{SEG_SIZE, flags};
use mlx5_abi::{Opcode, RemoteAddrSeg};
use uct_api::{AmId, Error, Limit, Remote};

use super::admission::refuse_shared;
use super::ops::{Ending, Op};
use super::{AM_HEADER, Kind, Need, Operations, Post, Route};

/// The size of the data segment for `len` bytes.
#[inline(always)]
fn data_size(len: usize) -> usize {
    if len == 0 { 0 } else { SEG_SIZE }
}

impl Post<'_> {
    /// Writes a WQE whose data is the first `len` bytes of the next bounce buffer, at `buffer`.
    ///
    /// # Safety
    /// The permit must be for that WQE, and the caller must then keep the buffer until it completes.
    #[inline(always)]
    unsafe fn write_bounced(
        &mut self,
        (opcode, flags): (Opcode, u8),
        target: Option<RemoteAddrSeg>,
        buffer: *const u8,
        len: usize,
    ) {
        let key = self.resources.bounce.local_key();
        // SAFETY: the caller's promise.
        unsafe {
            self.write(
                opcode,
                flags,
                0,
                #[inline(always)]
                |wqe| {
                    if let Some(target) = target {
                        wqe.push_target(target);
                    }
                    wqe.push_data(buffer, len, key);
                },
            );
        }
    }
}

impl<R: Route> Operations<R> {
    /// Lends `pack` the next bounce buffer, less `skip` bytes, if `need` could be met.
    /// Returns the buffer and the packed length.
    #[inline(always)]
    pub(super) fn pack(
        &mut self,
        need: Need,
        limit: Limit,
        skip: usize,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(*mut u8, usize), Error> {
        if self.0.resources().is_bounce_low() {
            probe_in_shortage(self.0.reborrow(), need)?;
        } else {
            self.0.probe(need)?;
        }
        let resources = self.0.resources();
        let (buffer, room) = (resources.next_bounce(), resources.sizes.segment - skip);
        // SAFETY: the buffer is free, initialised, and a segment long.
        let len = pack(unsafe { std::slice::from_raw_parts_mut(buffer.add(skip), room) });
        Error::check_limit(limit, len, room)?;
        Ok((buffer, len))
    }

    #[inline(always)]
    pub(super) fn send_packed(
        &mut self,
        id: AmId,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<usize, Error> {
        let need = self.need(Kind::Am, SEG_SIZE, false);
        let (buffer, len) = self.pack(need, Limit::AmBcopy, AM_HEADER, pack)?;
        self.admit_packed(
            need,
            #[inline(always)]
            move |post| {
                post.resources.counters.am_sent += 1;
                // SAFETY: the buffer is free and longer than the header, and is held next.
                unsafe {
                    buffer.cast::<[u8; AM_HEADER]>().write(post.am_header(id));
                    let send = (Opcode::SEND, flags::SOLICITED);
                    post.write_bounced(send, None, buffer, AM_HEADER + len);
                }
            },
        )?;
        Ok(len)
    }

    #[inline(always)]
    pub(super) fn write_packed(
        &mut self,
        pack: impl FnOnce(&mut [u8]) -> usize,
        to: Remote,
    ) -> Result<usize, Error> {
        let longest = self.need(Kind::Put, 2 * SEG_SIZE, false);
        let (buffer, len) = self.pack(longest, Limit::PutBcopy, 0, pack)?;
        self.admit_packed(
            self.need(Kind::Put, SEG_SIZE + data_size(len), false),
            #[inline(always)]
            move |post| {
                post.resources.counters.puts += 1;
                let target = Some(post.target(to));
                // SAFETY: the blocks were counted above, and the buffer is held next.
                unsafe { post.write_bounced((Opcode::RDMA_WRITE, 0), target, buffer, len) };
            },
        )?;
        Ok(len)
    }

    /// Posts what was packed, and holds its buffer. While few are left, each is signalled.
    #[inline(always)]
    pub(super) fn admit_packed(
        &mut self,
        need: Need,
        write: impl FnOnce(&mut Post<'_>),
    ) -> Result<(), Error> {
        let write = std::convert::identity(
            #[inline(always)]
            move |post: Result<Post<'_>, Error>| {
                let mut post = post?;
                write(&mut post);
                post.queue.hold_bounce(post.resources);
                Ok(())
            },
        );
        match self.0.resources().is_bounce_low() {
            true => self.admit_slowly(
                Need {
                    signaled: true,
                    ..need
                },
                true,
                write,
            ),
            false => self.admit(need, true, write),
        }
    }

    #[inline(always)]
    pub(super) fn read_to_bounce(
        &mut self,
        len: usize,
        from: Remote,
        token: u64,
    ) -> Result<(), Error> {
        let ep = self.0.id();
        let need = self.need(Kind::Read, SEG_SIZE + data_size(len), true);
        let resources = self.0.resources();
        Error::check_limit(Limit::GetBcopy, len, resources.sizes.segment)?;
        let has_shared = resources.bounce_ends.available() != 0
            && resources.ops.has_room()
            && resources.reading < resources.max_reading;
        self.admit(
            need,
            has_shared,
            #[inline(always)]
            move |post| {
                let mut post = post?;
                let (buffer, target) = (post.resources.next_bounce(), Some(post.target(from)));
                // SAFETY: the blocks were counted above, and the record keeps the buffer.
                unsafe { post.write_bounced((Opcode::RDMA_READ, 0), target, buffer, len) };
                let mut op = Op::new(Ending::LendBounce, token);
                (op.bounce, op.read_len) = (post.resources.bounce_ends.take_out(), len as u32);
                post.resources.counters.gets += 1;
                post.resources.reading += len;
                post.track(ep, op);
                Ok(())
            },
        )
    }
}

/// [`Route::probe`] while bounce buffers are short. Idle queues may be holding the others.
#[cold]
fn probe_in_shortage(mut route: impl Route, need: Need) -> Result<(), Error> {
    if route.resources().bounce_ends.available() == 0 {
        return Err(refuse_shared(route, need));
    }
    route.resources().note_shortage();
    route.probe(need)?;
    match route.waits_for_bounces() {
        Some(blocked) if route.resources().is_bounce_reserved() => {
            let ep = route.id();
            Err(route.resources().refuse_on(ep, blocked))
        }
        _ => Ok(()),
    }
}

//! Puts and gets by the adapter's DMA engine, which copies between two local keys.

use mlx5_abi::wqe::OPMOD_DMA;
use mlx5_abi::{DataSeg, Opcode};
use uct_api::transport::{Arena, NO_DMA};
use uct_api::{Domain, Error, Import, Limit, Refused, SetupError, Source, Span};

use super::ops::{Ending, Op};
use super::{Kind, Need, Operations, Resources, Route};

/// The memory that the engine works in during one copy.
const SCRATCH_SIZE: usize = 64;

/// What a copy needs until it ends, by its operation's record.
pub(super) struct Copies {
    scratch: Arena,
    /// The number of a key that was destroyed could come to mean other memory.
    pub(super) imports: Vec<Option<Import>>,
}

impl Copies {
    pub(super) fn new(domain: &Domain, records: usize) -> Result<Box<Copies>, SetupError> {
        Ok(Box::new(Copies {
            scratch: Arena::new(domain, records as u32, SCRATCH_SIZE)?,
            imports: vec![None; records],
        }))
    }
}

impl Resources {
    /// Returns the import's key.
    fn check_copy(&self, span: Span, import: &Import) -> Result<u32, Error> {
        self.copies.as_ref().ok_or(NO_DMA)?;
        self.domain.check(&span)?;
        Error::check_limit(Limit::Dma, span.len(), self.sizes.max_dma)?;
        if span.is_empty() {
            return Err(Error::Unsupported("an empty DMA copy"));
        }
        self.domain.key_of(import)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Put,
    Get,
}

impl<R: Route> Operations<R> {
    /// # Safety
    /// For a get, `buf` must have no other user.
    pub(super) unsafe fn copy<B: Source>(
        &mut self,
        direction: Direction,
        buf: B,
        (import, addr): (&Import, u64),
        token: u64,
    ) -> Result<(), Refused<B>> {
        let (ep, span, resources) = (self.0.id(), buf.span(), self.0.resources());
        let (len, key) = match resources.check_copy(span, import) {
            Ok(key) => (span.len(), key),
            Err(error) => return Err(Refused { error, buf }),
        };
        let own = DataSeg::new(span.as_ptr().addr() as u64, len as u32, span.local_key());
        let other = DataSeg::new(addr, len as u32, key);
        let need = Need {
            // Even a put names no remote key, so the strict one is left for the next that does.
            kind: Kind::Read,
            blocks: 1,
            signaled: true,
        };
        let has_room = resources.ops.has_room();
        self.admit_slowly(need, has_room, move |post| {
            let mut post = match post {
                Ok(post) => post,
                Err(error) => return Err(Refused { error, buf }),
            };
            let resources = &mut *post.resources;
            let record = resources.ops.next_index();
            let copies = resources.copies.as_mut().expect("it was checked");
            copies.imports[record as usize] = Some(import.clone());
            let scratch = copies.scratch.buffer(record).expose_provenance() as u64;
            let scratch = DataSeg::new(scratch, 0, copies.scratch.local_key());
            let (segments, counter) = match direction {
                Direction::Put => ([scratch, own, other], &mut resources.counters.puts),
                Direction::Get => ([scratch, other, own], &mut resources.counters.gets),
            };
            *counter += 1;
            // SAFETY: four segments fill a block. The operation holds the buffer, the scratch
            // memory and the import, which reaches only what its owner lets others change.
            unsafe {
                post.write(Opcode::MMO, 0, 0, |wqe| {
                    wqe.set_opmod(OPMOD_DMA);
                    segments.iter().for_each(|segment| wqe.push(segment));
                });
            }
            post.track(ep, Op::holding(Ending::Copy, token, buf.hold()));
            Ok(())
        })
    }
}

//! Completion queues and shared receive queues.

use std::ptr::NonNull;
use std::sync::Arc;

use mlx5_abi::{CqeOpcode, SrqNextSeg};
use zerocopy::IntoBytes;

use super::EventQueue;
use super::context::Context;
use super::handle::Handle;
use super::memory::{DoorbellRecord, OwnedRing, pointer};
use crate::error::require;
use crate::{CqAttr, Resource, Result, SrqAttr, SrqKind};

/// Where a queue is, for as long as its owner lives.
#[derive(Clone, Copy, Debug)]
pub struct Queue {
    /// The first entry.
    pub ring: NonNull<u8>,
    /// Entries in the ring.
    pub entries: u32,
    /// Bytes in an entry.
    pub stride: u32,
    /// Its word of the doorbell record; the first of a CQ's two.
    pub record: NonNull<u32>,
}

impl Queue {
    pub(super) fn new(ring: &OwnedRing, record: NonNull<u32>) -> Self {
        let shape = ring.shape;
        Self {
            ring: pointer(shape.addr),
            entries: shape.entries,
            stride: shape.stride,
            record,
        }
    }
}

/// What [`Context::create_cq`] makes.
#[derive(Clone, Copy, Debug)]
pub struct CqOptions<'a> {
    /// A power of two.
    pub entries: u32,
    /// 64 or 128.
    pub cqe_size: u32,
    /// Where its completion events go.
    pub channel: Option<&'a Arc<EventQueue>>,
    /// Whether the adapter disregards the consumer index.
    pub ignore_overrun: bool,
    /// Whether runs of like completions are compressed.
    pub compress: bool,
}

impl Default for CqOptions<'_> {
    fn default() -> Self {
        Self {
            entries: 256,
            cqe_size: 64,
            channel: None,
            ignore_overrun: false,
            compress: false,
        }
    }
}

/// What [`Context::create_srq`] makes.
#[derive(Clone, Copy, Debug)]
pub struct SrqOptions {
    /// A power of two.
    pub entries: u32,
    /// Bytes in a WQE: a power of two, from 32.
    pub stride: u32,
    /// Its topology.
    pub kind: SrqKind,
}

impl Default for SrqOptions {
    fn default() -> Self {
        Self {
            entries: 256,
            stride: 32,
            kind: SrqKind::default(),
        }
    }
}

pub(super) struct QueueInner {
    pub object: Handle,
    ring: OwnedRing,
    record: Arc<DoorbellRecord>,
    pub context: Context,
}

/// A completion queue, whose new CQEs have the invalid opcode. Clones share it.
#[derive(Clone)]
pub struct Cq(pub(super) Arc<QueueInner>);

/// A shared receive queue, in which each new WQE links to the next. Clones share it.
#[derive(Clone)]
pub struct Srq(pub(super) Arc<QueueInner>);

impl Context {
    /// Creates a CQ.
    pub fn create_cq(&self, options: &CqOptions<'_>) -> Result<Cq> {
        let CqOptions {
            entries,
            cqe_size,
            channel,
            ignore_overrun,
            compress,
        } = *options;
        require(matches!(cqe_size, 64 | 128), || {
            format!("a CQE has 64 or 128 bytes, not {cqe_size}")
        })?;
        let (ring, record) = (OwnedRing::new(entries, cqe_size)?, self.new_record()?);
        let attr = CqAttr {
            ring: ring.shape,
            record: record.addr,
            uar: Some(self.common_uar().object.number()),
            ignore_overrun,
            compress,
        };
        // SAFETY: the ring and the record live as long as the object.
        let object = self.create_queue(
            Resource::Cq,
            channel,
            (ring.clone(), Arc::clone(&record)),
            |nic| unsafe { nic.create_cq(&attr) },
        )?;
        for entry in 1..=entries as usize {
            ring.pages.write(
                entry * cqe_size as usize - 2,
                &[u8::MAX, CqeOpcode::INVALID.0 << 4],
            );
        }
        Ok(Cq(Arc::new(QueueInner {
            object,
            ring,
            record,
            context: self.clone(),
        })))
    }

    /// Creates an SRQ.
    pub fn create_srq(&self, options: &SrqOptions) -> Result<Srq> {
        let SrqOptions {
            entries,
            stride,
            kind,
        } = *options;
        let (ring, record) = (OwnedRing::new(entries, stride)?, self.new_record()?);
        let attr = SrqAttr {
            pd: self.pd_number(),
            ring: ring.shape,
            record: record.addr,
            kind,
        };
        // SAFETY: the ring and the record live as long as the object.
        let object = self.create_queue(
            Resource::Srq,
            None,
            (ring.clone(), Arc::clone(&record)),
            |nic| unsafe { nic.create_srq(&attr) },
        )?;
        for entry in 1..entries {
            let link = SrqNextSeg::new(entry as u16);
            ring.pages
                .write(((entry - 1) * stride) as usize, link.as_bytes());
        }
        Ok(Srq(Arc::new(QueueInner {
            object,
            ring,
            record,
            context: self.clone(),
        })))
    }
}

impl Cq {
    /// Destroys it now. If that fails, it still works.
    pub fn destroy(&self) -> Result<()> {
        self.0.object.destroy()
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        self.0.object.number()
    }

    /// Where it is.
    pub fn queue(&self) -> Queue {
        Queue::new(&self.0.ring, self.0.record.word(0))
    }

    /// The start of the UAR page that arms it.
    pub fn uar(&self) -> NonNull<u8> {
        pointer(self.0.context.common_uar().page.addr())
    }
}

impl Srq {
    /// Destroys it now. If that fails, it still works.
    pub fn destroy(&self) -> Result<()> {
        self.0.object.destroy()
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        self.0.object.number()
    }

    /// Where it is.
    pub fn queue(&self) -> Queue {
        Queue::new(&self.0.ring, self.0.record.word(0))
    }

    /// Asks for one event when fewer than `limit` WQEs are left; zero disarms.
    pub fn arm(&self, limit: u32) -> Result<()> {
        self.0.object.call(|nic, srqn| nic.arm_srq(srqn, limit))
    }
}

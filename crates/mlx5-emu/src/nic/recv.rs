//! Receive queues: a QP's own, and shared ones.
//!
//! A receive queue has no UAR write: the adapter reads the doorbell record whenever a message needs a
//! WQE. It takes WQEs in ring order or, on a linked-list SRQ, by each WQE's link to the next.

#![forbid(unsafe_code)]

use mlx5_abi::doorbell::{QP_RECV_WORD, SRQ_WORD};
use mlx5_abi::wqe::{INVALID_LKEY, SEG_SIZE};
use mlx5_abi::{DataSeg, SrqNextSeg};

use super::report::Report;
use super::tags::TagList;
use crate::dma::Region;
use crate::{Event, Ring, SrqKind, Violation};

static_assertions::const_assert_eq!(QP_RECV_WORD, SRQ_WORD);

/// A receive WQE that the adapter has taken.
#[derive(Clone, Copy)]
pub(super) struct RecvWqe {
    list: Region,
    pub pd: u32,
    /// The `wqe_counter` of its CQE.
    pub counter: u16,
}

impl RecvWqe {
    pub fn segments(self) -> impl Iterator<Item = DataSeg> {
        (0..self.list.len() / SEG_SIZE)
            .map(move |index| -> DataSeg {
                zerocopy::transmute!(self.list.array::<SEG_SIZE>(index * SEG_SIZE))
            })
            .take_while(|seg| seg.lkey != INVALID_LKEY)
    }
}

/// The state of a multi-packet queue, whose WQEs each take `count` packets of up to `size` bytes.
pub(super) struct Strides {
    pub count: u16,
    pub size: u32,
    /// The WQE that is being filled, and its next stride.
    pub next: Option<(RecvWqe, u16)>,
}

pub(super) struct RecvQueue {
    number: u32,
    pub pd: u32,
    pub shape: Ring,
    ring: Region,
    record: Region,
    /// `None` for a QP's own queue, whose WQEs have no next segment.
    kind: Option<SrqKind>,
    taken: u16,
    /// The next WQE of a linked list.
    head: u16,
    /// WQEs of a linked list that hold part of a message.
    filling: Vec<u16>,
    overrun: bool,
    failed: bool,
    /// The limit that an SRQ is armed with, or zero.
    pub limit: u32,
    pub tags: Option<Box<TagList>>,
    pub strides: Option<Strides>,
}

impl RecvQueue {
    pub fn new(
        number: u32,
        pd: u32,
        kind: Option<SrqKind>,
        shape: Ring,
        ring: Region,
        record: Region,
    ) -> Self {
        Self {
            number,
            pd,
            shape,
            ring,
            record,
            kind,
            taken: 0,
            head: 0,
            filling: Vec::new(),
            overrun: false,
            failed: false,
            limit: 0,
            tags: None,
            strides: None,
        }
    }

    pub fn reset(&mut self) {
        (self.taken, self.overrun) = (0, false);
    }

    pub fn fail(&mut self, report: &mut Report) {
        if !std::mem::replace(&mut self.failed, true) {
            report.raise(Event::SrqError(self.number));
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failed
    }

    #[inline]
    pub fn take(&mut self, report: &mut Report) -> Option<RecvWqe> {
        let posted = u32::from((self.record.record(SRQ_WORD) as u16).wrapping_sub(self.taken));
        let (number, capacity) = (self.number, self.shape.entries);
        if posted == 0 || self.failed {
            return None;
        }
        if posted > capacity {
            if !std::mem::replace(&mut self.overrun, true) {
                report.violation(Violation::ReceiveQueueOverrun {
                    number,
                    posted,
                    capacity,
                });
            }
            return None;
        }
        let linked = self.kind == Some(SrqKind::LinkedList);
        let counter = if linked { self.head } else { self.taken };
        let stride = self.shape.stride as usize;
        let mut list = self.ring.slice(
            (u32::from(counter) & (capacity - 1)) as usize * stride,
            stride,
        );
        if linked {
            if u32::from(counter) >= capacity || self.filling.contains(&counter) {
                report.violation(Violation::BrokenSrqList {
                    srqn: number,
                    index: counter,
                });
            }
            let next: SrqNextSeg = zerocopy::transmute!(list.array::<SEG_SIZE>(0));
            self.head = next.next_wqe_index.get();
        }
        if self.kind.is_some() {
            report.stats.cyclic_receives += u64::from(!linked);
            list = list.slice(SEG_SIZE, stride - SEG_SIZE);
        }
        self.taken = self.taken.wrapping_add(1);
        if posted <= self.limit {
            self.limit = 0;
            report.raise(Event::SrqLimitReached(number));
        }
        Some(RecvWqe {
            list,
            pd: self.pd,
            counter,
        })
    }

    /// Notes that a message of several packets has started in a WQE, or has left it.
    pub fn set_filling(&mut self, counter: u16, filling: bool) {
        if filling {
            self.filling.push(counter);
        } else if let Some(position) = self.filling.iter().position(|&other| other == counter) {
            self.filling.swap_remove(position);
        }
    }
}

/// Where a QP or DCT gets its receive WQEs.
pub(super) enum RecvSource {
    None,
    Own(Box<RecvQueue>),
    Shared(u32),
}

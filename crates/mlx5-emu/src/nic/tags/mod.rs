//! Tag matching: a list of tagged buffers in front of a shared receive queue.
//!
//! It follows `Documentation/tag_matching.md` and `handle_tag_matching` in rdma-core, and
//! `uct_rc_mlx5_iface_common_poll_rx` in UCX.

#![forbid(unsafe_code)]

mod arrival;
mod list;
mod rendezvous;
mod strides;

pub(super) use arrival::{Match, Sorted, sort};
pub(super) use list::{TagList, check, run};
pub(super) use rendezvous::{Errand, Pull};
pub(super) use strides::{Strides, take_packet};

use super::Nic;
use super::engine::Engine;
use super::queues::Queue;
use super::recv::Source;
use crate::error::require;
use crate::{Error, Mtu, QpKind, Result};

/// What [`Nic::add_tag_list`] takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TagListAttr {
    /// Log2 of its entries.
    pub log_size: u8,
    /// The receive CQ of every QP or DCT on the queue.
    pub cq: u32,
}

/// How the adapter reads the data of a rendezvous that came to a DCT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct DcReads {
    pub mtu: Mtu,
    pub pkey_index: u16,
    /// As [`QpChange::timeout`](crate::QpChange::timeout).
    pub timeout: u8,
}

impl Engine {
    pub(super) fn tag_list(&mut self, source: &Source) -> Option<&mut TagList> {
        match source {
            Source::Shared(srqn) => self.srqs.get_mut(*srqn)?.tags.as_deref_mut(),
            _ => None,
        }
    }
}

impl Nic {
    /// Makes a new SRQ match tags. If that fails, the SRQ is destroyed.
    pub fn add_tag_list(&mut self, srqn: u32, attr: TagListAttr) -> Result<()> {
        let most = self.config().limits.log_tags;
        let checked = match most {
            0 => Err(Error::Unsupported("tag matching")),
            _ => require(attr.log_size <= most, || {
                format!(
                    "a tag list has up to 2^{most} entries, not 2^{}",
                    attr.log_size
                )
            }),
        };
        if let Err(error) = checked.and(self.query_cq(attr.cq)) {
            return self.remove_srq(srqn).and(Err(error));
        }
        self.engine.srqs.find(srqn)?.tags = Some(Box::new(TagList::new(attr)));
        self.engine.cqs.hold(attr.cq);
        Ok(())
    }

    /// Lets DCTs on a tag-matching SRQ read. Until then they leave each rendezvous to software.
    pub fn set_dc_reads(&mut self, srqn: u32, reads: DcReads) -> Result<()> {
        self.begin_call()?;
        let list = self.engine.tag_list(&Source::Shared(srqn));
        list.ok_or_else(|| Error::Invalid(format!("SRQ {srqn:#x} has no tag list")))?
            .dc_reads = Some(reads);
        Ok(())
    }

    /// Lets a DCT, or an RC QP with no send ring, carry out the rendezvous that match on its SRQ.
    /// It does nothing for other queues.
    pub fn offload_rendezvous(&mut self, number: u32) -> Result<()> {
        match &mut self.queues.table.find(number)?.queue {
            Queue::Qp(qp) => {
                qp.target.pulls_data = qp.attr.kind == QpKind::Rc && qp.attr.send_ring.is_none();
            }
            Queue::Dct(dct) => dct.target.pulls_data = true,
        }
        Ok(())
    }
}

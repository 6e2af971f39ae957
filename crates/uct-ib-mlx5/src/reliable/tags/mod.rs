//! Tag matching in the adapter, on the wire as UCX does it.
//!
//! The interface's SRQ has a list of tagged buffers in front of it. [`list`] keeps that list,
//! [`send`] posts tagged messages, [`offers`] holds the rendezvous that wait for a peer to read,
//! and [`arrivals`] takes the place of the plain receive loop. [`packets`] is multi-packet receive.

mod arrivals;
mod list;
mod offers;
mod packets;
mod send;

use mlx5_abi::tag::{MAX_RENDEZVOUS_REQUEST, RendezvousHeader, ReturnHeader, TagHeader};
use uct_api::{Capabilities, Error, Features, Handler, RendezvousId, SetupError};

use self::list::TagList;
use self::offers::Offers;
use super::resources::Notice;
use super::{AM_HEADER, QueueConfig, Resources, Transport};
use crate::addr::UCX_KEY;
use crate::{Dct, Limits, Qp, QpKind, QpSpec, RetryConfig};

const HEADER: usize = size_of::<TagHeader>();
/// Bytes of a rendezvous' header that fit in [`TagHeader::spare`], after their count.
const SPARE: usize = 2;
/// A tag-matching queue does not work with fewer receive WQEs (`UCT_IB_MLX5_XRQ_MIN_UWQ_POST`).
pub(super) const MIN_RECEIVES: usize = 33;

pub(super) struct Tags {
    list: TagList,
    offers: Offers,
    /// On DC, what tells a peer's adapter where to read.
    back: Option<ReturnHeader>,
    max_zcopy: usize,
    multi_packet: bool,
}

/// A tagged operation that ends with no CQE.
pub(super) enum Ended {
    Offer(u16, Error),
    Receive(u16, Error),
}

impl Ended {
    #[cold]
    pub(super) fn deliver<T: Transport>(self, tx: &mut T, handler: &mut impl Handler) {
        match self {
            Ended::Offer(index, error) => offers::complete(tx, handler, index, Err(error)),
            Ended::Receive(index, error) => arrivals::fail(tx, handler, index, error),
        }
    }
}

impl QueueConfig {
    /// The receives that can be posted at once: none, without tag matching.
    pub(super) fn tag_receives(&self, device: &Limits) -> usize {
        usize::from(self.tag_matching) * self.tag_list_len.min(device.offloads.max_tags.into())
    }

    /// An append, a removal and two CQEs of a message for each receive, and one report of the count.
    pub(super) fn tag_cqes(&self, device: &Limits) -> usize {
        4 * self.tag_receives(device) + usize::from(self.tag_matching)
    }
}

/// The header bytes that fit in a rendezvous request after the adapter's own.
fn header_room(is_dc: bool) -> usize {
    let back = usize::from(is_dc) * size_of::<ReturnHeader>();
    MAX_RENDEZVOUS_REQUEST - HEADER - size_of::<RendezvousHeader>() - back
}

impl Resources {
    pub(super) fn start_tags(
        &mut self,
        config: &QueueConfig,
        is_dc: bool,
        capabilities: &mut Capabilities,
        max_inline: usize,
    ) -> Result<(), SetupError> {
        let receives = config.tag_receives(self.port.limits());
        let longest = match config.multi_packet {
            true => self.sizes.max_message,
            false => config.segment_size,
        };
        self.tags = Some(Box::new(Tags {
            max_zcopy: longest - HEADER,
            multi_packet: config.multi_packet,
            list: TagList::new(self, receives, config.inline_recv > 32)?,
            offers: Offers::new(config.send_cq_len),
            back: None,
        }));
        capabilities.features |= Features::TAG_MATCHING;
        capabilities.max_tag_short = max_inline + AM_HEADER - HEADER;
        capabilities.max_tag_bcopy = config.segment_size - HEADER;
        capabilities.max_tag_zcopy = longest - HEADER;
        capabilities.max_rendezvous_header = header_room(is_dc) + SPARE;
        capabilities.max_tag_receives = receives;
        Ok(())
    }

    /// Whether the interface matches tags. It can talk only to peers that say the same.
    pub fn matches_tags(&self) -> bool {
        self.tags.is_some()
    }

    /// With tag matching, an RC endpoint's second QP. It receives, and the adapter sends on it.
    pub fn create_tag_target(&self, config: &QueueConfig) -> Result<Option<Box<Qp>>, SetupError> {
        let spec = QpSpec {
            kind: QpKind::Rc,
            send_cq: &self.send_cq,
            recv_cq: &self.recv_cq,
            srq: Some(&self.srq),
            send_blocks: 0,
            inline_recv: config.inline_recv != 0,
            inline_reply: false,
        };
        let create = || self.queues.create_qp(&spec).map(Box::new);
        self.matches_tags().then(create).transpose()
    }

    /// With tag matching, lets rendezvous go to and from the interface's DCT.
    pub fn rendezvous_through(&mut self, dct: &Dct, retry: &RetryConfig) -> Result<(), SetupError> {
        let Some(tags) = &mut self.tags else {
            return Ok(());
        };
        tags.back = Some(ReturnHeader {
            sl_dct: dct.number().into(),
            reserved: [0; 4],
            dc_key: u64::from(UCX_KEY).into(),
        });
        self.queues.allow_dc_reads(&self.srq, retry, UCX_KEY.into())
    }

    /// [`Sender::cancel_rendezvous`](uct_api::Sender::cancel_rendezvous).
    pub fn cancel_rendezvous(&mut self, id: RendezvousId) {
        if let Some(index) = self.tags.as_mut().and_then(|tags| tags.offers.stop(id)) {
            self.notify_tag(Ended::Offer(index, Error::Canceled));
        }
    }

    fn notify_tag(&mut self, ended: Ended) {
        self.notices.push_back(Notice::Tag(ended));
        self.attend();
    }
}

/// Defines the tag methods of [`Sender`](uct_api::Sender) for a send half whose [`Resources`] are
/// at the given path of fields.
#[doc(hidden)]
#[macro_export]
macro_rules! tag_methods {
    ($($field:tt).+) => {
        fn tag_recv(
            &mut self,
            tag: u64,
            mask: u64,
            buf: uct_api::Buf,
            token: u64,
        ) -> Result<uct_api::ReceiveId, uct_api::Refused> {
            self.$($field).+.tag_recv(tag, mask, buf, token)
        }

        unsafe fn tag_recv_raw(
            &mut self,
            tag: u64,
            mask: u64,
            span: uct_api::Span,
            token: u64,
        ) -> Result<uct_api::ReceiveId, uct_api::Error> {
            // SAFETY: the caller makes the same promise.
            unsafe { self.$($field).+.tag_recv_raw(tag, mask, span, token) }
        }

        fn cancel_tag_recv(&mut self, id: uct_api::ReceiveId) {
            self.$($field).+.cancel_tag_recv(id)
        }

        fn cancel_rendezvous(&mut self, id: uct_api::RendezvousId) {
            self.$($field).+.cancel_rendezvous(id)
        }
    };
}

//! The one seam between the library and an adapter. A driver creates and modifies objects and
//! hands back their memory; it has no part in posting or polling, and makes no choices.

mod attributes;
pub mod backend;
pub mod devx;
#[cfg(feature = "emu")]
pub mod emu;
mod firmware;
mod object;
mod refusal;
pub mod verbs;

use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::time::Duration;

use mlx5_abi::AddressVector;
use uct_api::transport::DmaBuf;
use uct_api::{Access, Cause};

pub use attributes::{AdapterInfo, CqMemory, ForkState, Limits, RqMemory, SqMemory, SrqMemory};
pub use firmware::{Firmware, Offloads, Uar};
pub use object::Object;
pub use refusal::{Memlock, Refusal, Result};

use self::object::Resource;
use crate::addr::{PathAttr, PortInfo};

/// A QP's transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpKind {
    /// A reliable connection. It receives through an SRQ.
    Rc,
    /// Unreliable datagrams, with [`UCX_KEY`](crate::UCX_KEY) as the Q_Key.
    Ud {
        /// The least number of WQEs in its own receive ring.
        recv_entries: usize,
    },
    /// A DC initiator.
    Dci {
        /// Log2 of its stream channels, up to
        /// [`max_log_dci_streams`](crate::Limits::max_log_dci_streams); zero for none. A failure in
        /// one channel fails the whole DCI.
        log_streams: u8,
    },
}

pub struct Key {
    pub object: Object,
    pub local: u32,
    pub remote: u32,
}

/// Memory on the adapter. WQEs name its first byte as address 0 of `key`.
pub struct OnDevice {
    pub object: Object,
    /// Where the host writes it, in whole words.
    pub start: NonNull<u64>,
    pub key: u32,
}

pub struct QpRequest<'a> {
    pub kind: QpKind,
    pub thread_domain: Option<&'a Object>,
    pub send_cq: &'a Object,
    pub recv_cq: &'a Object,
    pub srq: Option<&'a Object>,
    /// A power of two, at least 4.
    pub send_blocks: u32,
    pub inline_recv: bool,
    pub inline_reply: bool,
}

pub struct NewQp {
    pub object: Object,
    pub number: u32,
    pub send: SqMemory,
    pub recv: Option<RqMemory>,
}

pub struct DctRequest<'a> {
    pub cq: &'a Object,
    pub srq: &'a Object,
    pub key: u64,
    pub pkey_index: u16,
    pub path: PathAttr,
    pub min_rnr_timer: u8,
    pub inline_recv: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    Reset,
    Init,
    ReadyToReceive,
    ReadyToSend,
    Error,
}

/// The attributes that a transition sets: `ibv_qp_attr`, with `Some` for each bit of its mask.
#[derive(Clone, Copy, Debug, Default)]
pub struct QpChange {
    /// The kernel picks its command by the state that it set last, unless it is told of this.
    pub after_send_error: bool,
    pub port: Option<u8>,
    pub pkey_index: Option<u16>,
    pub access: Option<Access>,
    pub qkey: Option<u32>,
    /// Sets the MTU too.
    pub path: Option<PathAttr>,
    /// Which of the paths to a peer that is. Only a DEVX QP takes notice.
    pub path_index: u8,
    pub dest_qpn: Option<u32>,
    pub rq_psn: Option<u32>,
    pub sq_psn: Option<u32>,
    pub max_dest_rd_atomic: Option<u8>,
    pub max_rd_atomic: Option<u8>,
    pub min_rnr_timer: Option<u8>,
    pub timeout: Option<u8>,
    pub retry_count: Option<u8>,
    pub rnr_retry: Option<u8>,
}

/// A queue, by its number on the adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum QueueId {
    Cq(u32),
    Srq(u32),
    /// A QP or a DCT.
    Qp(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AsyncEvent {
    DeviceFatal,
    /// The state, LID, GIDs or P_Keys of the port with this number changed.
    PortChanged(u8),
    Failed(QueueId, Cause),
    LastWqe(u32),
    /// Something that calls for no action.
    Other,
}

/// An open adapter with one protection domain.
///
/// Destroying a queue withdraws its unread events. File descriptors are non-blocking, and stay open
/// as long as what they came with.
pub trait Driver: Firmware + Send + Sync {
    fn info(&self) -> &AdapterInfo;
    fn query_port(&self, number: u8) -> Result<PortInfo>;
    /// The time since some fixed moment.
    fn now(&self) -> Duration;
    /// Lets about `duration` of that time pass.
    fn wait(&self, duration: Duration);
    /// A random number that an earlier or later process is unlikely to draw.
    fn nonce(&self) -> u64;

    /// # Safety
    /// The memory must stay mapped, and tolerate what `access` allows, until the key is destroyed.
    unsafe fn register(
        &self,
        addr: *mut u8,
        len: usize,
        access: Access,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<Key>;
    /// On RoCE this resolves the next hop, and may block for about a second.
    fn address_vector(&self, path: &PathAttr) -> Result<AddressVector>;

    fn alloc_device_memory(&self, len: usize) -> Result<OnDevice>;
    fn create_thread_domain(&self) -> Result<Object>;
    fn create_channel(&self) -> Result<(Object, RawFd)>;
    /// `entries` is a power of two, at least 2.
    fn create_cq(
        &self,
        channel: &Object,
        entries: u32,
        cqe_size: u32,
    ) -> Result<(Object, CqMemory)>;
    /// `entries` is a power of two, at least 2. Also returns the SRQ's number.
    fn create_srq(&self, entries: u32) -> Result<(Object, u32, SrqMemory)>;
    fn create_qp(&self, request: &QpRequest<'_>) -> Result<NewQp>;
    fn modify_qp(&self, qp: &Object, state: QpState, change: &QpChange) -> Result<()>;
    /// Returns the DCT, ready to receive, and its number.
    fn create_dct(&self, request: &DctRequest<'_>) -> Result<(Object, u32)>;

    /// Takes and acknowledges one completion event, and returns its CQ's number.
    fn next_completion(&self, channel: &Object) -> Result<Option<u32>>;
    /// Readable while [`Driver::next_event`] has something.
    fn event_fd(&self) -> BorrowedFd<'_>;
    /// Takes and acknowledges one asynchronous event.
    fn next_event(&self) -> Result<Option<AsyncEvent>>;
}

//! DEVX: commands that a driver passes to the firmware unread, and what the firmware offers.

use std::os::fd::RawFd;
use std::ptr::NonNull;

use mlx5_abi::cmd::caps::{
    atomic, atomic_operation, general, general_2, odp, odp_operation, odp_scheme, page, query_out,
};
use mlx5_abi::cmd::port::lag_out;
use mlx5_abi::cmd::{Field, header, opcode};

use super::{Limits, Object, Result};

/// The part of a driver that needs [`Offloads::devx`]. Mailboxes are those of [`mlx5_abi::cmd`].
pub trait Firmware {
    /// The number by which commands name the protection domain.
    fn domain_number(&self) -> Result<u32>;
    /// Runs a `CREATE_*` command. The result must be dropped before all that the command names.
    fn create_object(&self, input: &[u8], output: &mut [u8]) -> Result<Object>;
    /// Runs a command that changes what [`Firmware::create_object`] returned.
    fn modify_object(&self, object: &Object, input: &[u8], output: &mut [u8]) -> Result<()>;
    /// Runs a command that concerns the adapter as a whole.
    fn command(&self, input: &[u8], output: &mut [u8]) -> Result<()>;
    /// Makes memory available for rings and records, and returns its number too.
    ///
    /// # Safety
    /// The adapter may read and write the memory until the result is dropped.
    unsafe fn register_umem(&self, addr: *mut u8, len: usize) -> Result<(Object, u32)>;
    /// A page with a BlueFlame register of its own, or one that takes only plain doorbells.
    fn create_uar(&self, blueflame: bool) -> Result<Uar>;
    /// The event queue that a CQ names.
    fn completion_eq(&self) -> Result<u32>;
    fn create_event_channel(&self) -> Result<(Object, RawFd)>;
    /// Has `channel` tell of each [`event`](mlx5_abi::cmd::event) of this type on `object`.
    fn subscribe(&self, channel: &Object, object: &Object, event: u16, number: u32) -> Result<()>;
    /// Takes one event: its type, and its object's number.
    fn next_subscribed(&self, channel: &Object) -> Result<Option<(u16, u32)>>;
}

/// A doorbell page.
pub struct Uar {
    pub _object: Object,
    pub id: u32,
    pub page: NonNull<u8>,
    pub register: NonNull<u8>,
    pub blueflame: bool,
}

/// The adapter's optional features. Without DEVX the firmware cannot be asked, and most are absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offloads {
    /// Whether the firmware takes commands from this process.
    pub devx: bool,
    /// And, or, xor, swap, and 32-bit atomics.
    pub masked_atomics: bool,
    /// Whether the reply to a 64-bit atomic reaches memory big-endian, not in host order.
    pub big_endian_replies: bool,
    /// Keys made of other keys (KSM), for relaxed ordering, leases and remote flush.
    pub indirect_keys: bool,
    /// Whether RC or DC may place data out of order, so that a fence needs strong ordering.
    pub out_of_order: bool,
    /// Whether both can place sends out of order too (DDP).
    pub out_of_order_sends: bool,
    /// Keys that the adapter's other functions can import.
    pub exported_keys: bool,
    /// An engine that copies between keys.
    pub dma_engine: bool,
    /// On-demand paging.
    pub on_demand: bool,
    /// Registration of dma-bufs.
    pub dmabuf: bool,
    /// Memory on the adapter, for short sends.
    pub device_memory: bool,
    /// Queues made by firmware commands: a cyclic SRQ, the DC full handshake, and all below.
    pub devx_queues: bool,
    /// Tag matching and its rendezvous, on RC and DC.
    pub tag_matching: bool,
    /// The receives that one tag list holds.
    pub max_tags: u16,
    /// A tag-matching queue that gives each packet a buffer of its own.
    pub multi_packet: bool,
    /// Enhanced compression of CQEs of both sizes.
    pub cqe_compression: bool,
    /// Enhanced connection establishment.
    pub ece: bool,
    /// Whether a queue can override the administrator's choice of out-of-order placement.
    pub forced_ordering: bool,
    /// The Ethernet ports that are bonded under the RoCE port, or 0.
    pub bonded_ports: u8,
    /// Whether each QP picks its port of that bond, in place of a hash of its packets.
    pub port_affinity: bool,
    /// Whether the firmware tells which service levels route adaptively.
    pub(crate) tells_adaptive_levels: bool,
    /// This function's number on its adapter.
    pub(crate) function: u16,
    /// Bytes in one copy by the DMA engine.
    pub(crate) max_dma: usize,
    /// What the length of an indirect key must be a multiple of: the widest atomic.
    pub(crate) atomic_alignment: u64,
}

/// The longest copy that UCX asks of the DMA engine.
const MAX_DMA: usize = 2 << 20;

/// The current values of a capability page, if the firmware gives them.
fn capabilities(page: u16, command: impl Fn(&[u8], &mut [u8]) -> Result<()>) -> Option<Vec<u8>> {
    const CURRENT: u16 = 1;
    let (mut input, mut output) = ([0; header::SIZE], [0; query_out::SIZE]);
    header::OPCODE.set(&mut input, opcode::QUERY_HCA_CAP);
    header::OP_MOD.set(&mut input, page << 1 | CURRENT);
    command(&input, &mut output).ok()?;
    Some(query_out::CAPABILITY.of(&output).to_vec())
}

fn pages_for_dc(caps: &[u8]) -> bool {
    const NEEDED: u8 = odp_operation::SEND | odp_operation::WRITE | odp_operation::READ;
    let scheme = match odp::MEM_PAGE_FAULT.is_set(caps) {
        true => odp::MEMORY_SCHEME,
        false => odp::TRANSPORT_SCHEME,
    };
    odp_scheme::DC.within(scheme).get(caps) as u8 & NEEDED == NEEDED
}

impl Offloads {
    fn read_queues_and_paths(
        &mut self,
        caps: &[u8],
        command: impl Fn(&[u8], &mut [u8]) -> Result<()>,
    ) {
        let has = |fields: &[Field]| fields.iter().all(|field| field.is_set(caps));
        self.devx_queues = has(&[general::LOG_MAX_RMP]);
        self.cqe_compression = has(&[
            general::ENHANCED_CQE_COMPRESSION,
            general::CQE_COMPRESSION,
            general::CQE_COMPRESSION_128B,
        ]);
        self.max_tags = (1 << general::LOG_TAG_MATCHING_LIST_SZ.get(caps).min(14)) - 1;
        self.tag_matching = has(&[
            general::TAG_MATCHING,
            general::RNDV_OFFLOAD_RC,
            general::RNDV_OFFLOAD_DC,
            general::LOG_TAG_MATCHING_LIST_SZ,
        ]);
        self.multi_packet = self.tag_matching
            && has(&[
                general::EXT_STRIDE_NUM_RANGE,
                general::IB_STRIDING_WQ_CQ_FIRST_INDICATION,
            ]);
        self.ece = has(&[general::ECE]);
        self.tells_adaptive_levels = has(&[general::OOO_SL_MASK]);
        let more = capabilities(page::GENERAL_2, &command);
        let has_more = |field: Field| more.as_ref().is_some_and(|caps| field.is_set(caps));
        self.forced_ordering = self.out_of_order && has_more(general_2::DP_ORDERING_FORCE);
        self.out_of_order_sends = has(&[
            general::DP_ORDERING_OOO_ALL_RC,
            general::DP_ORDERING_OOO_ALL_DC,
        ]);
        self.exported_keys = has_more(general_2::KEY_EXPORTS) && has_more(general_2::KEY_ALIASES);
        self.function = general::VHCA_ID.get(caps) as u16;
        self.dma_engine = self.exported_keys && has(&[general::DMA_MMO_QP]);
        self.max_dma = match general::LOG_DMA_MMO_MAX_SIZE.get(caps) {
            0 => MAX_DMA,
            log => MAX_DMA.min(1 << log),
        };

        let (mut input, mut bond) = ([0; header::SIZE], [0; lag_out::SIZE]);
        header::OPCODE.set(&mut input, opcode::QUERY_LAG);
        if has(&[general::NUM_LAG_PORTS])
            && command(&input, &mut bond).is_ok()
            && lag_out::LAG_STATE.is_set(&bond)
        {
            self.bonded_ports = general::NUM_LAG_PORTS.get(caps) as u8;
            self.port_affinity = has(&[general::INIT2_LAG_TX_PORT_AFFINITY])
                && !lag_out::PORT_SELECT_MODE.is_set(&bond);
        }
    }
}

impl Limits {
    /// Adds what the firmware says to what verbs said. `command` runs a general command.
    pub(super) fn ask_firmware(&mut self, command: impl Fn(&[u8], &mut [u8]) -> Result<()>) {
        let Some(caps) = capabilities(page::GENERAL, &command) else {
            return;
        };
        self.offloads.devx = true;
        self.compact_av = general::COMPACT_ADDRESS_VECTOR.is_set(&caps);
        self.max_rd_atomic_dc = 1 << general::LOG_MAX_RA_REQ_DC.get(&caps).min(7);
        // A QP's context has four bits for it.
        self.max_log_dci_streams = general::LOG_MAX_DCI_STREAM_CHANNELS.get(&caps).min(15) as u8;
        if general::ATOMIC.is_set(&caps)
            && let Some(caps) = capabilities(page::ATOMIC, &command)
        {
            self.read_atomics(&caps);
        }
        self.offloads.indirect_keys = general::FIXED_BUFFER_SIZE.is_set(&caps)
            && !general::UMR_MODIFY_ATOMIC_DISABLED.is_set(&caps);
        let orderings = [
            general::DP_ORDERING_OOO_RW_RC,
            general::DP_ORDERING_OOO_RW_DC,
            general::DP_ORDERING_OOO_ALL_RC,
            general::DP_ORDERING_OOO_ALL_DC,
        ];
        self.offloads.out_of_order = orderings.iter().any(|field| field.is_set(&caps));
        self.offloads.read_queues_and_paths(&caps, &command);
        // UCX has found that the two do not work together.
        self.offloads.on_demand &= !orderings[2..].iter().any(|field| field.is_set(&caps));
        // Verbs does not speak for DC.
        if self.offloads.on_demand && general::DCT.is_set(&caps) {
            let caps = capabilities(page::ODP, &command);
            self.offloads.on_demand = caps.is_some_and(|caps| pages_for_dc(&caps));
        }
    }

    fn read_atomics(&mut self, caps: &[u8]) {
        use atomic_operation::{COMPARE_SWAP, FETCH_ADD, MASKED_COMPARE_SWAP, MASKED_FETCH_ADD};
        const SIZES: u64 = 4 | 8;
        let has = |wanted: u16| atomic::OPERATIONS.get(caps) as u16 & wanted == wanted;
        let sizes = atomic::SIZE_QP.get(caps) & atomic::SIZE_DC.get(caps);
        self.offloads.atomic_alignment = 1 << (atomic::SIZE_QP.get(caps) | 8).ilog2();
        // Verbs hides the atomics of an adapter whose replies are big-endian.
        self.atomics = has(COMPARE_SWAP | FETCH_ADD);
        self.offloads.big_endian_replies = !atomic::REQ_8B_ENDIANNESS_MODE.is_set(caps);
        // The kernel gives a QP that allows atomics the widest mode that the adapter has.
        self.offloads.masked_atomics =
            self.atomics && has(MASKED_COMPARE_SWAP | MASKED_FETCH_ADD) && sizes & SIZES == SIZES;
    }
}

//! The structures that UCX 1.22 shares with a component, on 64-bit Linux.
//!
//! A structure that only UCX allocates stops at the last field that we use.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::offset_of;
use std::ptr::{NonNull, null, null_mut};

use static_assertions::const_assert_eq;

use crate::status::Status;

/// A C function that only UCX calls.
pub type Function = *const ();
pub type Pack = unsafe extern "C" fn(to: *mut u8, argument: *mut c_void) -> usize;
pub type Unpack = unsafe extern "C" fn(argument: *mut c_void, data: *const u8, len: usize);
/// A `uct_completion_t *`, which may be null.
pub type CompletionPtr = Option<NonNull<Completion>>;

pub const MD_NAME_SIZE: usize = 16;
pub const UNKNOWN_SYS_DEVICE: u8 = u8::MAX;

/// `text` in a C array, cut to leave room for its NUL.
pub fn name<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| *text.as_bytes().get(at).filter(|_| at + 1 < N).unwrap_or(&0))
}

/// `ucs_list_link_t`.
pub type ListLink = [*mut c_void; 2];
pub const UNLINKED: ListLink = [null_mut(); 2];

/// `ucs_config_global_list_entry_t`.
#[repr(C)]
pub struct ConfigEntry {
    pub name: *const c_char,
    pub prefix: *const c_char,
    pub table: *const c_void,
    pub size: usize,
    pub list: ListLink,
    pub flags: u8,
}

impl ConfigEntry {
    pub const EMPTY: ConfigEntry = ConfigEntry {
        name: c"".as_ptr(),
        prefix: c"".as_ptr(),
        table: null(),
        size: 0,
        list: UNLINKED,
        flags: 0,
    };
}

/// `uct_component_t`.
#[repr(C)]
pub struct Component {
    pub name: [u8; 16],
    pub query_md_resources: Function,
    pub md_open: Function,
    pub cm_open: Function,
    pub rkey_unpack: Function,
    pub rkey_ptr: Function,
    pub rkey_release: Function,
    pub rkey_compare: Function,
    pub md_config: ConfigEntry,
    pub cm_config: ConfigEntry,
    pub transports: ListLink,
    pub list: ListLink,
    pub flags: u64,
    pub md_vfs_init: Function,
}

/// `uct_tl_t`.
#[repr(C)]
pub struct Tl {
    pub name: [u8; 10],
    pub query_devices: Function,
    pub iface_open: Function,
    pub config: ConfigEntry,
    pub list: ListLink,
}

/// `uct_tl_device_resource_t`.
#[repr(C)]
pub struct DeviceResource {
    pub name: [u8; 32],
    /// 0 is a network device.
    pub kind: c_uint,
    pub sys_device: u8,
}

/// `uct_md_ops_t`.
#[repr(C)]
pub struct MdOps {
    pub close: Function,
    pub query: Function,
    pub alloc_free_advise: [Function; 3],
    pub mem_reg: Function,
    pub mem_dereg: Function,
    pub mem_query: Function,
    pub mkey_pack: Function,
    pub attach_detect_elem_pack: [Function; 3],
}

/// `uct_md_attr_v2_t`.
#[repr(C)]
pub struct MdAttr {
    _mask_and_limits: [u64; 3],
    pub flags: u64,
    pub reg_mem_types: u64,
    _reg_nonblock_mem_types: u64,
    pub cache_mem_types: u64,
    _gva_detect_alloc_mem_types: [u64; 3],
    pub access_mem_types: u64,
    _dmabuf_mem_types: u64,
    /// Seconds, and seconds a byte.
    pub reg_cost: [f64; 2],
    _component_name: [u8; 16],
    pub rkey_packed_size: usize,
}

/// `uct_md_mem_reg_params_t`.
#[repr(C)]
pub struct RegParams {
    pub field_mask: u64,
    pub flags: u64,
}

/// `uct_md_mkey_pack_params_t`.
#[repr(C)]
pub struct PackParams {
    pub field_mask: u64,
    pub flags: c_uint,
}

/// `uct_md_mem_dereg_params_t`.
#[repr(C)]
pub struct DeregParams {
    pub field_mask: u64,
    pub flags: c_uint,
    pub memh: *mut c_void,
    pub completion: CompletionPtr,
}

/// `uct_iface_ops_t`.
#[repr(C)]
pub struct IfaceOps {
    pub put_short: Function,
    pub put_bcopy: Function,
    pub put_zcopy: Function,
    pub get_short: Function,
    pub get_bcopy: Function,
    pub get_zcopy: Function,
    pub am_short: Function,
    pub am_short_iov: Function,
    pub am_bcopy: Function,
    pub am_zcopy: Function,
    pub atomic_cswap64: Function,
    pub atomic_cswap32: Function,
    pub atomic32_post: Function,
    pub atomic64_post: Function,
    pub atomic32_fetch: Function,
    pub atomic64_fetch: Function,
    pub tag_matching: [Function; 8],
    pub pending_add: Function,
    pub pending_purge: Function,
    pub ep_flush: Function,
    pub ep_fence: Function,
    pub ep_check: Function,
    pub ep_create: Function,
    pub connect_disconnect_notify: [Function; 3],
    pub ep_destroy: Function,
    pub ep_get_address: Function,
    pub ep_connect_to_ep: Function,
    pub accept_reject: [Function; 2],
    pub flush: Function,
    pub fence: Function,
    pub progress_enable: Function,
    pub progress_disable: Function,
    pub progress: Function,
    pub event_fd_get: Function,
    pub event_arm: Function,
    pub close: Function,
    pub query: Function,
    pub get_device_address: Function,
    pub get_address: Function,
    pub is_reachable: Function,
}

/// `uct_iface_internal_ops_t`.
#[repr(C)]
pub struct InternalOps {
    pub query_v2: Function,
    pub estimate_perf: Function,
    pub vfs_refresh: Function,
    pub ep_query: Function,
    pub ep_invalidate: Function,
    pub ep_connect_to_ep_v2: Function,
    pub is_reachable_v2: Function,
    pub ep_is_connected: Function,
    pub ep_get_device_ep: Function,
    pub ep_put_sgl_zcopy: Function,
}

/// `uct_am_handler_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AmHandler {
    pub function: unsafe extern "C" fn(*mut c_void, *const u8, usize, c_uint) -> Status,
    pub argument: *mut c_void,
    _flags: u32,
}

/// `uct_base_iface_t`.
#[repr(C)]
pub struct BaseIface {
    _ops: IfaceOps,
    _internal_ops_md_worker: [usize; 3],
    pub am: [AmHandler; 32],
    /// More than any build of UCX has after the table.
    _rest: [u64; 24],
}

/// The size of `uct_iface_config_t`.
pub const IFACE_CONFIG_SIZE: usize = 32;

/// `uct_iface_params_t`, opened for a device.
#[repr(C)]
pub struct IfaceParams {
    _masks_and_mode: [u64; 18],
    pub transport: *const c_char,
}

/// The limits of put or get in `uct_iface_attr_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RmaLimits {
    pub sizes: Sizes,
    pub max_iov: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sizes {
    pub max_short: usize,
    pub max_bcopy: usize,
    pub min_zcopy: usize,
    pub max_zcopy: usize,
    pub opt_zcopy_align: usize,
    pub align_mtu: usize,
}

/// `uct_iface_attr_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IfaceAttr {
    pub put: RmaLimits,
    pub get: RmaLimits,
    pub am: Sizes,
    pub am_max_hdr: usize,
    pub am_max_iov: usize,
    _tag: [usize; 11],
    /// Sets of operations: those that post, and those that fetch.
    pub atomic32: [u64; 2],
    pub atomic64: [u64; 2],
    pub flags: u64,
    pub event_flags: u64,
    pub device_addr_len: usize,
    pub iface_addr_len: usize,
    pub ep_addr_len: usize,
    _sockaddr: [usize; 17],
    pub overhead: f64,
    _dedicated_bandwidth: f64,
    pub shared_bandwidth: f64,
    /// Seconds, and seconds for each endpoint.
    pub latency: [f64; 2],
    _priority: u8,
    pub max_num_eps: usize,
    pub paths: c_uint,
    pub ctl_device: u8,
}

/// `uct_ep_params_t`.
#[repr(C)]
pub struct EpParams {
    pub field_mask: u64,
    pub iface: *const c_void,
    _user_data: usize,
    pub device_address: *const u8,
    pub iface_address: *const u8,
    _sockaddr: [usize; 8],
    pub path_index: c_uint,
}

/// `uct_iface_is_reachable_params_t`.
#[repr(C)]
pub struct ReachableParams {
    pub field_mask: u64,
    pub device_address: *const u8,
    pub iface_address: *const u8,
}

/// `uct_ep_is_connected_params_t`.
#[repr(C)]
pub struct ConnectedParams {
    pub field_mask: u64,
    pub device_address: *const u8,
    pub iface_address: *const u8,
    pub ep_address: *const u8,
}

/// `uct_iov_t`.
#[repr(C)]
pub struct Iov {
    pub buffer: *const u8,
    pub length: usize,
    pub memh: *const c_void,
    _stride: usize,
    pub count: c_uint,
}

/// `uct_completion_t`.
#[repr(C)]
pub struct Completion {
    pub function: unsafe extern "C" fn(*mut Completion),
    pub count: c_int,
    pub status: Status,
}

/// `uct_pending_req_t`, with our use of its private bytes.
#[repr(C)]
pub struct Request {
    pub function: unsafe extern "C" fn(*mut Request) -> Status,
    pub next: *mut Request,
}

const_assert_eq!(size_of::<IfaceOps>(), 400);
const_assert_eq!(size_of::<Iov>(), 40);
const_assert_eq!(size_of::<IfaceAttr>(), 536);
const_assert_eq!(offset_of!(IfaceAttr, overhead), 472);
const_assert_eq!(offset_of!(EpParams, path_index), 104);
const_assert_eq!(offset_of!(IfaceParams, transport), 144);

//! The calls on a `uct_iface_h`, and the table of all calls that UCX gets.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr::null;
use std::time::Duration;

use uct::{AnyIface, Armed, Config, Environment, Iface, Transport, Wake};

use crate::abi::{self, IfaceAttr, IfaceOps, InternalOps};
use crate::callbacks::Callbacks;
use crate::domain::MemoryDomain;
use crate::errors::{attempt, guard, succeed, system_failure, unsupported};
use crate::handles::Interface;
use crate::sender::Tx;
use crate::status::Status;
use crate::ucx::{Level, c_text, log, ucx};
use crate::{address, attributes, endpoint, flush, pending, post};

/// `rc_rs` for `rc_mlx5`, and so on.
pub fn name(transport: Transport) -> String {
    transport.name().replace("_mlx5", "_rs")
}

fn internal_ops() -> InternalOps {
    InternalOps {
        query_v2: ucx().uct_iface_base_query_v2,
        estimate_perf: ucx().uct_base_iface_estimate_perf,
        vfs_refresh: succeed as _,
        ep_query: unsupported as _,
        ep_invalidate: endpoint::invalidate as _,
        ep_connect_to_ep_v2: endpoint::connect_to_ep as _,
        is_reachable_v2: is_reachable as _,
        ep_is_connected: endpoint::is_connected as _,
        ep_get_device_ep: unsupported as _,
        ep_put_sgl_zcopy: unsupported as _,
    }
}

fn ops(transport: Transport) -> IfaceOps {
    IfaceOps {
        put_short: post::put_short as _,
        put_bcopy: post::put_bcopy as _,
        put_zcopy: post::put_zcopy as _,
        get_short: unsupported as _,
        get_bcopy: post::get_bcopy as _,
        get_zcopy: post::get_zcopy as _,
        am_short: match transport {
            Transport::Dc => post::am_short::<uct::DcIface> as _,
            Transport::Ud => post::am_short::<uct::UdIface> as _,
            _ => post::am_short::<uct::RcIface> as _,
        },
        am_short_iov: post::am_short_iov as _,
        am_bcopy: post::am_bcopy as _,
        am_zcopy: post::am_zcopy as _,
        atomic_cswap64: post::atomic_cswap::<u64> as _,
        atomic_cswap32: post::atomic_cswap::<u32> as _,
        atomic32_post: post::atomic_post::<u32> as _,
        atomic64_post: post::atomic_post::<u64> as _,
        atomic32_fetch: post::atomic_fetch::<u32> as _,
        atomic64_fetch: post::atomic_fetch::<u64> as _,
        tag_matching: [unsupported as _; 8],
        pending_add: pending::add as _,
        pending_purge: pending::purge as _,
        ep_flush: flush::endpoint as _,
        ep_fence: post::fence as _,
        ep_check: post::check as _,
        ep_create: endpoint::create as _,
        connect_disconnect_notify: [unsupported as _; 3],
        ep_destroy: endpoint::destroy as _,
        ep_get_address: endpoint::get_address as _,
        ep_connect_to_ep: endpoint::connect_to_ep as _,
        accept_reject: [unsupported as _; 2],
        flush: flush::interface as _,
        fence: fence as _,
        progress_enable: ucx().uct_base_iface_progress_enable,
        progress_disable: ucx().uct_base_iface_progress_disable as _,
        progress: progress as _,
        event_fd_get: event_fd as _,
        event_arm: arm as _,
        close: close as _,
        query: query as _,
        get_device_address: get_device_address as _,
        get_address: get_address as _,
        is_reachable: ucx().uct_base_iface_is_reachable,
    }
}

/// The variables of UCX's own transports apply to ours. Choosing among them is UCX's business.
fn settings(device: &uct::Device) -> Result<Config, Status> {
    let chooses = |name: &_| name == "UCX_TLS" || name == "UCX_NET_DEVICES";
    let variables = std::env::vars_os().filter(|(name, _)| !chooses(name));
    let environment = Environment::from_vars(variables).map_err(|bad| {
        log(Level::Error, &bad);
        Status::INVALID_PARAM
    })?;
    let is_for_adapter = |name: &&String| {
        let prefixes = ["UCX_IB_", "UCX_RC_", "UCX_DC_", "UCX_UD_"];
        prefixes.iter().any(|prefix| name.starts_with(prefix)) && !name.contains("_RS_")
    };
    for name in environment.ignored().iter().filter(is_for_adapter) {
        log(
            Level::Diagnostic,
            &format!("{name} has no effect on the _rs transports"),
        );
    }
    let mut config = environment.config().clone();
    // As in UCX, an offload that the device lacks is left out: an error would stop the whole worker.
    let offloads = device.offloads();
    for queues in [&mut config.rc.queues, &mut config.dc.queues] {
        (queues.tag_matching, queues.multi_packet) = (false, false);
        queues.compress_receives &= offloads.cqe_compression;
        queues.compress_sends &= offloads.cqe_compression;
    }
    // UCX's users count on UD to answer while they compute.
    let tick = &mut config.ud.background_progress;
    tick.get_or_insert(Duration::from_millis(100));
    Ok(config)
}

pub unsafe extern "C" fn open(
    domain: &MemoryDomain,
    worker: *const c_void,
    params: *const abi::IfaceParams,
    config: *const c_void,
    opened: &mut MaybeUninit<*mut Interface>,
) -> Status {
    attempt(|| {
        // SAFETY: UCX has just found this transport by that name.
        let name = unsafe { CStr::from_ptr((*params).transport) };
        let is_it = |known: &&Transport| self::name(**known).as_bytes() == name.to_bytes();
        let transport = Transport::ALL.iter().find(is_it).ok_or(Status::NO_DEVICE)?;
        let library = AnyIface::open(&domain.device, *transport, &settings(&domain.device)?)?;
        let mut iface = Interface::new(library, internal_ops())?;
        let (ucx, md) = (ucx(), std::ptr::from_ref(domain).cast());
        let base = iface.base();
        // SAFETY: the base class gets its own arguments, and keeps only `internal_ops`, which is in
        // the box.
        let status = unsafe {
            (ucx.uct_base_iface_t_init)(
                base,
                ucx.uct_base_iface_t_class,
                &mut 0,
                &ops(*transport),
                iface.internal_ops(),
                md,
                worker,
                params.cast(),
                config,
                null(),
                name.as_ptr(),
            )
        };
        if status != Status::OK {
            return Err(status);
        }
        let mut of_base = MaybeUninit::uninit();
        // SAFETY: the base class is initialised, and its query fills all of `of_base`.
        let mut of_base = unsafe {
            (ucx.uct_base_iface_query)(base, of_base.as_mut_ptr());
            of_base.assume_init()
        };
        iface.describe(|all, library| {
            attributes::describe(&mut of_base, library, domain);
            all.write(of_base);
        });
        opened.write(Box::into_raw(iface));
        Ok(())
    })
}

unsafe extern "C" fn close(iface: *mut Interface) {
    const SEND_AND_RECEIVE: c_uint = 0b11;
    const ALL_CLASSES: c_int = -1;
    guard((), || {
        // SAFETY: the handle is from `open`, and the caller gives it up.
        unsafe {
            (ucx().uct_base_iface_progress_disable)(iface.cast(), SEND_AND_RECEIVE);
            let class = ucx().uct_base_iface_t_class;
            (ucx().ucs_class_call_cleanup_chain)(class, iface.cast(), ALL_CLASSES);
            drop(Box::from_raw(iface));
        }
    });
}

extern "C" fn progress(iface: &Interface) -> c_uint {
    guard(0, || iface.progress(&mut Callbacks(iface)) as c_uint)
}

extern "C" fn fence(iface: &Interface, _flags: c_uint) -> Status {
    attempt(|| {
        iface.with_tx(|tx| tx.fence_interface());
        Ok(())
    })
}

extern "C" fn event_fd(iface: &Interface, fd: &mut MaybeUninit<c_int>) -> Status {
    fd.write(iface.wakeup.fd());
    Status::OK
}

extern "C" fn arm(iface: &Interface, _events: c_uint) -> Status {
    attempt(|| {
        iface.with_tx(|tx| {
            let Tx::Own(library) = tx else {
                return Err(Status::BUSY);
            };
            let Armed::Sleep { timeout } = library.arm(Wake::Any)? else {
                return Err(Status::BUSY);
            };
            iface.wakeup.arm(timeout).map_err(system_failure("a timer"))
        })
    })
}

extern "C" fn query(iface: &Interface, attributes: &mut MaybeUninit<IfaceAttr>) -> Status {
    *attributes = iface.attributes();
    Status::OK
}

unsafe extern "C" fn get_device_address(iface: &Interface, to: *mut u8) -> Status {
    // SAFETY: the buffer has the length that `query` gave.
    unsafe { address::write(iface.address().device(), to) };
    Status::OK
}

unsafe extern "C" fn get_address(iface: &Interface, to: *mut u8) -> Status {
    let bytes = address::with_length(iface.address().iface());
    // SAFETY: the buffer has the length that `query` gave.
    unsafe { address::write(&bytes, to) };
    Status::OK
}

unsafe extern "C" fn is_reachable(iface: &Interface, params: *const abi::ReachableParams) -> c_int {
    const HAS_BOTH_ADDRESSES: u64 = 0b11;
    // SAFETY: the mask says which addresses are valid, and UCX's helpers get their own arguments.
    guard(0, || unsafe {
        if (*params).field_mask & HAS_BOTH_ADDRESSES != HAS_BOTH_ADDRESSES {
            return 0;
        }
        let peer = address::peer((*params).device_address, (*params).iface_address);
        match peer.and_then(|peer| iface.with_tx_async(|tx| tx.reaches(&peer))) {
            Ok(()) => (ucx().uct_iface_scope_is_reachable)(iface.base(), params),
            Err(why) => {
                (ucx().uct_iface_fill_info_str_buf)(params, c"%s".as_ptr(), c_text(&why).as_ptr());
                0
            }
        }
    })
}

//! A `uct_iface_h`, and the only ways to the library's interface inside it.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null};
use std::time::Duration;

use uct::{Address, AnyIface, Armed, Config, Environment, Iface, Sender, Transport, Wake};

use crate::abi::{self, AmHandler, BaseIface, IfaceAttr, IfaceOps, InternalOps};
use crate::callbacks::Callbacks;
use crate::domain::MemoryDomain;
use crate::endpoint::{self, Endpoints};
use crate::flush::{self, Traffic};
use crate::gate::Gate;
use crate::host::{Level, c_text, host, log};
use crate::operations::Operations;
use crate::sender::{Erased, Tx};
use crate::status::{Status, attempt, guard, succeed, unsupported};
use crate::wakeup::Wakeup;
use crate::{address, attributes, component, pending, post};

/// Once it is open, no `&mut` to the whole is formed: C calls back in while the library is borrowed. The cells
/// here and in its endpoints are touched only inside the gate.
#[repr(C)]
pub struct Interface {
    base: UnsafeCell<MaybeUninit<BaseIface>>,
    gate: Gate,
    /// The send half, for as long as a C callback runs.
    lent: Cell<Option<NonNull<dyn Erased>>>,
    library: UnsafeCell<AnyIface>,
    pub traffic: Traffic,
    pub endpoints: Endpoints,
    pub operations: RefCell<Operations>,
    pub wakeup: Wakeup,
    pub address: Address,
    attributes: MaybeUninit<IfaceAttr>,
    internal_ops: InternalOps,
}

impl Interface {
    pub fn base(&self) -> *mut BaseIface {
        self.base.get().cast()
    }

    #[inline(always)]
    pub fn am_handler(&self, id: uct::AmId) -> AmHandler {
        // SAFETY: the base class fills its table, and only replaces entries afterwards.
        unsafe { (*self.base()).am[usize::from(id.get() % uct::AmId::COUNT)] }
    }

    /// # Safety
    /// The caller is inside the gate, and has the only result of this call.
    #[inline(always)]
    unsafe fn tx(&self) -> Tx<'_> {
        // SAFETY: a loan lasts until its callback has returned and is inside the gate again. With
        // no loan, nobody else who is inside or in a callback has borrowed the library.
        unsafe {
            match self.lent.get() {
                Some(mut lent) => Tx::Lent(lent.as_mut()),
                None => Tx::Own(&mut *self.library.get()),
            }
        }
    }

    /// For the thread that posts and polls. `body` runs no C callback but a packing one, which may
    /// not call UCT.
    #[inline(always)]
    pub fn enter<T>(&self, body: impl FnOnce(&mut Tx) -> T) -> T {
        let _entered = self.gate.enter();
        // SAFETY: we are inside, until `body` has returned.
        body(&mut unsafe { self.tx() })
    }

    /// For calls that may also come from UCX's async thread. `body` runs no C callback.
    pub fn visit<T>(&self, body: impl FnOnce(&mut Tx) -> T) -> T {
        let _visit = self.gate.visit();
        // SAFETY: we are inside, until `body` has returned.
        body(&mut unsafe { self.tx() })
    }

    /// Runs a C callback on behalf of the handler, so that it may call in again.
    #[inline(always)]
    pub fn lend<T>(&self, tx: &mut impl Sender, callback: impl FnOnce() -> T) -> T {
        type Borrowed<'a> = NonNull<dyn Erased + 'a>;
        // SAFETY: only the lifetime changes, and the pointer is withdrawn before it ends.
        let lent = unsafe { std::mem::transmute::<Borrowed, Borrowed<'static>>(NonNull::from(tx)) };
        self.lent.set(Some(lent));
        let result = self.gate.outside(callback);
        self.lent.set(None);
        result
    }
}

fn internal_ops() -> InternalOps {
    InternalOps {
        query_v2: host().uct_iface_base_query_v2,
        estimate_perf: host().uct_base_iface_estimate_perf,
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
        progress_enable: host().uct_base_iface_progress_enable,
        progress_disable: host().uct_base_iface_progress_disable as _,
        progress: progress as _,
        event_fd_get: event_fd as _,
        event_arm: arm as _,
        close: close as _,
        query: query as _,
        get_device_address: get_device_address as _,
        get_address: get_address as _,
        is_reachable: host().uct_base_iface_is_reachable,
    }
}

fn system_failure(what: &'static str) -> impl Fn(io::Error) -> Status {
    move |error| {
        log(Level::Error, &format!("cannot use {what}: {error}"));
        Status::IO_ERROR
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
    // As in UCX, an offload that is not to be had is left out: an error would stop the whole worker.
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
        let is_it = |known: &&Transport| component::name(**known).as_bytes() == name.to_bytes();
        let transport = Transport::ALL.iter().find(is_it).ok_or(Status::NO_DEVICE)?;
        let library = AnyIface::open(&domain.device, *transport, &settings(&domain.device)?)?;
        let mut iface = Box::new(Interface {
            base: MaybeUninit::zeroed().into(),
            gate: Gate::new().map_err(system_failure("the system call membarrier"))?,
            lent: None.into(),
            traffic: Traffic::default(),
            endpoints: Endpoints::default(),
            operations: RefCell::default(),
            wakeup: Wakeup::new(library.event_fd()).map_err(system_failure("epoll"))?,
            address: library.address().clone(),
            attributes: MaybeUninit::uninit(),
            internal_ops: internal_ops(),
            library: library.into(),
        });
        let (host, md) = (host(), std::ptr::from_ref(domain).cast());
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: the base class gets its own arguments, and keeps only `internal_ops`, which is in
        // the box. Its query fills `attributes`. Nobody else has seen the interface yet.
        unsafe {
            let status = (host.uct_base_iface_t_init)(
                iface.base(),
                host.uct_base_iface_t_class,
                &mut 0,
                &ops(*transport),
                &iface.internal_ops,
                md,
                worker,
                params.cast(),
                config,
                null(),
                name.as_ptr(),
            );
            if status != Status::OK {
                return Err(status);
            }
            (host.uct_base_iface_query)(iface.base(), attributes.as_mut_ptr());
            attributes::describe(attributes.assume_init_mut(), &*iface.library.get(), domain);
        }
        iface.attributes = attributes;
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
            (host().uct_base_iface_progress_disable)(iface.cast(), SEND_AND_RECEIVE);
            let class = host().uct_base_iface_t_class;
            (host().ucs_class_call_cleanup_chain)(class, iface.cast(), ALL_CLASSES);
            drop(Box::from_raw(iface));
        }
    });
}

extern "C" fn progress(iface: &Interface) -> c_uint {
    guard(0, || {
        let _entered = iface.gate.enter();
        // SAFETY: we are inside, and the handler reaches the library only through its loan.
        match unsafe { iface.tx() } {
            Tx::Own(library) => library.progress(&mut Callbacks(iface)) as c_uint,
            Tx::Lent(_) => 0,
        }
    })
}

extern "C" fn fence(iface: &Interface, _flags: c_uint) -> Status {
    attempt(|| {
        iface.enter(|tx| tx.fence_interface());
        Ok(())
    })
}

extern "C" fn event_fd(iface: &Interface, fd: &mut MaybeUninit<c_int>) -> Status {
    fd.write(iface.wakeup.fd());
    Status::OK
}

extern "C" fn arm(iface: &Interface, _events: c_uint) -> Status {
    attempt(|| {
        iface.enter(|tx| {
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
    *attributes = iface.attributes;
    Status::OK
}

/// # Safety
/// `to` has room for `bytes`.
pub unsafe fn give(bytes: &[u8], to: *mut u8) -> Result<(), Status> {
    // SAFETY: the caller's promise.
    unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    Ok(())
}

unsafe extern "C" fn get_device_address(iface: &Interface, to: *mut u8) -> Status {
    // SAFETY: the buffer has the length that `query` gave.
    attempt(|| unsafe { give(iface.address.device(), to) })
}

unsafe extern "C" fn get_address(iface: &Interface, to: *mut u8) -> Status {
    // SAFETY: the buffer has the length that `query` gave.
    attempt(|| unsafe { give(&address::with_length(iface.address.iface()), to) })
}

unsafe extern "C" fn is_reachable(iface: &Interface, params: *const abi::ReachableParams) -> c_int {
    const HAS_BOTH_ADDRESSES: u64 = 0b11;
    // SAFETY: the mask says which addresses are valid, and UCX's helpers get their own arguments.
    guard(0, || unsafe {
        if (*params).field_mask & HAS_BOTH_ADDRESSES != HAS_BOTH_ADDRESSES {
            return 0;
        }
        let peer = address::peer((*params).device_address, (*params).iface_address);
        match peer.and_then(|peer| iface.visit(|tx| tx.reaches(&peer))) {
            Ok(()) => (host().uct_iface_scope_is_reachable)(iface.base(), params),
            Err(why) => {
                (host().uct_iface_fill_info_str_buf)(params, c"%s".as_ptr(), c_text(&why).as_ptr());
                0
            }
        }
    })
}

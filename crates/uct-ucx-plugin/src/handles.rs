//! What `uct_iface_h` and `uct_ep_h` point to, and the only ways to the library's interface.
//!
//! The library wants `&mut` to an interface, but UCT's callers hold plain pointers, and call in
//! again from inside callbacks and from UCX's async thread. Two rules keep that sound:
//!
//! - The library, and every cell of an [`Interface`] and its [`Endpoint`]s, is touched only under
//!   the interface's lock. No `&mut` to a whole open `Interface` is ever formed.
//! - During `progress` the library is borrowed. Before each C callback the handler stores its own
//!   `Sender` in `lent` and releases the lock, and calls that come in meanwhile go through that.
//!
//! ```text
//! uct_iface_progress ─▶ Tx::Own ─▶ library ─▶ handler ─▶ lend ─▶ C callback
//!                                                └── Tx::Lent ◀── uct_ep_am_short
//! ```

use std::cell::{Cell, RefCell, UnsafeCell};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::rc::Rc;

use uct::{Address, AnyIface, EpId, Handler, Iface, Sender};

use crate::abi::{AmHandler, BaseIface, CompletionPtr, IfaceAttr, InternalOps};
use crate::errors::{guard, system_failure};
use crate::flush_state::FlushState;
use crate::lock::BiasedLock;
use crate::operations::{OnComplete, Operation, Operations};
use crate::pending_queue::PendingQueue;
use crate::sender::{DynSender, Tx};
use crate::status::Status;
use crate::wakeup::Wakeup;

/// `uct_base_iface_t`, and what is ours.
#[repr(C)]
pub struct Interface {
    base: UnsafeCell<MaybeUninit<BaseIface>>,
    lock: BiasedLock,
    /// The handler's `Sender`, for as long as a C callback runs.
    lent: Cell<Option<NonNull<dyn DynSender>>>,
    library: UnsafeCell<AnyIface>,
    pub flush_state: FlushState,
    pub endpoints: Endpoints,
    pub operations: RefCell<Operations>,
    pub wakeup: Wakeup,
    address: Address,
    attributes: MaybeUninit<IfaceAttr>,
    internal_ops: InternalOps,
}

impl Interface {
    /// The caller has the base class initialised, and then calls [`Interface::describe`].
    pub fn new(library: AnyIface, internal_ops: InternalOps) -> Result<Box<Interface>, Status> {
        Ok(Box::new(Interface {
            base: MaybeUninit::zeroed().into(),
            lock: BiasedLock::new().map_err(system_failure("the system call membarrier"))?,
            lent: None.into(),
            flush_state: FlushState::default(),
            endpoints: Endpoints::default(),
            operations: RefCell::default(),
            wakeup: Wakeup::new(library.event_fd()).map_err(system_failure("epoll"))?,
            address: library.address().clone(),
            attributes: MaybeUninit::uninit(),
            internal_ops,
            library: library.into(),
        }))
    }

    /// Has `fill` write the attributes, before UCX has the handle.
    pub fn describe(&mut self, fill: impl FnOnce(&mut MaybeUninit<IfaceAttr>, &AnyIface)) {
        fill(&mut self.attributes, self.library.get_mut());
    }

    pub fn attributes(&self) -> MaybeUninit<IfaceAttr> {
        self.attributes
    }

    pub fn internal_ops(&self) -> &InternalOps {
        &self.internal_ops
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn base(&self) -> *mut BaseIface {
        self.base.get().cast()
    }

    #[inline(always)]
    pub fn am_handler(&self, id: uct::AmId) -> AmHandler {
        // SAFETY: the base class fills its table, and only replaces entries afterwards.
        unsafe { (*self.base()).am[usize::from(id.get() % uct::AmId::COUNT)] }
    }

    /// # Safety
    /// The caller holds the lock, and has the only result of this call.
    #[inline(always)]
    unsafe fn tx(&self) -> Tx<'_> {
        // SAFETY: `lent` is set until its callback has returned and holds the lock again. While it
        // is not set, no callback is running, so only the lock's holder has borrowed the library.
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
    pub fn with_tx<T>(&self, body: impl FnOnce(&mut Tx) -> T) -> T {
        let _locked = self.lock.lock();
        // SAFETY: we hold the lock until `body` has returned.
        body(&mut unsafe { self.tx() })
    }

    /// For calls that may also come from UCX's async thread. `body` runs no C callback.
    pub fn with_tx_async<T>(&self, body: impl FnOnce(&mut Tx) -> T) -> T {
        let _locked = self.lock.lock_async();
        // SAFETY: we hold the lock until `body` has returned.
        body(&mut unsafe { self.tx() })
    }

    /// Does nothing if it is called from a callback. `handler` runs C callbacks only through
    /// [`Interface::lend`].
    #[inline(always)]
    pub fn progress(&self, handler: &mut impl Handler) -> usize {
        let _locked = self.lock.lock();
        // SAFETY: we hold the lock, and callbacks reach the library only through `lent`.
        match unsafe { self.tx() } {
            Tx::Own(library) => library.progress(handler),
            Tx::Lent(_) => 0,
        }
    }

    /// Runs a C callback on behalf of the handler, so that it may call in again.
    #[inline(always)]
    pub fn lend<T>(&self, tx: &mut impl Sender, callback: impl FnOnce() -> T) -> T {
        type Borrowed<'a> = NonNull<dyn DynSender + 'a>;
        // SAFETY: only the lifetime changes, and the pointer is withdrawn before it ends.
        let lent = unsafe { std::mem::transmute::<Borrowed, Borrowed<'static>>(NonNull::from(tx)) };
        self.lent.set(Some(lent));
        let result = self.lock.unlocked(callback);
        self.lent.set(None);
        result
    }
}

/// `uct_ep_t`, and what is ours.
#[repr(C)]
pub struct Endpoint {
    iface: NonNull<Interface>,
    id: EpId,
    pub flush_state: FlushState,
    pub pending: PendingQueue,
    /// The peer's interface, and its endpoint's address if the two are a pair.
    peer: RefCell<Option<(Address, Box<[u8]>)>>,
}

impl Endpoint {
    pub fn new(iface: &Interface, id: EpId) -> Rc<Endpoint> {
        Rc::new(Endpoint {
            iface: iface.into(),
            id,
            flush_state: FlushState::default(),
            pending: PendingQueue::default(),
            peer: RefCell::default(),
        })
    }

    #[inline(always)]
    pub fn iface<'a>(&self) -> &'a Interface {
        // SAFETY: an endpoint is used only while its interface is open.
        unsafe { self.iface.as_ref() }
    }

    #[inline(always)]
    pub fn id(&self) -> EpId {
        self.id
    }

    pub fn set_peer(&self, iface: Address, ep: &[u8]) {
        self.peer.replace(Some((iface, ep.into())));
    }

    /// Whether it is connected to `iface`, and there to `ep` if that is given.
    pub fn has_peer(&self, iface: &Address, ep: Option<&[u8]>) -> bool {
        let is_it = |(known, known_ep): &(Address, Box<[u8]>)| {
            known == iface && ep.is_none_or(|ep| *ep == **known_ep)
        };
        self.peer.borrow().as_ref().is_some_and(is_it)
    }

    /// `iface` is the endpoint's own, which the caller has at hand.
    #[inline(always)]
    pub fn note_send_on(&self, iface: &Interface) {
        self.flush_state.note_send();
        iface.flush_state.note_send();
    }

    pub fn count_waiters(&self, change: i32) {
        self.flush_state.count_waiters(change);
        self.iface().flush_state.count_waiters(change);
    }

    /// Posts an operation that has copied its data.
    #[inline(always)]
    pub fn send<T>(
        &self,
        post: impl FnOnce(&mut Tx, EpId) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let sent = || {
            self.iface().with_tx(|tx| {
                self.note_send_on(self.iface());
                post(tx, self.id)
            })
        };
        guard(Err(Status::IO_ERROR), sent)
    }

    /// Posts an operation that completes later.
    #[inline(always)]
    pub fn start(
        &self,
        completion: CompletionPtr,
        on_complete: OnComplete,
        post: impl FnOnce(&mut Tx, EpId, u64) -> Result<(), Status>,
    ) -> Status {
        let started = self.send(|tx, id| {
            let operation = Operation {
                ep: Some(id),
                completion,
                on_complete,
            };
            let mut operations = self.iface().operations.borrow_mut();
            operations.start(operation, |token| post(tx, id, token))
        });
        started.map_or_else(|refusal| refusal, |()| Status::IN_PROGRESS)
    }
}

/// The owner of an interface's endpoints. The handler holds a reference of its own while it runs an
/// endpoint's callback, which may destroy the endpoint.
#[derive(Default)]
pub struct Endpoints(RefCell<Vec<Option<Rc<Endpoint>>>>);

impl Endpoints {
    pub fn get(&self, id: EpId) -> Option<Rc<Endpoint>> {
        let all = self.0.borrow();
        let ep = all.get(id.index() as usize)?.as_ref();
        ep.filter(|ep| ep.id == id).cloned()
    }

    pub fn replace(&self, id: EpId, ep: Option<Rc<Endpoint>>) {
        let (mut all, index) = (self.0.borrow_mut(), id.index() as usize);
        if all.len() <= index {
            all.resize(index + 1, None);
        }
        all[index] = ep;
    }
}

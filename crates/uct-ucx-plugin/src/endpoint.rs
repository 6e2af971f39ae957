//! A `uct_ep_h`: creating, connecting and destroying it.

use std::cell::RefCell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::rc::Rc;

use uct::{Address, EpId};

use crate::abi::{ConnectedParams, EpParams};
use crate::address::{self, EP_PART_SIZE};
use crate::flush::Traffic;
use crate::interface::{Interface, give};
use crate::operations::{self, NO_TOKEN};
use crate::pending::{self, Queue};
use crate::status::{Status, attempt, guard};

/// `uct_ep_t`, and what is ours.
#[repr(C)]
pub struct Endpoint {
    iface: NonNull<Interface>,
    pub id: EpId,
    pub traffic: Traffic,
    pub queue: Queue,
    /// The peer's interface, and its endpoint if the two are a pair.
    peer: RefCell<Option<(Address, Box<[u8]>)>>,
}

impl Endpoint {
    #[inline(always)]
    pub fn iface<'a>(&self) -> &'a Interface {
        // SAFETY: an endpoint is used only while its interface is open.
        unsafe { self.iface.as_ref() }
    }
}

/// The owner of an interface's endpoints. The handler holds a share while it runs an endpoint's
/// callback, which may destroy it.
#[derive(Default)]
pub struct Endpoints(RefCell<Vec<Option<Rc<Endpoint>>>>);

impl Endpoints {
    pub fn get(&self, id: EpId) -> Option<Rc<Endpoint>> {
        let all = self.0.borrow();
        let ep = all.get(id.index() as usize)?.as_ref();
        ep.filter(|ep| ep.id == id).cloned()
    }

    fn replace(&self, id: EpId, ep: Option<Rc<Endpoint>>) {
        let (mut all, index) = (self.0.borrow_mut(), id.index() as usize);
        if all.len() <= index {
            all.resize(index + 1, None);
        }
        all[index] = ep;
    }
}

pub unsafe extern "C" fn create(
    params: *const EpParams,
    created: &mut MaybeUninit<*const Endpoint>,
) -> Status {
    const HAS_BOTH_ADDRESSES: u64 = 0b1100;
    const HAS_PATH: u64 = 1 << 12;
    attempt(|| {
        // SAFETY: the mask says which fields are valid, and the interface is ours.
        let (iface, path, peer) = unsafe {
            let has = |fields| (*params).field_mask & fields == fields;
            let peer = || address::peer((*params).device_address, (*params).iface_address);
            let path = if has(HAS_PATH) {
                (*params).path_index
            } else {
                0
            };
            (&*(*params).iface, path, has(HAS_BOTH_ADDRESSES).then(peer))
        };
        let (path, peer) = (u8::try_from(path).unwrap_or(u8::MAX), peer.transpose()?);
        iface.visit(|tx| {
            let ep = Rc::new(Endpoint {
                iface: iface.into(),
                id: tx.open_ep(path, peer.as_ref())?,
                traffic: Traffic::default(),
                queue: Queue::default(),
                peer: RefCell::new(peer.map(|peer| (peer, Box::default()))),
            });
            if ep.peer.borrow().is_some() {
                // UD sends packets to connect, and callers flush to wait for the answer.
                ep.note_send_on(iface);
                iface.wakeup.stir();
            }
            created.write(Rc::as_ptr(&ep));
            iface.endpoints.replace(ep.id, Some(ep));
            Ok(())
        })
    })
}

pub unsafe extern "C" fn get_address(ep: &Endpoint, to: *mut u8) -> Status {
    attempt(|| {
        let iface = ep.iface();
        let mut own_part = address::with_length(&iface.visit(|tx| tx.address_of(ep.id))?);
        assert!(own_part.len() <= EP_PART_SIZE);
        own_part.resize(EP_PART_SIZE, 0);
        let whole = [address::with_length(iface.address.iface()), own_part].concat();
        // SAFETY: the buffer has the length that the interface's attributes gave.
        unsafe { give(&whole, to) }
    })
}

/// Also the second version of the call, which adds only the lengths.
pub unsafe extern "C" fn connect_to_ep(
    ep: &Endpoint,
    device: *const u8,
    peer_ep: *const u8,
) -> Status {
    attempt(|| {
        // SAFETY: they are a device's and an endpoint's address.
        let (peer, part) = unsafe { (address::peer(device, peer_ep)?, address::ep_part(peer_ep)) };
        ep.iface().visit(|tx| {
            tx.pair(ep.id, &peer, part)?;
            ep.peer.replace(Some((peer, part.into())));
            pending::ask_for_turn(ep, |id| tx.wait_turn(id));
            ep.iface().wakeup.stir();
            Ok(())
        })
    })
}

pub unsafe extern "C" fn is_connected(ep: &Endpoint, params: *const ConnectedParams) -> c_int {
    const HAS_DEVICE: u64 = 1;
    const HAS_IFACE: u64 = 1 << 1;
    const HAS_EP: u64 = 1 << 2;
    guard(0, || {
        // SAFETY: the mask says which addresses are valid.
        let (peer, part) = unsafe {
            let has = |fields| (*params).field_mask & fields == fields;
            let (start, part) = if has(HAS_DEVICE | HAS_EP) {
                let start = (*params).ep_address;
                (start, Some(address::ep_part(start)))
            } else if has(HAS_DEVICE | HAS_IFACE) {
                ((*params).iface_address, None)
            } else {
                return 0;
            };
            (address::peer((*params).device_address, start).ok(), part)
        };
        let is_it = |(known, known_part): &(Address, Box<[u8]>)| {
            peer.as_ref() == Some(known) && part.is_none_or(|part| *part == **known_part)
        };
        let connected = ep
            .iface()
            .visit(|_| ep.peer.borrow().as_ref().is_some_and(is_it));
        connected.into()
    })
}

pub extern "C" fn invalidate(ep: &Endpoint) -> Status {
    attempt(|| {
        ep.iface().enter(|tx| {
            ep.iface().wakeup.stir();
            tx.invalidate(ep.id)
        })
    })
}

/// As in UCX, unfinished operations are canceled before this returns: the caller may then free their
/// buffers and completions. Only a DCI that others share runs on, so that they are not interrupted.
pub unsafe extern "C" fn destroy(ep: *const Endpoint) {
    guard((), || {
        // SAFETY: the endpoint lives until it leaves the table, and `ep` is not used after that.
        let ep = unsafe { &*ep };
        let (iface, id) = (ep.iface(), ep.id);
        let completions = iface.visit(|tx| {
            pending::stop_waiting(ep, tx);
            iface
                .traffic
                .waiters
                .update(|all| all - ep.traffic.waiters.take());
            let (completions, holds_memory) = iface.operations.borrow_mut().abandon(ep);
            if holds_memory {
                let _ = tx.cancel(id, NO_TOKEN);
            }
            tx.close_ep(id);
            iface.wakeup.stir();
            iface.endpoints.replace(id, None);
            completions
        });
        for completion in completions {
            // SAFETY: the completion is valid until its operation ends, which is now.
            unsafe { operations::complete(completion, Status::CANCELED) };
        }
    });
}

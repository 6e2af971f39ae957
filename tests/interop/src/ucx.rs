//! UCX, through `tests/peers/ucx_peer.c`.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::path::Path;
use std::ptr::null;
use std::slice::from_raw_parts;

use anyhow::Result;
use libloading::Library;
use uct::{Address, Remote, RemoteKey};

use crate::side::{Event, LONGEST, Limits, Operation, Request, Side, WINDOW};

type Peer = *mut c_void;
type Events = RefCell<Vec<Event>>;
type OnEvent = unsafe extern "C" fn(&Events, bool, u64, *const u8, usize);

#[repr(C)]
struct Description {
    limits: Limits,
    device_address: *const u8,
    address: *const u8,
    device_address_len: usize,
    address_len: usize,
    ep_address_len: usize,
    window: *const u8,
    key: [u8; 16],
    has_check: bool,
}

pub struct Ucx {
    library: &'static Library,
    peer: Peer,
    description: Description,
    events: &'static Events,
}

/// Calls a function of the peer, given the type of each argument.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*) $(-> $result:ty)?) => {{
        type Function = unsafe extern "C" fn($($type),*) $(-> $result)?;
        $library.get::<Function>(stringify!($name).as_bytes())?($($argument),*)
    }};
}

unsafe extern "C" fn on_event(
    events: &Events,
    is_message: bool,
    token: u64,
    data: *const u8,
    len: usize,
) {
    // SAFETY: the peer lends these bytes for the call.
    let data = unsafe { from_raw_parts(data, len) }.to_vec();
    events.borrow_mut().push(match is_message {
        true => Event::Message {
            id: token as u8,
            data,
        },
        false => Event::Completion {
            token,
            fetched: data,
        },
    });
}

impl Ucx {
    /// Nothing is ever closed: the process ends soon.
    pub fn open(
        peer_library: &Path,
        device: &str,
        transport: &str,
        on_demand: bool,
    ) -> Result<Ucx> {
        let (device, transport) = (CString::new(device)?, CString::new(transport)?);
        let events = &*Box::leak(Box::default());
        let mut description = MaybeUninit::uninit();
        // SAFETY: the library is `ucx_peer.c`, whose `peer_open` has this type and fills in the
        // description.
        unsafe {
            let library = &*Box::leak(Box::new(Library::new(peer_library)?));
            let peer = call!(library, peer_open(
                device.as_ptr() => *const c_char, transport.as_ptr() => *const c_char,
                WINDOW => usize, on_demand => bool, LONGEST => usize,
                on_event => OnEvent, events => &Events,
                description.as_mut_ptr() => *mut Description
            ) -> Peer);
            Ok(Ucx {
                library,
                peer,
                description: description.assume_init(),
                events,
            })
        }
    }
}

impl Side for Ucx {
    fn name(&self) -> &'static str {
        "UCX"
    }

    fn limits(&self) -> Limits {
        self.description.limits
    }

    fn offers(&self, request: &Request) -> bool {
        request.operation != Operation::Check || self.description.has_check
    }

    fn address(&self) -> Address {
        let this = &self.description;
        // SAFETY: both lie in the peer, which is never freed.
        let (device, iface) = unsafe {
            (
                from_raw_parts(this.device_address, this.device_address_len),
                from_raw_parts(this.address, this.address_len),
            )
        };
        Address::new(device, iface).expect("UCX's addresses are short")
    }

    fn window(&self) -> Remote {
        let key = RemoteKey::unpack(&self.description.key[..8]).expect("a key has eight bytes");
        Remote::new(self.description.window as u64, key)
    }

    fn read_window(&self) -> Vec<u8> {
        // SAFETY: the window stays mapped, and the NIC runs only when this thread steps it.
        unsafe { from_raw_parts(self.description.window, WINDOW) }.to_vec()
    }

    fn create_ep(&mut self) -> Result<Vec<u8>> {
        let mut address = vec![0; self.description.ep_address_len];
        // SAFETY: that is the function's type, and the address has the length that UCX asked for.
        unsafe {
            call!(self.library, peer_create_ep(self.peer => Peer, address.as_mut_ptr() => *mut u8));
        }
        Ok(address)
    }

    fn connect(&mut self, peer: &Address, ep: Option<&[u8]>, window: Remote) -> Result<()> {
        let mut key = [0; 14];
        key[..8].copy_from_slice(&window.key().pack());
        // SAFETY: those are the functions' types. The addresses are whole, and say their lengths.
        unsafe {
            call!(self.library, peer_connect(
                self.peer => Peer, peer.device().as_ptr() => *const u8,
                peer.iface().as_ptr() => *const u8, ep.map_or(null(), <[u8]>::as_ptr) => *const u8
            ));
        }
        self.import(window.addr(), key)
    }

    /// `gga_mlx5` exports every key that it packs.
    fn export(&mut self) -> Result<(u64, [u8; 14])> {
        let Description { window, key, .. } = self.description;
        Ok((window as u64, key[..14].try_into()?))
    }

    fn import(&mut self, addr: u64, key: [u8; 14]) -> Result<()> {
        // SAFETY: that is the function's type, and no key is longer.
        unsafe {
            call!(self.library, peer_aim(self.peer => Peer, addr => u64, key.as_ptr() => *const u8));
        }
        Ok(())
    }

    fn post(&mut self, request: &Request, data: &[u8]) -> Result<bool> {
        assert!(data.len().max(request.len) <= LONGEST);
        // SAFETY: that is the function's type, and the data fits the peer's buffers.
        Ok(unsafe {
            call!(self.library, peer_post(
                self.peer => Peer, request => &Request, data.as_ptr() => *const u8,
                data.len() => usize
            ) -> bool)
        })
    }

    fn progress(&mut self) -> Result<Vec<Event>> {
        // SAFETY: that is the function's type.
        unsafe { call!(self.library, peer_progress(self.peer => Peer)) };
        Ok(self.events.take())
    }
}

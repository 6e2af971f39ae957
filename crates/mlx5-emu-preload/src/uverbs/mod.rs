//! The verbs commands, as the kernel's `ib_uverbs` and `mlx5_ib` answer them.
//!
//! libibverbs first tries a dedicated ioctl method for some objects. Refused, it sends the classic
//! command, wrapped in `UVERBS_METHOD_INVOKE_WRITE`. So only the classic forms are needed.

mod cq;
mod device_memory;
pub mod layout;
mod memory;
mod paging;
mod path;
mod qp;
mod qp_state;
mod query;
mod srq;

use std::os::fd::RawFd;

use mlx5_emu::Nic;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::cq::Cq;
pub use self::device_memory::DeviceMemory;
pub use self::memory::Mr;
pub use self::path::Ah;
pub use self::qp::Qp;
pub use self::srq::Srq;
use crate::context::Context;
use crate::errno::{Errno, Result, require};
use crate::ioctl::{DRIVER_NS, Ioctl, zero_extended};

/// The number of every device's only port.
pub const PORT: u8 = 1;
/// The completion vectors of a context. They all behave alike.
pub const COMPLETION_VECTORS: u32 = 8;

const OBJECT_DEVICE: u16 = 0;
const METHOD_INVOKE_WRITE: u16 = 0;
const METHOD_GET_CONTEXT: u16 = 3;
const METHOD_QUERY_GID_TABLE: u16 = 5;
const METHOD_QUERY_GID_ENTRY: u16 = 6;
const OBJECT_MR: u16 = 7;
const METHOD_ADVISE_MR: u16 = 2;
const METHOD_REG_DMABUF_MR: u16 = 4;
const OBJECT_ASYNC_EVENT: u16 = 16;
const METHOD_ASYNC_EVENT_ALLOC: u16 = 0;

const CORE_IN: u16 = 0;
const CORE_OUT: u16 = 1;
const COMMAND: u16 = 2;
const DRIVER_IN: u16 = DRIVER_NS;
const DRIVER_OUT: u16 = DRIVER_NS + 1;

const EXTENDED: u32 = 1 << 31;
const GET_CONTEXT: u32 = 0;
const QUERY_DEVICE: u32 = 1;
const QUERY_PORT: u32 = 2;
const ALLOC_PD: u32 = 3;
const DEALLOC_PD: u32 = 4;
const CREATE_AH: u32 = 5;
const DESTROY_AH: u32 = 8;
const REG_MR: u32 = 9;
const REREG_MR: u32 = 11;
const DEREG_MR: u32 = 13;
const CREATE_COMP_CHANNEL: u32 = 17;
const CREATE_CQ: u32 = 18;
const DESTROY_CQ: u32 = 20;
const CREATE_QP: u32 = 24;
const QUERY_QP: u32 = 25;
const MODIFY_QP: u32 = 26;
const DESTROY_QP: u32 = 27;
const CREATE_SRQ: u32 = 32;
const MODIFY_SRQ: u32 = 33;
const QUERY_SRQ: u32 = 34;
const DESTROY_SRQ: u32 = 35;
const CREATE_XSRQ: u32 = 39;

/// A classic command. Its request and its response each have a core part and a driver part.
struct Command<'a, 'b> {
    call: &'a mut Ioctl<'b>,
    number: u32,
    is_extended: bool,
}

impl<'a, 'b> Command<'a, 'b> {
    fn new(call: &'a mut Ioctl<'b>) -> Result<Self> {
        if (call.object, call.method) != (OBJECT_DEVICE, METHOD_INVOKE_WRITE) {
            return Err(Errno::UNKNOWN_METHOD);
        }
        // libibverbs sends an empty command to learn whether this method exists.
        if !call.has(CORE_IN) {
            return Err(Errno(libc::ENOSPC));
        }
        let word: u32 = call.value(COMMAND)?;
        Ok(Command {
            call,
            number: word & !EXTENDED,
            is_extended: word & EXTENDED != 0,
        })
    }

    fn request<T: FromBytes + IntoBytes>(&self) -> Result<T> {
        let has_response_pointer = !self.is_extended && self.call.has(CORE_OUT);
        let start = if has_response_pointer {
            size_of::<u64>()
        } else {
            0
        };
        self.call
            .input(CORE_IN)?
            .get(start..)
            .map(zero_extended)
            .ok_or(Errno::INVALID)
    }

    fn driver_request<T: FromBytes + IntoBytes>(&self) -> Result<T> {
        self.call.value(DRIVER_IN)
    }

    fn respond(&mut self, core: &(impl IntoBytes + Immutable)) -> Result {
        self.call.output(CORE_OUT, core)
    }

    /// For a `response_length` field: how much of a core response of this size the caller takes.
    fn response_len(&self, size: usize) -> u32 {
        self.call.output_len(CORE_OUT).unwrap_or(0).min(size) as u32
    }

    fn respond_as_driver(&mut self, part: &(impl IntoBytes + Immutable)) -> Result {
        if self.call.has(DRIVER_OUT) {
            self.call.output(DRIVER_OUT, part)
        } else {
            Ok(())
        }
    }

    fn driver_response_len(&self, size: usize) -> u32 {
        self.call.output_len(DRIVER_OUT).unwrap_or(0).min(size) as u32
    }
}

/// Handles a call on a descriptor that has no context yet.
pub fn first_ioctl(fd: RawFd, device: usize, nic: &Nic, call: &mut Ioctl) -> Result<Context> {
    // Only this form can tell libibverbs to pass on `IBV_ACCESS_RELAXED_ORDERING`.
    if (call.object, call.method) == (OBJECT_DEVICE, METHOD_GET_CONTEXT) {
        const OPTIONAL_MR_ACCESS: u64 = 1;
        let [vectors, core_support] = [0, 1];
        call.output(vectors, &COMPLETION_VECTORS)?;
        call.output(core_support, &OPTIONAL_MR_ACCESS)?;
        let mut command = Command {
            call,
            number: GET_CONTEXT,
            is_extended: true,
        };
        return query::get_context(fd, device, nic, &mut command);
    }
    let mut command = Command::new(call)?;
    require(command.number == GET_CONTEXT)?;
    let mut context = query::get_context(fd, device, nic, &mut command)?;
    command.respond(&[context.claim_async_fd()?, COMPLETION_VECTORS])?;
    Ok(context)
}

pub fn ioctl(context: &mut Context, nic: &mut Nic, call: &mut Ioctl) -> Result {
    match (call.object, call.method) {
        (OBJECT_DEVICE, METHOD_QUERY_GID_TABLE) => query::gid_table(nic, call),
        (OBJECT_DEVICE, METHOD_QUERY_GID_ENTRY) => query::gid_entry(nic, call),
        (OBJECT_ASYNC_EVENT, METHOD_ASYNC_EVENT_ALLOC) => {
            call.set_handle(0, context.claim_async_fd()?)
        }
        (OBJECT_MR, METHOD_ADVISE_MR) => paging::advise(context, call),
        (OBJECT_MR, METHOD_REG_DMABUF_MR) => paging::register_dmabuf(context, nic, call),
        (device_memory::OBJECT, device_memory::ALLOC) => device_memory::alloc(context, nic, call),
        (device_memory::OBJECT, device_memory::FREE) => device_memory::free(context, nic, call),
        (OBJECT_MR, device_memory::REGISTER) => device_memory::register(context, nic, call),
        _ => execute(context, nic, &mut Command::new(call)?),
    }
}

fn execute(context: &mut Context, nic: &mut Nic, command: &mut Command) -> Result {
    let handler = match command.number {
        GET_CONTEXT => return Err(Errno::INVALID),
        QUERY_DEVICE => return query::device(nic, command),
        QUERY_PORT => return query::port(nic, command),
        ALLOC_PD => memory::alloc_pd,
        DEALLOC_PD => memory::dealloc_pd,
        REG_MR => memory::register,
        REREG_MR => memory::reregister,
        DEREG_MR => memory::deregister,
        CREATE_AH => path::create_ah,
        DESTROY_AH => return context.ahs.remove(command.request()?).map(drop),
        CREATE_COMP_CHANNEL => return command.respond(&context.open_event_file()?),
        CREATE_CQ => cq::create,
        DESTROY_CQ => cq::destroy,
        CREATE_SRQ => srq::create,
        CREATE_XSRQ => srq::create_extended,
        MODIFY_SRQ => srq::modify,
        QUERY_SRQ => srq::query,
        DESTROY_SRQ => srq::destroy,
        CREATE_QP => qp::create,
        MODIFY_QP => qp_state::modify,
        QUERY_QP => qp_state::query,
        DESTROY_QP => qp::destroy,
        _ => return Err(Errno::UNSUPPORTED),
    };
    handler(context, nic, command)
}

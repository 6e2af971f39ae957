//! DEVX: firmware commands from user space (`mlx5_user_ioctl_cmds.h`).
//!
//! The kernel's part is to pin memory, to keep a program to its own objects, and to pass on events.
//! [`mlx5_emu::firmware`] carries out the commands.

mod subscriptions;

use mlx5_abi::cmd::{Status, header};
use mlx5_emu::firmware::{self, Object, Refusal, UserContext};
use mlx5_emu::{Access, Event, Nic};

use self::subscriptions::Subscriptions;
use crate::context::Context;
use crate::errno::{Errno, Result, require};
use crate::handles::Handles;
use crate::ioctl::{DRIVER_NS, Ioctl};
use crate::pin::Pinned;
use crate::process;
use crate::uverbs::COMPLETION_VECTORS;

const DEVICE: u16 = DRIVER_NS;
const OBJECT: u16 = DRIVER_NS + 1;
const UMEM: u16 = DRIVER_NS + 2;
const EVENT_CHANNEL: u16 = DRIVER_NS + 5;

const OTHER: u16 = DRIVER_NS;
const QUERY_EQN: u16 = DRIVER_NS + 2;
const SUBSCRIBE: u16 = DRIVER_NS + 3;
const CREATE: u16 = DRIVER_NS;
const DESTROY: u16 = DRIVER_NS + 1;
const MODIFY: u16 = DRIVER_NS + 2;
const QUERY: u16 = DRIVER_NS + 3;

/// The first attribute of every method of an object.
const HANDLE: u16 = DRIVER_NS;

/// The numbers of a method's first `N` attributes.
fn attributes<const N: usize>() -> [u16; N] {
    std::array::from_fn(|index| DRIVER_NS + index as u16)
}

struct Umem {
    id: u32,
    _memory: Pinned,
}

/// A context's DEVX objects.
#[derive(Default)]
pub struct State {
    firmware: UserContext,
    objects: Handles<Object>,
    umems: Handles<Umem>,
    subscriptions: Subscriptions,
}

impl State {
    /// Sees every event of the NIC, including those of other contexts.
    pub fn deliver(&mut self, event: Event) {
        self.subscriptions.deliver(event);
    }

    /// Destroys the objects that are left. Verbs QPs are gone by now; other verbs objects are not.
    pub fn close(&mut self, nic: &mut Nic) {
        for object in self.objects.drain() {
            let _ = self.firmware.destroy(nic, object);
        }
    }

    fn register_umem(&mut self, call: &mut Ioctl) -> Result {
        let [_, address, len, access, id_out, _page_sizes, dmabuf] = attributes();
        if call.has(dmabuf) {
            return Err(Errno::UNSUPPORTED);
        }
        let (address, len): (u64, u64) = (call.value(address)?, call.value(len)?);
        let access = Access::from_bits(call.value(access)?).ok_or(Errno::INVALID)?;
        let writable = access.contains(Access::LOCAL_WRITE);
        require(writable || !access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC))?;
        // The NIC writes to doorbell records, whatever the access flags say.
        let _memory = Pinned::new(address, len, true)?;
        // SAFETY: the memory is accessible now, and the application keeps it so while registered.
        let id = unsafe {
            self.firmware
                .register_umem(address as usize, len as usize, writable)
        };
        call.set_handle(HANDLE, self.umems.insert(Umem { id, _memory }))?;
        call.output(id_out, &id)
    }

    fn deregister_umem(&mut self, handle: u32) -> Result {
        let id = self.umems.get(handle)?.id;
        self.firmware.deregister_umem(id).map_err(undestroyable)?;
        self.umems.remove(handle).map(drop)
    }

    fn destroy(&mut self, nic: &mut Nic, handle: u32) -> Result {
        let object = *self.objects.get(handle)?;
        self.firmware.destroy(nic, object).map_err(undestroyable)?;
        self.subscriptions.cancel(object);
        self.objects.remove(handle).map(drop)
    }
}

/// Handles the driver's objects other than UAR pages, for a context that was opened for DEVX.
pub fn ioctl(context: &mut Context, nic: &mut Nic, call: &mut Ioctl) -> Result {
    let state = &mut context.devx;
    match (call.object, call.method) {
        (DEVICE, OTHER) => execute(call, attributes(), |input, output| {
            firmware::general(nic, input, output)
        }),
        (DEVICE, QUERY_EQN) => {
            let [vector, eqn] = attributes();
            require(call.value::<u32>(vector)? < COMPLETION_VECTORS)?;
            call.output(eqn, &firmware::COMPLETION_EQ)
        }
        (DEVICE, SUBSCRIBE) => subscriptions::subscribe(context, call),
        (EVENT_CHANNEL, CREATE) => subscriptions::open_channel(context, call),
        (UMEM, CREATE) => state.register_umem(call),
        (UMEM, DESTROY) => state.deregister_umem(call.handle(HANDLE)?),
        (OBJECT, CREATE) => {
            let [_, mailboxes @ ..] = attributes::<3>();
            let object = execute(call, mailboxes, |input, output| {
                state.firmware.create(nic, input, output)
            })?;
            call.set_handle(HANDLE, state.objects.insert(object))
        }
        (OBJECT, DESTROY) => state.destroy(nic, call.handle(HANDLE)?),
        (OBJECT, method @ (MODIFY | QUERY)) => {
            let [_, mailboxes @ ..] = attributes::<3>();
            let named = header::OBJECT.get(call.input(mailboxes[0])?);
            require(named == u64::from(object(context, call.handle(HANDLE)?)?.number()))?;
            execute(call, mailboxes, |input, output| match method {
                MODIFY => firmware::modify(nic, input, output),
                _ => firmware::query(nic, input, output),
            })
        }
        _ => Err(Errno::UNKNOWN_METHOD),
    }
}

/// The DEVX object or the verbs queue that a handle stands for.
fn object(context: &Context, handle: u32) -> Result<Object> {
    if let Ok(qp) = context.qps.get(handle) {
        qp.number.map(Object::Qp).ok_or(Errno::INVALID)
    } else if let Ok(cq) = context.cqs.get(handle) {
        Ok(Object::Cq(cq.number))
    } else {
        context.devx.objects.get(handle).copied()
    }
}

/// Runs a command on the mailboxes in two attributes. The reply is returned even with a refusal.
fn execute<T>(
    call: &mut Ioctl,
    [input, output]: [u16; 2],
    command: impl FnOnce(&[u8], &mut [u8]) -> std::result::Result<T, Refusal>,
) -> Result<T> {
    let mut reply = vec![0; call.output_len(output)?];
    let input = call.input(input)?;
    let opcode = header::OPCODE.get(input);
    let result = command(input, &mut reply);
    call.output(output, &reply[..])?;
    result.map_err(|refusal| {
        // Programs try commands to learn which exist. Other refusals deserve more than a status.
        if refusal.status != Status::BAD_OP {
            process::say(format_args!("refused command {opcode:#x}: {refusal}"));
        }
        Errno(libc::EREMOTEIO)
    })
}

fn undestroyable(refusal: Refusal) -> Errno {
    match refusal.status {
        Status::RESOURCE_BUSY => Errno::BUSY,
        _ => Errno::INVALID,
    }
}

//! Memory domains: one for each usable port.

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::mem::MaybeUninit;
use std::sync::{LazyLock, OnceLock};

use uct::{Access, Device, DeviceInfo, Lease, MemoryFeatures, Registration};

use crate::abi::{self, DeregParams, MD_NAME_SIZE, MdAttr, MdOps, PackParams, RegParams};
use crate::errors::{attempt, guard, setup_status, unsupported};
use crate::operations;
use crate::status::Status;
use crate::ucx::{Level, c_text, hand_over, log, ucx};

/// `uct_md_t`, and what is ours.
#[repr(C)]
pub struct MemoryDomain {
    ops: &'static MdOps,
    component: *const abi::Component,
    pub device: Device,
    pub info: &'static DeviceInfo,
    pub sys_device: u8,
}

/// A `uct_mem_h`.
pub struct Memory {
    pub registration: Registration,
    lease: OnceLock<Lease>,
}

/// In the mask of a registration's or a packing's parameters.
const HAS_FLAGS: u64 = 1;
/// In the flags of a packing or a deregistration.
const INVALIDATE: c_uint = 1;

const OPS: MdOps = MdOps {
    close: close as _,
    query: query as _,
    alloc_free_advise: [unsupported as _; 3],
    mem_reg: register as _,
    mem_dereg: deregister as _,
    mem_query: unsupported as _,
    mkey_pack: pack_key as _,
    attach_detect_elem_pack: [unsupported as _; 3],
};

/// UCX asks for the number of domains and then for their names, so the list must not change.
static PORTS: LazyLock<Vec<(String, DeviceInfo)>> = LazyLock::new(|| {
    let all = uct::devices().inspect_err(|error| log(Level::Diagnostic, error));
    let usable = all.into_iter().flatten().filter(|port| {
        let explain = |why: &_| log(Level::Diagnostic, &format!("{}: {why}", port.name));
        port.unusable.as_ref().inspect(explain).is_none()
    });
    let named = |(index, port): (_, DeviceInfo)| (domain_name(&port.name, index), port);
    usable.enumerate().map(named).collect()
});

/// Open MPI tells domains apart by name alone, so ours must differ from those of UCX's own.
fn domain_name(port: &str, index: usize) -> String {
    let name = format!("rs_{}", port.strip_suffix(":1").unwrap_or(port));
    match name.len() < MD_NAME_SIZE {
        true => name,
        false => format!("rs_{index}"),
    }
}

pub extern "C" fn list(
    _: *const abi::Component,
    list: &mut MaybeUninit<*mut [u8; MD_NAME_SIZE]>,
    len: &mut MaybeUninit<c_uint>,
) -> Status {
    attempt(|| {
        let names = PORTS.iter().map(|(name, _)| abi::name(name));
        hand_over(names.collect(), list, len)
    })
}

pub unsafe extern "C" fn open(
    component: *const abi::Component,
    name: *const c_char,
    _config: *const c_void,
    opened: &mut MaybeUninit<Box<MemoryDomain>>,
) -> Status {
    attempt(|| {
        // SAFETY: the name is a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let port = PORTS.iter().find(|(known, _)| *known == name);
        let (_, info) = port.ok_or(Status::NO_DEVICE)?;
        opened.write(Box::new(MemoryDomain {
            ops: &OPS,
            component,
            device: Device::open(&info.name)?,
            info,
            sys_device: sys_device(info).unwrap_or(abi::UNKNOWN_SYS_DEVICE),
        }));
        Ok(())
    })
}

/// UCX's number for the adapter's place on the PCI bus, from which it estimates distances.
fn sys_device(port: &DeviceInfo) -> Option<u8> {
    let name = &port.adapter.as_ref()?.name;
    let path = std::fs::canonicalize(format!("/sys/class/infiniband/{name}/device")).ok()?;
    let (name, path) = (c_text(name), c_text(&path.display()));
    // SAFETY: both are C strings, which the call copies.
    Some(unsafe { (ucx().ucs_topo_get_sysfs_dev)(name.as_ptr(), path.as_ptr(), 0) })
}

extern "C" fn close(domain: Box<MemoryDomain>) {
    guard((), || drop(domain));
}

unsafe extern "C" fn query(domain: &MemoryDomain, attributes: *mut MdAttr) -> Status {
    const REGISTERS_AND_NEEDS_BOTH_KEYS: u64 = 0b1110;
    const INVALIDATES_FOR_RMA: u64 = 1 << 8 | 1 << 11;
    const HOST_MEMORY: u64 = 1;
    attempt(|| {
        // SAFETY: UCX passes a whole, zeroed `uct_md_attr_v2_t`.
        let attributes = unsafe {
            (ucx().uct_md_base_md_query)(attributes);
            &mut *attributes
        };
        attributes.flags = REGISTERS_AND_NEEDS_BOTH_KEYS;
        if domain
            .device
            .domain()
            .features()
            .contains(MemoryFeatures::LEASES)
        {
            attributes.flags |= INVALIDATES_FOR_RMA;
        }
        attributes.reg_mem_types = HOST_MEMORY;
        attributes.cache_mem_types = HOST_MEMORY;
        attributes.access_mem_types = HOST_MEMORY;
        // UCX's estimate for its own InfiniBand domain.
        attributes.reg_cost = [16e-6, 0.06e-9];
        attributes.rkey_packed_size = size_of::<u64>();
        Ok(())
    })
}

/// Callers are used to UCX's InfiniBand domain, which allows puts and gets whatever they ask for.
unsafe extern "C" fn register(
    domain: &MemoryDomain,
    address: *mut u8,
    len: usize,
    params: *const RegParams,
    handle: &mut MaybeUninit<Box<Memory>>,
) -> Status {
    const HIDE_ERRORS: u64 = 1 << 3;
    const ATOMICS: u64 = 1 << 7;
    const WRITES: u64 = 1 << 5 | ATOMICS | 1 << 9;
    attempt(|| {
        // SAFETY: the mask says whether the flags are valid.
        let has = |flags| unsafe {
            (*params).field_mask & HAS_FLAGS != 0 && (*params).flags & flags != 0
        };
        let mut access = Access::REMOTE;
        access.set(Access::REMOTE_ATOMIC, has(ATOMICS));
        // SAFETY: the caller keeps the range mapped until it deregisters it.
        let register = |access| unsafe { domain.device.domain().register(address, len, access) };
        let registration = register(access).or_else(|error| match has(WRITES) {
            true => Err(error),
            // The pages may be read-only.
            false => register(Access::REMOTE_READ),
        });
        let registration = registration.map_err(|error| {
            if !has(HIDE_ERRORS) {
                return error.into();
            }
            log(Level::Diagnostic, &error);
            setup_status(&error)
        })?;
        let lease = OnceLock::new();
        handle.write(Box::new(Memory {
            registration,
            lease,
        }));
        Ok(())
    })
}

/// After `UCS_OK` every key is dead, so an invalidation completes at once. After an error a key still
/// works, and as UCP expects, the completion is not called.
unsafe extern "C" fn deregister(_: *const MemoryDomain, params: *const DeregParams) -> Status {
    const HAS_HANDLE: u64 = 1;
    const HAS_FLAGS_AND_COMPLETION: u64 = 0b110;
    // SAFETY: the mask says which fields are valid. The handle is from `register`, and the caller
    // gives it up.
    attempt(|| unsafe {
        let has = |fields| (*params).field_mask & fields == fields;
        if !has(HAS_HANDLE) || (*params).memh.is_null() {
            return Err(Status::INVALID_PARAM);
        }
        let memory = Box::from_raw((*params).memh.cast::<Memory>());
        memory.registration.deregister()?;
        if has(HAS_FLAGS_AND_COMPLETION)
            && (*params).flags & INVALIDATE != 0
            && let Some(completion) = (*params).completion
        {
            operations::complete(completion, Status::OK);
        }
        Ok(())
    })
}

/// The kernel may give a region's own key to the next region, so one that must stay invalid is a
/// lease.
unsafe extern "C" fn pack_key(
    _: &MemoryDomain,
    memory: &Memory,
    _address: *const u8,
    _len: usize,
    params: *const PackParams,
    packed: &mut MaybeUninit<[u8; 8]>,
) -> Status {
    attempt(|| {
        // SAFETY: the mask says whether the flags are valid.
        let revocable =
            unsafe { (*params).field_mask & HAS_FLAGS != 0 && (*params).flags & INVALIDATE != 0 };
        let remote = match memory.lease.get() {
            _ if !revocable => memory.registration.remote(),
            Some(lease) => lease.remote(),
            None => {
                let lease = memory.registration.lease()?;
                memory.lease.get_or_init(|| lease).remote()
            }
        };
        packed.write(remote.key().pack());
        Ok(())
    })
}

/// A `uct_rkey_t` is the packed key itself.
pub extern "C" fn unpack_key(
    _: *const abi::Component,
    packed: &[u8; 8],
    _params: *const c_void,
    key: &mut MaybeUninit<u64>,
    handle: &mut MaybeUninit<usize>,
) -> Status {
    key.write(u64::from_le_bytes(*packed));
    handle.write(0);
    Status::OK
}

#[cfg(test)]
mod tests {
    use std::ptr::{NonNull, null};

    use uct::emu::{Fabric, Teardown};

    use super::*;

    #[test]
    fn an_invalidation_completes_only_if_the_key_is_gone() {
        extern "C" fn ignore(_: *mut abi::Completion) {}
        static BYTES: [u8; 64] = [0; 64];
        for (refusals, outcome) in [(0, (Status::OK, 0)), (u32::MAX, (Status::IO_ERROR, 1))] {
            let fabric = Fabric::builder(1).build().unwrap();
            let device = Device::emulated(&fabric.nics()[0]).unwrap();
            let (start, access) = (BYTES.as_ptr().cast_mut(), Access::REMOTE_READ);
            // SAFETY: the bytes are never freed, and nothing may write them.
            let registration = unsafe { device.domain().register(start, BYTES.len(), access) };
            let memory = Box::new(Memory {
                registration: registration.unwrap(),
                lease: OnceLock::new(),
            });
            let mut completion = abi::Completion {
                function: ignore,
                count: 1,
                status: Status::OK,
            };
            let params = DeregParams {
                field_mask: 0b111,
                flags: INVALIDATE,
                memh: Box::into_raw(memory).cast(),
                completion: Some(NonNull::from(&mut completion)),
            };
            fabric.nics()[0].fail_teardown(Teardown::DestroyKey, refusals);
            // SAFETY: the handle is a boxed `Memory`, and the completion outlives the call.
            let status = unsafe { deregister(null(), &params) };
            assert_eq!((status, completion.count), outcome);
        }
    }

    #[test]
    fn every_port_gets_a_name_of_its_own_that_fits() {
        assert_eq!(domain_name("mlx5_0:1", 0), "rs_mlx5_0");
        assert_eq!(domain_name("mlx5_0:2", 1), "rs_mlx5_0:2");
        assert_eq!(domain_name("rocep132s0f0:1", 2), "rs_rocep132s0f0");
        assert_eq!(domain_name("rocep132s0f0v1:1", 3), "rs_3");
    }
}

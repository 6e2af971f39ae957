//! The component `rs`, and its transports.

use std::ffi::{CString, c_uint};
use std::mem::MaybeUninit;

use uct::Transport;

use crate::abi::{self, ConfigEntry, DeviceResource, UNLINKED};
use crate::domain::{self, MemoryDomain};
use crate::errors::{attempt, succeed, unsupported};
use crate::interface;
use crate::status::Status;
use crate::ucx::{c_text, hand_over, ucx};

/// UCX keeps what it is given here until the process ends.
pub fn register() {
    let ucx = ucx();
    let component = Box::into_raw(Box::new(abi::Component {
        name: abi::name("rs"),
        query_md_resources: domain::list as _,
        md_open: domain::open as _,
        cm_open: unsupported as _,
        rkey_unpack: domain::unpack_key as _,
        rkey_ptr: unsupported as _,
        rkey_release: succeed as _,
        rkey_compare: ucx.uct_base_rkey_compare,
        md_config: ConfigEntry {
            name: c"rs memory domain".as_ptr(),
            prefix: c"RS_".as_ptr(),
            table: ucx.uct_md_config_table,
            size: 1,
            ..ConfigEntry::EMPTY
        },
        cm_config: ConfigEntry::EMPTY,
        transports: UNLINKED,
        list: UNLINKED,
        flags: 0,
        md_vfs_init: succeed as _,
    }));
    // SAFETY: the component and the transports are never freed, and UCX holds its module lock.
    unsafe {
        (*component).transports = [(&raw mut (*component).transports).cast(); 2];
        for &transport in Transport::ALL {
            (ucx.uct_tl_register)(component, Box::into_raw(Box::new(describe(transport))));
        }
        (ucx.uct_component_register)(component);
    }
}

fn describe(transport: Transport) -> abi::Tl {
    let name = interface::name(transport);
    let leak = |text: String| CString::into_raw(c_text(&text)).cast_const();
    abi::Tl {
        name: abi::name(&name),
        query_devices: match transport {
            Transport::Dc => devices::<true> as _,
            _ => devices::<false> as _,
        },
        iface_open: interface::open as _,
        config: ConfigEntry {
            name: leak(format!("{name} transport")),
            prefix: leak(name.to_uppercase() + "_"),
            table: ucx().uct_iface_config_table,
            size: abi::IFACE_CONFIG_SIZE,
            ..ConfigEntry::EMPTY
        },
        list: UNLINKED,
    }
}

extern "C" fn devices<const NEEDS_DC: bool>(
    domain: &MemoryDomain,
    list: &mut MaybeUninit<*mut DeviceResource>,
    len: &mut MaybeUninit<c_uint>,
) -> Status {
    attempt(|| {
        let device = (domain.info.has_dc || !NEEDS_DC).then(|| DeviceResource {
            name: abi::name(&domain.info.name),
            kind: 0,
            sys_device: domain.sys_device,
        });
        hand_over(Vec::from_iter(device), list, len)
    })
}

//! Asking rdma-core about an adapter and its ports.

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;

use mlx5dv_sys::*;
use rustix::io::Errno;

use super::handle::{Handle, Zeroed, check};
use super::list::{Listed, text};
use crate::addr::{Gid, GidEntry, LinkLayer, Mtu, PortInfo, PortState, RoceVersion};
use crate::driver::capabilities::ask_firmware;
use crate::driver::{AdapterInfo, ForkState, Limits, Offloads, Refusal, Result};

/// The `board_id` that `mlx5-emu run` gives its adapters.
const EMULATOR_BOARD: &str = "mlx5-emu";
/// Connect-IB, and ConnectX-4 and 4 Lx with their virtual functions.
const DC_VERSION_1_PARTS: std::ops::RangeInclusive<u32> = 4113..=4118;

/// An open adapter.
pub struct Context {
    lib: &'static Library,
    handle: Arc<Handle<ibv_context>>,
    sysfs: PathBuf,
}

impl Context {
    pub fn open(adapter: Listed<'_>) -> Result<Self> {
        let lib = adapter.lib;
        // SAFETY: the adapter's list is alive, and the two calls are a pair.
        let handle = unsafe {
            let open = || (lib.ibv_open_device)(adapter.raw);
            Handle::create("ibv_open_device", None, 0, open, lib.ibv_close_device)
        }?;
        Ok(Self {
            lib,
            handle: Arc::new(handle),
            sysfs: adapter.sysfs_directory().into(),
        })
    }

    pub fn lib(&self) -> &'static Library {
        self.lib
    }

    pub fn handle(&self) -> &Arc<Handle<ibv_context>> {
        &self.handle
    }

    pub fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context is open, and so is its descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }

    pub fn as_ptr(&self) -> *mut ibv_context {
        self.handle.as_ptr()
    }

    pub fn adapter(&self, name: String) -> Result<AdapterInfo> {
        let mut attr = ibv_device_attr::zeroed();
        // SAFETY: the context is open, and `attr` is writable.
        check("ibv_query_device", unsafe {
            (self.lib.ibv_query_device)(self.as_ptr(), &mut attr)
        })?;
        let mut extended = ibv_device_attr_ex::zeroed();
        // SAFETY: the context is open. After a failure the attributes are still zero.
        unsafe { ibv_query_device_ex(self.as_ptr(), &mut extended) };
        let count = |value: i32| usize::try_from(value).unwrap_or(0);
        let rd_atomic = attr
            .max_qp_rd_atom
            .min(attr.max_qp_init_rd_atom)
            .clamp(0, 128) as u8;
        let mut info = AdapterInfo {
            name,
            firmware: text(&attr.fw_ver),
            guid: u64::from_be(attr.node_guid),
            part_id: attr.vendor_part_id,
            ports: attr.phys_port_cnt,
            emulated: self
                .sysfs("board_id")
                .is_some_and(|id| id == EMULATOR_BOARD),
            fork: fork_state(self.lib),
            limits: Limits {
                max_qp_wr: count(attr.max_qp_wr),
                max_srq_wr: count(attr.max_srq_wr),
                max_cqe: count(attr.max_cqe),
                max_qp: count(attr.max_qp),
                max_cq: count(attr.max_cq),
                max_srq: count(attr.max_srq),
                max_keys: count(attr.max_mr),
                max_rd_atomic: rd_atomic,
                max_rd_atomic_dc: rd_atomic,
                max_log_dci_streams: 0,
                max_message: self.port_attr(1)?.max_msg_sz as usize,
                // The kernel reports atomics only where their replies are in host byte order.
                atomics: attr.atomic_cap != IBV_ATOMIC_NONE,
                compact_av: false,
                dc_version: if DC_VERSION_1_PARTS.contains(&attr.vendor_part_id) {
                    1
                } else {
                    2
                },
                offloads: Offloads {
                    on_demand: pages_on_demand(&extended),
                    memory_windows: attr.max_mw != 0,
                    device_memory: extended.max_dm_size != 0,
                    ..Offloads::default()
                },
            },
        };
        ask_firmware(&mut info.limits, |input, output| {
            self.command(input, output)
        });
        let offloads = &mut info.limits.offloads;
        offloads.devx_queues &= self.lib.mlx5dv_devx_create_event_channel.is_some();
        Ok(info)
    }

    pub fn port(&self, number: u8) -> Result<PortInfo> {
        let attr = self.port_attr(number)?;
        let link = match attr.link_layer.into() {
            IBV_LINK_LAYER_ETHERNET => LinkLayer::Roce,
            _ => LinkLayer::InfiniBand,
        };
        let state = match attr.state {
            IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
            IBV_PORT_INIT | IBV_PORT_ARMED => PortState::Initializing,
            _ => PortState::Down,
        };
        let mtu = match u8::try_from(attr.active_mtu).ok().and_then(Mtu::from_code) {
            Some(mtu) => mtu,
            None if state != PortState::Active => Mtu::B256,
            None => {
                let problem = format!("the active MTU has the unknown code {}", attr.active_mtu);
                return Err(Refusal::new("ibv_query_port", io::Error::other(problem)));
            }
        };
        // An address vector has eight bits for the GID index.
        let gid_rows = (0..=u8::MAX).take(attr.gid_tbl_len.try_into().unwrap_or(0));
        let class = self.sysfs(&format!("tc/{number}/traffic_class"));
        Ok(PortInfo {
            number,
            state,
            link,
            lid: attr.lid,
            lmc: attr.lmc,
            mtu,
            grh_required: u32::from(attr.flags) & IB_UVERBS_QPF_GRH_REQUIRED != 0,
            width_code: attr.active_width,
            speed_code: attr.active_speed,
            gids: gid_rows
                .filter_map(|index| self.gid(number, link, index).transpose())
                .collect::<Result<_>>()?,
            pkeys: (0..attr.pkey_tbl_len)
                .map(|index| self.pkey(number, index))
                .collect::<Result<_>>()?,
            traffic_class: class.as_deref().and_then(global_traffic_class),
            is_process_local: false,
        })
    }

    /// Runs a general firmware command. libmlx5 opens with DEVX where the kernel allows it.
    pub fn command(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        // SAFETY: the context is open, and each mailbox comes with its length.
        let status = unsafe {
            (self.lib.mlx5dv_devx_general_cmd)(
                self.as_ptr(),
                input.as_ptr().cast(),
                input.len(),
                output.as_mut_ptr().cast(),
                output.len(),
            )
        };
        check("mlx5dv_devx_general_cmd", status)
    }

    fn port_attr(&self, number: u8) -> Result<ibv_port_attr> {
        let mut attr = ibv_port_attr::zeroed();
        // SAFETY: the context is open.
        check("ibv_query_port", unsafe {
            self.lib.query_port(self.as_ptr(), number, &mut attr)
        })?;
        Ok(attr)
    }

    /// `None` for a row that is empty, or that belongs to another network namespace.
    fn gid(&self, port: u8, link: LinkLayer, index: u8) -> Result<Option<GidEntry>> {
        let mut entry = ibv_gid_entry::zeroed();
        let query_ex = self
            .lib
            ._ibv_query_gid_ex
            .filter(|_| link == LinkLayer::Roce);
        // SAFETY: the context is open, `entry` is writable, and every GID is 16 plain bytes.
        let (status, gid) = unsafe {
            let status = match query_ex {
                Some(query) => query(
                    self.as_ptr(),
                    port.into(),
                    index.into(),
                    &mut entry,
                    0,
                    size_of_val(&entry),
                ),
                None => (self.lib.ibv_query_gid)(self.as_ptr(), port, index.into(), &mut entry.gid),
            };
            (status, Gid(entry.gid.raw))
        };
        if !is_readable("ibv_query_gid", status)? || gid.interface_id() == 0 {
            return Ok(None);
        }
        let roce = (link == LinkLayer::Roce).then(|| {
            let is_v2 = match query_ex {
                Some(_) => entry.gid_type == IBV_GID_TYPE_ROCE_V2,
                None => self
                    .sysfs(&format!("ports/{port}/gid_attrs/types/{index}"))
                    .is_some_and(|kind| kind == "RoCE v2"),
            };
            if is_v2 {
                RoceVersion::V2
            } else {
                RoceVersion::V1
            }
        });
        Ok(Some(GidEntry { index, gid, roce }))
    }

    /// A row that cannot be read counts as empty.
    fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        let mut pkey = 0;
        // SAFETY: the context is open, and `pkey` is writable.
        let status =
            unsafe { (self.lib.ibv_query_pkey)(self.as_ptr(), port, index.into(), &mut pkey) };
        let is_readable = is_readable("ibv_query_pkey", status)?;
        Ok(if is_readable { u16::from_be(pkey) } else { 0 })
    }

    fn sysfs(&self, file: &str) -> Option<String> {
        Some(
            std::fs::read_to_string(self.sysfs.join(file))
                .ok()?
                .trim()
                .to_owned(),
        )
    }
}

/// Whether a row of a port's table was read. A shortage on the host is an error, since a row that
/// seemed empty would look like a lost address.
fn is_readable(call: &'static str, status: c_int) -> Result<bool> {
    let Err(refusal) = check(call, status) else {
        return Ok(true);
    };
    match Errno::from_io_error(&refusal.error) {
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => Err(refusal),
        _ => Ok(false),
    }
}

/// Whether RC can use memory that is paged on demand.
fn pages_on_demand(attr: &ibv_device_attr_ex) -> bool {
    const NEEDED: u32 = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ;
    attr.odp_caps.general_caps & u64::from(IBV_ODP_SUPPORT) != 0
        && attr.odp_caps.per_transport_caps.rc_odp_caps & NEEDED == NEEDED
}

fn fork_state(lib: &Library) -> ForkState {
    // SAFETY: the call has no preconditions.
    match lib.ibv_is_fork_initialized.map(|ask| unsafe { ask() }) {
        Some(IBV_FORK_UNNEEDED) => ForkState::Safe,
        Some(IBV_FORK_ENABLED) => ForkState::Protected,
        _ => ForkState::Unprotected,
    }
}

/// Reads the file in which NVIDIA's driver shows a port's traffic class rules.
fn global_traffic_class(rules: &str) -> Option<u8> {
    rules
        .strip_prefix("Global tclass=")?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_global_rule_sets_the_traffic_class() {
        assert_eq!(
            global_traffic_class("Global tclass=160\nsrc_ip=192.0.2.1,tclass=8"),
            Some(160)
        );
        assert_eq!(global_traffic_class("src_ip=192.0.2.1,tclass=8"), None);
        assert_eq!(global_traffic_class("Global tclass=-1"), None);
    }
}

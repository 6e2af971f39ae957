//! Addresses and paths on InfiniBand and RoCE. Nothing here touches a device.

#![forbid(unsafe_code)]

mod address;
mod change;
mod gid;
mod local;
mod port;
mod select;
mod time;

pub use address::{DeviceAddress, LinkAddress, device_address_len};
pub use change::{AddressChange, LostAddress, TableRows};
pub use gid::{Gid, RoceVersion};
pub use local::{LocalPort, PathAttr, PortConfig};
pub use port::{GidEntry, LinkLayer, Mtu, PortInfo, PortState};
pub use select::PortError;
pub use time::{AckTimeout, RnrDelay};

/// The Q_Key of UD and the access key of DC, as in UCX.
pub const UCX_KEY: u32 = 0x1ee7_a330;

const DEFAULT_PKEY: u16 = 0xffff;
/// The bit of a P_Key that makes a full member. The others name the partition.
const FULL_MEMBER: u16 = 0x8000;

//! What the emulated devices say they are.

/// Mellanox's PCI vendor ID.
pub const PCI_VENDOR: u16 = 0x15b3;
/// The PCI device ID of a ConnectX-5.
pub const PCI_DEVICE: u16 = 0x1017;
/// Mellanox's IEEE identifier, which verbs report as the vendor.
pub const VENDOR_OUI: u32 = 0x02c9;
/// The firmware's major, minor and patch numbers.
pub const FIRMWARE: [u16; 3] = [16, 35, 1000];
/// The network interface that RoCE GIDs are said to belong to: the one that every namespace has.
pub const NETDEV: &str = "lo";
/// The index of that interface.
pub const NETDEV_INDEX: u32 = 1;
/// The number of every device's only port.
pub const PORT: u8 = 1;
/// The completion vectors of a context. They all behave alike.
pub const COMPLETION_VECTORS: u32 = 8;

//! The launcher's options, as the processes see them.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The most devices that a session can show.
pub const MAX_DEVICES: u8 = 32;

/// What the ports are cabled to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkLayer {
    /// One InfiniBand subnet.
    #[default]
    InfiniBand,
    /// One Ethernet segment, carrying RoCE v2.
    Roce,
}

/// When `RLIMIT_MEMLOCK` limits registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Memlock {
    /// Unless the process has `CAP_IPC_LOCK`.
    #[default]
    Auto,
    /// Always.
    Enforce,
    /// Never.
    Ignore,
}

/// How the devices of a session behave, and what they record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The number of devices, each with one port.
    pub devices: u8,
    /// The link layer of every port.
    pub link: LinkLayer,
    /// Whether a context can be opened for DEVX.
    pub devx: bool,
    /// When the memlock limit applies.
    pub memlock: Memlock,
    /// The probability that a packet is lost.
    pub loss: f64,
    /// The probability that a packet is overtaken.
    pub reorder: f64,
    /// The probability that a packet arrives twice.
    pub duplicate: f64,
    /// Seeds the faults.
    pub seed: u64,
    /// Whether processes leave their counters in the session.
    pub stats: bool,
    /// Whether WQEs and CQEs are printed on standard error.
    pub trace: bool,
    /// A file to which WQEs and CQEs are appended, as one JSON object a line.
    pub trace_json: Option<PathBuf>,
    /// A capture file, with its header written, to which packets are appended.
    pub pcap: Option<PathBuf>,
}

//! The launcher's options, as the processes see them.

use std::path::PathBuf;

use mlx5_emu::{LinkLayer, NicConfig, Port};
use serde::{Deserialize, Serialize};

/// The most devices that a session can show.
pub const MAX_DEVICES: u8 = 32;

/// How the devices of a session behave, and what they record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The number of devices, each with one port.
    pub devices: u8,
    /// Whether the ports are RoCE, not InfiniBand.
    pub roce: bool,
    /// Each InfiniBand port has 2 to this power of LIDs.
    pub lmc: u8,
    /// The Ethernet ports that are bonded under each RoCE port.
    pub bond: u8,
    /// Whether the odd service levels route adaptively, and writes are placed out of order.
    pub adaptive_routing: bool,
    /// Whether a queue can ask for sends to be placed out of order too.
    pub out_of_order_sends: bool,
    /// Whether keys can be exported to other processes, for the DMA engine.
    pub exported_keys: bool,
    /// Whether a context can be opened for DEVX.
    pub devx: bool,
    /// The bytes that each process may pin, if there is a limit.
    pub memlock: Option<u64>,
    /// The probability that a packet is lost.
    pub loss: f64,
    /// The probability that a packet is overtaken.
    pub reorder: f64,
    /// The probability that a packet arrives twice.
    pub duplicate: f64,
    /// Seeds the faults.
    pub seed: u64,
    /// Whether the violations that hardware reports too are let pass.
    pub expect_errors: bool,
    /// Whether NICs have no thread, and run only in control calls and `mlx5_emu_step`.
    pub manual_step: bool,
    /// Whether processes leave their counters in the session.
    pub stats: bool,
    /// Whether WQEs and CQEs are printed on standard error.
    pub trace: bool,
    /// A file to which WQEs and CQEs are appended, as one JSON object a line.
    pub trace_json: Option<PathBuf>,
    /// A capture file, with its header written, to which packets are appended.
    pub pcap: Option<PathBuf>,
}

impl Settings {
    /// The link layer of every port.
    pub fn link(&self) -> LinkLayer {
        if self.roce {
            LinkLayer::Roce
        } else {
            LinkLayer::InfiniBand
        }
    }

    /// The device `mlx5_N`. Every process that opens it has the same addresses.
    pub fn adapter(&self, index: usize) -> NicConfig {
        let mut config = NicConfig::new(self.link(), index as u16);
        config.port = Port::new(self.link(), index as u16, self.lmc);
        config.bonded_ports = self.bond.max(1);
        config.out_of_order_writes = self.adaptive_routing;
        config.out_of_order_sends = self.out_of_order_sends;
        config.exported_keys = self.exported_keys;
        config.adaptive_service_levels = if self.adaptive_routing { 0xaaaa } else { 0 };
        config
    }
}

//! What the fuzz targets do with their bytes. Seeded tests run the same code.
//!
//! Each function panics if it finds a fault, and otherwise returns whether the input got past the
//! first check, so that a test can tell that it reaches the code behind.

mod lanes;
mod packets;
mod tags;
mod texts;

use uct::emu::{Fabric, LinkLayer};
use uct::{AnyIface, Config, Device, Iface, Transport};

pub use lanes::{lanes_addresses, lanes_packets};
pub use packets::packets;
pub use tags::tag_packets;
pub use texts::{addresses, keys, settings};

/// Queues and windows so short that a few messages reach every limit.
fn small_config() -> Config {
    let mut config = Config::default();
    for queues in [&mut config.rc.queues, &mut config.dc.queues] {
        (
            queues.segment_size,
            queues.send_queue_len,
            queues.send_cq_len,
        ) = (256, 16, 64);
        (
            queues.recv_queue_len,
            queues.bounce_buffers,
            queues.max_kept,
        ) = (31, 4, 0);
    }
    (config.rc.flow_control.window, config.dc.flow_control.window) = (4, 4);
    let ud = &mut config.ud;
    (
        ud.send_queue_len,
        ud.recv_queue_len,
        ud.window,
        ud.max_in_flight,
    ) = (16, 32, 8, 32);
    (ud.bounce_buffers, ud.max_held, ud.max_kept, ud.put) = (4, 8, 0, true);
    config
}

/// Two adapters with an interface each, on the link that `choice` picks.
fn open_pair(transport: Transport, choice: u8) -> (Fabric, [AnyIface; 2]) {
    open_pair_with(transport, choice, &small_config())
}

fn open_pair_with(transport: Transport, choice: u8, config: &Config) -> (Fabric, [AnyIface; 2]) {
    let link = [LinkLayer::InfiniBand, LinkLayer::Roce][usize::from(choice % 2)];
    let fabric = Fabric::builder(2).link(link).build().unwrap();
    let ifaces = [0, 1].map(|index| {
        let device = Device::emulated(&fabric.nics()[index]).unwrap();
        AnyIface::open(&device, transport, config).unwrap()
    });
    (fabric, ifaces)
}

fn is_at_rest(iface: &AnyIface) -> bool {
    iface.snapshot().gauges.iter().all(|gauge| gauge.used == 0)
}

/// Applies edits of three bytes each: a kind, a place and a value.
fn edit(bytes: &mut Vec<u8>, edits: &[[u8; 3]]) {
    for &[kind, place, value] in edits {
        let (place, len) = (usize::from(place), bytes.len());
        match kind % 8 {
            0 => bytes.truncate(place % (len + 1)),
            1 => bytes.resize((len + place).min(1024), value),
            _ if len == 0 => {}
            2..5 => bytes[place % len] ^= 1 << (value % 8),
            _ => bytes[place % len] = value,
        }
    }
}

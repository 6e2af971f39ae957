//! What is particular to UD, packet by packet.

mod addresses;
mod background;
mod connecting;
mod ending;
mod faults;
mod foreign;
mod loss;
mod puts;
mod resources;
mod restarts;
mod strangers;
mod tap;
mod ucx;

use std::time::Duration;

use mlx5_emu::LinkLayer;
use uct::{Sender, UdIface};
use uct_tests::{Bed, Link, Needs, Net, Variant};

type UdNet = Net<UdIface>;

const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// How to open an interface with small queues, and these settings.
macro_rules! ud {
    ($($field:ident = $value:expr),*) => {
        uct_tests::Variant {
            name: "ud",
            is: uct_tests::Needs::UD,
            open: |device, mut config| {
                (config.ud.recv_queue_len, config.ud.max_kept) = (512, 4);
                config.ud.bounce_buffers = 256;
                $(config.ud.$field = $value;)*
                uct::UdIface::open(device, &config.ud)
            },
        }
    };
}
use ud;

fn net_on(link: LinkLayer, nics: usize, variant: Variant<UdIface>) -> UdNet {
    Net::new(Bed::stepped(link, nics), variant, Needs::UD)
}

fn net(variant: Variant<UdIface>) -> UdNet {
    net_on(LinkLayer::InfiniBand, 3, variant)
}

/// Connects `from` to the interface of `to`.
fn dial(net: &mut UdNet, from: usize, to: usize) -> Link {
    let address = net[to].iface.address().clone();
    let id = net[from].iface.connect(&address).unwrap();
    Link { node: from, id }
}

fn passive(net: &UdNet, node: usize) -> usize {
    net[node].iface.stats().passive_endpoints
}

/// Replaces the interface of `node` with one that has the same QP number.
fn restart(net: &mut UdNet, node: usize) {
    let qpn = |net: &UdNet| net[node].iface.address().iface()[..3].to_vec();
    let before = qpn(net);
    net.restart(node, net[node].device.clone());
    assert_eq!(qpn(net), before);
}

/// Runs until nothing more happens without a timer.
fn exchange(net: &mut UdNet) {
    while net.round() | net.round() {}
}

//! An all-to-all over DC, with a thread for each rank. An endpoint needs only the peer's address,
//! and no queue of its own: here three DCIs serve all the peers of a rank.
//!
//! It runs on the emulator, or on the device in `UCT_DEVICE`.

use uct::{Address, AmId, DcConfig, DcIface, Device, FnHandler, PendingMessages, Sender};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const RANKS: u8 = 8;
const HELLO: AmId = AmId::new(0).unwrap();

/// Sends `rank` to every peer, and returns the ranks that it heard from.
fn run(rank: u8, iface: &mut DcIface, peers: &[Address]) -> Result<Vec<u8>> {
    // A message that finds no DCI waits here, and the endpoints then take turns.
    let pending = PendingMessages::new(peers.len());
    for peer in peers {
        let ep = iface.connect(peer)?;
        pending.send(iface, ep, HELLO, &[rank])?;
    }
    let mut heard = Vec::new();
    while !pending.is_empty() || heard.len() < peers.len() {
        let handler = FnHandler::new().on_am(|message| heard.extend(message.data()));
        if handler.pending(&pending).progress(iface)? == 0 {
            std::thread::yield_now();
        }
    }
    heard.sort();
    Ok(heard)
}

fn main() -> Result<()> {
    let device = Device::open(&std::env::var("UCT_DEVICE").unwrap_or("emu".into()))?;
    let mut config = DcConfig::default();
    (config.dcis, config.queues.recv_queue_len) = (3, 255);
    let ifaces = (0..RANKS).map(|_| Ok(DcIface::open(&device, &config)?));
    let mut ifaces = ifaces.collect::<Result<Vec<_>>>()?;
    let peers = &Vec::from_iter(ifaces.iter().map(|iface| iface.address().clone()));

    // The interfaces outlive the threads, so none closes while a peer still sends to it.
    std::thread::scope(|scope| {
        for (rank, iface) in (0..).zip(&mut ifaces) {
            scope.spawn(move || {
                assert_eq!(run(rank, iface, peers).unwrap(), Vec::from_iter(0..RANKS))
            });
        }
    });
    println!("each of {RANKS} ranks heard from all, on {}", device.name());
    Ok(())
}

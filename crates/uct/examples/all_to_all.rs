//! An all-to-all over DC, with a thread for each rank. An endpoint needs only the peer's address,
//! and no queue of its own: here three DCIs serve all the peers of a rank.
//!
//! It runs on the emulator, or on the device in `UCT_DEVICE`.

use uct::{
    Address, AmId, Completion, DcConfig, DcIface, Device, Ep, EpId, Error, Handler, Iface, Message,
    Sender, SetupError, Turn,
};

const RANKS: u8 = 8;
const HELLO: AmId = AmId::new(0).unwrap();

struct Rank {
    number: u8,
    sent: u8,
    flushed: bool,
    heard: Vec<u8>,
}

impl Handler for Rank {
    /// The pending queue shares the DCIs fairly among the endpoints.
    fn on_turn(&mut self, tx: &mut impl Sender, ep: EpId, _: u64) -> Turn {
        match tx
            .ep(ep)
            .and_then(|mut ep| ep.am_short(HELLO, &[self.number]))
        {
            Ok(()) => self.sent += 1,
            Err(Error::NoResource) => return Turn::Again,
            Err(error) => panic!("cannot send: {error}"),
        }
        if self.sent == RANKS {
            tx.flush_all(0).expect("a flush");
        }
        Turn::Done
    }

    fn on_am(&mut self, _: &mut impl Sender, message: Message<'_>) {
        self.heard.extend(message.data());
    }

    fn on_complete(&mut self, _: &mut impl Sender, done: Completion<'_>) {
        done.result.expect("every peer to answer");
        self.flushed = true;
    }
}

fn run(number: u8, iface: &mut DcIface, peers: &[Address]) -> Result<Vec<u8>, SetupError> {
    for peer in peers {
        let ep = iface.connect(peer)?;
        iface.ep(ep)?.wait_turn(0)?;
    }
    let mut rank = Rank {
        number,
        sent: 0,
        flushed: false,
        heard: Vec::new(),
    };
    while !rank.flushed || rank.heard.len() < peers.len() {
        if iface.progress(&mut rank) == 0 {
            std::thread::yield_now();
        }
    }
    rank.heard.sort();
    Ok(rank.heard)
}

fn main() -> Result<(), SetupError> {
    let device = Device::open(&std::env::var("UCT_DEVICE").unwrap_or("emu".into()))?;
    let mut config = DcConfig::default();
    (config.dcis, config.queues.recv_queue_len) = (3, 255);
    let ifaces = (0..RANKS).map(|_| DcIface::open(&device, &config));
    let mut ifaces = ifaces.collect::<Result<Vec<_>, _>>()?;
    let peers = &Vec::from_iter(ifaces.iter().map(|iface| iface.address().clone()));

    // The interfaces outlive the threads, so none closes while a peer still sends to it.
    std::thread::scope(|scope| {
        for (number, iface) in (0..).zip(&mut ifaces) {
            scope.spawn(move || {
                assert_eq!(run(number, iface, peers).unwrap(), Vec::from_iter(0..RANKS))
            });
        }
    });
    println!("each of {RANKS} ranks heard from all, on {}", device.name());
    Ok(())
}

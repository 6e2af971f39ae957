//! Active messages between two RC interfaces. The server replies from inside its handler.
//!
//! It runs on the emulator, or on the device in `UCT_DEVICE`. `two_processes` does the like
//! between two hosts.

use uct::{AmId, Ep, FnHandler, PendingMessages, Sender};

const PING: AmId = AmId::new(1).unwrap();
const PONG: AmId = AmId::new(2).unwrap();

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = std::env::var("UCT_DEVICE").unwrap_or("emu".into());
    let open = || uct::open(&device, "rc_mlx5");
    let (mut a, mut b) = (open()?, open()?);
    let (to_b, to_a) = uct::pair(&mut a, &mut b)?;

    // A handler cannot wait for send resources, so a reply that is refused waits here.
    let replies = PendingMessages::new(16);
    let mut server =
        FnHandler::new().on_request(&replies, |reply, ping| reply.send(to_a, PONG, ping.data()));

    for number in 0..100_u64 {
        a.ep(to_b)?.am_short(PING, &number.to_le_bytes())?;
        let mut answer = None;
        while answer.is_none() {
            let mut client = FnHandler::new().on_am(|pong| answer = Some(pong.data().to_vec()));
            if client.progress(&mut a)? + server.progress(&mut b)? == 0 {
                // The emulator is a thread. On an adapter, just spin.
                std::thread::yield_now();
            }
        }
        assert_eq!(answer.unwrap(), number.to_le_bytes());
    }
    println!("100 round trips on {}", a.capabilities().device);
    Ok(())
}

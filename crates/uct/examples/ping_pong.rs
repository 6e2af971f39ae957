//! Active messages between two RC interfaces. The server replies from inside its handler.
//!
//! It runs on the emulator, or on the device in `UCT_DEVICE`. Between two hosts, each side would
//! send the other `address().pack()` and `ep_address()` over a socket or MPI.

use uct::{AmId, Ep, EpId, Error, Failure, Handler, Iface, Message, Sender, Turn};

const PING: AmId = AmId::new(1).unwrap();
const PONG: AmId = AmId::new(2).unwrap();

struct Server {
    client: EpId,
}

impl Handler for Server {
    fn on_am(&mut self, tx: &mut impl Sender, message: Message<'_>) {
        let number = u64::from_le_bytes(message.data().try_into().expect("8 bytes"));
        if self.on_turn(tx, self.client, number) == Turn::Again {
            // A handler cannot wait, so the reply joins the pending queue.
            tx.ep(self.client)
                .and_then(|mut ep| ep.wait_turn(number))
                .expect("room to wait");
        }
    }

    fn on_turn(&mut self, tx: &mut impl Sender, ep: EpId, number: u64) -> Turn {
        match tx
            .ep(ep)
            .and_then(|mut ep| ep.am_short(PONG, &number.to_le_bytes()))
        {
            Ok(()) => Turn::Done,
            Err(Error::NoResource) => Turn::Again,
            Err(error) => panic!("cannot reply: {error}"),
        }
    }
}

struct Client {
    reply: Option<Vec<u8>>,
}

impl Handler for Client {
    fn on_am(&mut self, _: &mut impl Sender, message: Message<'_>) {
        self.reply = Some(message.data().to_vec());
    }

    fn on_error(&mut self, _: &mut impl Sender, _: EpId, failure: Failure) {
        panic!("{failure}");
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = std::env::var("UCT_DEVICE").unwrap_or("emu".into());
    let (mut a, mut b) = (
        uct::open(&device, "rc_mlx5")?,
        uct::open(&device, "rc_mlx5")?,
    );
    let (to_b, to_a) = (a.create_ep()?, b.create_ep()?);
    a.connect_ep(to_b, b.address(), &b.ep_address(to_a)?)?;
    b.connect_ep(to_a, a.address(), &a.ep_address(to_b)?)?;

    let (mut client, mut server) = (Client { reply: None }, Server { client: to_a });
    for number in 0..100_u64 {
        a.ep(to_b)?.am_short(PING, &number.to_le_bytes())?;
        while client.reply.is_none() {
            if a.progress(&mut client) + b.progress(&mut server) == 0 {
                // The emulator is a thread. On an adapter, just spin.
                std::thread::yield_now();
            }
        }
        assert_eq!(client.reply.take().unwrap(), number.to_le_bytes());
    }
    println!("100 round trips on {}", a.capabilities().device);
    Ok(())
}

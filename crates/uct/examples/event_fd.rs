//! Sleeping until a message arrives. The descriptor fits `poll`, `epoll` and async reactors alike.
//!
//! It runs on the emulator, or on the device in `UCT_DEVICE`.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use uct::{AmId, Armed, Ep, Handler, Iface, Message, Sender, Wake};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

struct Inbox(Vec<String>);

impl Handler for Inbox {
    fn on_am(&mut self, _: &mut impl Sender, message: Message<'_>) {
        self.0.push(String::from_utf8_lossy(message.data()).into());
    }
}

/// Handles events, or sleeps if there are none. Arming before each sleep loses no wake-up.
fn progress_or_sleep(iface: &mut impl Iface, handler: &mut impl Handler) -> Result<()> {
    if iface.progress(handler) == 0
        && let Armed::Sleep { timeout } = iface.arm(Wake::Any)?
    {
        let timeout = timeout.map(Timespec::try_from).transpose()?;
        let fd = iface.event_fd();
        poll(&mut [PollFd::new(&fd, PollFlags::IN)], timeout.as_ref())?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let device = std::env::var("UCT_DEVICE").unwrap_or("emu".into());
    let (mut sender, mut sleeper) = (
        uct::open(&device, "rc_mlx5")?,
        uct::open(&device, "rc_mlx5")?,
    );
    let (ep, back) = (sender.create_ep()?, sleeper.create_ep()?);
    sender.connect_ep(ep, sleeper.address(), &sleeper.ep_address(back)?)?;
    sleeper.connect_ep(back, sender.address(), &sender.ep_address(ep)?)?;

    let waiting = std::thread::spawn(move || -> Result<_> {
        let mut inbox = Inbox(Vec::new());
        while inbox.0.len() < 3 {
            progress_or_sleep(&mut sleeper, &mut inbox)?;
        }
        Ok(inbox.0)
    });
    for word in ["one", "two", "three"] {
        std::thread::sleep(Duration::from_millis(20));
        sender
            .ep(ep)?
            .am_short(AmId::from_low_bits(0), word.as_bytes())?;
    }
    let words = waiting.join().expect("the sleeper panicked")?;
    assert_eq!(words, ["one", "two", "three"]);
    println!("woke for {words:?}");
    Ok(())
}

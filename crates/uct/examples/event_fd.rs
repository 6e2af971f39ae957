//! Sleeping until a message arrives. The descriptor fits `poll`, `epoll` and async reactors alike.
//!
//! It runs on the emulator, or on the device in `UCT_DEVICE`.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use uct::{AmId, Armed, Ep, FnHandler, Handler, Iface, Sender, Wake};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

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
    let open = || uct::open(&device, "rc_mlx5");
    let (mut sender, mut sleeper) = (open()?, open()?);
    let (ep, _) = uct::pair(&mut sender, &mut sleeper)?;

    let waiting = std::thread::spawn(move || -> Result<_> {
        let mut words = Vec::new();
        while words.len() < 3 {
            let mut handler = FnHandler::new()
                .on_am(|message| words.push(String::from_utf8_lossy(message.data()).into_owned()));
            progress_or_sleep(&mut sleeper, &mut handler)?;
            handler.check()?;
        }
        Ok(words)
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

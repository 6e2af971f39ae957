//! One-sided operations: a put, a get and an atomic, in which the target's CPU has no part.
//!
//! It runs on the emulator, or on the device in `UCT_DEVICE`.

use uct::{Atomic, Completion, Ep, FnHandler, Iface, Output, Remote, Sender};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Waits for the one operation in flight, and returns what it gives back.
fn wait(iface: &mut impl Iface) -> Result<Output<'static>> {
    loop {
        let mut outcome = None;
        let keep = |done: Completion<'_>| {
            outcome = Some(done.result.map(|()| match done.output {
                Output::Buf(buf) => Output::Buf(buf),
                Output::Value(value) => Output::Value(value),
                _ => Output::None,
            }));
        };
        FnHandler::new().on_complete(keep).progress(iface)?;
        match outcome {
            Some(outcome) => return Ok(outcome?),
            None => std::thread::yield_now(),
        }
    }
}

fn main() -> Result<()> {
    let device = std::env::var("UCT_DEVICE").unwrap_or("emu".into());
    let open = || uct::open(&device, "rc_mlx5");
    let (mut origin, mut target) = (open()?, open()?);
    let (ep, _) = uct::pair(&mut origin, &mut target)?;

    // These 16 bytes are all that a peer needs to reach the window.
    let window = target.domain().window(8 + 65536)?;
    let counter = Remote::unpack(&window.remote().pack())?;
    let data = counter.offset(8);

    // A zero-copy operation takes its buffer, and the completion gives it back.
    let mut buf = origin.domain().alloc(65536)?;
    buf.fill(42);
    origin.ep(ep)?.put_zcopy(buf, data, 0)?;
    let Output::Buf(mut buf) = wait(&mut origin)? else {
        unreachable!()
    };

    buf.fill(0);
    origin.ep(ep)?.get_zcopy(buf, data, 0)?;
    let Output::Buf(buf) = wait(&mut origin)? else {
        unreachable!()
    };
    assert!(buf.iter().all(|&byte| byte == 42));

    for expected in [0, 5] {
        origin.ep(ep)?.fetch_atomic(Atomic::Add64(5), counter, 0)?;
        assert!(matches!(wait(&mut origin)?, Output::Value(old) if old == expected));
    }
    println!(
        "put and got {} bytes on {}",
        buf.len(),
        origin.capabilities().device
    );
    Ok(())
}

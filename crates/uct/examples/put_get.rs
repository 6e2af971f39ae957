//! One-sided operations: a put, a get and an atomic, in which the target's CPU has no part.
//!
//! It runs on the emulator, or on the device in `UCT_DEVICE`.

use uct::{Atomic, Completion, Ep, Error, Handler, Iface, Output, Remote, Sender};

/// Keeps what the last operation gave back.
struct Done(Option<Result<Output<'static>, Error>>);

impl Handler for Done {
    fn on_complete(&mut self, _: &mut impl Sender, done: Completion<'_>) {
        self.0 = Some(done.result.map(|()| match done.output {
            Output::Buf(buf) => Output::Buf(buf),
            Output::Value(value) => Output::Value(value),
            _ => Output::None,
        }));
    }
}

fn wait(iface: &mut impl Iface) -> Result<Output<'static>, Error> {
    let mut done = Done(None);
    loop {
        iface.progress(&mut done);
        match done.0.take() {
            Some(result) => return result,
            None => std::thread::yield_now(),
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = std::env::var("UCT_DEVICE").unwrap_or("emu".into());
    let (mut origin, mut target) = (
        uct::open(&device, "rc_mlx5")?,
        uct::open(&device, "rc_mlx5")?,
    );
    let (ep, back) = (origin.create_ep()?, target.create_ep()?);
    origin.connect_ep(ep, target.address(), &target.ep_address(back)?)?;
    target.connect_ep(back, origin.address(), &origin.ep_address(ep)?)?;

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

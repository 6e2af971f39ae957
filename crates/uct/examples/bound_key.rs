//! A key that lets a peer read one message, and nothing that the buffer holds later.
//!
//! It runs on the emulator, or on the device in `UCT_DEVICE`.

use uct::{
    Access, AnyIface, Buf, Completion, Config, Device, Ep, EpId, FnHandler, KeyBinder, Output,
    PortConfig, Remote, Sender, Transport,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const LEN: usize = 4096;

/// Waits for the one bind or revocation in flight.
fn wait(binder: &mut KeyBinder) -> Result<()> {
    loop {
        match binder.poll() {
            Some((_token, result)) => return Ok(result?),
            None => std::thread::yield_now(),
        }
    }
}

/// The bytes at `remote`, unless their owner's adapter refuses.
fn get(iface: &mut AnyIface, ep: EpId, remote: Remote) -> Result<Option<Buf>> {
    let buf = iface.domain().alloc(LEN)?;
    iface.ep(ep)?.get_zcopy(buf, remote, 0)?;
    loop {
        let mut outcome = None;
        let keep = |done: Completion<'_>| {
            outcome = Some(match (done.result, done.output) {
                (Ok(()), Output::Buf(buf)) => Some(buf),
                _ => None,
            });
        };
        let progressed = FnHandler::new().on_complete(keep).progress(iface);
        match outcome {
            // A refusal also fails the endpoint, which `progressed` then tells.
            Some(outcome) => return Ok(outcome),
            None => _ = progressed?,
        }
        std::thread::yield_now();
    }
}

fn main() -> Result<()> {
    let device = Device::open(&std::env::var("UCT_DEVICE").unwrap_or("emu".into()))?;
    // Its own key gives peers no right.
    let memory = device.domain().window_with(LEN, Access::empty())?;
    let mut binder = KeyBinder::open(&device, &PortConfig::default())?;

    for transport in [Transport::Rc, Transport::Dc] {
        let open = || AnyIface::open(&device, transport, &Config::default());
        let (mut peer, mut owner) = (open()?, open()?);
        let (ep, _) = uct::pair(&mut peer, &mut owner)?;

        memory.write(0, &[42; LEN])?;
        let span = memory.registration().span(0, LEN)?;
        // SAFETY: the memory outlives the binder, and peers only read it.
        let key = unsafe { binder.bind(span, Access::REMOTE_READ, 0) }?;
        wait(&mut binder)?;
        let remote = key.remote();
        assert_eq!(get(&mut peer, ep, remote)?.as_deref(), Some(&[42; LEN][..]));

        binder.revoke(key, 0);
        wait(&mut binder)?;
        assert!(get(&mut peer, ep, remote)?.is_none());
        println!("on {transport}, the key worked until it was revoked");
    }
    Ok(binder.close()?)
}

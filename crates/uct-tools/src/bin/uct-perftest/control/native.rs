//! The greeting between two `uct-perftest`s: a line that names the protocol, then the test as JSON.

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::socket::Socket;
use crate::spec::Spec;

pub const NAME: &[u8] = b"uct-perftest ";
const VERSION: &[u8] = b"01\n";
const ADVICE: &str = "if it is ucx_perftest, add --ucx here; otherwise check the port";

pub fn propose(socket: &mut Socket, spec: &mut Spec) -> Result<()> {
    socket.send(&[NAME, VERSION].concat())?;
    socket.send_frame(&serde_json::to_vec(spec)?)?;
    expect_greeting(socket)?;
    spec.verify |= socket.receive_frame()? == [1];
    Ok(())
}

pub fn take_proposal(socket: &mut Socket, verify: bool) -> Result<Spec> {
    socket.send(&[NAME, VERSION].concat())?;
    expect_greeting(socket)?;
    let mut spec: Spec = serde_json::from_slice(&socket.receive_frame()?)
        .context("cannot read the client's request; run the same version at both ends")?;
    spec.verify |= verify;
    socket.send_frame(&[verify.into()])?;
    Ok(spec)
}

fn expect_greeting(socket: &mut Socket) -> Result<()> {
    let greeting = socket
        .receive_greeting(NAME.len() + VERSION.len())
        .map_err(|error| anyhow!("{error:#}; {ADVICE}"))?;
    let Some(version) = greeting.strip_prefix(NAME) else {
        bail!("the other end does not speak as uct-perftest; {ADVICE}");
    };
    ensure!(
        version == VERSION,
        "the other end is another version of uct-perftest; run the same one at both ends"
    );
    Ok(())
}

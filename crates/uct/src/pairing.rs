//! Connecting two interfaces in both directions, in whichever way their transport connects.
//!
//! RC has a QP at each end, so each side creates an endpoint and connects it to the other's. UD is
//! paired the same way, which sends no packet. DC has no such pairs: each side connects to the
//! other's interface.

use crate::{Address, EpId, Features, Sender, SetupError};

const PACKED_VERSION: u8 = 1;

/// Connects two interfaces of one process. It returns `a`'s endpoint to `b`, and `b`'s to `a`.
///
/// ```
/// # #[cfg(feature = "emu")]
/// for transport in ["rc_mlx5", "dc_mlx5", "ud_mlx5"] {
///     let (mut a, mut b) = (uct::open("emu", transport)?, uct::open("emu", transport)?);
///     let (to_b, to_a) = uct::pair(&mut a, &mut b)?;
/// }
/// # Ok::<(), uct::SetupError>(())
/// ```
pub fn pair(a: &mut impl Sender, b: &mut impl Sender) -> Result<(EpId, EpId), SetupError> {
    let (at_a, of_a) = Pairing::start(a)?;
    let answer = Pairing::start(b).and_then(|(at_b, of_b)| Ok((at_b.finish(b, &of_a)?, of_b)));
    let (to_a, of_b) = match answer {
        Ok(answer) => answer,
        Err(error) => {
            at_a.cancel(a);
            return Err(error);
        }
    };
    let to_b = at_a.finish(a, &of_b).inspect_err(|_| b.close(to_a))?;
    Ok((to_b, to_a))
}

/// One side of [`pair`], for interfaces in two processes.
///
/// Each side calls [`start`](Pairing::start), and gives the bytes to the other's
/// [`finish`](Pairing::finish). Both must have finished before either sends. That takes no barrier
/// if the server finishes before it answers, and the client sends first:
///
/// ```
/// # #[cfg(feature = "emu")] {
/// use uct::Pairing;
///
/// let (mut client, mut server) = (uct::open("emu", "rc_mlx5")?, uct::open("emu", "rc_mlx5")?);
/// let (at_client, request) = Pairing::start(&mut client)?;
///
/// // `request` goes to the server, over a socket or MPI.
/// let (at_server, answer) = Pairing::start(&mut server)?;
/// let to_client = at_server.finish(&mut server, &request)?;
///
/// // `answer` goes back.
/// let to_server = at_client.finish(&mut client, &answer)?;
/// # }
/// # Ok::<(), uct::SetupError>(())
/// ```
#[derive(Debug)]
#[must_use = "it may hold an endpoint, which `finish` returns and `cancel` closes"]
pub struct Pairing {
    /// The endpoint that waits for its peer, on a transport that pairs endpoints.
    ep: Option<EpId>,
}

impl Pairing {
    /// Begins a connection on `tx`, and returns the bytes that the peer needs.
    ///
    /// They are the version (1), the transport's name and the endpoint's address, each of the two
    /// after its length in a byte, and then [`Address::pack`].
    pub fn start(tx: &mut impl Sender) -> Result<(Pairing, Vec<u8>), SetupError> {
        let features = tx.capabilities().features;
        let pairs_endpoints = features.contains(Features::CONNECT_TO_EP);
        let ep = pairs_endpoints.then(|| tx.create_ep()).transpose()?;
        let ep_address = match ep {
            Some(ep) => tx.ep_address(ep).inspect_err(|_| tx.close(ep))?,
            None => Vec::new(),
        };
        let mut bytes = vec![PACKED_VERSION];
        for part in [tx.capabilities().transport.as_bytes(), &ep_address] {
            bytes.push(part.len() as u8);
            bytes.extend(part);
        }
        bytes.extend(tx.address().pack());
        Ok((Pairing { ep }, bytes))
    }

    /// Connects to the peer whose [`start`](Pairing::start) gave the bytes `peer`. `tx` is the
    /// interface that this side started on. After an error no endpoint is left open.
    pub fn finish(self, tx: &mut impl Sender, peer: &[u8]) -> Result<EpId, SetupError> {
        self.connect(tx, peer).inspect_err(|_| self.cancel(tx))
    }

    /// Gives up, for a peer that never answered.
    pub fn cancel(self, tx: &mut impl Sender) {
        if let Some(ep) = self.ep {
            tx.close(ep);
        }
    }

    fn connect(&self, tx: &mut impl Sender, peer: &[u8]) -> Result<EpId, SetupError> {
        let (theirs, ep_address, address) = unpack(peer)?;
        let ours = tx.capabilities().transport;
        if theirs != ours.as_bytes() {
            return Err(SetupError::Unreachable(format!(
                "its transport is {}, and this interface's is {ours}; open the same one at both ends",
                theirs.escape_ascii()
            )));
        }
        match self.ep {
            Some(ep) => tx.connect_ep(ep, &address, ep_address).map(|()| ep),
            None => tx.connect(&address),
        }
    }
}

/// The transport's name, the endpoint's address and the interface's.
fn unpack(bytes: &[u8]) -> Result<(&[u8], &[u8], Address), SetupError> {
    let malformed = |problem| SetupError::malformed("pairing address", problem);
    let cut_short = || malformed(format!("it is cut short at {} bytes", bytes.len()));
    let (&version, mut rest) = bytes.split_first().ok_or_else(cut_short)?;
    if version != PACKED_VERSION {
        let problem = format!("its version is {version}, not {PACKED_VERSION}");
        return Err(malformed(problem));
    }
    let mut part = || {
        let len = *rest.split_off_first()?;
        rest.split_off(..usize::from(len))
    };
    let (transport, ep_address) = part().zip(part()).ok_or_else(cut_short)?;
    Ok((transport, ep_address, Address::unpack(rest)?))
}

//! Watching, losing and forging packets. The layouts are written out here a second time, from
//! UCX's `ud_def.h`.

use std::sync::{Arc, Mutex};

use mlx5_emu::{PacketBuf, Verdict};

use crate::UdNet;

pub const AM: u32 = 1 << 24;
pub const ACK_REQUEST: u32 = 1 << 25;
pub const NACK: u32 = 1 << 27;
pub const PUT: u32 = 1 << 28;
pub const CONTROL: u32 = 1 << 29;
const DESTINATION: u32 = 0xff_ffff;

#[derive(Clone)]
pub struct Datagram(pub PacketBuf);

impl Datagram {
    fn kind(&self) -> u32 {
        u32::from_le_bytes(self.0.payload[..4].try_into().unwrap())
    }

    pub fn destination(&self) -> u32 {
        self.kind() & DESTINATION
    }

    pub fn psn(&self) -> u16 {
        u16::from_le_bytes([self.0.payload[4], self.0.payload[5]])
    }

    pub fn ack(&self) -> u16 {
        u16::from_le_bytes([self.0.payload[6], self.0.payload[7]])
    }

    pub fn is_am(&self) -> bool {
        self.kind() & AM != 0
    }

    pub fn is_bare(&self) -> bool {
        !self.is_am() && self.0.payload.len() == 8
    }

    pub fn is_control(&self) -> bool {
        self.kind() & (AM | CONTROL) == CONTROL
    }

    pub fn is_request(&self) -> bool {
        self.destination() == DESTINATION
    }

    /// Of a request.
    pub fn serial(&self) -> u32 {
        u32::from_le_bytes(self.0.payload[20..24].try_into().unwrap())
    }

    /// Another packet on the same way, to the same endpoint.
    pub fn forge(&self, flags: u32, psn: u16, ack: u16, body: &[u8]) -> Datagram {
        let kind = (self.destination() ^ flags).to_le_bytes();
        self.with_bytes(&[&kind[..], &psn.to_le_bytes(), &ack.to_le_bytes(), body].concat())
    }

    pub fn with_bytes(&self, bytes: &[u8]) -> Datagram {
        let mut packet = self.0.clone();
        packet.header.payload_len = (bytes.len() as u16).into();
        packet.payload = bytes.into();
        Datagram(packet)
    }

    /// Delivers it past the tap, and lets the net answer.
    pub fn deliver(&self, net: &mut UdNet) {
        net.bed.fabric().inject(&self.0);
        crate::exchange(net);
    }
}

/// Every packet that was sent, lost or not.
#[derive(Clone)]
pub struct Tap(Arc<Mutex<Vec<Datagram>>>);

impl Tap {
    /// Loses the packets that `lose` picks, until the next tap.
    pub fn losing(net: &UdNet, mut lose: impl FnMut(&Datagram) -> bool + Send + 'static) -> Tap {
        let tap = Tap(Arc::default());
        let seen = tap.clone();
        net.bed.set_filter(move |packet| {
            let datagram = Datagram(packet.to_buf());
            let lost = lose(&datagram);
            seen.0.lock().unwrap().push(datagram);
            if lost { Verdict::Drop } else { Verdict::Pass }
        });
        tap
    }

    pub fn new(net: &UdNet) -> Tap {
        Tap::losing(net, |_| false)
    }

    /// Loses a message once for each time that its PSN is listed.
    pub fn losing_messages(net: &UdNet, psns: impl IntoIterator<Item = u16>) -> Tap {
        let mut psns = Vec::from_iter(psns);
        Tap::losing(net, move |packet| {
            let at = psns
                .iter()
                .position(|&psn| packet.is_am() && psn == packet.psn());
            at.map(|at| psns.remove(at)).is_some()
        })
    }

    /// The packets since the last call.
    pub fn take(&self) -> Vec<Datagram> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    pub fn take_messages(&self) -> Vec<Datagram> {
        self.take().into_iter().filter(Datagram::is_am).collect()
    }
}

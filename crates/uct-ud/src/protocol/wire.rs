//! UCX's UD packets and addresses.

use uct_api::{AmId, SetupError};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Psn;

pub(crate) const HEADER: usize = 8;
/// The target address that follows the header of a put.
pub(crate) const PUT_HEADER: usize = 8;

/// The destination of a connection request, and the mask of every destination.
pub(crate) const NO_ENDPOINT: u32 = 0x00ff_ffff;
pub(crate) const AM: u32 = 1 << 24;
pub(crate) const ACK_REQUEST: u32 = 1 << 25;
pub(crate) const NACK: u32 = 1 << 27;
pub(crate) const PUT: u32 = 1 << 28;
pub(crate) const CONTROL: u32 = 1 << 29;
/// In an active message, the bits from [`NACK`] up hold its id instead.
pub(crate) const AM_ID_SHIFT: u32 = 27;

const REQUEST: u8 = 1;
const REPLY: u8 = 2;

/// The start of every packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// The destination endpoint, and the flags.
    pub(crate) kind: u32,
    /// The packet's own number, or in a bare header the next unused one.
    pub(crate) psn: Psn,
    /// Every packet up to this one has arrived.
    pub(crate) ack: Psn,
}

impl Header {
    #[inline(always)]
    pub(crate) fn from_bytes(bytes: [u8; HEADER]) -> Header {
        let word = u64::from_le_bytes(bytes);
        Header {
            kind: word as u32,
            psn: Psn((word >> 32) as u16),
            ack: Psn((word >> 48) as u16),
        }
    }

    #[inline(always)]
    pub(crate) fn write(self, to: &mut [u8; HEADER]) {
        to[..4].copy_from_slice(&self.kind.to_le_bytes());
        to[4..6].copy_from_slice(&self.psn.0.to_le_bytes());
        to[6..].copy_from_slice(&self.ack.0.to_le_bytes());
    }

    #[inline(always)]
    pub(crate) fn destination(self) -> u32 {
        self.kind & NO_ENDPOINT
    }

    #[inline(always)]
    pub(crate) fn asks(self) -> bool {
        self.kind & ACK_REQUEST != 0
    }

    #[inline(always)]
    pub(crate) fn am_id(self) -> AmId {
        AmId::from_low_bits((self.kind >> AM_ID_SHIFT) as u8)
    }
}

/// The header of the next message of a stream, in a form that takes one comparison to recognise. It
/// is rotated so that the PSN comes last, and wraps without a carry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Awaited([u8; HEADER]);

impl Awaited {
    pub(crate) const NOTHING: Awaited = Awaited([0xff; HEADER]);
    const ROTATION: u32 = 16;
    /// All but the message's id and the unused ECN flag.
    const BITS: u64 = !((!(NO_ENDPOINT | AM | ACK_REQUEST) as u64) << Self::ROTATION);

    /// An active message that asks nothing.
    #[inline]
    pub(crate) fn message(to: u32, psn: Psn, ack: Psn) -> Awaited {
        let word = u64::from(psn.0) << 48 | u64::from(to | AM) << 16 | u64::from(ack.0);
        Awaited(word.to_le_bytes())
    }

    #[inline(always)]
    pub(crate) fn matches(self, header: [u8; HEADER]) -> bool {
        let rotated = u64::from_le_bytes(header).rotate_left(Self::ROTATION);
        rotated & Self::BITS == u64::from_le_bytes(self.0)
    }

    #[inline(always)]
    pub(crate) fn matches_with_any_ack(self, mut header: [u8; HEADER]) -> bool {
        header[6..].copy_from_slice(&self.0[..2]);
        self.matches(header)
    }

    /// Awaits the message after it.
    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        self.0 = u64::from_le_bytes(self.0)
            .wrapping_add(1 << 48)
            .to_le_bytes();
    }
}

/// The flags of an active message.
#[inline(always)]
pub(crate) fn am_flags(id: AmId) -> u32 {
    AM | u32::from(id.get()) << AM_ID_SHIFT
}

/// What follows the header of a connection request or reply (`uct_ud_ctl_hdr_t`).
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Control {
    kind: u8,
    reserved1: [u8; 3],
    /// In a request the sender's endpoint address, and in a reply its 32-bit endpoint id.
    sender: [u8; 6],
    reserved10: [u8; 2],
    serial: U32,
    path: u8,
    reserved17: [u8; 3],
    /// Only for UCX's debug builds to print.
    host_name: [u8; 16],
    pid: U32,
}

const _: () = assert!(size_of::<Control>() == 40 && std::mem::offset_of!(Control, serial) == 12);

impl Control {
    /// The sender's device address follows it.
    pub(crate) fn request(from: EpAddress, serial: u32, path: u8) -> Control {
        Control {
            kind: REQUEST,
            sender: from.pack(),
            serial: serial.into(),
            path,
            ..Control::new_zeroed()
        }
    }

    pub(crate) fn reply(from: u32) -> Control {
        let [a, b, c, d] = from.to_le_bytes();
        Control {
            kind: REPLY,
            sender: [a, b, c, d, 0, 0],
            ..Control::new_zeroed()
        }
    }
}

/// A connection request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Request<'a> {
    pub(crate) from: EpAddress,
    /// Counts the sender's connections to this interface. Those with equal serials pair up.
    pub(crate) serial: u32,
    pub(crate) path: u8,
    pub(crate) device: &'a [u8],
}

/// What a packet carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Body<'a> {
    /// Nothing, and so it uses up no PSN.
    Bare {
        nack: bool,
    },
    Am(AmId, &'a [u8]),
    /// With no data, it is a keepalive.
    Put {
        address: u64,
        data: &'a [u8],
    },
    Request(Request<'a>),
    /// The answer to a request, with the id of the endpoint that sent it.
    Reply(u32),
}

/// `None` if the packet is truncated, or of no known kind.
#[inline]
pub(crate) fn parse(packet: &[u8]) -> Option<(Header, Body<'_>)> {
    let (header, rest) = packet.split_first_chunk()?;
    let header = Header::from_bytes(*header);
    let to_endpoint = header.destination() != NO_ENDPOINT;
    if header.kind & AM != 0 {
        return to_endpoint.then_some((header, Body::Am(header.am_id(), rest)));
    }
    let body = match (header.kind & !(NACK - 1), to_endpoint) {
        (flags @ (0 | NACK), true) if rest.is_empty() => Body::Bare { nack: flags != 0 },
        (PUT, true) => {
            let (address, data) = rest.split_first_chunk()?;
            let address = u64::from_le_bytes(*address);
            Body::Put { address, data }
        }
        (CONTROL, _) => parse_control(header, rest)?,
        _ => return None,
    };
    Some((header, body))
}

fn parse_control(header: Header, bytes: &[u8]) -> Option<Body<'_>> {
    let (control, device) = Control::ref_from_prefix(bytes).ok()?;
    match (control.kind, header.destination()) {
        (REQUEST, NO_ENDPOINT) if header.psn == Psn::FIRST => Some(Body::Request(Request {
            from: EpAddress::unpack(&control.sender).ok()?,
            serial: control.serial.get(),
            path: control.path,
            device,
        })),
        (REPLY, ..NO_ENDPOINT) => {
            let from = u32::from_le_bytes(*control.sender.first_chunk()?);
            (from < NO_ENDPOINT).then_some(Body::Reply(from))
        }
        _ => None,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EpAddress {
    pub(crate) qpn: u32,
    pub(crate) id: u32,
}

impl EpAddress {
    pub(crate) fn pack(self) -> [u8; 6] {
        let ([a, b, c], [d, e, f]) = (pack_24(self.qpn), pack_24(self.id));
        [a, b, c, d, e, f]
    }

    pub(crate) fn unpack(bytes: &[u8]) -> Result<EpAddress, SetupError> {
        const WHAT: &str = "ud_mlx5 endpoint address";
        let [a, b, c, d, e, f] = *bytes else {
            let problem = format!("it has {} bytes instead of 6", bytes.len());
            return Err(SetupError::malformed(WHAT, problem));
        };
        let qpn = unpack_qpn(WHAT, [a, b, c])?;
        match u32::from_le_bytes([d, e, f, 0]) {
            NO_ENDPOINT => Err(SetupError::malformed(WHAT, "its endpoint id is reserved")),
            id => Ok(EpAddress { qpn, id }),
        }
    }
}

/// An interface address is its QP number in this form.
pub(crate) fn pack_24(number: u32) -> [u8; 3] {
    let [a, b, c, _] = number.to_le_bytes();
    [a, b, c]
}

/// The QP number in an interface address.
pub(crate) fn unpack_iface(bytes: &[u8]) -> Result<u32, SetupError> {
    const WHAT: &str = "ud_mlx5 interface address";
    let bytes = bytes.try_into().map_err(|_| {
        let problem = format!(
            "it has {} bytes instead of 3, so the peer may use another transport",
            bytes.len()
        );
        SetupError::malformed(WHAT, problem)
    })?;
    unpack_qpn(WHAT, bytes)
}

fn unpack_qpn(what: &'static str, [a, b, c]: [u8; 3]) -> Result<u32, SetupError> {
    match u32::from_le_bytes([a, b, c, 0]) {
        qpn @ (0 | 1 | 0xff_ffff) => {
            let problem = format!("QP {qpn:#x} is reserved for management or multicast");
            Err(SetupError::malformed(what, problem))
        }
        qpn => Ok(qpn),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_packed_as_ucx_packs_them() {
        let bytes = [0x56, 0x34, 0x12, 3, 2, 1];
        let address = EpAddress::unpack(&bytes).unwrap();
        assert_eq!((address.qpn, address.id), (0x12_3456, 0x01_0203));
        assert_eq!(address.pack(), bytes);
        assert_eq!(unpack_iface(&bytes[..3]).unwrap(), 0x12_3456);
        for bad in [&bytes[..5], &[1, 0, 0, 3, 2, 1], &[2, 0, 0, 255, 255, 255]] {
            assert!(EpAddress::unpack(bad).is_err(), "{bad:?}");
        }
        for bad in [&bytes[..], &[0; 3], &[255; 3]] {
            assert!(unpack_iface(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_header_is_a_kind_a_psn_and_an_acknowledgement() {
        let packet = [3, 2, 1, 0xfb, 0x34, 0x12, 0x78, 0x56, 9];
        let (header, body) = parse(&packet).unwrap();
        assert_eq!(body, Body::Am(AmId::from_low_bits(31), &[9]));
        assert_eq!((header.psn, header.ack), (Psn(0x1234), Psn(0x5678)));
        assert_eq!(
            header.kind,
            0x01_0203 | am_flags(header.am_id()) | ACK_REQUEST
        );
        assert!(header.asks() && header.destination() == 0x01_0203);
        let mut written = [0; HEADER];
        header.write(&mut written);
        assert_eq!(written, packet[..HEADER]);
    }

    #[test]
    fn the_awaited_header_may_differ_only_in_its_message_id_and_ecn() {
        let mut awaited = Awaited::message(0x01_0203, Psn(u16::MAX), Psn(0x5678));
        awaited.advance();
        let header = u64::from_le_bytes([3, 2, 1, 1, 0, 0, 0x78, 0x56]);
        assert!(awaited.matches(header.to_le_bytes()));
        let free = (0..64).filter(|bit| awaited.matches((header ^ 1 << bit).to_le_bytes()));
        assert_eq!(Vec::from_iter(free), Vec::from_iter(26..32));
        assert!(awaited.matches_with_any_ack((header ^ 0xffff << 48).to_le_bytes()));
        assert!(!awaited.matches_with_any_ack((header ^ 1 << 47).to_le_bytes()));
        assert!(!Awaited::NOTHING.matches([0xff; HEADER]));
    }
}

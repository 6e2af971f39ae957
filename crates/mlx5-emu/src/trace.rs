//! A decoded record of what software asks of an adapter and what it gets back.
//!
//! Each [`Record`] displays as one line, and lists its [`fields`](Record::fields) so that two
//! programs can be compared field by field.

use std::fmt::{self, Write};

use mlx5_abi::cqe::op_own;
use mlx5_abi::umr::{MkeyContextSeg, UmrCtrlSeg, mask};
use mlx5_abi::{AddressVector, Cqe64, CqeOpcode, CtrlSeg, DataSeg, RemoteAddrSeg};
use zerocopy::{FromBytes, IntoBytes};

use crate::packet::AtomicOperands;
use crate::{
    DctAttr, Event, IndirectKeyAttr, LinkLayer, Path, QpAttr, QpChange, QpKind, QpState, Receives,
    Violation,
};

/// Receives each record as it happens. It must not call the adapter or its fabric.
pub type Tracer = Box<dyn FnMut(Record) + Send>;

/// Part of a WQE's data.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Data {
    /// Bytes in the WQE.
    Inline(Vec<u8>),
    /// A pointer.
    Pointer(DataSeg),
}

/// A send WQE as the adapter fetched it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wqe {
    /// The transport of its QP.
    pub kind: QpKind,
    /// The link, which decides how `av` is read.
    pub link: LinkLayer,
    /// The control segment.
    pub ctrl: CtrlSeg,
    /// The destination, on UD and DC. The part that the WQE lacks is zero.
    pub av: Option<AddressVector>,
    /// The target of an RDMA or atomic operation.
    pub remote: Option<RemoteAddrSeg>,
    /// The operands of an atomic.
    pub atomic: Option<AtomicOperands>,
    /// The data.
    pub data: Vec<Data>,
    /// The whole WQE, unwrapped.
    pub bytes: Vec<u8>,
}

/// One thing that happened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Record {
    /// A send WQE was fetched.
    Wqe(Wqe),
    /// A CQE was produced. Its owner bit is not set yet.
    Cqe { cqn: u32, cqe: Cqe64 },
    /// A QP was created.
    QpCreated { qpn: u32, attr: QpAttr },
    /// A QP changed state or attributes, by a call or by an error.
    QpModified {
        qpn: u32,
        kind: QpKind,
        from: QpState,
        to: QpState,
        change: QpChange,
    },
    /// A DCT was created.
    DctCreated { dctn: u32, attr: DctAttr },
    /// An indirect key was created.
    IndirectKeyCreated { key: u32, attr: IndirectKeyAttr },
    /// A firmware command made or changed the object with this number.
    Command { object: u32, input: Vec<u8> },
    /// A QP or DCT was destroyed.
    Destroyed { qpn: u32 },
    /// An event was raised.
    Event(Event),
    /// Software broke a rule.
    Violation(Violation),
}

#[derive(Default)]
struct Fields(Vec<(&'static str, String)>);

impl Fields {
    fn add(&mut self, name: &'static str, value: impl fmt::Display) -> &mut Self {
        self.0.push((name, value.to_string()));
        self
    }

    fn debug(&mut self, name: &'static str, value: impl fmt::Debug) -> &mut Self {
        self.add(name, format!("{value:?}").replace(' ', ""))
    }

    fn hex(&mut self, name: &'static str, value: impl fmt::LowerHex) -> &mut Self {
        self.add(name, format_args!("{value:#x}"))
    }

    fn wqe(&mut self, wqe: &Wqe) {
        let ctrl = &wqe.ctrl;
        self.hex("qpn", ctrl.qpn())
            .debug("kind", wqe.kind)
            .add("index", ctrl.index());
        self.add("opcode", ctrl.opcode())
            .add("opmod", ctrl.opmod())
            .add("ds", ctrl.ds());
        self.hex("fm_ce_se", ctrl.fm_ce_se)
            .hex("imm", ctrl.imm.get());
        if wqe.kind == QpKind::Dci {
            self.add("stream", ctrl.dci_stream_channel_id);
        }
        if let Some(av) = &wqe.av {
            self.add("av_size", av.base.wqe_size())
                .hex("key", av.base.key.get());
            self.hex("dest_qpn", av.base.dest_qpn())
                .add("path", Path::from_av(av, wqe.link));
        }
        if let Some(remote) = &wqe.remote {
            self.hex("raddr", remote.addr.get())
                .hex("rkey", remote.rkey.get());
        }
        if let Some(atomic) = &wqe.atomic {
            self.hex("swap_add", atomic.swap_add.get())
                .hex("compare", atomic.compare.get());
            self.hex("swap_mask", atomic.swap_mask.get())
                .hex("compare_mask", atomic.compare_mask.get());
        }
        if ctrl.opcode() == mlx5_abi::Opcode::TAG_MATCHING
            && let Some(seg) = wqe.bytes.get(16..)
            && let Ok((seg, _)) = mlx5_abi::tag::ListSeg::read_from_prefix(seg)
        {
            self.add("list_op", seg.op).hex("list_flags", seg.flags);
            self.add("entry", seg.index)
                .add("unexpected", seg.unexpected);
            self.add("tag", hex(&seg.tag)).add("mask", hex(&seg.mask));
        }
        if ctrl.opcode() == mlx5_abi::Opcode::UMR {
            self.umr(&wqe.bytes);
        }
        for data in &wqe.data {
            match data {
                Data::Inline(bytes) => self
                    .add("inline_len", bytes.len())
                    .add("inline", hex(bytes)),
                Data::Pointer(seg) => self
                    .add("len", seg.byte_count)
                    .hex("lkey", seg.lkey.get())
                    .hex("addr", seg.addr.get()),
            };
        }
    }

    /// The fields of the key that the mask selects, since libmlx5 leaves old bytes in the others.
    fn umr(&mut self, bytes: &[u8]) {
        let body = bytes.get(size_of::<CtrlSeg>()..).unwrap_or_default();
        let Ok((umr, rest)) = UmrCtrlSeg::read_from_prefix(body) else {
            return;
        };
        let (context, translation) = MkeyContextSeg::read_from_prefix(rest).unwrap_or_default();
        let selected = umr.mkey_mask.get();
        self.add("umr_ctrl", hex(umr.as_bytes()));
        for (name, field, value) in [
            ("free", mask::FREE, context.free.into()),
            ("access", mask::ACCESS, context.access_flags.into()),
            (
                "qpn_mkey",
                mask::QPN | mask::MKEY,
                context.qpn_mkey.get().into(),
            ),
            ("start_addr", mask::START_ADDR, context.start_addr.get()),
            ("key_len", mask::LEN, context.len.get()),
        ] {
            if selected & field != 0 {
                self.hex(name, value);
            }
        }
        self.add("translation", hex(translation));
    }

    fn indirect_key(&mut self, attr: &IndirectKeyAttr) {
        let size = 1_u64 << attr.log_entity_size;
        let first = attr.entries.first().map_or(0, |&(_, addr)| addr);
        self.hex("iova", attr.iova)
            .add("len", attr.len)
            .debug("access", attr.access);
        self.add("entries", attr.entries.len())
            .add("entry_size", size)
            .hex("first_in_entry", first % size);
    }

    fn command(&mut self, input: &[u8]) {
        let mut rest = input.to_vec();
        let name = mlx5_abi::cmd::take_fields(&mut rest, |field, value| {
            self.hex(field.name(), value);
        });
        let Some(name) = name else {
            self.hex("name", mlx5_abi::cmd::header::OPCODE.get(input));
            return;
        };
        let words = rest.chunks(4).enumerate();
        let others: Vec<_> = words
            .filter(|(_, word)| word.iter().any(|&byte| byte != 0))
            .map(|(index, word)| format!("{:#x}:{}", 4 * index, hex(word)))
            .collect();
        self.add("name", name).add("other_words", others.join(","));
    }

    fn cqe(&mut self, cqe: &Cqe64) {
        self.hex("qpn", cqe.qpn())
            .add("opcode", cqe.opcode())
            .add("wqe_counter", cqe.wqe_counter);
        self.hex("user_index", cqe.user_index());
        if matches!(cqe.opcode(), CqeOpcode::REQ | CqeOpcode::REQ_ERR) {
            self.add("wqe_opcode", cqe.wqe_opcode());
        }
        if cqe.is_error() {
            self.add("syndrome", format_args!("\"{}\"", cqe.as_error().syndrome));
        } else {
            self.add("byte_cnt", cqe.byte_cnt)
                .hex("imm", cqe.imm_inval_pkey.get());
            self.add("scatter", (cqe.op_own & op_own::FORMAT_MASK) * 8);
        }
    }

    fn qp(&mut self, attr: &QpAttr) {
        self.debug("kind", attr.kind)
            .add("send_blocks", attr.send_ring.map_or(0, |ring| ring.entries));
        match attr.receives {
            Receives::None => &mut *self,
            Receives::Own(ring) => self
                .add("recv_wqes", ring.entries)
                .add("recv_stride", ring.stride),
            Receives::Shared(srqn) => self.hex("srqn", srqn),
        };
        self.hex("send_cq", attr.send_cq)
            .hex("recv_cq", attr.recv_cq)
            .hex("user_index", attr.user_index);
        self.debug("send_scatter", attr.send_scatter)
            .debug("recv_scatter", attr.recv_scatter);
        if attr.kind == QpKind::Dci {
            self.add("log_streams", attr.streams.log_concurrent);
        }
    }

    fn change(&mut self, change: &QpChange) {
        for (name, value) in change.given() {
            match change.path {
                Some(path) if name == "path" => self.add(name, path),
                _ => self.debug(name, value),
            };
        }
    }

    fn dct(&mut self, attr: &DctAttr) {
        self.hex("cqn", attr.cq)
            .hex("srqn", attr.srq)
            .hex("dc_key", attr.dc_key);
        self.debug("access", attr.access)
            .add("pkey_index", attr.pkey_index)
            .debug("mtu", attr.mtu);
        self.add("min_rnr_timer", attr.min_rnr_timer)
            .add("path", attr.path);
        self.hex("user_index", attr.user_index)
            .debug("scatter", attr.scatter);
    }
}

impl Record {
    /// The first word of its line.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Wqe(_) => "wqe",
            Self::Cqe { .. } => "cqe",
            Self::QpCreated { .. } => "create_qp",
            Self::QpModified { .. } => "modify_qp",
            Self::DctCreated { .. } => "create_dct",
            Self::IndirectKeyCreated { .. } => "create_indirect_key",
            Self::Command { .. } => "command",
            Self::Destroyed { .. } => "destroy",
            Self::Event(_) => "event",
            Self::Violation(_) => "violation",
        }
    }

    /// The name and value of each field, in order. Those of data segments may repeat.
    pub fn fields(&self) -> Vec<(&'static str, String)> {
        let mut fields = Fields::default();
        match self {
            Self::Wqe(wqe) => fields.wqe(wqe),
            Self::Cqe { cqn, cqe } => fields.hex("cqn", cqn).cqe(cqe),
            Self::QpCreated { qpn, attr } => fields.hex("qpn", qpn).qp(attr),
            Self::QpModified {
                qpn,
                kind,
                from,
                to,
                change,
            } => {
                fields
                    .hex("qpn", qpn)
                    .debug("kind", kind)
                    .debug("from", from)
                    .debug("to", to)
                    .change(change);
            }
            Self::DctCreated { dctn, attr } => fields.hex("dctn", dctn).dct(attr),
            Self::IndirectKeyCreated { key, attr } => fields.hex("key", key).indirect_key(attr),
            Self::Command { object, input } => fields.hex("object", object).command(input),
            Self::Destroyed { qpn } => _ = fields.hex("qpn", qpn),
            Self::Event(event) => _ = fields.debug("event", event),
            Self::Violation(violation) => {
                _ = fields.add("message", format_args!("\"{violation}\""))
            }
        }
        fields.0
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        self.fields()
            .iter()
            .try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        _ = write!(text, "{byte:02x}");
        text
    })
}

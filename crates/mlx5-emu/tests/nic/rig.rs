//! Hosts on a fabric, and connecting their QPs.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use mlx5_abi::{AddressVector, BaseAv, DataSeg, RemoteAddrSeg};
use mlx5_emu::host::*;
use mlx5_emu::packet::Op;
use mlx5_emu::*;

use crate::wqe::{Poller, Rq, Sq, poke};

pub const MEMORY: usize = 1 << 20;
pub const KEY: u32 = 0x1ee7_a330;
/// The code and the length of the wait for an acknowledgement.
pub const TIMEOUT: (u8, Duration) = (10, Duration::from_nanos(4096 << 10));
pub const LONG: Duration = Duration::from_secs(1);

/// An open adapter with a CQ for each direction, an SRQ, and registered memory.
pub struct Node {
    pub context: Context,
    pub channel: Arc<EventQueue>,
    pub sends: Poller,
    pub receives: Poller,
    pub srq: Srq,
    pub rq: Rq,
    pub key: Key,
    base: NonNull<u8>,
    // Dropped after the key.
    _memory: Vec<u64>,
}

/// How two RC QPs are connected.
#[derive(Clone, Copy)]
pub struct Terms {
    pub psn: u32,
    pub mtu: Mtu,
    pub retries: u8,
    pub rnr_retries: u8,
    pub reads: u8,
    pub dest_reads: u8,
    pub access: Access,
}

impl Default for Terms {
    fn default() -> Self {
        Self {
            psn: 0,
            mtu: Mtu::B256,
            retries: 7,
            rnr_retries: 7,
            reads: 4,
            dest_reads: 4,
            access: Access::FULL,
        }
    }
}

impl Terms {
    fn sender(self) -> QpChange {
        QpChange {
            sq_psn: Some(self.psn),
            timeout: Some(TIMEOUT.0),
            retry_count: Some(self.retries),
            rnr_retry: Some(self.rnr_retries),
            max_rd_atomic: Some(self.reads),
            ..QpChange::default()
        }
    }
}

fn on_port() -> QpChange {
    QpChange {
        port: Some(1),
        pkey_index: Some(0),
        ..QpChange::default()
    }
}

impl Node {
    pub fn new(nic: &NicHandle) -> Node {
        let (context, channel) = (Context::open(nic).unwrap(), EventQueue::new().unwrap());
        let options = CqOptions {
            entries: 1024,
            cqe_size: 128,
            channel: Some(&channel),
            ..CqOptions::default()
        };
        let [sends, receives] = [(); 2].map(|()| Poller::new(context.create_cq(&options).unwrap()));
        let srq = context.create_srq(&SrqOptions::default()).unwrap();
        let mut memory = vec![0; MEMORY / 8];
        let base = NonNull::new(memory.as_mut_ptr().cast()).unwrap();
        // SAFETY: the memory outlives the key, and is only used through `base`.
        let key = unsafe { context.register(base.as_ptr(), MEMORY, Access::FULL) }.unwrap();
        Node {
            rq: Rq::new(srq.queue()),
            context,
            channel,
            sends,
            receives,
            srq,
            key,
            base,
            _memory: memory,
        }
    }

    pub fn nic(&self) -> &NicHandle {
        self.context.nic()
    }

    /// Another key for the first `len` bytes.
    pub fn register(&self, len: usize, access: Access) -> Key {
        // SAFETY: as in `new`; no test steps the fabric after dropping a node but not this key.
        unsafe { self.context.register(self.base.as_ptr(), len, access) }.unwrap()
    }

    pub fn addr(&self, offset: usize) -> u64 {
        (self.base.addr().get() + offset) as u64
    }

    pub fn local(&self, offset: usize, len: usize) -> DataSeg {
        DataSeg::new(self.addr(offset), len as u32, self.key.value())
    }

    pub fn remote(&self, offset: usize) -> RemoteAddrSeg {
        RemoteAddrSeg::new(self.addr(offset), self.key.value())
    }

    pub fn store(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= MEMORY);
        poke(self.base, offset, bytes);
    }

    pub fn load(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= MEMORY);
        // SAFETY: in bounds, and the fabric is not running.
        unsafe { std::slice::from_raw_parts(self.base.add(offset).as_ptr(), len) }.to_vec()
    }

    pub fn word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(self.load(offset, 8).try_into().unwrap())
    }

    pub fn receive(&mut self, offset: usize, len: usize) {
        self.rq.post(self.local(offset, len));
    }

    pub fn events(&self) -> Vec<Event> {
        std::iter::from_fn(|| self.context.events().pop()).collect()
    }

    pub fn path_to(&self, peer: &Node) -> Path {
        let port = peer.nic().config().port;
        let global = (port.link == LinkLayer::Roce).then(|| global_route(&port, 3));
        Path {
            dlid: port.lid,
            global,
            ..Path::default()
        }
    }

    /// The 48-byte address vector of a QP or DCT at the end of `path`.
    pub fn av(&self, path: Path, qpn: u32, key: u64) -> AddressVector {
        let mut av = self.context.address_vector(path).unwrap();
        (av.base.key, av.base.dqp_dct) = (key.into(), (qpn | BaseAv::EXTENDED).into());
        av
    }

    pub fn options(&self, kind: QpKind) -> QpOptions<'_> {
        let mut options = QpOptions::new(kind, &self.sends.cq);
        options.recv_cq = &self.receives.cq;
        options.srq = (kind == QpKind::Rc).then_some(&self.srq);
        options
    }

    pub fn qp(&self, options: &QpOptions<'_>) -> Sq {
        Sq::new(self.context.create_qp(options).unwrap())
    }

    pub fn ud(&self) -> (Sq, Rq) {
        let mut options = self.options(QpKind::Ud);
        options.recv_entries = 64;
        let sq = self.qp(&options);
        let none = QpChange::default();
        sq.qp
            .modify(
                QpState::Init,
                &QpChange {
                    qkey: Some(KEY),
                    ..on_port()
                },
            )
            .unwrap();
        sq.qp.modify(QpState::Rtr, &none).unwrap();
        sq.qp
            .modify(
                QpState::Rts,
                &QpChange {
                    sq_psn: Some(0),
                    ..none
                },
            )
            .unwrap();
        let rq = Rq::new(sq.qp.recv_queue().unwrap());
        (sq, rq)
    }

    pub fn dci(&self, streams: DciStreams, terms: Terms) -> Sq {
        let mut options = self.options(QpKind::Dci);
        options.streams = streams;
        let sq = self.qp(&options);
        start_dci(&sq, terms);
        sq
    }

    pub fn dct(&self) -> Dct {
        self.dct_with(KEY)
    }

    pub fn dct_with(&self, key: u32) -> Dct {
        let mut options = DctOptions::new(&self.receives.cq, &self.srq, key.into());
        options.path = self.path_to(self);
        self.context.create_dct(&options).unwrap()
    }
}

pub fn global_route(port: &Port, row: u8) -> GlobalRoute {
    GlobalRoute {
        dgid: port.gid(row).unwrap().gid,
        sgid_index: row,
        hop_limit: 64,
        traffic_class: 0,
        flow_label: 0,
    }
}

pub fn start_dci(sq: &Sq, terms: Terms) {
    sq.qp.modify(QpState::Init, &on_port()).unwrap();
    let mtu = QpChange {
        mtu: Some(terms.mtu),
        ..QpChange::default()
    };
    sq.qp.modify(QpState::Rtr, &mtu).unwrap();
    sq.qp.modify(QpState::Rts, &terms.sender()).unwrap();
}

pub fn connect(sq: &Sq, path: Path, peer: u32, terms: Terms) {
    sq.qp
        .modify(
            QpState::Init,
            &QpChange {
                access: Some(terms.access),
                ..on_port()
            },
        )
        .unwrap();
    let receiver = QpChange {
        path: Some(path),
        mtu: Some(terms.mtu),
        dest_qpn: Some(peer),
        rq_psn: Some(terms.psn),
        max_dest_rd_atomic: Some(terms.dest_reads),
        min_rnr_timer: Some(12),
        ..QpChange::default()
    };
    sq.qp.modify(QpState::Rtr, &receiver).unwrap();
    sq.qp.modify(QpState::Rts, &terms.sender()).unwrap();
}

/// Two nodes. Dropping it fails the test if a violation was not taken.
pub struct Rig {
    pub fabric: Fabric,
    pub a: Node,
    pub b: Node,
}

impl Rig {
    pub fn new() -> Rig {
        Rig::on(Fabric::builder(2))
    }

    pub fn on(builder: FabricBuilder) -> Rig {
        let fabric = builder.build().unwrap();
        let [a, b] = [0, 1].map(|index| Node::new(&fabric.nics()[index]));
        Rig { fabric, a, b }
    }

    pub fn rc(&self) -> (Sq, Sq) {
        self.rc_with(Terms::default(), |_| {})
    }

    pub fn rc_with(&self, terms: Terms, adjust: impl Fn(&mut QpOptions<'_>)) -> (Sq, Sq) {
        let [a, b] = [&self.a, &self.b].map(|node| {
            let mut options = node.options(QpKind::Rc);
            adjust(&mut options);
            node.qp(&options)
        });
        self.join(&a, &b, terms);
        (a, b)
    }

    pub fn join(&self, a: &Sq, b: &Sq, terms: Terms) {
        connect(a, self.a.path_to(&self.b), b.number(), terms);
        connect(b, self.b.path_to(&self.a), a.number(), terms);
    }

    pub fn run(&self) {
        self.fabric.run_until_idle();
    }

    /// Runs until idle, and takes the violations.
    pub fn violations(&self) -> Vec<Violation> {
        self.run();
        self.fabric.take_violations()
    }

    /// Passes `verdict` on the first packet with this operation.
    pub fn once(&self, op: Op, verdict: Verdict) {
        let mut verdict = Some(verdict);
        self.fabric.set_filter(move |_, packet| {
            verdict
                .take_if(|_| packet.header().op == op)
                .unwrap_or(Verdict::Pass)
        });
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.fabric.take_violations(), []);
        }
    }
}

pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

//! Which variable sets which field. The prefixes follow the nesting of UCX 1.22's tables, which
//! `cargo xtask interop settings` compares with `ucx_info -c`.

use std::time::Duration;

use super::reader::{Reader, Scope};
use super::syntax::{
    Auto, FLAG, Hex, Inline, Number, Offload, PathBits, Retries, Syntax, Time, Topologies, Words,
};
use crate::{
    Config, DcConfig, DciPolicy, DoorbellMode, FlowConfig, Mtu, PortConfig, QueueConfig,
    RetryConfig, UdConfig,
};

const LONGEST_QUEUE: usize = 1 << 14;
const LARGEST_POOL: usize = 1 << 20;
/// The longest time, and so `inf`. An adapter waits for ever from 2.4 hours up.
const WEEK: Duration = Duration::from_secs(7 * 86_400);

const MTU: Words<Option<Mtu>> = Words(&[
    ("default", None),
    ("auto", None),
    ("512", Some(Mtu::B512)),
    ("1024", Some(Mtu::B1024)),
    ("2048", Some(Mtu::B2048)),
    ("4096", Some(Mtu::B4096)),
    ("1k", Some(Mtu::B1024)),
    ("2k", Some(Mtu::B2048)),
    ("4k", Some(Mtu::B4096)),
]);

/// An interface has one owner, so UCX's locking modes need no lock here.
const DOORBELL: Words<DoorbellMode> = Words(&[
    ("auto", DoorbellMode::Auto),
    ("bf_post", DoorbellMode::Auto),
    ("bf_post_mt", DoorbellMode::Auto),
    ("db", DoorbellMode::Plain),
    ("db_lock", DoorbellMode::Plain),
]);

/// `try` keeps the adapter's own setting, as `auto` does, because it must never fail.
const ADAPTIVE: Words<Option<bool>> = Words(&[
    ("auto", None),
    ("try", None),
    ("y", Some(true)),
    ("n", Some(false)),
    ("yes", Some(true)),
    ("no", Some(false)),
    ("on", Some(true)),
    ("off", Some(false)),
    ("1", Some(true)),
    ("0", Some(false)),
]);

const POLICY: Words<DciPolicy> = Words(&[
    ("dcs", DciPolicy::Dcs),
    ("dcs_quota", DciPolicy::DcsQuota),
    ("dcs_hybrid", DciPolicy::DcsHybrid),
    ("rand", DciPolicy::Rand),
    ("hw_dcs", DciPolicy::HwDcs),
]);

pub fn read_all(reader: &mut Reader, config: &mut Config) {
    let Config { rc, dc, ud, .. } = config;

    let mut gid_index = None;
    let meaning = "Row of the port's GID table to send from";
    (reader.under(&["IB_"])).read("GID_INDEX", meaning, &mut gid_index, Auto(Number(0..=255)));
    for port in [&mut rc.port, &mut dc.port, &mut ud.port] {
        port.gid_index = gid_index;
    }

    let mut scope = reader.under(&["RC_MLX5_", "RC_", "IB_"]);
    port(&mut scope, &mut rc.port);
    queues(&mut scope, &mut rc.queues);
    offloads(&mut scope, &mut rc.queues, &mut rc.port);
    let mut scope = reader.under(&["RC_MLX5_", "RC_"]);
    reliability(
        &mut scope,
        &mut rc.retry,
        &mut rc.flow_control,
        &mut rc.queues,
    );
    connections(&mut scope, &mut rc.queues, &mut rc.port);
    send_completions(&mut scope, &mut rc.queues);

    let mut scope = reader.under(&["DC_MLX5_", "DC_", "RC_", "IB_"]);
    port(&mut scope, &mut dc.port);
    queues(&mut scope, &mut dc.queues);
    offloads(&mut scope, &mut dc.queues, &mut dc.port);
    let mut scope = reader.under(&["DC_MLX5_", "DC_", "RC_"]);
    reliability(
        &mut scope,
        &mut dc.retry,
        &mut dc.flow_control,
        &mut dc.queues,
    );
    connections(&mut scope, &mut dc.queues, &mut dc.port);
    let mut scope = reader.under(&["DC_MLX5_", "DC_"]);
    initiators(&mut scope, dc);
    moderation(&mut scope, &mut dc.queues);
    handshakes(&mut scope, &mut dc.port);

    let mut scope = reader.under(&["UD_MLX5_", "UD_", "IB_"]);
    port(&mut scope, &mut ud.port);
    datagram_queues(&mut scope, ud);
    doorbell(&mut reader.under(&["UD_MLX5_", "IB_"]), &mut ud.doorbell);
    datagram_protocol(&mut reader.under(&["UD_MLX5_", "UD_"]), ud);
}

#[rustfmt::skip]
fn port(scope: &mut Scope<'_>, port: &mut PortConfig) {
    scope.read("SL", "Service level; on RoCE the Ethernet priority, up to 7",
        &mut port.service_level, Number(0..=15).or("auto", 0));
    scope.read("TRAFFIC_CLASS", "Traffic class of the GRH, or DSCP and ECN bits of the IP header",
        &mut port.traffic_class, Auto(Number(0..=255)));
    scope.read("HOP_LIMIT", "Hop limit of the GRH, or time to live of the IP header",
        &mut port.hop_limit, Number(0..=255));
    scope.read("PKEY", "InfiniBand partition",
        &mut port.pkey, Auto(Hex));
    scope.read("PATH_MTU", "Largest payload of a packet, if below the port's",
        &mut port.path_mtu, MTU);
    scope.read("IS_GLOBAL", "Whether to send a GRH on InfiniBand where none is needed",
        &mut port.global, FLAG);
    scope.read("NUM_PATHS", "Paths to each peer that endpoints can choose among",
        &mut port.paths, Auto(Number(1..=255)));
    scope.read("LID_PATH_BITS", "Low LID bits of each InfiniBand path",
        &mut port.path_bits, PathBits);
    scope.read("ROCE_PATH_FACTOR", "Step between the UDP source ports of RoCE paths",
        &mut port.roce_path_factor, Number(0..=u16::MAX));
}

#[rustfmt::skip]
fn queues(scope: &mut Scope<'_>, queues: &mut QueueConfig) {
    scope.read("SEG_SIZE", "Bytes in each receive and bounce buffer; the same at both ends",
        &mut queues.segment_size, Number(256..=LARGEST_POOL));
    scope.read("TX_QUEUE_LEN", "64-byte blocks in each send queue",
        &mut queues.send_queue_len, Number(8..=LONGEST_QUEUE));
    scope.read("RX_QUEUE_LEN", "Receive buffers posted",
        &mut queues.recv_queue_len, Number(1..=2 * LONGEST_QUEUE - 1));
    scope.read("RX_INLINE", "Largest message that arrives inside its completion",
        &mut queues.inline_recv, Inline);
    scope.read("TX_INLINE_RESP", "Largest get or atomic reply that arrives inside its completion",
        &mut queues.inline_reply, Inline);
    doorbell(scope, &mut queues.doorbell);
}

#[rustfmt::skip]
fn offloads(scope: &mut Scope<'_>, queues: &mut QueueConfig, port: &mut PortConfig) {
    scope.read("DM_COUNT", "Slots of 2 KiB on the adapter, for long short operations",
        &mut queues.device_memory_slots, Number(0..=64));
    scope.read("RX_CQE_ZIP_ENABLE", "Whether the adapter compresses the completions of receives",
        &mut queues.compress_receives, Offload);
    scope.read("TX_CQE_ZIP_ENABLE", "Whether the adapter compresses the completions of sends",
        &mut queues.compress_sends, Offload);
    scope.read("AR_ENABLE", "Whether packets take any route, and are placed as they come",
        &mut port.adaptive_routing, ADAPTIVE);
}

#[rustfmt::skip]
fn connections(scope: &mut Scope<'_>, queues: &mut QueueConfig, port: &mut PortConfig) {
    scope.read("SRQ_TOPO", "Kinds of receive queue that will do; a list is taken if it is among them",
        &mut queues.cyclic_srq, Topologies);
    scope.read("TM_ENABLE", "Whether the adapter matches tagged messages; the same at both ends",
        &mut queues.tag_matching, Offload);
    scope.read("TM_MP_SRQ_ENABLE", "With tag matching, whether each packet takes a buffer; the same at both ends",
        &mut queues.multi_packet, Offload);
    scope.read("TM_LIST_SIZE", "Tagged receives posted at once, capped at what the adapter holds",
        &mut queues.tag_list_len, Number(1..=LONGEST_QUEUE));
    scope.read("DDP_ENABLE", "Whether sends too are placed as they come; the same at both ends",
        &mut port.out_of_order_sends, Offload);
    scope.read("ECE", "The vendor's options for connections",
        &mut port.ece, Auto(Number(0..=u32::MAX).or("inf", u32::MAX)));
}

#[rustfmt::skip]
fn handshakes(scope: &mut Scope<'_>, port: &mut PortConfig) {
    scope.read("DCI_FULL_HANDSHAKE", "Whether to wait for a full handshake before sending",
        &mut port.initiator_handshake, Offload);
    scope.read("DCT_FULL_HANDSHAKE", "Whether to demand a full handshake of peers",
        &mut port.target_handshake, Offload);
}

fn doorbell(scope: &mut Scope<'_>, mode: &mut DoorbellMode) {
    scope.read(
        "MMIO_MODE",
        "BlueFlame where possible, or plain doorbells",
        mode,
        DOORBELL,
    );
}

#[rustfmt::skip]
fn reliability(scope: &mut Scope<'_>, retry: &mut RetryConfig, flow: &mut FlowConfig, queues: &mut QueueConfig) {
    scope.read("TIMEOUT", "Wait for an acknowledgement before resending",
        &mut retry.timeout, Time(Duration::ZERO..=WEEK).or("inf", WEEK));
    scope.read("RETRY_COUNT", "Resends before an endpoint fails",
        &mut retry.retries, Retries);
    scope.read("RNR_TIMEOUT", "Pause asked of a sender when no receive buffer is posted",
        &mut retry.rnr_timeout, Time(Duration::ZERO..=WEEK));
    scope.read("RNR_RETRY_COUNT", "Resends after such a pause; 7 is for ever",
        &mut retry.rnr_retries, Retries);
    scope.read("FC_ENABLE", "Whether active messages are flow-controlled",
        &mut flow.enabled, FLAG);
    scope.read("FC_WND_SIZE", "Active messages that an endpoint may send between grants",
        &mut flow.window, Number(1..=i16::MAX as usize));
    scope.read("TX_NUM_GET_BYTES", "No get starts while this many bytes are being read",
        &mut queues.max_get_bytes, Number(1..=1 << 60).or("inf", usize::MAX));
}

#[rustfmt::skip]
fn send_completions(scope: &mut Scope<'_>, queues: &mut QueueConfig) {
    scope.read("TX_CQ_LEN", "Blocks in flight on all send queues together",
        &mut queues.send_cq_len, Number(16..=LARGEST_POOL));
    moderation(scope, queues);
}

#[rustfmt::skip]
fn moderation(scope: &mut Scope<'_>, queues: &mut QueueConfig) {
    scope.read("TX_CQ_MODERATION", "Blocks sent between requests for a completion",
        &mut queues.signal_interval, Number(1..=LONGEST_QUEUE).or("0", 1));
}

#[rustfmt::skip]
fn initiators(scope: &mut Scope<'_>, dc: &mut DcConfig) {
    scope.read("TX_POLICY", "How endpoints get a DCI",
        &mut dc.policy, POLICY);
    scope.read("NUM_DCI", "Most DCIs in the pool of each path",
        &mut dc.dcis, Number(1..=4096));
    scope.read("QUOTA", "Under dcs_quota, blocks that an endpoint may post before it makes way",
        &mut dc.quota, Number(1..=u32::MAX as usize).or("inf", u32::MAX as usize));
    scope.read("NUM_DCI_CHANNELS", "Under hw_dcs and dcs_hybrid, stream channels of the shared DCI",
        &mut dc.streams, Number(1..=256));
    scope.read("RAND_DCI_SEED", "Under rand, the seed of the draws",
        &mut dc.seed, Number(0..=u64::MAX));
    scope.read("FC_HARD_REQ_TIMEOUT", "Wait for a grant before asking again",
        &mut dc.request_timeout, Time(Duration::from_micros(1)..=WEEK).or("inf", WEEK));
}

#[rustfmt::skip]
fn datagram_queues(scope: &mut Scope<'_>, ud: &mut UdConfig) {
    const BLOCKS_PER_PACKET: usize = 2;
    let mut packets = ud.send_queue_len / BLOCKS_PER_PACKET;
    scope.read("TX_QUEUE_LEN", "Packets in the send queue, at two 64-byte blocks each",
        &mut packets, Number(8..=LONGEST_QUEUE / BLOCKS_PER_PACKET));
    ud.send_queue_len = packets * BLOCKS_PER_PACKET;
    scope.read("RX_QUEUE_LEN", "Receive buffers posted",
        &mut ud.recv_queue_len, Number(1..=LONGEST_QUEUE));
}

#[rustfmt::skip]
fn datagram_protocol(scope: &mut Scope<'_>, ud: &mut UdConfig) {
    scope.read("TIMEOUT", "How long a peer may be silent before its endpoint fails",
        &mut ud.peer_timeout, Time(Duration::from_millis(1)..=WEEK).or("inf", WEEK));
    scope.read("LINGER_TIMEOUT", "How long a closed endpoint still answers its peer",
        &mut ud.linger, Time(Duration::ZERO..=WEEK).or("inf", WEEK));
    let mut bound = ud.window + 1;
    scope.read("MAX_WINDOW", "One more than the packets that an endpoint may have unacknowledged",
        &mut bound, Number(2..=1025));
    ud.window = bound - 1;
}

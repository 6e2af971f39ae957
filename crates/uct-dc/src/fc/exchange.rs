//! Sending and taking the requests and grants of flow control.

use mlx5_abi::{CqeOpcode, MASK_24};
use uct_api::EpId;
use uct_engine::{Blocked, Deadlines, EpTable};
use uct_rc_common::control::{self, FcMessage};
use uct_rc_common::{Destination, FcPacket, HARD_REQUEST, PURE_GRANT};
use uct_support::log;
use zerocopy::FromBytes;

use super::grants::{Grant, Requester};
use super::wire::{Request, SenderData};
use crate::context::Context;
use crate::dci::initiator::{DciState, WqeKind};
use crate::dci::select::{self, Precedence};
use crate::dci::set::GRANT_DCI;
use crate::endpoint::Endpoint;

/// Overdue requests that one `progress` call tries to send again.
const RESEND_STEP: usize = 16;

pub(crate) fn request_blocks(ep: &Endpoint) -> u16 {
    control::fc_blocks(ep.av().size(), size_of::<Request>())
}

/// Posts a request on the DCI at `index`, which was found to have room for it.
pub(crate) fn post_request(
    cx: &mut Context,
    id: EpId,
    ep: &mut Endpoint,
    index: u16,
    sequence: u64,
) -> Result<(), Blocked> {
    let blocks = request_blocks(ep);
    let placement = select::place(&mut cx.dcis, id, ep, index, WqeKind::FcRequest, blocks);
    let request = Request {
        sender: SenderData {
            cookie: cx.fc.mask(id.to_bits()).into(),
            sequence: sequence.into(),
        },
        is_global: u32::from(ep.av().has_grh()).into(),
        gid: cx.iface.port().gid().gid.0,
    };
    let message = FcMessage::<{ size_of::<Request>() }> {
        bits: HARD_REQUEST,
        payload: zerocopy::transmute!(request),
        // UCX leaves the immediate in host order.
        immediate: Some(cx.fc.own_dct().swap_bytes()),
        solicited: true,
        signaled: placement.signaled,
        destination: ep.destination(&cx.avs, ep.av().is_extended(), placement.stream),
    };
    control::send_fc(cx.dcis[index].queue_mut(), &mut cx.iface, message)
}

/// Takes a packet with flow-control bits, which on DC is never a message too.
pub(crate) fn on_packet(
    cx: &mut Context,
    endpoints: &mut EpTable<Endpoint>,
    packet: &FcPacket<'_>,
) {
    let is_taken = match packet.bits {
        HARD_REQUEST => on_request(cx, packet),
        PURE_GRANT => on_grant(cx, endpoints, packet.payload).is_some(),
        // RC's other bits mean nothing here.
        _ => false,
    };
    cx.iface.base_mut().counters().dropped += u64::from(!is_taken);
}

/// Returns false if the request is malformed, or there is no room to remember it.
fn on_request(cx: &mut Context, packet: &FcPacket<'_>) -> bool {
    let dct = packet.cqe.imm_inval_pkey.get().swap_bytes();
    let has_dct = packet.cqe.opcode() == CqeOpcode::RESP_SEND_IMM && (2..=MASK_24).contains(&dct);
    let (Ok(request), true) = (Request::read_from_bytes(packet.payload), has_dct) else {
        return false;
    };
    let requester = Requester {
        lid: if cx.iface.port().is_roce() {
            0
        } else {
            packet.cqe.slid.get()
        },
        gid: request.reply_gid(),
    };
    let sender = request.sender;
    let is_owed = cx.fc.grants().owe(Grant {
        requester,
        dct,
        sender,
    });
    post_grants(cx);
    if cx.fc.awaits_sends() {
        cx.iface.base_mut().request_progress();
    }
    is_owed
}

fn on_grant(cx: &mut Context, endpoints: &mut EpTable<Endpoint>, payload: &[u8]) -> Option<()> {
    let sender = SenderData::read_from_bytes(payload).ok()?;
    let bits = cx.fc.mask(sender.cookie.get());
    let id = endpoints
        .id_at(bits as u32)
        .filter(|id| id.to_bits() == bits)?;
    let ep = endpoints.at(id.index())?;
    if !ep.window_mut().grant(sender.sequence.get(), cx.fc.window()) {
        return None;
    }
    let base = cx.iface.base_mut();
    base.counters().grants_received += 1;
    base.wake(id.index(), ep.waiters_mut());
    Some(())
}

/// Posts as many grants as there is room for.
pub(crate) fn post_grants(cx: &mut Context) {
    while let Some(grant) = cx.fc.grants().next_unsent() {
        let has_dci = cx.dcis.replace_if_broken(&mut cx.iface, GRANT_DCI);
        let av = match has_dci.and_then(|()| cx.fc.av_for(cx.iface.port(), &grant)) {
            Ok(av) => av,
            Err(error) => {
                log::debug!(%error, "dropped a grant");
                cx.iface.base_mut().counters().dropped += 1;
                cx.fc.grants().drop_next_unsent();
                continue;
            }
        };
        let message = FcMessage::<{ size_of::<SenderData>() }> {
            bits: PURE_GRANT,
            payload: zerocopy::transmute!(grant.sender),
            immediate: None,
            solicited: false,
            signaled: true,
            destination: Destination {
                base: Some(zerocopy::transmute!(av.base)),
                grh: av.base.is_extended().then_some(&av.grh),
                ..Destination::default()
            },
        };
        let dci = &mut cx.dcis[GRANT_DCI];
        if dci.state() != DciState::Ready
            || control::send_fc(dci.queue_mut(), &mut cx.iface, message).is_err()
        {
            return;
        }
        cx.iface.base_mut().counters().grants_sent += 1;
        cx.fc.grants().note_sent();
    }
}

/// Sends overdue requests again under their old numbers, so that a grant that was only slow still
/// counts, and counts once. Returns whether to call again at once.
pub(crate) fn resend_requests(cx: &mut Context, endpoints: &mut EpTable<Endpoint>) -> bool {
    let before = cx.fc.overdue().len();
    for _ in 0..before.min(RESEND_STEP) {
        let Some(id) = cx.fc.overdue().pop_front() else {
            break;
        };
        let Ok(ep) = endpoints.get_mut(id) else {
            continue;
        };
        if let Some(sequence) = ep.window().request().filter(|_| ep.check_working().is_ok()) {
            let dci = select::find_dci(cx, id, ep, request_blocks(ep), Precedence::First);
            if !dci.is_ok_and(|index| post_request(cx, id, ep, index, sequence).is_ok()) {
                cx.fc.overdue().push_back(id);
                continue;
            }
        }
        cx.fc.time_request(id);
        cx.iface.base_mut().start_timer();
    }
    (1..before).contains(&cx.fc.overdue().len())
}

pub(crate) fn run_timers(
    cx: &mut Context,
    endpoints: &mut EpTable<Endpoint>,
    deadlines: &mut Deadlines,
) {
    // A peer without receive buffers would hold up the grants of all others for ever.
    let dci = &mut cx.dcis[GRANT_DCI];
    let is_sending = dci.state() == DciState::Ready && dci.queue().in_flight() != 0;
    if (cx.fc).is_grant_overdue(is_sending.then(|| dci.queue().completed()), deadlines) {
        dci.stop(&mut cx.iface);
    }
    cx.fc.run_request_timers(endpoints, deadlines);
    if cx.fc.awaits_sends() {
        cx.iface.base_mut().request_progress();
    }
}

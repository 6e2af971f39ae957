//! Which fault explains which failure. Any other failure is the library's.
//!
//! A fault counts only for the streams that exist while it lasts. So an endpoint that is created
//! afterwards, or to a peer's successor, has to work.

use mlx5_emu::NicHandle;
use uct::Cause;
use uct_tests::Needs;

use crate::model::Model;
use crate::stream::Stream;

bitflags::bitflags! {
    /// What has happened to a stream.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Harm: u8 {
        /// Its packets or their answers may not have got through for a while.
        const CUT_OFF = 1 << 0;
        /// Its completions were held up, which only a closed endpoint may give up on.
        const SLOWED = 1 << 1;
        const WRONG_KEY = 1 << 2;
        const INVALIDATED = 1 << 3;
        const CANCELED = 1 << 4;
        /// The GID of its port has moved to another row, which its QP cannot follow.
        const GID_MOVED = 1 << 5;
        /// Its whole interface cannot go on.
        const BROKEN = 1 << 6;

        /// Those that must stop it.
        const FATAL = Self::WRONG_KEY.bits()
            | Self::INVALIDATED.bits()
            | Self::CANCELED.bits()
            | Self::GID_MOVED.bits()
            | Self::BROKEN.bits();
    }
}

/// Whether a fault allows `stream` to fail with `cause`.
pub fn explains(model: &Model, stream: &Stream, cause: Cause) -> bool {
    let [from, to] = [stream.from, stream.to].map(|life| &model.lives[life]);
    let harmed = |harm| stream.harm.contains(harm);
    match cause {
        Cause::DeviceLost | Cause::QueueError => from.broken == Some(cause),
        Cause::AddressChanged => from.broken == Some(cause) || harmed(Harm::GID_MOVED),
        Cause::Canceled => harmed(Harm::CANCELED),
        Cause::Invalidated => harmed(Harm::INVALIDATED),
        Cause::ShutDown => from.is_shutting_down,
        Cause::PeerRestarted => to.over,
        Cause::ReceiverNotReady if model.rnr_retries_end => true,
        Cause::Interrupted => shares_a_failing_dci(model, stream),
        // A DCT refuses its predecessor's access key just as it does a wrong remote key.
        Cause::RemoteAccess => harmed(Harm::WRONG_KEY) || to.over && model.offers(Needs::DC),
        // A peer that has refused a request no longer repeats the lost answers to earlier ones.
        Cause::PeerUnreachable if harmed(Harm::WRONG_KEY) => true,
        _ => may_lose_peer(model, stream) || may_be_given_up(model, stream),
    }
}

/// Whether a fault allows `stream` to fail at all.
pub fn may_fail(model: &Model, stream: &Stream) -> bool {
    may_fail_alone(model, stream) || shares_a_failing_dci(model, stream)
}

fn may_fail_alone(model: &Model, stream: &Stream) -> bool {
    stream.is_stopped()
        || model.rnr_retries_end
        || may_lose_peer(model, stream)
        || may_be_given_up(model, stream)
}

fn may_lose_peer(model: &Model, stream: &Stream) -> bool {
    let to = &model.lives[stream.to];
    let has_ended = |twin: usize| !model.streams[twin].is_sound() || model.rnr_retries_end;
    stream.harm.contains(Harm::CUT_OFF)
        || to.over
        || to.broken.is_some()
        || stream.twin.is_some_and(has_ended)
}

fn shares_a_failing_dci(model: &Model, stream: &Stream) -> bool {
    let is_failing = |other: &Stream| other.from == stream.from && may_fail_alone(model, other);
    !model.offers(Needs::ISOLATED) && model.streams.iter().any(is_failing)
}

/// Whether it was closed long enough ago, and something could keep its work from moving.
fn may_be_given_up(model: &Model, stream: &Stream) -> bool {
    let is_overdue = |closed_at| model.fabric.now() >= closed_at + model.close_timeout;
    if !model.offers(Needs::RELIABLE) || !stream.closed_at.is_some_and(is_overdue) {
        return false;
    }
    let nics = model.fabric.nics();
    let was_full = |nic: &NicHandle| nic.stats().rnr_naks != 0;
    let has_waited = match model.offers(Needs::ISOLATED) {
        true => was_full(&nics[model.lives[stream.to].node]),
        false => nics.iter().any(was_full),
    };
    has_waited || stream.harm.contains(Harm::SLOWED)
}

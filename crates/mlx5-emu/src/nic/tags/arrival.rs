//! What becomes of a message that comes to a tag-matching queue.

use mlx5_abi::cqe::op_own;
use mlx5_abi::tag::{Outcome, Protocol, TagHeader};
use zerocopy::{FromBytes, IntoBytes};

use super::{Match, Rendezvous};
use crate::nic::engine::Engine;
use crate::nic::target::{Nak, Target, arrival};
use crate::{Packet, Scatter};

pub(in crate::nic) enum Lookup {
    /// It needs a receive WQE, whose CQE has this outcome.
    Unmatched(Outcome),
    /// It took an entry, which waits for more packets if there are any.
    Matched(Option<Match>),
}

/// Matches the first packet of a send against the list, and places its data if an entry takes it.
#[inline(never)]
pub(in crate::nic) fn look_up(
    packet: Packet<'_>,
    target: &mut Target,
    engine: &mut Engine,
) -> Result<Lookup, Nak> {
    let tagged = TagHeader::read_from_prefix(packet.payload()).ok();
    let Some((header, data)) = tagged
        .filter(|(header, _)| matches!(header.protocol, Protocol::EAGER | Protocol::RENDEZVOUS))
    else {
        return Ok(Lookup::Unmatched(Outcome::NO_TAG));
    };
    let list = engine.tag_list(&target.source);
    let Some(entry) = list.and_then(|list| list.take(header.tag)) else {
        return Ok(Lookup::Unmatched(Outcome::UNEXPECTED));
    };
    engine.report.stats.tags_matched += 1;
    let taken = Match::new(target.owner, entry, header);
    let is_whole = packet.header().op.is_last();
    if header.protocol == Protocol::RENDEZVOUS && is_whole {
        rendezvous(taken, packet, target, engine)?;
    } else if is_whole && data.len() <= taken.room() {
        deliver_whole(taken, Outcome::CONSUMED_WHOLE, packet, data, target, engine)?;
    } else {
        taken.announce(engine);
        return fill(taken, packet, data, target, engine).map(Lookup::Matched);
    }
    Ok(Lookup::Matched(None))
}

fn rendezvous(
    taken: Match,
    packet: Packet<'_>,
    target: &mut Target,
    engine: &mut Engine,
) -> Result<(), Nak> {
    if let Some(rendezvous) = Rendezvous::new(taken, packet, &target.source, engine)
        .filter(|_| target.offloads_rendezvous)
    {
        taken.announce(engine);
        target.rendezvous.push(rendezvous);
        return Ok(());
    }
    let request = packet.payload();
    let headers = &request[..request.len().min(taken.room())];
    deliver_whole(
        taken,
        Outcome::CONSUMED_WHOLE_NOT_READ,
        packet,
        headers,
        target,
        engine,
    )
}

fn deliver_whole(
    mut taken: Match,
    outcome: Outcome,
    packet: Packet<'_>,
    data: &[u8],
    target: &Target,
    engine: &mut Engine,
) -> Result<(), Nak> {
    let mut completion = arrival(packet.header(), target, 0, data.len() as u32, engine);
    // The 32-byte format would overwrite the header.
    if target.scatter == Scatter::UpTo64 && (1..=64).contains(&data.len()) {
        completion.scatter(op_own::INLINE_SCATTER_64, data);
    } else if let Err(syndrome) = taken.place(data, target.pd, engine) {
        taken.announce(engine);
        taken.end(None, engine);
        return Err(Nak::Receive(syndrome));
    }
    _ = taken.header.write_to_prefix(completion.cqe.as_mut_bytes());
    taken.report(outcome, completion, engine);
    Ok(())
}

/// Takes the part of an eager message that `packet` has; returns the entry if more is to come.
pub(in crate::nic) fn fill(
    mut taken: Match,
    packet: Packet<'_>,
    data: &[u8],
    target: &Target,
    engine: &mut Engine,
) -> Result<Option<Match>, Nak> {
    if let Err(syndrome) = taken.place(data, target.pd, engine) {
        taken.end(None, engine);
        return Err(Nak::Receive(syndrome));
    }
    if !packet.header().op.is_last() {
        return Ok(Some(taken));
    }
    let completion = arrival(packet.header(), target, 0, taken.received(), engine);
    taken.report(Outcome::EXPECTED, completion, engine);
    Ok(None)
}

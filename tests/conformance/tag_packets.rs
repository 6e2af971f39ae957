//! Tag matching with multi-packet receive.

use std::collections::HashMap;

use uct::emu::Faults;
use uct::{
    Content, Ep, Error, Handler, Iface, Message, Part, RecvBuf, Sender, SenderId, SetupError,
    Unexpected, Unfinished,
};
use uct_tests::{A, B, C, Form, Link, Net, Op, pattern};

uct_tests::cases! {
    long_messages_of_two_senders_come_in_packets: TAGS | IB,
    packets_survive_fillers_and_loss: TAGS | IB | STEPPED,
    active_messages_fit_a_packet_and_can_be_kept: TAGS | IB,
    multi_packet_without_tag_matching_is_refused: TAGS,
    dc_without_lids_is_refused: TAGS | DC | ROCE,
}

#[derive(Default)]
struct Inbox {
    unfinished: HashMap<SenderId, (u64, Unfinished, Vec<u8>)>,
    /// The tag, the immediate and the data.
    whole: Vec<(u64, u64, Vec<u8>)>,
    kept: Vec<RecvBuf>,
}

impl Handler for Inbox {
    fn on_unexpected(&mut self, _: &mut impl Sender, Unexpected { tag, content, .. }: Unexpected) {
        match content {
            Content::Eager { data, immediate } => self.whole.push((tag, immediate, data.to_vec())),
            Content::Start { data, message } => {
                let start = (tag, message, data.to_vec());
                assert!(self.unfinished.insert(message.source, start).is_none());
            }
            other => panic!("{other:?}"),
        }
    }

    fn on_unexpected_part(&mut self, _: &mut impl Sender, part: Part<'_>) {
        let (tag, message, mut data) = self.unfinished.remove(&part.source).unwrap();
        data.extend(part.data);
        match part.end {
            Some(end) => self.whole.push((tag, message.immediate(end), data)),
            None => _ = self.unfinished.insert(part.source, (tag, message, data)),
        }
    }

    fn on_am(&mut self, _: &mut impl Sender, message: Message<'_>) {
        self.kept.push(message.keep().ok().unwrap());
    }
}

fn turn_on(net: &mut Net<impl Iface>) {
    let queues = &mut net.settings.queues;
    (queues.tag_matching, queues.multi_packet) = (true, true);
    // Fewer buffers than one long message takes.
    queues.recv_queue_len = 33;
}

fn refusal(net: &mut Net<impl Iface>) -> String {
    let device = net.bed.add_device(|_| {}).unwrap();
    let refusal = net.open(&device).err().unwrap();
    assert!(
        matches!(refusal, SetupError::InvalidSetting { .. }),
        "{refusal}"
    );
    refusal.to_string()
}

fn exchange(net: &mut Net<impl Iface>, links: [Link; 2]) {
    let packet = net.offered().max_tag_bcopy;
    let lens = [
        0,
        1,
        packet,
        packet + 1,
        packet + 40,
        packet + 70,
        300 * packet,
    ];
    let (mut inbox, mut sent) = (Inbox::default(), Vec::new());
    for node in [A, B, C] {
        net[node].paused = true;
    }
    for (len, immediate) in lens
        .into_iter()
        .zip([0, 7, 1 << 40 | 5].into_iter().cycle())
    {
        for link in links {
            let tag = sent.len() as u64;
            let mut buf = net[link.node].iface.domain().alloc(len).unwrap();
            buf.copy_from_slice(&pattern(tag, len));
            sent.push((tag, immediate, buf.to_vec()));
            net.ep(link)
                .tag_eager_zcopy(tag, immediate, buf, tag)
                .unwrap();
        }
    }
    net.poll_often("every message", |net| {
        while net[B].iface.progress(&mut inbox) != 0 {}
        for node in [A, C] {
            net[node].iface.progress(&mut ());
        }
        let is_idle = |node| net[node].used("cq_credits") == 0;
        is_idle(A) && is_idle(C) && inbox.whole.len() == sent.len()
    });
    inbox.whole.sort_by_key(|&(tag, ..)| tag);
    assert!(inbox.whole == sent);
    for node in [A, B, C] {
        net[node].paused = false;
    }
}

fn two_senders(net: &mut Net<impl Iface>) -> [Link; 2] {
    [A, C].map(|from| net.connect(from, B).0)
}

fn long_messages_of_two_senders_come_in_packets(net: &mut Net<impl Iface>) {
    turn_on(net);
    (0..3).for_each(|_| _ = net.add());
    let links = two_senders(net);
    exchange(net, links);
}

fn packets_survive_fillers_and_loss(net: &mut Net<impl Iface>) {
    turn_on(net);
    (0..3).for_each(|_| _ = net.add_with(|nic| nic.filler_cqes = true));
    let links = two_senders(net);
    let faults = Faults {
        loss: 0.01,
        ..Faults::default()
    };
    net.bed.fabric().set_faults(faults);
    exchange(net, links);
    assert!(net.bed.stats(B).filler_cqes > 80);
}

fn active_messages_fit_a_packet_and_can_be_kept(net: &mut Net<impl Iface>) {
    turn_on(net);
    let (link, _) = net.pair();
    let longest = net[A].iface.capabilities().max_am_bcopy;
    assert!(longest < 4096);
    let too_long = net.try_post(link, Form::AmZcopy.of(longest + 1));
    assert!(matches!(too_long, Err(Error::TooLong { .. })));
    net[B].paused = true;
    let ops: Vec<Op> = (0..600)
        .map(|n| {
            Form::AmBcopy
                .of([8, 60, longest][n as usize % 3])
                .numbered(n)
        })
        .collect();
    ops.iter().for_each(|&op| _ = net.queue(link, op));
    let mut inbox = Inbox::default();
    net.poll_often("every message", |net| {
        net[B].iface.progress(&mut inbox);
        inbox.kept.len() == ops.len()
    });
    assert!((inbox.kept.iter().zip(&ops)).all(|(kept, op)| **kept == *op.payload()));
    net[B].paused = false;
}

fn multi_packet_without_tag_matching_is_refused(net: &mut Net<impl Iface>) {
    net.settings.queues.multi_packet = true;
    assert!(refusal(net).contains("tag_matching as well"));
}

fn dc_without_lids_is_refused(net: &mut Net<impl Iface>) {
    turn_on(net);
    assert!(refusal(net).contains("DC on RoCE"));
}

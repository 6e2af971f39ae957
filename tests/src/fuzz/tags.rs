//! Tag headers: the packets of a real exchange of tagged messages, with edits.

use std::time::Duration;

use uct::{Content, Ep, Handler, Iface, MatchResult, Part, Receive, Sender, Transport, Unexpected};

use super::packets::{connect, intercept};
use super::{open_pair_with, small_config};

const ROUNDS: u64 = 24;

/// Touches every byte, for the sanitizer.
#[derive(Default)]
struct Reader {
    sum: u64,
    ended_receives: u64,
}

impl Reader {
    fn read(&mut self, bytes: &[u8]) {
        self.sum += bytes.iter().map(|&byte| u64::from(byte)).sum::<u64>();
    }
}

impl Handler for Reader {
    fn on_tag_recv(&mut self, _: &mut impl Sender, receive: Receive, result: MatchResult) {
        self.ended_receives += 1;
        self.read(&receive.buf.unwrap()[..result.map_or(0, |matched| matched.len)]);
    }

    fn on_unexpected(&mut self, _: &mut impl Sender, message: Unexpected<'_>) {
        self.ended_receives += u64::from(message.late.is_some());
        match message.content {
            Content::Eager { data, .. } | Content::Start { data, .. } => self.read(data),
            Content::Rendezvous { header, .. } | Content::Request { header } => self.read(header),
            other => panic!("{other:?}"),
        }
    }

    fn on_unexpected_part(&mut self, _: &mut impl Sender, part: Part<'_>) {
        self.read(part.data);
    }
}

/// Whatever arrives, each receive ends once, and every resource comes back.
pub fn tag_packets(input: &[u8]) -> bool {
    let [choice, edits @ ..] = input else {
        return false;
    };
    let mut config = small_config();
    for queues in [&mut config.rc.queues, &mut config.dc.queues] {
        (
            queues.tag_matching,
            queues.tag_list_len,
            queues.recv_queue_len,
        ) = (true, 16, 33);
        // Only on InfiniBand can DC have it.
        queues.multi_packet = choice & 5 == 4;
    }
    (config.rc.port.path_mtu, config.dc.port.path_mtu) =
        (Some(uct::Mtu::B256), Some(uct::Mtu::B256));
    let transport = [Transport::Rc, Transport::Dc][usize::from(choice >> 1 & 1)];
    let (fabric, mut ifaces) = open_pair_with(transport, *choice, &config);
    let eps = connect(&mut ifaces, false);
    let window = ifaces[0].domain().window(100).unwrap();
    let forged = intercept(&fabric, edits.as_chunks().0, 0);
    let (mut reader, mut receives, mut injected) = (Reader::default(), Vec::new(), false);
    let mut run = |ifaces: &mut [uct::AnyIface; 2], time| {
        fabric.advance(time);
        for packet in forged.try_iter() {
            fabric.inject(&packet);
            injected = true;
        }
        for iface in ifaces {
            _ = iface.arm(uct::Wake::Any).unwrap();
            iface.progress(&mut reader);
        }
    };
    for tag in 0..ROUNDS {
        if tag / 4 % 2 == 0 {
            let buf = ifaces[1].domain().alloc(100).unwrap();
            receives.extend(ifaces[1].tag_recv(tag, !0, buf, tag));
            run(&mut ifaces, Duration::from_millis(1));
        }
        let longest = ifaces[0].capabilities().max_tag_bcopy.min(700);
        let mut ep = ifaces[0].ep(eps[0]).unwrap();
        _ = match tag % 4 {
            0 => ep.tag_eager_short(tag, &[1; 12]),
            1 => ep
                .tag_eager_bcopy(tag, tag, |_| if tag < 8 { 90 } else { longest })
                .map(drop),
            2 => ep.tag_rendezvous_request(tag, &[2; 20]),
            _ => ep
                .tag_rendezvous(tag, &[3; 8], window.remote(), 100, tag)
                .map(drop),
        };
        run(&mut ifaces, Duration::from_millis(tag));
    }
    receives
        .iter()
        .for_each(|&id| ifaces[1].cancel_tag_recv(id));
    for (iface, ep) in ifaces.iter_mut().zip(eps) {
        iface.ep(ep).unwrap().cancel(0).unwrap();
        iface.close(ep);
    }
    let rests = (0..200).any(|_| {
        run(&mut ifaces, Duration::from_secs(10));
        ifaces.iter().all(super::is_at_rest)
    });
    assert!(rests, "{:#?}", ifaces.map(|iface| iface.snapshot()));
    assert_eq!(reader.ended_receives, receives.len() as u64);
    assert_eq!(fabric.take_violations(), []);
    injected
}

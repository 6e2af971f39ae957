//! What the user of a worker does, and how it takes events.

use uct_lanes::{Atomic, Buffer, Close, EndpointId, EndpointInfo, Error, Event, Options, Worker};

use super::model::{Expect, Stream, WINDOW, bytes};
use super::{World, pick};

const CHANNELS: u64 = 3;

/// Whether an operation was accepted. These are the refusals that a correct user can meet.
fn accepted<E: Into<Error>>(result: Result<(), E>) -> bool {
    match result.map_err(Into::into) {
        Ok(()) => true,
        Err(Error::NoResource(_) | Error::Closing | Error::Failed(_)) => false,
        Err(error) => panic!("refused: {error}"),
    }
}

impl World {
    fn worker(&mut self, node: usize) -> &mut Worker {
        self.nodes[node].wake_at = None;
        &mut self.nodes[node].worker
    }

    fn size(&mut self) -> usize {
        let most = pick(&mut self.random, &[30, 30, 600, 3000, 12_000, WINDOW]);
        self.random.usize(4..most)
    }

    fn buffer(&mut self, node: usize, data: &[u8]) -> Buffer {
        if self.random.u8(..3) == 0 {
            return data.to_vec().into();
        }
        let mut buffer = self.worker(node).alloc(data.len()).unwrap();
        buffer.copy_from_slice(data);
        buffer
    }

    pub fn act(&mut self, node: usize, closes: u32) {
        let life = self.nodes[node].life;
        let stream = self.random.choice(self.model.open_streams(life));
        let Some(stream) = stream.filter(|_| self.random.u8(..25) != 0) else {
            let peer = self.random.usize(..self.nodes.len());
            self.connect(node, peer);
            return;
        };
        if self.random.u32(..closes) == 0 {
            let how = pick(&mut self.random, &[Close::Flush, Close::Force]);
            return self.close(node, stream, how);
        }
        let len = self.size();
        match self.random.u8(..20) {
            0..6 => self.send(node, stream, true, len),
            6..8 => self.send(node, stream, false, len),
            8..14 => {
                let streams = self.model.streams.iter().enumerate();
                let senders = Vec::from_iter(streams.filter(|(_, it)| it.to == life && !it.over));
                let from = self.random.choice(senders).map_or(0, |(n, _)| n as u64);
                let tag = from << 8 | self.random.u64(..CHANNELS);
                let mask = pick(&mut self.random, &[u64::MAX, u64::MAX, 0xff, !0xff, 0]);
                self.post_receive(node, tag, mask);
            }
            14 => {
                if let Some(token) = self.random.choice(self.model.posted(life))
                    && self.worker(node).cancel_recv(token)
                {
                    self.model.canceled(token);
                }
            }
            15 => {
                let (ep, token) = (self.model.streams[stream].ep, self.model.token());
                if accepted(self.worker(node).flush(ep, token)) {
                    self.model
                        .accept(life, Some(stream), "flush", Expect::Nothing);
                }
            }
            _ => self.access(node, stream, len),
        }
    }

    pub fn connect(&mut self, node: usize, peer: usize) -> Option<usize> {
        let address = self.nodes[peer].worker.address();
        match self.worker(node).connect(&address, &Options::default()) {
            Ok(ep) => Some(self.adopt(node, ep)),
            Err(Error::NoResource(_)) => None,
            Err(error) => {
                let lives = [node, peer].map(|it| self.nodes[it].life);
                assert!(self.model.is_hurt(lives), "cannot connect: {error}");
                None
            }
        }
    }

    /// The stream of an endpoint, which may be new.
    fn adopt(&mut self, node: usize, ep: EndpointId) -> usize {
        let from = self.nodes[node].life;
        self.model.stream(from, ep).unwrap_or_else(|| {
            let info = self.worker(node).query(ep).unwrap();
            self.model.counts.add(info.lanes[0].transport.name(), 1);
            self.model
                .counts
                .add("two rails", (info.lanes.len() > 1).into());
            self.model
                .add_stream(Stream::new(from, info.name.parse().unwrap(), ep))
        })
    }

    pub fn close(&mut self, node: usize, stream: usize, how: Close) {
        let (ep, token) = (self.model.streams[stream].ep, self.model.token());
        self.worker(node).close(ep, how, token).unwrap();
        self.model.close(stream, how);
    }

    pub fn send(&mut self, node: usize, stream: usize, tagged: bool, len: usize) {
        let (ep, token) = (self.model.streams[stream].ep, self.model.token());
        let number = self.model.next_message();
        let tag = tagged.then(|| (stream as u64) << 8 | self.random.u64(..CHANNELS));
        let data = bytes(number, len);
        let buffer = self.random.bool().then(|| self.buffer(node, &data));
        let (lent, worker) = (buffer.is_some(), self.worker(node));
        let sent = match (tag, buffer) {
            (Some(tag), None) => accepted(worker.send_tag(ep, tag, &data)),
            (Some(tag), Some(buffer)) => accepted(worker.send_tag_buffer(ep, tag, buffer, token)),
            (None, None) => accepted(worker.send_am(ep, number.into(), &data)),
            (None, Some(buffer)) => {
                accepted(worker.send_am_buffer(ep, number.into(), buffer, token))
            }
        };
        self.model.counts.add("refusal", (!sent).into());
        if sent {
            self.model.sent(stream, tag, len, lent);
        }
    }

    pub fn post_receive(&mut self, node: usize, tag: u64, mask: u64) {
        let capacity = pick(&mut self.random, &[WINDOW, WINDOW, WINDOW, 2500, 100]);
        let buffer = match self.large_receives {
            true => self.worker(node).alloc(WINDOW).unwrap(),
            false => self.buffer(node, &vec![0; capacity]),
        };
        let token = self.model.token();
        if accepted(self.worker(node).recv_tag(tag, mask, buffer, token)) {
            let expect = Expect::Tagged { tag, mask };
            self.model
                .accept(self.nodes[node].life, None, "receive", expect);
        }
    }

    /// A put, a get or an atomic, behind a fence, on a region that only this stream uses.
    fn access(&mut self, node: usize, stream: usize, len: usize) {
        let Stream { from, to, ep, .. } = self.model.streams[stream];
        let Some(target) = self.nodes.iter_mut().find(|it| it.life == to) else {
            return;
        };
        let make = || (target.worker.region(WINDOW).unwrap(), vec![0; WINDOW]);
        let key = self.model.streams[stream]
            .region
            .get_or_insert_with(make)
            .0
            .key()
            .clone();
        if !accepted(self.worker(node).fence(ep)) {
            return;
        }
        let (token, at) = (self.model.token(), self.random.usize(..=WINDOW - len));
        let data = bytes(self.random.u32(..), len);
        let (choice, buffer) = (self.random.u8(..4), self.buffer(node, &data));
        let worker = &mut self.nodes[node].worker;
        let EndpointInfo {
            lanes, connected, ..
        } = worker.query(ep).unwrap();
        if choice == 1 && !connected && self.rails > 1 {
            // The peer may yet choose lanes without atomics, which the shadow could not follow.
            return;
        }
        if choice == 1 && !lanes.iter().any(|lane| lane.roles.contains(&"atomics")) {
            // The first device's port was down when the lanes were chosen.
            return assert!(self.model.is_hurt([from, to]), "{lanes:?}");
        }
        let (_, shadow) = self.model.streams[stream].region.as_mut().unwrap();
        let (word, range) = (at % 4 * 8, at..at + len);
        let (name, expect) = match choice {
            0 if accepted(worker.put(ep, &data, &key, at)) => {
                return shadow[range].copy_from_slice(&data);
            }
            1 if accepted(worker.fetch_atomic(ep, Atomic::Add64(token), &key, word, token)) => {
                let word = shadow[word..].first_chunk_mut().unwrap();
                let old = u64::from_ne_bytes(*word);
                *word = old.wrapping_add(token).to_ne_bytes();
                ("atomic", Expect::Value(old))
            }
            2 => {
                if !accepted(worker.put_buffer(ep, buffer, &key, at, token)) {
                    return;
                }
                shadow[range].copy_from_slice(&data);
                ("put", Expect::Bytes(data))
            }
            3 if accepted(worker.get(ep, buffer, &key, at, token)) => {
                ("get", Expect::Bytes(shadow[range].to_vec()))
            }
            _ => return,
        };
        self.model.accept(from, Some(stream), name, expect);
    }

    pub fn on_event(&mut self, node: usize, event: Event) {
        let life = self.nodes[node].life;
        self.model.say(format_args!("life {life}: {event:?}"));
        self.model.events += 1;
        match event {
            Event::Done(done) => self.model.on_done(life, done),
            Event::Accepted(ep) => _ = self.adopt(node, ep),
            Event::Closed { endpoint, .. } => self.model.on_end(life, endpoint, None),
            Event::Failed {
                endpoint, failure, ..
            } => self.model.on_end(life, endpoint, Some(&failure)),
            Event::Message(message) => {
                let (number, len) = (message.header() as u32, message.len());
                self.model
                    .on_active_message(life, number, len, message.data());
                if message.data().is_some() {
                    return;
                }
                if self.random.u8(..8) == 0 {
                    return self.model.decline(number);
                }
                let (buffer, token) = (self.buffer(node, &vec![0; len]), self.model.token());
                self.worker(node).receive(message, buffer, token);
                self.model
                    .accept(life, None, "fetch", Expect::Bytes(bytes(number, len)));
            }
            other => panic!("{other:?}"),
        }
    }
}

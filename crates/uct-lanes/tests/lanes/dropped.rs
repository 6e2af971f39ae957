//! Futures that are dropped, or wait for room: no message is lost, and no operation overtakes.

use std::pin::{Pin, pin};
use std::task::Poll;

use uct::Transport;
use uct_lanes::{AsyncWorker, Buffer, Close, Completion, Config, Driver, EndpointId, Error, Event};

use crate::futures::{drive, poll};
use crate::net::{ALL, EXACT, Net, bytes};

/// Two connected async workers.
pub struct Pair {
    pub workers: [AsyncWorker; 2],
    pub eps: [EndpointId; 2],
    drivers: Vec<Driver>,
    net: Net,
}

impl Pair {
    pub fn new(transport: Transport, adjust: impl Fn(&mut Config)) -> Pair {
        let mut net = Net::new(2, 1, |_, config| {
            config.transports = vec![transport];
            adjust(config);
        });
        let eps = net.join().into();
        let (workers, drivers): (Vec<_>, _) = net
            .workers
            .drain(..)
            .map(|it| AsyncWorker::new(it).unwrap())
            .unzip();
        Pair {
            workers: workers.try_into().unwrap(),
            eps,
            drivers,
            net,
        }
    }

    pub fn turns(&mut self, count: usize) {
        for _ in 0..count {
            self.drivers
                .iter_mut()
                .for_each(|driver| _ = driver.turn().unwrap());
            self.net.fabric.step();
        }
    }

    pub fn run<T>(&mut self, future: impl Future<Output = T>) -> T {
        drive(&self.net.fabric, &mut self.drivers, future)
    }
}

type Boxed<'a> = Pin<Box<dyn Future<Output = Completion> + 'a>>;

/// A future that has had its first poll.
fn begun<'a>(future: impl Future<Output = Completion> + 'a) -> Boxed<'a> {
    let mut future = Box::pin(future);
    assert!(poll(future.as_mut()).is_pending());
    future
}

const SIZES: [usize; 5] = [8, 5000, 10_000, 100_000, 400_000];

#[test]
fn a_receive_that_is_dropped_at_any_moment_leaves_its_whole_message_for_the_next() {
    for transport in ALL {
        let mut pair = Pair::new(transport, |_| {});
        let ([a, b], there) = (pair.workers.clone(), pair.eps[0]);
        for (len, capacity) in SIZES
            .into_iter()
            .flat_map(|len| [(len, len), (len, len / 2), (len, 0)])
        {
            for turns in [0, 2, 3, 4, 6, 10, 300] {
                let (first, send) = (
                    begun(b.recv_tag(0, 0, Buffer::zeroed(capacity))),
                    begun(a.send_tag(there, 5, bytes(turns, len).into())),
                );
                pair.turns(turns);
                drop(first);
                let done = pair.run(b.recv_tag(5, EXACT, Buffer::zeroed(len)));
                assert!(
                    *done.into_buffer().unwrap() == bytes(turns, len),
                    "{transport} {len} {capacity} {turns}"
                );
                pair.run(send).result.unwrap();
            }
        }
        assert_eq!(b.with(|worker| worker.usage().unexpected_bytes), 0);
    }
}

#[test]
fn receives_that_are_dropped_at_random_change_nothing_for_the_rest() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pair = Pair::new(ALL[seed as usize % 3], |_| {});
        let ([a, b], there) = (pair.workers.clone(), pair.eps[0]);
        let messages =
            Vec::from_iter((0..12).map(|n| (random.u64(..2), bytes(n, SIZES[random.usize(..4)]))));
        let sends = Vec::from_iter(
            messages
                .iter()
                .map(|(tag, data)| begun(a.send_tag(there, *tag, data.clone().into()))),
        );
        let mut receives = Vec::new();
        for _ in 0..25 {
            if receives.is_empty() || random.u8(..3) != 0 {
                let (tag, mask, buffer) = (
                    random.u64(..2),
                    random.u64(..2),
                    Buffer::zeroed(SIZES[random.usize(2..4)]),
                );
                receives.push((
                    tag,
                    mask,
                    buffer.as_ptr(),
                    buffer.len(),
                    begun(b.recv_tag(tag, mask, buffer)),
                ));
            } else {
                drop(receives.remove(random.usize(..receives.len())));
            }
            pair.turns([0, 0, 1, 30][random.usize(..4)]);
        }
        pair.run(a.flush(there)).unwrap();
        pair.turns(10);
        // Each that is left gets what it would have got had the others never been posted.
        let mut left = Vec::from_iter(&messages);
        for (tag, mask, address, capacity, receive) in receives {
            if let Some(at) = left
                .iter()
                .position(|message| (message.0 ^ tag) & mask == 0)
            {
                let (done, (tag, data)) = (pair.run(receive), left.remove(at));
                let buffer = done.buffer.unwrap();
                assert!(
                    done.value == *tag && *buffer == data[..data.len().min(capacity)],
                    "seed {seed}"
                );
                assert!(
                    buffer.as_ptr() == address && done.result.is_ok() == (data.len() <= capacity),
                    "seed {seed}"
                );
            }
        }
        for (_, data) in left {
            assert!(
                *pair
                    .run(b.recv_tag(0, 0, Buffer::zeroed(data.len())))
                    .into_buffer()
                    .unwrap()
                    == *data,
                "seed {seed}"
            );
        }
        sends
            .into_iter()
            .for_each(|send| pair.run(send).result.unwrap());
    }
}

#[test]
fn an_active_message_whose_receive_is_dropped_comes_again() {
    for (transport, capacity, turns) in [
        (Transport::Rc, 400_000, 0),
        (Transport::Rc, 9, 50),
        (Transport::Dc, 400_000, 300),
    ] {
        let mut pair = Pair::new(transport, |_| {});
        let ([a, b], there) = (pair.workers.clone(), pair.eps[0]);
        let send = begun(a.send_am(there, 3, bytes(1, 400_000).into()));
        let Ok(Event::Message(message)) = pair.run(b.next_event()) else {
            panic!()
        };
        let receive = begun(b.receive(message, Buffer::zeroed(capacity)));
        pair.turns(turns);
        drop(receive);
        let Ok(Event::Message(message)) = pair.run(b.next_event()) else {
            panic!()
        };
        let done = pair.run(b.receive(message, Buffer::zeroed(400_000)));
        assert!(done.value == 3 && *done.into_buffer().unwrap() == bytes(1, 400_000));
        pair.run(send).result.unwrap();
    }
}

#[test]
fn a_close_does_not_wait_for_the_message_of_a_short_receive_that_was_dropped() {
    let mut pair = Pair::new(Transport::Rc, |_| {});
    let ([a, b], [there, back]) = (pair.workers.clone(), pair.eps);
    let (send, receive) = (
        begun(a.send_tag(there, 0, Buffer::zeroed(400_000))),
        begun(b.recv_tag(0, 0, Buffer::zeroed(9))),
    );
    pair.turns(50);
    drop(receive);
    let mut ended = pin!(a.ended(there));
    assert!(poll(ended.as_mut()).is_pending());
    pair.run(b.close(back, Close::Flush)).unwrap();
    assert!(matches!(pair.run(send).result, Err(Error::Declined)));
    pair.run(ended).unwrap();
}

#[test]
fn operations_take_effect_in_the_order_of_their_first_poll_while_they_wait_for_room() {
    for transport in ALL {
        let mut pair = Pair::new(transport, |config| config.max_requests = 4);
        let ([a, b], there) = (pair.workers.clone(), pair.eps[0]);
        let region = b.region(8 * 20).unwrap();
        let mut waiting = Vec::new();
        for n in 0..20 {
            waiting.push(begun(a.put(there, vec![1; 8].into(), region.key(), 8 * n)));
            waiting.push(begun(a.send_tag(there, n as u64, Buffer::zeroed(8))));
        }
        // One that is dropped before it has begun never does. None of the others is polled again.
        drop(waiting.remove(39));
        pair.turns(1);
        pair.run(a.flush(there)).unwrap();
        let mut found = [0; 8 * 20];
        region.read(0, &mut found).unwrap();
        assert_eq!(found, [1; 8 * 20]);
        let last = begun(a.send_tag(there, 19, Buffer::zeroed(8)));
        pair.run(a.close(there, Close::Flush)).unwrap();
        (0..20).for_each(|n| assert_eq!(pair.run(b.recv_tag(0, 0, Buffer::zeroed(8))).value, n));
        assert!(b.probe_tag(0, 0).is_none());
        for mut future in waiting.into_iter().chain([last]) {
            assert!(matches!(
                poll(Pin::new(&mut future)),
                Poll::Ready(Completion { result: Ok(()), .. })
            ));
        }
    }
}

#[test]
fn a_sender_that_stops_in_the_middle_of_a_fetch_lets_other_senders_pass() {
    let mut net = Net::new(2, 1, |_, config| config.transports = vec![Transport::Rc]);
    let ((stopped, _), (live, _)) = (net.join(), net.dial(0, 1));
    net.workers[0]
        .send_tag(stopped, 1, &bytes(1, 100_000))
        .unwrap();
    net.workers[0].send_tag(stopped, 2, b"behind").unwrap();
    net.settle();
    net.workers[0].send_tag(live, 3, b"live").unwrap();
    net.settle();
    let (receiver, driver) = AsyncWorker::new(net.workers.remove(1)).unwrap();
    let mut drivers = vec![driver];
    let receive = || receiver.recv_tag(0, 0, Buffer::zeroed(100_000));
    drop(begun(receive()));
    assert_eq!(drive(&net.fabric, &mut drivers, receive()).value, 3);
    let (_sender, driver) = AsyncWorker::new(net.workers.remove(0)).unwrap();
    drivers.push(driver);
    for tag in [1, 2] {
        assert_eq!(drive(&net.fabric, &mut drivers, receive()).value, tag);
    }
}

//! The snapshot, and what the data path must not do.

use uct::{Atomic, Buf, Completion, Counters, Ep, EpId, Handler, Iface, Message, Output};
use uct::{Remote, Sender, Turn};
use uct_tests::{A, B, Form, Needs, Net, Op};

uct_tests::cases! {
    each_operation_is_counted_once[Form::transfers()],
    refusals_and_flushes_are_counted,
    the_snapshot_shows_what_is_in_flight,
    the_steady_state_allocates_nothing,
}

fn counters(net: &Net<impl Iface>, node: usize) -> Counters {
    net[node].iface.snapshot().counters
}

fn each_operation_is_counted_once(net: &mut Net<impl Iface>, form: Form) {
    let (link, _) = net.pair();
    let window = net.window(B, 8);
    let accepted = net.fill(link, form.of(8).at(window.remote()));
    net.flush(link);
    let groups = [&Form::AMS[..], &Form::PUTS, &Form::GETS, &Form::ATOMICS];
    let expected = groups.map(|group| accepted * u64::from(group.contains(&form)));
    net.expect(B, 0..expected[0]);
    let sent = counters(net, A);
    assert_eq!([sent.am_sent, sent.puts, sent.gets, sent.atomics], expected);
    let received = counters(net, B);
    assert_eq!((received.am_received, received.am_sent), (expected[0], 0));
}

fn refusals_and_flushes_are_counted(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    assert_eq!(counters(net, A), Counters::default());
    net.flush(link);
    net.flush_all(A);
    net.fill(link, Op::am(0));
    net.try_post(link, Form::AmShort.of(70_000)).unwrap_err();
    let counted = counters(net, A);
    assert_eq!((counted.flushes, counted.no_resource), (2, 1));
}

fn the_snapshot_shows_what_is_in_flight(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let idle = net.state(link);
    net.try_post(link, Form::AmZcopy).unwrap();
    net.queue(link, Op::am(0));
    let busy = net.state(link);
    assert_eq!((idle.in_flight, idle.waiters), (0, 0));
    assert_eq!((busy.window + 1, busy.waiters), (idle.window, 1));
    assert!(busy.in_flight > 0);
    assert_eq!(net[A].used("waiters"), 1);
    let gauges = net[A].iface.snapshot().gauges;
    assert!(gauges.iter().all(|gauge| gauge.used <= gauge.capacity));
}

/// Uses every part of the data path, with memory that it got beforehand.
struct Steady {
    bufs: Vec<Buf>,
    events: [usize; 3],
}

impl Handler for Steady {
    fn on_am(&mut self, _: &mut impl Sender, message: Message<'_>) {
        drop(message.keep().unwrap());
        self.events[0] += 1;
    }

    fn on_complete(&mut self, _: &mut impl Sender, done: Completion<'_>) {
        assert_eq!(done.result, Ok(()));
        if let Output::Buf(buf) = done.output {
            self.bufs.push(buf);
        }
        self.events[1] += 1;
    }

    fn on_turn(&mut self, _: &mut impl Sender, _: EpId, _: u64) -> Turn {
        self.events[2] += 1;
        Turn::Done
    }
}

impl Steady {
    /// Returns how many completions are due.
    fn post(&mut self, iface: &mut impl Iface, id: EpId, target: Option<Remote>) -> usize {
        let am = Op::am(0).id();
        iface.fence_all();
        iface.batch(|iface| iface.ep(id).unwrap().am_short(am, &[1; 8]).unwrap());
        let ep = &mut *iface.ep(id).unwrap();
        ep.am_short(am, &[1; 100]).unwrap();
        ep.am_bcopy(am, |_| 1000).unwrap();
        ep.am_zcopy(am, &[1], self.bufs.pop().unwrap(), 0).unwrap();
        if let Some(target) = target {
            ep.fence();
            ep.put_short(&[1; 8], target).unwrap();
            ep.put_bcopy(|_| 1000, target).unwrap();
            ep.put_zcopy(self.bufs.pop().unwrap(), target, 0).unwrap();
            ep.get_bcopy(8, target, 0).unwrap();
            ep.get_zcopy(self.bufs.pop().unwrap(), target, 0).unwrap();
            ep.atomic(Atomic::Add64(1), target).unwrap();
            ep.fetch_atomic(Atomic::Add64(1), target, 0).unwrap();
        }
        ep.flush(0).unwrap();
        ep.wait_turn(0).unwrap();
        if target.is_some() { 6 } else { 2 }
    }
}

fn the_steady_state_allocates_nothing(net: &mut Net<impl Iface>) {
    net.settings.flow.window = 32;
    net.settings.dcis = Some(2);
    let (link, _) = net.pair();
    for _ in 0..20 {
        net.expect_working(link, B);
    }
    let window = net.window(B, 1000);
    let target = net.offers(Needs::RMA).then(|| window.remote());
    let bufs = net[A].iface.domain().alloc_many(3, 1000).unwrap();
    let mut steady = Steady {
        bufs,
        events: [0; 3],
    };
    (net[A].paused, net[B].paused) = (true, true);
    let (mut due, mut allocations) = (0, 0);
    for round in 1..=200 {
        let posting = || due += steady.post(&mut net[A].iface, link.id, target);
        let mut count = allocation_counter::measure(posting).count_total;
        net.poll_often("a round", |net| {
            for node in [A, B] {
                let progress = || while net[node].iface.progress(&mut steady) > 0 {};
                count += allocation_counter::measure(progress).count_total;
            }
            steady.events == [4 * round, due, round] && net.state(link).window >= 4
        });
        allocations += if round > 50 { count } else { 0 };
    }
    assert_eq!(allocations, 0);
}

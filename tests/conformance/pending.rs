//! The pending queue: order, fairness, purging and its bound.

use uct::{Cause, Ep, EpId, Error, Handler, Iface, Sender, Turn};
use uct_tests::{A, Act, B, Callback, Form, Net, Op};

uct_tests::cases! {
    waiters_run_in_order_when_resources_return[Form::transfers()],
    a_waiter_on_an_idle_endpoint_gets_its_turn,
    a_send_cannot_overtake_a_waiter,
    a_send_from_a_callback_cannot_overtake_either,
    waiters_hold_up_only_their_own_endpoint,
    endpoints_take_turns,
    a_waiter_that_says_again_for_its_own_reasons_is_retried,
    a_turn_can_send_many_and_queue_more,
    purging_gives_the_tokens_in_order,
    closing_ends_the_waiters_in_order,
    a_turn_can_close_its_endpoint,
    a_waiter_whose_endpoint_ends_in_its_turn_is_lost_first,
    one_waiter_too_many_is_refused,
}

fn waiters_run_in_order_when_resources_return(net: &mut Net<impl Iface>, form: Form) {
    net.settings.queues.send_queue_len = 32;
    let (link, _) = net.pair();
    let window = net.window(B, 64);
    let op = form.of(64).at(window.remote());
    let sent = net.fill(link, op);
    for number in sent..sent + 100 {
        net.queue(link, op.numbered(number));
    }
    assert_eq!(net.state(link).waiters, 100);
    net.flush(link);
    let turns = net[A].log.turns.iter().map(|(_, op)| op.number);
    assert!(turns.eq(sent..sent + 100));
    let messages = if Form::AMS.contains(&form) {
        sent + 100
    } else {
        0
    };
    net.expect(B, 0..messages);
}

fn a_waiter_on_an_idle_endpoint_gets_its_turn(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    net.queue(link, Op::am(1));
    assert_eq!(net[A].log.turns, []);
    net.expect(B, [1]);
}

fn a_send_cannot_overtake_a_waiter(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let window = net.window(B, 8);
    net.post(link, Op::am(0));
    net.queue(link, Op::am(1));
    for form in net.transfers() {
        let refusal = net.try_post(link, form.of(8).at(window.remote()));
        assert_eq!(refusal, Err(Error::NoResource), "{form:?}");
    }
    net.post(link, Op::am(2));
    net.expect(B, 0..3);
}

fn a_send_from_a_callback_cannot_overtake_either(net: &mut Net<impl Iface>) {
    net.settings.queues.send_queue_len = 16;
    let (link, _) = net.pair();
    let sent = net.fill(link, Form::AmZcopy);
    for number in sent..sent + 3 {
        net.queue(link, Op::am(number));
    }
    let late = Act::Send(link.id, Op::am(sent + 3));
    net[A].log.on(Callback::Complete, late);
    net.expect(B, 0..sent + 4);
}

fn waiters_hold_up_only_their_own_endpoint(net: &mut Net<impl Iface>) {
    let (waiting, _) = net.pair();
    let (free, _) = net.connect(A, B);
    net.queue(waiting, Op::am(1));
    net.try_post(free, Op::am(1)).unwrap();
    net.expect(B, [1, 1]);
}

fn endpoints_take_turns(net: &mut Net<impl Iface>) {
    const EACH: u64 = 300;
    net.settings.queues.send_cq_len = 64;
    net.add();
    net.add();
    let links = [(); 6].map(|()| net.connect(A, B).0);
    for link in links {
        net.expect_working(link, B);
    }
    for link in links {
        for number in 0..EACH {
            net.queue(link, Op::am(number));
        }
    }
    net.until("every turn", |net| net[A].log.ledger.is_empty());
    let turns = &net[A].log.turns;
    for link in links {
        let first_half = &turns[..turns.len() / 2];
        let share = first_half.iter().filter(|(ep, _)| *ep == link.id).count();
        assert!(share >= EACH as usize / 4, "{link:?} had {share} turns");
    }
}

fn a_waiter_that_says_again_for_its_own_reasons_is_retried(net: &mut Net<impl Iface>) {
    struct Reluctant(Vec<u64>);
    impl Handler for Reluctant {
        fn on_turn(&mut self, _: &mut impl Sender, _: EpId, token: u64) -> Turn {
            self.0.push(token);
            if self.0.len() < 4 {
                Turn::Again
            } else {
                Turn::Done
            }
        }
    }
    let (link, _) = net.pair();
    net.ep(link).wait_turn(1).unwrap();
    net.ep(link).wait_turn(2).unwrap();
    let mut handler = Reluctant(Vec::new());
    net.drive(A, &mut handler, "turns", |handler| handler.0.contains(&2));
    assert_eq!(handler.0, [1, 1, 1, 1, 2]);
}

fn a_turn_can_send_many_and_queue_more(net: &mut Net<impl Iface>) {
    /// Each token sends the messages up to it, and queues the next.
    struct Stream(u64);
    impl Handler for Stream {
        fn on_turn(&mut self, tx: &mut impl Sender, id: EpId, token: u64) -> Turn {
            let mut ep = tx.ep(id).unwrap();
            while self.0 < token {
                match ep.am_short(Op::am(self.0).id(), &Op::am(self.0).payload()) {
                    Err(Error::NoResource) => return Turn::Again,
                    result => result.unwrap(),
                }
                self.0 += 1;
            }
            if token < 2100 {
                ep.wait_turn(token + 700).unwrap();
            }
            Turn::Done
        }
    }
    let (link, _) = net.pair();
    net.ep(link).wait_turn(700).unwrap();
    net.drive(A, &mut Stream(0), "the stream", |stream| stream.0 == 2100);
    net.expect(B, 0..2100);
}

fn purging_gives_the_tokens_in_order(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let (other, _) = net.connect(A, B);
    let sent = net.fill(link, Op::am(0));
    for token in 100..110 {
        net.ep(link).wait_turn(token).unwrap();
    }
    let bystander = net.queue(other, Form::Flush);
    let mut purged = Vec::new();
    net.ep(link).purge_waiters(|token| purged.push(token));
    assert_eq!(purged, (100..110).collect::<Vec<_>>());
    assert_eq!((net.state(link).waiters, net.state(other).waiters), (0, 1));
    net.queue(link, Op::am(sent));
    net.expect(B, 0..=sent);
    assert_eq!(net.wait(A, bystander).result, Ok(()));
}

fn closing_ends_the_waiters_in_order(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let tokens: Vec<_> = (0..200).map(|n| net.queue(link, Op::am(n))).collect();
    net.close(link);
    net.until("lost turns", |net| net[A].log.ledger.is_empty());
    let ends = net[A].log.done.iter().map(|done| (done.token, done.result));
    let closed = Err(Error::Failed(Cause::Closed));
    assert!(ends.eq(tokens.into_iter().map(|token| (token, closed))));
    net.expect(B, []);
}

fn a_turn_can_close_its_endpoint(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let [_, second] = [1, 2].map(|number| net.queue(link, Op::am(number)));
    net[A].log.on(Callback::Turn, Act::Close(link.id));
    assert_eq!(
        net.wait(A, second).result,
        Err(Error::Failed(Cause::Closed))
    );
    net.expect(B, [1]);
}

fn a_waiter_whose_endpoint_ends_in_its_turn_is_lost_first(net: &mut Net<impl Iface>) {
    struct Quitter(Vec<u64>);
    impl Handler for Quitter {
        fn on_turn(&mut self, tx: &mut impl Sender, ep: EpId, _: u64) -> Turn {
            tx.close(ep);
            Turn::Again
        }
        fn on_turn_lost(&mut self, _: &mut impl Sender, _: EpId, token: u64, _: Error) {
            self.0.push(token);
        }
    }
    let (link, _) = net.pair();
    (1..=3).for_each(|token| net.ep(link).wait_turn(token).unwrap());
    let mut handler = Quitter(Vec::new());
    net.drive(A, &mut handler, "lost turns", |it| it.0.len() == 3);
    assert_eq!(handler.0, [1, 2, 3]);
}

fn one_waiter_too_many_is_refused(net: &mut Net<impl Iface>) {
    net.settings.queues.max_waiters = 10;
    let (link, _) = net.pair();
    assert_eq!(net.offered().max_waiters, 10);
    for _ in 0..2 {
        for number in 0..10 {
            net.queue(link, Op::am(number));
        }
        let refusal = net.ep(link).wait_turn(0);
        assert_eq!(refusal, Err(Error::TooManyWaiters { max: 10 }));
        net.expect(B, 0..10);
    }
}

//! What a naive emulator lets pass and a ConnectX does not.
//!
//! The stepped adapter reports a breach as a violation, which fails any test. These tests reach the
//! cases that others do not, and check that they did.

use mlx5_emu::{BlueFlame, DropReason};
use uct::{DoorbellMode, Iface, SetupError};
use uct_tests::{A, B, Form, Link, Needs, Net, Op, pattern};

uct_tests::cases! {
    a_register_of_ones_own_gets_blueflame: STEPPED,
    a_shared_register_gets_plain_doorbells: STEPPED,
    an_adapter_without_blueflame_gets_plain_doorbells: STEPPED,
    plain_doorbells_can_be_asked_for,
    interfaces_without_thread_domains_ring_from_two_threads,
    a_batch_rings_once: STEPPED,
    every_shape_crosses_the_end_of_the_ring,
    completion_queues_wrap_without_overrun,
    messages_arrive_in_cqes_of_either_size: RELIABLE,
    replies_arrive_in_cqes_of_either_size: GET,
    stale_cqes_do_not_reach_the_next_owner_of_a_qp_number: RC | STEPPED,
    a_closed_qp_gives_back_its_receive_buffers: RC,
    full_address_vectors_work: IB | STEPPED,
    the_mac_comes_from_the_kernel: ROCE | STEPPED,
    a_flushed_operation_that_ran_is_not_run_again: ATOMICS | STEPPED,
    a_forked_child_gets_errors_and_the_parent_carries_on,
}

/// Sends WQEs of every size on two endpoints in turn, with the adapter seeing each doorbell.
fn ring_doorbells(net: &mut Net<impl Iface>) {
    let links = [(); 2].map(|()| net.connect(A, B).0);
    let max = net.offered().max_am_short;
    for number in 0..60 {
        let op = Form::AmShort.of(8 + number * 29 % (max - 7));
        net.post(links[number % 3 % 2], op.numbered(number as u64));
        net.expect(B, [number as u64]);
    }
}

fn blueflame_bytes(net: &mut Net<impl Iface>, mode: BlueFlame) -> u64 {
    net.add_with(|nic| nic.blueflame = mode);
    net.add();
    ring_doorbells(net);
    net.bed.stats(A).blueflame_bytes
}

fn a_register_of_ones_own_gets_blueflame(net: &mut Net<impl Iface>) {
    assert!(blueflame_bytes(net, BlueFlame::Dedicated) > 60 * 64);
}

fn a_shared_register_gets_plain_doorbells(net: &mut Net<impl Iface>) {
    assert_eq!(blueflame_bytes(net, BlueFlame::Shared), 0);
}

fn an_adapter_without_blueflame_gets_plain_doorbells(net: &mut Net<impl Iface>) {
    assert_eq!(blueflame_bytes(net, BlueFlame::Absent), 0);
}

fn plain_doorbells_can_be_asked_for(net: &mut Net<impl Iface>) {
    net.settings.queues.doorbell = DoorbellMode::Plain;
    net.pair();
    ring_doorbells(net);
    assert!(!net.bed.is_stepped() || net.bed.stats(A).blueflame_bytes == 0);
}

fn interfaces_without_thread_domains_ring_from_two_threads(net: &mut Net<impl Iface>) {
    net.settings.queues.thread_domain = false;
    net.add();
    net.add();
    let device = net[A].device.clone();
    net.restart(B, device);
    let (there, back) = net.connect(A, B);
    let mut nodes = [A, B].map(|node| net.remove(node));
    std::thread::scope(|scope| {
        for (node, link) in nodes.iter_mut().zip([there, back]) {
            scope.spawn(move || {
                for op in (0..200).map(Op::am) {
                    node.log.ledger.send(&mut node.iface, link.id, op).unwrap();
                }
            });
        }
    });
    for (index, node) in nodes.into_iter().enumerate() {
        net.put_back(index, node);
    }
    net.expect(A, 0..200);
    net.expect(B, 0..200);
}

fn a_batch_rings_once(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    for _ in 0..10 {
        net.expect_working(link, B);
    }
    let before = net.bed.stats(A).doorbells;
    let mut sender = net.remove(A);
    sender.iface.batch(|iface| {
        for op in (0..4).map(Op::am) {
            sender.log.ledger.post(iface, link.id, op).unwrap();
            net.expect(B, []);
        }
    });
    net.expect(B, 0..4);
    assert_eq!(net.bed.stats(A).doorbells, before + 1);
    net.put_back(A, sender);
}

fn every_shape_crosses_the_end_of_the_ring(net: &mut Net<impl Iface>) {
    net.settings.queues.send_queue_len = 16;
    let (link, _) = net.pair();
    let (window, offered) = (net.window(B, 300), net.offered());
    let mut random = fastrand::Rng::with_seed(1);
    for form in net.transfers() {
        let most = form.limit(&offered).map_or(8, |limit| limit.1.min(300));
        for number in 0..40 {
            let len = [most, random.usize(8..=most)][number as usize % 2];
            let op = form.of(len).numbered(number).comparing(7);
            let before = pattern(7, len);
            window.write(0, &before).unwrap();
            let token = net.post(link, op.at(window.remote()));
            net.flush(link);
            if Form::AMS.contains(&form) {
                net.until("the message", |net| !net[B].log.messages.is_empty());
                assert_eq!(net[B].log.messages.pop().unwrap().data, op.payload());
            } else if Form::GETS.contains(&form) {
                assert_eq!(net.wait(A, token).bytes, before);
            } else if Form::PUTS.contains(&form) || form == Form::CompareSwap {
                net.expect_bytes(&window, 0, &op.payload());
            } else {
                net.expect_bytes(&window, 0, &(number + 7).to_ne_bytes());
            }
        }
    }
}

fn completion_queues_wrap_without_overrun(net: &mut Net<impl Iface>) {
    net.settings.queues.send_cq_len = 16;
    net.settings.queues.recv_queue_len = 15;
    net.settings.flow.enabled = false;
    let (link, _) = net.pair();
    for number in 0..500 {
        net.post(link, Form::AmZcopy.of(8).numbered(number));
    }
    net.expect(B, 0..500);
}

/// Runs `exercise` with each room for data in a CQE. It returns the node whose CQEs carry the data,
/// and how many of them should.
fn with_each_cqe_size<I: Iface>(
    net: &mut Net<I>,
    exercise: fn(&mut Net<I>, Link, usize, u64) -> (usize, u64),
) {
    for room in [0, 32, 64] {
        (
            net.settings.queues.inline_recv,
            net.settings.queues.inline_reply,
        ) = (room, room);
        let (a, b) = (net.add(), net.add());
        let (link, _) = net.connect(a, b);
        let (node, expected) = exercise(net, link, b, room as u64);
        assert!(!net.bed.is_stepped() || net.bed.stats(node).scattered_cqes == expected);
    }
}

fn messages_arrive_in_cqes_of_either_size(net: &mut Net<impl Iface>) {
    with_each_cqe_size(net, |net, link, peer, room| {
        for len in 8..=70 {
            net.post(link, Form::AmShort.of(len).numbered(len as u64));
        }
        net.expect(peer, 8..=70);
        // A DCT scatters only to the larger CQE. The header takes two bytes.
        let scatters = room == 64 || !net.offers(Needs::DC);
        (peer, room.saturating_sub(9) * u64::from(scatters))
    });
}

fn replies_arrive_in_cqes_of_either_size(net: &mut Net<impl Iface>) {
    with_each_cqe_size(net, |net, link, peer, room| {
        let window = net.window(peer, 65);
        window.write(0, &pattern(1, 65)).unwrap();
        for (form, len) in Form::GETS
            .into_iter()
            .flat_map(|form| (1..=65).map(move |len| (form, len)))
        {
            let got = net.call(link, form.of(len).at(window.remote())).bytes;
            assert_eq!(got, pattern(1, len), "{form:?}");
        }
        (link.node, 3 * room)
    });
}

fn stale_cqes_do_not_reach_the_next_owner_of_a_qp_number(net: &mut Net<impl Iface>) {
    net.settings.flow.window = 4;
    net.settings.impatient();
    net.pair();
    net.allow_failures = true;
    let mut numbers = Vec::new();
    for _ in 0..10 {
        // Unread at the close: error CQEs for its sends, and a request for a grant.
        let (old, old_back) = net.connect(A, B);
        numbers.push(net[A].iface.ep_address(old.id).unwrap()[..3].to_vec());
        net[A].paused = true;
        net.fill(old_back, Op::am(0));
        net.settle();
        net.fill(old, Form::AmZcopy);
        net.post(old, Form::Cancel);
        net.close(old);
        net.close(old_back);
        let (new, new_back) = net.connect(A, B);
        net[A].paused = false;
        net.expect(A, 0..4);
        assert_eq!(net.state(new_back).window, 4);
        net[B].log.messages.clear();
        net.expect_working(new, B);
        net.close(new);
        net.close(new_back);
        net.settle();
    }
    numbers.sort();
    numbers.dedup();
    assert!(numbers.len() < 10, "no QP number was reused");
}

fn a_closed_qp_gives_back_its_receive_buffers(net: &mut Net<impl Iface>) {
    net.settings.queues.recv_queue_len = 3;
    net.settings.impatient();
    net.pair();
    for _ in 0..10 {
        let (there, back) = net.connect(A, B);
        net[B].paused = true;
        for number in 0..3 {
            net.post(there, Form::AmBcopy.of(5000).numbered(number));
        }
        net.flush(there);
        net.close(there);
        net.close(back);
        net[B].paused = false;
        net.expect(B, 0..3);
    }
}

fn full_address_vectors_work(net: &mut Net<impl Iface>) {
    net.add_with(|nic| nic.compact_av = false);
    net.add();
    ring_doorbells(net);
}

fn the_mac_comes_from_the_kernel(net: &mut Net<impl Iface>) {
    net.add();
    // Nothing in its GIDs tells this address.
    net.add_with(|nic| nic.port.mac = [2, 0xaa, 0xbb, 0xcc, 0xdd, 0xee]);
    ring_doorbells(net);
    assert_eq!(net.bed.stats(B).dropped(DropReason::WrongMac), 0);
}

fn a_flushed_operation_that_ran_is_not_run_again(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let window = net.window(B, 8);
    net.bed
        .set_filter(|packet| match packet.header().op.is_response() {
            true => mlx5_emu::Verdict::Drop,
            false => mlx5_emu::Verdict::Pass,
        });
    let add = Form::FetchAdd.of(8).numbered(1).at(window.remote());
    let tokens = [(); 3].map(|()| net.post(link, add));
    net.failure(link);
    net.bed.heal();
    assert!(
        tokens
            .iter()
            .all(|&token| net.wait(A, token).result.is_err())
    );
    net.run_for(net.settings.patience());
    net.expect_bytes(&window, 0, &3u64.to_ne_bytes());
}

fn a_forked_child_gets_errors_and_the_parent_carries_on(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let peer = net[B].iface.address().clone();
    let to_ep = net.offers(Needs::TO_EP);
    let sent = net.fill(link, Form::AmZcopy.of(1000));
    // SAFETY: the child uses only what this thread owns, and the allocator, which glibc allows.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let mut node = net.remove(A);
        let errors = [
            node.iface.domain().alloc(8).err(),
            if to_ep {
                node.iface.create_ep().err()
            } else {
                node.iface.connect(&peer).err()
            },
        ];
        let refused = errors
            .iter()
            .all(|error| matches!(error, Some(SetupError::Forked(_))));
        drop((node, net.remove(B)));
        // SAFETY: it ends the child, with none of the parent's exit handlers.
        unsafe { libc::_exit(i32::from(!refused)) };
    }
    let mut status = -1;
    // SAFETY: `status` is valid for the call.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0, "the child's wait status");
    net.expect(B, 0..sent);
    net.expect_working(link, B);
}

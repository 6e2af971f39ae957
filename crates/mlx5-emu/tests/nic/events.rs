//! Completion events and asynchronous events, through their descriptors.

use std::os::fd::AsFd;

use mlx5_abi::Opcode;
use mlx5_abi::wqe::flags;
use mlx5_emu::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::rig::*;
use crate::wqe::*;

fn is_readable(fd: &impl AsFd) -> bool {
    let mut fds = [PollFd::new(fd, PollFlags::IN)];
    poll(&mut fds, Some(&Timespec::default())) == Ok(1)
}

/// Runs until idle, and counts the node's completion events.
fn wakeups(rig: &Rig, node: &Node) -> usize {
    rig.run();
    let was_readable = is_readable(&node.channel);
    let count = std::iter::from_fn(|| node.channel.pop()).count();
    assert_eq!(
        (was_readable, is_readable(&node.channel)),
        (count > 0, false)
    );
    count
}

#[test]
fn an_arm_gives_one_event_even_for_a_cqe_that_came_first() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    rig.a.sends.arm(0, false);
    assert_eq!(wakeups(&rig, &rig.a), 0);
    (0..2).for_each(|_| _ = sq.post(Wqe::new(Opcode::NOP)));
    assert_eq!(wakeups(&rig, &rig.a), 1);

    rig.a.sends.arm(0, false);
    assert_eq!(
        wakeups(&rig, &rig.a),
        0,
        "the sequence number is that of the last event"
    );
    rig.a.sends.arm(1, false);
    assert_eq!(wakeups(&rig, &rig.a), 1, "two CQEs are unread");
    rig.a.sends.drain();
    rig.a.sends.arm(2, false);
    assert_eq!(wakeups(&rig, &rig.a), 0);
}

#[test]
fn a_solicited_arm_waits_for_the_bit_or_a_failure() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    (0..3).for_each(|_| rig.b.receive(0, 1));
    rig.b.receives.arm(0, true);
    sq.post(Wqe::send(b"x"));
    assert_eq!(wakeups(&rig, &rig.b), 0);
    sq.post(Wqe::send(b"x").flags(flags::SOLICITED));
    assert_eq!(wakeups(&rig, &rig.b), 1);

    rig.b.receives.drain();
    rig.b.receives.arm(1, true);
    assert_eq!(wakeups(&rig, &rig.b), 0);
    sq.post(Wqe::send(b"too long"));
    assert_eq!(wakeups(&rig, &rig.b), 1);
}

#[test]
fn an_srq_tells_once_when_it_falls_below_its_limit() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    (0..4).for_each(|_| rig.b.receive(0, 1));
    rig.b.srq.arm(3).unwrap();
    let counts = [(); 4].map(|()| {
        sq.post(Wqe::send(b"x"));
        rig.run();
        rig.b.events().len()
    });
    assert_eq!(counts, [0, 1, 0, 0]);
}

#[test]
fn a_queues_events_go_to_its_context_and_the_ports_to_all() {
    let rig = Rig::new();
    let neighbour = Node::new(rig.a.nic());
    let (sq, _peer) = rig.rc();
    sq.qp.modify(QpState::Error, &QpChange::default()).unwrap();
    rig.a.nic().set_port_up(false);
    assert_eq!(
        rig.a.events(),
        [Event::LastWqeReached(sq.number()), Event::PortError]
    );
    assert_eq!(
        (neighbour.events(), rig.b.events()),
        (vec![Event::PortError], vec![])
    );
}

#[test]
fn destroying_a_queue_withdraws_its_events() {
    let rig = Rig::new();
    let (sq, _peer) = rig.rc();
    sq.qp.modify(QpState::Error, &QpChange::default()).unwrap();
    assert!(is_readable(rig.a.context.events()));
    drop(sq);
    assert!(!is_readable(rig.a.context.events()));
}

#[test]
fn held_cqes_and_events_come_out_in_order() {
    let mut rig = Rig::new();
    let (mut sq, _peer) = rig.rc();
    rig.a.nic().hold_cqes(true);
    rig.a.nic().hold_events(true);
    (0..2).for_each(|_| _ = sq.post(Wqe::new(Opcode::NOP)));
    rig.run();
    sq.qp.modify(QpState::Error, &QpChange::default()).unwrap();
    assert_eq!((rig.a.sends.drain(), rig.a.events()), (vec![], vec![]));
    rig.a.nic().hold_cqes(false);
    rig.a.nic().hold_events(false);
    assert!(
        rig.a
            .sends
            .drain()
            .iter()
            .map(|cqe| cqe.wqe_counter.get())
            .eq(0..2)
    );
    assert_eq!(rig.a.events(), [Event::LastWqeReached(sq.number())]);
}

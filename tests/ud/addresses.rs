//! A port whose tables change under an interface.

use mlx5_emu::LinkLayer;
use uct::{Cause, Sender};
use uct_tests::{A, B, Op};

use crate::{SECOND, dial, exchange, net, net_on, ud};

#[test]
fn old_and_new_endpoints_follow_a_gid_to_its_new_row_with_rare_progress_and_no_arm() {
    for connects_first in [false, true] {
        let mut net = net_on(LinkLayer::Roce, 2, ud!());
        let (pair, _) = net.pair();
        let mut links = vec![pair, dial(&mut net, A, B), dial(&mut net, B, A)];
        exchange(&mut net);
        net.bed.nic(A).change_port(|port| port.gids.rotate_right(7));
        if connects_first {
            links.push(dial(&mut net, A, B));
            exchange(&mut net);
        }
        for &link in &links {
            net.try_post(link, Op::am(0)).unwrap();
            net.try_post(link, uct_tests::Form::Flush).unwrap();
        }
        for _ in 0..12 {
            net.bed.fabric().advance(SECOND / 4);
            net.round();
        }
        for node in [A, B] {
            assert!(net[node].log.ledger.is_empty() && net[node].log.failures.is_empty());
        }
        assert_eq!(
            net[A].log.messages.len() + net[B].log.messages.len(),
            links.len()
        );
        // Packets that were sent before the event was read name the old row.
        assert!(net.bed.take_violations().is_empty() || !connects_first);
        net.audit();
    }
}

#[test]
fn a_zero_copy_message_that_names_the_old_row_is_sent_again() {
    let mut net = net_on(LinkLayer::Roce, 2, ud!());
    let (link, _) = net.pair();
    net.bed.nic(A).change_port(|port| port.gids.rotate_right(4));
    let done = net.call(link, uct_tests::Form::AmZcopy.of(1000));
    assert_eq!(done.result, Ok(()));
    net.expect(B, [0]);
    assert_ne!(net.bed.take_violations(), [], "no WQE named the old row");
    net.audit();
}

#[test]
fn a_lost_address_fails_every_endpoint_at_once_and_not_by_the_peers_fault() {
    let mut net = net(ud!());
    let (idle, _) = net.pair();
    let busy = dial(&mut net, A, B);
    net.bed.nic(A).change_port(|port| port.lid += 100);
    for link in [idle, busy] {
        let failure = net.failure(link);
        assert_eq!(failure.cause, Cause::AddressChanged);
        assert!(failure.detail.contains("open a new interface"), "{failure}");
    }
    assert!(net.bed.now() < SECOND);
    let error = net[A].iface.create_ep().unwrap_err().to_string();
    assert!(error.contains("address has changed"), "{error}");
}

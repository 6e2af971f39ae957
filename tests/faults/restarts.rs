//! Peers that come back on their old numbers, and ports that come back with other tables.

use std::time::Duration;

use uct::{Access, Address, Cause, Error, Iface};
use uct_tests::{A, B, Form, Needs, Net, Op};

uct_tests::cases! {
    an_old_endpoint_delivers_nothing_to_the_successor: STEPPED,
    an_old_endpoint_and_key_write_nothing_in_the_successor: PUT | STEPPED,
    an_old_check_finds_that_its_peer_is_gone: CHECK | STEPPED,
    a_peer_that_comes_back_with_another_mac_connects_at_once: ROCE | STEPPED,
    a_check_does_not_take_an_earlier_acknowledgement_for_its_own: CHECK | STEPPED,
    an_address_with_only_the_bytes_of_ucx_still_connects: DC,
    what_cannot_follow_a_moved_gid_fails_at_once_and_says_why: RELIABLE | ROCE | STEPPED,
    a_gid_that_comes_back_in_its_row_harms_nothing: ROCE | STEPPED,
    a_send_while_the_gid_is_absent_does_not_blame_the_adapter: DC | ROCE | STEPPED,
    a_new_lid_fails_every_endpoint: IB | STEPPED,
}

/// Restarts the host of [`B`], so that its QPs, DCTs and keys get the numbers that they had.
fn reboot_b(net: &mut Net<impl Iface>) {
    drop(net.remove(B));
    net.bed.nic(B).replace(|_| {}).unwrap();
    net.restart(B, net.bed.reopen(B).unwrap());
}

fn an_old_endpoint_delivers_nothing_to_the_successor(net: &mut Net<impl Iface>) {
    let (old, _) = net.pair();
    net.expect_working(old, B);
    reboot_b(net);
    let (new, _) = net.connect(A, B);
    net.expect_working(new, B);
    net.post(old, Op::am(1));
    let flush = net.post(old, Form::Flush);
    let cause = net.failure(old).cause;
    assert_eq!(net.wait(A, flush).result, Err(Error::Failed(cause)));
    assert!(
        cause == Cause::PeerRestarted || !net.offers(Needs::DC),
        "{cause:?}"
    );
    net.expect_working(new, B);
}

fn a_peer_that_comes_back_with_another_mac_connects_at_once(net: &mut Net<impl Iface>) {
    net.allow_failures = true;
    let (old, _) = net.pair();
    net.expect_working(old, B);
    drop(net.remove(B));
    let nic = net.bed.nic(B);
    nic.replace(|config| config.port.mac[0] ^= 0x10).unwrap();
    net.restart(B, net.bed.reopen(B).unwrap());
    let (there, back) = net.connect(A, B);
    net.expect_working(there, B);
    net.expect_working(back, A);
}

fn a_check_does_not_take_an_earlier_acknowledgement_for_its_own(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    net.expect_working(link, B);
    net.post(link, Op::am(0));
    net[A].paused = true;
    net.expect(B, [0]);
    drop(net.remove(B));
    net[A].paused = false;
    let check = net.post(link, Form::Check);
    assert!(net.wait(A, check).result.is_err());
    net.failure(link);
}

fn an_old_endpoint_and_key_write_nothing_in_the_successor(net: &mut Net<impl Iface>) {
    let (old, _) = net.pair();
    let mut memory = vec![0u8; 64];
    let start = memory.as_mut_ptr();
    // SAFETY: the memory outlives both registrations, and is not touched while they exist.
    let expose =
        |iface: &uct::Domain| unsafe { iface.register(start, 64, Access::REMOTE) }.unwrap();
    let remote = expose(net[B].iface.domain()).remote();
    reboot_b(net);
    let exposed = expose(net[B].iface.domain());
    assert_eq!(
        exposed.remote(),
        remote,
        "the key is not reused, so this shows nothing"
    );
    net.connect(A, B);
    let put = net.post(old, Form::PutZcopy.of(64).at(remote));
    assert!(net.wait(A, put).result.is_err());
    net.failure(old);
    drop(exposed);
    assert_eq!(memory, [0; 64]);
}

fn an_old_check_finds_that_its_peer_is_gone(net: &mut Net<impl Iface>) {
    let (old, _) = net.pair();
    reboot_b(net);
    net.connect(A, B);
    let check = net.post(old, Form::Check);
    assert_eq!(
        net.wait(A, check).result,
        Err(Error::Failed(net.failure(old).cause))
    );
}

/// Such an address is also what the first release packed.
fn an_address_with_only_the_bytes_of_ucx_still_connects(net: &mut Net<impl Iface>) {
    net.settings.flow.window = 8;
    net.pair();
    let whole = net[B].iface.address();
    let short = Address::new(whole.device(), &whole.iface()[..7]).unwrap();
    let id = net[A]
        .iface
        .connect(&Address::unpack(&short.pack()).unwrap())
        .unwrap();
    (0..30).for_each(|number| _ = net.post(uct_tests::Link { node: A, id }, Op::am(number)));
    net.expect(B, 0..30);
}

fn what_cannot_follow_a_moved_gid_fails_at_once_and_says_why(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    net.expect_working(link, B);
    net.bed.nic(A).change_port(|port| port.gids.rotate_right(4));
    let start = net.bed.now();
    let failure = net.failure(link);
    assert!(net.bed.now() - start < Duration::from_millis(1));
    assert_eq!(failure.cause, Cause::AddressChanged);
    assert!(failure.detail.contains("from index 3 to 7"), "{failure}");
    if net.offers(Needs::DC) {
        assert!(net.try_connect(A, B, 0).is_err());
        net.restart(A, net[A].device.clone());
    }
    let (there, back) = net.connect(A, B);
    net.expect_working(there, B);
    net.expect_working(back, A);
}

fn a_gid_that_comes_back_in_its_row_harms_nothing(net: &mut Net<impl Iface>) {
    let (there, back) = net.pair();
    let gids = net.bed.nic(A).config().port.gids;
    net.bed
        .nic(A)
        .change_port(|port| (port.active, port.gids) = (false, vec![None; gids.len()]));
    net.run_for(Duration::from_secs(2));
    net.bed
        .nic(A)
        .change_port(|port| (port.active, port.gids) = (true, gids));
    net.expect_working(there, B);
    net.expect_working(back, A);
}

fn a_send_while_the_gid_is_absent_does_not_blame_the_adapter(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let nic = net.bed.nic(A).clone();
    let gids = nic.config().port.gids;
    nic.change_port(|port| (port.active, port.gids) = (false, vec![None; gids.len()]));
    net.post(link, Op::am(0));
    assert_eq!(net.failure(link).cause, Cause::AddressChanged);
    assert_eq!(net.bed.take_violations().len(), 1);
    nic.change_port(|port| (port.active, port.gids) = (true, gids));
    let (link, _) = net.connect(A, B);
    net.expect_working(link, B);
}

fn a_new_lid_fails_every_endpoint(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    net.bed.nic(A).change_port(|port| port.lid += 100);
    assert_eq!(net.failure(link).cause, Cause::AddressChanged);
}

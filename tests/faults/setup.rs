//! Opening and connecting, on adapters that are short of something or oddly configured.

use mlx5_emu::{NicConfig, Usage, Verdict, packet::Network};
use uct::{Iface, SetupError};
use uct_tests::{A, B, Net, Op};

uct_tests::cases! {
    whichever_call_of_opening_fails_nothing_is_left: STEPPED,
    whichever_call_of_connecting_fails_a_retry_works: STEPPED,
    a_low_memlock_limit_is_named_with_its_value: STEPPED,
    running_out_of_keys_is_not_blamed_on_memlock: STEPPED,
    running_out_of_qps_spares_the_endpoints_that_exist: RC | STEPPED,
    the_routable_gid_is_chosen_from_a_table_with_holes: ROCE | STEPPED,
    a_chosen_gid_is_used_and_shown_in_errors: ROCE | STEPPED,
    partitions_connect_unless_both_members_are_limited: IB | STEPPED,
    roce_ignores_the_partition_setting: ROCE | STEPPED,
}

fn whichever_call_of_opening_fails_nothing_is_left(net: &mut Net<impl Iface>) {
    net.settings.queues.recv_queue_len = 15;
    for successes in 0.. {
        net.bed.nic(A).fail_call_after(Some(successes));
        let opened = net
            .bed
            .reopen(A)
            .and_then(|device| net.open(&device))
            .map(drop);
        let is_past_the_last = net.bed.nic(A).fail_call_after(None).is_some();
        assert_eq!(net.bed.nic(A).usage(), Usage::default(), "{opened:?}");
        if is_past_the_last {
            return assert!(opened.is_ok() && successes > 5, "{opened:?}");
        }
    }
}

fn whichever_call_of_connecting_fails_a_retry_works(net: &mut Net<impl Iface>) {
    net.add();
    net.add();
    for successes in 0.. {
        net.bed.nic(A).fail_call_after(Some(successes));
        let first_try = net.try_connect(A, B, 0);
        let is_past_the_last = net.bed.nic(A).fail_call_after(None).is_some();
        let (link, _) = first_try.unwrap_or_else(|_| net.connect(A, B));
        net.expect_working(link, B);
        if is_past_the_last {
            break;
        }
    }
}

fn a_low_memlock_limit_is_named_with_its_value(net: &mut Net<impl Iface>) {
    net.add();
    let needed = net.bed.nic(A).usage().pinned;
    drop(net.remove(A));
    for limit in (1..=14).map(|shift| needed >> shift).chain([needed - 1]) {
        net.bed
            .nic(A)
            .change_limits(|limits| limits.memlock = limit);
        let error = net
            .bed
            .reopen(A)
            .and_then(|device| net.open(&device))
            .err()
            .unwrap();
        let text = error.to_string();
        assert!(matches!(error, SetupError::MemlockLimit { .. }), "{text}");
        assert!(
            text.contains(&format!("{limit} bytes")) && text.contains("ulimit -l"),
            "{text}"
        );
        assert_eq!(net.bed.nic(A).usage(), Usage::default());
    }
}

fn running_out_of_keys_is_not_blamed_on_memlock(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let buf = net[A].iface.domain().alloc(8).unwrap();
    let keys = net.bed.nic(A).usage().keys;
    net.bed.nic(A).change_limits(|limits| limits.keys = keys);
    let error = net[A].iface.domain().alloc(8).unwrap_err();
    assert!(matches!(error, SetupError::Exhausted { .. }), "{error}");
    net.expect_working(link, B);
    drop(buf);
    net[A].iface.domain().alloc(8).unwrap();
}

fn running_out_of_qps_spares_the_endpoints_that_exist(net: &mut Net<impl Iface>) {
    let (link, _) = net.pair();
    let spare = net[A].iface.create_ep().unwrap();
    net.bed.nic(A).change_limits(|limits| limits.qps = 2);
    let error = net[A].iface.create_ep().unwrap_err();
    assert!(matches!(error, SetupError::Exhausted { .. }), "{error}");
    net.expect_working(link, B);
    net[A].iface.close(spare);
    let (link, _) = net.connect(A, B);
    net.expect_working(link, B);
}

/// Rows 1 and 2 are link-local, and row 6 is IPv4 on RoCE v2.
fn scatter_gids(nic: &mut NicConfig) {
    let old = std::mem::replace(&mut nic.port.gids, vec![None; 8]);
    (nic.port.gids[1], nic.port.gids[2], nic.port.gids[6]) = (old[0], old[1], old[3]);
}

fn route_only_ipv4(net: &mut Net<impl Iface>) {
    net.bed.set_filter(|packet| {
        let route = &packet.header().route;
        let is_ipv4 = std::net::Ipv6Addr::from(route.sgid)
            .to_ipv4_mapped()
            .is_some();
        if route.network == Network::RoceV2 && is_ipv4 {
            Verdict::Pass
        } else {
            Verdict::Drop
        }
    });
}

fn the_routable_gid_is_chosen_from_a_table_with_holes(net: &mut Net<impl Iface>) {
    net.add_with(scatter_gids);
    net.add_with(scatter_gids);
    route_only_ipv4(net);
    let (link, _) = net.connect(A, B);
    net.expect_working(link, B);
}

fn a_chosen_gid_is_used_and_shown_in_errors(net: &mut Net<impl Iface>) {
    net.settings.port.gid_index = Some(2);
    net.add_with(scatter_gids);
    net.add_with(scatter_gids);
    let (link, _) = net.connect(A, B);
    net.expect_working(link, B);
    route_only_ipv4(net);
    net.post(link, Op::am(0));
    let gid = net.bed.nic(A).config().port.gid(2).unwrap().gid;
    let text = net.failure(link).to_string();
    assert!(text.contains(&format!("{gid} (index 2)")), "{text}");

    net.settings.port.gid_index = Some(3);
    let error = net.open(&net[A].device).err().unwrap().to_string();
    assert!(
        error.contains('3') && error.contains(&gid.to_string()),
        "{error}"
    );
}

fn partitions_connect_unless_both_members_are_limited(net: &mut Net<impl Iface>) {
    let tables: [([&[u16]; 2], bool); 5] = [
        ([&[0, 0x8005], &[0x8005]], true),
        ([&[0x0005], &[0, 0, 0x8005]], true),
        ([&[0x7fff, 0x8005], &[0x8005]], true),
        ([&[0x0005], &[0x0005]], false),
        ([&[0x8005], &[0x8006]], false),
    ];
    for (pair, connects) in tables {
        let [a, b] = pair.map(|table| net.add_with(|nic| nic.port.pkeys = table.into()));
        let peer = net[b].iface.address().clone();
        assert_eq!(
            net[a].iface.check_reachable(&peer).is_ok(),
            connects,
            "{pair:x?}"
        );
        match net.try_connect(a, b, 0) {
            Ok((there, back)) if connects => {
                net.expect_working(there, b);
                net.expect_working(back, a);
            }
            Err(SetupError::Unreachable(_)) if !connects => {
                assert_eq!(net.bed.stats(a).packets_sent(), 0)
            }
            other => panic!("{pair:x?}: {other:?}"),
        }
    }
}

fn roce_ignores_the_partition_setting(net: &mut Net<impl Iface>) {
    net.settings.port.pkey = Some(5);
    let (link, _) = net.pair();
    net.expect_working(link, B);
}

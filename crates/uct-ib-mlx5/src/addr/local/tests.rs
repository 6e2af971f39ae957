use proptest::prelude::*;

use super::RoceVersion::{V1, V2};
use super::*;
use crate::addr::PortState;

fn open(info: PortInfo, adjust: impl FnOnce(&mut PortConfig)) -> Result<LocalPort, PortError> {
    let mut config = PortConfig::default();
    adjust(&mut config);
    LocalPort::new(info, &config, |_| true)
}

fn plain(info: PortInfo) -> LocalPort {
    open(info, |_| ()).unwrap()
}

fn ib(lid: u16) -> PortInfo {
    PortInfo::infiniband(lid, LINK_LOCAL)
}

fn roce(ip: &str, version: RoceVersion) -> PortInfo {
    PortInfo::roce(&[(3, ip, version)])
}

fn path(from: PortInfo, to: PortInfo) -> Result<PathAttr, Unreachable> {
    plain(from).path_to(plain(to).address(), 0)
}

#[test]
fn a_path_within_a_subnet_has_no_grh() {
    let expected = PathAttr {
        port: 1,
        dlid: 7,
        src_path_bits: 0,
        service_level: 0,
        mtu: Mtu::B4096,
        route: None,
    };
    assert_eq!(path(ib(1), ib(7)), Ok(expected));
}

#[test]
fn a_port_that_is_not_active_says_what_to_check() {
    let message = |state| {
        open(PortInfo { state, ..ib(1) }, |_| ())
            .unwrap_err()
            .to_string()
    };
    assert!(message(PortState::Down).contains("cable"));
    assert!(message(PortState::Initializing).contains("subnet manager"));
}

#[test]
fn settings_beyond_the_port_name_its_limit() {
    let too_large = |setting, value, max| PortError::TooLarge {
        setting,
        value,
        max,
    };
    let ethernet = || roce("192.0.2.1", V2);
    assert_eq!(
        open(ib(1), |c| c.service_level = 16).unwrap_err(),
        too_large("service_level", 16, 15)
    );
    assert_eq!(
        open(ethernet(), |c| c.service_level = 8).unwrap_err(),
        too_large("service_level", 8, 7)
    );
    assert_eq!(
        open(ethernet(), |c| c.path_mtu = Some(Mtu::B2048)).unwrap_err(),
        too_large("path_mtu", 2048, 1024)
    );
    assert_eq!(
        open(ib(1), |c| c.path_bits = vec![2, 1]).unwrap_err(),
        too_large("path_bits", 1, 0)
    );
}

#[test]
fn both_ends_agree_on_the_lower_mtu() {
    let with = |mtu| PortInfo { mtu, ..ib(1) };
    for (a, b) in [(Mtu::B1024, Mtu::B2048), (Mtu::B1024, Mtu::B4096)] {
        assert_eq!(path(with(a), with(b)).unwrap().mtu, a);
        assert_eq!(path(with(b), with(a)).unwrap().mtu, a);
    }
}

#[test]
fn paths_cycle_through_the_bits_that_the_lmc_allows() {
    let local = open(PortInfo { lmc: 2, ..ib(4) }, |c| {
        c.path_bits = vec![1, 3, 4]
    })
    .unwrap();
    let paths = [0, 1, 2].map(|index| local.path_to(plain(ib(8)).address(), index).unwrap());
    assert_eq!(
        paths.map(|path| (path.dlid, path.src_path_bits)),
        [(9, 1), (11, 3), (9, 1)]
    );
}

#[test]
fn a_partition_needs_one_full_member() {
    let member = |pkey| PortInfo {
        pkeys: vec![0, pkey],
        ..ib(1)
    };
    assert!(path(member(0x0002), member(0x8002)).is_ok());
    assert!(path(member(0x8002), member(0x0002)).is_ok());
    assert_eq!(
        path(member(2), member(2)),
        Err(Unreachable::LimitedMembers { pkey: 2 })
    );
    let expected = Unreachable::Partition {
        local: 0x8002,
        peer: 0xffff,
    };
    assert_eq!(path(member(0x8002), ib(2)), Err(expected));
    assert_eq!(plain(member(2)).pkey_index(), 1);
}

#[test]
fn a_port_that_needs_a_grh_needs_the_peers_gid() {
    let virtual_function = |lid| PortInfo {
        grh_required: true,
        ..ib(lid)
    };
    let route = path(virtual_function(1), virtual_function(2))
        .unwrap()
        .route
        .unwrap();
    assert_eq!(
        (route.dgid, route.hop_limit, route.traffic_class),
        (Gid::new(LINK_LOCAL, 2), 255, 0)
    );
    assert_eq!(path(virtual_function(1), ib(2)), Err(Unreachable::NoGid));
}

#[test]
fn subnets_are_crossed_only_by_floating_lids() {
    let on = PortInfo::infiniband;
    let across = path(on(1, 0xfec0_0000_0a00_0001), on(2, 0xfec0_0000_0b00_0002)).unwrap();
    assert_eq!((across.dlid, across.route.is_some()), (0x0b00, true));
    let within = path(on(1, 0xfec0_0000_0a00_0001), on(2, 0xfec0_0000_0b00_0001)).unwrap();
    assert_eq!(within.dlid, 2);
    let refused = path(on(1, 0xfec0_0000_0a00_0001), on(2, 0xfec0_0000_0000_0002));
    assert!(
        matches!(refused, Err(Unreachable::Subnet { .. })),
        "{refused:?}"
    );
}

#[test]
fn a_multicast_or_unassigned_lid_is_refused() {
    for lid in [0, 0xc000, 0xffff] {
        assert_eq!(path(ib(1), ib(lid)), Err(Unreachable::NoLid { lid }));
    }
}

#[test]
fn roce_paths_are_routed_and_differ_in_their_entropy() {
    let local = open(roce("192.0.2.1", V2), |c| c.roce_path_factor = 3).unwrap();
    let peer = plain(roce("192.0.2.2", V2));
    let path = local.path_to(peer.address(), 2).unwrap();
    let route = Route {
        dgid: peer.gid().gid,
        sgid_index: 3,
        flow_label: 0xf_fff9,
        hop_limit: 255,
        traffic_class: 106,
    };
    assert_eq!(
        (path.dlid, path.mtu, path.route),
        (0xc006, Mtu::B1024, Some(route))
    );

    let told = DeviceAddress {
        gid_index: Some(5),
        ..*peer.address()
    };
    assert_eq!(
        local.path_to(&told, 0).unwrap().route.unwrap().sgid_index,
        5
    );
}

#[test]
fn the_traffic_class_is_the_users_then_the_ports() {
    let class = |user| {
        let info = PortInfo {
            traffic_class: Some(40),
            ..roce("192.0.2.1", V2)
        };
        open(info, |c| c.traffic_class = user)
            .unwrap()
            .loopback_path()
            .route
            .unwrap()
            .traffic_class
    };
    assert_eq!([class(Some(0)), class(None)], [0, 40]);
}

#[test]
fn roce_peers_must_be_of_one_kind_and_the_error_shows_both_gids() {
    let message = path(roce("192.0.2.1", V2), roce("2001:db8::2", V2))
        .unwrap_err()
        .to_string();
    assert!(
        message.contains("GID 3 = ::ffff:192.0.2.1") && message.contains("2001:db8::2"),
        "{message}"
    );
    assert!(path(roce("192.0.2.1", V2), roce("192.0.2.2", V1)).is_err());
    assert!(path(roce("192.0.2.1", V1), roce("fe80::2", V1)).is_ok());
    assert!(path(roce("192.0.2.1", V2), roce("fe80::2", RoceVersion::Any)).is_ok());
    let expected = Unreachable::LinkLayer {
        local: LinkLayer::Roce,
        peer: LinkLayer::InfiniBand,
    };
    assert_eq!(path(roce("192.0.2.1", V2), ib(1)), Err(expected));
}

#[test]
fn a_prefix_length_confines_roce_to_an_ip_subnet() {
    let reaches = |len, ip| {
        let local = open(roce("192.0.2.1", V2), |c| c.roce_prefix_len = Some(len)).unwrap();
        local.reaches(plain(roce(ip, V2)).address()).is_ok()
    };
    assert!(reaches(24, "192.0.2.200") && !reaches(25, "192.0.2.200"));
    assert!(reaches(255, "192.0.2.1") && reaches(0, "10.0.0.1"));
}

proptest! {
    #[test]
    fn a_roce_path_is_routed_whatever_the_peer_sent(bytes: [u8; 24], index: u8, factor: u16) {
        let local = open(roce("192.0.2.1", V2), |c| c.roce_path_factor = factor).unwrap();
        if let Ok(peer) = DeviceAddress::unpack(&bytes) {
            prop_assert!(plain(ib(1)).path_to(&peer, index).is_err() || peer.link_layer() == LinkLayer::InfiniBand);
            if let Ok(path) = local.path_to(&peer, index) {
                prop_assert!((1..=FLOW_LABEL_MASK).contains(&path.route.unwrap().flow_label));
            }
        }
    }
}

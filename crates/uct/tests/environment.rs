//! Reading UCX's variables. `cargo xtask interop settings` compares the result with UCX's own.

use std::time::Duration;

use uct::{Environment, Mtu, Transport};

fn read(vars: &[(&str, &str)]) -> Environment {
    Environment::from_vars(vars.iter().copied()).unwrap()
}

fn values(environment: &Environment) -> Vec<(String, String)> {
    let settings = environment.settings().iter();
    settings
        .map(|setting| (setting.name.clone(), setting.value.clone()))
        .collect()
}

#[test]
fn the_longest_prefix_wins_and_dc_inherits_from_rc() {
    let environment = read(&[
        ("UCX_IB_SL", "1"),
        ("UCX_RC_SL", "2"),
        ("UCX_RC_MLX5_SL", "3"),
        ("UCX_IB_GID_INDEX", "5"),
    ]);
    let config = environment.config();
    assert_eq!(
        (config.rc.port.service_level, config.dc.port.service_level),
        (3, 2)
    );
    assert_eq!(
        (config.rc.port.gid_index, config.dc.port.gid_index),
        (Some(5), Some(5))
    );
    let setting = environment
        .settings()
        .iter()
        .find(|s| s.name == "UCX_DC_MLX5_SL");
    assert_eq!(setting.unwrap().origin.as_deref(), Some("UCX_RC_SL"));
    assert!(environment.ignored().is_empty());
}

#[test]
fn values_work_as_sites_write_them() {
    let environment = read(&[
        ("UCX_RC_SEG_SIZE", " 16 KB\r"),
        ("UCX_RC_TIMEOUT", "1000000.00US"),
        ("UCX_RC_RNR_TIMEOUT", "0.5"),
        ("UCX_RC_RETRY_COUNT", "INF"),
        ("UCX_RC_FC_ENABLE", "No"),
        ("UCX_RC_RX_INLINE", "20"),
        ("UCX_RC_TX_NUM_GET_BYTES", "1m"),
        ("UCX_DC_FC_HARD_REQ_TIMEOUT", "1m"),
        ("UCX_IB_IS_GLOBAL", "Try"),
        ("UCX_IB_PKEY", "0X8001"),
        ("UCX_IB_PATH_MTU", "2048"),
        ("UCX_IB_TRAFFIC_CLASS", "Auto"),
        ("UCX_IB_LID_PATH_BITS", "0, 2-4"),
        ("UCX_IB_HOP_LIMIT", ""),
    ]);
    let uct::Config { rc, dc, .. } = environment.config();
    assert_eq!((rc.queues.segment_size, rc.queues.inline_recv), (16384, 32));
    assert_eq!(
        (rc.queues.max_get_bytes, dc.request_timeout.as_secs()),
        (1 << 20, 60)
    );
    assert_eq!(rc.retry.timeout, Duration::from_secs(1));
    assert_eq!(rc.retry.rnr_timeout, Duration::from_millis(500));
    assert_eq!(
        (rc.retry.retries, rc.flow_control.enabled, rc.port.global),
        (7, false, true)
    );
    assert_eq!(
        (rc.port.pkey, rc.port.path_mtu),
        (Some(0x8001), Some(Mtu::B2048))
    );
    assert_eq!((rc.port.traffic_class, rc.port.hop_limit), (None, 255));
    assert_eq!(rc.port.path_bits, [0, 2, 3, 4]);

    let again = Environment::from_vars(values(&environment)).unwrap();
    assert_eq!(
        format!("{:?}", again.config()),
        format!("{:?}", environment.config())
    );
}

#[test]
fn what_is_shown_loads_again_as_the_same() {
    let unbounded = [
        ("UCX_RC_TIMEOUT", "inf"),
        ("UCX_NET_DEVICES", "^mlx5_[1-2]"),
    ];
    for environment in [read(&[]), read(&unbounded)] {
        let again = Environment::from_vars(values(&environment)).unwrap();
        assert_eq!(
            format!("{:?}", again.config()),
            format!("{:?}", environment.config())
        );
        assert_eq!(values(&again), values(&environment));
        assert!(again.ignored().is_empty());
    }
}

#[test]
fn a_bad_value_names_its_variable_and_what_that_accepts() {
    for setting in read(&[]).settings() {
        let error = Environment::from_vars([(&setting.name, "what?")]).unwrap_err();
        assert_eq!(
            (&error.name, &error.accepts),
            (&setting.name, &setting.accepts)
        );
    }
    for (name, value, accepts) in [
        ("UCX_IB_SL", "16", "0 to 15"),
        ("UCX_IB_SL", "1.5", "0 to 15"),
        ("UCX_IB_GID_INDEX", "-1", "auto"),
        ("UCX_IB_PKEY", "8001", "0x"),
        ("UCX_RC_TIMEOUT", "-1s", "1ms"),
        ("UCX_RC_TIMEOUT", "nan", "1ms"),
        ("UCX_RC_TIMEOUT", "1,5s", "1ms"),
        ("UCX_IB_LID_PATH_BITS", "3-1", "0,2-3"),
        ("UCX_TLS", "rc dc", "a list"),
        ("UCX_TLS", "rc,^dc", "leave out"),
        ("UCX_NET_DEVICES", "mlx5_[0-4000000000]", "a list"),
    ] {
        let message = Environment::from_vars([(name, value)])
            .unwrap_err()
            .to_string();
        assert!(
            [name, value, accepts]
                .iter()
                .all(|part| message.contains(part)),
            "{message}"
        );
    }
}

#[test]
fn variables_without_effect_are_listed() {
    let names = [
        "UCX_IB_TIMEOUT",
        "UCX_RC_MLX5_MAX_NUM_EPS",
        "UCX_RC_VERBS_SL",
        "ucx_ib_sl",
    ];
    let environment =
        Environment::from_vars(names.into_iter().chain(["HOME"]).map(|name| (name, "1"))).unwrap();
    assert_eq!(environment.ignored(), names);
    assert_eq!(values(&environment), values(&read(&[])));
}

#[test]
fn ucx_tls_selects_as_in_ucx() {
    let allows = |list, transport| read(&[("UCX_TLS", list)]).transports().contains(&transport);
    for list in [
        "ALL",
        "ib",
        "rc",
        "sm, RC_X,",
        "\\rc_mlx5",
        "^dc,tcp",
        "^rc_v",
    ] {
        assert!(allows(list, Transport::Rc), "{list}");
    }
    for list in [
        "dc", "rc_v", "rc_verbs", "\\rc", "rc:aux", "^ib", "^rc", "tcp,self",
    ] {
        assert!(!allows(list, Transport::Rc), "{list}");
    }
}

#[test]
fn ucx_net_devices_selects_as_in_ucx() {
    let allows = |list| read(&[("UCX_NET_DEVICES", list)]).allows_device("mlx5_1:1");
    for list in [
        "all",
        "mlx5_1",
        "eth0,MLX5_1:1",
        "mlx5_[0-3]:1",
        "^mlx5_0",
        "^mlx5_1:2",
    ] {
        assert!(allows(list), "{list}");
    }
    for list in ["mlx5_10", "mlx5_1:2", "mlx5_[2-3]", "^mlx5_1"] {
        assert!(!allows(list), "{list}");
    }
}

#[cfg(feature = "emu")]
#[test]
fn the_first_listed_device_that_opens_is_used() {
    let environment = read(&[("UCX_NET_DEVICES", "eth99,emu_2:1,emu_1:1")]);
    assert_eq!(environment.open_device().unwrap().name(), "emu_2:1");
}

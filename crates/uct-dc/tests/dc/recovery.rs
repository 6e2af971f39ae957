//! Faults on a DCI: who hears of them, and how the DCI comes back.

use std::sync::atomic::Ordering;
use std::time::Duration;

use uct_api::{Atomic, Cause, Ep, EpId, Error, Sender};
use uct_dc::DciPolicy;

use crate::cluster::{Cluster, MINUTE, config};

const SHARING: [DciPolicy; 2] = [DciPolicy::Rand, DciPolicy::HwDcs];

fn failed(cause: Cause) -> Result<(), Error> {
    Err(Error::Failed(cause))
}

/// Node 0 with one DCI, an endpoint to node 1, which is dead, and one to node 2.
fn with_a_dead_peer(policy: DciPolicy) -> (Cluster, EpId, EpId) {
    let mut cluster = Cluster::new(3, &config(policy, 1));
    let [dead, live] = [1, 2].map(|peer| cluster.connect(0, peer));
    cluster.kill(1);
    (cluster, dead, live)
}

#[test]
fn an_endpoint_that_only_waited_for_the_dci_is_untouched() {
    for policy in [DciPolicy::Dcs, DciPolicy::DcsQuota, DciPolicy::DcsHybrid] {
        let (mut cluster, dead, live) = with_a_dead_peer(policy);
        cluster.nodes[0].flood(dead);
        cluster.nodes[0].queue(live, 300);
        cluster.run_for(MINUTE);
        let log = &cluster.nodes[0].log;
        assert_eq!(log.causes(), [(dead, Cause::PeerUnreachable)], "{policy}");
        assert!(
            log.failures[0].1.path.contains("at LID 2"),
            "{:?}",
            log.failures
        );
        assert_eq!(cluster.nodes[2].log.received_from(live), 300);
        cluster.assert_at_rest();
    }
}

#[test]
fn on_a_shared_dci_only_the_guilty_gets_the_peer_error() {
    for policy in SHARING {
        let (mut cluster, dead, before) = with_a_dead_peer(policy);
        let [behind, waiting] = [(); 2].map(|()| cluster.connect(0, 2));
        let window = cluster.nodes[2].iface.domain().window(8).unwrap();
        let node = &mut cluster.nodes[0];
        for (token, ep) in (0..).zip([before, dead, behind]) {
            let mut ep = node.iface.ep(ep).unwrap();
            ep.fetch_atomic(Atomic::Add64(1 << (8 * token)), window.remote(), token)
                .unwrap();
        }
        node.iface.ep(before).unwrap().flush(3).unwrap();
        node.flood(dead);
        node.queue(waiting, 10);
        cluster.settle();
        assert_eq!(
            cluster.nodes[0].log.done,
            [(0, Ok(())), (3, Ok(()))],
            "{policy}"
        );
        cluster.run_for(MINUTE);

        let log = &cluster.nodes[0].log;
        let (guilty, innocent) = (Cause::PeerUnreachable, Cause::Interrupted);
        assert_eq!(
            log.causes(),
            [(dead, guilty), (behind, innocent)],
            "{policy}"
        );
        assert_eq!(log.done[2..], [(1, failed(guilty)), (2, failed(innocent))]);
        let word = window.words()[0].load(Ordering::Relaxed);
        assert!(
            [1, 0x1_0001].contains(&word),
            "an atomic ran twice: {word:#x}"
        );
        assert_eq!(cluster.nodes[2].log.received_from(waiting), 10);
        cluster.nodes[0].send(before).unwrap();
        cluster.settle();
        assert_eq!(cluster.nodes[2].log.received_from(before), 1);
        cluster.assert_at_rest();
    }
}

#[test]
fn a_dci_that_cannot_be_reconnected_is_replaced() {
    for (&policy, call) in DciPolicy::ALL
        .iter()
        .flat_map(|policy| (0..3).map(move |n| (policy, n)))
    {
        let (mut cluster, dead, live) = with_a_dead_peer(policy);
        cluster.nodes[0].send(dead).unwrap();
        cluster.fabric.nics()[0].fail_call_after(Some(call));
        cluster.run_for(MINUTE);
        assert_eq!(cluster.fabric.nics()[0].fail_call_after(None), None);
        assert_eq!(cluster.nodes[0].pool().created, 1);
        cluster.nodes[0].queue(live, 10);
        cluster.settle();
        assert_eq!(
            cluster.nodes[2].log.received_from(live),
            10,
            "{policy} {call}"
        );
        cluster.assert_at_rest();
    }
}

#[test]
fn with_no_dci_to_be_had_senders_fail_and_the_pool_comes_back_later() {
    for policy in [DciPolicy::DcsQuota, DciPolicy::Rand] {
        let (mut cluster, dead, live) = with_a_dead_peer(policy);
        let later = cluster.connect(0, 2);
        cluster.nodes[0].flood(dead);
        cluster.nodes[0].queue(live, 2);
        let nic = cluster.fabric.nics()[0].clone();
        let qps = nic.config().limits.qps;
        nic.change_limits(|limits| limits.qps = 1);
        nic.fail_call_after(Some(2));
        cluster.run_for(MINUTE);
        let log = &cluster.nodes[0].log;
        assert_eq!(
            log.causes(),
            [(dead, Cause::PeerUnreachable), (live, Cause::Adapter)]
        );
        assert!(log.failures[1].1.detail.contains("no DCI is left"));
        assert_eq!(log.lost_turns, 2);
        nic.change_limits(|limits| limits.qps = qps);
        cluster.nodes[0].send(later).unwrap();
        cluster.settle();
        assert_eq!(cluster.nodes[2].log.received_from(later), 1, "{policy}");
        cluster.assert_at_rest();
    }
}

#[test]
fn a_check_needs_no_dci_of_the_pool_and_blames_only_its_endpoint() {
    let (mut cluster, dead, live) = with_a_dead_peer(DciPolicy::DcsQuota);
    let holder = cluster.connect(0, 1);
    let node = &mut cluster.nodes[0];
    node.flood(holder);
    for (token, ep) in (0..).zip([live, dead, live]) {
        node.iface.ep(ep).unwrap().check(token).unwrap();
    }
    cluster.settle();
    assert_eq!(cluster.nodes[0].log.done, [(0, Ok(()))]);
    cluster.run_for(MINUTE);
    cluster.nodes[0].iface.ep(live).unwrap().check(3).unwrap();
    cluster.settle();
    let log = &cluster.nodes[0].log;
    let (guilty, innocent) = (failed(Cause::PeerUnreachable), failed(Cause::Interrupted));
    assert_eq!(log.done[1..], [(1, guilty), (2, innocent), (3, Ok(()))]);
    assert!(log.failures.len() == 2 && log.failures.iter().all(|(ep, _)| *ep != live));
    cluster.assert_at_rest();
}

#[test]
fn checks_find_many_dead_peers_at_once() {
    let (mut cluster, first, live) = with_a_dead_peer(DciPolicy::DcsQuota);
    let mut unanswered: Vec<_> = (0..40).map(|_| cluster.connect(0, 1)).collect();
    unanswered.extend([first, live]);
    for _ in 0..2 {
        let node = &mut cluster.nodes[0];
        node.log.done.clear();
        for &ep in &unanswered {
            node.iface.ep(ep).unwrap().check(0).unwrap();
        }
        cluster.run_for(Duration::from_secs(10));
        let failures = cluster.nodes[0].log.causes();
        unanswered.retain(|&ep| !failures.contains(&(ep, Cause::PeerUnreachable)));
    }
    assert_eq!(unanswered, [live]);
    assert!(cluster.nodes[0].log.done.contains(&(0, Ok(()))));
    cluster.assert_at_rest();
}

#[test]
fn cancel_does_not_wait_for_the_peer() {
    for &policy in DciPolicy::ALL {
        let (mut cluster, dead, live) = with_a_dead_peer(policy);
        let node = &mut cluster.nodes[0];
        (0..3).for_each(|_| node.send(dead).unwrap());
        let mut ep = node.iface.ep(dead).unwrap();
        ep.check(0).unwrap();
        ep.flush(1).unwrap();
        ep.cancel(2).unwrap();
        node.iface.close(dead);
        node.queue(live, 1);
        cluster.settle();
        let log = &cluster.nodes[0].log;
        let canceled = failed(Cause::Canceled);
        assert_eq!(
            log.done,
            [(0, canceled), (1, canceled), (2, Ok(()))],
            "{policy}"
        );
        assert_eq!(cluster.nodes[2].log.received_from(live), 1);
        cluster.run_for(MINUTE);
        assert_eq!(cluster.nodes[0].log.causes(), []);
        cluster.assert_at_rest();
    }
}

#[test]
fn cancel_spares_those_who_share_the_dci_if_its_work_ends_soon() {
    for policy in SHARING {
        let mut cluster = Cluster::new(2, &config(policy, 1));
        let [canceled, other] = [(); 2].map(|()| cluster.connect(0, 1));
        let node = &mut cluster.nodes[0];
        for ep in [canceled, other] {
            node.send(ep).unwrap();
        }
        node.iface.ep(canceled).unwrap().cancel(0).unwrap();
        cluster.run_for(MINUTE);
        assert_eq!(cluster.nodes[0].log.done, [(0, Ok(()))]);
        assert_eq!(cluster.nodes[0].log.causes(), [], "{policy}");
        assert_eq!(cluster.nodes[1].log.received_from(other), 1);
        cluster.assert_at_rest();
    }
}

#[test]
fn cancel_stops_a_shared_dci_after_one_retry_timeout() {
    for policy in SHARING {
        let (mut cluster, dead, live) = with_a_dead_peer(policy);
        let node = &mut cluster.nodes[0];
        for ep in [dead, live] {
            node.send(ep).unwrap();
        }
        node.iface.ep(dead).unwrap().cancel(0).unwrap();
        cluster.run_for(Duration::from_millis(900));
        assert_eq!(cluster.nodes[0].log.done, []);
        cluster.run_for(Duration::from_millis(200));
        assert_eq!(cluster.nodes[0].log.done, [(0, Ok(()))], "{policy}");
        assert_eq!(cluster.nodes[0].log.causes(), [(live, Cause::Interrupted)]);
        cluster.assert_at_rest();
    }
}

#[test]
fn a_dci_that_refuses_to_stop_is_asked_again() {
    let (mut cluster, dead, _) = with_a_dead_peer(DciPolicy::DcsQuota);
    cluster.nodes[0].send(dead).unwrap();
    cluster.fabric.nics()[0].fail_call_after(Some(0));
    cluster.nodes[0].iface.ep(dead).unwrap().cancel(0).unwrap();
    assert_eq!(cluster.nodes[0].pool().recovering, 1);
    cluster.settle();
    assert_eq!(cluster.nodes[0].log.done, [(0, Ok(()))]);
    cluster.assert_at_rest();
}

#[test]
fn a_lost_device_ends_everything_once() {
    for &policy in DciPolicy::ALL {
        let (mut cluster, busy, waiting) = with_a_dead_peer(policy);
        let idle = cluster.connect(0, 2);
        let node = &mut cluster.nodes[0];
        node.flood(busy);
        node.iface.ep(busy).unwrap().flush(0).unwrap();
        node.iface.flush_all(1).unwrap();
        node.queue(waiting, 500);
        node.progress();
        cluster.fabric.nics()[0].fail_fatally();
        cluster.run_for(MINUTE);
        let address = cluster.nodes[2].iface.address().clone();
        let node = &mut cluster.nodes[0];
        assert_eq!(
            node.log.causes(),
            [busy, waiting, idle].map(|ep| (ep, Cause::DeviceLost))
        );
        assert_eq!(
            node.log.done,
            [(0, failed(Cause::DeviceLost)), (1, Ok(()))],
            "{policy}"
        );
        assert_eq!(node.log.turns.len() + node.log.lost_turns, 500);
        assert!(node.iface.connect(&address).is_err());
        cluster.assert_at_rest();
    }
}

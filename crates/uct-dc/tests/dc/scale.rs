//! Many peers, and many endpoints.

use mlx5_emu::{Fabric, LinkLayer};
use uct_api::{Cause, EpId, Iface, Sender};
use uct_dc::DciPolicy;

use crate::cluster::{Cluster, MINUTE, config};

#[test]
fn an_all_to_all_of_64_outlives_a_killed_peer() {
    const NODES: usize = 64;
    const DEAD: usize = 17;
    const MESSAGES: u64 = 6;
    for &policy in DciPolicy::ALL {
        let mut config = config(policy, 4);
        (config.flow_control.window, config.queues.send_cq_len) = (4, 256);
        let mut cluster = Cluster::new(NODES, &config);
        let mut streams: Vec<(usize, usize, EpId)> = Vec::new();
        for from in 0..NODES {
            for to in (1..NODES).map(|step| (from + step) % NODES) {
                let ep = cluster.connect(from, to);
                cluster.nodes[from].queue(ep, MESSAGES);
                streams.push((from, to, ep));
            }
        }
        for _ in 0..3 {
            cluster
                .nodes
                .iter_mut()
                .for_each(|node| _ = node.progress());
            cluster.fabric.step();
        }
        cluster.kill(DEAD);
        streams.retain(|&(from, ..)| from != DEAD);
        let mut interrupted = 0;
        while !streams.is_empty() {
            cluster.run_for(MINUTE);
            streams.retain_mut(|(from, to, ep)| {
                let causes = cluster.nodes[*from].log.causes();
                let cause = causes.iter().find(|failed| failed.0 == *ep);
                match cause.map(|failed| failed.1) {
                    Some(Cause::Interrupted) => {
                        interrupted += 1;
                        cluster.nodes[*from].iface.close(*ep);
                        *ep = cluster.connect(*from, *to);
                        cluster.nodes[*from].queue(*ep, MESSAGES);
                        return true;
                    }
                    cause if *to == DEAD => assert_eq!(cause, Some(Cause::PeerUnreachable)),
                    cause => {
                        let received = cluster.nodes[*to].log.received_from(*ep);
                        assert_eq!(
                            (cause, received),
                            (None, MESSAGES),
                            "{policy}: {from} to {to}"
                        );
                    }
                }
                false
            });
        }
        let shares = !matches!(policy, DciPolicy::Dcs | DciPolicy::DcsQuota);
        assert_eq!(interrupted != 0, shares, "{policy}");
        cluster.assert_at_rest();
    }
}

#[test]
fn a_hundred_thousand_endpoints_wait_for_the_same_few_dcis() {
    let mut cluster = Cluster::new(2, &config(DciPolicy::DcsQuota, 32));
    let eps: Vec<_> = (0..100_000).map(|_| cluster.connect(0, 1)).collect();
    eps.iter().for_each(|&ep| cluster.nodes[0].queue(ep, 1));
    cluster.settle();
    assert_eq!(
        cluster.nodes[1].iface.snapshot().counters.am_received,
        100_000
    );
    assert_eq!(cluster.nodes[0].pool().created, 32);
    cluster.assert_at_rest();
}

#[test]
fn an_endpoint_takes_at_most_48_bytes_and_its_grh() {
    const COUNT: usize = 100_000;
    for (link, most) in [(LinkLayer::InfiniBand, 48), (LinkLayer::Roce, 96)] {
        let fabric = Fabric::builder(2).link(link);
        let mut cluster = Cluster::on(fabric, &config(DciPolicy::DcsQuota, 4));
        let peer = cluster.nodes[1].iface.address().clone();
        let iface = &mut cluster.nodes[0].iface;
        let heap = allocation_counter::measure(|| {
            (0..COUNT).for_each(|_| _ = iface.connect(&peer).unwrap());
        });
        let each = heap.bytes_current as usize / COUNT;
        println!("{link:?}: {each} bytes for each endpoint");
        assert!(each <= most, "{link:?}: {each} bytes");
    }
}

//! Byte streams, synchronous sends, buffers in pieces, and the counts by protocol.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use uct::Transport;
use uct_lanes::{Buffer, Close, Config, Error, Event};

use crate::dropped::Pair;
use crate::net::{ALL, Net, bytes};

#[test]
fn a_stream_keeps_every_byte_in_order_however_it_is_cut() {
    for (seed, transport) in (0..6).zip(ALL.into_iter().cycle()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let bound = [1 << 28, 20_000][seed as usize % 2];
        let mut net = Net::new(2, 1, |_, config| {
            (config.transports, config.max_unexpected) = (vec![transport], bound)
        });
        let ((there, back), data) = (net.join(), bytes(1, 500_000));
        let (mut left, mut lent) = (&data[..], 0);
        while !left.is_empty() {
            let most = [10, 3000, 200_000][random.usize(..3)];
            let part = left
                .split_off(..random.usize(..most).min(left.len()))
                .unwrap();
            if random.bool() {
                net.workers[0].send_stream(there, part).unwrap();
            } else {
                net.workers[0]
                    .send_stream_buffer(there, part.to_vec().into(), 1)
                    .unwrap();
                lent += 1;
            }
        }
        net.workers[0].finish_stream(there).unwrap();
        assert!(matches!(
            net.workers[0].send_stream(there, b"late"),
            Err(Error::Closing)
        ));
        let mut found = Vec::new();
        loop {
            let (len, exact) = (random.usize(1..30_000), random.bool());
            match exact {
                true => net.workers[1]
                    .recv_stream_exact(back, Buffer::zeroed(len), 1)
                    .unwrap(),
                false => net.workers[1]
                    .recv_stream(back, Buffer::zeroed(len), 1)
                    .unwrap(),
            }
            let part = net.ok(1, 1);
            assert!(
                !exact || part.len() == len.min(data.len() - found.len()),
                "seed {seed}"
            );
            assert!(net.workers[1].usage().unexpected_bytes <= bound);
            if part.is_empty() {
                break;
            }
            found.extend_from_slice(&part);
        }
        assert!(found == data, "seed {seed}");
        (0..lent).for_each(|_| _ = net.ok(0, 1));
    }
}

#[test]
fn bytes_of_a_stream_outlive_its_endpoint_and_a_canceled_receive() {
    for how in [Close::Flush, Close::Force] {
        let mut net = Net::pair(Transport::Rc);
        let (there, back) = net.join();
        let mut found = [0; 8];
        assert_eq!(net.workers[1].read_stream(back, &mut found).unwrap(), None);
        net.workers[1]
            .recv_stream_exact(back, Buffer::zeroed(8), 1)
            .unwrap();
        net.workers[0].send_stream(there, b"abc").unwrap();
        net.settle();
        assert!(net.workers[1].cancel_recv(1));
        let done = net.done(1, 1);
        assert!(matches!(done.result, Err(Error::Canceled)) && *done.buffer.unwrap() == *b"abc");
        net.workers[0].send_stream(there, b"defgh").unwrap();
        net.flush(0, there).unwrap();
        net.workers[0].close(there, how, 2).unwrap();
        net.ok(0, 2);
        net.take(1, |event| {
            matches!(event, Event::Closed { .. } | Event::Failed { .. })
        });
        assert_eq!(
            net.workers[1].read_stream(back, &mut found[..2]).unwrap(),
            Some(2)
        );
        net.workers[1]
            .recv_stream_exact(back, Buffer::zeroed(8), 1)
            .unwrap();
        let done = net.done(1, 1);
        assert_eq!(
            (done.result.is_ok(), &done.buffer.unwrap()[..]),
            (how == Close::Flush, &b"fgh"[..])
        );
        assert!(matches!(
            net.workers[1].read_stream(back, &mut found),
            Err(Error::UnknownEndpoint(_))
        ));
    }
}

#[test]
fn tokio_reads_and_writes_a_stream_with_back_pressure() {
    for transport in ALL {
        let mut pair = Pair::new(transport, |config| config.max_unexpected = 1 << 20);
        let [mut writer, mut reader] = [0, 1].map(|n| pair.workers[n].stream(pair.eps[n]).unwrap());
        let (data, mut found) = (bytes(1, 5 << 20), Vec::new());
        {
            let mut write = std::pin::pin!(async {
                writer.write_all(&data).await.unwrap();
                writer.shutdown().await.unwrap();
            });
            for _ in 0..500 {
                assert!(crate::futures::poll(write.as_mut()).is_pending());
                pair.turns(1);
            }
            assert!(pair.workers[0].with(|worker| worker.usage().copied_bytes) <= 2 << 20);
            let mut read = std::pin::pin!(reader.read_to_end(&mut found));
            let (mut written, mut ended) = (false, false);
            pair.run(std::future::poll_fn(|context| {
                written = written || write.as_mut().poll(context).is_ready();
                ended = ended || read.as_mut().poll(context).is_ready();
                if written && ended {
                    std::task::Poll::Ready(())
                } else {
                    std::task::Poll::Pending
                }
            }));
        }
        assert!(found == data, "{transport}");
        let closer = pair.workers[1].clone();
        pair.run(closer.close(reader.endpoint(), Close::Force))
            .unwrap();
        let error = pair.run(writer.read_u8()).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
}

#[test]
fn a_synchronous_send_of_any_size_ends_only_once_it_is_received() {
    for (transport, len) in ALL
        .into_iter()
        .flat_map(|it| [0, 8, 300_000].map(|len| (it, len)))
    {
        let mut net = Net::pair(transport);
        let (there, _) = net.join();
        net.workers[0]
            .send_tag_sync(there, 1, bytes(1, len).into(), 1)
            .unwrap();
        net.workers[0].send_tag(there, 2, b"later").unwrap();
        net.settle();
        assert!(net.events[0].is_empty());
        net.expect(1, 1, &bytes(1, len));
        net.ok(0, 1);
        net.expect(1, 2, b"later");
    }
}

#[test]
fn pieces_are_gathered_and_scattered_by_every_operation() {
    for (transport, registered) in ALL.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut net = Net::new(2, 2, |_, config| config.transports = vec![transport]);
        let (there, _) = net.join();
        for sizes in [
            &[3, 0, 5][..],
            &[2000, 3000, 1500],
            &[70_000, 0, 2000, 300_001],
        ] {
            let (len, reversed) = (
                sizes.iter().sum(),
                Vec::from_iter(sizes.iter().rev().copied()),
            );
            let data = bytes(len, len);
            let pieces = |net: &Net, worker: usize, sizes: &[usize], mut data: &[u8]| {
                Buffer::from_pieces(sizes.iter().map(|&size| {
                    let mut piece = if registered {
                        net.workers[worker].alloc(size).unwrap()
                    } else {
                        Buffer::zeroed(size)
                    };
                    data.split_off(..size)
                        .inspect(|part| piece.copy_from_slice(part));
                    piece
                }))
            };
            let joined = |buffer: Buffer| {
                Vec::from_iter(buffer.into_pieces().iter().flat_map(|piece| piece.to_vec()))
            };
            let (from, to) = (
                pieces(&net, 0, sizes, &data),
                pieces(&net, 1, &[&reversed[..], &[2000]].concat(), &[]),
            );
            net.workers[1].recv_tag(0, 0, to, 1).unwrap();
            net.workers[0].send_tag_buffer(there, 0, from, 1).unwrap();
            assert!(joined(net.ok(1, 1)) == data, "{transport} {sizes:?}");

            let (region, from, to) = (
                net.workers[1].region(len).unwrap(),
                net.ok(0, 1),
                pieces(&net, 0, &reversed, &[]),
            );
            net.workers[0]
                .put_buffer(there, from, region.key(), 0, 1)
                .unwrap();
            net.workers[0].fence(there).unwrap();
            net.workers[0].get(there, to, region.key(), 0, 2).unwrap();
            assert!(
                joined(net.ok(0, 2)) == data && net.ok(0, 1).into_vec() == data,
                "{transport} {sizes:?}"
            );

            let (head, rest) = data.split_at(sizes[0]);
            net.workers[0]
                .send_tag_vectored(there, 4, &[head, &[], rest])
                .unwrap();
            net.expect(1, 4, &data);
        }
    }
}

#[test]
fn the_counts_say_which_protocol_each_message_took() {
    let mut net = Net::pair(Transport::Rc);
    let (there, _) = net.join();
    let registered = net.workers[0].alloc(4000).unwrap();
    let worker = &mut net.workers[0];
    (0..3).for_each(|_| worker.send_tag(there, 0, &[0; 8]).unwrap());
    worker.send_tag(there, 0, &[0; 3000]).unwrap();
    worker
        .send_tag_buffer(there, 0, Buffer::zeroed(4000), 1)
        .unwrap();
    worker.send_tag_buffer(there, 0, registered, 1).unwrap();
    worker.send_tag(there, 0, &[0; 100_000]).unwrap();
    worker
        .send_tag_sync(there, 0, Buffer::zeroed(8), 1)
        .unwrap();
    net.settle();
    let sent = net.workers[0].query(there).unwrap().sent;
    assert_eq!(
        [
            sent.short,
            sent.bcopy,
            sent.zcopy,
            sent.rendezvous,
            sent.synchronous
        ],
        [3, 2, 1, 1, 1]
    );
    net.abandon();
}

#[test]
fn ucps_variables_give_the_settings() {
    let environment = uct::Environment::from_vars([
        ("UCX_RNDV_THRESH", "intra:1k,inter:64k"),
        ("UCX_ZCOPY_THRESH", "inf"),
        ("UCX_MAX_RNDV_RAILS", "8"),
        ("UCX_KEEPALIVE_INTERVAL", "500ms"),
        ("UCX_NUM_EPS", "1000"),
    ]);
    let (config, default) = (Config::from(&environment.unwrap()), Config::default());
    assert_eq!(
        (config.rendezvous_threshold, config.zcopy_threshold),
        (Some(64 << 10), Some(usize::MAX))
    );
    assert_eq!(
        (
            config.max_rails,
            config.keepalive_interval.as_millis(),
            config.expected_peers
        ),
        (4, 500, 1000)
    );
    let unset = Config::from(&uct::Environment::from_vars([("UCX_NUM_EPS", "auto")]).unwrap());
    assert_eq!(format!("{unset:?}"), format!("{default:?}"));
}

#[test]
fn a_stream_that_is_read_after_its_endpoint_has_closed_still_tells_its_end() {
    let mut net = Net::pair(Transport::Rc);
    let (there, back) = net.join();
    net.workers[0].send_stream(there, b"abc").unwrap();
    net.workers[0].close(there, Close::Flush, 2).unwrap();
    net.ok(0, 2);
    net.take(1, |event| matches!(event, Event::Closed { .. }));
    for count in [3, 0] {
        assert_eq!(
            net.workers[1].read_stream(back, &mut [0; 8]).unwrap(),
            Some(count)
        );
    }
    assert!(net.workers[1].read_stream(back, &mut [0; 8]).is_err());
}

#[test]
fn the_unread_bytes_of_a_dropped_stream_go_with_its_endpoint() {
    let mut pair = Pair::new(Transport::Rc, |_| {});
    let ([a, b], [there, back]) = (pair.workers.clone(), pair.eps);
    let reader = b.stream(back).unwrap();
    pair.run(a.send_stream(there, bytes(1, 1000).into()))
        .result
        .unwrap();
    pair.run(a.flush(there)).unwrap();
    drop(reader);
    pair.run(a.close(there, Close::Force)).unwrap();
    while !matches!(pair.run(b.next_event()).unwrap(), Event::Failed { .. }) {}
    assert_eq!(b.with(|worker| worker.usage().unexpected_bytes), 0);
}

#[test]
fn an_exact_async_receive_that_is_dropped_goes_on_where_it_was() {
    let mut pair = Pair::new(Transport::Rc, |_| {});
    let ([a, b], [there, back]) = (pair.workers.clone(), pair.eps);
    let (mut reader, data) = (b.stream(back).unwrap(), bytes(1, 3000));
    let mut buffer = Buffer::zeroed(2500);
    buffer.set_len(0).unwrap();
    for (part, is_full) in [(&data[..1000], false), (&data[1000..], true)] {
        let sent = pair.run(a.send_stream(there, part.to_vec().into()));
        sent.result.unwrap();
        pair.run(a.flush(there)).unwrap();
        pair.turns(10);
        let read = std::pin::pin!(reader.recv_exact(&mut buffer));
        assert_eq!(crate::futures::poll(read).is_ready(), is_full);
    }
    assert_eq!(buffer.into_vec(), data[..2500]);
    let mut rest = [0; 1000];
    assert_eq!(pair.run(reader.recv(&mut rest)).unwrap(), 500);
    assert_eq!(rest[..500], data[2500..]);
}

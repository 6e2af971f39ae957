//! Latency and bandwidth by transport, operation and size, named as in
//! `emulated/rc_mlx5/latency/am_short/8`.

use std::time::Duration;

use anyhow::{Result, ensure};
use criterion::{BenchmarkId, Criterion, Throughput};
use uct_benches::{Operation, Pair, Site};

const LARGEST: usize = 1 << 20;
const BATCH: u64 = 32;
/// Above this size the doorbell is a small part of the cost.
const LARGEST_BATCHED: usize = 128;

fn main() -> Result<()> {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .sample_size(20)
        .nresamples(10_000)
        .configure_from_args();
    let site = Site::from_env()?;
    let transports = site.transports();
    ensure!(
        !transports.is_empty(),
        "UCX_TLS allows no transport of this device"
    );
    for transport in transports {
        let mut pair = Pair::connect(&site, transport, LARGEST)?;
        for (kind, batch) in [
            ("latency", None),
            ("bandwidth", Some(1)),
            ("batched", Some(BATCH)),
        ] {
            let name = format!("{}/{transport}/{kind}", site.label());
            group(&mut criterion, name, &mut pair, batch);
        }
    }
    criterion.final_summary();
    Ok(())
}

/// Streams with a `batch`, and single operations without.
fn group(criterion: &mut Criterion, name: String, pair: &mut Pair<'_>, batch: Option<u64>) {
    let mut group = criterion.benchmark_group(name);
    for &(operation, name, sizes) in Operation::ALL {
        let limit = operation.limit(pair.capabilities());
        for size in sizes.iter().copied().filter(|&size| size <= limit) {
            if batch == Some(BATCH) && size > LARGEST_BATCHED {
                continue;
            }
            if batch.is_some() {
                group.throughput(Throughput::Bytes(size as u64));
            }
            group.bench_function(BenchmarkId::new(name, size), |bencher| {
                bencher.iter_custom(|count| {
                    let time = match batch {
                        Some(batch) => pair.stream(operation, size, count, batch),
                        None => pair.one_by_one(operation, size, count),
                    };
                    time.unwrap_or_else(|error| panic!("{name} of {size} bytes: {error:#}"))
                });
            });
        }
    }
}

//! What is measured, and the share of UCX's instructions that each case aims for.

pub const TRANSPORTS: [&str; 3] = ["rc_mlx5", "dc_mlx5", "ud_mlx5"];

#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    /// Our driver's name for the operation, and that of UCX's.
    pub operations: [&'static str; 2],
    pub size: usize,
    pub endpoints: usize,
    /// Operations posted before the queues are drained.
    pub round: usize,
    /// Whether it needs RMA or atomics, which UD lacks.
    pub one_sided: bool,
    /// Whether UCX's driver reaches this library, through the plug-in.
    pub plugin: bool,
    pub target: f64,
}

const fn case(name: &'static str, operation: &'static str, size: usize, target: f64) -> Case {
    Case {
        name,
        operations: [operation; 2],
        size,
        endpoints: 1,
        round: 32,
        one_sided: false,
        plugin: false,
        target,
    }
}

const fn one_sided(case: Case) -> Case {
    Case {
        one_sided: true,
        ..case
    }
}

/// UD with background progress, and so with a lock on each call, as UCX always has.
const BACKGROUND: &str = "am_short_8_background";

/// The operation that sets `uct-lanes` beside UCP.
pub const TAG: &str = "tag";

pub const AM_BCOPY_1K: Case = case("am_bcopy_1k", "am_bcopy", 1024, 0.65);

pub const CASES: [Case; 14] = [
    case("am_short_8", "am_short", 8, 0.35),
    Case {
        operations: ["am_short_batched", "am_short"],
        ..case("am_short_8_batched", "", 8, 0.30)
    },
    Case {
        endpoints: 1024,
        ..case("am_short_8_fanout", "am_short_fanout", 8, 0.50)
    },
    Case {
        round: 1,
        ..case("am_short_8_single", "am_short", 8, 0.65)
    },
    Case {
        plugin: true,
        ..case("am_short_8_plugin", "am_short", 8, 0.70)
    },
    Case {
        operations: ["am_short_background", "am_short"],
        ..case(BACKGROUND, "", 8, 1.0)
    },
    case("am_short_128", "am_short", 128, 0.50),
    AM_BCOPY_1K,
    one_sided(case("put_short_8", "put_short", 8, 0.50)),
    one_sided(case("put_zcopy_4k", "put_zcopy", 4096, 0.65)),
    one_sided(case("get_zcopy_4k", "get_zcopy", 4096, 0.65)),
    one_sided(case("fadd_64", "fadd", 8, 0.65)),
    case("empty_progress", "progress", 8, 0.50),
    case("tag_8", TAG, 8, 0.60),
];

/// The name of the row that holds bytes, not instructions.
pub const HEAP: &str = "heap_per_endpoint";

/// The connections that [`HEAP`] is averaged over.
pub fn heap_case(transport: &str) -> Case {
    Case {
        round: if transport == "rc_mlx5" { 500 } else { 100_000 },
        ..case(HEAP, "am_short", 8, 1.0)
    }
}

pub fn offered_by(transport: &str) -> impl Iterator<Item = Case> {
    let is_ud = transport == "ud_mlx5";
    let cases = CASES.into_iter();
    cases
        .filter(move |case| {
            if is_ud {
                !case.one_sided
            } else {
                case.name != BACKGROUND
            }
        })
        .chain([heap_case(transport)])
}

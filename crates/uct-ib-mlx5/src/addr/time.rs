//! InfiniBand's five-bit codes for times.

use std::time::Duration;

/// How long a sender waits for an acknowledgement before it resends: 4.096 µs x 2^code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AckTimeout(u8);

impl AckTimeout {
    const UNIT_NS: u64 = 4096;

    /// The timeout nearest to `time` on a logarithmic scale. One beyond the largest, 2.4 hours,
    /// means waiting for ever.
    pub fn nearest(time: Duration) -> Self {
        match (time.as_nanos() as f64 / Self::UNIT_NS as f64)
            .log2()
            .round()
        {
            32.0.. => Self(0),
            exponent => Self(exponent.max(1.0) as u8),
        }
    }

    /// The value for `ibv_qp_attr.timeout`.
    pub const fn code(self) -> u8 {
        self.0
    }

    /// The time that the code stands for, or `None` if it is infinite.
    pub fn duration(self) -> Option<Duration> {
        (self.0 != 0).then(|| Duration::from_nanos(Self::UNIT_NS << self.0))
    }
}

/// How long a receiver without buffers asks the sender to wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RnrDelay(u8);

impl RnrDelay {
    /// The delay nearest to `time`, from 10 µs to 655 ms.
    pub fn nearest(time: Duration) -> Self {
        // From the longest down, so that a tie goes to the longer.
        let delays = (1..=32).rev().map(|step| Self(step % 32));
        delays
            .min_by_key(|delay| delay.duration().abs_diff(time))
            .unwrap_or(Self(0))
    }

    /// The value for `ibv_qp_attr.min_rnr_timer`.
    pub const fn code(self) -> u8 {
        self.0
    }

    /// The time that the code stands for.
    pub fn duration(self) -> Duration {
        // In units of 10 µs the scale runs 1, 2, 3, 4, 6, 8, 12, ..., and code 0 comes last.
        let units = match self.0 {
            0 => 1 << 16,
            1 => 1,
            code => (2 + u64::from(code % 2)) << (code / 2 - 1),
        };
        Duration::from_micros(10 * units)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ucx_defaults_get_the_codes_that_ucx_sets() {
        assert_eq!(AckTimeout::nearest(Duration::from_secs(1)).code(), 18);
        assert_eq!(RnrDelay::nearest(Duration::from_millis(1)).code(), 13);
    }

    #[test]
    fn zero_is_the_shortest_time_and_not_the_code_for_the_longest() {
        assert_eq!(AckTimeout::nearest(Duration::ZERO).code(), 1);
        assert_eq!(RnrDelay::nearest(Duration::ZERO).code(), 1);
        assert_eq!(AckTimeout::nearest(Duration::MAX).duration(), None);
        assert_eq!(RnrDelay::nearest(Duration::MAX).code(), 0);
    }

    #[test]
    fn rnr_delays_are_those_of_ibv_modify_qp() {
        let micros =
            [0, 1, 2, 3, 5, 12, 13, 26, 31].map(|code| RnrDelay(code).duration().as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 60, 640, 960, 81_920, 491_520]);
    }

    #[test]
    fn every_code_is_nearest_to_its_own_time() {
        for code in 0..32 {
            assert_eq!(RnrDelay::nearest(RnrDelay(code).duration()).code(), code);
            let time = AckTimeout(code).duration().unwrap_or(Duration::MAX);
            assert_eq!(AckTimeout::nearest(time).code(), code);
        }
    }
}

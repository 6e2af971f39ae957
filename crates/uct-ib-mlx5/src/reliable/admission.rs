//! The two ways to a WQE: a plain one inlined into the caller, and a general one out of line.

use mlx5_abi::wqe::SEG_SIZE;
use uct_api::Error;
use uct_api::transport::{Blocked, likely};

use super::limits::WqeLimits;
use super::{Kind, Need, Operations, Post, Route};
use crate::ring::Wqe;

impl<R: Route> Operations<R> {
    pub(super) const WQE: WqeLimits = WqeLimits::new(R::MAX_ADDRESS);

    /// What a WQE needs that has `body` bytes after its address vector.
    #[inline(always)]
    pub(super) fn need(&self, kind: Kind, body: usize, signaled: bool) -> Need {
        Need {
            kind,
            blocks: Wqe::blocks_for(SEG_SIZE + self.0.address_size() + body),
            signaled,
        }
    }

    /// Gives `write` the right to post, or the refusal. `has_shared` says whether the interface has
    /// what else the operation takes.
    ///
    /// `write` is compiled twice, and in the plain copy the permit is a constant. It should be
    /// `#[inline(always)]` and capture by value.
    #[inline(always)]
    pub(super) fn admit<T>(
        &mut self,
        need: Need,
        has_shared: bool,
        write: impl FnOnce(Result<Post<'_>, Error>) -> T,
    ) -> T {
        if likely(has_shared)
            && let Some(post) = self.0.admit_plainly(need)
        {
            return write(Ok(post));
        }
        self.admit_slowly(need, has_shared, write)
    }

    /// [`admit`](Self::admit), without trying the plain way.
    #[inline(always)]
    pub(super) fn admit_slowly<T>(
        &mut self,
        need: Need,
        has_shared: bool,
        write: impl FnOnce(Result<Post<'_>, Error>) -> T,
    ) -> T {
        let mut call = SlowCall {
            write: Some(write),
            result: None,
        };
        call.run(self.0.reborrow(), need, has_shared);
        call.result.expect("it has run")
    }
}

/// Passed as an argument and a return value, these two would live in memory on the plain path too.
struct SlowCall<F, T> {
    write: Option<F>,
    result: Option<T>,
}

impl<F: FnOnce(Result<Post<'_>, Error>) -> T, T> SlowCall<F, T> {
    #[cold]
    #[inline(never)]
    fn run(&mut self, mut route: impl Route, need: Need, has_shared: bool) {
        let Some(write) = self.write.take() else {
            return;
        };
        let error = if !has_shared {
            refuse_shared(route, need)
        } else {
            match route.admit(need) {
                Ok(post) => return self.finish(write(Ok(post))),
                Err(error) => error,
            }
        };
        self.finish(write(Err(error)));
    }

    #[inline(always)]
    fn finish(&mut self, result: T) {
        // There is no earlier result, so this only spares the test for one.
        std::mem::forget(self.result.replace(result));
    }
}

/// Calls `rare`, at no cost to the paths beside it. It should capture by value.
#[inline(always)]
pub(super) fn out_of_line<T>(rare: impl FnOnce() -> T) -> T {
    #[cold]
    #[inline(never)]
    fn run<F: FnOnce() -> T, T>(call: &mut SlowCall<F, T>) {
        call.result = call.write.take().map(|rare| rare());
    }
    let mut call = SlowCall {
        write: Some(rare),
        result: None,
    };
    run(&mut call);
    call.result.expect("it has run")
}

/// Refuses for want of something that the interface shares. The endpoint's own reasons, such as
/// having failed, come first.
#[cold]
#[inline(never)]
pub(super) fn refuse_shared(mut route: impl Route, need: Need) -> Error {
    route.probe(need).err().unwrap_or_else(|| {
        route.resources().note_shortage();
        route.resources().refuse(Blocked::Shared)
    })
}

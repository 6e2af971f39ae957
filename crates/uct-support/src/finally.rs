//! A guard that keeps state whole when a callback panics.

/// Calls a function on a value when dropped, by a return or by a panic.
pub struct Finally<'a, T, F: FnMut(&mut T)>(pub &'a mut T, pub F);

impl<T, F: FnMut(&mut T)> Drop for Finally<'_, T, F> {
    #[inline(always)]
    fn drop(&mut self) {
        (self.1)(self.0);
    }
}

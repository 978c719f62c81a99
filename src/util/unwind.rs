//! Letting a value learn of a panic that is about to be caught further out.

/// Drops the value during a panic, while [`std::thread::panicking`] still says so. Whoever catches
/// the panic would drop it only afterwards.
pub(crate) struct DropOnPanic<'a, T>(&'a mut Option<T>);

impl<T> DropOnPanic<'_, T> {
    #[inline(always)]
    pub(crate) fn during<R>(value: &mut Option<T>, work: impl FnOnce() -> R) -> R {
        let guard = DropOnPanic(value);
        let outcome = work();
        std::mem::forget(guard);
        outcome
    }
}

impl<T> Drop for DropOnPanic<'_, T> {
    fn drop(&mut self) {
        *self.0 = None;
    }
}

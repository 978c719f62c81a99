//! What `VecDeque` has only in versions of Rust that are newer than this crate asks for.

use std::collections::VecDeque;

pub(crate) trait PopWhen<T> {
    /// Removes the first item if it passes the `test`.
    fn pop_front_when(&mut self, test: impl FnOnce(&mut T) -> bool) -> Option<T>;
}

impl<T> PopWhen<T> for VecDeque<T> {
    fn pop_front_when(&mut self, test: impl FnOnce(&mut T) -> bool) -> Option<T> {
        if test(self.front_mut()?) { self.pop_front() } else { None }
    }
}

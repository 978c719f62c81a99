//! A set of status codes, each below 600.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Statuses([u64; 10]);

impl Statuses {
    /// Returns this set with `statuses` as well.
    pub(crate) fn with(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
        for status in statuses {
            self.0[usize::from(status / 64)] |= 1 << (status % 64);
        }
        self
    }

    #[inline]
    pub(crate) fn contains(&self, status: u16) -> bool {
        self.0.get(usize::from(status / 64)).is_some_and(|word| word >> (status % 64) & 1 == 1)
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

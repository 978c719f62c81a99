//! A set of status codes.

use crate::BuildError;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Statuses([u64; 10]);

impl Statuses {
    pub(super) fn new(statuses: impl IntoIterator<Item = u16>) -> Result<Self, BuildError> {
        statuses.into_iter().try_fold(Self::default(), |mut set, status| {
            if !(100..600).contains(&status) {
                return Err(BuildError::new(
                    "refund_on",
                    format!("{status} is not an HTTP status"),
                ));
            }
            set.0[usize::from(status / 64)] |= 1 << (status % 64);
            Ok(set)
        })
    }

    #[inline]
    pub(crate) fn contains(&self, status: u16) -> bool {
        self.0.get(usize::from(status / 64)).is_some_and(|word| word >> (status % 64) & 1 == 1)
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

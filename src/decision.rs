//! What is asked of a store, and what it answers.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::{
    limit::{Moment, Rule, Standing},
    time::{Micros, Tick},
};

/// One for each limit, in the order of the limits.
pub(crate) type Standings = SmallVec<[Standing; 2]>;

/// The moment at which every limit was charged, or why none was.
///
/// The refusal is boxed so that the whole decision is returned in registers.
pub(crate) type Decision = Result<Tick, Box<Denial>>;

/// The details of an admission, for those who ask.
#[derive(Debug, Default)]
pub(crate) struct Report {
    pub(crate) standings: Standings,
    /// The shadow limits that would have refused. They were not charged.
    pub(crate) spared: Vec<Shortfall>,
}

impl Report {
    pub(crate) fn has_spared(&self, limit: usize) -> bool {
        self.spared.iter().any(|shortfall| shortfall.limit == limit)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Denial {
    pub(crate) shortfall: Shortfall,
    pub(crate) standings: Standings,
}

/// A limit that refuses a charge.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shortfall {
    /// Its position among the limits.
    pub(crate) limit: usize,
    pub(crate) obstacle: Obstacle,
}

/// The greater is the one to tell the caller of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Obstacle {
    /// The cost fits, but the store cannot keep the charge.
    Unavailable,
    Wait(Micros),
    /// Waiting cannot help.
    Lasting,
}

/// A change to a charge that one limit took at `stamp`.
pub(crate) struct Correction<'a> {
    pub(crate) rule: &'a Arc<Rule>,
    pub(crate) stamp: Moment,
    pub(crate) delta: i64,
}

/// The outcome of [`Limiter::top_up`](crate::Limiter::top_up).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopUp {
    /// False if the key has had a top-up with this id before, so that nothing was added.
    pub is_new: bool,
    /// The balance now. It is negative if an overdraft is not yet paid off.
    pub balance: i64,
}

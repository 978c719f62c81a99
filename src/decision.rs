//! What a store answers to a charge.

use smallvec::SmallVec;

use crate::{
    limit::Standing,
    time::{Micros, Tick},
};

/// One for each limit, in the order of the limits.
pub(crate) type Standings = SmallVec<[Standing; 2]>;

/// Where a store writes how the key stands after a charge.
pub(crate) struct Report<'a> {
    pub(crate) standings: &'a mut Standings,
    /// A refusal is always reported. An admission is quicker without.
    pub(crate) on_admission: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Decision {
    /// Every limit was charged, at `stamp`.
    Admitted { stamp: Tick },
    /// None was charged.
    Refused(Shortfall),
}

/// The limit that refuses a charge for the longest.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shortfall {
    /// Its position among the limits.
    pub(crate) limit: usize,
    /// `None` if the cost can never fit.
    pub(crate) wait: Option<Micros>,
}

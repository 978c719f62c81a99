//! What a store answers to a charge.

use smallvec::SmallVec;

use crate::{
    limit::Standing,
    time::{Micros, Tick},
};

/// One for each limit, in the order of the limits.
pub(crate) type Standings = SmallVec<[Standing; 2]>;

/// The moment at which every limit was charged, or why none was.
///
/// The refusal is boxed so that the whole decision is returned in registers.
pub(crate) type Decision = Result<Tick, Box<Denial>>;

#[derive(Clone, Debug)]
pub(crate) struct Denial {
    pub(crate) shortfall: Shortfall,
    pub(crate) standings: Standings,
}

/// The limit that refuses a charge for the longest.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shortfall {
    /// Its position among the limits.
    pub(crate) limit: usize,
    /// `None` if the cost can never fit.
    pub(crate) wait: Option<Micros>,
}

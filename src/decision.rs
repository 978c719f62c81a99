//! What is asked of a store, and what it answers.

use std::{pin::Pin, sync::Arc};

use smallvec::SmallVec;

use crate::{
    limit::{Fit, Moment, Rule, Standing},
    time::{Micros, Tick},
};

/// One for each limit, in the order of the limits.
pub(crate) type Standings = SmallVec<[Standing; 2]>;

/// Memory answers at once. Only a store that has to be waited for pays for a boxed future.
pub(crate) enum Answer<T> {
    Now(T),
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    Later(Wait<T>),
}

pub(crate) type Wait<T> = Pin<Box<dyn Future<Output = T> + Send + Sync>>;

impl<T> Answer<T> {
    #[inline]
    pub(crate) async fn get(self) -> T {
        match self {
            Self::Now(answer) => answer,
            Self::Later(wait) => wait.await,
        }
    }
}

/// The store's stamp on a charge to every limit, which a refund must give back; or why none was charged.
///
/// The refusal is boxed so that the whole decision is returned in registers.
pub(crate) type Decision = Result<Tick, Box<Denial>>;

/// A decision, with all that came with it.
pub(crate) struct Ruling {
    pub(crate) decision: Decision,
    pub(crate) report: Report,
    /// The date on the store's clock.
    pub(crate) unix: Micros,
}

impl Ruling {
    #[cfg(feature = "redis")]
    pub(crate) fn refusal(denial: Denial, unix: Micros) -> Self {
        Self { decision: Err(Box::new(denial)), report: Report::default(), unix }
    }
}

/// Of the `obstacles` to a charge, one for each rule: the greatest that refuses it, or else those of
/// shadow limits.
#[inline]
pub(crate) fn judge(
    rules: &[Arc<Rule>],
    obstacles: impl Iterator<Item = Option<Obstacle>>,
) -> Result<Vec<Shortfall>, Shortfall> {
    let mut worst: Option<Shortfall> = None;
    let mut spared = Vec::new();
    for (limit, (rule, obstacle)) in rules.iter().zip(obstacles).enumerate() {
        let Some(obstacle) = obstacle else {
            continue;
        };
        if rule.is_shadow {
            spared.push(Shortfall { limit, obstacle });
        } else if worst.is_none_or(|worst| obstacle > worst.obstacle) {
            worst = Some(Shortfall { limit, obstacle });
        }
    }
    worst.map_or(Ok(spared), Err)
}

/// The details of an admission, for those who ask.
#[derive(Debug, Default)]
pub(crate) struct Report {
    /// Empty if they were not asked for, or if the store admitted without knowing them.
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

impl Obstacle {
    #[inline]
    pub(crate) fn of(fit: Fit) -> Option<Self> {
        match fit {
            Fit::Now => None,
            Fit::After(wait) => Some(Self::Wait(wait)),
            Fit::Never => Some(Self::Lasting),
        }
    }
}

/// What a lockout has to go by, for one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "redis"), expect(dead_code))]
pub(crate) enum Footing {
    Record,
    /// The store is out of reach, and everyone is to be let in.
    Trust,
    /// The store is out of reach, and nobody is to be.
    None,
}

/// A change to a charge that one limit took at `stamp`.
#[derive(Clone, Copy)]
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

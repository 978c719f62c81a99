//! All that a limiter and a store say to each other.

use std::{pin::Pin, sync::Arc};

use smallvec::SmallVec;

use crate::{
    key::ClientAddr,
    limit::{Algorithm, Class, Fit, MAX_COUNT, Moment, Shape, Usage},
    util::{digest::KeyDigest, metrics::Decisions, statuses::Statuses},
};

/// A limit whose settings have been checked. A store reads only the first six fields.
#[derive(Clone, Debug)]
pub(crate) struct Rule {
    /// Keeps this limit's state apart from that of other limits and Layers.
    pub(crate) id: KeyDigest,
    pub(crate) algorithm: Algorithm,
    pub(crate) class: Class,
    pub(crate) is_shadow: bool,
    pub(crate) name: Arc<str>,
    pub(crate) shape: Shape,

    /// A bit for the position of each scope that it counts apart for.
    pub(crate) scopes: u32,
    /// The position and name of its unit, unless that is requests.
    pub(crate) unit: Option<(usize, Arc<str>)>,
    /// Whether it counts in the one unit that the plan's built-in headers speak of.
    pub(crate) is_in_header_unit: bool,
    pub(crate) is_metered: bool,
    /// The HTTP statuses that give the charge back.
    pub(crate) refund_on: Statuses,
    pub(crate) decisions: Decisions,
}

/// What one request asks of a list of rules. All of it is charged, or none.
#[derive(Clone, Debug)]
pub(crate) struct Charge {
    /// The Layer's key.
    pub(crate) key: KeyDigest,
    /// What the request costs under the rules that have no unit.
    pub(crate) cost: u64,
    pub(crate) now: Moment,
    /// One for each rule. Without them, every rule applies as it stands to `key` and `cost`.
    pub(crate) parts: Option<Arc<[Part]>>,
}

/// What a request asks of one rule. Scopes, units and counts of its own all come down to this.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Part {
    /// The Layer's key, together with the values of the rule's scopes.
    pub(crate) key: KeyDigest,
    /// With `None`, the rule is only reported on.
    pub(crate) cost: Option<u64>,
    /// The rule's own, or that with the count which the request or an override gives.
    pub(crate) algorithm: Algorithm,
}

/// A rule beside its [`Part`], or beside what stands for that in a charge that has no parts.
#[derive(Clone, Copy)]
pub(crate) struct LimitPart<'a> {
    pub(crate) rule: &'a Rule,
    pub(crate) key: KeyDigest,
    pub(crate) cost: Option<u64>,
    pub(crate) algorithm: &'a Algorithm,
}

/// A store's answer to a [`Charge`].
#[derive(Clone, Debug)]
pub(crate) struct Decision {
    /// The store's time. A refund must name it, to go to the right period.
    pub(crate) stamp: Moment,
    /// If there is one, nothing was charged.
    pub(crate) denied: Option<Denied>,
    /// The shadow limits that would have refused. They were not charged.
    pub(crate) shadow_hits: Vec<Denied>,
    /// One for each rule. An admission has none if it was not asked for, or is not known.
    pub(crate) usage: SmallVec<[Usage; 2]>,
    /// The store is out of reach and has taken nothing, so there is nothing for it to give back.
    pub(crate) is_on_trust: bool,
}

/// A limit that refuses a charge.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Denied {
    /// Its position among the rules.
    pub(crate) limit: usize,
    pub(crate) fit: Fit,
}

/// A change to what one limit has taken of a [`Charge`].
#[derive(Clone, Copy, Debug)]
pub(crate) enum Adjustment {
    /// Takes more now, even past the limit. `stamp` is that of the admission.
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    Charge { limit: usize, units: u64, stamp: Moment },
    /// Gives back some of what was taken at `stamp`.
    Refund { limit: usize, units: u64, stamp: Moment },
}

/// A client's address, after its digest.
pub(crate) type Address = (KeyDigest, ClientAddr);

/// What a lockout has to go by, for one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "redis"), expect(dead_code))]
pub(crate) enum Lookup {
    Known,
    /// The store is out of reach, and everyone is to be let in.
    FailOpen,
    /// The store is out of reach, and nobody is to be.
    FailClosed,
}

/// Memory answers at once. Only a store that has to be waited for pays for a boxed future.
pub(crate) enum Answer<T> {
    Now(T),
    Later(Wait<T>),
}

pub(crate) type Wait<T> = Pin<Box<dyn Future<Output = T> + Send + Sync>>;

/// The outcome of [`Limiter::top_up`](crate::Limiter::top_up).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopUp {
    /// False if the key has had a top-up with this id before, so that nothing was added.
    pub is_new: bool,
    /// The balance now. It is negative if an overdraft is not yet paid off.
    pub balance: i64,
}

/// What is kept under an id. It is part of the id, so that a file can be checked against it.
#[derive(Clone, Copy)]
pub(crate) enum RecordKind {
    /// Nothing that outlasts the process.
    Passing = 0,
    Cap = 1,
    Credits = 2,
    TopUp = 3,
    Lock = 4,
}

impl RecordKind {
    pub(crate) fn of(class: Class) -> Self {
        match class {
            Class::Rate | Class::Concurrency => Self::Passing,
            Class::Cap => Self::Cap,
            Class::Credits => Self::Credits,
        }
    }
}

impl Rule {
    pub(crate) fn unit_name(&self) -> Option<&str> {
        self.unit.as_ref().map(|(_, name)| &**name)
    }

    /// Whether it shares its usage with `other`.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        (self.id, self.scopes) == (other.id, other.scopes)
    }

    /// Returns what a request of this `cost` is charged. It takes one slot, whatever it costs.
    #[inline]
    pub(crate) fn units(&self, cost: u64) -> u64 {
        // One more than the largest count is as sure to be refused as any more would be.
        if self.class == Class::Concurrency { 1 } else { cost.min(MAX_COUNT + 1) }
    }
}

impl Charge {
    #[inline]
    pub(crate) fn part<'a>(&'a self, rules: &'a [Rule], limit: usize) -> LimitPart<'a> {
        let rule = &rules[limit];
        match self.parts.as_deref().map(|parts| &parts[limit]) {
            Some(&Part { key, cost, ref algorithm }) => LimitPart { rule, key, cost, algorithm },
            None => {
                let (cost, algorithm) = (Some(rule.units(self.cost)), &rule.algorithm);
                LimitPart { rule, key: self.key, cost, algorithm }
            }
        }
    }

    #[inline]
    pub(crate) fn parts<'a>(
        &'a self,
        rules: &'a [Rule],
    ) -> impl Iterator<Item = LimitPart<'a>> + Clone {
        (0..rules.len()).map(|limit| self.part(rules, limit))
    }
}

impl LimitPart<'_> {
    /// Returns the id of the state that it is about.
    #[inline]
    pub(crate) fn id(&self) -> KeyDigest {
        self.key.under(self.rule.id)
    }

    pub(crate) fn to_part(self) -> Part {
        Part { key: self.key, cost: self.cost, algorithm: self.algorithm.clone() }
    }
}

impl Decision {
    /// Starts as an admission.
    #[inline]
    pub(crate) fn new(stamp: Moment) -> Self {
        Self {
            stamp,
            denied: None,
            shadow_hits: Vec::new(),
            usage: SmallVec::new(),
            is_on_trust: false,
        }
    }

    /// Takes in one rule's answer, and keeps the worst.
    #[inline]
    pub(crate) fn weigh(&mut self, limit: usize, rule: &Rule, fit: Fit) {
        if fit == Fit::Now {
        } else if rule.is_shadow {
            self.shadow_hits.push(Denied { limit, fit });
        } else if self.denied.is_none_or(|worst| fit > worst.fit) {
            self.denied = Some(Denied { limit, fit });
        }
    }

    #[inline]
    pub(crate) fn has_charged(&self, limit: usize) -> bool {
        self.denied.is_none() && self.shadow_hits.iter().all(|hit| hit.limit != limit)
    }
}

impl Adjustment {
    pub(crate) fn limit(self) -> usize {
        let (Self::Charge { limit, .. } | Self::Refund { limit, .. }) = self;
        limit
    }

    /// Returns the refunds that give back all that `decision` took of `charge`.
    #[cfg(feature = "redis")]
    pub(crate) fn undo(rules: &[Rule], charge: &Charge, decision: &Decision) -> Vec<Self> {
        let refund = |(limit, part): (usize, LimitPart<'_>)| {
            let units = part.cost.filter(|_| decision.has_charged(limit))?;
            Some(Self::Refund { limit, units, stamp: decision.stamp })
        };
        charge.parts(rules).enumerate().filter_map(refund).collect()
    }
}

impl<T> Answer<T> {
    #[inline]
    pub(crate) async fn get(self) -> T {
        match self {
            Self::Now(answer) => answer,
            Self::Later(wait) => wait.await,
        }
    }
}

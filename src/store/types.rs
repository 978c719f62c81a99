//! All that a limiter and a store say to each other.

use std::{pin::Pin, sync::Arc};

use smallvec::SmallVec;

use crate::{
    key::ClientAddr,
    limit::{Algorithm, Class, Fit, MAX_COUNT, Moment, Shape, Spending, Usage},
    util::{
        digest::KeyDigest,
        metrics::{Counter, Decisions},
        statuses::Statuses,
        time::Micros,
    },
};

/// A limit whose settings have been checked. A store reads only the first group of fields.
#[derive(Clone, Debug)]
pub(crate) struct Rule {
    /// Keeps this limit's state apart from that of other limits and Layers.
    pub(crate) id: KeyDigest,
    pub(crate) algorithm: Algorithm,
    pub(crate) class: Class,
    pub(crate) is_shadow: bool,
    /// Whether it is a cap whose next rule, a balance, takes what it has no room for.
    pub(crate) has_overage: bool,
    /// Whether it is that balance. A charge gives it no cost, since only the store can work that out.
    pub(crate) is_overage: bool,
    #[cfg(feature = "redis")]
    pub(crate) stored_name: Arc<str>,
    pub(crate) shape: Shape,

    pub(crate) name: Arc<str>,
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
    pub(crate) units_charged: Counter,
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
    /// It takes the place of the rule's own, if the request or an override gives another count.
    pub(crate) algorithm: Option<Algorithm>,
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
    pub(crate) usage: SmallVec<Usage, 4>,
    /// How much of a cap's cost was taken from the balance behind it.
    pub(crate) overage: u64,
}

/// A limit that refuses a charge.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Denied {
    /// Its position among the rules.
    pub(crate) limit: usize,
    pub(crate) fit: Fit,
}

/// Gives back some of what a [`Charge`] took under one limit, and takes some for good.
///
/// Caps and credits keep the two apart, and what they have spent never goes down. Other limits have
/// one count, which changes by the difference.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Adjustment {
    pub(crate) limit: usize,
    /// When the units were taken. Its date also says which of a cap's periods is spent from.
    pub(crate) stamp: Moment,
    pub(crate) released: u64,
    /// This is taken even past the limit.
    pub(crate) spent: u64,
}

/// The adjustments that one request makes in one step.
#[derive(Clone, Copy)]
pub(crate) struct Settlement<'a> {
    pub(crate) adjustments: &'a [Adjustment],
    pub(crate) listener: Option<&'a Listener>,
    /// Whether more will follow, so that a remote store may gather them for a moment.
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    pub(crate) can_wait: bool,
}

/// Hears what a request has spent under the limit at a position. It must be called with no lock held.
pub(crate) type Listener = Arc<dyn Fn(usize, Spending) + Send + Sync>;

/// How a key stands under one limit, and for a cap, what it spent in the period before.
pub(crate) type Statement = (Usage, Option<u64>);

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

/// The outcome of [`Limiter::top_up`](crate::Limiter::top_up) or [`debit`](crate::Limiter::debit).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopUp {
    /// False if the key has had one with this id before, so that nothing was changed.
    pub is_new: bool,
    /// The balance now, less what requests in progress have set aside. A debt is negative.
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

    /// Whether a meter in `unit` speaks to it.
    pub(crate) fn meters(&self, unit: Option<&str>) -> bool {
        self.is_metered && self.unit_name() == unit
    }

    /// Whether its charge stands, however the request ends, unless that is cancelled.
    #[inline]
    pub(crate) fn is_final(&self) -> bool {
        self.class == Class::Rate && !self.is_metered && self.refund_on.is_empty()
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
            Some(&Part { key, cost, ref algorithm }) => LimitPart {
                rule,
                key,
                cost,
                algorithm: algorithm.as_ref().unwrap_or(&rule.algorithm),
            },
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

    /// Returns what it costs under the rate limit at this position.
    #[inline]
    pub(crate) fn cost_under(&self, limit: usize) -> u64 {
        let part = self.parts.as_deref().and_then(|parts| parts.get(limit));
        part.map_or(self.cost, |part| part.cost.unwrap_or(0))
    }

    /// Returns this charge with the cost of the cap at `limit` divided between the `room` that it has
    /// and the balance behind it. Neither can refuse what the other pays for.
    pub(crate) fn split(&self, rules: &[Rule], limit: usize, room: u64) -> Self {
        let cost = self.part(rules, limit).cost;
        let shares = [
            cost.filter(|_| room > 0).map(|cost| cost.min(room)),
            cost.filter(|&cost| cost > room).map(|cost| cost - room),
        ];
        let part = |(position, part): (usize, LimitPart<'_>)| {
            let cost = shares.get(position.wrapping_sub(limit)).copied().unwrap_or(part.cost);
            Part { cost, ..part.to_part() }
        };
        Self { parts: Some(self.parts(rules).enumerate().map(part).collect()), ..*self }
    }
}

impl LimitPart<'_> {
    /// Returns the id of the state that it is about.
    #[inline]
    pub(crate) fn id(&self) -> KeyDigest {
        self.key.under(self.rule.id)
    }

    pub(crate) fn to_part(self) -> Part {
        let is_own = std::ptr::eq(self.algorithm, &self.rule.algorithm);
        Part {
            key: self.key,
            cost: self.cost,
            algorithm: (!is_own).then(|| self.algorithm.clone()),
        }
    }
}

impl Decision {
    /// Starts as an admission.
    #[inline]
    pub(crate) fn new(stamp: Moment) -> Self {
        Self { stamp, denied: None, shadow_hits: Vec::new(), usage: SmallVec::new(), overage: 0 }
    }

    #[inline]
    pub(crate) fn make_room_for_usage(&mut self, limits: usize) {
        while self.usage.len() < limits {
            self.usage.push(Usage::default());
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

    /// It was made at a time that is `lead` ahead of the clock, so its waits are that much longer.
    #[cold]
    pub(crate) fn allow_for_lead(&mut self, rules: &[Rule], lead: Micros) {
        let is_rate = |limit: usize| rules[limit].class == Class::Rate;
        if let Some(Denied { limit, fit: Fit::After(wait) }) = &mut self.denied
            && is_rate(*limit)
        {
            *wait += lead;
        }
        for (_, usage) in
            self.usage.iter_mut().enumerate().filter(|it| is_rate(it.0) && it.1.rises_in > 0)
        {
            usage.rises_in += lead;
        }
    }

    #[inline]
    pub(crate) fn has_charged(&self, limit: usize) -> bool {
        self.denied.is_none() && self.shadow_hits.iter().all(|hit| hit.limit != limit)
    }

    /// Returns how much of its cost under `rule` was taken from another.
    #[inline]
    pub(crate) fn overage_of(&self, rule: &Rule) -> u64 {
        if rule.has_overage { self.overage } else { 0 }
    }

    /// Returns what was taken under the limit at this position, of which `part` is asked.
    #[inline]
    pub(crate) fn taken(&self, limit: usize, part: LimitPart<'_>) -> u64 {
        match part.cost.filter(|_| self.has_charged(limit)) {
            _ if part.rule.is_overage => self.overage,
            cost => cost.map_or(0, |cost| cost - self.overage_of(part.rule)),
        }
    }
}

impl Adjustment {
    pub(crate) fn release(limit: usize, stamp: Moment, units: u64) -> Self {
        Self { limit, stamp, released: units, spent: 0 }
    }

    /// Returns how much of what is spent had been set aside.
    pub(crate) fn covered(&self) -> u64 {
        self.spent.min(self.released)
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

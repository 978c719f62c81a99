//! Settling charges once a request's cost is known.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Action, Context, Patience, RemoteLayer, Target};
use crate::{
    limit::{Class, MAX_COUNT, MAX_USED, Moment, Spending},
    store::types::{Adjustment, Charge, Decision, LimitPart, Listener, Rule, Settlement},
    util::{
        digest::KeyDigest,
        log,
        time::{MINUTE, Tick},
    },
};

/// Marks the stamp of a charge that the store took, so that it is not adjusted in the memory that
/// counts during an outage, nor the other way round. No clock gets this far.
const TAKEN_REMOTELY: u64 = 1 << 63;

/// The most changes that are joined into one operation.
const MAX_CHANGES: usize = 32;

/// The most requests that one change tells apart. In a long outage, later ones share an event.
const MAX_SPENDERS: usize = 1_024;

pub(super) fn stamped_remotely(tick: Tick) -> Tick {
    Tick(tick.0 | TAKEN_REMOTELY)
}

/// Adjustments of one key, on their way to the store.
#[derive(Default)]
pub(in crate::store) struct Changes {
    /// The slots and holds that this instance has let go of.
    pub(in crate::store) releases: SmallVec<Release, 2>,
    pub(in crate::store) list: Vec<LimitChange>,
}

pub(in crate::store) struct Release {
    /// That of the state which was held.
    pub(in crate::store) id: KeyDigest,
    pub(in crate::store) stamp: Moment,
    pub(in crate::store) units: u64,
}

/// A change to the state of the limit at one position.
pub(in crate::store) struct LimitChange {
    pub(in crate::store) target: Target,
    pub(in crate::store) limit: usize,
    pub(in crate::store) effect: Effect,
    /// It is as the store knows it.
    pub(in crate::store) stamp: Moment,
    pub(in crate::store) units: u64,
    /// How many of the units that are spent had been held.
    pub(in crate::store) covered: u64,
    /// Who is to hear of the spending, with the limit's position and their share of the units.
    spenders: Vec<(Listener, usize, u64)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum Effect {
    /// This and the next two are for windows and buckets.
    Add,
    Refund,
    /// Adds what was admitted in an outage, less what it has `covered` with refunds.
    Arrears,
    /// This is for caps and credits.
    Spend,
}

impl RemoteLayer {
    pub(in crate::store) fn settle(
        self: &Arc<Self>,
        rules: &Arc<[Rule]>,
        charge: &Charge,
        Settlement { adjustments, listener, can_wait }: Settlement<'_>,
    ) {
        let (key, mut changes) = (self.key(charge.key), Changes::default());
        for &adjustment in adjustments {
            let Adjustment { limit, mut stamp, released, spent } = adjustment;
            let part = charge.part(rules, limit);
            let is_remote = stamp.tick.0 & TAKEN_REMOTELY != 0;
            stamp.tick.0 &= !TAKEN_REMOTELY;
            if part.rule.class == Class::Concurrency
                || part.rule.class == Class::Rate && (!is_remote || spent > released)
            {
                self.adjust_alone(rules, charge, adjustment, is_remote);
            }
            let (effect, units) = match part.rule.class {
                Class::Rate if !is_remote => {
                    changes.list.extend(
                        self.counts_locally()
                            .then(|| LimitChange::arrears(rules, charge, adjustment)),
                    );
                    continue;
                }
                Class::Rate if spent >= released => (Effect::Add, spent - released),
                Class::Rate => (Effect::Refund, released - spent),
                // What was admitted in an outage holds nothing, and so has nothing to give back.
                _ => {
                    let release = Release { id: part.id(), stamp, units: released };
                    changes.releases.extend((is_remote && released > 0).then_some(release));
                    (Effect::Spend, spent)
                }
            };
            if released > spent {
                self.remote.cache.forget(key, part.id());
            } else if spent > released {
                self.remote.cache.mark_stale(key, part);
            }
            if units > 0 {
                let spenders = listener.filter(|_| effect == Effect::Spend);
                changes.push(LimitChange {
                    target: Target::new(rules, charge),
                    limit,
                    effect,
                    stamp,
                    units,
                    covered: if is_remote { adjustment.covered() } else { 0 },
                    spenders: spenders
                        .map(|it| (Arc::clone(it), limit, units))
                        .into_iter()
                        .collect(),
                });
            }
        }
        if !changes.is_empty() {
            let patience = if can_wait { Patience::Unhurried } else { Patience::None };
            self.send(key, charge.now.into(), patience, Action::Adjust(changes));
        } else if !can_wait {
            self.remote.link.hurry(key);
        }
    }
}

impl Changes {
    /// Returns the changes that tell the store of the rate limits which `decision` has charged alone.
    pub(super) fn arrears(rules: &Arc<[Rule]>, charge: &Charge, decision: &Decision) -> Self {
        let change = |(limit, part): (usize, LimitPart<'_>)| {
            let spent = Some(decision.taken(limit, part))
                .filter(|&it| it > 0 && part.rule.class == Class::Rate)?;
            Some(LimitChange::arrears(
                rules,
                charge,
                Adjustment { limit, stamp: decision.stamp, released: 0, spent },
            ))
        };
        Self {
            list: charge.parts(rules).enumerate().filter_map(change).collect(),
            ..Self::default()
        }
    }

    fn is_empty(&self) -> bool {
        self.list.is_empty() && self.releases.is_empty()
    }

    /// Of what was admitted in an outage, keeps only what has not come back with time since.
    pub(super) fn seal(&mut self, layer: &RemoteLayer) {
        for change in self.list.iter_mut().filter(|change| change.effect == Effect::Arrears) {
            let still_used = layer.own_share_in_use(&change.target, change.limit);
            change.units =
                change.units.saturating_sub(std::mem::take(&mut change.covered)).min(still_used);
        }
        self.list.retain(|change| change.units > 0);
    }

    /// A busy key's changes add up, so that a stream or an outage takes the room of one.
    pub(super) fn absorb(&mut self, next: &mut Self) -> bool {
        let is_new = |change: &&LimitChange| !self.list.iter().any(|own| own.can_absorb(change));
        let has_room = self.list.len() + next.list.iter().filter(is_new).count() <= MAX_CHANGES;
        if has_room {
            next.list.drain(..).for_each(|change| self.push(change));
            for release in next.releases.drain(..) {
                let is_alike = |own: &&mut Release| {
                    (own.id, own.stamp.unix) == (release.id, release.stamp.unix)
                };
                match self.releases.iter_mut().rev().take(4).find(is_alike) {
                    Some(own) => own.units += release.units,
                    None => self.releases.push(release),
                }
            }
        }
        has_room
    }

    /// The store has made the changes. A refusal that came in meanwhile is from before them.
    pub(in crate::store) fn forget_refusals(&self, context: &Context<'_>) {
        for release in &self.releases {
            context.layer.remote.cache.forget(context.key, release.id);
        }
    }

    fn push(&mut self, change: LimitChange) {
        let Some(own) = self.list.iter_mut().find(|own| own.can_absorb(&change)) else {
            return self.list.push(change);
        };
        let most = if change.effect == Effect::Spend { MAX_USED } else { MAX_COUNT };
        own.units = (own.units + change.units).min(most);
        own.stamp.unix = own.stamp.unix.max(change.stamp.unix);
        own.covered = (own.covered + change.covered).min(most);
        for (listener, limit, units) in change.spenders {
            let is_full = own.spenders.len() >= MAX_SPENDERS;
            match own.spenders.iter_mut().rfind(|own| is_full || Arc::ptr_eq(&own.0, &listener)) {
                Some((_, _, own)) => *own = own.saturating_add(units),
                None => own.spenders.push((listener, limit, units)),
            }
        }
    }
}

impl LimitChange {
    fn arrears(rules: &Arc<[Rule]>, charge: &Charge, adjustment: Adjustment) -> Self {
        let Adjustment { limit, stamp, released, spent } = adjustment;
        let (target, effect) = (Target::new(rules, charge), Effect::Arrears);
        Self { target, limit, effect, stamp, units: spent, covered: released, spenders: Vec::new() }
    }

    /// Returns the positions of its limit, and of any balance behind that.
    pub(in crate::store) fn limits(&self) -> std::ops::Range<usize> {
        self.limit..self.limit + 1 + usize::from(self.target.rules[self.limit].has_overage)
    }

    fn can_absorb(&self, other: &Self) -> bool {
        let terms = |change: &'_ Self| {
            // Periods end on whole minutes, and a balance has none.
            let is_cap = change.target.rules[change.limit].class == Class::Cap;
            let period = is_cap.then_some((change.stamp.unix / MINUTE, change.stamp.billing_day));
            (change.effect, period, change.limits().len())
        };
        let is_same_limit = |(own, others)| {
            let (own, others) = (self.target.part(own), other.target.part(others));
            own.id() == others.id() && own.algorithm == others.algorithm
        };
        self.effect != Effect::Refund
            && terms(self) == terms(other)
            && self.limits().zip(other.limits()).all(is_same_limit)
    }

    /// The store has made the change, and `spendings` has what each of its limits took for good.
    pub(in crate::store) fn finish(&mut self, spendings: &mut [Spending], context: &Context<'_>) {
        let remote = &context.layer.remote;
        for part in self.limits().map(|limit| self.target.part(limit)) {
            match self.effect {
                Effect::Refund => remote.cache.forget(context.key, part.id()),
                _ => remote.cache.mark_stale(context.key, part),
            }
        }
        for (listener, first, mut units) in self.spenders.drain(..) {
            for (rest, limit) in spendings.iter_mut().zip(first..) {
                let share = units.min(rest.after - rest.before);
                let spending = Spending { after: rest.before + share, ..*rest };
                (rest.before, units) = (spending.after, units - share);
                let listener = Arc::clone(&listener);
                if share > 0
                    && !remote.events.send(Box::new(move || listener(limit, spending)))
                    && remote.lost_events.take(context.now.tick)
                {
                    log::emit(
                        || tracing::error!(target: "tower_quota", "the `on_usage` hook is too slow, and events are being dropped"),
                    );
                }
            }
        }
    }
}

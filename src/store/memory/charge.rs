//! Charging all of a request's limits, or none.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::{
    Memory,
    shard::{IdOf, Kept, Locked, Tables},
    table::{Entry, Expiry, Id},
};
use crate::{
    limit::{Class, Fit, Moment, Usage, each_kind},
    store::types::{Charge, Decision, LimitPart, Rule},
};

/// What a visit to a limit does if the cost fits.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Look,
    Take,
    /// It was seen to fit, and takes it even if the store has since run out of room.
    Confirm,
}

/// The locked shards of one charge. Most charges have one, and each scope can add another.
struct Shards<'a> {
    first: Locked<'a>,
    first_index: usize,
    others: Vec<(usize, Locked<'a>)>,
}

impl Memory {
    /// There must be at least one rule.
    #[inline]
    pub(in crate::store) fn charge(
        &self,
        rules: &[Rule],
        charge: &Charge,
        wants_usage: bool,
    ) -> Decision {
        let mut decision = Decision::new(charge.now);
        self.sweep_if_due(charge.now);
        self.decide(rules, charge, wants_usage, &mut decision);
        decision
    }

    fn decide(&self, rules: &[Rule], charge: &Charge, wants_usage: bool, decision: &mut Decision) {
        let mut shards = self.lock_all(charge);
        if wants_usage {
            decision.usage.resize(rules.len(), Usage::default());
        }
        let mut visit = |limit, mode, decision: &mut Decision| {
            let part = charge.part(rules, limit);
            let tables = shards.get(|| self.index_of(part.key));
            let Decision { stamp, usage, .. } = decision;
            self.visit(tables, part, mode, stamp, usage.get_mut(limit))
        };

        // The last limit is checked and charged in one visit, so a lone limit needs only that one.
        let last = rules.len() - 1;
        loop {
            let mut others_fit = true;
            for (limit, rule) in rules[..last].iter().enumerate() {
                others_fit &= visit(limit, Mode::Look, decision) == Fit::Now || rule.is_shadow;
            }
            let fit = visit(last, if others_fit { Mode::Take } else { Mode::Look }, decision);
            if others_fit && (fit == Fit::Now || rules[last].is_shadow) {
                decision.weigh(last, &rules[last], fit);
                for (limit, rule) in rules[..last].iter().enumerate() {
                    let mode = if rule.is_shadow { Mode::Take } else { Mode::Confirm };
                    let fit = visit(limit, mode, decision);
                    decision.weigh(limit, rule, fit);
                }
                break;
            }

            // A later limit may have moved the time forward, and by then the cost may fit after all.
            decision.usage.resize(rules.len(), Usage::default());
            for (limit, rule) in rules.iter().enumerate() {
                let fit = visit(limit, Mode::Look, decision);
                decision.weigh(limit, rule, fit);
            }
            decision.shadow_hits.clear();
            if decision.denied.is_some() {
                break;
            }
        }

        if self.budget.needs_attention() {
            let others = shards.others.into_iter().map(|(_, tables)| tables);
            self.keep_within_bounds(others.chain([shards.first]), decision.stamp);
        }
    }

    /// Moves `now` forward if the state has seen a later moment.
    #[inline(never)]
    fn visit(
        &self,
        tables: &mut Tables,
        part: LimitPart<'_>,
        mode: Mode,
        now: &mut Moment,
        usage: Option<&mut Usage>,
    ) -> Fit {
        each_kind!(part.algorithm, |kind| self.visit_kind(kind, tables, part, mode, now, usage))
    }

    #[inline(always)]
    fn visit_kind<K: Kept>(
        &self,
        kind: &K,
        tables: &mut Tables,
        part: LimitPart<'_>,
        mode: Mode,
        now: &mut Moment,
        mut usage: Option<&mut Usage>,
    ) -> Fit {
        let id = Id::new(part.key, part.rule.id);
        let is_taken = |fit| fit == Fit::Now && mode != Mode::Look && part.cost.is_some();
        let can_keep = !K::CLASS.is_durable() || self.can_persist.load(Relaxed);
        let mut step = Step { kind, cost: part.cost, mode, now, usage: &mut usage };

        let table = K::table(tables);
        let Some(fit) = table.update(id, &self.budget, |entry| step.apply(entry, can_keep)) else {
            return self.visit_newcomer(step, tables, id, can_keep);
        };
        if K::CLASS.is_durable() && is_taken(fit) {
            table.note_change(id);
        }
        fit
    }

    #[cold]
    fn visit_newcomer<K: Kept>(
        &self,
        mut step: Step<'_, '_, K>,
        tables: &mut Tables,
        id: IdOf<K>,
        can_keep: bool,
    ) -> Fit {
        let needs_pin = K::CLASS != Class::Rate && step.cost.is_some();
        let has_room = !needs_pin || tables.make_room_to_pin(&self.budget, *step.now);
        let mut entry = tables.new_entry(step.kind, id, *step.now);
        let fit = step.apply(&mut entry, can_keep && has_room);
        if fit == Fit::Unknown && can_keep {
            self.budget.note_no_room();
        }
        if fit == Fit::Now && step.mode != Mode::Look && step.cost.is_some() {
            K::table(tables).insert(entry, &self.budget);
        }
        fit
    }

    pub(in crate::store) fn usage(&self, rules: &[Rule], charge: &Charge) -> SmallVec<[Usage; 2]> {
        let mut shards = self.lock_all(charge);
        let usage_of = |part: LimitPart<'_>| {
            let (mut usage, mut now) = (Usage::default(), charge.now);
            let (tables, part) =
                (shards.get(|| self.index_of(part.key)), LimitPart { cost: None, ..part });
            self.visit(tables, part, Mode::Look, &mut now, Some(&mut usage));
            usage
        };
        charge.parts(rules).map(usage_of).collect()
    }

    /// Shards are always locked in the order of their positions, so two charges cannot deadlock.
    #[inline]
    fn lock_all(&self, charge: &Charge) -> Shards<'_> {
        let lock = |index: usize| self.shards[index].lock();
        let Some(parts @ [_, ..]) = charge.parts.as_deref() else {
            let first_index = self.index_of(charge.key);
            return Shards { first: lock(first_index), first_index, others: Vec::new() };
        };
        let mut indices: SmallVec<[_; 8]> =
            parts.iter().map(|part| self.index_of(part.key)).collect();
        indices.sort_unstable();
        indices.dedup();
        let first = lock(indices[0]);
        let others = indices[1..].iter().map(|&index| (index, lock(index))).collect();
        Shards { first, first_index: indices[0], others }
    }
}

impl Shards<'_> {
    #[inline]
    fn get(&mut self, index: impl FnOnce() -> usize) -> &mut Tables {
        let index = if self.others.is_empty() { self.first_index } else { index() };
        match self.others.iter_mut().find(|(other, _)| *other == index) {
            Some((_, tables)) => tables,
            None => &mut self.first,
        }
    }
}

/// One visit's arguments.
struct Step<'a, 'b, K> {
    kind: &'a K,
    cost: Option<u64>,
    mode: Mode,
    now: &'a mut Moment,
    usage: &'a mut Option<&'b mut Usage>,
}

impl<K: Kept> Step<'_, '_, K> {
    #[inline(always)]
    fn apply(&mut self, entry: &mut Entry<K::State>, can_keep: bool) -> Fit {
        let (kind, state) = (self.kind, &mut entry.state);
        self.now.tick = self.now.tick.max(kind.latest(state));
        let now = *self.now;
        let fit = match self.cost.filter(|_| self.mode != Mode::Confirm) {
            Some(cost) if can_keep => kind.fit(state, now, cost),
            Some(cost) => kind.fit(state, now, cost).max(Fit::Unknown),
            None => Fit::Now,
        };
        if let Some(cost) = self.cost.filter(|_| fit == Fit::Now && self.mode != Mode::Look) {
            kind.commit(state, now, cost);
            entry.expiry = Expiry::at(kind.expires_at(state, now));
        }
        if let Some(usage) = self.usage {
            **usage = kind.usage(state, now);
        }
        fit
    }
}

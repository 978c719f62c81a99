//! Charging all of a request's limits, or none.

use std::{hint::black_box, sync::atomic::Ordering::Relaxed};

use smallvec::SmallVec;

use super::{
    Memory,
    shard::{IdOf, Kept, Locked, Tables},
    table::{Entry, Expiry, Id, Stored},
};
use crate::{
    limit::{Algorithm, CLOCK_SLACK, Class, Fit, Moment, Usage, each_kind},
    store::types::{Charge, Decision, LimitPart, Rule, Statement},
    util::digest::KeyDigest,
};

/// What a visit to a limit does if the cost fits.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Intent {
    Look,
    Take,
    /// It was seen to fit, and takes it even if the store has since run out of room.
    Confirm,
}

/// The locked shards of a charge, each after its position.
pub(super) type Shards<'a> = SmallVec<(usize, Locked<'a>), 4>;

impl Memory {
    /// There must be at least one rule, and `decision` must be new.
    pub(in crate::store) fn charge(
        &self,
        rules: &[Rule],
        charge: &Charge,
        wants_usage: bool,
        decision: &mut Decision,
    ) {
        self.sweep_if_due(&charge.now);
        if wants_usage {
            decision.make_room_for_usage(rules.len());
        }
        if charge.parts.is_some() {
            self.charge_parts(rules, charge, decision);
        } else {
            self.charge_whole(rules, charge, decision);
        }
        if decision.stamp.tick > charge.now.tick {
            decision.allow_for_lead(rules, decision.stamp.tick.since(charge.now.tick));
        }
    }

    /// All of the limits have one key, and so one shard.
    #[inline(always)]
    fn charge_whole(&self, rules: &[Rule], charge: &Charge, decision: &mut Decision) {
        let mut tables = self.lock(charge.key);
        if rules.len() > 1 {
            rules.iter().for_each(|rule| fetch(&mut tables, charge.key, rule));
        }
        decide(rules, decision, |limit, intent, now, usage| {
            self.visit(&mut tables, charge.part(rules, limit), intent, now, usage)
        });
        self.keep_within_bounds([tables], decision.stamp);
    }

    /// Each part has its own key, and so perhaps its own shard.
    #[inline(never)]
    fn charge_parts(&self, rules: &[Rule], charge: &Charge, decision: &mut Decision) {
        let mut shards = self.lock_all(charge);
        for part in charge.parts(rules) {
            fetch(self.among(&mut shards, part.key), part.key, part.rule);
        }
        let cap = rules.iter().position(|rule| rule.has_overage);
        let split = cap.map(|limit| {
            let room = self.look(&mut shards, charge.part(rules, limit), charge.now).remaining();
            let split = charge.split(rules, limit, room);
            decision.overage = split.part(rules, limit + 1).cost.unwrap_or(0);
            split
        });
        let charge = split.as_ref().unwrap_or(charge);
        decide(rules, decision, |limit, intent, now, usage| {
            let part = charge.part(rules, limit);
            self.visit(self.among(&mut shards, part.key), part, intent, now, usage)
        });
        self.keep_within_bounds(shards.into_iter().map(|(_, tables)| tables), decision.stamp);
    }

    /// Moves `now` forward if the state has seen a later moment.
    #[inline(never)]
    fn visit(
        &self,
        tables: &mut Tables,
        part: LimitPart<'_>,
        intent: Intent,
        now: &mut Moment,
        usage: Option<&mut Usage>,
    ) -> Fit {
        each_kind!(part.algorithm, |kind| self.visit_kind(kind, tables, part, intent, now, usage))
    }

    #[inline(always)]
    fn visit_kind<K: Kept>(
        &self,
        kind: &K,
        tables: &mut Tables,
        part: LimitPart<'_>,
        intent: Intent,
        now: &mut Moment,
        mut usage: Option<&mut Usage>,
    ) -> Fit {
        let id = Id::new(part.key, part.rule.id);
        let can_keep = !K::CLASS.is_durable() || self.can_persist.load(Relaxed);
        let mut visit = Visit { kind, cost: part.cost, intent, now, usage: &mut usage };

        let table = K::table(tables);
        let known = table.update(id, &self.budget, |entry| {
            (kind.move_period(&mut entry.state, *visit.now), visit.apply(entry, can_keep))
        });
        let Some((has_moved, fit)) = known else {
            return self.visit_newcomer(visit, tables, id, can_keep);
        };
        if has_moved {
            table.note_change(id);
        }
        fit
    }

    #[cold]
    fn visit_newcomer<K: Kept>(
        &self,
        mut visit: Visit<'_, '_, K>,
        tables: &mut Tables,
        id: IdOf<K>,
        can_keep: bool,
    ) -> Fit {
        let needs_pin = K::CLASS != Class::Rate && visit.cost.is_some();
        let has_room = !needs_pin || tables.make_room_to_pin(&self.budget, *visit.now);
        let mut entry = tables.new_entry(visit.kind, id, *visit.now);
        let fit = visit.apply(&mut entry, can_keep && has_room);
        if fit == Fit::Unknown && can_keep {
            self.budget.note_no_room();
        }
        if fit == Fit::Now && visit.intent != Intent::Look && visit.cost.is_some() {
            K::table(tables).insert(entry, &self.budget);
        }
        fit
    }

    pub(in crate::store) fn usage(&self, rules: &[Rule], charge: &Charge) -> Vec<Statement> {
        let (mut shards, now) = (self.lock_all(charge), charge.now);
        let statement = |part: LimitPart<'_>| {
            let usage = self.look(&mut shards, part, now);
            let Algorithm::Cap(cap) = part.algorithm else { return (usage, None) };
            let (tables, id) = (self.among(&mut shards, part.key), part.id());
            let known = tables.caps.get(id).map(|entry| entry.state);
            (
                usage,
                cap.previous(&known.unwrap_or_else(|| tables.new_entry(cap, id, now).state), now),
            )
        };
        charge.parts(rules).map(statement).collect()
    }

    fn look(&self, shards: &mut Shards<'_>, part: LimitPart<'_>, mut now: Moment) -> Usage {
        let (mut usage, tables) = (Usage::default(), self.among(shards, part.key));
        self.visit(
            tables,
            LimitPart { cost: None, ..part },
            Intent::Look,
            &mut now,
            Some(&mut usage),
        );
        usage
    }

    /// Shards are always locked in the order of their positions, so two charges cannot deadlock.
    #[inline(always)]
    pub(super) fn lock_all(&self, charge: &Charge) -> Shards<'_> {
        let mut shards = Shards::new();
        let Some(parts) = &charge.parts else {
            shards.push((self.index_of(charge.key), self.lock(charge.key)));
            return shards;
        };
        let mut indices = SmallVec::<usize, 8>::new();
        for part in &**parts {
            let index = self.index_of(part.key);
            if !indices.contains(&index) {
                indices.push(index);
            }
        }
        indices.sort_unstable();
        for &index in &indices {
            shards.push((index, self.shards[index].lock()));
        }
        shards
    }

    #[inline]
    pub(super) fn among<'a>(&self, shards: &'a mut Shards<'_>, key: KeyDigest) -> &'a mut Tables {
        let index = self.index_of(key);
        &mut shards.iter_mut().find(|(locked, _)| *locked == index).expect("it was locked").1
    }
}

/// Brings a limit's entry into the processor's cache. Doing that for all limits first makes their
/// waits for memory overlap.
#[inline(always)]
fn fetch(tables: &mut Tables, key: KeyDigest, rule: &Rule) {
    fn fetch_kind<K: Kept>(_: &K, tables: &mut Tables, key: KeyDigest, rule: &Rule) {
        black_box(
            K::table(tables).get(Id::new(key, rule.id)).map(|entry| entry.state.heap_bytes()),
        );
    }
    each_kind!(&rule.algorithm, |kind| fetch_kind(kind, tables, key, rule));
}

/// Takes from all of `rules` or from none. `visit` is given a rule's position.
#[inline(always)]
fn decide(
    rules: &[Rule],
    decision: &mut Decision,
    mut visit: impl FnMut(usize, Intent, &mut Moment, Option<&mut Usage>) -> Fit,
) {
    while !take_all(rules, decision, &mut visit) && !explain(rules, decision, &mut visit) {}
}

/// Says whether the cost fitted, and so was taken.
#[inline(always)]
fn take_all(
    rules: &[Rule],
    decision: &mut Decision,
    visit: &mut impl FnMut(usize, Intent, &mut Moment, Option<&mut Usage>) -> Fit,
) -> bool {
    let last = rules.len() - 1;
    for (limit, rule) in rules[..last].iter().enumerate() {
        if visit(limit, Intent::Look, &mut decision.stamp, None) != Fit::Now && !rule.is_shadow {
            return false;
        }
    }
    // The last limit is checked and charged in one visit, so a lone limit needs only that one.
    for (limit, rule) in rules.iter().enumerate().rev() {
        let intent = if limit == last || rule.is_shadow { Intent::Take } else { Intent::Confirm };
        let fit = visit(limit, intent, &mut decision.stamp, decision.usage.get_mut(limit));
        if fit != Fit::Now && !rule.is_shadow {
            return false;
        }
        decision.weigh(limit, rule, fit);
    }
    true
}

/// Finds the longest wait, and says whether there is one. A later limit may have moved the time
/// forward, and by then the cost may fit after all.
#[inline(never)]
fn explain(
    rules: &[Rule],
    decision: &mut Decision,
    visit: &mut impl FnMut(usize, Intent, &mut Moment, Option<&mut Usage>) -> Fit,
) -> bool {
    decision.make_room_for_usage(rules.len());
    for (limit, rule) in rules.iter().enumerate() {
        let fit = visit(limit, Intent::Look, &mut decision.stamp, decision.usage.get_mut(limit));
        decision.weigh(limit, rule, fit);
    }
    decision.shadow_hits.clear();
    decision.denied.is_some()
}

/// Time stands still for state that is ahead of the clock, unless that would block its key for longer
/// than its period.
#[cold]
fn follow_clock<K: Kept>(kind: &K, state: &mut K::State, now: &mut Moment) {
    if kind.latest(state).since(now.tick) > kind.period().max(CLOCK_SLACK) {
        kind.step_back(state, now.tick);
    }
    now.tick = now.tick.max(kind.latest(state));
}

/// One visit's arguments.
struct Visit<'a, 'b, K> {
    kind: &'a K,
    cost: Option<u64>,
    intent: Intent,
    now: &'a mut Moment,
    usage: &'a mut Option<&'b mut Usage>,
}

impl<K: Kept> Visit<'_, '_, K> {
    #[inline(always)]
    fn apply(&mut self, entry: &mut Entry<K::State>, can_keep: bool) -> Fit {
        let (kind, state) = (self.kind, &mut entry.state);
        if kind.latest(state) > self.now.tick {
            follow_clock(kind, state, self.now);
        }
        let now = *self.now;
        let fit = match self.cost.filter(|_| self.intent != Intent::Confirm) {
            Some(cost) if can_keep => kind.fit(state, now, cost),
            Some(cost) => kind.fit(state, now, cost).max(Fit::Unknown),
            None => Fit::Now,
        };
        if let Some(cost) = self.cost.filter(|_| fit == Fit::Now && self.intent != Intent::Look) {
            kind.commit(state, now, cost);
            if kind.may_outlast(state, entry.expiry.tick()) {
                entry.expiry = Expiry::at(kind.expires_at(state, now));
            }
        }
        if let Some(usage) = self.usage {
            **usage = kind.usage(state, now);
        }
        fit
    }
}

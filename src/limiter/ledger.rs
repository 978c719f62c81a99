//! What a request has been charged so far, and settling that against what it turns out to owe.
//!
//! A refund is made out of the record of what was taken, so it cannot return more than that.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Engine, Meter, RuleSet};
use crate::{
    limit::{Class, Fit, MAX_COUNT, Moment},
    reply::{Caller, Refusal, Report, Responder},
    store::types::{Adjustment, Charge, Decision, LimitPart, Part, Rule},
};

/// The most charges to one limit that a request remembers apart, however long it streams.
const MAX_CHARGES: usize = 128;

/// How a request ended, as far as is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The caller hung up, or the handler panicked. Neither makes anything free.
    Unknown,
    /// An HTTP status, or the one that a gRPC status stands for.
    Status(u16),
    /// An inner Layer refused it, or its permit was cancelled.
    Cancelled,
}

/// The request's own hold on its ledger. Dropping it settles the ledger and frees any slot.
#[derive(Debug)]
pub(crate) struct OpenLedger(Arc<Ledger>);

/// One request's charges under one Layer. The request's meters share it, and may outlive the request.
#[derive(Debug)]
pub(super) struct Ledger {
    engine: Arc<Engine>,
    set: Arc<RuleSet>,
    charge: Charge,
    admission: Decision,
    /// It is kept for the log, should a reservation be refused.
    caller: Option<Box<Caller>>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// There is one for each of the set's limits.
    lines: SmallVec<[Line; 2]>,
    ending: Ending,
    is_closed: bool,
}

/// What a request owes one limit, and what that limit holds of it.
#[derive(Debug)]
struct Line {
    /// What admission charged.
    cost: u64,
    reserved: Option<u64>,
    added: Option<u64>,
    /// Whether work has been added in any unit, so that no status makes the request free.
    has_work: bool,
    /// The limit counts none of the request, as when it is a shadow limit that would have refused.
    is_spared: bool,
    /// A reservation in another unit was refused, which may be why the request ends in an error.
    is_excused: bool,
    held: u64,
    /// When each part of that was charged, since a refund must go to the right period.
    charges: SmallVec<[(Moment, u64); 1]>,
}

/// What one reservation added to each line's reservation and to what it holds.
pub(super) struct Reservation(SmallVec<[(u64, u64); 2]>);

impl OpenLedger {
    #[inline]
    pub(super) fn new(
        engine: &Arc<Engine>,
        set: &Arc<RuleSet>,
        charge: &Charge,
        admission: &Decision,
        caller: &dyn Fn() -> Caller,
    ) -> Self {
        let line = |(limit, part): (usize, LimitPart<'_>)| {
            let (cost, is_spared) =
                (part.cost.unwrap_or(0), part.cost.is_none() || !admission.has_charged(limit));
            let held = if is_spared || admission.is_on_trust { 0 } else { cost };
            Line {
                cost,
                reserved: None,
                added: None,
                has_work: false,
                is_spared,
                is_excused: false,
                held,
                charges: [(admission.stamp, held)].into(),
            }
        };
        let lines = charge.parts(&set.rules).enumerate().map(line).collect();
        Self(Arc::new(Ledger {
            engine: Arc::clone(engine),
            set: Arc::clone(set),
            charge: charge.clone(),
            admission: admission.clone(),
            caller: set.meter_units.is_some().then(|| Box::new(caller())),
            state: Mutex::new(State { lines, ending: Ending::Unknown, is_closed: false }),
        }))
    }

    pub(crate) fn responder(&self) -> &Responder {
        &self.0.engine.responder
    }

    pub(crate) fn has_meter(&self) -> bool {
        self.0.caller.is_some()
    }

    /// Whether there is more to learn or to hold once the response's status is known.
    pub(crate) fn outlasts_status(&self) -> bool {
        self.has_meter() || self.0.set.rules.iter().any(|rule| rule.class == Class::Concurrency)
    }

    pub(crate) fn connect(&self, meter: &mut Meter) {
        meter.ledgers.push(Arc::clone(&self.0));
    }

    pub(crate) fn set_ending(&self, ending: Ending) {
        self.0.state.lock().ending = ending;
    }

    /// Returns the usage at admission, brought up to what the request now owes.
    pub(crate) fn report(&self) -> Report {
        let Ledger { set, charge, admission, state, .. } = &*self.0;
        let (state, mut decision) = (state.lock(), admission.clone());
        for ((part, line), usage) in
            charge.parts(&set.rules).zip(&state.lines).zip(&mut decision.usage)
        {
            if part.rule.class != Class::Concurrency {
                let used = usage.used.saturating_sub(line.cost) + line.due(part.rule, state.ending);
                *usage = part.algorithm.restated(*usage, used);
            }
        }
        Report::new(&set.rules, charge, decision)
    }
}

impl Drop for OpenLedger {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.is_closed = true;
        self.0.settle(&mut state, Line::due);
        for line in &mut state.lines {
            line.reserved = line.reserved.map(|reserved| reserved.min(line.held));
        }
    }
}

impl Ledger {
    /// Returns the Layer's own copy of the name `unit`, if it has such a unit.
    pub(super) fn unit(&self, unit: &str) -> Option<&Arc<str>> {
        self.set.meter_units.as_deref()?.iter().find(|known| ***known == *unit)
    }

    pub(super) fn refuse_unit(&self, unit: &str) -> Refusal {
        let known = self.set.meter_units.as_deref().unwrap_or_default();
        let mistake = format!(
            "a meter was asked for the unit {unit:?}; there are {known:?}, and a Layer declares each with `.unit(..)`"
        );
        self.engine.responder.refuse_mistake(mistake, self.caller(), self.now().tick)
    }

    /// Makes sure that `units` more than are reserved or used so far are paid for.
    ///
    /// The ledger is unlocked while the store answers, so it is read again afterwards.
    pub(super) async fn reserve(
        &self,
        unit: Option<&str>,
        units: u64,
    ) -> Result<Reservation, Refusal> {
        let rules = &self.set.rules;
        let is_metered = |rule: &Rule| rule.is_metered && rule.unit_name() == unit;
        let mut made = Reservation(rules.iter().map(|_| (0, 0)).collect());
        let mut is_on_trust = false;
        loop {
            let charge = {
                let lines = &mut self.state.lock().lines;
                let missing = |part: LimitPart<'_>, line: &Line| {
                    let is_open = is_metered(part.rule) && !line.is_spared;
                    let cost = line
                        .total(units)
                        .checked_sub(line.held)
                        .filter(|&cost| is_open && cost > 0);
                    Part { cost: cost.map(|cost| part.rule.units(cost)), ..part.to_part() }
                };
                let parts: Arc<[_]> = self
                    .charge
                    .parts(rules)
                    .zip(&*lines)
                    .map(|(part, line)| missing(part, line))
                    .collect();
                if is_on_trust || parts.iter().all(|part| part.cost.is_none()) {
                    for ((_, line), (reserved, _)) in
                        rules.iter().zip(lines).zip(&mut made.0).filter(|it| is_metered(it.0.0))
                    {
                        let total = line.total(units);
                        *reserved = total - line.reserved.replace(total).unwrap_or(0);
                    }
                    return Ok(made);
                }
                Charge { parts: Some(parts), now: self.now(), ..self.charge }
            };
            let mut decision = Decision::new(charge.now);
            if let Some(later) = self.engine.charge(&self.set, &charge, true, &mut decision) {
                decision = later.await;
            }
            if decision.denied.is_some() {
                return Err(self.refuse(&charge, decision, unit, units));
            }
            self.engine.note_shadow_hits(&self.set, &decision, charge.now.tick, &|| self.caller());
            is_on_trust = decision.is_on_trust;
            let lines = &mut self.state.lock().lines;
            for (limit, (part, line)) in charge.parts(rules).zip(lines).enumerate() {
                line.is_spared |= !decision.has_charged(limit);
                if let Some(cost) = part.cost.filter(|_| !line.is_spared && !is_on_trust) {
                    line.hold(decision.stamp, cost);
                    made.0[limit].1 += cost;
                }
            }
        }
    }

    fn refuse(
        &self,
        charge: &Charge,
        mut decision: Decision,
        unit: Option<&str>,
        units: u64,
    ) -> Refusal {
        let state = self.state.lock();
        for (limit, (part, line)) in charge.parts(&self.set.rules).zip(&state.lines).enumerate() {
            // The store saw only what was missing, and waiting is no use if the whole is too large.
            if part.cost.is_some()
                && part.algorithm.capacity().is_some_and(|most| most < line.total(units))
            {
                decision.weigh(limit, part.rule, Fit::Never);
            }
            // The request is about to be let off what it holds, so the caller has that much more room.
            let is_let_off = line.reserved.is_none() || part.rule.unit_name() != unit;
            if part.rule.is_metered && is_let_off && line.added.is_none() {
                decision.usage[limit].used = decision.usage[limit].used.saturating_sub(line.held);
            }
        }
        drop(state);
        self.engine.refuse(&self.set, charge, decision, self.caller())
    }

    /// Takes back a reservation that another Layer's limit has refused.
    pub(super) fn cancel(&self, Reservation(made): Reservation) {
        let lines = &mut self.state.lock().lines;
        for (line, (reserved, _)) in lines.iter_mut().zip(&made) {
            line.reserved = line.reserved.map(|total| total.saturating_sub(*reserved));
        }
        self.adjust(lines, |limit, line| line.held.saturating_sub(made[limit].1));
    }

    /// A request whose first reservation is refused has done nothing to pay for.
    pub(super) fn waive_cost(&self, unit: Option<&str>) {
        for (rule, line) in self.set.rules.iter().zip(&mut self.state.lock().lines) {
            if rule.unit_name() == unit {
                line.reserved.get_or_insert(0);
            } else {
                line.is_excused = true;
            }
        }
    }

    pub(super) fn add(&self, unit: Option<&str>, units: u64) {
        let mut state = self.state.lock();
        for (rule, line) in self.set.rules.iter().zip(&mut state.lines) {
            line.has_work |= units > 0;
            if rule.unit_name() == unit {
                line.added = Some(line.added.unwrap_or(0).saturating_add(units));
            }
        }
        // The work has gone on after the caller left, and is not free for that. Anything that has
        // been reserved since then stays held until the last meter is dropped.
        if state.is_closed {
            self.settle(&mut state, |line, rule, ending| line.due(rule, ending).max(line.held));
        }
    }

    fn settle(
        &self,
        State { lines, ending, .. }: &mut State,
        due: impl Fn(&Line, &Rule, Ending) -> u64,
    ) {
        self.adjust(lines, |limit, line| due(line, &self.set.rules[limit], *ending));
    }

    /// Makes each limit hold what `target` says, in one step.
    fn adjust(&self, lines: &mut [Line], target: impl Fn(usize, &Line) -> u64) {
        if lines.iter().enumerate().all(|(limit, line)| line.held == target(limit, line)) {
            return;
        }
        let (now, mut adjustments) = (self.now(), SmallVec::<[_; 4]>::new());
        for (limit, line) in lines.iter_mut().enumerate() {
            let target = target(limit, line);
            if let Some(units @ 1..) = target.checked_sub(line.held) {
                line.hold(now, units);
                adjustments.push(Adjustment::Charge { limit, units, stamp: self.admission.stamp });
            }
            while let Some((stamp, units)) = line.release_above(target) {
                adjustments.push(Adjustment::Refund { limit, units, stamp });
            }
        }
        self.engine.store.adjust(
            &self.set.rules,
            &Charge { now, ..self.charge.clone() },
            &adjustments,
        );
    }

    fn now(&self) -> Moment {
        self.engine.now(self.charge.now.billing_day)
    }

    fn caller(&self) -> Caller {
        self.caller.as_deref().cloned().unwrap_or_default()
    }
}

/// A reservation made after the request ended has had nothing to settle it until now.
impl Drop for Ledger {
    fn drop(&mut self) {
        if self.caller.is_some() {
            self.settle(&mut self.state.lock(), Line::due);
        }
    }
}

impl Line {
    fn due(&self, rule: &Rule, ending: Ending) -> u64 {
        let is_refunded = match ending {
            Ending::Unknown => false,
            Ending::Status(status) => !self.has_work && rule.refund_on.contains(status),
            Ending::Cancelled => true,
        };
        if is_refunded || self.is_spared || rule.class == Class::Concurrency {
            return 0;
        }
        let is_excused = self.is_excused && matches!(ending, Ending::Status(400..));
        self.added
            .or(is_excused.then_some(0))
            .or(self.reserved)
            .filter(|_| rule.is_metered)
            .map_or(self.cost, |due| due.min(MAX_COUNT))
    }

    /// Returns what must be held for `units` more to be reserved.
    fn total(&self, units: u64) -> u64 {
        self.reserved.max(self.added).unwrap_or(0).saturating_add(units).min(MAX_COUNT + 1)
    }

    fn hold(&mut self, stamp: Moment, units: u64) {
        if self.charges.len() == MAX_CHARGES {
            // Under the earliest stamp, a refund of these can come up short but never be too much.
            let older: u64 = self.charges.drain(1..MAX_CHARGES / 2).map(|(_, units)| units).sum();
            self.charges[0].1 += older;
        }
        self.held += units;
        self.charges.push((stamp, units));
    }

    /// Lets go of the latest charge, or of as much of it as is above `target`.
    fn release_above(&mut self, target: u64) -> Option<(Moment, u64)> {
        let excess = self.held.checked_sub(target).filter(|&excess| excess > 0)?;
        let (stamp, charged) = self.charges.pop()?;
        let units = charged.min(excess);
        if units < charged {
            self.charges.push((stamp, charged - units));
        }
        self.held -= units;
        Some((stamp, units))
    }
}

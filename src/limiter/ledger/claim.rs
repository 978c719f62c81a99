//! Asking the store for more units while a request is in progress.

use std::sync::Arc;

use super::{Ledger, Line, Purpose};
use crate::{
    limit::Fit,
    reply::Refusal,
    store::types::{Charge, Decision, LimitPart, Part},
};

/// Units that one Layer holds for a meter's call. Unless it is confirmed, dropping it lets them go.
pub(in crate::limiter) struct Claim<'a> {
    ledger: &'a Arc<Ledger>,
    unit: Option<&'a str>,
    purpose: Purpose,
    units: u64,
    is_open: bool,
}

impl Ledger {
    /// Makes sure that `units` more are held under each metered limit of `unit`.
    ///
    /// The ledger is unlocked while the store answers, so it is read again afterwards.
    pub(in crate::limiter) async fn claim<'a>(
        self: &'a Arc<Self>,
        unit: Option<&'a str>,
        purpose: Purpose,
        units: u64,
    ) -> Result<Claim<'a>, Refusal> {
        let rules = &self.set.rules;
        let mut claim = Claim { ledger: self, unit, purpose, units, is_open: false };
        let mut looks_ahead = purpose == Purpose::Charge && self.engine.store.is_remote();
        loop {
            let Some((charge, is_ahead)) = self.missing(&mut claim, looks_ahead) else {
                return Ok(claim);
            };
            let mut decision = Decision::new(charge.now);
            if let Some(later) = self.engine.charge(&self.set, &charge, true, &mut decision) {
                decision = later.await;
            }
            match decision.denied {
                Some(_) if is_ahead => looks_ahead = false,
                Some(_) => return Err(self.refuse(&charge, decision, &claim)),
                None => {
                    let (now, caller) = (charge.now.tick, || self.caller());
                    self.engine.note_shadow_hits(&self.set, &decision, now, &caller);
                    let lines = &mut self.state.lock().lines;
                    for line in lines {
                        let (limit, part) = (line.limit, charge.part(rules, line.limit));
                        line.is_spared |= !decision.has_charged(limit);
                        if let Some(cost) = part.cost.filter(|_| !line.is_spared) {
                            line.hold(
                                decision.stamp,
                                cost,
                                decision.overage_of(part.rule),
                                part.rule,
                            );
                            // In an outage nothing is known, and nothing is waited for.
                            let is_known = limit < decision.usage.len();
                            line.room = if is_known {
                                decision.reported(rules, limit).remaining()
                            } else {
                                0
                            };
                        }
                    }
                }
            }
        }
    }

    /// Returns what the store must be asked for, and whether that is more than is needed. If there is
    /// nothing to ask for, it opens the claim.
    fn missing(&self, claim: &mut Claim<'_>, looks_ahead: bool) -> Option<(Charge, bool)> {
        let (rules, lines) = (&self.set.rules, &mut self.state.lock().lines);
        let lack = |line: &Line| {
            let lack = line.needed(claim.purpose, claim.units).saturating_sub(line.held);
            (rules[line.limit].meters(claim.unit) && !line.is_spared && lack > 0).then_some(lack)
        };
        if lines.iter().all(|line| lack(line).is_none()) {
            for line in self.lines_in(lines, claim.unit) {
                let claimed = &mut line.claimed[claim.purpose as usize];
                *claimed = claimed.saturating_add(claim.units);
            }
            claim.is_open = true;
            return None;
        }
        let mut is_ahead = false;
        let part = |(limit, part): (usize, LimitPart<'_>)| {
            let Some(line) = lines.iter().find(|line| line.limit == limit) else {
                return Part { cost: None, ..part.to_part() };
            };
            // A stream takes more than it needs, so that its next charges need not ask. It leaves most
            // of what there is to the key's other requests.
            let ahead =
                if looks_ahead { line.pace.saturating_mul(3).min(line.room / 4) } else { 0 };
            let cost = lack(line).map(|lack| part.rule.units(lack + ahead));
            is_ahead |= cost.is_some() && ahead > 0;
            Part { cost, ..part.to_part() }
        };
        let parts = Some(self.charge.parts(rules).enumerate().map(part).collect());
        Some((Charge { parts, now: self.now(), ..self.charge }, is_ahead))
    }

    fn refuse(&self, charge: &Charge, mut decision: Decision, claim: &Claim<'_>) -> Refusal {
        let state = self.state.lock();
        for line in &state.lines {
            let (limit, part) = (line.limit, charge.part(&self.set.rules, line.limit));
            // The store saw only what was missing, and waiting is no use if the whole is too large.
            let most = part.algorithm.capacity().filter(|_| !part.rule.has_overage);
            if part.cost.is_some()
                && most.is_some_and(|most| most < line.needed(claim.purpose, claim.units))
            {
                decision.weigh(limit, part.rule, Fit::Never);
            }
            // The request is about to be let off what it holds, so the caller has that much more room.
            let is_let_off = line.is_estimate || !part.rule.meters(claim.unit);
            if part.rule.is_metered && is_let_off && !line.has_added {
                let overage = line.held_as_overage();
                for (usage, held) in
                    decision.usage[limit..].iter_mut().zip([line.held - overage, overage])
                {
                    usage.used = usage.used.saturating_sub(held);
                }
            }
        }
        drop(state);
        self.engine.refuse(&self.set, charge, decision, self.caller())
    }

    /// A request whose first reservation is refused has done nothing to pay for.
    pub(in crate::limiter) fn waive_cost(&self, unit: Option<&str>) {
        self.change(false, |state, out| {
            for line in &mut state.lines {
                let rule = &self.set.rules[line.limit];
                if rule.meters(unit) {
                    line.reserve(0, out);
                }
                line.is_excused |= rule.is_metered;
            }
        });
    }

    /// Lets go, in a second, of what a stream has taken ahead of its needs and not used by then.
    fn release_surplus_soon(self: &Arc<Self>) {
        let ledger = Arc::downgrade(self);
        self.engine.store.in_a_second(move || {
            if let Some(ledger) = ledger.upgrade() {
                ledger.change(false, |state, out| {
                    state.is_pacing = false;
                    for line in state.lines.iter_mut().filter(|line| line.pace > 0) {
                        line.pace = 0;
                        line.release_surplus(out);
                    }
                });
            }
        });
    }
}

impl Claim<'_> {
    /// Every Layer has granted the units, so they are now reserved, or added as work.
    pub(in crate::limiter) fn confirm(mut self) {
        let Self { ledger, unit, purpose, units, .. } = self;
        self.is_open = false;
        let starts_pacing = ledger.change(true, |state, out| {
            for line in ledger.lines_in(&mut state.lines, unit) {
                self.withdraw(line);
                match purpose {
                    Purpose::Reserve => line.reserve(units, out),
                    Purpose::Charge => line.pace = line.pace.saturating_add(units),
                }
            }
            purpose == Purpose::Charge && {
                ledger.record_work(state, unit, units, out);
                !std::mem::replace(&mut state.is_pacing, true)
            }
        });
        if starts_pacing {
            ledger.release_surplus_soon();
        }
    }

    fn withdraw(&self, line: &mut Line) {
        let claimed = &mut line.claimed[self.purpose as usize];
        *claimed = claimed.saturating_sub(self.units);
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if self.is_open {
            self.ledger.change(false, |state, out| {
                for line in self.ledger.lines_in(&mut state.lines, self.unit) {
                    self.withdraw(line);
                    line.release_surplus(out);
                }
            });
        }
    }
}

//! One request's charges under one Layer, from its admission until its last meter is dropped.

mod claim;
mod line;

use std::{fmt, sync::Arc, thread};

use parking_lot::Mutex;
use smallvec::SmallVec;

pub(super) use self::line::Purpose;
use self::line::{Adjustments, Line};
use super::{Engine, Meter, RuleSet};
use crate::{
    limit::{Class, Moment},
    reply::{Caller, Report, Responder},
    store::types::{Charge, Decision, Listener, Settlement},
};

/// How a request has ended, or will have if nothing more is heard of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The caller left before the response's head.
    HungUp,
    /// There is no status: a gRPC caller left before the trailers, or a permit was dropped.
    Unknown,
    /// An HTTP status, or the one that a gRPC status or a panic stands for.
    Status(u16),
    /// An inner Layer refused it, or its permit was cancelled.
    Cancelled,
}

/// The request's own hold on its ledger. Dropping it ends the request, and frees any slot.
#[derive(Debug)]
pub(crate) struct OpenLedger {
    ledger: Arc<Ledger>,
    ending: Ending,
    is_over: bool,
}

/// The request's meters share this, and may outlive the request.
pub(super) struct Ledger {
    pub(super) engine: Arc<Engine>,
    set: Arc<RuleSet>,
    charge: Charge,
    admission: Decision,
    /// It is kept for the log, should a reservation be refused.
    caller: Option<Box<Caller>>,
    listener: Option<Listener>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// A limit whose charge is final gets one only if the request is cancelled.
    lines: SmallVec<Line, 2>,
    /// Whether work has been added in any unit, so that no status makes the request free.
    has_work: bool,
    /// Whether what a stream has taken ahead is due to be let go.
    is_pacing: bool,
    /// How the request ended, if a meter has outlived it.
    outlived: Option<Ending>,
}

/// What can still happen to a request.
#[derive(Clone, Copy)]
struct Outlook {
    ending: Ending,
    is_over: bool,
    has_meters: bool,
}

impl OpenLedger {
    #[inline]
    pub(super) fn new(
        engine: &Arc<Engine>,
        set: &Arc<RuleSet>,
        (charge, admission): (&Charge, &Decision),
        caller: &dyn Fn() -> Caller,
        listener: Option<Listener>,
    ) -> Self {
        let mut state =
            State { lines: SmallVec::new(), has_work: false, is_pacing: false, outlived: None };
        for (limit, _) in set.rules.iter().enumerate().filter(|(_, rule)| !rule.is_final()) {
            state.lines.push(Line::new(limit, charge.part(&set.rules, limit), admission));
        }
        let ledger = Arc::new(Ledger {
            engine: Arc::clone(engine),
            set: Arc::clone(set),
            charge: charge.clone(),
            admission: admission.clone(),
            caller: set.is_metered.then(|| Box::new(caller())),
            listener,
            state: Mutex::new(state),
        });
        Self { ledger, ending: Ending::Unknown, is_over: false }
    }

    pub(crate) fn responder(&self) -> &Responder {
        &self.ledger.engine.responder
    }

    /// Whether there is more to learn or to hold once the response's status is known.
    pub(crate) fn outlasts_status(&self) -> bool {
        self.has_meters()
            || self.ledger.set.rules.iter().any(|rule| rule.class == Class::Concurrency)
    }

    pub(crate) fn connect(&self, meter: &mut Meter) {
        let Ledger { engine, set, charge, .. } = &*self.ledger;
        let ledger = set.is_metered.then(|| Arc::clone(&self.ledger));
        meter.connect(set, Some((engine.ticket, charge.key)), ledger);
    }

    pub(crate) fn set_ending(&mut self, ending: Ending) {
        self.ending = ending;
    }

    /// Settles all that the response's head has made certain, so that a long body holds none of it back.
    pub(crate) fn on_head(&mut self, goes_on: bool) {
        self.settle(!goes_on);
    }

    /// Returns the usage at admission, brought up to what the request has now paid and holds.
    pub(crate) fn report(&self) -> Report {
        let Ledger { set, charge, admission, state, .. } = &*self.ledger;
        let (state, mut decision, mut overage) = (state.lock(), admission.clone(), 0);
        for line @ &Line { limit, .. } in &state.lines {
            let part = charge.part(&set.rules, limit);
            let Some(usage) = decision.usage.get_mut(limit) else { break };
            let others = usage.used.saturating_sub(admission.taken(limit, part));
            let mut own = line.paid.saturating_add(line.held).max(std::mem::take(&mut overage));
            if part.rule.has_overage {
                overage = own.saturating_sub(usage.capacity.saturating_sub(others));
                own -= overage;
            }
            if part.rule.class != Class::Concurrency {
                *usage = part.algorithm.restated(*usage, others.saturating_add(own));
            }
        }
        Report::new(&set.rules, charge, decision)
    }

    fn settle(&mut self, is_over: bool) {
        self.is_over = is_over;
        self.ledger.settle(Outlook { ending: self.ending, is_over, has_meters: self.has_meters() });
    }

    fn has_meters(&self) -> bool {
        Arc::strong_count(&self.ledger) > 1
    }
}

impl Drop for OpenLedger {
    fn drop(&mut self) {
        if !self.is_over {
            if thread::panicking() {
                self.set_ending(Ending::Status(500));
            }
            self.settle(true);
        }
    }
}

impl Ledger {
    pub(super) fn add(&self, unit: Option<&str>, units: u64) {
        self.change(true, |state, out| self.record_work(state, unit, units, out));
    }

    fn record_work(
        &self,
        state: &mut State,
        unit: Option<&str>,
        units: u64,
        out: &mut Adjustments,
    ) {
        state.has_work |= units > 0;
        let now = self.now();
        for line in self.lines_in(&mut state.lines, unit).filter(|line| !line.is_spared) {
            line.has_added = true;
            line.pay(units, &self.set.rules[line.limit], now, out);
        }
    }

    /// Pays what is certain to be owed, and lets go of what is certain not to be.
    fn settle(&self, Outlook { ending, is_over, has_meters }: Outlook) {
        self.change(false, |state, out| {
            state.outlived = (is_over && has_meters).then_some(ending);
            let (rules, State { lines, has_work, .. }) = (&self.set.rules, state);
            if ending == Ending::Cancelled && lines.len() < rules.len() {
                let finals = self.charge.parts(rules).enumerate().filter(|it| it.1.rule.is_final());
                lines.extend(finals.map(|(limit, part)| Line::new(limit, part, &self.admission)));
            }
            let has_status = matches!(ending, Ending::Status(_) | Ending::Cancelled);
            for line in lines {
                let rule = &rules[line.limit];
                let due = line.due(rule, ending, *has_work);
                let is_final = match (rule.class, rule.is_metered) {
                    (Class::Concurrency, _) => is_over,
                    (_, true) => !has_meters && (is_over || has_status),
                    // Work that is yet to be added would take a refund away.
                    (_, false) => is_over || has_status && (due > 0 || !has_meters),
                };
                if is_final {
                    if due > 0 {
                        line.pay(due, rule, self.charge.now, out);
                    }
                    line.release_above(0, out);
                } else if rule.is_metered
                    && (!has_meters || ending == Ending::Cancelled || is_over && line.is_estimate)
                {
                    line.release_above(due, out);
                }
            }
        });
    }

    /// Tells the store of what `change` adjusts, once the ledger is unlocked, since the store may
    /// call the user's hook.
    fn change<T>(
        &self,
        can_wait: bool,
        change: impl FnOnce(&mut State, &mut Adjustments) -> T,
    ) -> T {
        let (mut adjustments, mut state) = (Adjustments::new(), self.state.lock());
        let (outcome, has_work) = (change(&mut state, &mut adjustments), state.has_work);
        drop(state);
        // Paying for just what was held changes nothing for the key's other requests.
        let can_wait =
            can_wait || !has_work && adjustments.iter().all(|it| it.released == it.spent);
        // Work that has been left to wait must go now, even if nothing else does.
        if !adjustments.is_empty() || has_work && !can_wait {
            let settlement = Settlement {
                adjustments: &adjustments,
                listener: self.listener.as_ref(),
                can_wait,
            };
            let charge = Charge { now: self.now(), ..self.charge.clone() };
            self.engine.store.settle(&self.set.rules, &charge, settlement);
        }
        outcome
    }

    fn lines_in<'a>(
        &'a self,
        lines: &'a mut [Line],
        unit: Option<&'a str>,
    ) -> impl Iterator<Item = &'a mut Line> {
        lines.iter_mut().filter(move |line| self.set.rules[line.limit].meters(unit))
    }

    fn now(&self) -> Moment {
        self.charge.now.moved_to(self.engine.store.clock.now()).leaving_period()
    }

    pub(super) fn caller(&self) -> Caller {
        self.caller.as_deref().cloned().unwrap_or_default()
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        if let Some(ending) = self.state.get_mut().outlived {
            self.settle(Outlook { ending, is_over: true, has_meters: false });
        }
    }
}

impl fmt::Debug for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ledger").field("state", &self.state).finish_non_exhaustive()
    }
}

//! Charging all of a key's limits, or none.

use std::{any::Any, mem, sync::Arc};

use smallvec::SmallVec;

use super::{Command, Context, IfLost, Respond, settle::stamped_by_redis};
use crate::{
    StoreError,
    decision::{Answer, Correction, Denial, Obstacle, Report, Ruling, Shortfall, Standings, judge},
    limit::{Class, Moment, Reading, Rule},
    store::{
        Charge,
        redis::{
            Section,
            link::Leases,
            section::Key,
            wire::{Call, Garbled, MAX_UNITS, Reply},
        },
    },
    time::{Micros, Now},
};

/// Requests that are alike and wait together are charged in one step, so a busy key costs Redis
/// little more than a quiet one.
struct Admit {
    rules: Arc<[Arc<Rule>]>,
    now: Moment,
    cost: u64,
    wants_report: bool,
    /// In order of arrival.
    requests: SmallVec<[Respond<Outcome>; 1]>,
}

/// A ruling on its way to the request. If that has stopped waiting, dropping this undoes the charge.
struct Outcome {
    ruling: Ruling,
    undo: Undo,
}

struct Undo(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Section {
    pub(in crate::store) fn charge(
        self: &Arc<Self>,
        charge: &Charge<'_>,
        wants_report: bool,
    ) -> Answer<Ruling> {
        let &Charge { key: digest, rules, now, cost } = charge;
        let (key, cost) = (self.key(digest), cost.min(MAX_UNITS));
        let charge = &Charge { cost, ..*charge };
        if self.shared.link.is_down() {
            return Answer::Now(self.decide_alone(key, charge));
        }
        if let Some((denial, unix)) = self.shared.refusals.recall(self, key.id, rules, now, cost) {
            return Answer::Now(Ruling::refusal(denial, unix));
        }

        let (section, rules) = (Arc::clone(self), Arc::clone(rules));
        let outcome = self.ask(key, |respond| Admit {
            rules: Arc::clone(&rules),
            now,
            cost,
            wants_report,
            requests: [respond].into(),
        });
        Answer::Later(Box::pin(async move {
            match outcome.await {
                Ok(Outcome { ruling, mut undo }) => {
                    undo.0 = None;
                    ruling
                }
                Err(_) => {
                    let now = Moment::new(section.clock.now(), now.billing_day);
                    section.decide_alone(key, &Charge { key: digest, rules: &rules, now, cost })
                }
            }
        }))
    }
}

impl Command for Admit {
    fn now(&self) -> Now {
        self.now.into()
    }

    fn write(&self, call: &mut Call, leases: &mut Leases) {
        self.slots().for_each(|(_, rule)| leases.expect(rule));
        call.step("charge").limits(&self.rules, self.now.billing_day);
        call.number(self.cost).number(self.requests.len() as u64).number(self.wants_report.into());
    }

    fn read(&mut self, reply: &mut Reply<'_>, context: &mut Context<'_>) -> Result<(), Garbled> {
        let [admitted, lead] = reply.numbers()?;
        let now = context.now(self.now);
        let (now, admitted) = (now.not_before(now.tick.plus(lead)), admitted as usize);
        let refused = self.requests.len().checked_sub(admitted).ok_or(Garbled)?;

        let mut obstacles = SmallVec::<[_; 4]>::new();
        let mut readings = SmallVec::<[_; 4]>::new();
        for rule in self.rules.iter().filter(|_| self.wants_report || refused > 0) {
            let is_short = if rule.is_shadow { reply.number()? == 0 } else { refused > 0 };
            let reading = rule.reading(reply.numbers()?, self.cost);
            obstacles.push(
                is_short.then(|| Obstacle::of(reading.check(rule, now, self.cost))).flatten(),
            );
            readings.push(reading);
        }
        let standing = |(rule, reading): (&Arc<Rule>, &Reading)| reading.standing(rule, now);
        let standings: Standings = self.rules.iter().zip(&readings).map(standing).collect();
        let verdict = judge(&self.rules, obstacles.into_iter());
        if verdict.is_err() != (refused > 0) {
            return Err(Garbled);
        }

        let refusals = &context.section.shared.refusals;
        match verdict {
            Ok(_) => refusals.forget(context.key.id, self.rules.iter()),
            Err(shortfall) => {
                refusals.note(context, &self.rules, readings, shortfall, (self.now.tick, now.tick))
            }
        }
        for (place, mut request) in mem::take(&mut self.requests).into_iter().enumerate() {
            request.with(Ok(match verdict {
                Err(shortfall) if place >= admitted => {
                    refusal(Denial { shortfall, standings: standings.clone() }, now.unix)
                }
                _ => {
                    let standings = self.before_the_last(admitted - place - 1, &standings);
                    let spared = verdict.clone().unwrap_or_default();
                    self.admission(Report { standings, spared }, now, context)
                }
            }));
        }
        Ok(())
    }

    fn fail(&mut self, error: &StoreError, _: &Arc<Section>, _: Key) {
        self.requests.iter_mut().for_each(|request| request.with(Err(error.clone())));
    }

    fn if_lost(&self) -> IfLost {
        if self.rules.iter().any(|rule| rule.class.is_durable()) {
            IfLost::FindOut
        } else {
            IfLost::Forget
        }
    }

    fn is_answered_here(&mut self, section: &Section, key: Key) -> bool {
        let now = Moment::new(section.clock.now(), self.now.billing_day);
        let recalled = section.shared.refusals.recall(section, key.id, &self.rules, now, self.cost);
        let Some((denial, unix)) = recalled else {
            return false;
        };
        self.requests
            .iter_mut()
            .for_each(|request| request.with(Ok(refusal(denial.clone(), unix))));
        true
    }

    /// A shadow limit could spare some of several requests and not others.
    fn absorb(&mut self, next: &mut dyn Command, section: &Section) -> bool {
        let terms =
            |it: &Self| (Arc::as_ptr(&it.rules), it.cost, it.wants_report, it.now.billing_day);
        let time = |it: &Self| section.clock.is_manual().then_some((it.now.tick, it.now.unix));
        let next = (next as &mut dyn Any).downcast_mut::<Self>().filter(|next| {
            (terms(self), time(self)) == (terms(next), time(next))
                && !self.rules.iter().any(|rule| rule.is_shadow)
        });
        next.map(|next| self.requests.append(&mut next.requests)).is_some()
    }
}

fn refusal(denial: Denial, unix: Micros) -> Outcome {
    Outcome { ruling: Ruling::refusal(denial, unix), undo: Undo(None) }
}

impl Admit {
    /// How the key stood before the last `requests` were charged. That moves no limit's next rise.
    fn before_the_last(&self, requests: usize, standings: &Standings) -> Standings {
        let mut standings = standings.clone();
        for (rule, standing) in self.rules.iter().zip(&mut standings) {
            standing.used = standing.used.saturating_sub(requests as u64 * rule.units(self.cost));
        }
        standings
    }

    fn admission(&self, report: Report, now: Moment, context: &mut Context<'_>) -> Outcome {
        let &mut Context { section, key, .. } = context;
        for (_, rule) in self.slots().filter(|&(limit, _)| !report.has_spared(limit)) {
            context.leases.take(rule);
        }

        // A rate limit's charge is left, since its request may have been served all the same.
        let stamp = Moment { tick: stamped_by_redis(now.tick), ..now };
        let undo = self.rules.iter().any(|rule| rule.class != Class::Rate).then(|| {
            let (section, rules, cost) = (Arc::clone(section), Arc::clone(&self.rules), self.cost);
            let spared: Vec<_> =
                report.spared.iter().map(|&Shortfall { limit, .. }| limit).collect();
            Box::new(move || {
                let charged = rules.iter().enumerate().filter(|(limit, _)| !spared.contains(limit));
                let refunds: Vec<_> = charged
                    .map(|(_, rule)| Correction { rule, stamp, delta: -(rule.units(cost) as i64) })
                    .collect();
                section.correct(key, Moment::new(section.clock.now(), None), &refunds);
            }) as Box<_>
        });
        Outcome {
            ruling: Ruling { decision: Ok(stamp.tick), report, unix: now.unix },
            undo: Undo(undo),
        }
    }

    fn slots(&self) -> impl Iterator<Item = (usize, &Arc<Rule>)> {
        self.rules.iter().enumerate().filter(|(_, rule)| rule.class == Class::Concurrency)
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|undo| undo());
    }
}

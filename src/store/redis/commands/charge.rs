//! Charging all of a key's limits, or none.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Command, Context, IfLost, Respond, settle::stamped_by_redis};
use crate::{
    StoreError,
    decision::{Answer, Correction, Denial, Obstacle, Report, Ruling, Shortfall, judge},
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
    time::{Now, Tick},
};

struct Admit {
    rules: Arc<[Arc<Rule>]>,
    now: Moment,
    cost: u64,
    wants_report: bool,
    respond: Respond<Outcome>,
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
        if let Some(ruling) = self.shared.refusals.recall(self, key.id, rules, now, cost) {
            return Answer::Now(ruling);
        }

        let (section, rules) = (Arc::clone(self), Arc::clone(rules));
        let outcome = self.ask(key, |respond| Admit {
            rules: Arc::clone(&rules),
            now,
            cost,
            wants_report,
            respond,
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
        call.number(self.cost).number(self.wants_report.into());
    }

    fn read(&mut self, reply: &mut Reply<'_>, context: &mut Context<'_>) -> Result<(), Garbled> {
        let [is_admitted, tick, unix] = reply.numbers()?;
        let now = Moment { tick: Tick(tick), unix, ..self.now };
        let mut obstacles = SmallVec::<[_; 4]>::new();
        let mut readings = SmallVec::<[_; 4]>::new();
        for rule in self.rules.iter().filter(|_| self.wants_report || is_admitted == 0) {
            let is_charged = reply.number()? == 1;
            let reading = rule.reading(reply.numbers()?, self.cost);
            obstacles.push(match is_charged {
                true => None,
                false => Obstacle::of(reading.check(rule, now, self.cost)),
            });
            readings.push(reading);
        }
        let standing = |(rule, reading): (&Arc<Rule>, &Reading)| reading.standing(rule, now);
        let standings = self.rules.iter().zip(&readings).map(standing).collect();

        let outcome = match (is_admitted, judge(&self.rules, obstacles.into_iter())) {
            (1, Ok(spared)) => self.admitted(Report { standings, spared }, now, context),
            (0, Err(shortfall)) => {
                let refusals = &context.section.shared.refusals;
                refusals.note(context, &self.rules, readings, shortfall, (self.now.tick, now.tick));
                let decision = Err(Box::new(Denial { shortfall, standings }));
                Outcome {
                    ruling: Ruling { decision, report: Report::default(), unix },
                    undo: Undo(None),
                }
            }
            _ => return Err(Garbled),
        };
        self.respond.with(Ok(outcome));
        Ok(())
    }

    fn fail(&mut self, error: &StoreError, _: &Arc<Section>, _: Key) {
        self.respond.with(Err(error.clone()));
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
        let ruling = section.shared.refusals.recall(section, key.id, &self.rules, now, self.cost);
        ruling.map(|ruling| self.respond.with(Ok(Outcome { ruling, undo: Undo(None) }))).is_some()
    }
}

impl Admit {
    fn admitted(&self, report: Report, now: Moment, context: &mut Context<'_>) -> Outcome {
        let &mut Context { section, key, .. } = context;
        section.shared.refusals.forget(key.id, self.rules.iter());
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

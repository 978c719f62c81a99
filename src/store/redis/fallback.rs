//! The answers that limits give when Redis gives none.

use std::sync::Arc;

use super::{Outage, Section, section::Key};
use crate::{
    KeyDigest,
    decision::{
        Correction, Decision, Denial, Obstacle, Report, Ruling, Shortfall, Standings, judge,
    },
    limit::{Moment, Rule},
    store::Charge,
};

impl Section {
    #[cold]
    pub(super) fn decide_alone(self: &Arc<Self>, key: Key, charge: &Charge<'_>) -> Ruling {
        self.fallbacks.increment(1);
        let mut report = Report::default();
        let decision = match self.shared.settings.outage {
            Outage::CountLocally => self.count_locally(key.id, charge, &mut report),
            Outage::AllowAll => {
                let &Charge { rules, now, cost, .. } = charge;
                let delta = i64::try_from(cost).unwrap_or(i64::MAX);
                let durable = rules.iter().filter(|rule| rule.class.is_durable());
                let debts: Vec<_> =
                    durable.map(|rule| Correction { rule, stamp: now, delta }).collect();
                self.correct(key, now, &debts);
                Ok(now.tick)
            }
            Outage::RefuseAll => {
                let obstacles = charge.rules.iter().map(|_| Some(Obstacle::Unavailable));
                let standings = self.local_standings(key.id, charge);
                judge(charge.rules, obstacles)
                    .map(|spared| report.spared = spared)
                    .map(|()| charge.now.tick)
                    .map_err(|shortfall| Box::new(Denial { shortfall, standings }))
            }
        };
        Ruling { decision, report, unix: charge.now.unix }
    }

    fn count_locally(&self, key: KeyDigest, charge: &Charge<'_>, report: &mut Report) -> Decision {
        if let Some((shortfall, standing)) = self.shared.refusals.still_refused(self, key, charge) {
            let mut standings = self.local_standings(key, charge);
            standings[shortfall.limit] = standing;
            return Err(Box::new(Denial { shortfall, standings }));
        }

        // Only Redis knows of money. A cost that is too much for a share is not too much for ever.
        let is_beyond_us = |rule: &Arc<Rule>| {
            let units = Some(rule.units(charge.cost));
            rule.class.is_durable()
                || units > self.share(rule).capacity() && units <= rule.capacity()
        };
        let obstacles =
            charge.rules.iter().map(|rule| is_beyond_us(rule).then_some(Obstacle::Unavailable));
        let unavailable = judge(charge.rules, obstacles).map_err(|shortfall| {
            Box::new(Denial { shortfall, standings: self.local_standings(key, charge) })
        })?;

        let rules = &self.shares(charge.rules);
        let stamp = self.shared.local.charge(&Charge { key, rules, ..*charge }, Some(report))?;
        report.spared.retain(|spared| unavailable.iter().all(|other| other.limit != spared.limit));
        report.spared.extend::<Vec<Shortfall>>(unavailable);
        Ok(stamp)
    }

    /// Corrects charges that were made in an outage.
    pub(super) fn settle_locally(&self, key: KeyDigest, now: Moment, correction: Correction<'_>) {
        if self.shared.settings.outage == Outage::CountLocally {
            let rule = self.share(correction.rule);
            self.shared.local.settle(key, now, &[Correction { rule, ..correction }]);
        }
    }

    pub(super) fn reset_locally(&self, key: KeyDigest, rules: &[Arc<Rule>], now: Moment) {
        self.shared.local.reset(key, &self.shares(rules), now);
    }

    fn local_standings(&self, key: KeyDigest, charge: &Charge<'_>) -> Standings {
        self.shared.local.standings(key, &self.shares(charge.rules), charge.now)
    }

    fn shares(&self, rules: &[Arc<Rule>]) -> Arc<[Arc<Rule>]> {
        rules.iter().map(|rule| Arc::clone(self.share(rule))).collect()
    }

    fn share<'a>(&self, rule: &'a Rule) -> &'a Arc<Rule> {
        rule.share(self.shared.settings.instances)
    }
}

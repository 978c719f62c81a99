//! What is known of the keys that Redis has refused, so that it need not be asked again at once,
//! and so that they stay refused when it cannot be.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Context, is_fresh};
use crate::{
    KeyDigest,
    decision::{Denial, Obstacle, Shortfall, judge},
    limit::{Class, Moment, Reading, Rule, Standing},
    memo::{Memo, Note},
    store::{Charge, redis::Section},
    time::{Micros, Tick},
};

/// Besides those of the latest refusal.
const OLDER_READINGS: usize = 8;

#[derive(Default)]
pub(in crate::store::redis) struct Refusals(Memo<Vec<Known>>);

/// How a key stood under one limit.
struct Known {
    scope: KeyDigest,
    reading: Reading,
    /// On the Layer's clock. `None` if more has been charged since.
    asked: Option<Tick>,
    /// On the server's.
    answered: Tick,
    offset: i64,
}

impl Refusals {
    pub(super) fn note(
        &self,
        context: &Context<'_>,
        rules: &[Arc<Rule>],
        readings: impl IntoIterator<Item = Reading>,
        shortfall: Shortfall,
        (asked, answered): (Tick, Tick),
    ) {
        let until = match shortfall.obstacle {
            Obstacle::Wait(wait) if rules[shortfall.limit].class == Class::Rate => asked.plus(wait),
            _ => asked,
        };
        let offset = context.offset;
        self.0.write(context.key.id, |older| {
            let mut note = older.unwrap_or(Note { matters_until: until, value: Vec::new() });
            note.matters_until = note.matters_until.max(until);
            let known = &mut note.value;
            known.retain(|known| rules.iter().all(|rule| rule.scope != known.scope));
            known.drain(..known.len().saturating_sub(OLDER_READINGS));
            known.reserve_exact(rules.len());
            for (rule, reading) in rules.iter().zip(readings) {
                known.push(Known {
                    scope: rule.scope,
                    reading,
                    asked: Some(asked),
                    answered,
                    offset,
                });
            }
            note
        });
    }

    /// For when this instance has charged more. The key is no less refused for that.
    pub(super) fn mark_stale(&self, key: KeyDigest, rule: &Rule) {
        self.0.with(key, |known| {
            known
                .iter_mut()
                .filter(|known| known.scope == rule.scope)
                .for_each(|known| known.asked = None);
        });
    }

    /// For when a key may no longer be refused.
    pub(super) fn forget<'a>(&self, key: KeyDigest, rules: impl Iterator<Item = &'a Arc<Rule>>) {
        self.0.with(key, |known| {
            rules.for_each(|rule| known.retain(|known| known.scope != rule.scope));
        });
    }

    /// The refusal that Redis would give and its date, if all that it rests on is fresh.
    pub(super) fn recall(
        &self,
        section: &Section,
        key: KeyDigest,
        rules: &[Arc<Rule>],
        now: Moment,
        cost: u64,
    ) -> Option<(Denial, Micros)> {
        self.0.with(key, |known| {
            let fresh = |rule: &Arc<Rule>| {
                let known = find(known, rule).filter(|known| is_fresh(known.asked, now.tick))?;
                let now = known.on_server(section, now);
                known.reading.is_exact(now, cost).then_some((&known.reading, now))
            };
            let readings = rules.iter().map(fresh).collect::<Option<SmallVec<[_; 4]>>>()?;
            let all = || rules.iter().zip(&readings);
            let obstacles =
                all().map(|(rule, (reading, now))| Obstacle::of(reading.check(rule, *now, cost)));
            let shortfall = judge(rules, obstacles).err()?;
            // Another instance may have freed a slot at any moment.
            if rules[shortfall.limit].class == Class::Concurrency {
                return None;
            }
            let standings =
                all().map(|(rule, (reading, now))| reading.standing(rule, *now)).collect();
            Some((Denial { shortfall, standings }, readings[0].1.unix))
        })?
    }

    /// The rate limit that still refuses a key, however long ago Redis said so.
    pub(in crate::store::redis) fn still_refused(
        &self,
        section: &Section,
        key: KeyDigest,
        &Charge { rules, now, cost, .. }: &Charge<'_>,
    ) -> Option<(Shortfall, Standing)> {
        self.0.with(key, |known| {
            let of = |rule: &Rule| {
                let known = find(known, rule).filter(|_| rule.class == Class::Rate)?;
                Some((&known.reading, known.on_server(section, now)))
            };
            let obstacles = rules.iter().map(|rule| {
                of(rule).and_then(|(reading, now)| Obstacle::of(reading.check(rule, now, cost)))
            });
            let shortfall = judge(rules, obstacles).err()?;
            let rule = &rules[shortfall.limit];
            of(rule).map(|(reading, now)| (shortfall, reading.standing(rule, now)))
        })?
    }
}

fn find<'a>(known: &'a [Known], rule: &Rule) -> Option<&'a Known> {
    known.iter().find(|known| known.scope == rule.scope && known.reading.is_of(rule))
}

impl Known {
    fn on_server(&self, section: &Section, now: Moment) -> Moment {
        let tick = now.tick.0.saturating_add_signed(self.offset);
        let unix = if section.clock.is_manual() { now.unix } else { tick };
        Moment { tick: Tick(tick), unix, ..now }.not_before(self.answered)
    }
}

//! Charging all of a key's limits, or none, under one lock.

use std::{
    slice,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use smallvec::SmallVec;

use super::{Memory, entry::Content, table::Table};
use crate::{
    KeyDigest,
    decision::{Decision, Denial, Obstacle, Report, Standings, judge},
    limit::{Class, Fit, Moment, Rule},
    time::Tick,
};

/// One call's arguments.
#[derive(Clone, Copy)]
pub(crate) struct Charge<'a> {
    pub(crate) key: KeyDigest,
    pub(crate) rules: &'a Arc<[Arc<Rule>]>,
    pub(crate) now: Moment,
    pub(crate) cost: u64,
}

impl Memory {
    /// With shadow limits, `report` must be given: it is where their refusals go.
    #[inline(always)]
    pub(in crate::store) fn charge(
        &self,
        charge: &Charge<'_>,
        report: Option<&mut Report>,
    ) -> Decision {
        self.sweep_if_due(charge.now);
        // The commonest call has a way of its own. For the next, told the number of limits, the
        // compiler unrolls the loops over them.
        match &**charge.rules {
            [rule] if rule.class == Class::Rate => {
                let Charge { key, now, cost, .. } = *charge;
                self.charge_lone_rate(key, rule, now.tick, cost, report)
            }
            [_] => self.charge_fixed::<1>(*charge, report),
            [_, _] => self.charge_fixed::<2>(*charge, report),
            _ => self.charge_any(*charge, report),
        }
    }

    /// It has no use for the date. Without one no cap looks expired, which is safe.
    #[inline(never)]
    fn charge_lone_rate(
        &self,
        key: KeyDigest,
        rule: &Arc<Rule>,
        now: Tick,
        cost: u64,
        report: Option<&mut Report>,
    ) -> Decision {
        let mut table = self.lock(key);
        let (row, mut stamp, mut grew) = (table.find(key.within(rule.scope)), None, false);
        if let Some(row) = row {
            grew = table.update(row, rule, &self.budget, |state| {
                stamp = rule.take(state, Moment::at(now), cost)
            });
        }
        let (Some(stamp), Some(state)) = (stamp, table.state(row)) else {
            let now = table.read(row, rule, |state| rule.present(state, Moment::at(now)));
            return self.charge_with_care(
                &mut table,
                (key, slice::from_ref(rule)),
                now,
                cost,
                &mut [row],
                report,
            );
        };
        if let Some(report) = report {
            report.standings.push(rule.standing(state, Moment::at(stamp)));
        }
        if grew {
            table.keep_within(&self.budget, Moment::at(now));
        }
        Ok(stamp)
    }

    #[inline(never)]
    fn charge_fixed<const N: usize>(
        &self,
        charge: Charge<'_>,
        report: Option<&mut Report>,
    ) -> Decision {
        self.charge_rows(&charge, &charge.rules[..N], &mut [None; N], report)
    }

    #[inline(never)]
    fn charge_any(&self, charge: Charge<'_>, report: Option<&mut Report>) -> Decision {
        let mut rows = SmallVec::<[_; 8]>::from_elem(None, charge.rules.len());
        self.charge_rows(&charge, charge.rules, &mut rows, report)
    }

    /// `rows` is room to note where each limit's state is.
    #[inline(always)]
    fn charge_rows(
        &self,
        charge: &Charge<'_>,
        rules: &[Arc<Rule>],
        rows: &mut [Option<usize>],
        report: Option<&mut Report>,
    ) -> Decision {
        let key = charge.key;
        let mut table = self.lock(key);

        let mut now = charge.now;
        let mut is_routine = self.can_persist.load(Relaxed);
        for (rule, row) in rules.iter().zip(&mut *rows) {
            *row = table.find(key.within(rule.scope));
            match table.state(*row) {
                Some(state) => now = rule.present(state, now),
                None => is_routine = false,
            }
        }
        for (rule, &row) in rules.iter().zip(&*rows) {
            if let Some(state) = table.state(row) {
                is_routine &= rule.check(state, now, rule.units(charge.cost)) == Fit::Now;
            }
        }
        if !is_routine {
            return self.charge_with_care(&mut table, (key, rules), now, charge.cost, rows, report);
        }

        let mut grew = false;
        for (rule, &row) in rules.iter().zip(rows.iter().flatten()) {
            grew |= table.update(row, rule, &self.budget, |state| {
                rule.commit(state, now, rule.units(charge.cost))
            });
        }
        if let Some(report) = report {
            table.report(rules, rows, now, &mut report.standings);
        }
        if grew {
            table.keep_within(&self.budget, now);
        }
        Ok(now.tick)
    }

    /// For a key that is new to a limit, or that something stands in the way of.
    #[cold]
    fn charge_with_care(
        &self,
        table: &mut Table,
        (key, rules): (KeyDigest, &[Arc<Rule>]),
        now: Moment,
        cost: u64,
        rows: &mut [Option<usize>],
        report: Option<&mut Report>,
    ) -> Decision {
        let is_new_pin =
            |(rule, row): (&Arc<Rule>, &Option<usize>)| row.is_none() && rule.class != Class::Rate;
        if !self.budget.can_pin() && rules.iter().zip(&*rows).any(is_new_pin) {
            table.unpin_expired(&self.budget, now);
            for (rule, row) in rules.iter().zip(&mut *rows) {
                *row = table.find(key.within(rule.scope));
            }
        }

        let obstacle = |(rule, &row): (&Arc<Rule>, _)| self.obstacle(table, rule, row, now, cost);
        let spared = judge(rules, rules.iter().zip(&*rows).map(obstacle)).map_err(|shortfall| {
            let mut standings = Standings::new();
            table.report(rules, rows, now, &mut standings);
            Box::new(Denial { shortfall, standings })
        })?;

        for (limit, (rule, row)) in rules.iter().zip(&mut *rows).enumerate() {
            if spared.iter().all(|shortfall| shortfall.limit != limit) {
                let id = key.within(rule.scope);
                let row = *row
                    .get_or_insert_with(|| table.insert(id, Content::usage(rule), &self.budget));
                table.update(row, rule, &self.budget, |state| {
                    rule.commit(state, now, rule.units(cost))
                });
            }
        }
        if let Some(report) = report {
            table.report(rules, rows, now, &mut report.standings);
            report.spared = spared;
        }
        table.keep_within(&self.budget, now);
        Ok(now.tick)
    }

    fn obstacle(
        &self,
        table: &Table,
        rule: &Rule,
        row: Option<usize>,
        now: Moment,
        cost: u64,
    ) -> Option<Obstacle> {
        match table.read(row, rule, |state| rule.check(state, now, rule.units(cost))) {
            Fit::Now if rule.class.is_durable() && !self.can_persist.load(Relaxed) => {
                Some(Obstacle::Unavailable)
            }
            Fit::Now if rule.class != Class::Rate && row.is_none() && !self.budget.can_pin() => {
                self.budget.report_no_room(now.tick);
                Some(Obstacle::Unavailable)
            }
            fit => Obstacle::of(fit),
        }
    }
}

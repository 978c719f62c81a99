//! The changes that no limit refuses: settlements, resets, top-ups and debits.

use smallvec::SmallVec;

use super::{
    Memory,
    charge::Shards,
    shard::{Kept, Locked, Receipt},
    table::{Entry, Expiry, Id, ShortId},
};
use crate::{
    error::{StoreError, TopUpError},
    limit::{Algorithm, Arithmetic, Class, Moment, Prepaid, Spending, Transfer, each_kind},
    store::types::{Adjustment, Charge, LimitPart, Rule, Settlement, TopUp},
    util::{digest::KeyDigest, time::Tick},
};

impl Memory {
    /// The work has been done, so there is a record of it whether or not the store has room.
    pub(in crate::store) fn settle(
        &self,
        rules: &[Rule],
        charge: &Charge,
        settlement: Settlement<'_>,
    ) {
        let mut shards = self.lock_all(charge);
        let mut spent = SmallVec::<(usize, Spending), 2>::new();
        // What is paid out of several holds at once is one charge.
        let mut note = |limit, new: Spending| match spent
            .iter_mut()
            .find(|(at, old)| (*at, old.is_late) == (limit, new.is_late))
        {
            Some((_, old)) => old.after = new.after,
            None if new.after > new.before && settlement.listener.is_some() => {
                spent.push((limit, new))
            }
            None => {}
        };
        for &adjustment in settlement.adjustments {
            self.adjust(&mut shards, rules, charge, adjustment, &mut note);
        }
        self.keep_within_bounds(shards.into_iter().map(|(_, tables)| tables), charge.now);
        if let Some(listener) = settlement.listener {
            spent.into_iter().for_each(|(limit, spending)| listener(limit, spending));
        }
    }

    fn adjust(
        &self,
        shards: &mut Shards<'_>,
        rules: &[Rule],
        charge: &Charge,
        adjustment: Adjustment,
        note: &mut dyn FnMut(usize, Spending),
    ) {
        let Adjustment { limit, stamp, released, spent } = adjustment;
        let (part, budget) = (charge.part(rules, limit), &self.budget);
        let (tables, mut overage) = (self.among(shards, part.key), 0);
        match part.algorithm {
            Algorithm::Cap(cap) => tables.change(cap, part, charge.now, budget, |usage, now| {
                cap.refund(usage, now, stamp, released);
                if spent > 0 {
                    let (dates, units) = ((now, stamp.unix), (spent, adjustment.covered()));
                    let (spending, rest) = cap.spend(usage, dates, units, part.rule.has_overage);
                    note(limit, spending);
                    overage = rest;
                }
            }),
            Algorithm::Credits(kind) => {
                tables.change(kind, part, charge.now, budget, |balance, now| {
                    kind.refund(balance, now, stamp, released);
                    note(limit, balance.spend(spent));
                })
            }
            _ if spent == released => {}
            other => each_kind!(other, |kind| {
                tables.has_free_slots |= part.rule.class == Class::Concurrency;
                let reset = tables.resets.get(ShortId::new(part.key, part.rule.id));
                let is_forgiven = reset.is_some_and(|reset| reset.state > stamp.tick);
                tables.change(kind, part, charge.now, budget, |state, now| {
                    if spent > released {
                        kind.commit(state, now, spent - released);
                    } else if !is_forgiven {
                        kind.refund(state, now, stamp, released - spent);
                    }
                });
            }),
        }
        if overage > 0 {
            let rest = Adjustment { limit: limit + 1, stamp, released: 0, spent: overage };
            self.adjust(shards, rules, charge, rest, note);
        }
    }

    /// Takes in how a key stands under a rate limit elsewhere, just after this instance has `taken` so
    /// much there. Unless that `is_current`, it may lack what has been counted here, and can only raise
    /// the count.
    #[cfg(feature = "redis")]
    pub(in crate::store) fn align(
        &self,
        part: LimitPart<'_>,
        now: Moment,
        (usage, taken): (crate::limit::Usage, u64),
        is_current: bool,
    ) {
        self.sweep_if_due(&now);
        let mut tables = self.lock(part.key);
        each_kind!(part.algorithm, |kind| tables.change(
            kind,
            part,
            now,
            &self.budget,
            |state, now| {
                // The count alone would not show that new hits have taken the place of old ones.
                if taken > 0 {
                    let used = kind.used(state, now) + taken;
                    kind.align(state, now, crate::limit::Usage { used, ..usage });
                }
                if is_current || usage.used > kind.used(state, now) {
                    kind.align(state, now, usage);
                }
            }
        ));
        self.keep_within_bounds([tables], now);
    }

    pub(in crate::store) fn reset(&self, rules: &[Rule], charge: &Charge) {
        for part in charge.parts(rules) {
            let mut tables = self.lock(part.key);
            each_kind!(part.algorithm, |kind| self.reset_one(kind, &mut tables, part, charge.now));
            self.keep_within_bounds([tables], charge.now);
        }
    }

    fn reset_one<K: Kept>(
        &self,
        kind: &K,
        tables: &mut Locked<'_>,
        part: LimitPart<'_>,
        now: Moment,
    ) {
        let id = Id::new(part.key, part.rule.id);
        let known = K::table(tables).get(id).map(|entry| entry.expiry);
        let Some(expiry) = known.max(kind.recall(tables, id, now).map(|entry| entry.expiry)) else {
            return;
        };
        tables.change(kind, part, now, &self.budget, |state, now| kind.reset(state, now));
        // Without its entry, the key would start from the summary again.
        K::table(tables).update(id, &self.budget, |entry| entry.expiry = expiry);
        if K::CLASS == Class::Rate {
            let id = ShortId::new(part.key, part.rule.id);
            let renew = |note: &mut Entry<Tick>| {
                (note.state, note.expiry) = (now.tick, expiry.max(note.expiry))
            };
            if tables.resets.update(id, &self.budget, renew).is_none() {
                tables.resets.insert(Entry { id, expiry, state: now.tick }, &self.budget);
            }
        }
    }

    /// Moves the balance under the one rule by the charge's cost, unless it has had this `receipt`.
    pub(in crate::store) fn transfer(
        &self,
        rules: &[Rule],
        charge: &Charge,
        transfer: Transfer,
        receipt: KeyDigest,
    ) -> Result<TopUp, TopUpError> {
        let part = charge.part(rules, 0);
        let (mut tables, id) = (self.lock(part.key), part.key.under(receipt));
        let balance = tables.balances.get(part.id()).map_or(Prepaid::UNUSED, |entry| entry.state);
        if tables.top_ups.get(id).is_some() {
            return Ok(TopUp { is_new: false, balance: balance.net() });
        }
        let balance = balance.after(transfer, charge.cost).ok_or(TopUpError::TooLarge)?;
        if !tables.make_room_to_pin(&self.budget, charge.now) {
            return Err(
                StoreError::new("the store is full; raise `max_keys` or `max_bytes`").into()
            );
        }
        tables.change(&Prepaid, part, charge.now, &self.budget, |state, _| *state = balance);
        tables.top_ups.insert(Entry { id, expiry: Expiry::NEVER, state: Receipt }, &self.budget);
        self.keep_within_bounds([tables], charge.now);
        Ok(TopUp { is_new: true, balance: balance.net() })
    }
}

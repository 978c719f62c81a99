//! What a request has been charged so far, and settling it against what it turns out to owe.

mod books;

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use self::books::{Account, Bill, Books};
pub(crate) use self::books::{Outcome, Waiver};
use super::{Meter, Order, RuleSet, caller::Remembered};
use crate::{
    KeyDigest, Refusal,
    decision::{Correction, Obstacle, Report, Ruling, Shortfall, Standings},
    limit::{Class, Moment, Rule},
    reply::Subject,
    store::Charge,
};

/// The request's own hold on its tab. Dropping it settles the tab and frees any slot.
#[derive(Debug)]
pub(crate) struct OpenTab(Arc<Tab>);

/// Shared with the request's meters, which may outlive it.
#[derive(Debug)]
pub(super) struct Tab {
    set: Arc<RuleSet>,
    key: KeyDigest,
    /// For the log, should a reservation be refused.
    caller: Remembered,
    /// That of the admission.
    stamp: Moment,
    books: Mutex<Books>,
}

/// A further charge to the metered limits, which brings a request to `total`.
#[derive(Clone, Copy)]
struct Extra {
    units: u64,
    total: u64,
    /// What the request will be let off if this is refused. The caller is told of that much more room.
    waived: u64,
}

/// What is needed to take a reservation back.
pub(super) struct Reservation {
    reserved: u64,
    charged: u64,
}

impl OpenTab {
    pub(super) fn new(
        set: Arc<RuleSet>,
        Order { key, now: stamp, cost, waiver }: Order,
        report: &Report,
        caller: &impl Subject,
    ) -> Self {
        let account = |(limit, rule): (usize, &Arc<Rule>)| {
            Account::new(stamp, rule.units(cost), report.has_spared(limit))
        };
        let books = Books {
            bill: Bill { cost, waiver, reserved: None, added: None, outcome: Outcome::Unknown },
            accounts: set.rules.iter().enumerate().map(account).collect(),
            is_closed: false,
        };
        let caller =
            if set.metered.is_empty() { Remembered::default() } else { Remembered::of(caller) };
        Self(Arc::new(Tab { set, key, caller, stamp, books: Mutex::new(books) }))
    }

    pub(crate) fn rule_set(&self) -> &RuleSet {
        &self.0.set
    }

    pub(crate) fn is_metered(&self) -> bool {
        !self.0.set.metered.is_empty()
    }

    /// Whether there is more to learn or to hold once the response's status is known.
    pub(crate) fn outlasts_status(&self) -> bool {
        self.is_metered() || self.0.set.rules.iter().any(|rule| rule.class == Class::Concurrency)
    }

    pub(crate) fn connect(&self, meter: &mut Meter) {
        if self.is_metered() {
            meter.tabs.push(Arc::clone(&self.0));
        }
    }

    pub(crate) fn set_outcome(&self, outcome: Outcome) {
        self.0.books.lock().bill.outcome = outcome;
    }

    /// Brings the standings of the request's admission up to what it now owes.
    pub(crate) fn update(&self, standings: &mut Standings) {
        let books = self.0.books.lock();
        for ((rule, account), standing) in
            self.0.set.rules.iter().zip(&books.accounts).zip(standings)
        {
            if rule.class != Class::Concurrency {
                let used =
                    standing.used.saturating_sub(books.bill.cost) + books.bill.due(rule, account);
                *standing = rule.restated(*standing, used);
            }
        }
    }
}

impl Drop for OpenTab {
    fn drop(&mut self) {
        let mut books = self.0.books.lock();
        books.is_closed = true;
        self.0.settle(&mut books);
        if let Some(reserved) = books.bill.reserved {
            books.bill.reserved = Some(reserved.min(self.0.held(&mut books.accounts)));
        }
    }
}

impl Tab {
    /// Makes sure that `units` more than are reserved or used so far are paid for.
    ///
    /// The books are open while the store answers, so they are read again afterwards.
    pub(super) async fn reserve(&self, units: u64) -> Result<Reservation, Refusal> {
        let (mut charged, mut is_all_spared) = (0, false);
        loop {
            let extra = {
                let Books { bill, accounts, .. } = &mut *self.books.lock();
                let before = bill.reserved.unwrap_or(0);
                let total = before.max(bill.added.unwrap_or(0)).saturating_add(units);
                let held = self.held(accounts);
                if held >= total || is_all_spared {
                    bill.reserved = Some(total);
                    return Ok(Reservation { reserved: total - before, charged });
                }
                let is_first = bill.reserved.is_none() && bill.added.is_none();
                Extra { units: total - held, total, waived: if is_first { held } else { 0 } }
            };
            let (rules, now) = (&self.set.metered, self.set.context.now(self.stamp.billing_day));
            let charge = Charge { key: self.key, rules, now, cost: extra.units };
            let ruling = self.set.namespace().charge(&charge, true).get().await;
            is_all_spared = ruling.report.spared.len() == rules.len();
            self.record(extra, ruling, now)?;
            charged += extra.units;
        }
    }

    fn record(&self, extra: Extra, ruling: Ruling, now: Moment) -> Result<(), Refusal> {
        let (set, rules) = (&self.set, &self.set.metered);
        let Ruling { decision, report, unix } = ruling;
        let now = Moment { unix, ..now };
        let tick = decision.map_err(|mut denial| {
            // The store saw only a part, and waiting is no use if the whole is too large.
            let is_too_small = |rule: &Arc<Rule>| {
                !rule.is_shadow && rule.capacity().is_some_and(|capacity| capacity < extra.total)
            };
            if let Some(limit) = rules.iter().position(is_too_small) {
                denial.shortfall = Shortfall { limit, obstacle: Obstacle::Lasting };
            }
            for standing in &mut denial.standings {
                standing.used = standing.used.saturating_sub(extra.waived);
            }
            set.refuse(rules, denial, now, &self.caller)
        })?;

        set.note_spared(rules, &report, now, &self.caller);
        for (limit, account) in self.metered_accounts(&mut self.books.lock().accounts).enumerate() {
            if report.has_spared(limit) {
                account.is_spared = true;
            } else {
                account.hold(Moment { tick, ..now }, extra.units);
            }
        }
        Ok(())
    }

    /// What the metered limits hold.
    fn held(&self, accounts: &mut [Account]) -> u64 {
        self.metered_accounts(accounts).map(|account| account.held).max().unwrap_or(0)
    }

    /// For when another Layer's limit refuses the same reservation.
    pub(super) fn cancel(&self, Reservation { reserved, charged }: Reservation) {
        let Books { bill, accounts, .. } = &mut *self.books.lock();
        bill.reserved = bill.reserved.map(|total| total.saturating_sub(reserved));
        self.correct(accounts, |rule, account| {
            account.held.saturating_sub(if rule.is_metered { charged } else { 0 })
        });
    }

    /// A request whose first reservation is refused has done nothing to pay for.
    pub(super) fn waive_cost(&self) {
        self.books.lock().bill.reserved.get_or_insert(0);
    }

    pub(super) fn add(&self, units: u64) {
        let Books { bill, accounts, is_closed } = &mut *self.books.lock();
        bill.added = Some(bill.added.unwrap_or(0).saturating_add(units));
        // The work has gone on after the caller left, and is not free for that. Anything that has
        // been reserved since then stays held until the last meter is dropped.
        if *is_closed {
            self.correct(accounts, |rule, account| bill.due(rule, account).max(account.held));
        }
    }

    fn metered_accounts<'a>(
        &self,
        accounts: &'a mut [Account],
    ) -> impl Iterator<Item = &'a mut Account> {
        self.set
            .rules
            .iter()
            .zip(accounts)
            .filter(|(rule, _)| rule.is_metered)
            .map(|(_, account)| account)
    }

    fn settle(&self, Books { bill, accounts, .. }: &mut Books) {
        self.correct(accounts, |rule, account| bill.due(rule, account));
    }

    /// Makes each limit hold what `target` says, in one step.
    fn correct(&self, accounts: &mut [Account], target: impl Fn(&Rule, &Account) -> u64) {
        if self
            .set
            .rules
            .iter()
            .zip(&*accounts)
            .all(|(rule, account)| account.held == target(rule, account))
        {
            return;
        }
        let now = self.set.context.now(self.stamp.billing_day);
        let mut corrections = SmallVec::<[_; 4]>::new();
        for (rule, account) in self.set.rules.iter().zip(accounts) {
            let target = target(rule, account);
            if let Some(more @ 1..) = target.checked_sub(account.held) {
                account.hold(now, more);
                corrections.push(Correction { rule, stamp: self.stamp, delta: more as i64 });
            }
            while let Some((stamp, units)) = account.release_above(target) {
                corrections.push(Correction { rule, stamp, delta: -(units as i64) });
            }
        }
        self.set.namespace().settle(self.key, now, &corrections);
    }
}

/// A reservation made after the request ended has had nothing to settle it until now.
impl Drop for Tab {
    fn drop(&mut self) {
        if !self.set.metered.is_empty() {
            self.settle(&mut self.books.lock());
        }
    }
}

//! Every kind of limit as a list of charges. Times are whole seconds, so the model is exact.

use tower_quota::{Concurrency, Credits, FixedWindow, Limit, SlidingWindow, TokenBucket, UsageCap};

use crate::support::*;

const PERIOD: u64 = 10;
/// Tokens in each period, whatever the burst.
const REFILL: u64 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Sliding,
    Bucket,
    Fixed,
    Slots,
    Cap,
    Credits,
}

pub(super) const KINDS: [Kind; 6] =
    [Kind::Sliding, Kind::Bucket, Kind::Fixed, Kind::Slots, Kind::Cap, Kind::Credits];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mode {
    Plain,
    Metered,
    Shadow,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Spec {
    pub(super) kind: Kind,
    pub(super) count: u64,
    pub(super) mode: Mode,
}

impl Spec {
    pub(super) fn limit(self) -> Limit {
        macro_rules! in_mode {
            ($limit:expr) => {
                match self.mode {
                    Mode::Plain => $limit.into(),
                    Mode::Metered => $limit.metered().into(),
                    Mode::Shadow => $limit.shadow().into(),
                }
            };
        }
        let period = PERIOD as u32 * SECOND;
        match self.kind {
            Kind::Sliding => in_mode!(SlidingWindow::new(self.count, period)),
            Kind::Bucket => in_mode!(TokenBucket::new(REFILL, period).burst(self.count)),
            Kind::Fixed => in_mode!(FixedWindow::new(self.count, period)),
            Kind::Cap => in_mode!(UsageCap::daily(self.count)),
            Kind::Credits => in_mode!(Credits::new()),
            Kind::Slots if self.mode == Mode::Shadow => {
                Concurrency::new(self.count).shadow().into()
            }
            Kind::Slots => Concurrency::new(self.count).into(),
        }
    }

    pub(super) fn is_metered(self) -> bool {
        self.mode == Mode::Metered && self.kind != Kind::Slots
    }
}

/// One key's history under one kind of limit in one Layer.
#[derive(Clone, Default)]
pub(super) struct Ledger {
    /// When each was made, and what is left of it after refunds.
    charges: Vec<(u64, u64)>,
    /// For a bucket: every change to its level, in tenths of a token.
    changes: Vec<(u64, i64)>,
    /// For a fixed window: when it last opened, and the first charge since.
    opened: (u64, usize),
    pub(super) topped_up: u64,
}

impl Ledger {
    pub(super) fn used(&self, kind: Kind, now: u64) -> u64 {
        let sum = |from: usize, counts: &dyn Fn(u64) -> bool| {
            self.charges[from..]
                .iter()
                .filter(|&&(at, _)| counts(at))
                .map(|&(_, units)| units)
                .sum()
        };
        match kind {
            Kind::Sliding => sum(0, &|at| at + PERIOD > now),
            Kind::Fixed => sum(self.opened.1, &|_| self.opened.0 + PERIOD > now),
            Kind::Cap => sum(0, &|at| at / 86_400 == now / 86_400),
            Kind::Slots | Kind::Credits => sum(0, &|_| true),
            Kind::Bucket => {
                let over_the_rate = |from: usize| {
                    let taken: i64 = self.changes[from..].iter().map(|&(_, tenths)| tenths).sum();
                    taken - (REFILL * (now - self.changes[from].0)) as i64
                };
                ((0..self.changes.len()).map(over_the_rate).max().unwrap_or(0).max(0) as u64)
                    .div_ceil(PERIOD)
            }
        }
    }

    /// The whole seconds until `units` fit, found by trying each. `None` if they never do.
    pub(super) fn wait(&self, spec: Spec, now: u64, units: u64) -> Option<u64> {
        let capacity = if spec.kind == Kind::Credits { self.topped_up } else { spec.count };
        let fits = |wait: &u64| self.used(spec.kind, now + wait) + units <= capacity;
        match spec.kind {
            Kind::Credits => Some(0).filter(fits),
            _ if units > capacity => None,
            Kind::Slots => Some(u64::from(!fits(&0))),
            Kind::Cap => [0, 86_400 - now % 86_400].into_iter().find(fits),
            _ => (0..).find(fits),
        }
    }

    /// Returns what to refund it by.
    pub(super) fn charge(&mut self, now: u64, units: u64) -> usize {
        if self.used(Kind::Fixed, now) == 0 {
            self.opened = (now, self.charges.len());
        }
        self.changes.push((now, (units * PERIOD) as i64));
        self.charges.push((now, units));
        self.charges.len() - 1
    }

    pub(super) fn left_of(&self, charge: usize) -> u64 {
        self.charges[charge].1
    }

    pub(super) fn refund(&mut self, now: u64, charge: usize, units: u64) {
        let (at, left) = &mut self.charges[charge];
        *left -= units;
        self.changes.push((now, -((units * PERIOD).saturating_sub(REFILL * (now - *at)) as i64)));
    }
}

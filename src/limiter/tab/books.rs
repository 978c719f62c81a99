//! What one request owes, and what each limit holds of it.

use smallvec::SmallVec;

use crate::{
    key::Certainty,
    limit::{Class, MAX_COUNT, Moment, Rule},
    reply::Status,
};

/// The most charges that one request remembers apart, however long it streams.
const MAX_CHARGES: usize = 128;

/// How a request ended, as far as is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// The caller hung up, or the handler panicked. Neither makes anything free.
    Unknown,
    /// An HTTP status, or the one that a gRPC status stands for.
    Status(u16),
    /// An inner Layer refused it.
    Refused,
}

/// What a request is let off if its response shows that it never reached the route it was held to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Waiver {
    pub(crate) certainty: Certainty,
    /// Its key stands for a nested service, which may have no such route.
    pub(crate) is_unrouted: bool,
}

impl Waiver {
    pub(crate) const NONE: Self = Self { certainty: Certainty::Exact, is_unrouted: false };

    fn covers(self, rule: &Rule, status: u16) -> bool {
        // A redirect from a handler that axum chose is that handler's work.
        let has_missed = match self.certainty {
            Certainty::Exact => false,
            Certainty::Routed => matches!(status, 404 | 405),
            Certainty::Loose => matches!(status, 404 | 405) || Status(status).is_redirect(),
        };
        has_missed && rule.class.is_durable() || self.is_unrouted && status == 404
    }
}

#[derive(Debug)]
pub(super) struct Books {
    pub(super) bill: Bill,
    /// One for each of the set's limits.
    pub(super) accounts: SmallVec<[Account; 2]>,
    pub(super) is_closed: bool,
}

/// All that decides what is due.
#[derive(Debug)]
pub(super) struct Bill {
    /// What admission charged.
    pub(super) cost: u64,
    pub(super) waiver: Waiver,
    pub(super) reserved: Option<u64>,
    pub(super) added: Option<u64>,
    pub(super) outcome: Outcome,
}

/// What one limit holds of this request.
#[derive(Debug)]
pub(super) struct Account {
    /// A shadow limit that would have refused the request counts none of it.
    pub(super) is_spared: bool,
    pub(super) held: u64,
    /// When each part of that was charged, since a refund must go to the right period.
    charges: SmallVec<[(Moment, u64); 1]>,
}

impl Bill {
    pub(super) fn due(&self, rule: &Rule, account: &Account) -> u64 {
        let is_refunded = match self.outcome {
            Outcome::Unknown => false,
            Outcome::Status(status) => {
                self.added.unwrap_or(0) == 0
                    && (rule.refund_on.contains(status) || self.waiver.covers(rule, status))
            }
            Outcome::Refused => true,
        };
        if is_refunded || account.is_spared || rule.class == Class::Concurrency {
            return 0;
        }
        match self.added.or(self.reserved) {
            Some(metered) if rule.is_metered => metered.min(MAX_COUNT),
            _ => self.cost,
        }
    }
}

impl Account {
    pub(super) fn new(stamp: Moment, units: u64, is_spared: bool) -> Self {
        let held = if is_spared { 0 } else { units };
        Self { is_spared, held, charges: [(stamp, held)].into() }
    }

    pub(super) fn hold(&mut self, stamp: Moment, units: u64) {
        if self.charges.len() == MAX_CHARGES {
            // Under the earliest stamp, a refund of these can come up short but never be too much.
            let older: u64 = self.charges.drain(1..MAX_CHARGES / 2).map(|(_, units)| units).sum();
            self.charges[0].1 += older;
        }
        self.held += units;
        self.charges.push((stamp, units));
    }

    /// Lets go of the latest charge, or of as much of it as is above `target`.
    pub(super) fn release_above(&mut self, target: u64) -> Option<(Moment, u64)> {
        let excess = self.held.checked_sub(target).filter(|&excess| excess > 0)?;
        let (stamp, charged) = self.charges.pop()?;
        let units = charged.min(excess);
        if units < charged {
            self.charges.push((stamp, charged - units));
        }
        self.held -= units;
        Some((stamp, units))
    }
}

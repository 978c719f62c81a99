//! Counting an address's failures, and locking it when there are too many.

use std::time::Duration;

use super::{
    Arithmetic, CLOCK_SLACK, Moment,
    sliding_window::{Hits, Window},
};
use crate::{
    error::{BuildError, checked_period},
    util::{
        digest::KeyDigest,
        time::{Micros, Tick},
    },
};

/// A lockout's checked settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FailureRule {
    /// Keeps this lockout's state apart from that of other Layers.
    pub(crate) id: KeyDigest,
    pub(crate) window: Window,
    pub(crate) cooldown: Micros,
    /// The longest cooldown, if cooldowns double.
    pub(crate) cap: Option<Micros>,
}

/// One address's record.
#[derive(Debug)]
pub(crate) struct Failures {
    hits: Hits,
    /// The longest window that they are counted in. Lockouts of one name can differ in that.
    longest: Micros,
    changed_at: Tick,
    pub(crate) locks: LockHistory,
}

/// The part of a record that is worth keeping across a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LockHistory {
    pub(crate) locked_until: Tick,
    /// When the last lock ended or was lifted. Requests admitted before then do not count.
    pub(crate) counted_from: Tick,
    /// Locks earned in a row.
    pub(crate) offences: u32,
}

/// Whether an address may call.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Access {
    Open {
        /// It is zero while the failure that earns a lock is on its way to a shared store.
        failures_left: u64,
        /// When the last lock ended.
        since: Tick,
    },
    Locked {
        wait: Micros,
    },
}

impl Access {
    /// Whether the address has been locked at any time since `admitted`, or is about to be.
    pub(crate) fn is_locked_since(self, admitted: Tick) -> bool {
        !matches!(self, Self::Open { failures_left: 1.., since } if since <= admitted)
    }
}

/// What can happen to a record.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Change {
    /// A request that was let in at `admitted` has failed.
    Count {
        admitted: Tick,
    },
    Lock {
        until: Tick,
    },
    Lift,
}

impl FailureRule {
    pub(crate) fn new(
        id: KeyDigest,
        (failures, window): (u64, Duration),
        cooldown: Duration,
        cap: Option<Duration>,
    ) -> Result<Self, BuildError> {
        if failures == 0 {
            return Err(BuildError::new("failures count", "it must be at least 1"));
        }
        if let Some(cap) = cap.filter(|&cap| cap < cooldown) {
            let problem = format!("{cap:?} is shorter than the cooldown of {cooldown:?}");
            return Err(BuildError::new("double_cooldown_up_to", problem));
        }
        Ok(Self {
            id,
            window: Window::new(failures, window, ("failures count", "failures window"))?,
            cooldown: checked_period("cooldown", cooldown)?,
            cap: cap.map(|cap| checked_period("double_cooldown_up_to", cap)).transpose()?,
        })
    }

    /// For an address with no record.
    #[inline]
    pub(crate) fn clean(&self) -> Access {
        Access::Open { failures_left: self.window.limit, since: Tick(0) }
    }

    pub(crate) fn access(&self, record: &Failures, now: Tick) -> Access {
        match record.locks.locked_until.since(now) {
            0 => {
                let count = self.window_of(record, now).used(&record.hits, Moment::at(now));
                let failures_left = self.window.limit.saturating_sub(count).max(1);
                Access::Open { failures_left, since: record.locks.counted_from }
            }
            wait => Access::Locked { wait },
        }
    }

    /// Returns the cooldown if the change is a failure that locks the address.
    pub(crate) fn apply(&self, record: &mut Failures, now: Tick, change: Change) -> Option<Micros> {
        self.follow_clock(record, now);
        let mut cooldown = None;
        match change {
            Change::Count { admitted } => cooldown = self.count(record, now, admitted),
            Change::Lock { until } => record.lock(until),
            Change::Lift => record.lift(now),
        }
        record.changed_at = record.changed_at.max(now);
        cooldown
    }

    /// If the clock has stepped back, takes the record back with it.
    #[inline]
    pub(crate) fn follow_clock(&self, record: &mut Failures, now: Tick) {
        let lead = record.changed_at.since(now);
        if lead > CLOCK_SLACK {
            let LockHistory { locked_until, counted_from, .. } = &mut record.locks;
            [locked_until, counted_from]
                .into_iter()
                .for_each(|it| it.0 = it.0.saturating_sub(lead));
            self.window_of(record, record.changed_at).step_back(&mut record.hits, now);
            record.changed_at = now;
        }
    }

    fn window_of(&self, record: &Failures, now: Tick) -> Window {
        let longest = Some(record.longest).filter(|&it| now.since(record.hits.latest()) < it);
        Window { length: self.window.length.max(longest.unwrap_or(0)), ..self.window }
    }

    fn count(&self, record: &mut Failures, now: Tick, admitted: Tick) -> Option<Micros> {
        let LockHistory { locked_until, counted_from, .. } = record.locks;
        // A lift can seem to lie ahead after a small step of the clock.
        if admitted < counted_from && (locked_until > Tick(0) || counted_from <= now) {
            return None;
        }
        let now = now.max(record.hits.latest());
        let window = self.window_of(record, now);
        record.longest = window.length;
        window.commit(&mut record.hits, Moment::at(now), 1);
        if window.used(&record.hits, Moment::at(now)) < self.window.limit {
            return None;
        }
        let offences = self.offences(record, now);
        let doubled = self.cooldown.saturating_mul(2_u64.saturating_pow(offences));
        let cooldown = doubled.min(self.cap.unwrap_or(self.cooldown));
        record.lock(now.plus(cooldown));
        record.locks.offences = offences.saturating_add(1);
        Some(cooldown)
    }

    /// The failures that forgetting this record would forgive.
    pub(crate) fn used(&self, record: &Failures, now: Tick) -> u64 {
        let earlier = self.window.limit.saturating_mul(self.offences(record, now).into());
        earlier.saturating_add(self.window.used(&record.hits, Moment::at(now)))
    }

    pub(crate) fn expires_at(&self, record: &Failures) -> Tick {
        let lock_forgotten = match record.locks.counted_from {
            Tick(0) => Tick(0),
            ended => ended.plus(self.memory()),
        };
        self.window_of(record, Tick(0))
            .expires_at(&record.hits, Moment::default())
            .max(lock_forgotten)
    }

    /// How long a record outlives its lock, to know late verdicts and repeat offenders.
    pub(crate) fn memory(&self) -> Micros {
        self.window.length.max(self.cap.unwrap_or(0))
    }

    /// An address that stays unlocked for as long as the cap is a first offender again.
    fn offences(&self, record: &Failures, now: Tick) -> u32 {
        match self.cap {
            Some(cap) if now.since(record.locks.counted_from) < cap => record.locks.offences,
            _ => 0,
        }
    }
}

impl LockHistory {
    pub(crate) const NONE: Self =
        Self { locked_until: Tick(0), counted_from: Tick(0), offences: 0 };
}

impl Failures {
    pub(crate) const NONE: Self = Self::after(LockHistory::NONE);

    /// A record with no recent failures.
    pub(crate) const fn after(locks: LockHistory) -> Self {
        Self { hits: Hits::NONE, longest: 0, changed_at: Tick(0), locks }
    }

    fn lock(&mut self, until: Tick) {
        *self = Self::after(LockHistory { locked_until: until, counted_from: until, ..self.locks });
    }

    fn lift(&mut self, now: Tick) {
        let counted_from = self.locks.counted_from.min(now);
        *self = Self::after(LockHistory { counted_from, ..LockHistory::NONE });
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        self.hits.heap_bytes()
    }
}

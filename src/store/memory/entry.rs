//! One key's state under one limit, and what forgetting it would cost.

use std::sync::Arc;

use crate::{
    ClientAddr, KeyDigest,
    limit::{Class, Failures, Fit, LockHistory, Moment, Rule, State},
    time::Tick,
};

pub(super) struct Entry {
    pub(super) id: KeyDigest,
    pub(super) content: Content,
}

pub(super) enum Content {
    /// The rule is the one last applied. It is here only so that sweeps and eviction can judge it.
    Usage {
        rule: Arc<Rule>,
        state: State,
    },
    Offender(Box<Offender>),
    /// The entry's id stands for a top-up that has been applied.
    TopUp,
    /// When a rate limit was reset. It is kept until what was forgiven would have come back anyway,
    /// so that a refund of that is not taken out of later usage.
    Reset {
        at: Tick,
        expires_at: Tick,
    },
}

pub(super) struct Offender {
    pub(super) scope: KeyDigest,
    pub(super) address: ClientAddr,
    pub(super) record: Failures,
    /// The rule's verdicts on the record when it last changed.
    pub(super) expires_at: Tick,
    pub(super) weight: u64,
}

/// The lesser is forgotten first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Worth {
    Expired,
    /// In units and not as a share of the limit, since units are what a flood has to pay.
    Used(u64),
    Blocked {
        until: Tick,
    },
    Pinned,
}

impl Content {
    pub(super) fn usage(rule: &Arc<Rule>) -> Self {
        Self::Usage { rule: Arc::clone(rule), state: rule.new_state() }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        match self {
            Self::Usage { state, .. } => state.heap_bytes(),
            Self::Offender(offender) => size_of::<Offender>() + offender.record.heap_bytes(),
            Self::TopUp | Self::Reset { .. } => 0,
        }
    }

    /// Whether it is never forgotten before it expires.
    pub(super) fn is_pinned(&self) -> bool {
        match self {
            Self::Usage { rule, .. } => rule.class != Class::Rate,
            Self::Offender(_) | Self::Reset { .. } => false,
            Self::TopUp => true,
        }
    }

    /// Whether a store with a file keeps it there.
    pub(super) fn is_durable(&self) -> bool {
        match self {
            Self::Usage { rule, .. } => rule.class.is_durable(),
            Self::Offender(offender) => offender.record.locks != LockHistory::NONE,
            Self::TopUp => true,
            Self::Reset { .. } => false,
        }
    }

    pub(super) fn expires_at(&self, now: Moment) -> Tick {
        match self {
            Self::Usage { rule, state } => rule.expires_at(state, now),
            Self::Offender(offender) => offender.expires_at,
            Self::TopUp => Tick(u64::MAX),
            Self::Reset { expires_at, .. } => *expires_at,
        }
    }

    pub(super) fn worth(&self, now: Moment) -> Worth {
        let expires_at = self.expires_at(now);
        if expires_at <= now.tick {
            return Worth::Expired;
        }
        match self {
            Self::Usage { rule, state } if !self.is_pinned() => {
                let now = rule.present(state, now);
                match rule.check(state, now, 1) {
                    Fit::Now => Worth::Used(rule.used(state, now)),
                    Fit::After(_) | Fit::Never => Worth::Blocked { until: expires_at },
                }
            }
            Self::Offender(offender) => match offender.record.locks.locked_until {
                until if until > now.tick => Worth::Blocked { until },
                _ => Worth::Used(offender.weight),
            },
            Self::Reset { .. } => Worth::Used(1),
            Self::Usage { .. } | Self::TopUp => Worth::Pinned,
        }
    }
}

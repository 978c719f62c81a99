//! One key's state under one limit, and what forgetting it would cost.

use std::sync::Arc;

use crate::{
    ClientAddr, KeyDigest,
    limit::{Access, FailureRule, Failures, Fit, Rule, State},
    time::Tick,
};

pub(super) struct Entry {
    pub(super) id: KeyDigest,
    pub(super) content: Content,
}

/// Each holds the rule last applied to it, only so that sweeps and eviction can judge it.
pub(super) enum Content {
    Usage { rule: Arc<Rule>, state: State },
    Offender(Box<Offender>),
}

pub(super) struct Offender {
    pub(super) rule: Arc<FailureRule>,
    pub(super) address: ClientAddr,
    pub(super) record: Failures,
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
}

impl Content {
    pub(super) fn usage(rule: &Arc<Rule>) -> Self {
        Self::Usage { rule: Arc::clone(rule), state: rule.new_state() }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        match self {
            Self::Usage { state, .. } => state.heap_bytes(),
            Self::Offender(offender) => size_of::<Offender>() + offender.record.heap_bytes(),
        }
    }

    pub(super) fn expires_at(&self) -> Tick {
        match self {
            Self::Usage { rule, state } => rule.expires_at(state),
            Self::Offender(offender) => offender.rule.expires_at(&offender.record),
        }
    }

    pub(super) fn worth(&self, now: Tick) -> Worth {
        let expires_at = self.expires_at();
        if expires_at <= now {
            return Worth::Expired;
        }
        match self {
            Self::Usage { rule, state } => {
                let now = now.max(state.latest());
                match rule.check(state, now, 1) {
                    Fit::Now => Worth::Used(rule.used(state, now)),
                    Fit::After(_) | Fit::Never => Worth::Blocked { until: expires_at },
                }
            }
            Self::Offender(offender) => match offender.rule.access(&offender.record, now) {
                Access::Open { .. } => Worth::Used(offender.rule.used(&offender.record, now)),
                Access::Locked { wait } => Worth::Blocked { until: now.plus(wait) },
            },
        }
    }
}

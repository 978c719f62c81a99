//! How one Layer says no: to the caller, and in the log.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tracing::Level;

use super::{Breach, Cause, Headers, Refusal, Replies, problem::Problems};
use crate::{
    BuildError, ClientAddr, KeyDigest, RequestId,
    log_budget::LogBudget,
    time::{Micros, SECOND, Tick},
};

pub(crate) struct Voice {
    pub(crate) headers: Headers,
    pub(super) problems: Problems,
    layer: Option<String>,
    info_lines: LogBudget,
    named_the_fix: AtomicBool,
}

/// Who was refused. The log asks only when it is going to write.
pub(crate) trait Subject {
    fn request_id(&self) -> Option<RequestId>;

    fn address(&self) -> Option<ClientAddr>;

    fn account(&self) -> Option<String> {
        None
    }

    fn key(&self) -> Option<KeyDigest> {
        None
    }
}

impl Voice {
    pub(crate) fn new(
        layer: Option<String>,
        headers: Headers,
        replies: Replies,
    ) -> Result<Arc<Self>, BuildError> {
        Ok(Arc::new(Self {
            headers,
            problems: replies.build()?,
            layer,
            info_lines: LogBudget::new(10, SECOND),
            named_the_fix: AtomicBool::new(false),
        }))
    }

    pub(crate) fn refuse(
        self: &Arc<Self>,
        cause: Cause,
        wait: Option<Micros>,
        subject: &impl Subject,
        now: Tick,
    ) -> Refusal {
        self.logged(
            Refusal::new(Arc::clone(self), cause, wait, None, subject.request_id()),
            subject,
            now,
        )
    }

    pub(crate) fn refuse_breach(
        self: &Arc<Self>,
        breach: Breach,
        subject: &impl Subject,
        now: Tick,
    ) -> Refusal {
        let wait = breach.denial.shortfall.wait;
        let cause = if wait.is_some() { Cause::RateLimit } else { Cause::CostExceedsLimit };
        let refusal =
            Refusal::new(Arc::clone(self), cause, wait, Some(breach), subject.request_id());
        self.logged(refusal, subject, now)
    }

    /// Every request meets the same mistake, so its `fix` is logged once.
    pub(crate) fn refuse_miswired(
        self: &Arc<Self>,
        fix: &str,
        subject: &impl Subject,
        now: Tick,
    ) -> Refusal {
        if !self.named_the_fix.swap(true, Relaxed) {
            tracing::error!(target: "tower_quota", layer = self.layer, "{fix}");
        }
        self.refuse(Cause::Misconfigured, None, subject, now)
    }

    /// Each refusal is one event. A flood of them drops from `INFO` to `DEBUG`.
    fn logged(&self, refusal: Refusal, subject: &impl Subject, now: Tick) -> Refusal {
        macro_rules! event_at {
            ($level:expr) => {
                tracing::event!(
                    target: "tower_quota",
                    $level,
                    request_id = refusal.request_id().map(RequestId::as_str),
                    cause = ?refusal.cause(),
                    layer = self.layer,
                    limit = refusal.limit(),
                    address = subject.address().map(tracing::field::display),
                    account = subject.account(),
                    key = subject.key().map(tracing::field::display),
                    retry_after = refusal.retry_after_seconds(),
                    "request refused",
                )
            };
        }
        if self.info_lines.take(now) {
            event_at!(Level::INFO);
        } else {
            event_at!(Level::DEBUG);
        }
        refusal
    }
}

impl fmt::Debug for Voice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Voice").field("headers", &self.headers).finish_non_exhaustive()
    }
}

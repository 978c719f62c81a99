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
    decision::{Obstacle, Shortfall},
    limit::Rule,
    log_budget::LogBudget,
    time::{Micros, SECOND, Tick, whole_seconds},
};

pub(crate) struct Voice {
    pub(crate) headers: Headers,
    pub(super) problems: Problems,
    layer: Option<String>,
    info_lines: LogBudget,
    shadow_lines: LogBudget,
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
            shadow_lines: LogBudget::new(10, SECOND),
            named_the_fix: AtomicBool::new(false),
        }))
    }

    /// Refuses for a reason that is no limit's.
    pub(crate) fn refuse(
        self: &Arc<Self>,
        cause: Cause,
        wait: Option<Micros>,
        subject: &impl Subject,
        now: Tick,
    ) -> Refusal {
        self.log(Event { cause, wait, limit: None, plan: None, is_shadow: false }, subject, now);
        Refusal::new(Arc::clone(self), cause, wait, None, subject.request_id())
    }

    pub(crate) fn refuse_breach(
        self: &Arc<Self>,
        breach: Breach,
        plan: Option<&str>,
        subject: &impl Subject,
        now: Tick,
    ) -> Refusal {
        let Shortfall { limit, obstacle } = breach.denial.shortfall;
        let event = Event::of(&breach.rules[limit], obstacle, plan);
        self.log(event, subject, now);
        let (cause, wait) = (event.cause, event.wait);
        Refusal::new(Arc::clone(self), cause, wait, Some(breach), subject.request_id())
    }

    pub(crate) fn note_shadow_breach(
        &self,
        rule: &Rule,
        obstacle: Obstacle,
        plan: Option<&str>,
        subject: &impl Subject,
        now: Tick,
    ) {
        self.log(Event::of(rule, obstacle, plan), subject, now);
    }

    pub(crate) fn note_shadow_lock(&self, wait: Micros, subject: &impl Subject, now: Tick) {
        self.log(
            Event {
                cause: Cause::Lockout,
                wait: Some(wait),
                limit: None,
                plan: None,
                is_shadow: true,
            },
            subject,
            now,
        );
    }

    /// Every request meets the same wiring mistake, so its `fix` is logged once.
    pub(crate) fn name_the_fix(&self, fix: &str) {
        if !self.named_the_fix.swap(true, Relaxed) {
            tracing::error!(target: "tower_quota", layer = self.layer, "{fix}");
        }
    }

    /// Each refusal is one event. A flood of them drops from `INFO` to `DEBUG`.
    fn log(&self, event: Event<'_>, subject: &impl Subject, now: Tick) {
        macro_rules! event_at {
            ($level:expr) => {
                tracing::event!(
                    target: "tower_quota",
                    $level,
                    request_id = subject.request_id().as_ref().map(RequestId::as_str),
                    cause = ?event.cause,
                    layer = self.layer,
                    limit = event.limit,
                    plan = event.plan,
                    address = subject.address().map(tracing::field::display),
                    account = subject.account(),
                    key = subject.key().map(tracing::field::display),
                    retry_after = event.wait.map(whole_seconds),
                    "{}",
                    if event.is_shadow { "request would be refused" } else { "request refused" },
                )
            };
        }
        // Apart, so that a limit on trial cannot crowd real refusals out of the log.
        let budget = if event.is_shadow { &self.shadow_lines } else { &self.info_lines };
        if budget.take(now) {
            event_at!(Level::INFO);
        } else {
            event_at!(Level::DEBUG);
        }
    }
}

#[derive(Clone, Copy)]
struct Event<'a> {
    cause: Cause,
    wait: Option<Micros>,
    limit: Option<&'a str>,
    plan: Option<&'a str>,
    is_shadow: bool,
}

impl<'a> Event<'a> {
    fn of(rule: &'a Rule, obstacle: Obstacle, plan: Option<&'a str>) -> Self {
        let (cause, wait) = Cause::of(rule.class, obstacle);
        Self { cause, wait, limit: Some(&rule.name), plan, is_shadow: rule.is_shadow }
    }
}

impl fmt::Debug for Voice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Voice").field("headers", &self.headers).finish_non_exhaustive()
    }
}

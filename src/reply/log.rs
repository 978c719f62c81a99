//! Refusals in the log.

use parking_lot::Mutex;
use tracing::Level;

use super::Cause;
use crate::{
    key::{ClientAddr, RequestHead},
    layer::request_id::RequestId,
    limit::Fit,
    store::types::Rule,
    util::{
        digest::KeyDigest,
        log::{self, LogBudget},
        metrics,
        time::{Micros, SECOND, Tick, whole_seconds},
    },
};

/// A caller may have a say in a wrong name, so only this many different ones are logged.
const MAX_FIXES: usize = 32;

/// Writes one event for each refusal. A flood of them drops from `INFO` to `DEBUG`.
pub(crate) struct RefusalLog {
    layer: Option<String>,
    info_lines: LogBudget,
    /// These are apart, so that a limit on trial cannot crowd real refusals out of the log.
    shadow_lines: LogBudget,
    named_fixes: Mutex<Vec<String>>,
}

/// What is known of whoever was refused.
#[derive(Clone, Debug, Default)]
pub(crate) struct Caller {
    pub(crate) request_id: Option<RequestId>,
    pub(crate) address: Option<ClientAddr>,
    /// The key's value, if it may be logged.
    pub(crate) account: Option<String>,
    pub(crate) key: Option<KeyDigest>,
}

#[derive(Clone, Copy)]
pub(super) struct Event<'a> {
    pub(super) cause: Cause,
    pub(super) wait: Option<Micros>,
    pub(super) limit: Option<&'a str>,
    pub(super) plan: Option<&'a str>,
    pub(super) is_shadow: bool,
}

impl RefusalLog {
    pub(super) fn new(layer: Option<String>) -> Self {
        let [info_lines, shadow_lines] = [(); 2].map(|()| LogBudget::new(10, SECOND));
        Self { layer, info_lines, shadow_lines, named_fixes: Mutex::default() }
    }

    /// Every request meets the same wiring mistake, so its `fix` is logged once.
    pub(crate) fn name_the_fix(&self, fix: &str) {
        metrics::mistakes(self.layer.as_deref()).increment(1);
        let mut named = self.named_fixes.lock();
        if named.len() < MAX_FIXES && named.iter().all(|named| named != fix) {
            named.push(fix.into());
            drop(named);
            log::guard(|| tracing::error!(target: "tower_quota", layer = self.layer, "{fix}"));
        }
    }

    pub(super) fn write(&self, event: Event<'_>, caller: &Caller, now: Tick) {
        macro_rules! event_at {
            ($level:expr) => {
                tracing::event!(
                    target: "tower_quota",
                    $level,
                    request_id = caller.request_id.as_ref().map(RequestId::as_str),
                    cause = ?event.cause,
                    layer = self.layer,
                    limit = event.limit,
                    plan = event.plan,
                    address = caller.address.map(tracing::field::display),
                    account = caller.account,
                    key = caller.key.map(tracing::field::display),
                    retry_after = event.wait.map(whole_seconds),
                    "{}",
                    if event.is_shadow { "request would be refused" } else { "request refused" },
                )
            };
        }
        let budget = if event.is_shadow { &self.shadow_lines } else { &self.info_lines };
        log::guard(
            || if budget.take(now) { event_at!(Level::INFO) } else { event_at!(Level::DEBUG) },
        );
    }
}

impl Caller {
    pub(crate) fn of(request: RequestHead<'_>, address: Option<ClientAddr>) -> Self {
        Self { request_id: request.extensions().get().cloned(), address, ..Self::default() }
    }

    /// Is for code that is not given the request.
    pub(crate) fn of_task() -> Self {
        Self { request_id: RequestId::current(), ..Self::default() }
    }
}

impl<'a> Event<'a> {
    pub(super) fn of(rule: &'a Rule, fit: Fit, plan: Option<&'a str>) -> Self {
        let (cause, wait) = Cause::of(rule.class, fit);
        Self { cause, wait, limit: Some(&rule.name), plan, is_shadow: rule.is_shadow }
    }
}

//! How one Layer tells a caller where it stands, and says no.

use std::{fmt, sync::Arc};

use http::{HeaderMap, Response};
use smallvec::SmallVec;

use super::{
    Caller, Cause, Headers, Refusal, Replies, Report, is_shared,
    log::{Event, RefusalLog},
    problem::Problems,
};
use crate::{
    error::BuildError,
    limit::Fit,
    limiter::Allowance,
    store::types::{Denied, Rule},
    util::time::{Micros, Tick},
};

/// One Layer's way of answering: its headers, its problem documents and its log.
pub(crate) struct Responder {
    pub(crate) headers: Headers,
    custom_headers: CustomHeaders,
    pub(super) problems: Problems,
    pub(crate) log: RefusalLog,
}

/// The user's own way of writing headers, if there is one.
#[derive(Default)]
pub(crate) struct CustomHeaders(pub(crate) Option<Box<WriteHeaders>>);

type WriteHeaders = dyn Fn(&[Allowance], &mut HeaderMap) + Send + Sync;

impl Responder {
    pub(crate) fn new(
        layer: Option<String>,
        headers: Headers,
        custom_headers: CustomHeaders,
        replies: Replies,
    ) -> Result<Arc<Self>, BuildError> {
        Ok(Arc::new(Self {
            headers,
            custom_headers,
            problems: replies.build()?,
            log: RefusalLog::new(layer),
        }))
    }

    /// Is for a refusal that belongs to no Layer.
    pub(crate) fn plain() -> Arc<Self> {
        let (headers, custom_headers, replies) = Default::default();
        Self::new(None, headers, custom_headers, replies).expect("the defaults are valid")
    }

    /// Refuses for a reason that is no limit's.
    pub(crate) fn refuse(
        self: &Arc<Self>,
        cause: Cause,
        wait: Option<Micros>,
        caller: Caller,
        now: Tick,
    ) -> Refusal {
        self.log.write(
            Event { cause, wait, limit: None, plan: None, is_shadow: false },
            &caller,
            now,
        );
        Refusal::new(Arc::clone(self), cause, wait, None, caller.request_id)
    }

    /// Refuses because the server has used the limiter wrongly. The caller is not told how.
    #[cold]
    pub(crate) fn refuse_mistake(
        self: &Arc<Self>,
        mistake: String,
        caller: Caller,
        now: Tick,
    ) -> Refusal {
        self.log.name_the_fix(&mistake);
        self.refuse(Cause::Misconfigured, None, caller, now).explained(mistake)
    }

    /// `report` must be of a refusal.
    pub(crate) fn refuse_by_limit(
        self: &Arc<Self>,
        report: Report,
        plan: Option<&str>,
        caller: Caller,
        now: Tick,
    ) -> Refusal {
        let Denied { limit, fit } = report.decision.denied.expect("it is of a refusal");
        let rule = &report.rules[limit];
        rule.decisions.refused.increment(1);
        let event = Event::of(rule, fit, plan);
        self.log.write(event, &caller, now);
        Refusal::new(Arc::clone(self), event.cause, event.wait, Some(report), caller.request_id)
    }

    pub(crate) fn note_shadow_hit(
        &self,
        rule: &Rule,
        fit: Fit,
        plan: Option<&str>,
        caller: &Caller,
        now: Tick,
    ) {
        rule.decisions.shadow.increment(1);
        self.log.write(Event::of(rule, fit, plan), caller, now);
    }

    pub(crate) fn note_shadow_lock(&self, wait: Micros, caller: &Caller, now: Tick) {
        let event = Event {
            cause: Cause::Lockout,
            wait: Some(wait),
            limit: None,
            plan: None,
            is_shadow: true,
        };
        self.log.write(event, caller, now);
    }

    /// Whether an admitted request's headers say anything of its usage.
    pub(crate) fn needs_usage(&self) -> bool {
        self.headers.are_sent_on_admission() || self.custom_headers.0.is_some()
    }

    /// Whether they need a whole [`Report`], and not only three numbers.
    #[inline]
    pub(crate) fn needs_report(&self) -> bool {
        self.headers.is_ietf() || self.custom_headers.0.is_some()
    }

    pub(crate) fn write_on_admission<B>(
        &self,
        report: impl FnOnce() -> Report,
        response: &mut Response<B>,
    ) {
        if self.needs_usage() && !is_shared(response.headers()) {
            let report = report();
            if self.headers.are_sent_on_admission() {
                self.headers.write(&report, response);
            }
            self.write_custom(&report, response.headers_mut());
        }
    }

    pub(super) fn write_custom(&self, report: &Report, headers: &mut HeaderMap) {
        if let Some(write) =
            self.custom_headers.0.as_ref().filter(|_| !report.decision.usage.is_empty())
        {
            let limits = (0..report.rules.len()).filter(|&limit| !report.rules[limit].is_shadow);
            write(
                &limits.map(|limit| report.allowance(limit)).collect::<SmallVec<_, 8>>(),
                headers,
            );
        }
    }

    /// On an inner refusal the limit that refused is the one to report, but all policies still hold.
    pub(crate) fn write_around_refusal(&self, report: &Report, headers: &mut HeaderMap) {
        self.headers.write_policies(report, headers);
        self.write_custom(report, headers);
    }
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responder").field("headers", &self.headers).finish_non_exhaustive()
    }
}

impl fmt::Debug for CustomHeaders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomHeaders").finish_non_exhaustive()
    }
}

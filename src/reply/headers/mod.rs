//! The headers that tell a caller where it stands.

mod caching;
mod ietf;
mod trio;

use http::{
    HeaderMap, HeaderName, HeaderValue, Response,
    header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER},
};

pub(crate) use self::caching::is_shared;
use self::trio::Spelling;
pub(crate) use self::trio::Trio;
use super::{Report, grpc};
use crate::{
    layer::request_id::X_REQUEST_ID,
    store::types::{Decision, Rule},
    util::time::{Micros, whole_seconds},
};

static REFUSAL_NAMES: [HeaderName; 3] = [RETRY_AFTER, CONTENT_TYPE, CACHE_CONTROL];

/// Which rate-limit headers to send, and when. Refusals have `Retry-After` whatever is chosen.
///
/// The default is `X-RateLimit-Limit`, `-Remaining` and `-Reset`, on every response:
///
/// - `Remaining` is exactly how many more pass now.
/// - `Reset` is the Unix second, rounded up, at which `Remaining` next rises. On a refusal it is
///   the second at which to call again.
///
/// Of several limits, or several Layers with the same style, the tightest is reported. On a
/// refusal, it is the one that refused. A plan with limits in several units reports only one unit:
/// requests, or if no limit counts those, that of its first limit. So do stacked Layers.
///
/// A response that a shared cache may reuse, such as one with `Cache-Control: public`, gets none of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Headers {
    style: Style,
    refusals_only: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Style {
    #[default]
    Joined,
    Hyphenated,
    Ietf,
    None,
}

impl Headers {
    /// `x-rate-limit-limit`, `-remaining` and `-reset`, with the same meanings as the default.
    pub fn hyphenated() -> Self {
        Self { style: Style::Hyphenated, refusals_only: false }
    }

    /// The IETF draft's `RateLimit` and `RateLimit-Policy`. They list every limit, and `RateLimit`
    /// has the tightest first.
    pub fn ietf() -> Self {
        Self { style: Style::Ietf, refusals_only: false }
    }

    /// No rate-limit headers.
    pub fn none() -> Self {
        Self { style: Style::None, refusals_only: false }
    }

    /// Leaves the headers off admitted requests' responses.
    pub fn on_refusals_only(self) -> Self {
        Self { refusals_only: true, ..self }
    }

    /// This style's headers, `Retry-After`, `X-Request-Id` and the fields of a gRPC status: what CORS
    /// must expose for a browser's scripts to read them.
    pub fn names(self) -> Vec<HeaderName> {
        let style: &[HeaderName] = match self.style {
            Style::Joined => &Spelling::Joined.names(),
            Style::Hyphenated => &Spelling::Hyphenated.names(),
            Style::Ietf => &[ietf::RATE_LIMIT, ietf::POLICY],
            Style::None => &[],
        };
        [style, &[RETRY_AFTER, X_REQUEST_ID], &grpc::NAMES].concat()
    }

    #[inline]
    pub(crate) fn are_sent_on_admission(self) -> bool {
        self.style != Style::None && !self.refusals_only
    }

    #[inline]
    pub(super) fn is_ietf(self) -> bool {
        self.style == Style::Ietf
    }

    #[inline(always)]
    pub(crate) fn trio_on_admission(self, rules: &[Rule], decision: &Decision) -> Option<Trio> {
        if self.are_sent_on_admission() { self.trio(rules, decision) } else { None }
    }

    #[inline(always)]
    fn trio(self, rules: &[Rule], decision: &Decision) -> Option<Trio> {
        Trio::new(self.spelling()?, rules, decision)
    }

    #[inline]
    fn spelling(self) -> Option<Spelling> {
        match self.style {
            Style::Joined => Some(Spelling::Joined),
            Style::Hyphenated => Some(Spelling::Hyphenated),
            Style::Ietf | Style::None => None,
        }
    }

    /// Adds this Layer's usage to whatever inner Layers have reported.
    pub(super) fn write<B>(self, report: &Report, response: &mut Response<B>) {
        match self.trio(&report.rules, &report.decision) {
            Some(trio) => trio.write_over_inner(response),
            None => self.write_ietf(report, response.headers_mut()),
        }
    }

    fn write_ietf(self, report: &Report, headers: &mut HeaderMap) {
        if self.is_ietf() && !report.decision.usage.is_empty() {
            ietf::write(headers, report);
        }
    }

    /// Writes only the reset header, in the styles that have one.
    pub(super) fn write_reset(self, date: Micros, headers: &mut HeaderMap) {
        if let Some([_, _, reset]) = self.spelling().map(Spelling::names) {
            headers.insert(reset, whole_seconds(date).into());
        }
    }

    pub(super) fn write_policies(self, report: &Report, headers: &mut HeaderMap) {
        if self.is_ietf() {
            ietf::write_policies(headers, report, false);
        }
    }

    /// Makes a refusal's headers. `others` are its `Retry-After`, `Content-Type` and `Cache-Control`.
    #[inline]
    pub(super) fn of_refusal(
        self,
        report: Option<&Report>,
        mut others: [Option<HeaderValue>; 3],
    ) -> HeaderMap {
        let trio = report.and_then(|report| self.trio(&report.rules, &report.decision));
        if let Some(headers) = trio.as_ref().and_then(|trio| trio.fill_form(&mut others)) {
            return headers;
        }
        // This has room for a gRPC status.
        let mut headers = HeaderMap::with_capacity(10);
        if let Some(trio) = trio {
            trio.write(&mut headers);
        } else if let Some(report) = report {
            self.write_ietf(report, &mut headers);
        }
        let others = REFUSAL_NAMES.iter().cloned().zip(others);
        headers.extend(others.filter_map(|(name, value)| Some((name, value?))));
        headers
    }
}

//! The headers that tell a caller where it stands.

mod ietf;
mod trio;

use std::sync::Arc;

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{CONTENT_TYPE, RETRY_AFTER},
};

use self::trio::Trio;
use crate::{
    decision::{Obstacle, Shortfall},
    limit::{Class, Rule, Standing},
    request_id::X_REQUEST_ID,
    time::Micros,
};

static REFUSAL_NAMES: [HeaderName; 2] = [RETRY_AFTER, CONTENT_TYPE];

/// Which rate-limit headers to send, and when. Refusals have `Retry-After` whatever is chosen.
///
/// The default is `X-RateLimit-Limit`, `-Remaining` and `-Reset`, on every response:
///
/// - `Remaining` is exactly how many more pass now.
/// - `Reset` is the Unix second, rounded up, at which `Remaining` next rises. On a refusal it is
///   the second at which to call again.
///
/// Of several limits, or several Layers with the same style, the tightest is reported. On a
/// refusal, it is the one that refused.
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

    /// This style's headers, `Retry-After` and `X-Request-Id`: what CORS must expose for a
    /// browser's scripts to read them.
    pub fn names(self) -> Vec<HeaderName> {
        let style: &[HeaderName] = match self.style {
            Style::Joined => &trio::JOINED.trio,
            Style::Hyphenated => &trio::HYPHENATED.trio,
            Style::Ietf => &[ietf::RATE_LIMIT, ietf::POLICY],
            Style::None => &[],
        };
        [style, &[RETRY_AFTER, X_REQUEST_ID]].concat()
    }

    #[inline]
    pub(crate) fn are_sent_on_admission(self) -> bool {
        self.style != Style::None && !self.refusals_only
    }

    #[inline(always)]
    pub(crate) fn prepare(self, snapshot: Snapshot<'_>) -> Option<Prepared> {
        Some(Prepared(match self.style {
            Style::Joined => Report::Trio(Trio::new(&trio::JOINED, snapshot)?),
            Style::Hyphenated => Report::Trio(Trio::new(&trio::HYPHENATED, snapshot)?),
            Style::Ietf => Report::Ietf(ietf::Fields::new(snapshot)),
            Style::None => return None,
        }))
    }

    /// On an inner refusal the limit that refused is the one to report, but policies all still hold.
    pub(crate) fn write_around_refusal(self, headers: &mut HeaderMap, rules: &[Arc<Rule>]) {
        if self.style == Style::Ietf {
            ietf::write_policies(headers, rules, &[]);
        }
    }
}

/// A Layer's headers, waiting for the response that they go on.
pub(crate) struct Prepared(Report);

enum Report {
    Trio(Trio),
    Ietf(Box<ietf::Fields>),
}

impl Prepared {
    /// Adds this Layer's standing to whatever inner Layers have reported.
    #[inline]
    pub(crate) fn write(&self, headers: &mut HeaderMap) {
        match &self.0 {
            Report::Trio(trio) => trio.write(headers),
            Report::Ietf(fields) => fields.write(headers),
        }
    }
}

/// The headers of a refusal.
#[inline]
pub(super) fn refusal_headers(
    prepared: Option<Prepared>,
    retry_after: Option<HeaderValue>,
    content_type: Option<HeaderValue>,
) -> HeaderMap {
    let mut others = [retry_after, content_type];
    if let Some(Prepared(Report::Trio(trio))) = &prepared
        && let Some(headers) = trio.fill_form(&mut others)
    {
        return headers;
    }
    // With room for a gRPC status.
    let mut headers = HeaderMap::with_capacity(9);
    prepared.inspect(|prepared| prepared.write(&mut headers));
    headers.extend(
        REFUSAL_NAMES.iter().cloned().zip(others).filter_map(|(name, value)| Some((name, value?))),
    );
    headers
}

/// How a key stood under a Layer's limits at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot<'a> {
    pub(crate) rules: &'a Arc<[Arc<Rule>]>,
    pub(crate) standings: &'a [Standing],
    pub(crate) unix: Micros,
    pub(crate) shortfall: Option<Shortfall>,
}

impl Snapshot<'_> {
    /// The position of the limit that matters most to the caller.
    ///
    /// Free slots say nothing of how many requests can follow one another, so concurrency is
    /// reported only when it refuses.
    #[inline(always)]
    pub(crate) fn tightest(&self) -> Option<usize> {
        let is_reported = |rule: &Rule| !rule.is_shadow && rule.class != Class::Concurrency;
        match self.shortfall {
            Some(shortfall) => Some(shortfall.limit),
            None if self.rules.len() == 1 => is_reported(&self.rules[0]).then_some(0),
            None => (0..self.rules.len())
                .filter(|&limit| is_reported(&self.rules[limit]))
                .min_by_key(|&limit| self.standings[limit].room()),
        }
    }

    /// `None` where waiting cannot help.
    #[inline]
    fn resets_in(&self, limit: usize) -> Option<Micros> {
        match self
            .shortfall
            .filter(|shortfall| shortfall.limit == limit)
            .map(|shortfall| shortfall.obstacle)
        {
            Some(Obstacle::Wait(wait)) => Some(wait),
            Some(Obstacle::Lasting | Obstacle::Unavailable) => None,
            None => self.standings[limit].rises_in(),
        }
    }
}

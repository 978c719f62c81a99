//! The customary limit, remaining and reset headers.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::OnceLock,
};

use http::{HeaderMap, HeaderName, HeaderValue, Response};

use super::{REFUSAL_NAMES, is_shared};
use crate::{
    limit::room,
    reply::decimal::{decimal, with_recurring},
    store::types::{Decision, Rule},
    util::{
        header_scan::{self, Lines},
        time::whole_seconds,
    },
};

/// How the three headers are named.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spelling {
    Joined,
    Hyphenated,
}

/// The commonest refusal's headers, with no values. Copying it is quicker than hashing each name.
struct Form {
    blank: HeaderMap,
    /// Which of the trio and then of the refusal's own names each header is.
    order: Vec<usize>,
}

impl Spelling {
    /// Returns those of the limit, remaining and reset headers. Copying constants is quicker than cloning.
    #[inline(always)]
    pub(super) fn names(self) -> [HeaderName; 3] {
        const fn named([limit, remaining, reset]: [&'static str; 3]) -> [HeaderName; 3] {
            [
                HeaderName::from_static(limit),
                HeaderName::from_static(remaining),
                HeaderName::from_static(reset),
            ]
        }
        match self {
            Self::Joined => {
                const { named(["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"]) }
            }
            Self::Hyphenated => {
                const { named(["x-rate-limit-limit", "x-rate-limit-remaining", "x-rate-limit-reset"]) }
            }
        }
    }
}

/// The limit, remaining and reset of one limit, ready to be written.
pub(crate) struct Trio {
    spelling: Spelling,
    limit: u64,
    remaining: u64,
    reset: Option<u64>,
    unit: UnitId,
}

/// A hash of a unit's name, which unlike the name costs nothing to carry to the response.
#[derive(Clone, Copy, PartialEq, Eq)]
struct UnitId(u64);

impl UnitId {
    const REQUESTS: Self = Self(0);

    fn of(name: &str) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one(name))
    }
}

/// Tells outer Layers the unit of a response's headers in one style, unless that is requests.
#[derive(Clone)]
struct ReportedUnit(Spelling, UnitId);

impl Trio {
    /// `None` if there is no limit to report.
    #[inline(always)]
    pub(super) fn new(spelling: Spelling, rules: &[Rule], decision: &Decision) -> Option<Self> {
        let tightest = decision.tightest(rules)?;
        let usage = decision.reported(rules, tightest);
        let reset =
            decision.resets_in(tightest).map(|wait| whole_seconds(decision.stamp.unix + wait));
        let unit = rules[tightest].unit_name().map_or(UnitId::REQUESTS, UnitId::of);
        Some(Self { spelling, limit: usage.capacity, remaining: usage.remaining(), reset, unit })
    }

    #[inline(never)]
    pub(crate) fn write_on_admission<B>(&self, response: &mut Response<B>) {
        if !is_shared(response.headers()) {
            self.write_over_inner(response);
        }
    }

    /// Takes the place of what an inner Layer has reported if this is tighter. Numbers in different
    /// units cannot be compared, so then requests come first, and after them the inner Layer's unit.
    #[inline]
    pub(super) fn write_over_inner<B>(&self, response: &mut Response<B>) {
        // Reading an inner Layer's headers back costs less than its leaving an extension would.
        // Both spellings start alike.
        let may_have_inner =
            response.headers().keys().any(|name| name.as_str().starts_with("x-rate"));
        if may_have_inner && !self.displace_inner(response) {
            return;
        }
        self.write(response.headers_mut());
        if self.unit != UnitId::REQUESTS {
            response.extensions_mut().insert(ReportedUnit(self.spelling, self.unit));
        }
    }

    /// Says whether this is to be written, and if so, removes what it might not overwrite.
    #[inline(never)]
    fn displace_inner<B>(&self, response: &mut Response<B>) -> bool {
        let [_, remaining, reset] = &self.spelling.names();
        let Some(inner) = number(response.headers(), remaining) else { return true };
        let reported = response.extensions().get::<ReportedUnit>();
        let unit = reported.filter(|it| it.0 == self.spelling).map_or(UnitId::REQUESTS, |it| it.1);
        if unit != self.unit {
            if self.unit != UnitId::REQUESTS {
                return false;
            }
            response.extensions_mut().remove::<ReportedUnit>();
        } else if room(inner, number(response.headers(), reset)) <= room(self.remaining, self.reset)
        {
            return false;
        }
        response.headers_mut().remove(reset);
        true
    }

    pub(super) fn write(&self, headers: &mut HeaderMap) {
        let [limit, remaining, reset] = self.spelling.names();
        with_recurring(self.limit, |value| _ = headers.insert(limit, value));
        headers.insert(remaining, decimal(self.remaining));
        if let Some(seconds) = self.reset {
            with_recurring(seconds, |value| _ = headers.insert(reset, value));
        }
    }

    /// A refusal's headers, if this and the `others` have all of the form's.
    #[inline]
    pub(super) fn fill_form(&self, others: &mut [Option<HeaderValue>; 3]) -> Option<HeaderMap> {
        let reset = self.reset.filter(|_| others.iter().all(Option::is_some))?;
        static FORMS: [OnceLock<Form>; 2] = [const { OnceLock::new() }; 2];
        let Form { blank, order } =
            FORMS[self.spelling as usize].get_or_init(|| Form::new(self.spelling));
        let mut headers = blank.clone();
        for (value, place) in headers.values_mut().zip(order) {
            match place {
                0 => with_recurring(self.limit, |limit| *value = limit),
                1 => *value = decimal(self.remaining),
                2 => with_recurring(reset, |reset| *value = reset),
                other => *value = others[other - 3].take()?,
            }
        }
        Some(headers)
    }
}

impl Form {
    fn new(spelling: Spelling) -> Self {
        let trio = spelling.names();
        let names = || trio.iter().chain(&REFUSAL_NAMES);
        let blank: HeaderMap =
            names().map(|name| (name.clone(), HeaderValue::from_static(""))).collect();
        let order = blank.keys().filter_map(|key| names().position(|name| name == key)).collect();
        Self { blank, order }
    }
}

#[inline]
fn number(headers: &HeaderMap, name: &HeaderName) -> Option<u64> {
    let Lines::One(line) = header_scan::lines(headers, name) else {
        return None;
    };
    line.to_str().ok()?.parse().ok()
}

//! The customary limit, remaining and reset headers.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::OnceLock,
};

use http::{HeaderMap, HeaderName, HeaderValue, Response};

use super::REFUSAL_NAMES;
use crate::{
    limit::room,
    reply::decimal::{decimal, recurring},
    store::types::{Decision, Rule},
    util::{
        header_scan::{self, Lines},
        time::whole_seconds,
    },
};

pub(crate) struct Names {
    /// Of the limit, remaining and reset headers, in that order.
    pub(super) trio: [HeaderName; 3],
    form: OnceLock<Form>,
}

/// The commonest refusal's headers, with no values. Copying it is quicker than hashing each name.
struct Form {
    blank: HeaderMap,
    /// Which of the trio and then of the refusal's own names each header is.
    order: Vec<usize>,
}

pub(super) static JOINED: Names =
    Names::new(["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"]);

pub(super) static HYPHENATED: Names =
    Names::new(["x-rate-limit-limit", "x-rate-limit-remaining", "x-rate-limit-reset"]);

impl Names {
    const fn new([limit, remaining, reset]: [&'static str; 3]) -> Self {
        let trio = [
            HeaderName::from_static(limit),
            HeaderName::from_static(remaining),
            HeaderName::from_static(reset),
        ];
        Self { trio, form: OnceLock::new() }
    }
}

/// The limit, remaining and reset of one limit, ready to be written.
pub(crate) struct Trio {
    names: &'static Names,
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
struct ReportedUnit(&'static Names, UnitId);

impl Trio {
    /// `None` if there is no limit to report.
    #[inline]
    pub(super) fn new(names: &'static Names, rules: &[Rule], decision: &Decision) -> Option<Self> {
        let tightest = decision.tightest(rules)?;
        let usage = decision.reported(rules, tightest);
        let reset =
            decision.resets_in(tightest).map(|wait| whole_seconds(decision.stamp.unix + wait));
        let unit = rules[tightest].unit_name().map_or(UnitId::REQUESTS, UnitId::of);
        Some(Self { names, limit: usage.capacity, remaining: usage.remaining(), reset, unit })
    }

    /// Takes the place of what an inner Layer has reported if this is tighter. Numbers in different
    /// units cannot be compared, so then requests come first, and after them the inner Layer's unit.
    pub(crate) fn write_over_inner<B>(self, response: &mut Response<B>) {
        let [_, remaining, reset] = &self.names.trio;
        // Reading an inner Layer's headers back costs less than its leaving an extension would.
        if let Some(inner) = number(response.headers(), remaining) {
            let reported = response.extensions().get::<ReportedUnit>();
            let unit = reported
                .filter(|it| std::ptr::eq(it.0, self.names))
                .map_or(UnitId::REQUESTS, |it| it.1);
            if unit != self.unit {
                if self.unit != UnitId::REQUESTS {
                    return;
                }
                response.extensions_mut().remove::<ReportedUnit>();
            } else if room(inner, number(response.headers(), reset))
                <= room(self.remaining, self.reset)
            {
                return;
            }
            response.headers_mut().remove(reset);
        }
        self.write(response.headers_mut());
        if self.unit != UnitId::REQUESTS {
            response.extensions_mut().insert(ReportedUnit(self.names, self.unit));
        }
    }

    pub(super) fn write(&self, headers: &mut HeaderMap) {
        let [limit, remaining, reset] = &self.names.trio;
        headers.insert(limit, recurring(self.limit));
        headers.insert(remaining, decimal(self.remaining));
        if let Some(seconds) = self.reset {
            headers.insert(reset, recurring(seconds));
        }
    }

    /// A refusal's headers, if this and the `others` have all of the form's.
    #[inline]
    pub(super) fn fill_form(&self, others: &mut [Option<HeaderValue>; 3]) -> Option<HeaderMap> {
        let reset = self.reset.filter(|_| others.iter().all(Option::is_some))?;
        let Form { blank, order } = self.names.form.get_or_init(|| Form::new(self.names));
        let mut headers = blank.clone();
        for (value, place) in headers.values_mut().zip(order) {
            *value = match place {
                0 => recurring(self.limit),
                1 => decimal(self.remaining),
                2 => recurring(reset),
                other => others[other - 3].take()?,
            };
        }
        Some(headers)
    }
}

impl Form {
    fn new(names: &Names) -> Self {
        let names = || names.trio.iter().chain(&REFUSAL_NAMES);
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

//! The customary limit, remaining and reset headers.

use std::sync::OnceLock;

use http::{HeaderMap, HeaderName, HeaderValue};

use super::{REFUSAL_NAMES, Snapshot};
use crate::{
    header_scan::{self, Lines},
    limit::room,
    reply::decimal::{Slot, decimal, recurring},
    time::whole_seconds,
};

pub(super) struct Names {
    /// Of the limit, remaining and reset headers, in that order.
    pub(super) trio: [HeaderName; 3],
    /// The commonest refusal's headers, with no values. Copying it is quicker than hashing each name.
    form: OnceLock<HeaderMap>,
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

pub(super) struct Trio {
    names: &'static Names,
    limit: u64,
    remaining: u64,
    reset: Option<u64>,
}

impl Trio {
    /// `None` if there is no limit to report.
    #[inline(always)]
    pub(super) fn new(names: &'static Names, snapshot: Snapshot<'_>) -> Option<Self> {
        let tightest = snapshot.tightest()?;
        let standing = snapshot.standings[tightest];
        let reset = snapshot.resets_in(tightest).map(|wait| whole_seconds(snapshot.unix + wait));
        Some(Self { names, limit: standing.capacity, remaining: standing.remaining(), reset })
    }

    pub(super) fn write(&self, headers: &mut HeaderMap) {
        let [limit, remaining, reset] = &self.names.trio;
        // Reading an inner Layer's headers back costs less than its leaving an extension would.
        if let Some(inner) = number(headers, remaining) {
            if room(inner, number(headers, reset)) <= room(self.remaining, self.reset) {
                return;
            }
            headers.remove(reset);
        }
        headers.insert(limit, recurring(Slot::Limit, self.limit));
        headers.insert(remaining, decimal(self.remaining));
        if let Some(seconds) = self.reset {
            headers.insert(reset, recurring(Slot::Reset, seconds));
        }
    }

    /// A refusal's headers, if this and the `others` have all of the form's.
    #[inline]
    pub(super) fn fill_form(&self, others: &mut [Option<HeaderValue>; 2]) -> Option<HeaderMap> {
        let reset = self.reset.filter(|_| others.iter().all(Option::is_some))?;
        let blank = |name: &HeaderName| (name.clone(), HeaderValue::from_static(""));
        let form = || self.names.trio.iter().chain(&REFUSAL_NAMES).map(blank).collect();
        let mut headers = self.names.form.get_or_init(form).clone();
        let Names { trio: [limit, remaining, _], .. } = self.names;
        for (name, value) in &mut headers {
            *value = match REFUSAL_NAMES.iter().position(|other| other == name) {
                Some(other) => others[other].take()?,
                None if name == remaining => decimal(self.remaining),
                None if name == limit => recurring(Slot::Limit, self.limit),
                None => recurring(Slot::Reset, reset),
            };
        }
        Some(headers)
    }
}

#[inline]
fn number(headers: &HeaderMap, name: &HeaderName) -> Option<u64> {
    let Lines::One(line) = header_scan::lines(headers, name) else {
        return None;
    };
    line.to_str().ok()?.parse().ok()
}

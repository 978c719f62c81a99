//! The customary limit, remaining and reset headers.

use http::{HeaderMap, HeaderName};

use super::Snapshot;
use crate::{
    header_scan::{self, Lines},
    limit::room,
    reply::decimal::decimal,
    time::whole_seconds,
};

/// Of the limit, remaining and reset headers, in that order.
pub(super) struct Names(pub(super) [HeaderName; 3]);

pub(super) static JOINED: Names = Names([
    HeaderName::from_static("x-ratelimit-limit"),
    HeaderName::from_static("x-ratelimit-remaining"),
    HeaderName::from_static("x-ratelimit-reset"),
]);

pub(super) static HYPHENATED: Names = Names([
    HeaderName::from_static("x-rate-limit-limit"),
    HeaderName::from_static("x-rate-limit-remaining"),
    HeaderName::from_static("x-rate-limit-reset"),
]);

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
        let Names([limit, remaining, reset]) = self.names;
        // Reading an inner Layer's headers back costs less than its leaving an extension would.
        if let Some(inner) = number(headers, remaining) {
            if room(inner, number(headers, reset)) <= room(self.remaining, self.reset) {
                return;
            }
            headers.remove(reset);
        }
        headers.insert(limit, decimal(self.limit));
        headers.insert(remaining, decimal(self.remaining));
        if let Some(seconds) = self.reset {
            headers.insert(reset, seconds.into());
        }
    }
}

#[inline]
fn number(headers: &HeaderMap, name: &HeaderName) -> Option<u64> {
    let Lines::One(line) = header_scan::lines(headers, name) else {
        return None;
    };
    line.to_str().ok()?.parse().ok()
}

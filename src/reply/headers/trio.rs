//! The customary limit, remaining and reset headers.

use std::{cmp::Reverse, num::NonZeroU64};

use http::{HeaderMap, HeaderName};

use super::Snapshot;
use crate::{
    header_scan::{self, Lines},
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
    reset: Option<NonZeroU64>,
}

impl Trio {
    #[inline]
    pub(super) fn new(names: &'static Names, snapshot: Snapshot<'_>) -> Self {
        let tightest = snapshot.tightest();
        let reset = snapshot.resets_in(tightest).map(|wait| whole_seconds(snapshot.unix + wait));
        Self {
            names,
            limit: snapshot.rules[tightest].capacity(),
            remaining: snapshot.remaining(tightest),
            reset: reset.and_then(NonZeroU64::new),
        }
    }

    pub(super) fn write(&self, headers: &mut HeaderMap) {
        let Names([limit, remaining, reset]) = self.names;
        // Reading an inner Layer's headers back costs less than its leaving an extension would.
        if let Some(inner) = number(headers, remaining) {
            let inner_reset = number(headers, reset).and_then(NonZeroU64::new);
            if (inner, Reverse(inner_reset)) <= (self.remaining, Reverse(self.reset)) {
                return;
            }
        }
        headers.insert(limit, self.limit.into());
        headers.insert(remaining, self.remaining.into());
        if let Some(seconds) = self.reset {
            headers.insert(reset, seconds.get().into());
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

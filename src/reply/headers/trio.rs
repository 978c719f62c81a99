//! The customary limit, remaining and reset headers.

use std::cmp::Reverse;

use http::{HeaderMap, HeaderName, HeaderValue};

use super::Snapshot;
use crate::time::whole_seconds;

pub(super) static JOINED: Trio = Trio {
    limit: HeaderName::from_static("x-ratelimit-limit"),
    remaining: HeaderName::from_static("x-ratelimit-remaining"),
    reset: HeaderName::from_static("x-ratelimit-reset"),
};

pub(super) static HYPHENATED: Trio = Trio {
    limit: HeaderName::from_static("x-rate-limit-limit"),
    remaining: HeaderName::from_static("x-rate-limit-remaining"),
    reset: HeaderName::from_static("x-rate-limit-reset"),
};

pub(super) struct Trio {
    limit: HeaderName,
    remaining: HeaderName,
    reset: HeaderName,
}

impl Trio {
    pub(super) fn names(&self) -> [HeaderName; 3] {
        [self.limit.clone(), self.remaining.clone(), self.reset.clone()]
    }

    pub(super) fn write(&self, headers: &mut HeaderMap, snapshot: Snapshot<'_>) {
        let limit = snapshot.tightest();
        let remaining = snapshot.remaining(limit);
        let reset = snapshot.resets_in(limit).map(|wait| whole_seconds(snapshot.unix + wait));

        // Reading an inner Layer's headers back costs less than its leaving an extension would.
        let number = |name| headers.get(name).and_then(parse);
        if let Some(inner) = number(&self.remaining)
            && (inner, Reverse(number(&self.reset))) <= (remaining, Reverse(reset))
        {
            return;
        }
        headers.insert(self.limit.clone(), snapshot.rules[limit].capacity().into());
        headers.insert(self.remaining.clone(), remaining.into());
        if let Some(reset) = reset {
            headers.insert(self.reset.clone(), reset.into());
        }
    }
}

fn parse(value: &HeaderValue) -> Option<u64> {
    value.to_str().ok()?.parse().ok()
}

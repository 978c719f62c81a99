//! `RateLimit` and `RateLimit-Policy`, from draft-ietf-httpapi-ratelimit-headers.
//!
//! Draft 12 renamed `r` and `t` to `a` and `w`. Readers ignore parameters that they do not know,
//! so both pairs are sent.

use std::{borrow::Cow, fmt::Write, sync::Arc};

use http::{HeaderMap, HeaderName, HeaderValue};

use super::Snapshot;
use crate::{
    decision::{Shortfall, Standings},
    limit::{MAX_COUNT, Rule},
    time::{micros, whole_seconds},
};

pub(super) const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
pub(super) const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");

/// Enough for a list member with a default name and ordinary numbers.
const MEMBER_LEN: usize = 56;

/// A [`Snapshot`] that can be kept. The text depends on what inner Layers turn out to write.
pub(super) struct Fields {
    rules: Arc<[Arc<Rule>]>,
    standings: Standings,
    shortfall: Option<Shortfall>,
}

impl Fields {
    pub(super) fn new(Snapshot { rules, standings, shortfall, .. }: Snapshot<'_>) -> Self {
        Self { rules: Arc::clone(rules), standings: standings.into(), shortfall }
    }

    pub(super) fn write(&self, headers: &mut HeaderMap) {
        let Self { rules, standings, shortfall } = self;
        write(headers, Snapshot { rules, standings, unix: 0, shortfall: *shortfall });
    }
}

fn write(headers: &mut HeaderMap, snapshot: Snapshot<'_>) {
    let names = write_policies(headers, snapshot.rules);
    let tightest = snapshot.tightest();
    let mut list = String::with_capacity(names.len() * MEMBER_LEN);
    for limit in
        std::iter::once(tightest).chain((0..names.len()).filter(|&limit| limit != tightest))
    {
        let available = snapshot.remaining(limit);
        start_member(&mut list, &names[limit]);
        _ = match snapshot.resets_in(limit).map(whole_seconds) {
            Some(reset) => write!(list, ";a={available};w={reset};r={available};t={reset}"),
            None => write!(list, ";a={available};r={available}"),
        };
    }

    let inner = text(headers, &RATE_LIMIT);
    let list = match (tightness(&inner), tightness(&list)) {
        (Some(theirs), Some(ours)) if theirs <= ours => join(&inner, &list),
        _ => join(&list, &inner),
    };
    headers.insert(RATE_LIMIT, list);
}

/// Adds `rules` to the policies that inner Layers have listed, and returns the names they went by.
pub(super) fn write_policies<'a>(
    headers: &mut HeaderMap,
    rules: &'a [Arc<Rule>],
) -> Vec<Cow<'a, str>> {
    let inner = text(headers, &POLICY);
    let mut list = String::with_capacity(rules.len() * MEMBER_LEN);
    let mut names = Vec::with_capacity(rules.len());
    for rule in rules {
        // A field may not have a name twice, and two Layers can have limits with the same one.
        let is_taken = |name: &str| {
            [&inner, &list]
                .iter()
                .any(|list| list.split('"').any(|taken| taken.eq_ignore_ascii_case(name)))
        };
        let mut name = Cow::Borrowed(rule.name.as_str());
        for copy in 2.. {
            if !is_taken(&name) {
                break;
            }
            name = format!("{}-{copy}", rule.name).into();
        }

        // The field takes only whole seconds, so the rate is restated over the next one up.
        let seconds = whole_seconds(micros(rule.period));
        let quota =
            u128::from(rule.count) * u128::from(seconds) * 1_000_000_000 / rule.period.as_nanos();
        start_member(&mut list, &name);
        _ = write!(list, ";q={};w={seconds}", quota.min(MAX_COUNT.into()) as u64);
        names.push(name);
    }
    headers.insert(POLICY, join(&inner, &list));
    names
}

fn start_member(list: &mut String, name: &str) {
    if !list.is_empty() {
        list.push_str(", ");
    }
    list.extend(["\"", name, "\""]);
}

/// Orders lists by their first members: least available, and then last to rise.
fn tightness(list: &str) -> Option<(u64, std::cmp::Reverse<Option<u64>>)> {
    let first = list.split(',').next()?;
    let parameter = |name| first.split(';').find_map(|pair| pair.strip_prefix(name)?.parse().ok());
    Some((parameter("a=")?, std::cmp::Reverse(parameter("w="))))
}

fn text(headers: &HeaderMap, name: &HeaderName) -> String {
    let lines: Vec<_> =
        headers.get_all(name).iter().filter_map(|line| line.to_str().ok()).collect();
    lines.join(", ")
}

fn join(first: &str, second: &str) -> HeaderValue {
    let comma = if first.is_empty() || second.is_empty() { "" } else { ", " };
    HeaderValue::try_from([first, comma, second].concat())
        .expect("names and header text are visible ASCII")
}

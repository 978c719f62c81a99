//! `RateLimit` and `RateLimit-Policy`, from draft-ietf-httpapi-ratelimit-headers.
//!
//! Draft 12 renamed `r` and `t` to `a` and `w`. Readers ignore parameters that they do not know,
//! so both pairs are sent.

use std::{borrow::Cow, fmt::Write, time::Duration};

use http::{HeaderMap, HeaderName, HeaderValue};

use super::Report;
use crate::{
    limit::{Class, MAX_COUNT, room},
    store::types::{LimitPart, Rule},
    util::time::{micros, whole_seconds},
};

pub(super) const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
pub(super) const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");

/// Enough for a list member with a default name and ordinary numbers.
const MEMBER_LEN: usize = 56;

pub(super) fn write(headers: &mut HeaderMap, report: &Report) {
    let Report { rules, decision, .. } = report;
    let mut listed = write_policies(headers, report, true);
    if listed.is_empty() {
        return;
    }
    let tightest = decision.tightest(rules);
    listed.sort_by_key(|&(limit, _)| Some(limit) != tightest);
    let mut list = String::with_capacity(listed.len() * MEMBER_LEN);
    for (limit, name) in listed {
        let available = decision.reported(rules, limit).remaining();
        start_member(&mut list, &name);
        _ = match decision.resets_in(limit).map(whole_seconds) {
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

/// Adds `rules` to the policies that inner Layers have listed. Returns the position of each that it
/// added, and the name that it went by. Credits have no quota, and so no policy, without their usage.
pub(super) fn write_policies<'a>(
    headers: &mut HeaderMap,
    Report { rules, charge, decision }: &'a Report,
    has_usage: bool,
) -> Vec<(usize, Cow<'a, str>)> {
    let inner = text(headers, &POLICY);
    let mut list = String::with_capacity(rules.len() * MEMBER_LEN);
    let mut listed = Vec::with_capacity(rules.len());
    // Of a cap and the balance behind it, the cap stands for both unless the balance has refused.
    let refuser = decision.denied.map(|denied| denied.limit).filter(|&it| rules[it].is_overage);
    let is_listed = |rule: &Rule| {
        !rule.is_shadow && !if refuser.is_some() { rule.has_overage } else { rule.is_overage }
    };
    for (limit, LimitPart { rule, algorithm, .. }) in
        charge.parts(rules).enumerate().filter(|(_, part)| is_listed(part.rule))
    {
        let count = algorithm.count().filter(|_| !rule.has_overage);
        let Some(count) =
            count.or_else(|| has_usage.then(|| decision.reported(rules, limit).capacity))
        else {
            continue;
        };
        let name = unused_name(&rule.name, [&inner, &list]);
        start_member(&mut list, &name);
        _ = match rule.shape.period {
            Some(period) => {
                let (quota, seconds) =
                    quota_and_window(count, period, algorithm.capacity().unwrap_or(0));
                write!(list, ";q={quota};w={seconds}")
            }
            None if rule.class == Class::Concurrency => {
                write!(list, r#";q={count};qu="concurrent-requests""#)
            }
            None => write!(list, ";q={count}"),
        };
        if let Some(unit) = rule.unit_name() {
            _ = write!(list, r#";qu="{unit}""#);
        }
        listed.push((limit, name));
    }
    if !listed.is_empty() {
        headers.insert(POLICY, join(&inner, &list));
    }
    listed
}

/// The field takes only whole seconds, so the rate is restated over the next one up. A larger `burst`
/// is stated with the time that it takes to earn, or readers would see more remaining than the quota.
fn quota_and_window(count: u64, period: Duration, burst: u64) -> (u64, u64) {
    const NANOS: u128 = 1_000_000_000;
    let (count, seconds) = (u128::from(count), whole_seconds(micros(period)));
    match count * u128::from(seconds) * NANOS / period.as_nanos() {
        quota if quota >= burst.into() => (quota.min(MAX_COUNT.into()) as u64, seconds),
        _ => (burst, (u128::from(burst) * period.as_nanos()).div_ceil(count * NANOS) as u64),
    }
}

/// A field may not have a name twice, and two Layers can have limits with the same one.
fn unused_name<'a>(name: &'a str, lists: [&str; 2]) -> Cow<'a, str> {
    let is_taken = |name: &str| {
        lists.iter().any(|list| {
            list.split(',')
                .filter_map(|member| member.split('"').nth(1))
                .any(|taken| taken.eq_ignore_ascii_case(name))
        })
    };
    let mut unused = Cow::Borrowed(name);
    for copy in 2.. {
        if !is_taken(&unused) {
            break;
        }
        unused = format!("{name}-{copy}").into();
    }
    unused
}

fn start_member(list: &mut String, name: &str) {
    if !list.is_empty() {
        list.push_str(", ");
    }
    list.extend(["\"", name, "\""]);
}

/// Orders lists by their first members: least available, and then last to rise.
fn tightness(list: &str) -> Option<impl Ord + use<>> {
    let first = list.split(',').next()?;
    let parameter = |name| first.split(';').find_map(|pair| pair.strip_prefix(name)?.parse().ok());
    Some(room(parameter("a=")?, parameter("w=")))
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

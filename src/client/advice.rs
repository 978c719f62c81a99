//! What a response says about calling again. Whatever cannot be read says nothing.

use std::{
    ops::Range,
    time::{Duration, SystemTime},
};

use http::{
    HeaderMap,
    header::{DATE, RETRY_AFTER},
};
use sfv::{BareItem, Dictionary, List, ListEntry, Parser};

/// The problems that waiting a moment cannot help, as their `type` ends.
const LASTING_PROBLEMS: [&str; 2] = ["usage-capped", "cost-exceeds-limit"];

/// The names of what remains and of its reset.
const TRIOS: [(&str, &str); 3] = [
    ("x-ratelimit-remaining", "x-ratelimit-reset"),
    ("x-rate-limit-remaining", "x-rate-limit-reset"),
    ("ratelimit-remaining", "ratelimit-reset"),
];

/// Some providers send a reset as seconds from now, and some as a Unix time in milliseconds. As Unix
/// seconds, these would be in 1970 or after the year 30000.
const SECONDS_FROM_NOW: Range<u64> = 0..366 * 86_400;
const UNIX_MILLISECONDS: Range<u64> = 1_000_000_000_000..10_000_000_000_000;

/// One limit's reset.
struct Reset {
    wait: Duration,
    has_room: bool,
}

/// The later of `Retry-After` and the reset.
pub(super) fn wait_after_429(headers: &HeaderMap) -> Duration {
    let asked = retry_after(headers);
    // Some providers report their hourly limit on every response, whichever limit refused it.
    let trios = trio_resets(headers).filter(|reset| !reset.has_room || asked.is_none());
    let listed = listed_resets(headers).into_iter().filter(|reset| !reset.has_room);
    trios.chain(listed).map(|reset| reset.wait).chain(asked).max().unwrap_or_default()
}

pub(super) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let wait = |text| match whole_number(text) {
        Some(seconds) => Some(Duration::from_secs(seconds)),
        None => Some(
            httpdate::parse_http_date(text).ok()?.duration_since(now(headers)).unwrap_or_default(),
        ),
    };
    lines(headers, RETRY_AFTER.as_str()).filter_map(wait).max()
}

pub(super) fn is_lasting_problem(body: &[u8]) -> bool {
    let problem = serde_json::from_slice::<serde_json::Value>(body).unwrap_or_default();
    let name = problem["type"].as_str().and_then(|kind| kind.rsplit(['/', '#', ':', '=']).next());
    name.is_some_and(|name| LASTING_PROBLEMS.contains(&name))
}

fn trio_resets(headers: &HeaderMap) -> impl Iterator<Item = Reset> {
    TRIOS.into_iter().flat_map(move |(remaining, reset)| {
        let has_room = lines(headers, remaining).filter_map(whole_number).min() > Some(0);
        lines(headers, reset).filter_map(whole_number).map(move |number| {
            let now = now(headers).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            let wait = if SECONDS_FROM_NOW.contains(&number) {
                Duration::from_secs(number)
            } else if UNIX_MILLISECONDS.contains(&number) {
                Duration::from_millis(number).saturating_sub(now)
            } else {
                Duration::from_secs(number).saturating_sub(now)
            };
            Reset { wait, has_room }
        })
    })
}

/// The IETF field is a list of limits, or in draft 7, one limit as a dictionary.
fn listed_resets(headers: &HeaderMap) -> Vec<Reset> {
    let text = lines(headers, "ratelimit").collect::<Vec<_>>().join(",");
    let item = |entry: &ListEntry| match entry {
        ListEntry::Item(item) => Some(item.clone()),
        ListEntry::InnerList(_) => None,
    };
    let reset = |remaining: Option<&BareItem>, wait: Option<&BareItem>| {
        let number = |value: Option<&BareItem>| u64::try_from(value?.as_integer()?).ok();
        Some(Reset { wait: Duration::from_secs(number(wait)?), has_room: number(remaining)? > 0 })
    };
    if let Ok(limits) = Parser::new(&text).parse::<List>() {
        let of = |limit: sfv::Item| {
            let either = |new: &str, old: &str| limit.params.get(new).or(limit.params.get(old));
            reset(either("a", "r"), either("w", "t"))
        };
        return limits.iter().filter_map(item).filter_map(of).collect();
    }
    let limit = Parser::new(&text).parse::<Dictionary>().unwrap_or_default();
    let [remaining, wait] =
        ["remaining", "reset"].map(|name| Some(item(limit.get(name)?)?.bare_item));
    reset(remaining.as_ref(), wait.as_ref()).into_iter().collect()
}

/// The server's own time if it gives it, so that a wrong clock here does not matter.
fn now(headers: &HeaderMap) -> SystemTime {
    let date = lines(headers, DATE.as_str()).find_map(|text| httpdate::parse_http_date(text).ok());
    date.unwrap_or_else(SystemTime::now)
}

fn lines<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok()).map(str::trim)
}

/// One that is too large to hold is as large as can be.
fn whole_number(text: &str) -> Option<u64> {
    let is_digits = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    is_digits.then(|| text.parse().unwrap_or(u64::MAX))
}

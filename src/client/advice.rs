//! What a response says about calling again. It goes by the form of a header, not by who sent it,
//! and whatever cannot be read says nothing.

use std::time::{Duration, SystemTime};

use http::{
    HeaderMap, HeaderName,
    header::{DATE, RETRY_AFTER},
};
use sfv::{BareItem, Dictionary, List, ListEntry, Parser};

use crate::{error::MAX_PERIOD, reply::Cause, util::time::parse_duration};

/// No limit lasts longer. So a larger number is a Unix time, and a longer wait is a mistake.
const LONGEST_WAIT: Duration = Duration::from_micros(MAX_PERIOD);

/// A Unix time from here on is in milliseconds. In seconds it would be after the year 30000.
const UNIX_MILLISECONDS: Duration = Duration::from_secs(1_000_000_000_000);

/// The waits that a response's headers state.
pub(super) struct Waits {
    pub(super) retry_after: Option<Duration>,
    resets: Vec<Reset>,
}

/// When one limit has room again.
struct Reset {
    wait: Duration,
    /// It is `None` if the response does not say what remains.
    is_spent: Option<bool>,
    /// `X-RateLimit-Reset` says when to call again. The other forms may say when the limit is
    /// full again, which is later than a caller needs.
    outranks_retry_after: bool,
}

/// What an error's body says of it.
#[derive(PartialEq, Eq)]
pub(super) enum Problem {
    /// Waiting a moment cannot help, as with a spent quota.
    Lasting,
    /// The request was not carried out.
    NothingDone,
    Unknown,
}

impl Waits {
    pub(super) fn of(headers: &HeaderMap) -> Self {
        let mut resets = listed_resets(headers);
        resets.extend(headers.keys().filter_map(|name| named_reset(headers, name.as_str())));
        let retry_after = longest_wait(headers, RETRY_AFTER.as_str()).max(wait_in_millis(headers));
        Self { retry_after, resets }
    }

    /// Whether they show that a limit refused the request, whatever the status.
    pub(super) fn show_a_limit(&self) -> bool {
        self.retry_after.is_some() || self.resets.iter().any(|reset| reset.is_spent == Some(true))
    }

    /// Returns how long until the limit that refused has room. Providers report limits that have
    /// room too, and their resets do not matter.
    pub(super) fn until_room(&self) -> Option<Duration> {
        let matters = |reset: &&Reset| {
            reset.is_spent != Some(false)
                && (reset.outranks_retry_after || self.retry_after.is_none())
        };
        self.resets.iter().filter(matters).map(|reset| reset.wait).chain(self.retry_after).max()
    }
}

impl Problem {
    /// Reads a problem document, or an `error` object in the manner of OpenAI's.
    pub(super) fn of(body: &[u8]) -> Self {
        let body = serde_json::from_slice::<serde_json::Value>(body).unwrap_or_default();
        let error = &body["error"];
        let has_code = |code: &str| {
            let fields = [&body["type"], &body["code"], error, &error["type"], &error["code"]];
            let mut names = fields
                .into_iter()
                .filter_map(|it| it.as_str()?.rsplit(['/', '#', ':', '=']).next());
            names.any(|name| name.replace('-', "_").eq_ignore_ascii_case(code))
        };
        let ours = [Cause::UsageCap, Cause::CostExceedsLimit, Cause::InsufficientCredits];
        if ours.map(Cause::code).into_iter().chain(["insufficient_quota"]).any(has_code) {
            Self::Lasting
        } else if has_code(Cause::Unavailable.code()) {
            Self::NothingDone
        } else {
            Self::Unknown
        }
    }
}

/// Reads a header such as `x-ratelimit-reset-tokens`, with the `x-ratelimit-remaining-tokens` that belongs to it.
fn named_reset(headers: &HeaderMap, name: &str) -> Option<Reset> {
    let (before, after) = name.split_once("-reset")?;
    let is_of_a_limit = before.contains("ratelimit") || before.contains("rate-limit");
    // A length of time is better than a date, since it needs no clock.
    if !is_of_a_limit || longest_wait(headers, &format!("{name}-after")).is_some() {
        return None;
    }
    let unit = after.trim_end_matches("-after");
    let remaining = lines(headers, &format!("{before}-remaining{unit}")).filter_map(number);
    Some(Reset {
        wait: longest_wait(headers, name)?,
        is_spent: remaining.reduce(f64::min).map(|remaining| remaining < 1.0),
        outranks_retry_after: matches!((before, unit), ("x-ratelimit" | "x-rate-limit", "")),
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
        Some(Reset {
            wait: Some(Duration::from_secs(number(wait)?)).filter(|&it| it <= LONGEST_WAIT)?,
            is_spent: Some(number(remaining)? == 0),
            outranks_retry_after: false,
        })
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

fn longest_wait(headers: &HeaderMap, name: &str) -> Option<Duration> {
    let waits = lines(headers, name).filter_map(|text| wait(text, now(headers)));
    waits.filter(|&wait| wait <= LONGEST_WAIT).max()
}

/// Reads `retry-after-ms`, with or without a vendor's prefix.
fn wait_in_millis(headers: &HeaderMap) -> Option<Duration> {
    let names = headers.keys().map(HeaderName::as_str).filter(|it| it.ends_with("retry-after-ms"));
    let millis = names.flat_map(|name| lines(headers, name)).filter_map(number);
    let waits = millis.filter_map(|millis| Duration::try_from_secs_f64(millis / 1e3).ok());
    waits.filter(|&wait| wait <= LONGEST_WAIT).max()
}

/// Reads seconds from now, a Unix time, a duration such as `6m0s`, an HTTP date or an RFC 3339 one.
fn wait(text: &str, now: SystemTime) -> Option<Duration> {
    let end = if let Some(number) = number(text) {
        SystemTime::UNIX_EPOCH.checked_add(match Duration::try_from_secs_f64(number).ok()? {
            seconds if seconds <= LONGEST_WAIT => return Some(seconds),
            milliseconds if milliseconds >= UNIX_MILLISECONDS => milliseconds / 1_000,
            seconds => seconds,
        })?
    } else if !text.contains([' ', '-', '+']) {
        return parse_duration(text);
    } else if let Ok(date) = text.parse::<jiff::Timestamp>() {
        date.try_into().ok()?
    } else {
        httpdate::parse_http_date(text).ok()?
    };
    Some(end.duration_since(now).unwrap_or_default())
}

/// The server's own time if it gives it, so that a wrong clock here does not matter.
fn now(headers: &HeaderMap) -> SystemTime {
    let date = lines(headers, DATE.as_str()).find_map(|text| httpdate::parse_http_date(text).ok());
    date.unwrap_or_else(SystemTime::now)
}

fn lines<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok()).map(str::trim)
}

/// Reads digits, with or without a fraction. Rust would also take a sign, an exponent and `inf`.
fn number(text: &str) -> Option<f64> {
    text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.').then(|| text.parse().ok())?
}

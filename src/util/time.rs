//! Time as whole microseconds, which is all that the arithmetic of limits sees.

use std::time::Duration;

/// A length of time.
pub(crate) type Micros = u64;

pub(crate) const MILLISECOND: Micros = 1_000;
pub(crate) const SECOND: Micros = 1_000 * MILLISECOND;
pub(crate) const MINUTE: Micros = 60 * SECOND;
pub(crate) const HOUR: Micros = 60 * MINUTE;
pub(crate) const DAY: Micros = 86_400 * SECOND;

/// As good as for ever, and still far enough below 2^53 to add to today's date.
pub(crate) const CENTURY: Micros = 36_525 * DAY;

/// A moment on a monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(pub(crate) u64);

/// One reading of both clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Now {
    /// For durations.
    pub(crate) tick: Tick,
    /// For dates: the time since the Unix epoch.
    pub(crate) unix: Micros,
}

impl Tick {
    /// The time from `earlier` to this moment, or zero if `earlier` is later.
    #[inline]
    pub(crate) fn since(self, earlier: Tick) -> Micros {
        self.0.saturating_sub(earlier.0)
    }

    #[inline]
    pub(crate) fn plus(self, span: Micros) -> Tick {
        Tick(self.0.saturating_add(span))
    }
}

/// Rounds up, so that no window or lock is shorter than it was asked to be.
pub(crate) fn micros(duration: Duration) -> Micros {
    Micros::try_from(duration.as_nanos().div_ceil(1_000)).unwrap_or(Micros::MAX)
}

/// Rounds up, so that a caller who waits this long is never early.
pub(crate) fn whole_seconds(span: Micros) -> u64 {
    span.div_ceil(SECOND)
}

/// Reads a length of time such as `6m0s`, `1.5 Hours` or `PT1H`. A day is 24 hours.
///
/// It refuses what readers take in different ways: `1M`, `3,600s` and `3.600s`.
#[cfg(any(feature = "serde", feature = "client"))]
pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    let is_iso = text.starts_with(['P', 'p']);
    let may_be_months =
        !is_iso && text.split(|it: char| !it.is_alphabetic()).any(|unit| unit == "M");
    let may_be_thousands = |number: &str| match number.trim_matches(',').split_once('.') {
        Some((whole, rest)) => whole != "0" && rest.len() == 3 && rest.ends_with('0'),
        None => number.trim_matches(',').contains(','),
    };
    let mut numbers = text.split(|it: char| !matches!(it, '0'..='9' | ',' | '.'));
    if may_be_months || numbers.any(may_be_thousands) {
        return None;
    }
    let span = text.to_ascii_lowercase().parse::<jiff::Span>().ok()?;
    span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
}

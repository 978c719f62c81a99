//! The cap on usage in a calendar day or month.

use jiff::{fmt::temporal::DateTimeParser, tz::TimeZone};

use super::{Algorithm, Cap, Credits, Options, Shape, checked_count};
use crate::error::BuildError;

/// At most `cap` in each calendar day or month.
///
/// It needs a store that you name, since a restart would erase the default one.
///
/// ```
/// use tower_quota::UsageCap;
///
/// // Each month runs from midnight in Tokyo on the 15th.
/// let limit = UsageCap::monthly(3_000_000).time_zone("Asia/Tokyo").billing_day(15);
/// ```
///
/// The manual covers [billing days, overage and invoices](crate::guide::billing).
#[derive(Clone, Debug)]
#[must_use]
pub struct UsageCap {
    cap: u64,
    is_monthly: bool,
    time_zone: Option<String>,
    billing_day: Option<u8>,
    pub(super) options: Options,
}

impl UsageCap {
    /// Admits `cap` from one midnight to the next. A cap of 0 refuses everything.
    pub fn daily(cap: u64) -> Self {
        Self {
            cap,
            is_monthly: false,
            time_zone: None,
            billing_day: None,
            options: Options::default(),
        }
    }

    /// Admits `cap` from one billing day to the next. A cap of 0 refuses everything.
    pub fn monthly(cap: u64) -> Self {
        Self { is_monthly: true, ..Self::daily(cap) }
    }

    /// Sets whose midnight it is: a name such as `Europe/Paris`, or an offset such as `+09:00`.
    /// The default is UTC.
    pub fn time_zone(self, time_zone: impl Into<String>) -> Self {
        Self { time_zone: Some(time_zone.into()), ..self }
    }

    /// Starts each month on `day`, or on its last day if it is shorter. The default is 1.
    ///
    /// A key's own billing day, from the Layer's `billing_day_by` or the handle's
    /// [`billing_day`](crate::Limiter::billing_day), comes before this one.
    pub fn billing_day(self, day: u8) -> Self {
        Self { billing_day: Some(day), ..self }
    }

    /// Pays from the cap first, and for the rest from `credits`, splitting one cost if it must.
    /// A request that the two cannot pay for together gets a 402.
    ///
    /// The cap's unit, metering and refunds hold for both.
    ///
    /// ```
    /// use tower_quota::{Credits, UsageCap};
    ///
    /// let limit = UsageCap::monthly(5_000).name("included").then(Credits::new());
    /// ```
    pub fn then(mut self, credits: Credits) -> Self {
        self.options.overage = Some(Box::new(credits));
        self
    }

    pub(super) fn checked(&self) -> Result<(Algorithm, Shape), BuildError> {
        let invalid_day = |problem| Err(BuildError::new("UsageCap::billing_day", problem));
        let (shape, billing_day) = match (self.is_monthly, self.billing_day) {
            (true, day @ (None | Some(1..=31))) => ("cap-month", Some(day.unwrap_or(1))),
            (true, Some(day)) => return invalid_day(format!("{day} is not from 1 to 31")),
            (false, None) => ("cap-day", None),
            (false, Some(_)) => return invalid_day("a daily cap has none".into()),
        };
        let time_zone = self.time_zone.as_ref().map_or(Ok(TimeZone::UTC), |name| {
            // POSIX reads `UTC+2` as two hours behind UTC, and people as two hours ahead.
            let is_ambiguous = name.split_once(['+', '-']).is_some_and(|(base, offset)| {
                ["UTC", "GMT"].iter().any(|it| it.eq_ignore_ascii_case(base)) && offset != "0"
            });
            let zone = DateTimeParser::new().parse_time_zone(name).ok();
            zone.filter(|_| !is_ambiguous).ok_or_else(|| {
                let mut problem =
                    format!("{name:?} is not a name like Europe/Paris or an offset like +09:00");
                if jiff::tz::db().is_definitively_empty() {
                    problem += "; this system has no time zones, so turn on the `bundled-time-zones` feature";
                }
                BuildError::new("UsageCap::time_zone", problem)
            })
        })?;
        let cap = Cap { limit: checked_count("UsageCap cap", self.cap)?, time_zone, billing_day };
        Ok((Algorithm::Cap(cap), Shape::untimed(shape)))
    }
}

//! The cap on usage in a calendar day or month.

use jiff::{Timestamp, civil::Date, fmt::temporal::DateTimeParser, tz::TimeZone};

use super::{Algorithm, Arithmetic, Class, Fit, Moment, Options, Shape, add_units, checked_count};
use crate::{
    error::BuildError,
    util::time::{CENTURY, DAY, MINUTE, Micros, Tick},
};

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

    pub(super) fn checked(&self) -> Result<(Algorithm, Shape), BuildError> {
        let invalid_day = |problem| Err(BuildError::new("UsageCap::billing_day", problem));
        let (shape, billing_day) = match (self.is_monthly, self.billing_day) {
            (true, day @ (None | Some(1..=31))) => ("cap-month", Some(day.unwrap_or(1))),
            (true, Some(day)) => return invalid_day(format!("{day} is not from 1 to 31")),
            (false, None) => ("cap-day", None),
            (false, Some(_)) => return invalid_day("a daily cap has none".into()),
        };
        let time_zone = self.time_zone.as_ref().map_or(Ok(TimeZone::UTC), |name| {
            DateTimeParser::new().parse_time_zone(name).map_err(|_| {
                let problem =
                    format!("{name:?} is not a name like Europe/Paris or an offset like +09:00");
                BuildError::new("UsageCap::time_zone", problem)
            })
        })?;
        let cap = Cap { limit: checked_count("UsageCap cap", self.cap)?, time_zone, billing_day };
        Ok((Algorithm::Cap(cap), Shape::untimed(shape)))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Cap {
    pub(crate) limit: u64,
    pub(super) time_zone: TimeZone,
    /// `None` for a daily cap.
    pub(super) billing_day: Option<u8>,
}

/// A key's latest period. It lasts until the end that it began with, whatever changes meanwhile.
///
/// It is packed to keep the memory store small.
#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(4))]
pub(crate) struct PeriodUsage {
    /// When the period before ended, or this one was reset. No earlier charge is counted here.
    pub(crate) since: Micros,
    pub(crate) used: u64,
    /// In minutes since the Unix epoch. The maximum is for dates past the calendar's end.
    pub(crate) end_minute: u32,
}

impl Cap {
    /// How long a finished period is remembered, so that a clock which steps back does not reopen it.
    pub(crate) const MEMORY: Micros = 32 * DAY;

    /// The end of the period that `now` is in, in minutes since the Unix epoch.
    pub(crate) fn end_minute(&self, now: Moment) -> u32 {
        let end = self.next_start(now).and_then(|start| start.div_ceil(MINUTE).try_into().ok());
        end.unwrap_or(u32::MAX)
    }

    /// The next midnight that starts a period. `None` past the year 9999.
    #[cold]
    fn next_start(&self, now: Moment) -> Option<Micros> {
        let today =
            self.time_zone.to_datetime(Timestamp::from_microsecond(now.unix as i64).ok()?).date();
        let next = match self.billing_day {
            None => today.tomorrow().ok()?,
            Some(usual) => {
                let day = now.billing_day.unwrap_or(usual).clamp(1, 31) as i8;
                let in_month_of =
                    |date: Date| date.with().day(day.min(date.days_in_month())).build().ok();
                let next_month = today.last_of_month().tomorrow().ok()?;
                in_month_of(today)
                    .filter(|&date| date > today)
                    .or_else(|| in_month_of(next_month))?
            }
        };
        let start =
            next.to_zoned_datetime(self.time_zone.clone()).ok()?.timestamp().as_microsecond();
        // Where clocks go back over midnight, that midnight can be behind us and today not over.
        Some((start as Micros).max(now.unix + 1))
    }
}

impl Arithmetic for Cap {
    type State = PeriodUsage;

    const UNUSED: PeriodUsage = PeriodUsage { since: 0, used: 0, end_minute: 0 };
    const CLASS: Class = Class::Cap;

    #[inline]
    fn capacity(&self, _: &PeriodUsage) -> u64 {
        self.limit
    }

    #[inline]
    fn check(&self, usage: &PeriodUsage, now: Moment, cost: u64) -> Fit {
        if usage.used + cost <= self.limit {
            Fit::Now
        } else {
            Fit::after(usage.end().saturating_sub(now.unix))
        }
    }

    #[inline]
    fn commit(&self, usage: &mut PeriodUsage, now: Moment, cost: u64) {
        if now.unix >= usage.end() {
            *usage = PeriodUsage { since: usage.end(), used: 0, end_minute: self.end_minute(now) };
        }
        usage.used = add_units(usage.used, cost);
    }

    fn refund(&self, usage: &mut PeriodUsage, _: Moment, stamp: Moment, units: u64) {
        if stamp.unix >= usage.since {
            usage.used = { usage.used }.saturating_sub(units);
        }
    }

    fn reset(&self, usage: &mut PeriodUsage, now: Moment) {
        *usage = PeriodUsage { since: now.unix, used: 0, ..*usage };
    }

    fn expires_at(&self, usage: &PeriodUsage, now: Moment) -> Tick {
        now.tick.plus(usage.forgotten_at().saturating_sub(now.unix))
    }

    #[inline]
    fn used(&self, usage: &PeriodUsage, now: Moment) -> u64 {
        if now.unix < usage.end() { usage.used } else { 0 }
    }
}

impl PeriodUsage {
    #[inline]
    pub(crate) fn end(&self) -> Micros {
        match self.end_minute {
            u32::MAX => 2_000 * CENTURY,
            minute => Micros::from(minute) * MINUTE,
        }
    }

    /// Returns the date from which it can be forgotten.
    pub(crate) fn forgotten_at(&self) -> Micros {
        self.end() + Cap::MEMORY
    }
}

//! The arithmetic of a cap: its calendar, and one key's usage in a period.

use jiff::{Timestamp, civil::Date, tz::TimeZone};

use super::{Arithmetic, Class, Fit, Moment, Spending, add_units};
use crate::util::time::{CENTURY, DAY, HOUR, MINUTE, Micros, Tick};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Cap {
    pub(crate) limit: u64,
    pub(super) time_zone: TimeZone,
    /// It is `None` for a daily cap.
    pub(super) billing_day: Option<u8>,
}

/// A key's latest period, and the total of the one before. It is packed to keep the memory store small.
#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(4))]
pub(crate) struct PeriodUsage {
    /// When the period before ended, the key was first seen, or it was reset. No earlier hold is counted here.
    pub(crate) since: Micros,
    pub(crate) spent: u64,
    /// What requests in progress have set aside. Only this is ever given back.
    pub(crate) held: u64,
    /// What was spent in the period before, or [`UNKNOWN`](Self::UNKNOWN).
    pub(crate) previous: u64,
    /// This is in minutes since the Unix epoch. The maximum is for dates past the calendar's end.
    pub(crate) end_minute: u32,
    /// When the period before ended. It is zero if the key spent nothing that is known in that one.
    pub(crate) closed_minute: u32,
    /// The billing day that the end was worked out from, or [`DAILY`](Self::DAILY), or zero if unknown.
    pub(crate) day: u8,
    /// Whether `since` is the date of a reset, which forgave what was held then.
    pub(crate) was_reset: bool,
}

impl Cap {
    /// How long a finished period is remembered: throughout the next, and so that a clock which steps
    /// back does not reopen it.
    pub(crate) const MEMORY: Micros = 32 * DAY;

    /// Returns the end of the period that `now` is in, in minutes since the Unix epoch.
    pub(crate) fn end_minute(&self, now: Moment) -> u32 {
        let end = self.next_start(now).and_then(|start| start.div_ceil(MINUTE).try_into().ok());
        end.unwrap_or(u32::MAX)
    }

    /// Returns the billing day that holds for the key, as a [`PeriodUsage`] keeps it.
    #[inline]
    pub(crate) fn day(&self, now: Moment) -> u8 {
        self.billing_day
            .map_or(PeriodUsage::DAILY, |usual| now.billing_day.unwrap_or(usual).clamp(1, 31))
    }

    /// Two periods follow one another if their ends are closer than this.
    pub(crate) fn period_and_a_half(&self) -> Micros {
        if self.billing_day.is_some() { 46 * DAY } else { 36 * HOUR }
    }

    /// No period ends further off than this, unless the clock that began it was wrong. A monthly cap
    /// allows for one that has stepped back by a month.
    #[inline]
    pub(crate) fn farthest_end(&self) -> Micros {
        if self.billing_day.is_some() { 63 * DAY } else { 36 * HOUR }
    }

    /// Returns what the key spent in the period before the one that `now` is in, if that is known.
    pub(crate) fn previous(&self, usage: &PeriodUsage, now: Moment) -> Option<u64> {
        let mut usage = *usage;
        // A reader need not know the key's billing day, so the one that it was last charged under holds.
        let billing_day = Some(usage.day).filter(|&day| day > 0).or(now.billing_day);
        self.open_period(&mut usage, Moment { billing_day, ..now });
        Some(usage.previous).filter(|&total| total != PeriodUsage::UNKNOWN)
    }

    /// Spends `units` in the period that `date` is in, or else in the current one. So many of them were
    /// `covered` by a hold. If it `overflows`, it takes no more than fits, and also returns the rest.
    pub(crate) fn spend(
        &self,
        usage: &mut PeriodUsage,
        (now, date): (Moment, Micros),
        (units, covered): (u64, u64),
        overflows: bool,
    ) -> (Spending, u64) {
        self.open_period(usage, now);
        let closed = Micros::from(usage.closed_minute) * MINUTE;
        let is_late = date < closed && closed <= now.unix;
        let is_forgiven = !is_late && usage.was_reset && date < usage.since;
        let units = if is_forgiven { units - covered } else { units };
        let (before, held) = if is_late { (usage.previous, 0) } else { (usage.spent, usage.held) };
        let room = self.limit.saturating_sub(before + held);
        let share = if overflows { units.min(room) } else { units };
        let after = add_units(before, share);
        if is_late {
            usage.previous = after;
        } else {
            usage.spent = after;
        }
        (Spending { before, after, capacity: self.limit, is_late }, units - share)
    }

    /// Starts the period that `now` is in, if the key's last has ended.
    #[inline]
    fn open_period(&self, usage: &mut PeriodUsage, now: Moment) {
        if now.unix >= usage.end() {
            let mut next = PeriodUsage {
                since: usage.end(),
                end_minute: self.end_minute(now),
                day: self.day(now),
                ..Self::UNUSED
            };
            if usage.end_minute == 0 {
                // The key may have been forgotten while a request from an earlier period goes on.
                (next.previous, next.since) = (usage.previous, now.unix);
            } else if next.end().saturating_sub(usage.end()) < self.period_and_a_half() {
                (next.previous, next.closed_minute) = (usage.spent, usage.end_minute);
            }
            *usage = next;
        }
    }

    /// The next midnight that starts a period. `None` past the year 9999.
    #[cold]
    fn next_start(&self, now: Moment) -> Option<Micros> {
        let today =
            self.time_zone.to_datetime(Timestamp::from_microsecond(now.unix as i64).ok()?).date();
        let next = match self.billing_day {
            None => today.tomorrow().ok()?,
            Some(_) => {
                let day = self.day(now) as i8;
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

    const UNUSED: PeriodUsage = PeriodUsage {
        since: 0,
        spent: 0,
        held: 0,
        previous: 0,
        end_minute: 0,
        closed_minute: 0,
        day: 0,
        was_reset: false,
    };
    const CLASS: Class = Class::Cap;

    #[inline]
    fn capacity(&self, _: &PeriodUsage) -> u64 {
        self.limit
    }

    #[inline]
    fn check(&self, usage: &PeriodUsage, now: Moment, cost: u64) -> Fit {
        if usage.spent + usage.held + cost <= self.limit {
            Fit::Now
        } else {
            Fit::after(usage.end().saturating_sub(now.unix))
        }
    }

    #[inline]
    fn commit(&self, usage: &mut PeriodUsage, now: Moment, cost: u64) {
        self.open_period(usage, now);
        // A hold must be found again even if the clock has stepped back.
        usage.since = { usage.since }.min(now.unix);
        usage.held += cost;
    }

    fn refund(&self, usage: &mut PeriodUsage, _: Moment, stamp: Moment, units: u64) {
        if stamp.unix >= usage.since {
            usage.held = { usage.held }.saturating_sub(units);
        }
    }

    /// The total of a period that has ended is there to be invoiced, and stays.
    fn reset(&self, usage: &mut PeriodUsage, now: Moment) {
        if now.unix < usage.end() {
            *usage = PeriodUsage { since: now.unix, spent: 0, held: 0, was_reset: true, ..*usage };
        }
    }

    #[inline]
    fn move_period(&self, usage: &mut PeriodUsage, now: Moment) -> bool {
        let closed = Micros::from(usage.closed_minute) * MINUTE;
        let is_too_far = usage.end().saturating_sub(now.unix) > self.farthest_end()
            && usage.end_minute < u32::MAX;
        if is_too_far {
            usage.closed_minute = 0;
        }
        let moves = is_too_far
            || now.moves_period
                && usage.day != self.day(now)
                && (closed..usage.end()).contains(&now.unix);
        if moves {
            (usage.end_minute, usage.day) = (self.end_minute(now), self.day(now));
        }
        moves
    }

    fn expires_at(&self, usage: &PeriodUsage, now: Moment) -> Tick {
        now.tick.plus(usage.forgotten_at().saturating_sub(now.unix))
    }

    #[inline]
    fn used(&self, usage: &PeriodUsage, now: Moment) -> u64 {
        if now.unix < usage.end() { usage.spent + usage.held } else { 0 }
    }
}

impl PeriodUsage {
    /// Stands for a total that was never stored, or that a full store has forgotten.
    pub(crate) const UNKNOWN: u64 = u64::MAX;
    pub(crate) const DAILY: u8 = 32;

    #[inline]
    pub(crate) fn end(&self) -> Micros {
        match self.end_minute {
            u32::MAX => 2_000 * CENTURY,
            minute => Micros::from(minute) * MINUTE,
        }
    }

    /// Returns a date by which the next period has ended, and nobody can ask for this one's total.
    pub(crate) fn readable_until(&self) -> Micros {
        self.end() + HOUR + if self.day == Self::DAILY { DAY } else { 31 * DAY }
    }

    /// Returns the date from which it can be forgotten.
    pub(crate) fn forgotten_at(&self) -> Micros {
        self.end() + Cap::MEMORY
    }
}

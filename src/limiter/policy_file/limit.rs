//! One limit, as a file has it.

use std::{ops::RangeInclusive, time::Duration};

use serde::{Deserialize, Deserializer};

use super::{
    checked,
    values::{Kind, List, Typed},
};
use crate::{
    limit::{Concurrency, Credits, FixedWindow, Limit, SlidingWindow, TokenBucket, UsageCap},
    limiter::rule,
};

/// Flat, and not an enum tagged by `kind`, since serde loses the place of an error in those.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a limit")]
struct Fields {
    kind: Typed<Kind>,
    count: Option<Typed<u64>>,
    per: Option<Typed<Duration>>,
    burst: Option<Typed<u64>>,
    #[serde(alias = "time-zone", alias = "timeZone", alias = "timezone")]
    time_zone: Option<String>,
    #[serde(alias = "billing-day", alias = "billingDay")]
    billing_day: Option<Typed<u8>>,
    name: Option<String>,
    #[serde(alias = "stored-as", alias = "storedAs")]
    stored_as: Option<String>,
    then: Option<Box<Limit>>,
    each: Option<List<String>>,
    unit: Option<String>,
    shadow: Option<Typed<bool>>,
    metered: Option<Typed<bool>>,
    #[serde(alias = "refund-on", alias = "refundOn")]
    refund_on: Option<List<RangeInclusive<u16>>>,
}

impl<'de> Deserialize<'de> for Limit {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        checked(deserializer, Fields::into_limit)
    }
}

impl Fields {
    /// Each kind takes the fields that it has a use for, and none may be left.
    fn into_limit(mut self) -> Result<Limit, String> {
        macro_rules! need {
            ($field:ident) => {
                self.$field
                    .take()
                    .ok_or(concat!("this kind of limit needs `", stringify!($field), "`"))?
                    .0
            };
        }
        macro_rules! with {
            ($limit:expr, $($field:ident $(.$inner:tt)?),*) => {{
                let limit = $limit;
                $(let limit = match self.$field.take() {
                    Some(value) => limit.$field(value $(.$inner)?),
                    None => limit,
                };)*
                limit
            }};
        }
        macro_rules! named {
            ($limit:expr) => {{
                let scopes = self.each.take().into_iter().flat_map(|List(scopes)| scopes);
                let limit =
                    scopes.fold(with!($limit, name, stored_as), |limit, scope| limit.each(scope));
                Limit::from(if Typed::is_on(self.shadow.take()) { limit.shadow() } else { limit })
            }};
        }
        macro_rules! costed {
            ($limit:expr) => {{
                let mut limit = with!($limit, unit);
                if let Some(List(statuses)) = self.refund_on.take() {
                    limit = limit.refund_on(statuses.into_iter().flatten());
                }
                named!(if Typed::is_on(self.metered.take()) { limit.metered() } else { limit })
            }};
        }
        macro_rules! cap {
            ($cap:expr) => {
                match self.then.take().map(|then| then.into_credits()) {
                    Some(None) => return Err("`then` must be of the kind \"credits\"".into()),
                    Some(Some(credits)) => costed!($cap.then(credits)),
                    None => costed!($cap),
                }
            };
        }
        let limit = match self.kind.0 {
            Kind::SlidingWindow => costed!(SlidingWindow::new(need!(count), need!(per))),
            Kind::TokenBucket => {
                costed!(with!(TokenBucket::new(need!(count), need!(per)), burst.0))
            }
            Kind::FixedWindow => costed!(FixedWindow::new(need!(count), need!(per))),
            Kind::Concurrency => named!(Concurrency::new(need!(count))),
            Kind::DailyCap => cap!(with!(UsageCap::daily(need!(count)), time_zone)),
            Kind::MonthlyCap => {
                cap!(with!(UsageCap::monthly(need!(count)), time_zone, billing_day.0))
            }
            Kind::Credits => costed!(Credits::new()),
        };

        let left = [
            ("count", self.count.is_some()),
            ("per", self.per.is_some()),
            ("burst", self.burst.is_some()),
            ("time_zone", self.time_zone.is_some()),
            ("billing_day", self.billing_day.is_some()),
            ("then", self.then.is_some()),
            ("unit", self.unit.is_some()),
            ("metered", self.metered.is_some()),
            ("refund_on", self.refund_on.is_some()),
        ];
        if let Some((field, _)) = left.into_iter().find(|&(_, is_left)| is_left) {
            return Err(format!("this kind of limit has no `{field}`"));
        }
        rule::check(&limit).map(|()| limit).map_err(|error| error.to_string())
    }
}

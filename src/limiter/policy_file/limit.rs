//! One limit, as a file has it.

use std::{fmt, ops::RangeInclusive, time::Duration};

use jiff::{Span, SpanRelativeTo};
use serde::{
    Deserialize, Deserializer,
    de::{Error, Visitor},
};

use super::checked;
use crate::{
    limit::{Concurrency, Credits, FixedWindow, Limit, SlidingWindow, TokenBucket, UsageCap},
    limiter::rule,
};

/// Flat, and not an enum tagged by `kind`, since serde loses the place of an error in those.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a limit")]
struct Fields {
    kind: Kind,
    count: Option<u64>,
    per: Option<Period>,
    burst: Option<u64>,
    time_zone: Option<String>,
    billing_day: Option<u8>,
    name: Option<String>,
    stored_as: Option<String>,
    then: Option<Box<Limit>>,
    #[serde(default)]
    each: Scopes,
    unit: Option<String>,
    #[serde(default)]
    shadow: bool,
    metered: Option<bool>,
    refund_on: Option<Vec<Statuses>>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    SlidingWindow,
    TokenBucket,
    FixedWindow,
    Concurrency,
    DailyCap,
    MonthlyCap,
    Credits,
}

#[derive(Default, Deserialize)]
#[serde(
    untagged,
    expecting = r#"expected a scope such as "model", or a list such as ["key", "model"]"#
)]
enum Scopes {
    #[default]
    None,
    One(String),
    Several(Vec<String>),
}

impl Scopes {
    fn take(&mut self) -> impl Iterator<Item = String> + use<> {
        match std::mem::take(self) {
            Self::None => Vec::new(),
            Self::One(scope) => vec![scope],
            Self::Several(scopes) => scopes,
        }
        .into_iter()
    }
}

struct Period(Duration);

/// One status, or a class such as `"5xx"`.
struct Statuses(RangeInclusive<u16>);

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
                self.$field.take().ok_or(concat!(
                    "this kind of limit needs `",
                    stringify!($field),
                    "`"
                ))?
            };
        }
        macro_rules! with {
            ($limit:expr, $($field:ident),*) => {{
                let limit = $limit;
                $(let limit = match self.$field.take() {
                    Some(value) => limit.$field(value),
                    None => limit,
                };)*
                limit
            }};
        }
        macro_rules! named {
            ($limit:expr) => {{
                let limit = self
                    .each
                    .take()
                    .fold(with!($limit, name, stored_as), |limit, scope| limit.each(scope));
                Limit::from(if self.shadow { limit.shadow() } else { limit })
            }};
        }
        macro_rules! costed {
            ($limit:expr) => {{
                let mut limit = with!($limit, unit);
                if let Some(statuses) = self.refund_on.take() {
                    limit = limit.refund_on(statuses.into_iter().flat_map(|Statuses(range)| range));
                }
                named!(if self.metered.take() == Some(true) { limit.metered() } else { limit })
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
        let limit = match self.kind {
            Kind::SlidingWindow => costed!(SlidingWindow::new(need!(count), need!(per).0)),
            Kind::TokenBucket => {
                costed!(with!(TokenBucket::new(need!(count), need!(per).0), burst))
            }
            Kind::FixedWindow => costed!(FixedWindow::new(need!(count), need!(per).0)),
            Kind::Concurrency => named!(Concurrency::new(need!(count))),
            Kind::DailyCap => cap!(with!(UsageCap::daily(need!(count)), time_zone)),
            Kind::MonthlyCap => {
                cap!(with!(UsageCap::monthly(need!(count)), time_zone, billing_day))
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

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(PeriodText)
    }
}

struct PeriodText;

impl Visitor<'_> for PeriodText {
    type Value = Period;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a duration such as "500ms", "15m", "1h 30m" or "30d" (for a month, use a `monthly-cap`)"#)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Period, E> {
        let span = text.trim().parse::<Span>();
        let length = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
        let length = length.and_then(Duration::try_from);
        length.map(Period).map_err(|_| E::invalid_value(serde::de::Unexpected::Str(text), &self))
    }
}

impl<'de> Deserialize<'de> for Statuses {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(
            untagged,
            expecting = r#"expected a status such as 401, without quotes, or "4xx" or "5xx""#
        )]
        enum Written {
            One(u16),
            Class(Class),
        }

        #[derive(Deserialize)]
        enum Class {
            #[serde(rename = "4xx")]
            Client,
            #[serde(rename = "5xx")]
            Server,
        }

        Ok(Self(match Written::deserialize(deserializer)? {
            Written::One(status) => status..=status,
            Written::Class(Class::Client) => 400..=499,
            Written::Class(Class::Server) => 500..=599,
        }))
    }
}

//! Single values, as people type them. A spelling that could mean two things is refused.

use std::{fmt, marker::PhantomData, ops::RangeInclusive, time::Duration};

use serde::{
    Deserialize, Deserializer,
    de::{Error, SeqAccess, Unexpected, Visitor, value::SeqAccessDeserializer},
};

use crate::util::time::parse_duration;

/// A value that is read from its text, so that it means the same with quotes and without.
pub(super) trait Spelled: Sized {
    /// It ends the sentence "expected …", and shows how to write one.
    const EXPECTED: &str;

    fn parse(text: &str) -> Option<Self>;
}

/// Deserializes a [`Spelled`] value.
pub(super) struct Typed<T>(pub(super) T);

/// A list, or one value that stands for a list of one.
pub(super) struct List<T>(pub(super) Vec<T>);

#[derive(Clone, Copy)]
pub(super) enum Kind {
    SlidingWindow,
    TokenBucket,
    FixedWindow,
    Concurrency,
    DailyCap,
    MonthlyCap,
    Credits,
}

impl Spelled for Kind {
    const EXPECTED: &str = "one of `sliding-window`, `token-bucket`, `fixed-window`, `concurrency`, `daily-cap`, `monthly-cap`, `credits`";

    fn parse(text: &str) -> Option<Self> {
        Some(match &*text.replace(['-', '_', ' '], "").to_ascii_lowercase() {
            "slidingwindow" => Self::SlidingWindow,
            "tokenbucket" => Self::TokenBucket,
            "fixedwindow" => Self::FixedWindow,
            "concurrency" => Self::Concurrency,
            "dailycap" => Self::DailyCap,
            "monthlycap" => Self::MonthlyCap,
            "credits" => Self::Credits,
            _ => return None,
        })
    }
}

impl Spelled for u64 {
    const EXPECTED: &str = "a whole number in digits, such as 10000";

    /// Thousands may be set apart, as in `10,000`. A point may be a decimal one, so it is refused.
    fn parse(text: &str) -> Option<Self> {
        let mut groups = text.split([',', ' ']);
        let first = groups.next()?;
        let is_grouped =
            first == text || (1..=3).contains(&first.len()) && groups.all(|it| it.len() == 3);
        is_grouped.then(|| text.replace([',', ' ', '_'], "").parse().ok())?
    }
}

impl Spelled for u8 {
    const EXPECTED: &str = "a day of the month, such as 15";

    fn parse(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

impl Spelled for bool {
    const EXPECTED: &str = "true or false";

    fn parse(text: &str) -> Option<Self> {
        match &*text.to_ascii_lowercase() {
            "true" | "yes" | "on" => Some(true),
            "false" | "no" | "off" => Some(false),
            _ => None,
        }
    }
}

impl Spelled for Duration {
    const EXPECTED: &str = r#"a duration such as "500ms", "3600s", "15m", "1h 30m" or "30d", with no separator between thousands (for a month, use a `monthly-cap`)"#;

    fn parse(text: &str) -> Option<Self> {
        let has_number = text.contains(|it: char| it.is_ascii_digit());
        parse_duration(&[if has_number { "" } else { "1" }, text].concat())
    }
}

/// One status, or a class such as `5xx`.
impl Spelled for RangeInclusive<u16> {
    const EXPECTED: &str = r#"a status such as 401, or "4xx" or "5xx""#;

    fn parse(text: &str) -> Option<Self> {
        match &*text.to_ascii_lowercase() {
            "4xx" => Some(400..=499),
            "5xx" => Some(500..=599),
            status => status.parse().ok().map(|status| status..=status),
        }
    }
}

/// A scope's name.
impl Spelled for String {
    const EXPECTED: &str = r#"a scope such as "model""#;

    fn parse(text: &str) -> Option<Self> {
        Some(text.into())
    }
}

impl Typed<bool> {
    pub(super) fn is_on(flag: Option<Self>) -> bool {
        matches!(flag, Some(Self(true)))
    }
}

impl<'de, T: Spelled> Deserialize<'de> for Typed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut values =
            deserializer.deserialize_any(Values { takes_list: false, kind: PhantomData })?;
        Ok(Self(values.remove(0)))
    }
}

impl<'de, T: Spelled> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Values { takes_list: true, kind: PhantomData }).map(Self)
    }
}

/// Takes no number with a point, since the format has already read `10.000` as ten.
struct Values<T> {
    takes_list: bool,
    kind: PhantomData<T>,
}

impl<T: Spelled> Values<T> {
    fn one<E: Error>(self, text: &str, written: Unexpected<'_>) -> Result<Vec<T>, E> {
        Ok(vec![T::parse(text.trim()).ok_or_else(|| E::invalid_value(written, &self))?])
    }
}

impl<'de, T: Spelled> Visitor<'de> for Values<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", T::EXPECTED, if self.takes_list { ", or a list of them" } else { "" })
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Vec<T>, E> {
        self.one(text, Unexpected::Str(text))
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<Vec<T>, E> {
        self.one(&flag.to_string(), Unexpected::Bool(flag))
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Vec<T>, E> {
        self.one(&number.to_string(), Unexpected::Signed(number))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Vec<T>, E> {
        self.one(&number.to_string(), Unexpected::Unsigned(number))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<T>, A::Error> {
        if !self.takes_list {
            return Err(Error::invalid_type(Unexpected::Seq, &self));
        }
        let values = Vec::<Typed<T>>::deserialize(SeqAccessDeserializer::new(list))?;
        Ok(values.into_iter().map(|Typed(value)| value).collect())
    }
}

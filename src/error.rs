//! The errors of this crate, and the checks that several settings share.

use std::{error::Error, fmt, time::Duration};

use crate::util::time::{DAY, Micros, micros};

/// The longest period, window or cooldown.
pub(crate) const MAX_PERIOD: Micros = 366 * DAY;

const MAX_NAME_LEN: usize = 64;

/// A setting that makes no sense. The message names the setting and says what it takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BuildError {
    setting: &'static str,
    problem: String,
}

impl BuildError {
    pub(crate) fn new(setting: &'static str, problem: impl Into<String>) -> Self {
        Self { setting, problem: problem.into() }
    }

    /// Says where in a policy the setting is.
    pub(crate) fn within(self, place: fmt::Arguments<'_>) -> Self {
        Self { problem: format!("{} (in {place})", self.problem), ..self }
    }
}

impl fmt::Display for BuildError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid {}: {}", self.setting, self.problem)
    }
}

impl Error for BuildError {}

pub(crate) fn checked_period(
    setting: &'static str,
    period: Duration,
) -> Result<Micros, BuildError> {
    match micros(period) {
        0 => Err(BuildError::new(setting, "it must be longer than zero")),
        span @ ..=MAX_PERIOD => Ok(span),
        _ => Err(BuildError::new(setting, format!("{period:?} is longer than 366 days"))),
    }
}

/// Names go into headers, logs and store keys, so they hold nothing that needs escaping.
pub(crate) fn checked_name(setting: &'static str, name: String) -> Result<String, BuildError> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if (1..=MAX_NAME_LEN).contains(&name.len()) && name.bytes().all(is_plain) {
        return Ok(name);
    }
    let problem =
        format!("{name:?} is not 1 to {MAX_NAME_LEN} ASCII letters, digits, `-`, `_` or `.`");
    Err(BuildError::new(setting, problem))
}

/// A store could not do what was asked. The message says why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoreError {
    kind: StoreErrorKind,
    message: String,
}

/// Whose fault a [`StoreError`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StoreErrorKind {
    /// The store is full, broken or out of reach. Trying again may help. As a reply it is a 503.
    Unavailable,
    /// An argument makes no sense, and nothing was changed. As a reply it is a 400.
    InvalidInput,
}

impl StoreError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { kind: StoreErrorKind::Unavailable, message: message.into() }
    }

    #[cfg(feature = "redis")]
    pub(crate) fn stopped() -> Self {
        Self::new("the thread that talks to Redis has stopped")
    }

    pub(crate) fn invalid_input(message: String) -> Self {
        Self { kind: StoreErrorKind::InvalidInput, message }
    }

    /// Says whether the store failed or the input was wrong.
    pub fn kind(&self) -> StoreErrorKind {
        self.kind
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Error for StoreError {}

/// Why [`Limiter::top_up`](crate::Limiter::top_up) or [`debit`](crate::Limiter::debit) failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TopUpError {
    /// The limiter has no [`Credits`](crate::Credits) limit.
    NoCredits,
    /// It has several balances. Choose one with [`plan`](crate::Limiter::plan) or
    /// [`route`](crate::Limiter::route).
    SeveralCredits,
    /// The id is empty, and so could not tell one top-up from another.
    EmptyId,
    /// The key is empty, so no caller could spend the credits.
    EmptyKey,
    /// The amount or the balance would be more than 999,999,999,999,999, or a debt more than twice that.
    TooLarge,
    /// The handle's plan, route or scope is unknown, or the key is not one of its Layer's. The text says which.
    InvalidInput(String),
    /// The store failed, and the top-up may or may not be kept. Repeat it with the same id.
    Store(StoreError),
}

impl fmt::Display for TopUpError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoCredits => "there is no Credits limit, and so no balance",
            Self::SeveralCredits => {
                "there are several Credits limits; choose a plan or route that has one"
            }
            Self::EmptyId => "a top-up or debit needs an id",
            Self::EmptyKey => "a top-up or debit needs a key",
            Self::TooLarge => {
                "the amount does not fit: an amount or a balance can be at most 999,999,999,999,999"
            }
            Self::InvalidInput(problem) => problem,
            Self::Store(error) => &error.message,
        })
    }
}

impl Error for TopUpError {}

impl From<StoreError> for TopUpError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

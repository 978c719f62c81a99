//! The error of every `build()`, and the checks that several settings share.

use std::{error::Error, fmt, time::Duration};

use crate::time::{DAY, Micros, micros};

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

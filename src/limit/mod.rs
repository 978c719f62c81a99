//! The arithmetic of each kind of limit, and of counting failures.
//!
//! Nothing here knows of HTTP, clocks or locks. Each operation is given a key's state and the
//! time, which must not be earlier than [`State::latest`].

mod failures;
mod rule;
mod sliding_window;
mod token_bucket;

use std::time::Duration;

pub(crate) use self::{
    failures::{Access, FailureRule, Failures},
    rule::{Fit, Rule, Standing, State},
};
pub use self::{sliding_window::SlidingWindow, token_bucket::TokenBucket};
use crate::{BuildError, error::checked_name};

/// The largest count or burst: the most that the IETF header fields can carry.
pub(crate) const MAX_COUNT: u64 = 999_999_999_999_999;

/// Any kind of limit. [`SlidingWindow`] and [`TokenBucket`] convert into it.
#[derive(Clone, Debug)]
pub struct Limit {
    name: Option<String>,
    kind: Kind,
}

#[derive(Clone, Debug)]
enum Kind {
    Window { limit: u64, window: Duration },
    Bucket { count: u64, period: Duration, burst: u64 },
}

impl Limit {
    /// Checks the settings. `scope` turns the limit's identity into the address of its state.
    pub(crate) fn into_rule(
        self,
        scope: impl FnOnce(&str) -> crate::KeyDigest,
    ) -> Result<Rule, BuildError> {
        let (algorithm, kind, count, period) = match self.kind {
            Kind::Window { limit, window } => {
                let settings = ("SlidingWindow limit", "SlidingWindow window");
                let algorithm = sliding_window::Window::new(limit, window, settings)?;
                (rule::Algorithm::Window(algorithm), "window", limit, window)
            }
            Kind::Bucket { count, period, burst } => {
                let algorithm = token_bucket::Bucket::new(count, period, burst)?;
                (rule::Algorithm::Bucket(algorithm), "bucket", count, period)
            }
        };
        let shape = format!("{kind}-{}", spell(period));
        let name = match self.name {
            Some(name) => checked_name("limit name", name)?,
            None => shape.clone(),
        };
        // State means nothing under another kind or period, so those are part of its address.
        let scope = scope(&format!("{name}/{shape}"));
        Ok(Rule { name, scope, count, period, algorithm })
    }
}

fn checked_count(setting: &'static str, count: u64) -> Result<u64, BuildError> {
    if count > MAX_COUNT {
        return Err(BuildError::new(setting, format!("{count} is more than {MAX_COUNT}")));
    }
    Ok(count)
}

/// Writes `period` in the largest unit that leaves no fraction: `3600s`, `50ms`.
fn spell(period: Duration) -> String {
    let nanos = period.as_nanos();
    let (size, unit) = [(1_000_000_000, "s"), (1_000_000, "ms"), (1_000, "us")]
        .into_iter()
        .find(|&(size, _)| nanos.is_multiple_of(size))
        .unwrap_or((1, "ns"));
    format!("{}{unit}", nanos / size)
}

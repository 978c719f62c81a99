//! Whether to send a request again, and after how long.

use std::time::Duration;

use tokio::time::{Sleep, sleep};
use tower::retry::Policy;

use super::attempt::{Answer, Call};

pub(super) const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
const MAX_JITTER: Duration = Duration::from_secs(1);

/// Each call has a clone of its own.
#[derive(Clone, Debug)]
pub(super) struct Retries {
    left: u32,
    backoff: Duration,
    max_wait: Duration,
}

impl Retries {
    pub(super) fn new(left: u32, max_wait: Duration) -> Self {
        Self { left, backoff: FIRST_BACKOFF, max_wait }
    }
}

impl<B: http_body::Body, R: http_body::Body, E> Policy<Call<B>, Answer<R>, E> for Retries {
    type Future = Sleep;

    fn retry(&mut self, _: &mut Call<B>, outcome: &mut Result<Answer<R>, E>) -> Option<Sleep> {
        let Answer { response, wait } = outcome.as_ref().ok()?;
        let least = Some((*wait)?.max(self.backoff)).filter(|&least| least <= self.max_wait)?;
        self.left = self.left.checked_sub(1)?;
        self.backoff = (2 * self.backoff).min(MAX_BACKOFF);
        let (status, wait) = (response.status().as_u16(), with_jitter(least, self.max_wait));
        tracing::debug!(target: "tower_quota::client", status, ?wait, retries_left = self.left, "retrying");
        Some(sleep(wait))
    }

    fn clone_request(&mut self, call: &Call<B>) -> Option<Call<B>> {
        let body = call.body.try_clone().filter(|_| self.left > 0)?;
        Some(Call { head: call.head.clone(), body, lane: call.lane })
    }
}

/// Keeps callers who were refused together from coming back together.
pub(super) fn with_jitter(least: Duration, most: Duration) -> Duration {
    rand::random_range(least..=most.min(least + MAX_JITTER))
}

//! One call, from its first attempt to its last: when each may go, and whether there is another.

use std::time::Duration;

use http::{Response, StatusCode};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;
use tower_service::Service;

use super::{
    Body, Config,
    advice::{Problem, Waits},
    pauses::Lane,
};
use crate::{key::RequestHead, util::readiness};

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
const MAX_JITTER: Duration = Duration::from_secs(1);

/// The most of an error's body that is read, and waited for, to learn what the problem is.
const PROBLEM_SIZE: usize = 64 << 10;
const PROBLEM_TIME: Duration = Duration::from_secs(1);

pub(super) struct Call {
    lane: Lane,
    /// Whether the server would carry the request out only once, however often it came.
    pub(super) is_idempotent: bool,
    retries_left: u32,
    backoff: Duration,
}

impl Call {
    pub(super) fn new(config: &Config, request: RequestHead<'_>) -> Self {
        let has_key = request.headers().get("idempotency-key").is_some_and(|key| !key.is_empty());
        Self {
            lane: config.pauses.lane(request),
            is_idempotent: request.method().is_idempotent() || has_key,
            retries_left: config.retries,
            backoff: FIRST_BACKOFF,
        }
    }

    pub(super) fn may_retry(&self) -> bool {
        self.retries_left > 0
    }

    /// Waits until the next attempt may go, and `inner` is ready for it. A paused call must not
    /// hold what the inner service has reserved, so that is asked for last.
    pub(super) async fn await_turn<S: Service<R> + Clone, R>(
        &self,
        config: &Config,
        inner: &mut S,
    ) -> Result<(), S::Error> {
        // A pause that is longer than the caller will wait is for the server to tell of.
        let pause = |patience| config.pauses.time_left(self.lane).filter(|&left| left <= patience);
        let mut patience = config.max_wait;
        loop {
            while let Some(left) = pause(patience) {
                let wait = with_jitter(left, patience);
                patience -= wait;
                sleep(wait).await;
            }
            inner.ready().await?;
            if let Some(pace) = &config.pace {
                pace.take_turn().await;
            }
            if pause(patience).is_none() {
                return Ok(());
            }
            readiness::release(inner);
        }
    }

    /// Whether a response with `status` can call for a retry.
    pub(super) fn heeds(status: StatusCode) -> bool {
        matches!(status.as_u16(), 403 | 429 | 500..=599)
    }

    /// Pauses the endpoint if `response` calls for that. Returns the least to wait before a retry,
    /// or `None` if the response is the caller's.
    pub(super) async fn heed<B: http_body::Body>(
        &self,
        config: &Config,
        response: &mut Response<Body<B>>,
    ) -> Option<Duration> {
        let status = Some(response.status()).filter(|&status| Self::heeds(status))?;
        let waits = Waits::of(response.headers());
        let is_limited = status == StatusCode::TOO_MANY_REQUESTS
            || status == StatusCode::FORBIDDEN && waits.show_a_limit();
        let may_pass = is_limited || status.is_server_error() && self.may_retry();
        if !may_pass {
            return None;
        }
        _ = timeout(PROBLEM_TIME, response.body_mut().read_ahead(PROBLEM_SIZE)).await;
        let asked = match Problem::of(&response.body().head(PROBLEM_SIZE)) {
            Problem::Lasting => return None,
            _ if is_limited => waits.until_room(),
            Problem::Unknown if !self.is_idempotent => return None,
            Problem::Unknown | Problem::NothingDone => waits.retry_after,
        };
        let asked = asked.unwrap_or_default().max(FIRST_BACKOFF);
        // A pause is never shortened, so one that nobody would wait for must not hide the next.
        if is_limited && asked <= config.max_wait {
            config.pauses.pause(self.lane, asked);
        }
        Some(asked.max(self.backoff)).filter(|&least| least <= config.max_wait)
    }

    /// Lets go of `response`, and sleeps for `least` and some jitter.
    pub(super) async fn back_off<B>(
        &mut self,
        config: &Config,
        response: Response<B>,
        least: Duration,
    ) {
        (self.retries_left, self.backoff) =
            (self.retries_left - 1, (2 * self.backoff).min(MAX_BACKOFF));
        let (status, wait) = (response.status().as_u16(), with_jitter(least, config.max_wait));
        drop(response);
        tracing::debug!(target: "tower_quota::client", status, ?wait, retries_left = self.retries_left, "retrying");
        sleep(wait).await;
    }
}

/// Keeps callers who were refused together from coming back together.
fn with_jitter(least: Duration, most: Duration) -> Duration {
    rand::random_range(least..=most.min(least + MAX_JITTER))
}

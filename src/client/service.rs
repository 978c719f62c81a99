//! The service that a [`PoliteLayer`](super::PoliteLayer) makes: waiting for a turn, sending, and retrying.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response, StatusCode};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;
use tower_service::Service;

use super::{Body, Config, advice, pauses::Lane};
use crate::{key::RequestHead, util::readiness};

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
const MAX_JITTER: Duration = Duration::from_secs(1);

/// The most of a 429's body that is read, and waited for, to learn its problem type.
const PROBLEM_SIZE: usize = 64 << 10;
const PROBLEM_TIME: Duration = Duration::from_secs(1);

/// The most of a request's body that is read ahead so that it can be sent again. One that is in
/// memory already comes in one piece, and so is whole whatever its size.
const REPLAY_SIZE: usize = 1 << 20;

/// The service that [`PoliteLayer`](super::PoliteLayer) makes. It is always ready: each call waits
/// for the inner service when its turn comes.
#[derive(Clone, Debug)]
pub struct PoliteService<S> {
    inner: S,
    config: Arc<Config>,
}

impl<S> PoliteService<S> {
    pub(super) fn new(inner: S, config: Arc<Config>) -> Self {
        Self { inner, config }
    }
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for PoliteService<S>
where
    S: Service<Request<Body<ReqBody>>, Response = Response<ResBody>, Error: Send, Future: Send>,
    S: Clone + Send + 'static,
    ReqBody: http_body::Body<Error: Send> + Send + 'static,
    ResBody: http_body::Body<Error: Send> + Send + 'static,
{
    type Response = Response<Body<ResBody>>;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        let Self { mut inner, config } = self.clone();
        let lane = config.pauses.lane(RequestHead::of(&request));
        let (head, body) = request.into_parts();
        // A body of unknown length may not end until the server has answered.
        let can_replay = config.retries > 0 && body.size_hint().exact().is_some();
        let mut body = Body::new(body);
        Box::pin(async move {
            if can_replay {
                body.read_ahead(REPLAY_SIZE).await;
            }
            let is_idempotent = head.method.is_idempotent();
            let (mut request, mut left, mut backoff) =
                (Request::from_parts(head, body), config.retries, FIRST_BACKOFF);
            loop {
                let (head, body) = request.into_parts();
                let spare = body
                    .try_clone()
                    .filter(|_| left > 0)
                    .map(|body| Request::from_parts(head.clone(), body));
                await_turn(&mut inner, &config, lane).await?;
                let mut response =
                    inner.call(Request::from_parts(head, body)).await?.map(Body::new);
                let least = match response.status() {
                    StatusCode::TOO_MANY_REQUESTS => {
                        heed_refusal(&mut response, &config, lane).await
                    }
                    status if status.is_server_error() && is_idempotent => {
                        Some(advice::retry_after(response.headers()).unwrap_or_default())
                    }
                    _ => None,
                };
                let least =
                    least.map(|least| least.max(backoff)).filter(|&it| it <= config.max_wait);
                let (Some(spare), Some(least)) = (spare, least) else {
                    return Ok(response);
                };
                (request, left, backoff) = (spare, left - 1, (2 * backoff).min(MAX_BACKOFF));
                let (status, wait) =
                    (response.status().as_u16(), with_jitter(least, config.max_wait));
                drop(response);
                tracing::debug!(target: "tower_quota::client", status, ?wait, retries_left = left, "retrying");
                sleep(wait).await;
            }
        })
    }
}

/// A paused call must not hold what the inner service has reserved, so that is asked for last.
async fn await_turn<S: Service<R> + Clone, R>(
    inner: &mut S,
    config: &Config,
    lane: Lane,
) -> Result<(), S::Error> {
    // A pause that is longer than the caller will wait is for the server to tell of.
    let pause = |patience| config.pauses.time_left(lane).filter(|&left| left <= patience);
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

/// Returns the least to wait before trying again, or `None` if waiting cannot help.
async fn heed_refusal<B: http_body::Body>(
    response: &mut Response<Body<B>>,
    config: &Config,
    lane: Lane,
) -> Option<Duration> {
    _ = timeout(PROBLEM_TIME, response.body_mut().read_ahead(PROBLEM_SIZE)).await;
    if advice::is_lasting_problem(&response.body().head(PROBLEM_SIZE)) {
        return None;
    }
    let wait = advice::wait_after_429(response.headers()).max(FIRST_BACKOFF);
    // A pause is never shortened, so one that nobody would wait for must not hide the next.
    if wait <= config.max_wait {
        config.pauses.pause(lane, wait);
    }
    Some(wait)
}

/// Keeps callers who were refused together from coming back together.
fn with_jitter(least: Duration, most: Duration) -> Duration {
    rand::random_range(least..=most.min(least + MAX_JITTER))
}

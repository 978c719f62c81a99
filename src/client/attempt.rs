//! Sending a request once: waiting for its turn, and reading what the response says of the next.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response, StatusCode, request::Parts};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;
use tower_service::Service;

use super::{
    Body, Manners, advice,
    pauses::Lane,
    retry::{FIRST_BACKOFF, with_jitter},
    service::Boxed,
};
use crate::readiness;

/// The most of a 429's body that is read, and waited for, to learn its problem type.
const PROBLEM_SIZE: usize = 64 << 10;
const PROBLEM_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub(super) struct Attempts<S> {
    pub(super) inner: S,
    pub(super) manners: Arc<Manners>,
}

pub(super) struct Call<B: http_body::Body> {
    pub(super) head: Parts,
    pub(super) body: Body<B>,
    pub(super) lane: Lane,
}

pub(super) struct Answer<B: http_body::Body> {
    pub(super) response: Response<Body<B>>,
    /// The least to wait before trying again. `None` if the request is not to be sent again.
    pub(super) wait: Option<Duration>,
}

impl<S, ReqBody, ResBody> Service<Call<ReqBody>> for Attempts<S>
where
    S: Service<Request<Body<ReqBody>>, Response = Response<ResBody>, Error: Send, Future: Send>,
    S: Clone + Send + 'static,
    ReqBody: http_body::Body<Error: Send> + Send + 'static,
    ResBody: http_body::Body<Error: Send> + Send + 'static,
{
    type Response = Answer<ResBody>;
    type Error = S::Error;
    type Future = Boxed<Answer<ResBody>, S::Error>;

    /// A paused call must not hold what the inner service has reserved, so that is asked later.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, Call { head, body, lane }: Call<ReqBody>) -> Self::Future {
        let Self { mut inner, manners } = self.clone();
        Box::pin(async move {
            // A pause that is longer than the caller will wait is for the server to tell of.
            let pause = |patience| manners.pauses.time_left(lane).filter(|&left| left <= patience);
            let mut patience = manners.max_wait;
            loop {
                while let Some(left) = pause(patience) {
                    let wait = with_jitter(left, patience);
                    patience -= wait;
                    sleep(wait).await;
                }
                inner.ready().await?;
                if let Some(pace) = &manners.pace {
                    pace.take_turn().await;
                }
                if pause(patience).is_none() {
                    break;
                }
                readiness::release(&mut inner);
            }

            let is_idempotent = head.method.is_idempotent();
            let mut response = inner.call(Request::from_parts(head, body)).await?.map(Body::new);
            let wait = match response.status() {
                StatusCode::TOO_MANY_REQUESTS => heed_refusal(&mut response, &manners, lane).await,
                status if status.is_server_error() && is_idempotent => {
                    Some(advice::retry_after(response.headers()).unwrap_or_default())
                }
                _ => None,
            };
            Ok(Answer { response, wait })
        })
    }
}

async fn heed_refusal<B: http_body::Body>(
    response: &mut Response<Body<B>>,
    manners: &Manners,
    lane: Lane,
) -> Option<Duration> {
    _ = timeout(PROBLEM_TIME, response.body_mut().read_ahead(PROBLEM_SIZE)).await;
    if advice::is_lasting_problem(&response.body().head(PROBLEM_SIZE)) {
        return None;
    }
    let wait = advice::wait_after_429(response.headers()).max(FIRST_BACKOFF);
    // A pause is never shortened, so one that nobody would wait for must not hide the next.
    if wait <= manners.max_wait {
        manners.pauses.pause(lane, wait);
    }
    Some(wait)
}

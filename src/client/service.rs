//! The service that a [`PoliteLayer`](super::PoliteLayer) makes.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use tower::{ServiceExt, retry::Retry};
use tower_service::Service;

use super::{
    Body, Manners,
    attempt::{Attempts, Call},
    retry::Retries,
};
use crate::RequestHead;

/// The most of a request's body that is read ahead so that it can be sent again. One that is in
/// memory already comes in one piece, and so is whole whatever its size.
const REPLAY_SIZE: usize = 1 << 20;

pub(super) type Boxed<T, E> = Pin<Box<dyn Future<Output = Result<T, E>> + Send>>;

/// The service that [`PoliteLayer`](super::PoliteLayer) makes. It is always ready: each call waits
/// for the inner service when its turn comes.
#[derive(Clone, Debug)]
pub struct PoliteService<S> {
    attempts: Attempts<S>,
}

impl<S> PoliteService<S> {
    pub(super) fn new(inner: S, manners: Arc<Manners>) -> Self {
        Self { attempts: Attempts { inner, manners } }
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
        let Manners { retries, max_wait, ref pauses, .. } = *self.attempts.manners;
        let lane = pauses.lane(RequestHead::of(&request));
        let service = Retry::new(Retries::new(retries, max_wait), self.attempts.clone());
        let (head, body) = request.into_parts();
        // A body of unknown length may not end until the server has answered.
        let can_replay = retries > 0 && body.size_hint().exact().is_some();
        let mut body = Body::new(body);
        Box::pin(async move {
            if can_replay {
                body.read_ahead(REPLAY_SIZE).await;
            }
            Ok(service.oneshot(Call { head, body, lane }).await?.response)
        })
    }
}

//! The service that a [`PoliteLayer`](super::PoliteLayer) makes.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use tower_service::Service;

use super::{Body, Config, call::Call};
use crate::key::RequestHead;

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

crate::util::accessors::inner_accessors!(PoliteService);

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
        let mut call = Call::new(&config, RequestHead::of(&request));
        let (head, body) = request.into_parts();
        // A body of unknown length may not end until the server has answered.
        let can_replay = call.may_retry() && body.size_hint().exact().is_some();
        let mut body = Body::new(body);
        Box::pin(async move {
            if can_replay {
                body.read_ahead(REPLAY_SIZE).await;
            }
            let mut request = Request::from_parts(head, body);
            loop {
                let (head, body) = request.into_parts();
                let spare = body.try_clone().filter(|_| call.may_retry());
                let spare = spare.map(|body| Request::from_parts(head.clone(), body));
                call.await_turn(&config, &mut inner).await?;
                let mut response =
                    inner.call(Request::from_parts(head, body)).await?.map(Body::new);
                let (Some(least), Some(spare)) = (call.heed(&config, &mut response).await, spare)
                else {
                    return Ok(response);
                };
                call.back_off(&config, response, least).await;
                request = spare;
            }
        })
    }
}

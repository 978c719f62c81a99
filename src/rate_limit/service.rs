//! The service that a [`RateLimitLayer`](super::RateLimitLayer) makes.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::{RateLimit, RateLimitFuture, admit::Halt};
use crate::{ResponseBody, readiness};

/// The service that [`RateLimitLayer`](crate::RateLimitLayer) makes.
#[derive(Clone, Debug)]
pub struct RateLimitService<S> {
    inner: S,
    rate_limit: Arc<RateLimit>,
}

impl<S> RateLimitService<S> {
    pub(super) fn new(inner: S, rate_limit: Arc<RateLimit>) -> Self {
        Self { inner, rate_limit }
    }
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for RateLimitService<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>, Error: 'static> + Clone,
    ResBody: Body,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = RateLimitFuture<S, ReqBody>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, mut request: Request<ReqBody>) -> Self::Future {
        match self.rate_limit.admit(&mut request) {
            Ok(receipt) => RateLimitFuture::forwarded(self.inner.call(request), receipt),
            Err(Halt::Refused(refusal)) => {
                readiness::release(&mut self.inner);
                RateLimitFuture::refused(refusal, &request)
            }
            Err(Halt::Asked(question)) => {
                let (inner, layer) =
                    (readiness::take(&mut self.inner), Arc::clone(&self.rate_limit));
                RateLimitFuture::asking(inner, request, layer, question)
            }
        }
    }
}

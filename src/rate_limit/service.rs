//! The service that a [`RateLimitLayer`](super::RateLimitLayer) makes.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::{RateLimit, RateLimitFuture, admit::Halt};
use crate::{
    KeyDigest, Refusal, RequestHead, ResponseBody,
    limit::Moment,
    limiter::{Order, Waiver},
    readiness,
};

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

    // Each way out makes its own future. Were their results merged first, every request would
    // pay to copy them.
    #[inline]
    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        let layer = &*self.rate_limit;
        let now = layer.limiter.now(None);
        let key = match layer.identify(RequestHead::of(&request)) {
            Ok(Some(key)) => key,
            Ok(None) => return RateLimitFuture::forwarded(self.inner.call(request), None),
            Err(refusal) => return refuse(&mut self.inner, refusal, request),
        };
        let Some(set) = layer.simple_rules() else {
            return self.call_by_policy(request, key, now);
        };
        match layer.charge_simply(set, key, now) {
            Ok(receipt) => RateLimitFuture::forwarded(self.inner.call(request), Some(receipt)),
            Err(denial) => {
                let refusal = layer.refuse(
                    set,
                    Order { key, now, cost: 1, waiver: Waiver::NONE },
                    denial,
                    RequestHead::of(&request),
                );
                refuse(&mut self.inner, refusal, request)
            }
        }
    }
}

impl<S: Clone> RateLimitService<S> {
    #[inline(never)]
    fn call_by_policy<B>(
        &mut self,
        mut request: Request<B>,
        key: KeyDigest,
        now: Moment,
    ) -> RateLimitFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        match self.rate_limit.admit_by_policy(&mut request, key, now) {
            Ok(receipt) => RateLimitFuture::forwarded(self.inner.call(request), receipt),
            Err(Halt::Refused(refusal)) => refuse(&mut self.inner, refusal, request),
            Err(Halt::Asked(question)) => {
                let (inner, layer) =
                    (readiness::take(&mut self.inner), Arc::clone(&self.rate_limit));
                RateLimitFuture::asking(inner, request, layer, question)
            }
        }
    }
}

#[inline(never)]
fn refuse<S: Service<Request<B>> + Clone, B>(
    inner: &mut S,
    refusal: Refusal,
    request: Request<B>,
) -> RateLimitFuture<S, B> {
    readiness::release(inner);
    RateLimitFuture::refused(refusal, &request)
}

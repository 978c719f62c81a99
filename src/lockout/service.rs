//! The service that a [`LockoutLayer`](super::LockoutLayer) makes.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use tower_service::Service;

use super::{Lockout, LockoutFuture};
use crate::{RequestHead, ResponseBody};

/// The service that [`LockoutLayer`](crate::LockoutLayer) makes.
#[derive(Clone, Debug)]
pub struct LockoutService<S> {
    inner: S,
    lockout: Arc<Lockout>,
}

impl<S> LockoutService<S> {
    pub(super) fn new(inner: S, lockout: Arc<Lockout>) -> Self {
        Self { inner, lockout }
    }
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for LockoutService<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>, Error: 'static> + Clone,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = LockoutFuture<S, ReqBody>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        let admission = self.lockout.admit(RequestHead::of(&request));
        LockoutFuture::new(&mut self.inner, request, admission)
    }
}

//! The Layer that gives out request ids, with its service and future.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{HeaderMap, Request, Response};
use pin_project_lite::pin_project;
use tokio::task::futures::TaskLocalFuture;
use tower_layer::Layer;
use tower_service::Service;

use super::{CURRENT, RequestId, X_REQUEST_ID};

/// Puts one UUID in `X-Request-Id` on each request and its response.
///
/// Make it the outermost Layer, so that refusals carry the id in their body and in the log.
/// Handlers can read it as a [`RequestId`] extension.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct RequestIdLayer {
    trusts_incoming: bool,
}

impl RequestIdLayer {
    /// Replaces any id that the caller sent.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the id that a request comes with, for use behind a proxy that sets one.
    ///
    /// It is still replaced unless it is a single header of 1 to 128 ASCII letters, digits or
    /// `-_.:=`.
    pub fn trust_incoming(self) -> Self {
        Self { trusts_incoming: true }
    }

    fn incoming(&self, headers: &HeaderMap) -> Option<RequestId> {
        let mut lines = self.trusts_incoming.then(|| headers.get_all(X_REQUEST_ID).into_iter())?;
        RequestId::checked(lines.next().filter(|_| lines.next().is_none())?)
    }
}

impl<S> Layer<S> for RequestIdLayer {
    type Service = RequestIdService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        RequestIdService { inner, settings: *self }
    }
}

/// The service that [`RequestIdLayer`] makes.
#[derive(Clone, Debug)]
pub struct RequestIdService<S> {
    inner: S,
    settings: RequestIdLayer,
}

crate::util::accessors::inner_accessors!(RequestIdService);

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for RequestIdService<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = RequestIdFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<ReqBody>) -> Self::Future {
        // Only an outer copy of this Layer can have inserted the extension.
        let known = request.extensions().get::<RequestId>().cloned();
        let id = known
            .or_else(|| self.settings.incoming(request.headers()))
            .unwrap_or_else(RequestId::random);
        // This fails only on a map too full to grow, and a caller can send that many headers.
        _ = request.headers_mut().try_insert(X_REQUEST_ID, id.0.clone());
        request.extensions_mut().insert(id.clone());
        RequestIdFuture { inner: CURRENT.scope(id, self.inner.call(request)) }
    }
}

pin_project! {
    /// The future of [`RequestIdService`].
    pub struct RequestIdFuture<F> {
        #[pin]
        inner: TaskLocalFuture<RequestId, F>,
    }
}

impl<F, B, E> Future for RequestIdFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
{
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let mut inner = self.project().inner;
        let mut response = ready!(inner.as_mut().poll(cx))?;
        if let Some(RequestId(id)) = inner.take_value() {
            response.headers_mut().insert(X_REQUEST_ID, id);
        }
        Poll::Ready(Ok(response))
    }
}

impl<F> fmt::Debug for RequestIdFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestIdFuture").finish_non_exhaustive()
    }
}

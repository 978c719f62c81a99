//! The future of a [`RateLimitService`](super::RateLimitService).

use std::{
    fmt, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::Response;
use pin_project_lite::pin_project;

use super::Policy;
use crate::{Refusal, ResponseBody, limiter::Receipt};

pin_project! {
    /// The future of [`RateLimitService`](super::RateLimitService).
    pub struct RateLimitFuture<F> {
        #[pin]
        stage: Stage<F>,
    }
}

pin_project! {
    #[project = StageProjection]
    enum Stage<F> {
        Forwarded {
            #[pin]
            future: F,
            charged: Option<(Arc<Policy>, Receipt)>,
        },
        Refused { response: Response<Bytes> },
    }
}

impl<F> RateLimitFuture<F> {
    #[inline]
    pub(super) fn forwarded(future: F, charged: Option<(Arc<Policy>, Receipt)>) -> Self {
        Self { stage: Stage::Forwarded { future, charged } }
    }

    pub(super) fn refused(response: Response<Bytes>) -> Self {
        Self { stage: Stage::Refused { response } }
    }
}

impl<F, B, E> Future for RateLimitFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
{
    type Output = Result<Response<ResponseBody<B>>, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let response = match self.project().stage.project() {
            StageProjection::Forwarded { future, charged } => {
                let mut response = ready!(future.poll(cx))?;
                if let Some((policy, receipt)) = charged {
                    match response.extensions().get().map(Refusal::is_from_layer) {
                        None => policy.report(receipt, response.headers_mut()),
                        Some(by_layer) => policy.concede(receipt, by_layer, response.headers_mut()),
                    }
                }
                response.map(|body| ResponseBody::inner(body, None))
            }
            StageProjection::Refused { response } => mem::take(response).map(ResponseBody::refusal),
        };
        Poll::Ready(Ok(response))
    }
}

impl<F> fmt::Debug for RateLimitFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitFuture").finish_non_exhaustive()
    }
}

//! The future of a [`RateLimitService`](super::RateLimitService).

use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::Response;
use http_body::Body;
use pin_project_lite::pin_project;

use super::receipt::Receipt;
use crate::ResponseBody;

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
            receipt: Option<Receipt>,
        },
        // Boxed, since every admitted request would pay to move a larger future.
        Refused { response: Box<Response<Bytes>> },
    }
}

impl<F> RateLimitFuture<F> {
    #[inline]
    pub(super) fn forwarded(future: F, receipt: Option<Receipt>) -> Self {
        Self { stage: Stage::Forwarded { future, receipt } }
    }

    pub(super) fn refused(response: Response<Bytes>) -> Self {
        Self { stage: Stage::Refused { response: Box::new(response) } }
    }
}

impl<F, B, E> Future for RateLimitFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: Body,
    E: 'static,
{
    type Output = Result<Response<ResponseBody<B>>, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().stage.project() {
            StageProjection::Forwarded { future, receipt } => {
                future.poll(cx).map(|result| match (result, receipt) {
                    (Ok(response), Some(receipt)) if !receipt.ignores(&response) => {
                        Ok(receipt.amend(response))
                    }
                    (Ok(response), _) => Ok(response.map(ResponseBody::inner)),
                    (Err(error), receipt) => {
                        receipt.iter_mut().for_each(|receipt| receipt.on_error(&error));
                        Err(error)
                    }
                })
            }
            StageProjection::Refused { response } => {
                Poll::Ready(Ok(mem::take(&mut **response).map(ResponseBody::refusal)))
            }
        }
    }
}

impl<F> fmt::Debug for RateLimitFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitFuture").finish_non_exhaustive()
    }
}

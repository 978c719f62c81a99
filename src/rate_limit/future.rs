//! The future of a [`RateLimitService`](super::RateLimitService).

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{RateLimit, admit::Question, receipt::Receipt};
use crate::{Refusal, RequestHead, ResponseBody, reply::Rejection};

pin_project! {
    /// The future of [`RateLimitService`](super::RateLimitService).
    pub struct RateLimitFuture<S: Service<Request<B>>, B> {
        #[pin]
        stage: Stage<S, B, S::Future>,
    }
}

pin_project! {
    #[project = StageProjection]
    enum Stage<S, B, F> {
        Forwarded {
            #[pin]
            future: F,
            receipt: Option<Receipt>,
        },
        // Boxed, since every admitted request would pay to move a larger future.
        Asking { parked: Option<Box<Parked<S, B>>> },
        Refused { rejection: Rejection },
    }
}

/// A request that waits for the store, with the inner service that is ready for it.
struct Parked<S, B> {
    inner: S,
    request: Request<B>,
    layer: Arc<RateLimit>,
    question: Box<Question>,
}

impl<S: Service<Request<B>>, B> RateLimitFuture<S, B> {
    #[inline]
    pub(super) fn forwarded(future: S::Future, receipt: Option<Receipt>) -> Self {
        Self { stage: Stage::Forwarded { future, receipt } }
    }

    pub(super) fn asking(
        inner: S,
        request: Request<B>,
        layer: Arc<RateLimit>,
        question: Box<Question>,
    ) -> Self {
        let parked = Some(Box::new(Parked { inner, request, layer, question }));
        Self { stage: Stage::Asking { parked } }
    }

    pub(super) fn refused(refusal: Refusal, request: &Request<B>) -> Self {
        Self { stage: Stage::Refused { rejection: refusal.answer(RequestHead::of(request)) } }
    }
}

impl<S, ReqBody, ResBody> RateLimitFuture<S, ReqBody>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>, Error: 'static>,
    ResBody: Body,
{
    #[inline(never)]
    fn poll_halted(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<<Self as Future>::Output> {
        let slot = match self.as_mut().project().stage.project() {
            StageProjection::Refused { rejection } => return Poll::Ready(Ok(rejection.send())),
            StageProjection::Asking { parked } => parked,
            StageProjection::Forwarded { .. } => return self.poll(cx),
        };
        let parked = slot.as_mut().expect("polled after completion");
        let ruling = ready!(parked.question.ruling.as_mut().poll(cx));
        let Parked { mut inner, mut request, layer, question } = *slot.take().expect("seen above");
        self.set(match layer.resume(&question, ruling, &mut request) {
            Ok(receipt) => Self::forwarded(inner.call(request), Some(receipt)),
            Err(refusal) => Self::refused(refusal, &request),
        });
        self.poll_halted(cx)
    }
}

impl<S, ReqBody, ResBody> Future for RateLimitFuture<S, ReqBody>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>, Error: 'static>,
    ResBody: Body,
{
    type Output = Result<Response<ResponseBody<ResBody>>, S::Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let StageProjection::Forwarded { future, receipt } =
            self.as_mut().project().stage.project()
        else {
            return self.poll_halted(cx);
        };
        let mut result = ready!(future.poll(cx));
        let guard = match (&mut result, receipt) {
            (Ok(response), Some(receipt)) if !receipt.ignores(response) => receipt.amend(response),
            (Err(error), Some(receipt)) => {
                receipt.on_error(error);
                None
            }
            _ => None,
        };
        Poll::Ready(result.map(|response| response.map(|body| ResponseBody::new(body, guard))))
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for RateLimitFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitFuture").finish_non_exhaustive()
    }
}

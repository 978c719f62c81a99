//! The future of a [`LockoutService`](super::LockoutService).

use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    attempt::Attempt,
    gate::{Barred, Entry, Pass, Place, Turn},
};
use crate::{Refusal, RequestHead, ResponseBody, readiness};

pin_project! {
    /// The future of [`LockoutService`](super::LockoutService).
    pub struct LockoutFuture<S: Service<Request<B>>, B> {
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
            attempt: Option<Attempt>,
        },
        Queued { parked: Option<Box<Parked<S, B>>> },
        Refused { response: Box<Response<Bytes>> },
    }
}

enum Wait {
    ForGate(Pin<Box<dyn Future<Output = Result<Turn, Barred>> + Send + Sync>>),
    ForService(Option<Turn>),
}

/// A request that waits for the gate, and only then for the inner service.
struct Parked<S, B> {
    inner: S,
    request: Request<B>,
    attempt: Attempt,
    wait: Wait,
}

impl<S: Service<Request<B>>, B> LockoutFuture<S, B> {
    /// `inner` must be ready.
    #[inline]
    pub(super) fn forwarded(
        inner: &mut S,
        mut request: Request<B>,
        attempt: Option<Attempt>,
    ) -> Self {
        if let Some(attempt) = &attempt {
            attempt.listen(request.extensions_mut());
        }
        Self { stage: Stage::Forwarded { future: inner.call(request), attempt } }
    }

    pub(super) fn queued(inner: S, request: Request<B>, attempt: Attempt, place: Place) -> Self {
        let parked =
            Parked { inner, request, attempt, wait: Wait::ForGate(Box::pin(place.wait())) };
        Self { stage: Stage::Queued { parked: Some(Box::new(parked)) } }
    }

    pub(super) fn refused(refusal: Refusal, request: &Request<B>) -> Self {
        Self {
            stage: Stage::Refused { response: Box::new(refusal.answer(RequestHead::of(request))) },
        }
    }
}

impl<S: Service<Request<B>> + Clone, B> Parked<S, B> {
    /// Ready once the request can go in, or is barred.
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<Result<Pass, Barred>, S::Error>> {
        loop {
            match &mut self.wait {
                Wait::ForGate(turn) => match ready!(turn.as_mut().poll(cx)) {
                    Ok(turn) => self.wait = Wait::ForService(Some(turn)),
                    Err(barred) => return Poll::Ready(Ok(Err(barred))),
                },
                Wait::ForService(turn) => {
                    ready!(self.inner.poll_ready(cx))?;
                    match turn.take().expect("polled after completion").take() {
                        Entry::Now(outcome) => return Poll::Ready(Ok(outcome)),
                        Entry::Queued(place) => {
                            readiness::release(&mut self.inner);
                            self.wait = Wait::ForGate(Box::pin(place.wait()));
                        }
                    }
                }
            }
        }
    }

    fn leave(mut self, outcome: Result<Pass, Barred>) -> LockoutFuture<S, B> {
        match outcome {
            Ok(pass) => {
                self.attempt.admit(pass);
                LockoutFuture::forwarded(&mut self.inner, self.request, Some(self.attempt))
            }
            Err(barred) => {
                let refusal = self.attempt.refuse(barred, RequestHead::of(&self.request));
                LockoutFuture::refused(refusal, &self.request)
            }
        }
    }
}

impl<S, ReqBody, ResBody> Future for LockoutFuture<S, ReqBody>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>, Error: 'static> + Clone,
{
    type Output = Result<Response<ResponseBody<ResBody>>, S::Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            match self.as_mut().project().stage.project() {
                StageProjection::Forwarded { future, attempt } => {
                    return Poll::Ready(match (ready!(future.poll(cx)), attempt.take()) {
                        (Ok(response), Some(attempt)) => Ok(attempt.on_response(response)),
                        (Ok(response), None) => Ok(response.map(ResponseBody::inner)),
                        (Err(error), attempt) => {
                            if let Some(attempt) = attempt {
                                attempt.on_error(&error);
                            }
                            Err(error)
                        }
                    });
                }
                StageProjection::Queued { parked } => {
                    let mut waiting = parked.take().expect("polled after completion");
                    let Poll::Ready(outcome) = waiting.poll_turn(cx)? else {
                        *parked = Some(waiting);
                        return Poll::Pending;
                    };
                    self.set(waiting.leave(outcome));
                }
                StageProjection::Refused { response } => {
                    return Poll::Ready(Ok(mem::take(&mut **response).map(ResponseBody::refusal)));
                }
            }
        }
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for LockoutFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockoutFuture").finish_non_exhaustive()
    }
}

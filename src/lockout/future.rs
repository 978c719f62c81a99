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
    admit::{Admission, Question},
    attempt::Attempt,
    gate::{Barred, Entry, Pass, Turn},
};
use crate::{Refusal, RequestHead, ResponseBody, decision::Wait, readiness};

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
        Asking { asking: Option<Box<Asking<S, B>>> },
        Queued { parked: Option<Box<Parked<S, B>>> },
        Refused { response: Box<Response<Bytes>> },
    }
}

enum Waiting {
    ForGate(Wait<Result<Turn, Barred>>),
    ForService(Option<Turn>),
}

/// A request that waits for the store, with the inner service that is ready for it.
struct Asking<S, B> {
    inner: S,
    request: Request<B>,
    question: Question,
}

/// A request that waits for the gate, and only then for the inner service.
struct Parked<S, B> {
    inner: S,
    request: Request<B>,
    attempt: Attempt,
    wait: Waiting,
}

impl<S: Service<Request<B>> + Clone, B> LockoutFuture<S, B> {
    /// `inner` must be ready.
    #[inline(always)]
    pub(super) fn new(inner: &mut S, request: Request<B>, admission: Admission) -> Self {
        match admission {
            Admission::Exempt => Self::forwarded(inner, request, None),
            Admission::Watched(attempt) => Self::forwarded(inner, request, Some(attempt)),
            Admission::Asked(question) => {
                let asking = Asking { inner: readiness::take(inner), request, question };
                Self { stage: Stage::Asking { asking: Some(Box::new(asking)) } }
            }
            Admission::Queued(attempt, place) => {
                readiness::release(inner);
                let wait = Waiting::ForGate(attempt.wait_for(place));
                let parked = Parked { inner: inner.clone(), request, attempt, wait };
                Self { stage: Stage::Queued { parked: Some(Box::new(parked)) } }
            }
            Admission::Refused(refusal) => {
                readiness::release(inner);
                Self::refused(refusal, &request)
            }
        }
    }

    #[inline]
    fn forwarded(inner: &mut S, mut request: Request<B>, attempt: Option<Attempt>) -> Self {
        if let Some(attempt) = &attempt {
            attempt.listen(request.extensions_mut());
        }
        Self { stage: Stage::Forwarded { future: inner.call(request), attempt } }
    }

    fn refused(refusal: Refusal, request: &Request<B>) -> Self {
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
                Waiting::ForGate(turn) => match ready!(turn.as_mut().poll(cx)) {
                    Ok(turn) => self.wait = Waiting::ForService(Some(turn)),
                    Err(barred) => return Poll::Ready(Ok(Err(barred))),
                },
                Waiting::ForService(turn) => {
                    ready!(self.inner.poll_ready(cx))?;
                    match turn.take().expect("polled after completion").take() {
                        Entry::Now(outcome) => return Poll::Ready(Ok(outcome)),
                        Entry::Queued(place) => {
                            readiness::release(&mut self.inner);
                            self.wait = Waiting::ForGate(self.attempt.wait_for(place));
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
                StageProjection::Asking { asking } => {
                    let question = &mut asking.as_mut().expect("polled after completion").question;
                    let footing = ready!(question.footing.as_mut().poll(cx));
                    let Asking { mut inner, request, question } =
                        *asking.take().expect("seen above");
                    let admission = question.resume(footing, RequestHead::of(&request));
                    self.set(Self::new(&mut inner, request, admission));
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

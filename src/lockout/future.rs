//! The future of a [`LockoutService`](super::LockoutService).

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{
    admit::{Admission, Halt, Question},
    attempt::Attempt,
    gate::{Barred, Entry, SlotGuard},
};
use crate::{RequestHead, ResponseBody, decision::Wait, readiness, reply::Rejection};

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
        Waiting { parked: Option<Box<Parked<S, B>>> },
        Refused { rejection: Rejection },
    }
}

struct Parked<S, B> {
    inner: S,
    request: Request<B>,
    reason: Reason,
}

enum Reason {
    /// The inner service is kept ready meanwhile.
    Store(Question),
    /// It waits for the gate, and only then for the inner service.
    Queue(Queued),
}

struct Queued {
    attempt: Option<Attempt>,
    wait: QueueWait,
}

enum QueueWait {
    ForGate(Wait<Result<SlotGuard, Barred>>),
    ForService(Option<SlotGuard>),
}

impl<S: Service<Request<B>> + Clone, B> LockoutFuture<S, B> {
    /// `inner` must be ready.
    #[inline(always)]
    pub(super) fn new(inner: &mut S, mut request: Request<B>, admission: Admission) -> Self {
        match admission {
            Ok(attempt) => {
                attempt.iter().for_each(|attempt| attempt.listen(request.extensions_mut()));
                Self { stage: Stage::Forwarded { future: inner.call(request), attempt } }
            }
            Err(halt) => Self::halted(inner, request, *halt),
        }
    }

    #[inline(never)]
    fn halted(inner: &mut S, request: Request<B>, halt: Halt) -> Self {
        let mut inner = readiness::take(inner);
        let reason = match halt {
            Halt::Asked(question) => Reason::Store(question),
            Halt::Queued(attempt, place) => {
                readiness::release(&mut inner);
                let wait =
                    QueueWait::ForGate(attempt.lockout.wait_for(place, attempt.facts.address));
                Reason::Queue(Queued { attempt: Some(attempt), wait })
            }
            Halt::Refused(refusal) => {
                return Self {
                    stage: Stage::Refused { rejection: refusal.answer(RequestHead::of(&request)) },
                };
            }
        };
        Self { stage: Stage::Waiting { parked: Some(Box::new(Parked { inner, request, reason })) } }
    }
}

impl Queued {
    /// Ready once the request can go in, or is barred.
    fn poll_turn<S: Service<R> + Clone, R>(
        &mut self,
        inner: &mut S,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Result<SlotGuard, Barred>, S::Error>> {
        loop {
            match &mut self.wait {
                QueueWait::ForGate(turn) => match ready!(turn.as_mut().poll(cx)) {
                    Ok(turn) => self.wait = QueueWait::ForService(Some(turn)),
                    Err(barred) => return Poll::Ready(Ok(Err(barred))),
                },
                QueueWait::ForService(turn) => {
                    ready!(inner.poll_ready(cx))?;
                    match turn.take().expect("polled after completion").renew() {
                        Entry::Now(outcome) => return Poll::Ready(Ok(outcome)),
                        Entry::Queued(place) => {
                            readiness::release(inner);
                            let attempt = self.attempt.as_ref().expect("polled after completion");
                            self.wait = QueueWait::ForGate(
                                attempt.lockout.wait_for(place, attempt.facts.address),
                            );
                        }
                    }
                }
            }
        }
    }

    fn leave(&mut self, outcome: Result<SlotGuard, Barred>, request: RequestHead<'_>) -> Admission {
        let mut attempt = self.attempt.take().expect("polled after completion");
        match outcome {
            Ok(pass) => {
                attempt.facts.admitted = attempt.lockout.locks.now().tick;
                attempt.hold(pass, true);
                Ok(Some(attempt))
            }
            Err(barred) => attempt.lockout.halt(barred, attempt.facts.address, request),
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
        let StageProjection::Forwarded { future, attempt } =
            self.as_mut().project().stage.project()
        else {
            return self.poll_halted(cx);
        };
        let mut result = ready!(future.poll(cx));
        let guard = match &mut result {
            Ok(response) => match attempt.take_if(|attempt| !attempt.is_routine(response)) {
                Some(attempt) => attempt.on_response(response),
                None => Ok(None),
            },
            Err(error) => attempt.take().map_or(Ok(()), |it| it.on_error(error)).map(|()| None),
        };
        Poll::Ready(match guard {
            Ok(guard) => result.map(|response| response.map(|body| ResponseBody::new(body, guard))),
            Err(mut rejection) => Ok(rejection.send()),
        })
    }
}

impl<S, ReqBody, ResBody> LockoutFuture<S, ReqBody>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>, Error: 'static> + Clone,
{
    #[inline(never)]
    fn poll_halted(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<<Self as Future>::Output> {
        let slot = match self.as_mut().project().stage.project() {
            StageProjection::Refused { rejection } => return Poll::Ready(Ok(rejection.send())),
            StageProjection::Waiting { parked } => parked,
            StageProjection::Forwarded { .. } => return self.poll(cx),
        };
        let Parked { inner, request, reason } =
            &mut **slot.as_mut().expect("polled after completion");
        let admission = match reason {
            Reason::Store(question) => {
                let footing = ready!(question.footing.as_mut().poll(cx));
                question.resume(footing, RequestHead::of(request))
            }
            Reason::Queue(queued) => {
                let outcome = ready!(queued.poll_turn(inner, cx))?;
                queued.leave(outcome, RequestHead::of(request))
            }
        };
        let Parked { mut inner, request, .. } = *slot.take().expect("seen above");
        self.set(Self::new(&mut inner, request, admission));
        self.poll_halted(cx)
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for LockoutFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockoutFuture").finish_non_exhaustive()
    }
}

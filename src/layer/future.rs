//! The service and the future of the two Layers that can refuse a request.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use crate::{
    key::RequestHead,
    reply::ResponseBody,
    reply::{Guard, Refusal, Rejection},
    store::types::Wait,
    util::{readiness, unwind::DropOnPanic},
};

/// What a Layer has decided to do with a request.
pub(crate) enum Step<T: OnResponse> {
    /// It goes in. An exempt request has nothing to be done with its response.
    Forward(Option<T>),
    Wait(Pending<T::Answer>),
    Refuse(Refusal),
}

/// Something that a request must wait for.
pub(crate) struct Pending<A> {
    pub(crate) answer: Wait<Result<A, Refusal>>,
    /// A store answers soon, so the inner service is kept ready. A queue may not, so it is let go.
    pub(crate) keeps_service_ready: bool,
}

/// What a Layer keeps of a request that it has let in, to deal with the response.
pub(crate) trait OnResponse: Sized {
    /// What a wait ends in.
    type Answer;

    /// Carries on with a request that has waited. The inner service is ready.
    fn resume<B>(answer: Self::Answer, request: &mut Request<B>) -> Step<Self>;

    /// Deals with an ordinary response, and says whether this was one. It spares most responses the
    /// cost of moving `self`.
    fn on_routine<B>(&self, response: &mut Response<B>) -> bool;

    /// Returns what must see the body, or fails with the reply to send in the response's place.
    fn on_response<B>(
        self,
        response: &mut Response<B>,
        has_ended: bool,
    ) -> Result<Option<Guard>, Rejection>;

    fn on_error<E: 'static>(self, error: &E) -> Result<(), Rejection>;
}

pin_project! {
    #[project = Stage]
    pub(crate) enum ResponseFuture<S: Service<Request<B>>, B, T: OnResponse> {
        Forwarded {
            #[pin]
            future: S::Future,
            on_response: Option<T>,
        },
        // It is boxed, since every admitted request would pay to move a larger future.
        Waiting { waiting: Option<Box<Waiting<S, B, T::Answer>>> },
        Refused { rejection: Rejection },
    }
}

pub(crate) struct Waiting<S, B, A> {
    inner: S,
    request: Request<B>,
    pending: Pending<A>,
    answer: Option<A>,
}

type Outcome<R, E> = Result<Response<ResponseBody<R>>, E>;

impl<S, B, R, T> ResponseFuture<S, B, T>
where
    S: Service<Request<B>, Response = Response<R>, Error: 'static> + Clone,
    T: OnResponse,
{
    /// `inner` must be ready.
    #[inline(never)]
    pub(crate) fn new(inner: &mut S, request: Request<B>, step: Step<T>) -> Self {
        match step {
            Step::Forward(on_response) => {
                Self::Forwarded { future: inner.call(request), on_response }
            }
            Step::Wait(pending) => {
                let mut inner = readiness::take(inner);
                if !pending.keeps_service_ready {
                    readiness::release(&mut inner);
                }
                let waiting = Waiting { inner, request, pending, answer: None };
                Self::Waiting { waiting: Some(Box::new(waiting)) }
            }
            Step::Refuse(refusal) => {
                readiness::release(inner);
                Self::Refused { rejection: refusal.answer(RequestHead::of(&request)) }
            }
        }
    }

    /// `has_ended` says whether a response's body has nothing in it.
    #[inline]
    pub(crate) fn poll(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        has_ended: impl Fn(&R) -> bool,
    ) -> Poll<Outcome<R, S::Error>> {
        let Stage::Forwarded { future, on_response } = self.as_mut().project() else {
            return self.poll_held(cx, has_ended);
        };
        let mut result = ready!(DropOnPanic::during(on_response, || future.poll(cx)));
        let guard = match &mut result {
            Ok(response) => match on_response.take_if(|it| !it.on_routine(response)) {
                Some(it) => {
                    let has_ended = has_ended(response.body());
                    it.on_response(response, has_ended)
                }
                None => Ok(None),
            },
            Err(error) => on_response.take().map_or(Ok(()), |it| it.on_error(error)).map(|()| None),
        };
        Poll::Ready(match guard {
            Ok(guard) => result.map(|response| response.map(|body| ResponseBody::new(body, guard))),
            Err(mut rejection) => Ok(rejection.send()),
        })
    }

    #[inline(never)]
    fn poll_held(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        has_ended: impl Fn(&R) -> bool,
    ) -> Poll<Outcome<R, S::Error>> {
        loop {
            let slot = match self.as_mut().project() {
                Stage::Refused { rejection } => return Poll::Ready(Ok(rejection.send())),
                Stage::Waiting { waiting } => waiting,
                Stage::Forwarded { .. } => return self.poll(cx, has_ended),
            };
            let step = ready!(slot.as_mut().expect("polled after completion").poll_step(cx))?;
            let Waiting { mut inner, request, .. } = *slot.take().expect("seen above");
            self.set(Self::new(&mut inner, request, step));
        }
    }
}

impl<S: Service<Request<B>>, B, A> Waiting<S, B, A> {
    fn poll_step<T: OnResponse<Answer = A>>(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Step<T>, S::Error>> {
        if self.answer.is_none() {
            match ready!(self.pending.answer.as_mut().poll(cx)) {
                Ok(answer) => self.answer = Some(answer),
                Err(refusal) => return Poll::Ready(Ok(Step::Refuse(refusal))),
            }
        }
        if !self.pending.keeps_service_ready {
            ready!(self.inner.poll_ready(cx))?;
        }
        Poll::Ready(Ok(T::resume(self.answer.take().expect("set above"), &mut self.request)))
    }
}

/// Makes the public service and future of `$layer`, which has a `shared` state with an `admit`.
macro_rules! service_and_future {
    ($layer:ident, $service:ident, $future:ident, $shared:ty, $on_response:ty, [$($bound:tt)*], $has_ended:expr) => {
        #[doc = concat!("The service that [`", stringify!($layer), "`] makes.")]
        #[derive(Clone, Debug)]
        pub struct $service<S> {
            inner: S,
            shared: std::sync::Arc<$shared>,
        }

        $crate::util::accessors::inner_accessors!($service);

        pin_project_lite::pin_project! {
            #[doc = concat!("The future of [`", stringify!($service), "`].")]
            pub struct $future<S: tower_service::Service<http::Request<B>>, B> {
                #[pin]
                inner: $crate::layer::future::ResponseFuture<S, B, $on_response>,
            }
        }

        const _: () = {
            use std::{fmt, pin::Pin, sync::Arc, task::{Context, Poll}};

            use http::{Request, Response};
            use tower_service::Service;
            use $crate::{layer::future::{ResponseFuture, Step}, reply::ResponseBody};

            impl<S> tower_layer::Layer<S> for $layer {
                type Service = $service<S>;

                fn layer(&self, inner: S) -> Self::Service {
                    $service { inner, shared: Arc::clone(&self.shared) }
                }
            }

            impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for $service<S>
            where
                S: Service<Request<ReqBody>, Response = Response<ResBody>, Error: 'static> + Clone,
                ResBody: $($bound)*,
            {
                type Response = Response<ResponseBody<ResBody>>;
                type Error = S::Error;
                type Future = $future<S, ReqBody>;

                #[inline]
                fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
                    self.inner.poll_ready(cx)
                }

                #[inline]
                fn call(&mut self, mut request: Request<ReqBody>) -> Self::Future {
                    match self.shared.admit(&mut request) {
                        // `new` does the same, but would copy the request and the future once more.
                        Step::Forward(on_response) => {
                            let future = self.inner.call(request);
                            $future { inner: ResponseFuture::Forwarded { future, on_response } }
                        }
                        step => $future { inner: ResponseFuture::new(&mut self.inner, request, step) },
                    }
                }
            }

            impl<S, ReqBody, ResBody> Future for $future<S, ReqBody>
            where
                S: Service<Request<ReqBody>, Response = Response<ResBody>, Error: 'static> + Clone,
                ResBody: $($bound)*,
            {
                type Output = Result<Response<ResponseBody<ResBody>>, S::Error>;

                #[inline]
                fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
                    self.project().inner.poll(cx, $has_ended)
                }
            }

            impl<S: Service<Request<B>>, B> fmt::Debug for $future<S, B> {
                fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                    f.debug_struct(stringify!($future)).finish_non_exhaustive()
                }
            }
        };
    };
}
pub(super) use service_and_future;

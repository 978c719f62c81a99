//! A request whose handler the test plays, one move at a time.

use std::{
    cell::Cell,
    convert::Infallible,
    fmt::Debug,
    future::poll_fn,
    panic::{AssertUnwindSafe, resume_unwind},
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{LocalBoxFuture, Map},
};
use http::Response;
use http_body::Body;
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use tokio::sync::oneshot;
use tower::{Layer, Service};
use tower_quota::{Meter, Refusal};

use super::{Reply, Req, at_once};

type AnyBody = UnsyncBoxBody<Bytes, Infallible>;
type Answer = Response<Full<Bytes>>;
type Told<T> = Result<T, oneshot::error::RecvError>;

thread_local! {
    static ARRIVED: Cell<Option<(Meter, oneshot::Sender<Option<Answer>>)>> = const { Cell::new(None) };
}

/// Hands each request's meter to the test, and waits to be told what to answer.
#[derive(Clone)]
pub(crate) struct Puppet;

impl Service<Req> for Puppet {
    type Response = Answer;
    type Error = oneshot::error::RecvError;
    type Future = Map<oneshot::Receiver<Option<Answer>>, fn(Told<Option<Answer>>) -> Told<Answer>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let (answer, answered) = oneshot::channel();
        ARRIVED.set(Some((Meter::of(request.extensions()), answer)));
        answered.map(|told| Ok(told?.unwrap_or_else(|| resume_unwind(Box::new("in the handler")))))
    }
}

/// Dropping it is the caller hanging up.
pub(crate) struct InFlight {
    head: Option<LocalBoxFuture<'static, Option<Response<AnyBody>>>>,
    response: Option<Response<AnyBody>>,
    answer: Option<oneshot::Sender<Option<Answer>>>,
    pub(crate) meter: Meter,
}

impl InFlight {
    /// Fails with the reply if the request does not reach the handler.
    pub(crate) fn start<L, B>(layer: &L, request: Req) -> Result<Self, Box<Reply>>
    where
        L: Layer<
                Puppet,
                Service: Service<Req, Response = Response<B>, Error: Debug, Future: 'static>,
            >,
        B: Body<Data = Bytes, Error = Infallible> + Send + 'static,
    {
        let mut service = layer.layer(Puppet);
        assert!(service.poll_ready(&mut Context::from_waker(Waker::noop())).is_ready());
        let mut head = service
            .call(request)
            .map(|result| result.ok().map(|response| response.map(B::boxed_unsync)))
            .boxed_local();
        let arrival = at_once(poll_fn(|cx| match (head.poll_unpin(cx), ARRIVED.take()) {
            (Poll::Ready(refusal), _) => Poll::Ready(Err(refusal.unwrap())),
            (Poll::Pending, arrived) => arrived.map(Ok).map_or(Poll::Pending, Poll::Ready),
        }));
        match arrival {
            Ok((meter, answer)) => {
                Ok(Self { head: Some(head), response: None, answer: Some(answer), meter })
            }
            Err(refusal) => Err(Box::new(at_once(Reply::read(refusal)))),
        }
    }

    pub(crate) fn reserve(&self, units: u64) -> Result<(), Refusal> {
        at_once(self.meter.reserve(units))
    }

    pub(crate) fn charge(&self, units: u64) -> Result<(), Refusal> {
        at_once(self.meter.charge(units))
    }

    pub(crate) fn has_responded(&self) -> bool {
        self.head.is_none()
    }

    /// Sends the response's head. Its body is still to come.
    pub(crate) fn respond(&mut self, status: u16) -> &mut Self {
        let response = Response::builder().status(status).body(Full::from("body")).unwrap();
        self.answer.take().unwrap().send(Some(response)).unwrap();
        self.response = at_once(self.head.take().unwrap());
        self
    }

    /// The inner service returns an error.
    pub(crate) fn fail(mut self) {
        self.answer = None;
        assert!(at_once(self.head.take().unwrap()).is_none());
    }

    /// The handler panics, and that is caught outside the Layers before their future is dropped.
    pub(crate) fn panic(mut self) {
        self.answer.take().unwrap().send(None).unwrap();
        assert!(at_once(AssertUnwindSafe(self.head.as_mut().unwrap()).catch_unwind()).is_err());
    }

    /// Reads the body's last bytes, and keeps the body.
    pub(crate) fn read_body(&mut self) {
        at_once(self.response.as_mut().unwrap().body_mut().frame()).unwrap().unwrap();
    }

    pub(crate) fn finish(mut self, status: u16) -> Reply {
        self.respond(status);
        at_once(Reply::read(self.response.take().unwrap()))
    }
}

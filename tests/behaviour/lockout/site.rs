//! A service behind a lockout, where the test says when each request is answered. It runs the same
//! on every store.

use std::{
    cell::RefCell,
    collections::{BTreeMap, VecDeque},
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{
    FutureExt, StreamExt,
    future::{AbortHandle, LocalBoxFuture, abortable},
    stream::FuturesUnordered,
};
use http::Response;
use http_body_util::Full;
use tokio::sync::oneshot;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{LockoutBuilder, LockoutLayer, ManualClock};

use crate::support::*;

pub(super) type Answer = Response<Full<Bytes>>;
type Arrival = (Req, oneshot::Sender<Answer>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Id(usize);

pub(super) struct Site {
    pub(super) clock: ManualClock,
    layer: LockoutLayer,
    auth: Box<dyn Fn(&Req) -> Answer>,
    /// The requests that have reached auth and await its answer.
    arrived: Rc<RefCell<VecDeque<Arrival>>>,
    calls: FuturesUnordered<LocalBoxFuture<'static, Option<(Id, Reply)>>>,
    hang_ups: Vec<AbortHandle>,
    pub(super) replies: BTreeMap<Id, Reply>,
}

pub(super) fn status(status: u16) -> Answer {
    Response::builder().status(status).body(Full::from("hello")).unwrap()
}

pub(super) fn challenge(text: &str) -> Answer {
    Response::builder().status(401).header("www-authenticate", text).body(Full::default()).unwrap()
}

impl Site {
    /// It has the default threshold of 10.
    pub(super) fn new(auth: impl Fn(&Req) -> Answer + 'static) -> Self {
        Self::with(|builder| builder, auth)
    }

    pub(super) fn with(
        settings: impl FnOnce(LockoutBuilder) -> LockoutBuilder,
        auth: impl Fn(&Req) -> Answer + 'static,
    ) -> Self {
        let clock = ManualClock::new();
        Self {
            layer: settings(lockout(&clock, 10)).build().unwrap(),
            clock,
            auth: Box::new(auth),
            arrived: Rc::default(),
            calls: FuturesUnordered::new(),
            hang_ups: Vec::new(),
            replies: BTreeMap::new(),
        }
    }

    pub(super) fn send(&mut self, requests: impl IntoIterator<Item = Req>) -> Vec<Id> {
        let ids = requests.into_iter().map(|request| self.start(request)).collect();
        self.settle();
        ids
    }

    fn start(&mut self, request: Req) -> Id {
        let (id, arrived) = (Id(self.hang_ups.len()), Rc::clone(&self.arrived));
        let inner = service_fn(move |request| {
            let (answer, answered) = oneshot::channel();
            arrived.borrow_mut().push_back((request, answer));
            answered
        });
        let response = self.layer.layer(inner).oneshot(request.extension(id));
        let (call, hang_up) = abortable(async { Reply::read(response.await.unwrap()).await });
        self.calls.push(call.map(move |reply| Some((id, reply.ok()?))).boxed_local());
        self.hang_ups.push(hang_up);
        id
    }

    /// Sends one request, has it answered, and returns its status.
    pub(super) fn call(&mut self, request: Req) -> u16 {
        let id = self.send([request])[0];
        self.answer(id);
        self.replies[&id].status
    }

    pub(super) fn at_auth(&self) -> Vec<Id> {
        let id = |(request, _): &(Req, _)| *request.extensions().get::<Id>().unwrap();
        self.arrived.borrow().iter().map(id).collect()
    }

    /// It does nothing to a request that is not at auth.
    pub(super) fn answer(&mut self, id: Id) {
        if let Some(place) = self.at_auth().into_iter().position(|other| other == id) {
            self.release(place);
            self.settle();
        }
    }

    fn release(&self, place: usize) {
        let (request, answer) = self.arrived.borrow_mut().remove(place).unwrap();
        _ = answer.send((self.auth)(&request));
    }

    /// Answers, in one instant, every request that is at auth. Returns how many that was.
    pub(super) fn answer_round(&mut self) -> usize {
        let count = self.arrived.borrow().len();
        (0..count).for_each(|_| self.release(0));
        self.settle();
        count
    }

    pub(super) fn answer_all(&mut self) {
        while self.answer_round() > 0 {}
    }

    pub(super) fn hang_up(&mut self, ids: &[Id]) {
        ids.iter().for_each(|id| self.hang_ups[id.0].abort());
        self.settle();
        self.arrived.borrow_mut().retain(|(_, answer)| !answer.is_closed());
    }

    pub(super) fn pass(&mut self, time: Duration) {
        self.clock.advance(time);
        self.settle();
    }

    pub(super) fn count(&self, status: u16) -> usize {
        self.replies.values().filter(|reply| reply.status == status).count()
    }

    pub(super) fn is_locked(&self) -> bool {
        !at_once(self.layer.locks().list()).unwrap().is_empty()
    }

    /// Runs every request for as far as it can go.
    fn settle(&mut self) {
        let progress = |site: &Self| (site.calls.len(), site.arrived.borrow().len());
        let mut quiet_rounds = 0;
        while quiet_rounds < 3 {
            let before = progress(self);
            while let Some(Some(call)) = self.calls.next().now_or_never() {
                self.replies.extend(call);
            }
            at_once(self.layer.locks().store().flush()).unwrap();
            quiet_rounds = if progress(self) == before { quiet_rounds + 1 } else { 0 };
        }
    }
}

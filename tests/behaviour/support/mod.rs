//! Requests, replies and a small API, to put Layers around.

pub(crate) mod in_flight;
pub(crate) mod slow_auth;
mod store;

use std::{
    convert::Infallible,
    fmt::Debug,
    future::{Ready, ready},
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, response::Parts};
use http_body::Body;
use http_body_util::{BodyExt, Full};
use tower::{Layer, Service, ServiceExt};
use tower_quota::{
    ClientIp, Key, Limit, Limiter, LockoutBuilder, LockoutLayer, ManualClock, RateLimitBuilder,
    RateLimitLayer, SlidingWindow, service::RateLimitService,
};

pub(crate) use self::store::*;

pub(crate) const MILLISECOND: Duration = Duration::from_millis(1);
pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const MINUTE: Duration = Duration::from_mins(1);
pub(crate) const HOUR: Duration = Duration::from_hours(1);
pub(crate) const DAY: Duration = Duration::from_hours(24);

/// The largest count or balance.
pub(crate) const MAX_COUNT: u64 = 999_999_999_999_999;

/// The Unix second at which a manual clock starts.
pub(crate) const START: u64 = 1_767_225_600;

pub(crate) type Req = Request<Full<Bytes>>;

pub(crate) fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// `GET /` from 192.0.2.1, with no key.
pub(crate) fn request() -> Req {
    Req::default().peer("192.0.2.1")
}

pub(crate) fn keyed(key: impl AsRef<[u8]>) -> Req {
    request().header("x-api-key", key)
}

pub(crate) trait Edit {
    fn header(self, name: &str, value: impl AsRef<[u8]>) -> Self;
    fn peer(self, ip: &str) -> Self;
    /// Takes a line such as `GET /path`.
    fn to(self, line: &str) -> Self;
    fn extension(self, value: impl Clone + Send + Sync + 'static) -> Self;
}

impl Edit for Req {
    fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        let value = HeaderValue::from_bytes(value.as_ref()).unwrap();
        self.headers_mut().append(HeaderName::try_from(name).unwrap(), value);
        self
    }

    fn peer(self, address: &str) -> Self {
        self.extension(SocketAddr::new(ip(address), 4_100))
    }

    fn to(mut self, line: &str) -> Self {
        let (method, uri) = line.split_once(' ').unwrap();
        *self.method_mut() = method.parse().unwrap();
        *self.uri_mut() = uri.parse().unwrap();
        self
    }

    fn extension(mut self, value: impl Clone + Send + Sync + 'static) -> Self {
        self.extensions_mut().insert(value);
        self
    }
}

/// Answers 200, except: 401 to a key that starts with `wrong`, unless the path is `/public`;
/// and the status in `x-status`, if there is one.
#[derive(Clone, Default)]
pub(crate) struct Api {
    calls: Arc<AtomicUsize>,
}

impl Api {
    pub(crate) fn calls(&self) -> usize {
        self.calls.load(SeqCst)
    }

    pub(crate) fn answer<B>(&self, request: &Request<B>) -> Response<Full<Bytes>> {
        self.calls.fetch_add(1, SeqCst);
        let header = |name| request.headers().get(name).map_or(&[][..], HeaderValue::as_bytes);
        let is_wrong =
            header("x-api-key").starts_with(b"wrong") && request.uri().path() != "/public";
        let usual: &[u8] = if is_wrong { b"401" } else { b"200" };
        let status = Some(header("x-status")).filter(|status| !status.is_empty()).unwrap_or(usual);
        Response::builder().status(status).body(Full::from("hello")).unwrap()
    }
}

impl<B> Service<Request<B>> for Api {
    type Response = Response<Full<Bytes>>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        ready(Ok(self.answer(&request)))
    }
}

/// A response, read to its end.
#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) head: Parts,
    pub(crate) body: Bytes,
    pub(crate) trailers: Option<HeaderMap>,
}

impl Reply {
    pub(crate) async fn read<B: Body<Error: Debug>>(response: Response<B>) -> Self {
        let (head, body) = response.into_parts();
        let body = body.collect().await.unwrap();
        let trailers = body.trailers().cloned();
        Self { status: head.status.as_u16(), head, body: body.to_bytes(), trailers }
    }

    /// Panics if the header has more than one line.
    #[track_caller]
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        assert!(self.head.headers.get_all(name).iter().count() <= 1, "{name} is repeated");
        self.head.headers.get(name).map(|value| value.to_str().unwrap())
    }

    #[track_caller]
    pub(crate) fn number(&self, name: &str) -> Option<u64> {
        self.header(name).map(|value| value.parse().unwrap())
    }

    pub(crate) fn retry_after(&self) -> Option<u64> {
        self.number("retry-after")
    }

    pub(crate) fn remaining(&self) -> Option<u64> {
        self.number("x-ratelimit-remaining")
    }

    /// The limit, remaining and reset headers, with the reset in seconds from the clock's start.
    pub(crate) fn trio(&self) -> Option<(u64, u64, u64)> {
        Some((
            self.number("x-ratelimit-limit")?,
            self.remaining()?,
            self.number("x-ratelimit-reset")? - START,
        ))
    }

    /// The status, and the problem document's code.
    pub(crate) fn refusal(&self) -> (u16, String) {
        (self.status, self.json()["code"].as_str().unwrap().into())
    }

    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

/// Calls a service that has no reason to wait.
pub(crate) trait Ask<B> {
    fn ask(&self, request: Req) -> Reply;

    fn status(&self, request: Req) -> u16 {
        self.ask(request).status
    }

    fn statuses<const N: usize>(&self, requests: [Req; N]) -> [u16; N] {
        requests.map(|request| self.status(request))
    }

    /// How many of `tries` copies of `request` get a 200.
    fn admits(&self, tries: usize, request: Req) -> usize {
        (0..tries).filter(|_| self.status(request.clone()) == 200).count()
    }
}

impl<S, B> Ask<B> for S
where
    S: Service<Req, Response = Response<B>, Error: Debug> + Clone,
    B: Body<Error: Debug>,
{
    fn ask(&self, request: Req) -> Reply {
        at_once(async { Reply::read(self.clone().oneshot(request).await.unwrap()).await })
    }
}

/// A Layer keyed by `x-api-key`, on `clock`.
pub(crate) fn limits(clock: &ManualClock, limit: impl Into<Limit>) -> RateLimitBuilder {
    RateLimitLayer::builder(Key::header("x-api-key")).limit(limit).clock(clock).in_store()
}

pub(crate) fn limited(builder: RateLimitBuilder) -> RateLimitService<Api> {
    builder.build().unwrap().layer(Api::default())
}

/// One request for each value of `key`, on a clock that never moves.
pub(crate) fn once_for(key: Key) -> RateLimitBuilder {
    RateLimitLayer::builder(key)
        .limit(SlidingWindow::new(1, HOUR))
        .clock(&ManualClock::new())
        .in_store()
}

pub(crate) fn limiter(clock: &ManualClock, limit: impl Into<Limit>) -> Limiter {
    Limiter::builder().limit(limit).clock(clock).in_store().build().unwrap()
}

/// How many of `tries` checks of `key` pass.
pub(crate) fn passes(limiter: &Limiter, key: &str, tries: usize) -> usize {
    (0..tries).filter(|_| at_once(limiter.check(key)).is_ok()).count()
}

pub(crate) fn lockout(clock: &ManualClock, failures: u64) -> LockoutBuilder {
    LockoutLayer::builder(ClientIp::peer()).failures(failures, MINUTE).clock(clock).in_store()
}

/// What `key` has used of each of the plan's limits.
pub(crate) fn used(limiter: &Limiter, key: &str) -> Vec<u64> {
    at_once(limiter.usage(key)).unwrap().iter().map(|allowance| allowance.used()).collect()
}

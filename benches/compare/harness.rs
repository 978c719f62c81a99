//! Times contenders in turn, round after round, so that noise falls on all of them alike.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    hint::black_box,
    net::{Ipv4Addr, SocketAddr},
    pin::pin,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use axum::{body::Body, extract::ConnectInfo};
use http::{HeaderName, HeaderValue, Request, Response, StatusCode, header};
use tower::Service;

pub(crate) const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

const ORDINARY_HEADERS: [(HeaderName, &str); 4] = [
    (header::HOST, "api.example.com"),
    (header::USER_AGENT, "sdk/1.0"),
    (header::ACCEPT, "application/json"),
    (header::ACCEPT_ENCODING, "gzip"),
];

const ROUNDS: usize = 21;
/// Requests are made outside the timing, few enough at a time to stay in the cache.
const BATCH: usize = 100;
const CALLS_PER_ROUND: usize = 20_000;

/// How a call is timed. The compiler removes different copies in each way, so a row reports the worse.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Way {
    /// Requests with five headers are made beforehand, and the service behind the Layer is [`Bare`].
    Prepared,
    /// A request with one header is made in the timed loop, and the service is a [`handler`].
    Inline,
}

/// The callers of one workload. They call in a random order that is the same for every contender.
#[derive(Clone)]
pub(crate) struct Callers {
    pub(crate) way: Way,
    count: u32,
    key_len: usize,
    seed: u64,
    is_grpc: bool,
    /// Adds whatever else a caller's requests have.
    dress: fn(&mut Request<Body>, u32),
}

impl Callers {
    pub(crate) fn new(way: Way) -> Self {
        Self { way, count: 10_000, key_len: 40, seed: 1, is_grpc: false, dress: |_, _| {} }
    }

    pub(crate) fn sized(&self, count: u32, key_len: usize) -> Self {
        Self { count, key_len, ..self.clone() }
    }

    pub(crate) fn dressed(&self, dress: fn(&mut Request<Body>, u32)) -> Self {
        Self { dress, ..self.clone() }
    }

    pub(crate) fn of_grpc(&self) -> Self {
        Self { is_grpc: true, ..self.clone() }
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = String> {
        (0..self.count).map(|caller| self.key(caller))
    }

    fn next(&mut self) -> u32 {
        self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (((self.seed >> 32) * u64::from(self.count)) >> 32) as u32
    }

    fn key(&self, caller: u32) -> String {
        "k".repeat(self.key_len - 8) + &format!("{:08x}", caller.wrapping_mul(2_654_435_761))
    }

    /// The value is cloned so that it is shared, as hyper's values are slices of its read buffer.
    fn key_header(&self, caller: u32) -> (HeaderValue, u32) {
        (HeaderValue::from_str(&self.key(caller)).unwrap().clone(), caller)
    }

    fn request(&self, (key, caller): (HeaderValue, u32)) -> Request<Body> {
        let mut request = Request::new(Body::empty());
        if self.way == Way::Prepared {
            for (name, value) in ORDINARY_HEADERS {
                request.headers_mut().insert(name, HeaderValue::from_static(value));
            }
        }
        request.headers_mut().insert(API_KEY, key);
        if self.is_grpc {
            let content_type = HeaderValue::from_static("application/grpc");
            request.headers_mut().insert(header::CONTENT_TYPE, content_type);
        }
        (self.dress)(&mut request, caller);
        request
    }
}

/// Gives each caller an address of its own.
pub(crate) fn add_peer(request: &mut Request<Body>, caller: u32) {
    let peer = SocketAddr::from((Ipv4Addr::from_bits(0x0b00_0000 + caller), 4_100));
    request.extensions_mut().insert(ConnectInfo(peer));
}

/// A service as users write them, whose response has a header.
pub(crate) fn handler()
-> impl Service<Request<Body>, Response = Response<Body>, Error = Infallible> + Clone {
    tower::service_fn(async |request: Request<Body>| {
        drop(black_box(request));
        let mut response = Response::new(Body::empty());
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        Ok(response)
    })
}

/// The least that a service can do.
#[derive(Clone)]
pub(crate) struct Bare;

impl Service<Request<Body>> for Bare {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Ready<Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        drop(black_box(request));
        ready(Ok(black_box(Response::new(Body::empty()))))
    }
}

/// What a row says that every response is. Each one is checked.
#[derive(Clone, Copy)]
pub(crate) struct Expect {
    pub(crate) status: StatusCode,
    pub(crate) headers: usize,
    /// Whether the request reaches the service.
    pub(crate) is_served: bool,
}

/// Makes so many calls, and says how long they took.
pub(crate) struct Contender(Box<dyn FnMut(usize) -> Duration>);

impl Contender {
    pub(crate) fn new(time_calls: impl FnMut(usize) -> Duration + 'static) -> Self {
        Self(Box::new(time_calls))
    }

    /// Keeps `resource` for as long as the contender lives.
    #[cfg(feature = "persist")]
    pub(crate) fn keeping(self, resource: impl Sized + 'static) -> Self {
        let mut both = (self, resource);
        Self::new(move |calls| {
            let (contender, _) = &mut *black_box(&mut both);
            contender.0(calls)
        })
    }

    pub(crate) fn service<S, B>(mut service: S, callers: &Callers, expect: Expect) -> Self
    where
        S: Service<Request<Body>, Response = Response<B>, Error = Infallible> + 'static,
    {
        let mut cx = Context::from_waker(Waker::noop());
        let mut call = move |request| {
            assert!(service.poll_ready(&mut cx).is_ready());
            let Ok(response) = at_once(service.call(request));
            let response = black_box(&response);
            (response.status(), response.headers().len())
        };
        // Every key is known, and any allowance of one is spent, before timing starts.
        let prepare = |callers: &Callers, caller| callers.request(callers.key_header(caller));
        (0..callers.count).for_each(|caller| _ = call(prepare(callers, caller)));
        let mut check = move |request| assert_eq!(call(request), (expect.status, expect.headers));
        match callers.way {
            Way::Prepared => Self::in_batches(callers, prepare, move |batch| {
                batch.drain(..).for_each(&mut check)
            }),
            Way::Inline => {
                let own = callers.clone();
                Self::in_batches(callers, Callers::key_header, move |batch| {
                    batch.drain(..).for_each(|key| check(own.request(key)));
                })
            }
        }
    }

    /// `check` says whether a key was admitted, and it must always be.
    pub(crate) fn handle(callers: &Callers, check: impl Fn(&String) -> bool + 'static) -> Self {
        assert!(callers.keys().all(|key| check(&key)));
        Self::in_batches(callers, Callers::key, move |batch| assert!(batch.iter().all(&check)))
    }

    /// Only `run` is timed.
    fn in_batches<T: 'static>(
        callers: &Callers,
        make: fn(&Callers, u32) -> T,
        mut run: impl FnMut(&mut Vec<T>) + 'static,
    ) -> Self {
        let mut callers = callers.clone();
        let mut batch = Vec::with_capacity(BATCH);
        Self(Box::new(move |calls| {
            let mut total = Duration::ZERO;
            for _ in 0..calls / BATCH {
                batch.clear();
                for _ in 0..BATCH {
                    let caller = callers.next();
                    batch.push(make(&callers, caller));
                }
                let start = Instant::now();
                run(&mut batch);
                total += start.elapsed();
            }
            total
        }))
    }
}

#[inline]
pub(crate) fn at_once<F: Future>(future: F) -> F::Output {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("nothing here should wait"),
    }
}

/// The time, in nanoseconds a call, that each contender adds to `baseline`.
///
/// Other work on the machine only ever adds time, so each is taken from its quicker rounds.
pub(crate) fn added_times(baseline: Option<Contender>, contenders: Vec<Contender>) -> Vec<f64> {
    let has_baseline = baseline.is_some();
    let mut all: Vec<_> =
        baseline.into_iter().chain(contenders).map(|it| (it, Vec::new())).collect();
    for _ in 0..ROUNDS {
        for (contender, samples) in &mut all {
            // The first half refills the caches that the other contenders emptied.
            contender.0(CALLS_PER_ROUND);
            samples.push(contender.0(CALLS_PER_ROUND).as_nanos() as f64 / CALLS_PER_ROUND as f64);
        }
    }
    let mut times = all.into_iter().map(|(_, mut samples)| {
        samples.sort_by(f64::total_cmp);
        samples[ROUNDS / 5]
    });
    let bare = has_baseline.then(|| times.next()).flatten().unwrap_or(0.0);
    times.map(|time| time - bare).collect()
}

//! Plans, routes, meters, caps and the file. No peer has these, so some rows compare two of ours.

use std::{convert::Infallible, future::ready};

use axum::body::Body;
use http::{Request, Response};
use tower::Layer;
use tower_quota::{
    Concurrency, Credits, FixedWindow, Headers, Key, Limit, Limiter, MemoryStore, Meter, Plan,
    Policy, RateLimitBuilder, RateLimitLayer, TokenBucket, UsageCap,
};

use crate::{
    HOUR, PLENTY, Row, admitted, alone, bare, baseline,
    harness::{API_KEY, Callers, Contender, at_once},
    hosts::Host,
    our_bucket, our_window, ours, two_of_rate_net,
};

/// What auth leaves in a request.
#[derive(Clone)]
struct Account {
    id: u64,
    plan: &'static str,
    model: &'static str,
}

fn signed_in(callers: &Callers) -> Callers {
    callers.dressed(|request, caller| {
        let (plan, model) =
            [("free", "small"), ("pro", "large"), ("team", "large")][caller as usize % 3];
        request.extensions_mut().insert(Account { id: 7_000_000 + u64::from(caller), plan, model });
    })
}

fn by_account() -> RateLimitBuilder {
    RateLimitLayer::builder(Key::extension(|account: &Account| account.id.into()))
        .store(MemoryStore::new())
}

fn builder() -> RateLimitBuilder {
    RateLimitLayer::builder(Key::header(API_KEY)).headers(Headers::none()).store(MemoryStore::new())
}

pub(crate) fn fixed_window() -> FixedWindow {
    FixedWindow::new(PLENTY.into(), HOUR)
}

pub(crate) fn cap() -> UsageCap {
    UsageCap::monthly(PLENTY.into())
}

pub(crate) fn one_limit(limit: impl Into<Limit>, callers: &Callers) -> Row {
    alone(builder().limit(limit).build().unwrap(), callers, 0)
}

/// The setup that the manual advises: a window and a bucket in each plan, and these `more`.
fn advised_layer(more: &[Limit]) -> RateLimitLayer {
    let plan = || {
        more.iter().cloned().fold(Plan::new().limit(our_window()).limit(our_bucket()), Plan::limit)
    };
    let policy = || {
        ["free", "pro", "team"]
            .into_iter()
            .fold(Policy::new(plan()), |it, name| it.plan(name, plan()))
    };
    let builder = by_account().plan_by(|request| Some(request.extensions().get::<Account>()?.plan));
    let layer = builder.policy(policy()).build().unwrap();
    layer.limiter().replace(policy()).unwrap();
    layer
}

pub(crate) fn advised(callers: &Callers, host: Host) -> Row {
    let callers = &signed_in(callers);
    Row {
        baseline: baseline(callers, host),
        ours: ours(advised_layer(&[]), callers, host, 3),
        peers: vec![two_of_rate_net(callers, host)],
    }
}

pub(crate) fn advised_with_more(callers: &Callers, host: Host) -> Row {
    let (callers, more) = (&signed_in(callers), [cap().into(), Concurrency::new(50).into()]);
    Row {
        baseline: baseline(callers, host),
        ours: ours(advised_layer(&more), callers, host, 3),
        peers: vec![("without them", ours(advised_layer(&[]), callers, host, 3))],
    }
}

fn three_buckets(vary: [fn(TokenBucket) -> TokenBucket; 3]) -> impl Iterator<Item = Limit> {
    let bucket = |name| TokenBucket::new(PLENTY.into(), HOUR).name(name);
    vary.into_iter().zip(["a", "b", "c"]).map(move |(vary, name)| vary(bucket(name)).into())
}

fn scoped_buckets() -> impl Iterator<Item = Limit> {
    three_buckets([
        |it| it.each("model"),
        |it| it.each("model").each("key"),
        |it| it.each("model").unit("tokens"),
    ])
}

/// The difference from the plain buckets is the price of two scopes and a unit.
pub(crate) fn scopes(callers: &Callers, host: Host) -> Row {
    let callers = &signed_in(callers);
    let scoped = by_account()
        .scope("model", Key::extension(|account: &Account| account.model.into()))
        .scope("key", Key::header(API_KEY))
        .unit("tokens", |request| request.headers().len() as u64);
    let scoped = scoped_buckets().fold(scoped, RateLimitBuilder::limit);
    let plain = three_buckets([|it| it; 3]).fold(by_account(), RateLimitBuilder::limit);
    let [scoped, plain] = [scoped, plain]
        .map(|it| ours(it.headers(Headers::none()).build().unwrap(), callers, host, 0));
    Row {
        baseline: baseline(callers, host),
        ours: scoped,
        peers: vec![("three plain buckets", plain)],
    }
}

pub(crate) fn scoped_handle(callers: &Callers) -> Row {
    let limiter =
        scoped_buckets().fold(Limiter::builder(), |it, limit| it.limit(limit)).build().unwrap();
    let ours = Contender::handle(callers, move |key| {
        at_once(limiter.scope("model", "large").scope("key", 7).cost("tokens", 9).check(key))
            .is_ok()
    });
    Row { baseline: None, ours, peers: vec![] }
}

/// The included usage is spent at once, so the credits pay.
pub(crate) fn overage(callers: &Callers, host: Host) -> Row {
    let layer = builder().limit(UsageCap::monthly(1).then(Credits::new())).build().unwrap();
    fund(&layer, callers);
    Row::alone(ours(layer, callers, host, 0), callers, host)
}

pub(crate) fn counted(callers: &Callers, host: Host) -> Row {
    let layer = builder()
        .limit(our_bucket())
        .count_by(|request, _| Some(PLENTY as u64 + request.headers().len() as u64));
    Row::alone(ours(layer.build().unwrap(), callers, host, 0), callers, host)
}

fn fund(layer: &RateLimitLayer, callers: &Callers) {
    for key in callers.keys() {
        at_once(layer.limiter().top_up(key, "first", PLENTY.into())).unwrap();
    }
}

pub(crate) fn credits(callers: &Callers) -> Row {
    let layer = builder().limit(Credits::new()).build().unwrap();
    fund(&layer, callers);
    alone(layer, callers, 0)
}

pub(crate) fn metered(callers: &Callers) -> Row {
    let handler = tower::service_fn(|request: Request<Body>| {
        let meter = Meter::of(request.extensions());
        at_once(meter.reserve(100)).unwrap();
        meter.add(40);
        drop(request);
        ready(Ok::<_, Infallible>(Response::new(Body::empty())))
    });
    let service = builder().limit(cap().metered()).build().unwrap().layer(handler);
    Row {
        baseline: bare(callers),
        ours: Contender::service(service, callers, admitted(0)),
        peers: vec![],
    }
}

/// Each caller keeps to one route, so both sides hold the same number of keys.
pub(crate) fn routes(callers: &Callers) -> Row {
    fn path(route: u32, id: &str) -> String {
        format!("/v2/resource{route}/{id}/{}", ["items", "likes", "members"][route as usize % 3])
    }
    fn contender<const ROUTES: u32>(callers: &Callers) -> Contender {
        let plan = (0..ROUTES).fold(Plan::new(), |plan, route| {
            plan.route(format!("GET {}", path(route, "{id}")), fixed_window())
        });
        let layer = builder().policy(Policy::new(plan)).build().unwrap();
        let callers = callers.dressed(|request, caller| {
            *request.uri_mut() = path(caller % ROUTES, "12345").parse().unwrap()
        });
        let contender = ours(layer.clone(), &callers, Host::Bare, 0);
        assert_eq!(
            layer.limiter().store().stats().keys,
            callers.keys().count(),
            "every request matches a route"
        );
        contender
    }
    let dressed = callers
        .dressed(|request, caller| *request.uri_mut() = path(caller, "12345").parse().unwrap());
    Row {
        baseline: baseline(&dressed, Host::Bare),
        ours: contender::<500>(callers),
        peers: vec![("5 routes", contender::<5>(callers))],
    }
}

#[cfg(feature = "persist")]
pub(crate) mod file {
    use std::time::Instant;

    use tower_quota::{FileStore, Store};

    use super::*;

    /// The folder must outlive the store.
    fn store() -> (Store, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        (FileStore::open(folder.path().join("usage.db")).unwrap().into(), folder)
    }

    fn limiter(limit: impl Into<Limit>, store: impl Into<Store>) -> Limiter {
        Limiter::builder().limit(limit).name("bench").store(store).build().unwrap()
    }

    pub(crate) fn layer(callers: &Callers) -> Row {
        let (store, folder) = store();
        let layers = [builder().name("bench").store(store), builder()];
        let [on_file, in_memory] =
            layers.map(|it| ours(it.limit(cap()).build().unwrap(), callers, Host::Bare, 0));
        Row {
            baseline: baseline(callers, Host::Bare),
            ours: on_file.keeping(folder),
            peers: vec![("in memory", in_memory)],
        }
    }

    pub(crate) fn handle(callers: &Callers) -> Row {
        let (store, folder) = store();
        let checking = |limiter: Limiter| {
            Contender::handle(callers, move |key| at_once(limiter.check(key)).is_ok())
        };
        Row {
            baseline: None,
            ours: checking(limiter(cap(), store)).keeping(folder),
            peers: vec![("in memory", checking(limiter(cap(), MemoryStore::new())))],
        }
    }

    /// One at a time, so that each waits for its own write.
    pub(crate) fn top_up() -> Row {
        let (store, folder) = store();
        let (limiter, mut id) = (limiter(Credits::new(), store), 0);
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let ours = Contender::new(move |calls| {
            id += 1;
            let start = Instant::now();
            assert!(runtime.block_on(limiter.top_up("key", &id.to_string(), 1)).unwrap().is_new);
            start.elapsed() * calls as u32
        });
        Row { baseline: None, ours: ours.keeping(folder), peers: vec![] }
    }

    /// The time for each of 100,000 keys to be charged and then reach the disk.
    pub(crate) fn write() -> Row {
        const KEYS: u32 = 100_000;
        let (store, folder) = store();
        let limiter = limiter(cap(), store);
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let ours = Contender::new(move |calls| {
            let start = Instant::now();
            (0..KEYS).for_each(|key| _ = at_once(limiter.check(key)).unwrap());
            runtime.block_on(limiter.store().flush()).unwrap();
            start.elapsed() * calls as u32 / KEYS
        });
        Row { baseline: None, ours: ours.keeping(folder), peers: vec![] }
    }
}

//! Plans, routes, meters, caps and the file. No peer has these, so some rows compare two of ours.

use std::{convert::Infallible, future::ready};

use axum::body::Body;
use http::{Request, Response};
use tower::Layer;
use tower_quota::{
    Credits, FixedWindow, Headers, Key, Limit, MemoryStore, Meter, Plan, Policy, RateLimitBuilder,
    RateLimitLayer, UsageCap,
};

use crate::{
    HOUR, PLENTY, Row, admitted, alone, bare,
    harness::{API_KEY, Bare, Callers, Contender, at_once},
    our_bucket,
};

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

pub(crate) fn cost(callers: &Callers) -> Row {
    alone(
        builder()
            .limit(our_bucket())
            .cost_by(|request| request.headers().len() as u64)
            .build()
            .unwrap(),
        callers,
        0,
    )
}

/// Three limits, in two scopes and two units, as the manual sets them up.
pub(crate) fn scopes(callers: &Callers) -> Row {
    let bucket = || tower_quota::TokenBucket::new(PLENTY.into(), HOUR);
    let layer = builder()
        .scope("host", Key::header("host"))
        .scope("agent", Key::header("user-agent"))
        .unit("tokens", |request| request.headers().len() as u64)
        .limit(bucket().each("host"))
        .limit(bucket().each("host").each("agent"))
        .limit(bucket().each("host").unit("tokens"));
    alone(layer.build().unwrap(), callers, 0)
}

pub(crate) fn credits(callers: &Callers) -> Row {
    let layer = builder().limit(Credits::new()).build().unwrap();
    for key in callers.keys() {
        at_once(layer.limiter().top_up(key, "first", PLENTY.into())).unwrap();
    }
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

pub(crate) fn plans(callers: &Callers) -> Row {
    let plan = || Plan::new().limit(our_bucket());
    let policy =
        (0..100).fold(Policy::new(plan()), |policy, n| policy.plan(format!("plan-{n}"), plan()));
    alone(builder().policy(policy).plan_by(|_| Some("plan-42")).build().unwrap(), callers, 0)
}

pub(crate) fn replaced(callers: &Callers) -> Row {
    let layer = builder().limit(our_bucket()).build().unwrap();
    layer.limiter().replace(Policy::new(Plan::new().limit(our_bucket()))).unwrap();
    alone(layer, callers, 0)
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
        let contender = Contender::service(layer.layer(Bare), &callers, admitted(0));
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
        baseline: bare(&dressed),
        ours: contender::<500>(callers),
        peers: vec![("5 routes", contender::<5>(callers))],
    }
}

#[cfg(feature = "persist")]
pub(crate) mod file {
    use std::time::Instant;

    use tower_quota::{FileStore, Limiter, Store};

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
        let service =
            builder().limit(cap()).name("bench").store(store).build().unwrap().layer(Bare);
        let in_memory = builder().limit(cap()).build().unwrap().layer(Bare);
        Row {
            baseline: bare(callers),
            ours: Contender::service(service, callers, admitted(0)).keeping(folder),
            peers: vec![("in memory", Contender::service(in_memory, callers, admitted(0)))],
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

//! The time that each limiter adds to a request, side by side.
//!
//! `cargo bench --all-features` runs every row, and `-- window` after it runs those with that word in their name.
//! `^` and `$` match the start and end of a name.

mod harness;
mod operating;
mod paid;
mod peers;
mod stress;

use std::{env, num::NonZeroU32, time::Duration};

use axum::{Router, body::Body, routing::any};
use http::{HeaderValue, Request, StatusCode, header::CONTENT_TYPE};
use rate_net::Algorithm;
use tower::Layer;
use tower_quota::{
    ClientIp, Concurrency, Headers, Key, Limit, Limiter, LockoutLayer, RateLimitLayer,
    RequestIdLayer, SlidingWindow, TokenBucket,
};

use crate::{
    harness::{API_KEY, Bare, Callers, Contender, Expect, added_times, at_once},
    peers::{ByAddress, ByHeader, rate_net, tower_governor, tower_governor_with_headers},
};

const HOUR: Duration = Duration::from_secs(3_600);
/// More than any key is sent in a row.
const PLENTY: u32 = 10_000_000;
/// The same for 10,000 keys, since an exact log is sized by its limit.
const ENOUGH: u32 = 10_000;

/// What to subtract, ours, and the peers by name.
struct Row {
    baseline: Option<Contender>,
    ours: Contender,
    peers: Vec<(&'static str, Contender)>,
}

fn main() {
    let callers = &Callers::new(10_000, 40);
    let rows: &[(&str, &dyn Fn() -> Row)] = &[
        ("Bucket, no headers", &|| bucket(callers)),
        ("Window, no headers", &|| window(callers)),
        ("Bucket, headers", &|| bucket_with_headers(callers)),
        ("Window and bucket, headers", &|| window_and_bucket(callers)),
        ("Refusal, ours with its JSON body", &|| refusal(callers)),
        ("Lockout, honest caller", &|| lockout(callers)),
        ("Handle's check", &|| handle(callers)),
        ("Handle, two threads", &|| stress::two_threads(callers)),
        ("Handle, two threads on one key", &|| stress::two_threads(&Callers::new(1, 40))),
        ("Bucket in an axum Router", &|| in_axum(callers)),
        ("Bucket around tonic's routes", &|| in_tonic(callers)),
        ("Bucket, 1 key", &|| bucket(&Callers::new(1, 40))),
        ("Bucket, 1,000,000 keys", &|| bucket(&Callers::new(1_000_000, 40))),
        ("Bucket, keys of 8 bytes", &|| bucket(&Callers::new(10_000, 8))),
        ("Bucket, keys of 1 KiB", &|| bucket(&Callers::new(10_000, 1_024))),
        ("Bucket, IETF headers", &|| alone(limits([our_bucket()], Headers::ietf()), callers, 2)),
        ("Request id", &|| alone(RequestIdLayer::new(), callers, 1)),
        ("Handle, full window of 100, sliding", &|| stress::sliding(100)),
        ("Handle, full window of 10,000, sliding", &|| stress::sliding(10_000)),
        ("Handle, full window of 1,000,000, sliding", &|| stress::sliding(1_000_000)),
        ("Handle, full window of 1,000,000, refusing half of it", &|| {
            stress::weighted_refusal(1_000_000)
        }),
        ("Handle, full window of 1,000,000, all expiring", &|| stress::all_expiring(1_000_000)),
        ("Handle, new keys into a full store", &|| stress::flood()),
        ("Fixed window", &|| paid::one_limit(paid::fixed_window(), callers)),
        ("Fixed window, in shadow mode", &|| {
            paid::one_limit(paid::fixed_window().shadow(), callers)
        }),
        ("Concurrency", &|| paid::one_limit(Concurrency::new(50), callers)),
        ("Monthly cap", &|| paid::one_limit(paid::cap(), callers)),
        ("Monthly cap, metered: reserve, add and settle", &|| paid::metered(callers)),
        ("Credits", &|| paid::credits(callers)),
        ("Bucket, cost from the request", &|| paid::cost(callers)),
        ("Bucket, one of 100 plans", &|| paid::plans(callers)),
        ("Bucket, after the policy is replaced", &|| paid::replaced(callers)),
        ("Fixed window, one of 500 routes", &|| paid::routes(callers)),
        ("Bucket, 100,000 overrides for others", &|| operating::overrides(callers, false)),
        ("Bucket, 100,000 overrides and one's own", &|| operating::overrides(callers, true)),
        #[cfg(feature = "serde")]
        ("Loading TOML, for each of 100,000 overrides", &operating::loading),
        #[cfg(feature = "metrics")]
        ("Metrics: bucket", &|| operating::metrics(|| bucket(callers))),
        #[cfg(feature = "metrics")]
        ("Metrics: lockout", &|| operating::metrics(|| lockout(callers))),
        #[cfg(feature = "metrics")]
        ("Metrics: two threads", &|| operating::metrics(|| stress::two_threads(callers))),
        #[cfg(feature = "client")]
        ("Client", &|| operating::client(callers, None)),
        #[cfg(feature = "client")]
        ("Client, with a pace that is not reached", &|| operating::client(callers, Some(u64::MAX))),
        #[cfg(feature = "persist")]
        ("File: monthly cap", &|| paid::file::layer(callers)),
        #[cfg(feature = "persist")]
        ("File: handle's check of a monthly cap", &|| paid::file::handle(callers)),
        #[cfg(feature = "persist")]
        ("File: charging and writing each of 100,000 keys", &|| paid::file::write()),
        #[cfg(feature = "persist")]
        ("File: a lone top-up, until it is on the disk", &|| paid::file::top_up()),
    ];
    let filter =
        env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default().to_lowercase();

    println!("| Work | tower-quota | Peer | Peer's time ÷ ours |\n|---|---|---|---|");
    for (name, row) in
        rows.iter().filter(|(name, _)| format!("^{}$", name.to_lowercase()).contains(&filter))
    {
        let Row { baseline, ours, peers } = row();
        let (names, peers): (Vec<_>, Vec<_>) = peers.into_iter().unzip();
        let times = added_times(baseline, &mut [ours].into_iter().chain(peers).collect::<Vec<_>>());
        if names.is_empty() {
            println!("| {name} | {:.0} ns | | |", times[0]);
        }
        for (peer, time) in names.iter().zip(&times[1..]) {
            println!(
                "| {name} | {:.0} ns | {peer} {time:.0} ns | {:.2} |",
                times[0],
                time / times[0]
            );
        }
    }
}

fn admitted(headers: usize) -> Expect {
    Expect { status: StatusCode::OK, headers }
}

fn bare(callers: &Callers) -> Option<Contender> {
    Some(Contender::service(Bare, callers, admitted(0)))
}

fn our_bucket() -> Limit {
    TokenBucket::new(PLENTY.into(), HOUR).into()
}

fn our_window() -> Limit {
    SlidingWindow::new(ENOUGH.into(), HOUR).into()
}

fn limits<const N: usize>(limits: [Limit; N], headers: Headers) -> RateLimitLayer {
    let builder = RateLimitLayer::builder(Key::header(API_KEY)).headers(headers);
    limits.into_iter().fold(builder, |builder, limit| builder.limit(limit)).build().unwrap()
}

/// `$layer` around the bare service.
macro_rules! around_bare {
    ($layer:expr, $callers:expr, $expect:expr) => {
        Contender::service($layer.layer(Bare), $callers, $expect)
    };
}

fn alone<L, B>(layer: L, callers: &Callers, headers: usize) -> Row
where
    L: Layer<Bare, Service: 'static>,
    L::Service: tower::Service<
            Request<Body>,
            Response = http::Response<B>,
            Error = std::convert::Infallible,
        >,
{
    Row {
        baseline: bare(callers),
        ours: around_bare!(layer, callers, admitted(headers)),
        peers: vec![],
    }
}

fn bucket(callers: &Callers) -> Row {
    let governor = tower_governor(ByHeader, PLENTY, HOUR);
    let rate_net = rate_net(Algorithm::TokenBucket, PLENTY, HOUR);
    let peers = vec![
        ("tower_governor", around_bare!(governor, callers, admitted(0))),
        ("rate-net", around_bare!(rate_net, callers, admitted(0))),
    ];
    Row { peers, ..alone(limits([our_bucket()], Headers::none()), callers, 0) }
}

fn window(callers: &Callers) -> Row {
    let log = rate_net(Algorithm::SlidingWindowLog, ENOUGH, HOUR);
    let peers = vec![("rate-net's log", around_bare!(log, callers, admitted(0)))];
    Row { peers, ..alone(limits([our_window()], Headers::none()), callers, 0) }
}

fn bucket_with_headers(callers: &Callers) -> Row {
    let governor = tower_governor_with_headers(PLENTY, HOUR);
    let rate_net = rate_net(Algorithm::TokenBucket, PLENTY, HOUR).with_headers_on_success(true);
    let peers = vec![
        ("tower_governor (two headers)", around_bare!(governor, callers, admitted(2))),
        ("rate-net", around_bare!(rate_net, callers, admitted(3))),
    ];
    Row { peers, ..alone(limits([our_bucket()], Headers::default()), callers, 3) }
}

fn window_and_bucket(callers: &Callers) -> Row {
    let log = rate_net(Algorithm::SlidingWindowLog, ENOUGH, HOUR).with_headers_on_success(true);
    let bucket = rate_net(Algorithm::TokenBucket, PLENTY, HOUR).with_headers_on_success(true);
    let peers = vec![("two rate-net Layers", around_bare!((log, bucket), callers, admitted(3)))];
    Row { peers, ..alone(limits([our_window(), our_bucket()], Headers::default()), callers, 3) }
}

fn refusal(callers: &Callers) -> Row {
    let refused = |headers| Expect { status: StatusCode::TOO_MANY_REQUESTS, headers };
    let ours = limits([TokenBucket::new(1, HOUR).into()], Headers::default());
    let rate_net = rate_net(Algorithm::TokenBucket, 1, HOUR);
    Row {
        baseline: bare(callers),
        ours: around_bare!(ours, callers, refused(5)),
        peers: vec![("rate-net (no body)", around_bare!(rate_net, callers, refused(4)))],
    }
}

fn lockout(callers: &Callers) -> Row {
    let governor = tower_governor(ByAddress, PLENTY, HOUR);
    let peers = vec![("tower_governor by address", around_bare!(governor, callers, admitted(0)))];
    Row { peers, ..alone(LockoutLayer::builder(ClientIp::peer()).build().unwrap(), callers, 0) }
}

fn handle(callers: &Callers) -> Row {
    let ours = Limiter::builder().limit(our_bucket()).build().unwrap();
    let governor =
        governor::RateLimiter::keyed(governor::Quota::per_hour(NonZeroU32::new(PLENTY).unwrap()));
    Row {
        baseline: None,
        ours: Contender::handle(callers, move |key| at_once(ours.check(key)).is_ok()),
        peers: vec![(
            "governor",
            Contender::handle(callers, move |key| governor.check_key(key).is_ok()),
        )],
    }
}

fn in_axum(callers: &Callers) -> Row {
    let router = || Router::<()>::new().route("/", any(async || ()));
    // This builds the stack once, as `into_make_service` does. axum adds `Content-Length`.
    let contender =
        |router: Router| Contender::service(router.with_state(()), callers, admitted(1));
    Row {
        baseline: Some(contender(router())),
        ours: contender(router().layer(limits([our_bucket()], Headers::none()))),
        peers: vec![
            ("tower_governor", contender(router().layer(tower_governor(ByHeader, PLENTY, HOUR)))),
            ("rate-net", contender(router().layer(rate_net(Algorithm::TokenBucket, PLENTY, HOUR)))),
        ],
    }
}

/// As tonic's server does, this clones the stack for each call. The routes are empty, and so
/// answer `UNIMPLEMENTED` with the least work of their own.
fn in_tonic(callers: &Callers) -> Row {
    let callers = &callers.dressed(|request, _| {
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    });
    macro_rules! around_routes {
        ($layer:expr) => {{
            let routes = tonic::service::Routes::default().prepare();
            let routes = tower::ServiceExt::<Request<Body>>::map_response(
                routes,
                |response: http::Response<_>| response.map(Body::new),
            );
            let stack = $layer.layer(routes);
            let service = tower::service_fn(move |request| {
                tower::ServiceExt::oneshot(stack.clone(), request)
            });
            Contender::service(service, callers, admitted(3))
        }};
    }
    Row {
        baseline: Some(around_routes!(tower::layer::util::Identity::new())),
        ours: around_routes!(limits([our_bucket()], Headers::none())),
        peers: vec![
            ("tower_governor", around_routes!(tower_governor(ByHeader, PLENTY, HOUR))),
            ("rate-net", around_routes!(rate_net(Algorithm::TokenBucket, PLENTY, HOUR))),
        ],
    }
}

//! The time that each limiter adds to a request, side by side.
//!
//! `cargo bench --all-features --bench compare` runs every row, and `-- window` after it runs those with that word in their name.
//! `^` and `$` match the start and end of a name.

mod floors;
mod harness;
mod hosts;
mod operating;
mod paid;
mod peers;
mod stress;

use std::{env, num::NonZeroU32, time::Duration};

use axum::body::Body;
use http::{HeaderValue, Request, StatusCode, header::CONTENT_TYPE};
use rate_net::Algorithm;
use tower::Layer;
use tower_quota::{
    ClientIp, Concurrency, Headers, Key, Limit, Limiter, LockoutLayer, MemoryStore, RateLimitLayer,
    RequestIdLayer, SlidingWindow, TokenBucket,
};

use crate::{
    harness::{API_KEY, Bare, Callers, Contender, Expect, added_times, at_once},
    hosts::Host,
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
        ("Bucket, no headers", &|| bucket(callers, Host::Bare)),
        ("Bucket, headers", &|| bucket_with_headers(callers, Host::Bare, ENOUGH)),
        ("Window, no headers", &|| window(callers, Host::Bare)),
        ("Window and bucket, headers", &|| window_and_bucket(callers, Host::Bare)),
        ("Refusal, ours with its JSON body", &|| refusal(callers, Host::Bare)),
        ("Lockout, honest caller", &|| lockout(callers, Host::Bare)),
        ("Handle's check", &|| handle(callers)),
        ("Handle, two threads", &|| stress::two_threads(callers)),
        ("Handle, two threads on one key", &|| stress::two_threads(&Callers::new(1, 40))),
        ("axum: bucket, no headers", &|| bucket(callers, Host::Axum)),
        ("axum: bucket, headers", &|| bucket_with_headers(callers, Host::Axum, ENOUGH)),
        ("axum: window, no headers", &|| window(callers, Host::Axum)),
        ("axum: window and bucket, headers", &|| window_and_bucket(callers, Host::Axum)),
        ("axum: refusal", &|| refusal(callers, Host::Axum)),
        ("axum: lockout", &|| lockout(callers, Host::Axum)),
        ("tonic: bucket, no headers", &|| bucket(callers, Host::Tonic)),
        ("tonic: bucket, headers", &|| bucket_with_headers(callers, Host::Tonic, ENOUGH)),
        ("tonic: window, no headers", &|| window(callers, Host::Tonic)),
        ("tonic: window and bucket, headers", &|| window_and_bucket(callers, Host::Tonic)),
        ("tonic: lockout", &|| lockout(callers, Host::Tonic)),
        ("Bucket of 10,000,000, headers", &|| bucket_with_headers(callers, Host::Bare, PLENTY)),
        ("Bucket, 1 key", &|| bucket(&Callers::new(1, 40), Host::Bare)),
        ("Bucket, 1,000,000 keys", &|| bucket(&Callers::new(1_000_000, 40), Host::Bare)),
        ("Handle, 10,000,000 keys", &|| handle(&Callers::new(10_000_000, 40))),
        ("Bucket, keys of 8 bytes", &|| bucket(&Callers::new(10_000, 8), Host::Bare)),
        ("Bucket, keys of 1 KiB", &|| bucket(&Callers::new(10_000, 1_024), Host::Bare)),
        ("Floor: clock, hash, lock and one write", &|| floors::check(callers)),
        ("Floor: inserting three headers", &|| floors::headers(callers)),
        ("Bucket, by an account in an extension", &|| by_account(callers)),
        ("Bucket, by address behind 10 proxies", &|| forwarded::<0>(callers)),
        ("Bucket, by address behind 10 proxies, with 200 forged hops", &|| {
            forwarded::<200>(callers)
        }),
        ("Bucket, hyphenated headers", &|| {
            alone(limits([our_bucket()], Headers::hyphenated()), callers, 3)
        }),
        ("Refusal, gRPC", &|| grpc_refusal(callers)),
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
        ("Three buckets, in two scopes and two units", &|| paid::scopes(callers)),
        ("Bucket, one of 100 plans", &|| paid::plans(callers)),
        ("Bucket, after the policy is replaced", &|| paid::replaced(callers)),
        ("Fixed window, one of 500 routes", &|| paid::routes(callers)),
        ("Bucket, 100,000 overrides for others", &|| operating::overrides(callers, false)),
        ("Bucket, 100,000 overrides and one's own", &|| operating::overrides(callers, true)),
        #[cfg(feature = "serde")]
        ("Loading TOML, for each of 100,000 overrides", &operating::loading),
        #[cfg(feature = "metrics")]
        ("Metrics: bucket", &|| operating::metrics(|| bucket(callers, Host::Bare))),
        #[cfg(feature = "metrics")]
        ("Metrics: lockout", &|| operating::metrics(|| lockout(callers, Host::Bare))),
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
        let times = added_times(baseline, [ours].into_iter().chain(peers).collect());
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
        ours: Contender::service(layer.layer(Bare), callers, admitted(headers)),
        peers: vec![],
    }
}

fn bucket(callers: &Callers, host: Host) -> Row {
    let governor = tower_governor(ByHeader, PLENTY, HOUR);
    let rate_net = rate_net(Algorithm::TokenBucket, PLENTY, HOUR);
    Row {
        baseline: host.baseline(callers),
        ours: host.around(limits([our_bucket()], Headers::none()), callers, admitted(0)),
        peers: vec![
            ("tower_governor", host.around(governor, callers, admitted(0))),
            ("rate-net", host.around(rate_net, callers, admitted(0))),
        ],
    }
}

fn window(callers: &Callers, host: Host) -> Row {
    let log = rate_net(Algorithm::SlidingWindowLog, ENOUGH, HOUR);
    Row {
        baseline: host.baseline(callers),
        ours: host.around(limits([our_window()], Headers::none()), callers, admitted(0)),
        peers: vec![("rate-net's log", host.around(log, callers, admitted(0)))],
    }
}

fn bucket_with_headers(callers: &Callers, host: Host, count: u32) -> Row {
    let ours = limits([TokenBucket::new(count.into(), HOUR).into()], Headers::default());
    let governor = tower_governor_with_headers(count, HOUR);
    let rate_net = rate_net(Algorithm::TokenBucket, count, HOUR).with_headers_on_success(true);
    Row {
        baseline: host.baseline(callers),
        ours: host.around(ours, callers, admitted(3)),
        peers: vec![
            ("tower_governor (two headers)", host.around(governor, callers, admitted(2))),
            ("rate-net", host.around(rate_net, callers, admitted(3))),
        ],
    }
}

fn window_and_bucket(callers: &Callers, host: Host) -> Row {
    let log = rate_net(Algorithm::SlidingWindowLog, ENOUGH, HOUR).with_headers_on_success(true);
    let bucket = rate_net(Algorithm::TokenBucket, PLENTY, HOUR).with_headers_on_success(true);
    Row {
        baseline: host.baseline(callers),
        ours: host.around(
            limits([our_window(), our_bucket()], Headers::default()),
            callers,
            admitted(3),
        ),
        peers: vec![("two rate-net Layers", host.around((log, bucket), callers, admitted(3)))],
    }
}

fn refusal(callers: &Callers, host: Host) -> Row {
    let refused = |headers| Expect { status: StatusCode::TOO_MANY_REQUESTS, headers };
    let ours = limits([TokenBucket::new(1, HOUR).into()], Headers::default());
    let rate_net = rate_net(Algorithm::TokenBucket, 1, HOUR);
    Row {
        baseline: host.baseline(callers),
        ours: host.around(ours, callers, refused(5)),
        peers: vec![("rate-net (no body)", host.around(rate_net, callers, refused(4)))],
    }
}

/// The peers answer gRPC with a plain 429.
fn grpc_refusal(callers: &Callers) -> Row {
    let callers = &callers.dressed(|request, _| {
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    });
    alone(limits([TokenBucket::new(1, HOUR).into()], Headers::default()), callers, 9)
}

fn lockout(callers: &Callers, host: Host) -> Row {
    let governor = tower_governor(ByAddress, PLENTY, HOUR);
    Row {
        baseline: host.baseline(callers),
        ours: host.around(
            LockoutLayer::builder(ClientIp::peer()).build().unwrap(),
            callers,
            admitted(0),
        ),
        peers: vec![("tower_governor by address", host.around(governor, callers, admitted(0)))],
    }
}

/// The client is ten proxies from the right, after whatever it has made up.
fn forwarded<const FORGED: usize>(callers: &Callers) -> Row {
    let callers = &callers.dressed(|request, caller| {
        let client = std::net::Ipv4Addr::from_bits(0x2000_0000 + caller);
        let chain =
            format!("{}{client}{}", "198.51.100.9, ".repeat(FORGED), ", 11.1.2.3".repeat(10));
        request.headers_mut().insert("x-forwarded-for", chain.try_into().unwrap());
    });
    let layer = RateLimitLayer::builder(Key::client_ip(ClientIp::behind(["11.0.0.0/8"])));
    alone(layer.limit(our_bucket()).headers(Headers::none()).build().unwrap(), callers, 0)
}

fn by_account(callers: &Callers) -> Row {
    #[derive(Clone)]
    struct Account(u64);

    let callers = &callers
        .dressed(|request, caller| _ = request.extensions_mut().insert(Account(caller.into())));
    let layer = RateLimitLayer::builder(Key::extension(|Account(id)| id.into()));
    alone(layer.limit(our_bucket()).headers(Headers::none()).build().unwrap(), callers, 0)
}

fn handle(callers: &Callers) -> Row {
    let room =
        MemoryStore::new().max_keys(callers.keys().size_hint().0.max(2_000_000)).max_bytes(1 << 30);
    let ours = Limiter::builder().limit(our_bucket()).store(room).build().unwrap();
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

//! The time that each limiter adds to a request, side by side.
//!
//! `cargo bench --all-features --bench compare` runs every row, and `-- window` after it runs those with that word in their name.
//! `^` and `$` match the start and end of a name, and `|` comes between choices.

mod floors;
mod harness;
mod hosts;
mod operating;
mod paid;
mod peers;
mod stress;

use std::{env, time::Duration};

use http::StatusCode;
use rate_net::Algorithm;
use tower::layer::util::Identity;
use tower_quota::{
    ClientIp, Concurrency, Headers, Key, Limit, Limiter, LockoutLayer, MemoryStore, RateLimitLayer,
    RequestIdLayer, SlidingWindow, TokenBucket,
};

use crate::{
    harness::{API_KEY, Callers, Contender, Expect, Way, add_peer, added_times, at_once},
    hosts::{Host, around},
    peers::{ByAddress, ByHeader, rate_net, tower_governor, tower_governor_with_headers},
};

const HOUR: Duration = Duration::from_hours(1);
/// More than any key is sent in a row.
const PLENTY: u32 = 10_000_000;
/// The same for 10,000 keys, since an exact log is sized by its limit.
const ENOUGH: u32 = 10_000;

/// What to subtract from a Layer's time, ours, and the peers by name.
struct Row {
    baseline: Option<Contender>,
    ours: Contender,
    peers: Vec<(&'static str, Contender)>,
}

type InHost = (&'static str, fn(&Callers, Host) -> Row);
type Elsewhere = (&'static str, fn(&Callers) -> Row);
type MakeRow = Box<dyn Fn(&Callers) -> Row>;

fn main() {
    let filter = env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default();
    println!(
        "| Work | tower-quota | Compared with | Its time ÷ ours | The better way |\n|---|--:|---|--:|--:|"
    );
    for (name, make) in rows() {
        if !filter
            .split('|')
            .any(|word| format!("^{name}$").to_lowercase().contains(&word.to_lowercase()))
        {
            continue;
        }
        let (mut names, mut ways) = (Vec::new(), Vec::new());
        for way in [Way::Prepared, Way::Inline] {
            let Row { baseline, ours, peers } = make(&Callers::new(way));
            let (is_layer, contenders);
            (is_layer, (names, contenders)) =
                (baseline.is_some(), peers.into_iter().unzip::<_, _, _, Vec<_>>());
            ways.push(added_times(baseline, [ours].into_iter().chain(contenders).collect()));
            if !is_layer {
                break;
            }
        }
        if names.is_empty() {
            ways.sort_by(|one, other| other[0].total_cmp(&one[0]));
            println!("| {name} | {:.0} ns | | | {:.0} ns |", ways[0][0], ways[ways.len() - 1][0]);
        }
        for (peer, column) in names.iter().zip(1..) {
            let ratio = |times: &Vec<f64>| times[column] / times[0];
            ways.sort_by(|one, other| ratio(one).total_cmp(&ratio(other)));
            let (worse, better) = (&ways[0], &ways[ways.len() - 1]);
            let (ours, theirs) = (worse[0], worse[column]);
            println!(
                "| {name} | {ours:.0} ns | {peer} {theirs:.0} ns | {:.2} | {:.2} |",
                ratio(worse),
                ratio(better)
            );
        }
    }
}

fn rows() -> Vec<(String, MakeRow)> {
    let mut rows = Vec::<(String, MakeRow)>::new();
    let in_every_host: [InHost; 13] = [
        ("Bucket, no headers", bucket),
        ("Bucket, headers", |callers, host| bucket_with_headers(callers, host, ENOUGH)),
        ("Window, no headers", |it, host| window(it, host, HOUR)),
        ("Window of a second", |it, host| window(it, host, Duration::from_secs(1))),
        ("Window and bucket, headers", window_and_bucket),
        ("The same, by account, with plans, after a reload", paid::advised),
        ("The same, with a cap and concurrency", paid::advised_with_more),
        ("Three buckets, in two scopes and a unit", paid::scopes),
        ("Cap, then credits", paid::overage),
        ("Bucket, count from the request", paid::counted),
        ("Lockout, honest caller", lockout),
        ("Request id", |callers, host| {
            Row::alone(around!(host, RequestIdLayer::new(), callers, admitted(1)), callers, host)
        }),
        ("Refusal, ours with its JSON body", refusal),
    ];
    for (prefix, host) in [("", Host::Bare), ("axum: ", Host::Axum), ("tonic: ", Host::Tonic)] {
        // The peers have no refusal for gRPC.
        let count = in_every_host.len() - usize::from(matches!(host, Host::Tonic));
        for (name, make) in &in_every_host[..count] {
            let make = *make;
            rows.push((format!("{prefix}{name}"), Box::new(move |callers| make(callers, host))));
        }
    }
    let others: &[Elsewhere] = &[
        ("Handle", handle),
        ("Handle, two threads", stress::two_threads),
        ("Handle, two threads on one key", |it| stress::two_threads(&it.sized(1, 40))),
        ("Handle, in two scopes and a unit", paid::scoped_handle),
        ("Handle, 10,000,000 keys", |it| handle(&it.sized(10_000_000, 40))),
        ("Bucket, 1 key", |it| bucket(&it.sized(1, 40), Host::Bare)),
        ("Bucket, 600,000 keys", |it| bucket(&it.sized(600_000, 40), Host::Bare)),
        ("Bucket, keys of 8 bytes", |it| bucket(&it.sized(10_000, 8), Host::Bare)),
        ("Bucket, keys of 1 KiB", |it| bucket(&it.sized(10_000, 1_024), Host::Bare)),
        ("Bucket of 10,000,000, headers", |it| bucket_with_headers(it, Host::Bare, PLENTY)),
        ("Three buckets in scopes, 300,000 keys", |it| {
            paid::scopes(&it.sized(300_000, 40), Host::Bare)
        }),
        ("Cap, then credits, 300,000 keys", |it| paid::overage(&it.sized(300_000, 40), Host::Bare)),
        ("Floor: a Layer with only a clock, a hash, a lock and a table", floors::layer),
        ("Floor: the same as a handle", floors::check),
        ("Floor: the same, two threads", floors::two_threads),
        ("Floor: the same Layer, 600,000 keys", |it| floors::layer(&it.sized(600_000, 40))),
        ("Floor: inserting three headers", floors::headers),
        ("Bucket, by address behind 10 proxies", forwarded::<0>),
        ("Bucket, by address behind 10 proxies, with 200 forged hops", forwarded::<200>),
        ("Bucket, IETF headers", |it| alone(limits([our_bucket()], Headers::ietf()), it, 2)),
        ("Refusal, gRPC", grpc_refusal),
        ("Handle, full window of 100, sliding", |_| stress::sliding(100)),
        ("Handle, full window of 1,000,000, sliding", |_| stress::sliding(1_000_000)),
        ("Handle, full window of 1,000,000, refusing half of it", |_| {
            stress::weighted_refusal(1_000_000)
        }),
        ("Handle, full window of 1,000,000, all expiring", |_| stress::all_expiring(1_000_000)),
        ("Handle, new keys into a full store", |_| stress::flood()),
        ("Fixed window", |it| paid::one_limit(paid::fixed_window(), it)),
        ("Fixed window, in shadow mode", |it| paid::one_limit(paid::fixed_window().shadow(), it)),
        ("Concurrency", |it| paid::one_limit(Concurrency::new(50), it)),
        ("Monthly cap", |it| paid::one_limit(paid::cap(), it)),
        ("Monthly cap, metered: reserve, add and settle", paid::metered),
        ("Credits", paid::credits),
        ("Fixed window, one of 500 routes", paid::routes),
        ("Bucket, 100,000 overrides for others", |it| operating::overrides(it, false)),
        ("Bucket, 100,000 overrides and one's own", |it| operating::overrides(it, true)),
        #[cfg(feature = "serde")]
        ("Loading TOML, for each of 100,000 overrides", |_| operating::loading()),
        #[cfg(feature = "metrics")]
        ("Metrics: bucket", |it| operating::metrics(|| bucket(it, Host::Bare))),
        #[cfg(feature = "metrics")]
        ("Metrics: lockout", |it| operating::metrics(|| lockout(it, Host::Bare))),
        #[cfg(feature = "metrics")]
        ("Metrics: two threads", |it| operating::metrics(|| stress::two_threads(it))),
        #[cfg(feature = "client")]
        ("Client", |it| operating::client(it, None)),
        #[cfg(feature = "client")]
        ("Client, with a pace that is not reached", |it| operating::client(it, Some(u64::MAX))),
        #[cfg(feature = "persist")]
        ("File: monthly cap", paid::file::layer),
        #[cfg(feature = "persist")]
        ("File: handle's check of a monthly cap", paid::file::handle),
        #[cfg(feature = "persist")]
        ("File: charging and writing each of 100,000 keys", |_| paid::file::write()),
        #[cfg(feature = "persist")]
        ("File: a lone top-up, until it is on the disk", |_| paid::file::top_up()),
    ];
    rows.extend(others.iter().map(|&(name, make)| (name.into(), Box::new(make) as MakeRow)));
    rows
}

impl Row {
    fn alone(ours: Contender, callers: &Callers, host: Host) -> Self {
        Self { baseline: baseline(callers, host), ours, peers: vec![] }
    }
}

fn admitted(headers: usize) -> Expect {
    Expect { status: StatusCode::OK, headers, is_served: true }
}

fn baseline(callers: &Callers, host: Host) -> Option<Contender> {
    Some(around!(host, Identity::new(), callers, admitted(0)))
}

/// The baseline of a row whose service is its own, and whose response has no header.
fn bare(callers: &Callers) -> Option<Contender> {
    Some(Contender::service(harness::Bare, callers, admitted(0)))
}

/// One of our Layers, which adds so many `headers`.
fn ours(layer: RateLimitLayer, callers: &Callers, host: Host, headers: usize) -> Contender {
    around!(host, layer, callers, admitted(headers))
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

fn alone(layer: RateLimitLayer, callers: &Callers, headers: usize) -> Row {
    Row::alone(ours(layer, callers, Host::Bare, headers), callers, Host::Bare)
}

fn bucket(callers: &Callers, host: Host) -> Row {
    let governor = tower_governor(ByHeader, PLENTY, HOUR);
    let rate_net = rate_net(Algorithm::TokenBucket, PLENTY, HOUR);
    Row {
        baseline: baseline(callers, host),
        ours: around!(host, limits([our_bucket()], Headers::none()), callers, admitted(0)),
        peers: vec![
            ("tower_governor", around!(host, governor, callers, admitted(0))),
            ("rate-net", around!(host, rate_net, callers, admitted(0))),
        ],
    }
}

fn window(callers: &Callers, host: Host, length: Duration) -> Row {
    let window = SlidingWindow::new(ENOUGH.into(), length).into();
    let log = rate_net(Algorithm::SlidingWindowLog, ENOUGH, length);
    Row {
        baseline: baseline(callers, host),
        ours: around!(host, limits([window], Headers::none()), callers, admitted(0)),
        peers: vec![("rate-net's log", around!(host, log, callers, admitted(0)))],
    }
}

fn bucket_with_headers(callers: &Callers, host: Host, count: u32) -> Row {
    let ours = limits([TokenBucket::new(count.into(), HOUR).into()], Headers::default());
    let governor = tower_governor_with_headers(count, HOUR);
    let rate_net = rate_net(Algorithm::TokenBucket, count, HOUR).with_headers_on_success(true);
    Row {
        baseline: baseline(callers, host),
        ours: around!(host, ours, callers, admitted(3)),
        peers: vec![
            ("tower_governor (two headers)", around!(host, governor, callers, admitted(2))),
            ("rate-net", around!(host, rate_net, callers, admitted(3))),
        ],
    }
}

fn window_and_bucket(callers: &Callers, host: Host) -> Row {
    Row {
        baseline: baseline(callers, host),
        ours: ours(limits([our_window(), our_bucket()], Headers::default()), callers, host, 3),
        peers: vec![two_of_rate_net(callers, host)],
    }
}

fn two_of_rate_net(callers: &Callers, host: Host) -> (&'static str, Contender) {
    let log = rate_net(Algorithm::SlidingWindowLog, ENOUGH, HOUR).with_headers_on_success(true);
    // A response has room for one Layer's headers, so the other need not write any.
    let bucket = rate_net(Algorithm::TokenBucket, PLENTY, HOUR);
    ("two rate-net Layers", around!(host, (log, bucket), callers, admitted(3)))
}

fn refusal(callers: &Callers, host: Host) -> Row {
    let refused =
        |headers| Expect { status: StatusCode::TOO_MANY_REQUESTS, headers, is_served: false };
    let ours = limits([TokenBucket::new(1, HOUR).into()], Headers::default());
    let rate_net = rate_net(Algorithm::TokenBucket, 1, HOUR);
    Row {
        baseline: baseline(callers, host),
        ours: around!(host, ours, callers, refused(6)),
        peers: vec![("rate-net (no body)", around!(host, rate_net, callers, refused(4)))],
    }
}

/// The peers answer gRPC with a plain 429.
fn grpc_refusal(callers: &Callers) -> Row {
    let (layer, callers) =
        (limits([TokenBucket::new(1, HOUR).into()], Headers::default()), &callers.of_grpc());
    let refused = Expect { is_served: false, ..admitted(10) };
    Row::alone(around!(Host::Bare, layer, callers, refused), callers, Host::Bare)
}

fn lockout(callers: &Callers, host: Host) -> Row {
    let (governor, callers) = (tower_governor(ByAddress, PLENTY, HOUR), &callers.dressed(add_peer));
    Row {
        baseline: baseline(callers, host),
        ours: around!(
            host,
            LockoutLayer::builder(ClientIp::peer()).build().unwrap(),
            callers,
            admitted(0),
        ),
        peers: vec![("tower_governor by address", around!(host, governor, callers, admitted(0)))],
    }
}

/// The client is ten proxies from the right, after whatever it has made up.
fn forwarded<const FORGED: usize>(callers: &Callers) -> Row {
    let callers = &callers.dressed(|request, caller| {
        add_peer(request, caller);
        let client = std::net::Ipv4Addr::from_bits(0x2000_0000 + caller);
        let chain =
            format!("{}{client}{}", "198.51.100.9, ".repeat(FORGED), ", 11.1.2.3".repeat(10));
        request.headers_mut().insert("x-forwarded-for", chain.try_into().unwrap());
    });
    let layer = RateLimitLayer::builder(Key::client_ip(ClientIp::behind(["11.0.0.0/8"])));
    alone(layer.limit(our_bucket()).headers(Headers::none()).build().unwrap(), callers, 0)
}

fn handle(callers: &Callers) -> Row {
    let room =
        MemoryStore::new().max_keys(callers.keys().size_hint().0.max(2_000_000)).max_bytes(1 << 30);
    let ours = Limiter::builder().limit(our_bucket()).store(room).build().unwrap();
    let (usual, fastest) = peers::governors();
    Row {
        baseline: None,
        ours: Contender::handle(callers, move |key| at_once(ours.check(key)).is_ok()),
        peers: vec![
            ("governor", Contender::handle(callers, usual)),
            ("governor with foldhash", Contender::handle(callers, fastest)),
        ],
    }
}

//! The whole stack under abuse, on loopback and on the real clock.
//!
//! Each soak takes a few seconds, or `SOAK_SECONDS`. The flood has 200,000 callers, or `FLOOD_CALLERS`.

#![cfg(all(target_os = "linux", feature = "axum"))]

#[cfg(feature = "redis")]
#[expect(dead_code, reason = "shared with the other tests")]
#[path = "behaviour/redis/server.rs"]
mod server;
#[expect(dead_code, reason = "shared with the other tests")]
#[path = "behaviour/support/mod.rs"]
mod support;

use std::{
    convert::Infallible,
    env, fs,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use axum::{Router, body::Body, extract::State, middleware, routing::get};
use bytes::Bytes;
use futures_util::{future::join_all, stream};
use http::{HeaderMap, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::{task::JoinSet, time::sleep};
use tower::Layer;
use tower_quota::{
    ClientIp, Concurrency, Credits, Key, Limiter, LockoutLayer, ManualClock, MemoryStore, Meter,
    Plan, Policy, RateLimitLayer, RequestIdLayer, SlidingWindow, Store,
};

use crate::support::*;

const PER_SECOND: usize = 20;
const SLOTS: u64 = 3;
const BALANCE: u64 = 1 << 40;
const HONEST_KEYS: usize = 16;
const MEMORY_CAP: u64 = 512 << 20;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// What the handlers have done, by their own count.
#[derive(Default)]
struct Books {
    streaming: AtomicU64,
    most_streaming: AtomicU64,
    tokens: AtomicU64,
}

struct Streaming(Arc<Books>, Meter);

impl Drop for Streaming {
    fn drop(&mut self) {
        self.0.streaming.fetch_sub(1, SeqCst);
    }
}

/// Ten tokens, each metered as it is made.
async fn tokens(State(books): State<Arc<Books>>, meter: Meter) -> Body {
    books.most_streaming.fetch_max(books.streaming.fetch_add(1, SeqCst) + 1, SeqCst);
    meter.add(0);
    Body::from_stream(stream::unfold((Streaming(books, meter), 10), async |(streaming, left)| {
        sleep(Duration::from_millis(2)).await;
        (left > 0).then(|| {
            streaming.0.tokens.fetch_add(1, SeqCst);
            streaming.1.add(1);
            (Ok::<_, Infallible>("token "), (streaming, left - 1))
        })
    }))
}

async fn auth(
    headers: HeaderMap,
    request: axum::extract::Request,
) -> Result<axum::extract::Request, StatusCode> {
    sleep(Duration::from_millis(1)).await;
    if headers["x-api-key"].as_bytes().starts_with(b"wrong") {
        Err(StatusCode::UNAUTHORIZED)
    } else {
        Ok(request)
    }
}

#[derive(Clone)]
struct Caller {
    client: Client<HttpConnector, Full<Bytes>>,
    server: SocketAddr,
    until: Instant,
    /// Whether the store stalls, so that a request for credits can get a 503.
    has_outages: bool,
}

impl Caller {
    /// Over HTTP/2 a hang-up resets one stream, so a long run does not use up the loopback's ports.
    async fn send(&self, path: &str, key: &str, address: u32) -> Response<Incoming> {
        let request = Req::default()
            .to(&format!("GET http://{}{path}", self.server))
            .header("x-api-key", key)
            .header("x-model", ["small", "large"][address as usize % 2]);
        let address = Ipv4Addr::from_bits(0x2000_0000 + address).to_string();
        self.client.request(request.header("x-forwarded-for", address)).await.unwrap()
    }

    fn rounds(&self) -> impl Iterator<Item = u32> {
        (0..).take_while(|_| Instant::now() < self.until)
    }

    /// When each admitted request was sent and answered.
    async fn overuse(self, key: usize) -> Vec<(Instant, Instant)> {
        let mut admitted = Vec::new();
        for _ in self.rounds() {
            let sent = Instant::now();
            match self.send("/", &format!("honest-{key}"), 0).await.status().as_u16() {
                200 => admitted.push((sent, Instant::now())),
                status => assert_eq!(status, 429),
            }
            sleep(Duration::from_millis(20)).await;
        }
        admitted
    }

    async fn guess(self) -> u64 {
        let mut guesses = 0;
        for round in self.rounds() {
            let keys: Vec<_> = (0..30).map(|guess| format!("wrong-{guess}")).collect();
            let replies =
                join_all(keys.iter().map(|key| self.send("/", key, 1 << 28 | round))).await;
            assert_eq!(replies.iter().filter(|reply| reply.status() == 401).count(), 10);
            guesses += 30;
            sleep(Duration::from_millis(100)).await;
        }
        guesses
    }

    async fn hang_up(self) -> u64 {
        let mut streams = 0;
        for round in self.rounds() {
            let mut response = self.send("/stream", "paying", 1).await;
            streams += u64::from(response.status() == 200);
            let status = response.status().as_u16();
            assert!(matches!(status, 200 | 429) || status == 503 && self.has_outages, "{status}");
            for _ in 0..round % 14 {
                response.frame().await.transpose().unwrap();
            }
            sleep(Duration::from_millis(10)).await;
        }
        streams
    }

    async fn flood(self, task: u32) -> u64 {
        let mut keys = 0;
        for caller in self.rounds().map(|round| 2 + task + 8 * round) {
            // A store that is too small errs towards refusing, but not by a whole limit.
            assert_eq!(self.send("/", &format!("new-{caller}"), caller).await.status(), 200);
            keys += 1;
        }
        keys
    }
}

fn resident_mib() -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1_024.0
}

/// `others` gives the MiB that the store takes outside this process.
async fn soak(store: Store, has_outages: bool, others: impl Fn() -> f64) {
    rlimit::Resource::DATA.set(MEMORY_CAP, MEMORY_CAP).unwrap();
    let plan = Plan::new()
        .route("/", SlidingWindow::new(PER_SECOND as u64, SECOND).each("model"))
        .route("/", SlidingWindow::new(10_000, 20 * SECOND))
        .route("/stream", Concurrency::new(SLOTS))
        .route("/stream", Credits::new().metered());
    let limits = RateLimitLayer::builder(Key::header("x-api-key")).policy(Policy::new(plan));
    let limits = limits.scope("model", Key::header("x-model"));
    let limits = limits.name("api").store(store.clone()).build().unwrap();
    let lockout = LockoutLayer::builder(ClientIp::behind(["127.0.0.1"])).cooldown(10 * SECOND);
    let lockout = lockout.name("auth").store(store.clone()).build().unwrap();
    let (books, limiter) = (Arc::<Books>::default(), limits.limiter());
    limiter.top_up("paying", "invoice", BALANCE).await.unwrap();

    let app = Router::new().route("/", get(async || "hello")).route("/stream", get(tokens));
    let stack = (RequestIdLayer::new(), lockout, middleware::map_request(auth), limits);
    let app = app.with_state(Arc::clone(&books)).layer(stack);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (server, length) =
        (listener.local_addr().unwrap(), Duration::from_secs(setting("SOAK_SECONDS", 3)));
    let listener =
        axum::serve::ListenerExt::tap_io(listener, |socket| socket.set_nodelay(true).unwrap());
    tokio::spawn(
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
            .into_future(),
    );

    let until = Instant::now() + length;
    let caller = || {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        Caller {
            client: Client::builder(TokioExecutor::new()).http2_only(true).build(connector),
            server,
            until,
            has_outages,
        }
    };
    let honest = [(); HONEST_KEYS].map(|()| JoinSet::new());
    let honest: Vec<_> = (honest.into_iter().zip(0..))
        .map(|(mut tasks, key)| {
            (0..2).for_each(|_| _ = tasks.spawn(caller().overuse(key)));
            tasks
        })
        .collect();
    let guesses = tokio::spawn(caller().guess());
    let streams: JoinSet<_> = (0..5).map(|_| caller().hang_up()).collect();
    let flood: JoinSet<_> = (0..8).map(|task| caller().flood(task)).collect();
    let mut memory = Vec::new();
    for _ in 0..10 {
        sleep(length / 10).await;
        memory.push((resident_mib(), others()));
    }

    let mut admitted = 0;
    for tasks in honest {
        admitted += assert_within_the_window(tasks.join_all().await.concat());
    }
    let (streams, keys) = (streams.join_all().await, flood.join_all().await);
    let (streams, keys) = (streams.iter().sum::<u64>(), keys.iter().sum::<u64>());
    assert!(streams > 0 && keys > 0);
    assert_settled(&limiter, &books).await;
    println!(
        "{admitted} honest calls, {} guesses, {streams} streams, {keys} new keys",
        guesses.await.unwrap()
    );
    println!("MiB here and in the store, at each tenth: {memory:.1?}");
    // A short run ends before the store is full.
    if length >= 5 * MINUTE {
        let ((half, half_store), (end, end_store)) = (memory[4], memory[9]);
        assert!(end < half * 1.1 + 4.0 && end_store < half_store * 1.1 + 4.0);
    }
}

/// A request was admitted between its sending and its answer. Returns how many there were.
fn assert_within_the_window(mut admitted: Vec<(Instant, Instant)>) -> usize {
    admitted.sort_unstable();
    for (first, &(start, _)) in admitted.iter().enumerate() {
        let sent_within = admitted[first..].iter().take_while(|(sent, _)| *sent < start + SECOND);
        assert!(
            sent_within.filter(|(_, answered)| *answered < start + SECOND).count() <= PER_SECOND
        );
    }
    assert!(admitted.len() > PER_SECOND);
    admitted.len()
}

async fn assert_settled(limiter: &Limiter, books: &Books) {
    let start = Instant::now();
    let usage = loop {
        let usage = limiter.route("/stream").usage("paying").await;
        if let Some(usage) = usage.ok().filter(|usage| usage[0].used() == 0) {
            break usage;
        }
        assert!(start.elapsed() < 5 * SECOND, "a slot has leaked");
        sleep(Duration::from_millis(10)).await;
    };
    assert_eq!(books.most_streaming.load(SeqCst), SLOTS);
    // A request that is admitted always reaches its handler, which meters it.
    assert_eq!(usage[1].used(), books.tokens.load(SeqCst));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn soak_in_memory() {
    let store =
        Store::from(MemoryStore::new().max_keys(setting("SOAK_SECONDS", 3) as usize * 20 + 500));
    soak(store.clone(), false, || 0.0).await;
    println!("{:?}", store.stats());
    assert!(store.stats().evictions > 0, "the store was not too small");
}

#[cfg(feature = "redis")]
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs redis-server"]
async fn soak_on_redis() {
    let server = server::Server::with("maxmemory 256mb");
    let used = || server.query::<redis::InfoDict>("INFO memory").get::<f64>("used_memory").unwrap();
    let store = Store::from(tower_quota::RedisStore::new(server.url()));
    store.ready().await.unwrap();
    let stall = async {
        loop {
            sleep(2 * SECOND).await;
            // Unlike a stopped process, a server that is paused is sure to come back.
            server.command("CLIENT PAUSE 300");
        }
    };
    tokio::select! {
        () = soak(store, true, || used() / f64::from(1 << 20)) => {}
        () = stall => {}
    }
}

#[test]
fn flood_of_keys_and_addresses_stays_in_bounds_and_frees_nobody() {
    let callers = setting("FLOOD_CALLERS", 200_000) as u32;
    let (room, clock) = (callers as usize / 5, ManualClock::new());
    let store = Store::from(MemoryStore::new().max_keys(room));
    let limits = limits(&clock, SlidingWindow::new(10_000, HOUR))
        .name("api")
        .store(store.clone())
        .build()
        .unwrap();
    let api =
        (lockout(&clock, 10).store(store.clone()).build().unwrap(), limits).layer(Api::default());
    let still_refused =
        || api.statuses([keyed("spent"), keyed("fresh").peer("192.0.2.66")]) == [429; 2];
    assert_eq!(api.admits(10_001, keyed("spent")), 10_000);
    (0..10).for_each(|guess| _ = api.ask(keyed(format!("wrong-{guess}")).peer("192.0.2.66")));

    let mut most = store.stats();
    for caller in 0..callers {
        // Each leaves a key's usage and an address's failure behind.
        let peer = SocketAddr::from((Ipv4Addr::from_bits(0x2000_0000 + caller), 1));
        assert_eq!(api.status(keyed(format!("wrong-key-{caller}")).extension(peer)), 401);
        let stats = store.stats();
        (most.keys, most.bytes) = (most.keys.max(stats.keys), most.bytes.max(stats.bytes));
        assert!(caller % 100_000 != 0 || still_refused());
    }
    println!(
        "at most {} keys and {} bytes; {:.0} MiB resident",
        most.keys,
        most.bytes,
        resident_mib()
    );
    assert!(
        most.keys <= room && most.bytes <= 256 << 20 && store.stats().evictions > callers.into()
    );
    assert!(still_refused());
    assert!((9_900..=10_000).contains(&api.admits(10_001, keyed("newcomer"))));
}

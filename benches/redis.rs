//! The Redis store beside the usual design, one script call for each limit of each request.
//!
//! `cargo bench --all-features --bench redis` runs every row, and `-- hot` after it runs those with
//! that word in their name; `^` and `$` match its start and end. It starts its own `redis-server`.

#[expect(dead_code, reason = "the tests' faults")]
#[path = "../tests/behaviour/redis/proxy.rs"]
mod proxy;
#[expect(dead_code, reason = "the tests' faults")]
#[path = "../tests/behaviour/redis/server.rs"]
mod server;

use std::{
    cell::Cell,
    convert::Infallible,
    env,
    rc::Rc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::LocalBoxFuture};
use http::{HeaderValue, Request, Response};
use redis::{InfoDict, aio::MultiplexedConnection};
use tokio::task::JoinSet;
use tower::{Layer, Service, service_fn};
use tower_quota::{
    Concurrency, FixedWindow, Key, Limit, Outage, RateLimitLayer, RedisStore, SlidingWindow, Store,
    TokenBucket, UsageCap,
};

use crate::server::{Server, cluster_with};

const HOUR: Duration = Duration::from_hours(1);
const PLENTY: u64 = 100_000_000;
const ROUNDS: usize = 11;
const ROUND: Duration = Duration::from_millis(400);

/// The generic cell rate algorithm. It answers whether it admits, what remains, and the reset.
const GCRA: &str = "
    local time = redis.call('TIME')
    local now, interval, burst = time[1] * 1e6 + time[2], tonumber(ARGV[1]), tonumber(ARGV[2])
    local debt = math.max((redis.call('GET', KEYS[1]) or 0) - now, 0) + interval
    if debt > burst * interval then return {0, 0, debt - burst * interval} end
    redis.call('SET', KEYS[1], string.format('%d', now + debt), 'PX', math.ceil(debt / 1000))
    return {1, burst - math.ceil(debt / interval), debt}";

struct Row {
    name: &'static str,
    limits: Vec<Limit>,
    keys: usize,
    in_flight: usize,
    is_cluster: bool,
    /// The Layer's key, and its scope.
    key: (Key, Key),
}

impl Row {
    fn keys(&self) -> Rc<[HeaderValue]> {
        (0..self.keys).map(|key| format!("{key:040}").try_into().unwrap()).collect()
    }
}

/// Sends the request of the caller with this key, and checks that it is admitted.
type Call = Rc<dyn Fn(&HeaderValue) -> LocalBoxFuture<'static, ()>>;

struct Contender {
    call: Call,
    /// It sends some work after the response. That must count in its own round.
    store: Option<Store>,
}

#[tokio::main(flavor = "local")]
async fn main() {
    let bucket = || TokenBucket::new(1_000, HOUR).burst(PLENTY).into();
    let caller = || Key::header("x-api-key");
    let each_user = || TokenBucket::new(1_000, HOUR).burst(PLENTY).each("user");
    let window = || SlidingWindow::new(PLENTY, HOUR).into();
    let three = || vec![window(), bucket(), FixedWindow::new(PLENTY, HOUR).into()];
    let row = |name, limits| Row {
        name,
        limits,
        keys: 10_000,
        in_flight: 256,
        is_cluster: false,
        key: (caller(), Key::global()),
    };
    let rows = [
        row("Window, bucket and fixed window", three()),
        row("Bucket", vec![bucket()]),
        Row { keys: 1, ..row("Bucket, one hot key", vec![bucket()]) },
        Row { keys: 1_000_000, ..row("Bucket, 1,000,000 keys", vec![bucket()]) },
        Row {
            keys: 1_000_000,
            ..row("Bucket, 1,000,000 keys with one scope value each", vec![each_user().into()])
        },
        Row {
            keys: 1_000_000,
            key: (Key::global(), caller()),
            ..row("Bucket, one key with 1,000,000 scope values", vec![each_user().into()])
        },
        row("Window", vec![window()]),
        row("Monthly cap", vec![UsageCap::monthly(PLENTY).into()]),
        row("Concurrency", vec![Concurrency::new(PLENTY).into()]),
        Row { in_flight: 1, ..row("Bucket, one request at a time", vec![bucket()]) },
        Row { in_flight: 1, ..row("Three limits, one request at a time", three()) },
        Row {
            in_flight: 1,
            ..row("Floor: the usual script, one at a time, through another thread", vec![bucket()])
        },
        Row { is_cluster: true, ..row("Bucket, one Cluster shard", vec![bucket()]) },
        Row { is_cluster: true, ..row("Three limits, one Cluster shard", three()) },
    ];

    let other_thread =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let filter = env::args().skip(1).find(|word| !word.starts_with("--")).unwrap_or_default();
    println!(
        "| Work | Ours, requests/s | Usual, requests/s | Ratio | Ours, µs of Redis | Usual, µs of Redis |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for row in rows.into_iter().filter(|row| format!("^{}$", row.name).contains(&filter)) {
        let [server] =
            if row.is_cluster { cluster_with([String::new()]) } else { [Server::start()] };
        let keys = row.keys();
        let first = match row.name.starts_with("Floor") {
            true => usual(&row, other_thread.spawn(connect(server.url())).await.unwrap()).await,
            false => ours(&row, server.url()).await,
        };
        let contenders = [first, usual(&row, connect(server.url()).await).await];
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for (contender, samples) in contenders.iter().zip(&mut samples) {
                samples.push(run(contender, &keys, row.in_flight, &server).await);
            }
        }
        let [(ours, our_cpu), (usual, usual_cpu)] = samples.map(|mut samples| {
            samples.sort_by(|one, other| one.0.total_cmp(&other.0));
            samples[ROUNDS / 2]
        });
        let (name, ratio) = (row.name, ours / usual);
        println!(
            "| {name} | {ours:.0} | {usual:.0} | {ratio:.2} | {our_cpu:.1} | {usual_cpu:.1} |"
        );
    }

    let far = Row { in_flight: 500, ..row("Bucket, 5 ms away", vec![bucket()]) };
    if far.name.contains(&filter) {
        let server = Server::start();
        let url = proxy::far_from(&server, Duration::from_millis(5));
        let trip =
            median_wait(&usual(&far, connect(url.clone()).await).await, &far.keys(), 1).await;
        let wait = median_wait(&ours(&far, url).await, &far.keys(), far.in_flight).await;
        println!(
            "{}: the median wait is {:.2} round trips of {trip:.1?}",
            far.name,
            wait.div_duration_f64(trip)
        );
    }
    other_thread.shutdown_background();
}

/// The whole Layer, with its headers.
async fn ours(row: &Row, url: String) -> Contender {
    let store = match row.is_cluster {
        true => RedisStore::cluster([url]),
        false => RedisStore::new(url),
    };
    // So that nothing can be admitted but by Redis.
    let store = store.on_outage(Outage::RefuseAll).deadline(Duration::from_secs(10));
    let (key, scope) = row.key.clone();
    let builder = RateLimitLayer::builder(key).name("api").store(store);
    let builder = if row.name.contains("scope") { builder.scope("user", scope) } else { builder };
    let layer =
        row.limits.iter().cloned().fold(builder, |it, limit| it.limit(limit)).build().unwrap();
    let store = layer.limiter().store().clone();
    store.ready().await.unwrap();
    let service =
        layer.layer(service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new()))));
    let call: Call = Rc::new(move |key| {
        let request = Request::builder().header("x-api-key", key).body(()).unwrap();
        service
            .clone()
            .call(request)
            .map(|response| assert_eq!(response.unwrap().status(), 200))
            .boxed_local()
    });
    Contender { call, store: Some(store) }
}

/// The connection's I/O is done by the runtime that runs this.
async fn connect(url: String) -> MultiplexedConnection {
    let client = redis::Client::open(url).unwrap();
    let config = redis::AsyncConnectionConfig::new()
        .set_response_timeout(None)
        .set_pipeline_buffer_size(1_024);
    client.get_multiplexed_async_connection_with_config(&config).await.unwrap()
}

/// Only the calls, with no Layer, and all of a request's in one pipeline.
async fn usual(row: &Row, mut connection: MultiplexedConnection) -> Contender {
    let script = redis::Script::new(GCRA).load_async(&mut connection).await.unwrap();
    let limits = row.limits.len();
    let call: Call = Rc::new(move |key| {
        let mut calls = redis::pipe();
        for limit in 0..limits {
            let key = format!("gcra:{limit}:{}", key.to_str().unwrap());
            calls.cmd("EVALSHA").arg(&script).arg(1).arg(key).arg(3_600_000).arg(PLENTY);
        }
        let mut connection: MultiplexedConnection = connection.clone();
        Box::pin(async move {
            let answers: Vec<(u8, u64, u64)> = calls.query_async(&mut connection).await.unwrap();
            assert!(answers.iter().all(|&(is_admitted, ..)| is_admitted == 1));
        })
    });
    Contender { call, store: None }
}

/// Requests a second, and the server's processor time for each in microseconds.
async fn run(
    contender: &Contender,
    keys: &Rc<[HeaderValue]>,
    in_flight: usize,
    server: &Server,
) -> (f64, f64) {
    let cpu = || {
        let info: InfoDict = server.query("INFO cpu");
        info.get::<f64>("used_cpu_user").unwrap() + info.get::<f64>("used_cpu_sys").unwrap()
    };
    let (sent, cpu_before, start) = (Rc::new(Cell::new(0_usize)), cpu(), Instant::now());
    let mut callers = JoinSet::new();
    for _ in 0..in_flight {
        let (call, keys, sent) = (Rc::clone(&contender.call), Rc::clone(keys), Rc::clone(&sent));
        callers.spawn_local(async move {
            while start.elapsed() < ROUND {
                let turn = sent.replace(sent.get() + 1);
                call(&keys[turn * 7_919 % keys.len()]).await;
            }
        });
    }
    callers.join_all().await;
    if let Some(store) = &contender.store {
        store.flush().await.unwrap();
    }
    let (sent, time) = (sent.get() as f64, start.elapsed());
    (sent / time.as_secs_f64(), (cpu() - cpu_before) * 1e6 / sent)
}

async fn median_wait(contender: &Contender, keys: &Rc<[HeaderValue]>, callers: usize) -> Duration {
    let (start, mut tasks) = (Instant::now(), JoinSet::new());
    for caller in 0..callers {
        let (call, keys) = (Rc::clone(&contender.call), Rc::clone(keys));
        tasks.spawn_local(async move {
            let mut waits = Vec::new();
            while start.elapsed() < 10 * ROUND {
                let (sent, turn) = (Instant::now(), waits.len() * callers + caller);
                call(&keys[turn * 7_919 % keys.len()]).await;
                waits.push(sent.elapsed());
            }
            waits
        });
    }
    let mut waits = tasks.join_all().await.concat();
    waits.sort();
    waits[waits.len() / 2]
}

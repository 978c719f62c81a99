//! The Redis store, against servers that each test starts for itself.
//!
//! `REDIS_SERVER=valkey-server` runs them against another program than `redis-server`.
//! What these tests wait for happens in other processes, so they cannot all use the manual clock.

mod connecting;
mod instances;
mod llm_api;
mod load;
mod managed;
mod money;
mod outages;
mod proxy;
mod rolling_deploy;
mod same_answers;
mod scopes;
mod server;
mod storage;
mod stress;
mod topologies;

use std::{
    io,
    sync::{
        Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use futures_executor::block_on;
use http::Response;
use http_body::Body;
use tower::{Service, ServiceExt};
use tower_quota::{Limit, Limiter, ManualClock, RedisStore, Store};

use self::server::{Server, eventually};
use crate::support::{Edit, HOUR, MINUTE, Reply, Req, SECOND, ip, keyed};

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static IS_LOG_CLOSED: AtomicBool = AtomicBool::new(false);

/// Keeps these tests from running at once, and so from missing each other's deadlines or reading
/// each other's log.
fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    static SUBSCRIBE: Once = Once::new();
    SUBSCRIBE
        .call_once(|| tracing_subscriber::fmt().with_ansi(false).with_writer(|| LogWriter).init());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    LOG.lock().unwrap().clear();
    turn
}

struct LogWriter;

impl io::Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        assert!(!IS_LOG_CLOSED.load(SeqCst), "the log's pipe is closed");
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn log() -> String {
    String::from_utf8(LOG.lock().unwrap().clone()).unwrap()
}

/// The store's events are written by another thread.
#[track_caller]
fn await_log(text: &str) {
    eventually(&format!("the log has {text:?}"), || log().contains(text));
}

/// A store that a slow machine cannot push into an outage.
fn patient(server: &Server) -> RedisStore {
    RedisStore::new(server.url()).deadline(MINUTE)
}

fn connected(store: RedisStore) -> Store {
    let store = Store::from(store);
    await_recovery(&store);
    store
}

fn await_recovery(store: &Store) {
    eventually("the store is connected", || block_on(store.ready()).is_ok());
}

fn await_outage(store: &Store) {
    eventually("the store has noticed", || block_on(store.ready()).is_err());
}

/// A limiter called `api`, on `clock` or else the real one.
fn limiter(
    store: impl Into<Store>,
    clock: Option<&ManualClock>,
    limit: impl Into<Limit>,
) -> Limiter {
    let builder = Limiter::builder().limit(limit).name("api").store(store);
    clock.into_iter().fold(builder, |builder, clock| builder.clock(clock)).build().unwrap()
}

fn passes(limiter: &Limiter, key: &str, tries: usize) -> usize {
    (0..tries).filter(|_| block_on(limiter.check(key)).is_ok()).count()
}

fn remaining(limiter: &Limiter, key: &str) -> u64 {
    block_on(limiter.usage(key)).unwrap()[0].remaining()
}

fn ask<S, B>(service: &S, request: Req) -> Reply
where
    S: Service<Req, Response = Response<B>, Error: std::fmt::Debug> + Clone,
    B: Body<Error: std::fmt::Debug>,
{
    block_on(async { Reply::read(service.clone().oneshot(request).await.unwrap()).await })
}

/// This binary, to run the test `name` again with `variable` set.
fn child(name: &str, variable: &str, value: &str) -> Child {
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command.args([name, "--exact", "--ignored", "--nocapture", "--quiet"]).env(variable, value);
    let piped = std::process::Stdio::piped;
    Child(command.stdin(piped()).stdout(piped()).spawn().unwrap())
}

/// Dropping it is `kill -9`.
struct Child(std::process::Child);

impl Child {
    /// Waits for the child to call [`report_and_wait`].
    fn report(&mut self) -> String {
        let lines = io::BufRead::lines(io::BufReader::new(self.0.stdout.as_mut().unwrap()));
        lines
            .map(Result::unwrap)
            .find_map(|line| Some(line.split_once("report: ")?.1.into()))
            .unwrap()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// Returns only if the parent is gone.
fn report_and_wait(report: impl std::fmt::Display) {
    println!("report: {report}");
    io::stdin().lines().for_each(drop);
}

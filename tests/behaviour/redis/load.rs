//! Callers who keep at an instance through a fault, and the books that must balance afterwards.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use tower::{Layer, service_fn};
use tower_quota::{
    ClientIp, Concurrency, Credits, Key, LockoutLayer, Meter, Plan, Policy, RateLimitLayer,
    SlidingWindow,
};

use super::*;
use crate::support::Api;

const CUSTOMERS: u64 = 12;
const BALANCE: u64 = 1 << 40;
/// Each paid request is admitted at 1, reserves more, and is settled at this.
const PRICE: u64 = 3;
const THREADS: u64 = 4;

pub(super) struct Load {
    pub(super) store: Store,
    limiter: Limiter,
    lockout: LockoutLayer,
    tally: Arc<Tally>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Tally {
    should_stop: AtomicBool,
    /// Whether there are balances, a spent key and a locked address yet.
    is_prepared: AtomicBool,
    rounds: AtomicU64,
    paid: [AtomicU64; CUSTOMERS as usize],
    unavailable: AtomicU64,
}

impl Load {
    pub(super) fn start(store: RedisStore) -> Self {
        let load = Self::unprepared(store);
        load.prepare();
        load
    }

    /// For a server that is not there yet. Only requests under rate limits are sent.
    pub(super) fn unprepared(store: RedisStore) -> Self {
        let store = Store::from(store);
        let hourly = |count| Plan::new().limit(SlidingWindow::new(count, HOUR));
        let policy = Policy::new(hourly(1 << 40)).plan("small", hourly(5)).plan(
            "paid",
            hourly(1 << 40).limit(Credits::new().metered()).limit(Concurrency::new(1_000)),
        );
        let limits = RateLimitLayer::builder(Key::header("x-api-key")).policy(policy);
        let limits = limits.plan_by(|request| request.extensions().get().copied());
        let limits = limits.name("api").store(store.clone()).build().unwrap();
        let lockout = LockoutLayer::builder(ClientIp::peer())
            .name("auth")
            .store(store.clone())
            .build()
            .unwrap();

        let handler = service_fn(async |request: Req| {
            let meter = Meter::of(request.extensions());
            if let Err(refusal) = meter.reserve(10).await {
                return Ok::<_, ()>(refusal.into());
            }
            meter.add(PRICE);
            Ok(Api::default().answer(&request))
        });
        let (api, tally) = ((&lockout, &limits).layer(handler), Arc::<Tally>::default());
        let spawn = |thread| {
            let (api, tally) = (api.clone(), Arc::clone(&tally));
            thread::spawn(move || tally.call(thread, |request| ask(&api, request).status))
        };
        let threads = (0..THREADS).map(spawn).collect();
        let load = Self { store, limiter: limits.limiter(), lockout, tally, threads };
        load.goes_on();
        load
    }

    pub(super) fn prepare(&self) {
        await_recovery(&self.store);
        for customer in 0..CUSTOMERS {
            let key = format!("customer-{customer}");
            eventually("it is topped up", || {
                block_on(self.limiter.top_up(&key, "invoice", BALANCE)).is_ok()
            });
        }
        let small = self.limiter.plan("small");
        eventually("the key is spent", || {
            passes(&small, "spent", 6) == 0
                && block_on(small.usage("spent")).is_ok_and(|it| it[0].remaining() == 0)
        });
        eventually("it is locked", || {
            block_on(self.lockout.locks().set(ip("192.0.2.66"), HOUR)).is_ok()
        });
        self.tally.is_prepared.store(true, SeqCst);
        self.recovers();
    }

    /// Waits for some hundreds more requests to be answered as they should be.
    pub(super) fn goes_on(&self) {
        let start = self.tally.rounds.load(SeqCst);
        eventually("requests are answered", || {
            assert!(
                !self.threads.iter().any(JoinHandle::is_finished),
                "a caller got a wrong answer"
            );
            self.tally.rounds.load(SeqCst) > start + 100
        });
    }

    /// Waits for paid requests to get 503.
    pub(super) fn fails_closed(&self) {
        let start = self.tally.unavailable.load(SeqCst);
        eventually("credits fail closed", || self.tally.unavailable.load(SeqCst) > start);
        self.goes_on();
    }

    /// Waits for every customer to be served again.
    pub(super) fn recovers(&self) {
        for paid in &self.tally.paid {
            let start = paid.load(SeqCst);
            eventually("paid requests pass", || paid.load(SeqCst) > start);
        }
        self.goes_on();
    }

    pub(super) fn paid(&self) -> u64 {
        self.tally.paid.iter().map(|paid| paid.load(SeqCst)).sum()
    }

    pub(super) fn unavailable(&self) -> u64 {
        self.tally.unavailable.load(SeqCst)
    }

    /// Stops, and checks that each customer has paid for just the requests that were served.
    pub(super) fn balances(self) {
        for (charged, served) in self.stop() {
            assert_eq!(charged, served);
        }
    }

    /// Stops, and gives what each customer was charged and what they were served.
    pub(super) fn stop(mut self) -> Vec<(i64, i64)> {
        self.tally.should_stop.store(true, SeqCst);
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
        eventually("all is settled", || block_on(self.store.flush()).is_ok());
        let account = |(customer, paid): (usize, &AtomicU64)| {
            let (plan, key) = (self.limiter.plan("paid"), format!("customer-{customer}"));
            let mut usage = Vec::new();
            eventually("no slot is held", || {
                usage = block_on(plan.usage(&key)).unwrap_or_default();
                usage.get(2).is_some_and(|slots| slots.used() == 0)
            });
            (BALANCE as i64 - usage[1].remaining() as i64, (paid.load(SeqCst) * PRICE) as i64)
        };
        self.tally.paid.iter().enumerate().map(account).collect()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.tally.should_stop.store(true, SeqCst);
    }
}

impl Tally {
    fn call(&self, thread: u64, status: impl Fn(Req) -> u16) {
        let start = Instant::now();
        let is_running = |_: &u64| !self.should_stop.load(SeqCst) && start.elapsed() < 5 * MINUTE;
        for round in (thread..).take_while(is_running) {
            assert_eq!(status(keyed(format!("free-{}", round % 50))), 200);
            if self.is_prepared.load(SeqCst) {
                assert_eq!(status(keyed("spent").extension("small")), 429);
                assert_eq!(status(keyed("free").peer("192.0.2.66")), 429);
                let customer = round % CUSTOMERS;
                match status(keyed(format!("customer-{customer}")).extension("paid")) {
                    200 => self.paid[customer as usize].fetch_add(1, SeqCst),
                    503 => self.unavailable.fetch_add(1, SeqCst),
                    other => panic!("a paid request got {other}"),
                };
            }
            self.rounds.fetch_add(1, SeqCst);
            // In an outage nothing waits, and these threads would take the machine from the server.
            thread::sleep(Duration::from_micros(50));
        }
    }
}

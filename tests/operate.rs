//! Metrics, and the `operate` example. A binary of its own, since it installs the process's recorder.

#![cfg(all(feature = "axum", feature = "metrics", feature = "serde"))]

#[expect(dead_code, reason = "its `main`")]
#[path = "../examples/operate.rs"]
mod example;
#[expect(dead_code, reason = "shared with the other tests")]
#[path = "behaviour/support/mod.rs"]
mod support;

use std::{
    fs, io,
    path::PathBuf,
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use axum::Router;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use serde_json::json;
use tower::Layer;
use tower_quota::{Limiter, ManualClock, MemoryStore, Policy, SlidingWindow, UsageCap};

use crate::support::*;

const POLICY: &str = include_str!("../examples/policy.toml");

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

static METRICS: LazyLock<PrometheusHandle> = LazyLock::new(|| {
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_writer(|| LogWriter)
        .init();
    PrometheusBuilder::new().install_recorder().unwrap()
});

struct LogWriter;

impl io::Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn log() -> String {
    String::from_utf8(LOG.lock().unwrap().clone()).unwrap()
}

/// Runs `act` with a recorder of its own, which only what is built on this thread reports to.
fn alone(act: impl FnOnce(&PrometheusHandle)) {
    LazyLock::force(&METRICS);
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || act(&recorder.handle()));
}

/// The value of the one series called `tower_quota_<name>` that has all of `labels`.
#[track_caller]
fn value(text: &str, name: &str, labels: &[&str]) -> u64 {
    let start = format!("tower_quota_{name}{{");
    let is_it = |line: &&str| {
        line.starts_with(&start)
            && labels.iter().all(|label| line.contains(&format!("\"{label}\"")))
    };
    let lines: Vec<_> = text.lines().filter(is_it).collect();
    assert_eq!(lines.len(), 1, "{name} {labels:?} in {text}");
    lines[0].rsplit(' ').next().unwrap().parse().unwrap()
}

struct Running {
    app: Router,
    limiter: Limiter,
    watch: example::Watch,
    path: PathBuf,
    _folder: tempfile::TempDir,
}

fn run(metrics: &PrometheusHandle) -> Running {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("policy.toml");
    fs::write(&path, POLICY).unwrap();
    let (watch, policy) = example::Watch::start(path.clone()).unwrap();
    let limits = example::limits(policy).clock(&ManualClock::new()).build().unwrap();
    let limiter = limits.limiter();
    let app = example::app(limits, "s3cr3t-admin".into(), metrics.clone()).unwrap().with_state(());
    Running { app, limiter, watch, path, _folder: folder }
}

impl Running {
    fn save(&mut self, bytes: impl AsRef<[u8]>) {
        fs::write(&self.path, bytes).unwrap();
        self.watch.look(&self.limiter);
        self.watch.look(&self.limiter);
    }

    fn limit(&self) -> u64 {
        at_once(self.limiter.usage("a")).unwrap()[0].limit()
    }

    fn admin(&self, line: &str) -> Reply {
        self.app.ask(request().to(line).header("authorization", "Bearer s3cr3t-admin"))
    }
}

fn call(key: &str) -> Req {
    keyed(key).to("GET /v1/balance")
}

#[test]
fn under_load_a_raise_admits_exactly_30_more_and_1_000_reloads_fail_no_request() {
    let mut running = run(&METRICS);
    let app = running.app.clone();
    let (admitted, rounds, is_done) =
        (AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
    // A caller can be between a reply and counting it, so this gives the count time to get there.
    let settled_at = |expected| {
        let start = rounds.load(SeqCst);
        while rounds.load(SeqCst)
            < start + if admitted.load(SeqCst) < expected { 100_000 } else { 300 }
        {
            thread::yield_now();
        }
        admitted.load(SeqCst)
    };
    let (before, after, wrong) = thread::scope(|scope| {
        let caller = || {
            let mut wrong = 0;
            while !is_done.load(SeqCst) {
                let round = rounds.fetch_add(1, SeqCst);
                let status = app.status(call("demo-alice"));
                admitted.fetch_add((status == 200).into(), SeqCst);
                wrong += usize::from(
                    ![200, 429].contains(&status)
                        || app.status(call(&format!("demo-{round}"))) != 200,
                );
            }
            wrong
        };
        let callers = [(); 3].map(|()| scope.spawn(caller));
        let before = settled_at(100);
        for reload in 0..1_000 {
            running.save(
                POLICY.replace("count = 100,", "count = 130,").replace("500", &reload.to_string()),
            );
        }
        let after = settled_at(130);
        is_done.store(true, SeqCst);
        (before, after, callers.map(|caller| caller.join().unwrap()))
    });
    assert_eq!((before, after, wrong), (100, 130, [0; 3]));
    assert_eq!(at_once(running.limiter.usage("acme")).unwrap()[0].limit(), 999);
}

#[test]
fn broken_empty_missing_or_unfinished_file_leaves_the_policy_in_force() {
    let mut running = run(&METRICS);
    let raised = POLICY.replace("count = 100,", "count = 130,");
    let overlapping = raised.replace("acme = { hourly", "acme = { daily");
    let complaints =
        |path: &PathBuf| log().matches(&format!("{} is not used", path.display())).count();
    let broken: [&[u8]; 5] = [
        b"",
        b"[default]",
        b"\xff\xfe[\0",
        &raised.as_bytes()[..raised.len() - 4],
        overlapping.as_bytes(),
    ];
    for (turn, bytes) in broken.into_iter().enumerate() {
        running.save(bytes);
        running.watch.look(&running.limiter);
        assert_eq!((running.limit(), complaints(&running.path)), (100, turn + 1));
    }
    fs::remove_file(&running.path).unwrap();
    (0..2).for_each(|_| running.watch.look(&running.limiter));
    assert_eq!((running.limit(), complaints(&running.path)), (100, 6));

    // A part that happens to be a policy, and is seen only once.
    fs::write(&running.path, "default.unlimited = true").unwrap();
    running.watch.look(&running.limiter);
    assert_eq!(running.limit(), 100);
    running.save(raised);
    assert_eq!(running.limit(), 130);
}

#[test]
fn support_reads_and_resets_usage_and_lifts_locks_behind_its_own_token() {
    let running = run(&METRICS);
    assert_eq!(running.app.admits(510, call("demo-acme")), 500);
    let usage =
        json!([{ "name": "hourly", "limit": 500, "used": 500, "remaining": 0, "shadow": false }]);
    assert_eq!(running.admin("GET /admin/usage/acme").json(), usage);
    assert_eq!(running.admin("GET /admin/usage/b?plan=pro").json()[0]["limit"], 10_000);
    assert_eq!(running.admin("DELETE /admin/usage/acme/huorly").status, 400);
    for line in ["DELETE /admin/usage/acme/hourly", "DELETE /admin/usage/acme"] {
        assert_eq!(running.admin(line).status, 204);
        assert_eq!(running.app.admits(510, call("demo-acme")), 500);
    }
    assert_eq!(running.admin("DELETE /admin/usage/acme").status, 204);

    for (peer, address) in [("192.0.2.1", "192.0.2.1"), ("2001:db8::1", "2001:db8::/56")] {
        running.app.admits(10, call("wrong").peer(peer));
        assert_eq!(running.app.status(call("demo-acme").peer(peer)), 429);
        assert_eq!(running.admin("GET /admin/locks").json()[0]["address"], address);
        assert_eq!(running.admin(&format!("DELETE /admin/locks/{address}")).status, 204);
        assert_eq!(running.app.status(call("demo-acme").peer(peer)), 200);
    }
    assert_eq!(running.admin("DELETE /admin/locks/nonsense").status, 400);
    for line in [
        "GET /admin/usage/a",
        "DELETE /admin/usage/a",
        "DELETE /admin/usage/a/hourly",
        "GET /admin/locks",
        "DELETE /admin/locks/::1",
    ] {
        assert_eq!(
            running.app.status(keyed("demo-a").to(line).header("authorization", "Bearer demo-a")),
            401
        );
    }
}

#[test]
fn counters_equal_what_a_client_saw_across_a_reload() {
    alone(|metrics| {
        let mut running = run(metrics);
        let tally = |app: &Router, tries, request: Req| {
            let statuses: Vec<_> = (0..tries).map(|_| app.status(request.clone())).collect();
            [200, 401, 429].map(|status| statuses.iter().filter(|&&it| it == status).count())
        };
        assert_eq!(tally(&running.app, 107, call("demo-a")), [100, 0, 7]);
        running.save(POLICY.replace("count = 100,", "count = 130,"));
        assert_eq!(tally(&running.app, 40, call("demo-a")), [30, 0, 10]);
        assert_eq!(tally(&running.app, 503, call("demo-acme")), [500, 0, 3]);
        assert_eq!(tally(&running.app, 25, call("demo-pro-b")), [25, 0, 0]);
        assert_eq!(tally(&running.app, 14, call("wrong")), [0, 10, 4]);

        let text =
            String::from_utf8(running.app.ask(request().to("GET /metrics")).body.into()).unwrap();
        let decisions = |layer, plan, limit| {
            ["admitted", "refused", "shadow"]
                .map(|outcome| value(&text, "decisions_total", &[layer, plan, limit, outcome]))
        };
        assert_eq!(decisions("api", "default", "hourly"), [630, 20, 0]);
        assert_eq!(decisions("api", "pro", "hourly"), [25, 0, 0]);
        assert_eq!(decisions("api", "pro", "burst"), [20, 0, 5]);
        assert_eq!(decisions("auth", "", "lockout"), [675 + 10, 4, 0]);
        assert_eq!(value(&text, "locks_total", &["auth"]), 1);
        assert_eq!(value(&text, "store_keys", &["memory"]), 5);
    });
}

#[test]
fn plain_layer_handle_meter_and_shadow_lockout_are_counted_too() {
    alone(|metrics| {
        let clock = ManualClock::new();
        let layer = limits(&clock, SlidingWindow::new(3, HOUR)).name("plain").build().unwrap();
        assert_eq!(
            (layer.layer(Api::default()).admits(2, keyed("a")), passes(&layer.limiter(), "a", 5)),
            (2, 1)
        );
        let capped = limiter(&clock, UsageCap::daily(5).metered());
        assert!(at_once(at_once(capped.check("a")).unwrap().meter().reserve(9)).is_err());
        lockout(&clock, 2)
            .shadow()
            .build()
            .unwrap()
            .layer(Api::default())
            .admits(7, keyed("wrong"));

        let text = metrics.render();
        let decisions = |limit| {
            ["admitted", "refused", "shadow"]
                .map(|outcome| value(&text, "decisions_total", &[limit, outcome]))
        };
        assert_eq!(
            ["window-3600s", "cap-day", "lockout"].map(decisions),
            [[3, 4, 0], [1, 1, 0], [2, 0, 5]]
        );
    });
}

#[test]
fn units_are_counted_as_they_are_paid() {
    alone(|metrics| {
        let limiter = Limiter::builder()
            .limit(SlidingWindow::new(100, HOUR).name("calls"))
            .limit(UsageCap::daily(1_000).name("daily").unit("tokens").metered())
            .store(MemoryStore::new())
            .build()
            .unwrap();
        for added in [30, 12] {
            let meter = at_once(limiter.check_n("a", 4)).unwrap().meter().unit("tokens");
            at_once(meter.reserve(500)).unwrap();
            meter.add(added);
        }
        at_once(limiter.cost("tokens", 7).check("a"))
            .unwrap()
            .finish(http::StatusCode::BAD_GATEWAY);
        assert!(at_once(limiter.check_n("a", 99)).is_err());

        let units =
            |limit, unit| value(&metrics.render(), "units_total", &["default", limit, unit]);
        assert_eq!((units("calls", "requests"), units("daily", "tokens")), (9, 42));
    });
}

#[test]
fn each_add_to_an_unknown_unit_is_counted_as_a_mistake() {
    alone(|metrics| {
        let meter = at_once(limiter(&ManualClock::new(), UsageCap::daily(5).metered()).check("a"))
            .unwrap()
            .meter();
        (0..3).for_each(|_| meter.unit("cent").add(40));
        assert_eq!(value(&metrics.render(), "mistakes_total", &[]), 3);
    });
}

#[test]
fn keys_and_evictions_follow_the_stores_and_a_flood_adds_no_series() {
    alone(|metrics| {
        let limiter = Limiter::builder().limit(SlidingWindow::new(10_000, HOUR));
        let limiter = limiter.store(MemoryStore::new().max_keys(100)).build().unwrap();
        let series = metrics.render().lines().count();
        (0..1_000).for_each(|key| _ = passes(&limiter, &key.to_string(), 2));
        let (text, stats) = (metrics.render(), limiter.store().stats());
        assert_eq!(text.lines().count(), series);
        assert_eq!(
            (value(&text, "store_keys", &[]), value(&text, "store_evictions_total", &[])),
            (stats.keys as u64, stats.evictions)
        );
        assert!(stats.evictions >= 900);
        drop(limiter);
        assert_eq!(value(&metrics.render(), "store_keys", &[]), 0);
    });
}

#[test]
fn no_event_metric_or_debug_output_has_a_credential() {
    alone(|metrics| {
        let clock = ManualClock::new();
        let policy: Policy = toml::from_str(&POLICY.replace("acme", "s3cr3t-key")).unwrap();
        let builder = tower_quota::RateLimitLayer::builder(tower_quota::Key::header("x-api-key"));
        let builder = builder.policy(policy.clone()).plan_by(|_| Some("pro")).clock(&clock);
        let mut shown = format!("{policy:?} {builder:?}");
        let (limits, guard) = (builder.build().unwrap(), lockout(&clock, 2).build().unwrap());
        let api = (&guard, &limits).layer(Api::default());
        assert_eq!(api.admits(501, keyed("s3cr3t-key").to("GET /?key=s3cr3t")), 500);
        let refusal =
            api.ask(keyed("s3cr3t-key")).head.extensions.remove::<tower_quota::Refusal>().unwrap();
        api.admits(5, keyed("wrong-s3cr3t").header("authorization", "Bearer s3cr3t"));
        let running = run(metrics);
        assert_eq!(running.admin("GET /admin/locks").status, 200);

        shown += &format!(
            "{limits:?} {guard:?} {refusal:?} {:?} {}",
            limits.limiter(),
            metrics.render()
        );
        assert!(log().contains("request would be refused") && log().contains("address locked out"));
        assert!(!(shown + &log()).contains("s3cr3t"));
    });
}

#[cfg(feature = "persist")]
#[tokio::test]
async fn file_reports_its_writes() {
    let (metrics, folder) = (&*METRICS, tempfile::tempdir().unwrap());
    let store = tower_quota::FileStore::open(folder.path().join("usage.db")).unwrap();
    let limiter = Limiter::builder()
        .limit(tower_quota::Credits::new())
        .name("paid")
        .store(store)
        .build()
        .unwrap();
    limiter.top_up("a", "invoice", 5).await.unwrap();
    let text = metrics.render();
    let names = ["store_latency_seconds_count", "store_errors_total", "store_down", "store_keys"];
    assert_eq!(names.map(|name| value(&text, name, &["file"])), [1, 0, 0, 2]);
}

#[cfg(feature = "redis")]
#[expect(dead_code, reason = "shared with the other tests")]
#[path = "behaviour/redis/server.rs"]
mod server;

#[cfg(feature = "redis")]
#[test]
#[ignore = "needs redis-server"]
fn redis_reports_its_round_trips_and_its_outage() {
    use futures_executor::block_on;

    let read = |name, label| value(&METRICS.render(), name, &[label]);
    let mut server = server::Server::start();
    LazyLock::force(&METRICS);
    let store = tower_quota::RedisStore::new(server.url()).deadline(MINUTE);
    let limiter = Limiter::builder()
        .limit(SlidingWindow::new(9, HOUR))
        .name("shared")
        .store(store)
        .build()
        .unwrap();
    let state = || ["store_latency_seconds_count", "store_down"].map(|name| read(name, "redis"));
    (0..3).for_each(|_| drop(block_on(limiter.check("a")).unwrap()));
    assert_eq!((state(), read("store_errors_total", "redis")), ([3, 0], 0));

    server.kill();
    server::eventually("it is out", || block_on(limiter.store().ready()).is_err());
    (0..4).for_each(|_| drop(block_on(limiter.check("a")).unwrap()));
    assert_eq!((state(), read("fallbacks_total", "shared")), ([3, 1], 4));
    assert!(read("store_errors_total", "redis") > 0);

    server.run();
    // What was admitted meanwhile is charged in one more round trip.
    server::eventually("it is back", || state() == [4, 0]);

    for (memory, down) in [(1, 1), (0, 0)] {
        server.command(&format!("CONFIG SET maxmemory {memory}"));
        drop(block_on(limiter.check("b")).unwrap());
        server::eventually("a full server counts as down", || state()[1] == down);
    }
}

//! What the log says. A binary of its own, since it installs the process's subscriber.

#[expect(dead_code, reason = "shared with the other tests")]
#[path = "behaviour/support/mod.rs"]
mod support;

use std::{
    assert_matches,
    cell::{Cell, RefCell},
    io,
    sync::{Once, mpsc},
    thread,
};

use serde_json::{Value, json};
use tower::Layer;
use tower_quota::{
    ClientIp, Key, KeyValue, ManualClock, MemoryStore, Plan, Policy, RateLimitLayer,
    RequestIdLayer, SlidingWindow,
};

use crate::support::*;

thread_local! {
    static LOG: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    /// What the log does before it takes this thread's next line.
    static MISHAP: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
}

struct ThreadLog;

impl io::Write for ThreadLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(mishap) = MISHAP.take() {
            mishap();
        }
        LOG.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The events that `act` causes, at every level.
fn events(act: impl FnOnce()) -> Vec<Value> {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let format = tracing_subscriber::fmt().json().flatten_event(true).without_time();
        format.with_max_level(tracing::Level::TRACE).with_writer(|| ThreadLog).init();
    });
    act();
    serde_json::Deserializer::from_slice(&LOG.take()).into_iter().map(Result::unwrap).collect()
}

fn messages_at(level: &str, events: &[Value]) -> Vec<String> {
    let at_level = events.iter().filter(|event| event["level"] == level);
    at_level.map(|event| event["message"].as_str().unwrap().to_owned()).collect()
}

#[derive(Clone)]
struct Account(&'static str);

fn account() -> Key {
    Key::extension(|Account(name)| (*name).into())
}

#[test]
fn refusal_is_one_event_that_support_can_find() {
    let layer = once_for(account().loggable())
        .name("api")
        .client_ip(ClientIp::behind(["192.0.2.1"]))
        .build()
        .unwrap();
    let api = (RequestIdLayer::new().trust_incoming(), &layer).layer(Api::default());
    let request = request()
        .extension(Account("acme"))
        .header("x-request-id", "abc")
        .header("x-forwarded-for", "203.0.113.7");
    let expected = json!({
        "level": "INFO",
        "target": "tower_quota",
        "message": "request refused",
        "request_id": "abc",
        "cause": "RateLimit",
        "layer": "api",
        "limit": "window-3600s",
        "address": "203.0.113.7",
        "account": "acme",
        "key": layer.limiter().digest("acme").to_string(),
        "retry_after": 3_600,
    });
    assert_eq!(events(|| assert_eq!(api.admits(2, request), 1)), [expected]);
}

#[test]
fn refused_reservation_names_the_caller_wherever_the_meter_has_gone() {
    let limit = SlidingWindow::new(5, HOUR).metered();
    let layer = RateLimitLayer::builder(account().loggable()).limit(limit).build().unwrap();
    let request = request().extension(Account("acme")).header("x-request-id", "abc");
    let layers = (RequestIdLayer::new().trust_incoming(), layer);
    let call = in_flight::InFlight::start(&layers, request).unwrap();
    let event = &events(|| assert!(call.reserve(6).is_err()))[0];
    let seen = ["request_id", "account", "address"].map(|field| &event[field]);
    assert_eq!(seen, ["abc", "acme", "192.0.2.1"]);
}

#[test]
fn lock_is_a_warning_and_its_refusals_name_the_address() {
    let api = lockout(&ManualClock::new(), 1).build().unwrap().layer(Api::default());
    let events = events(|| _ = api.admits(2, keyed("wrong")));
    let seen: Vec<_> = events
        .iter()
        .map(|event| json!([event["level"], event["cause"], event["address"]]))
        .collect();
    assert_eq!(seen, [json!(["WARN", null, "192.0.2.1"]), json!(["INFO", "Lockout", "192.0.2.1"])]);
}

#[test]
fn flood_of_refusals_drops_to_debug() {
    let clock = ManualClock::new();
    let api = limited(limits(&clock, SlidingWindow::new(0, HOUR)));
    let flood = || {
        let events = events(|| _ = api.admits(1_000, keyed("a")));
        (messages_at("INFO", &events).len(), messages_at("DEBUG", &events).len())
    };
    assert_eq!(flood(), (10, 990));
    clock.advance(2 * SECOND);
    assert_eq!(flood(), (2, 998));
}

#[test]
fn wiring_mistake_is_one_error_that_names_the_fix() {
    for (key, fix) in
        [(account(), "logging::Account"), (Key::client_ip(ClientIp::peer()), "with_connect_info")]
    {
        let api = limited(once_for(key));
        let errors = messages_at("ERROR", &events(|| _ = api.admits(50, Req::default())));
        assert_matches!(&errors[..], [error] if error.contains(fix));
    }
}

#[test]
fn lockout_without_a_peer_address_names_the_fix() {
    let api = lockout(&ManualClock::new(), 5).build().unwrap().layer(Api::default());
    let errors = messages_at("ERROR", &events(|| _ = api.admits(50, Req::default())));
    let names_each =
        |error: &str| ["with_connect_info", "TlsConnectInfo"].iter().all(|it| error.contains(it));
    assert_matches!(&errors[..], [error] if names_each(error));
}

#[test]
fn flood_of_locks_does_not_flood_the_log() {
    let api = lockout(&ManualClock::new(), 1).build().unwrap().layer(Api::default());
    let flood =
        || (0..200).for_each(|n| _ = api.ask(keyed("wrong").peer(&format!("198.51.100.{n}"))));
    assert_eq!(messages_at("WARN", &events(flood)).len(), 10);
}

#[test]
fn untrusted_private_proxy_draws_one_warning() {
    let api = lockout(&ManualClock::new(), 5).build().unwrap().layer(Api::default());
    let warnings = |request| messages_at("WARN", &events(|| _ = api.admits(20, request)));
    let forwarding = || request().header("x-forwarded-for", "203.0.113.7");
    assert_eq!(warnings(forwarding()), [""; 0]);
    assert_eq!(warnings(request().peer("10.0.0.1")), [""; 0]);
    let warnings = warnings(forwarding().peer("10.0.0.1"));
    assert!(
        matches!(&warnings[..], [warning] if warning.contains("10.0.0.1") && warning.contains("ClientIp::behind"))
    );
}

#[test]
fn locking_a_peer_that_sends_forwarding_headers_is_an_error_that_names_the_fix() {
    let errors = |name| {
        let api = lockout(&ManualClock::new(), 3).build().unwrap().layer(Api::default());
        messages_at(
            "ERROR",
            &events(|| _ = api.admits(20, keyed("wrong").header(name, "203.0.113.7"))),
        )
    };
    for name in ["x-forwarded-for", "forwarded", "cf-connecting-ip", "true-client-ip"] {
        let errors = errors(name);
        assert!(
            matches!(&errors[..], [it] if it.contains("192.0.2.1") && it.contains("ClientIp::behind"))
        );
    }
    assert_eq!(errors("x-other"), [""; 0]);
}

#[test]
fn valid_requests_that_keep_queuing_draw_one_warning() {
    let warnings = |count| {
        let mut api = lockout(&ManualClock::new(), 1).build().unwrap().layer(Api::default());
        let calls =
            (0..count).map(|n| tower::Service::call(&mut api, keyed(format!("signed-{n}"))));
        let calls: Vec<_> = calls.collect();
        messages_at("WARN", &events(|| calls.into_iter().for_each(|call| drop(at_once(call)))))
    };
    assert_eq!(warnings(11), [""; 0]);
    assert_matches!(&warnings(200)[..], [warning] if warning.contains("AuthenticatedLayer"));
}

#[test]
fn trusted_proxy_that_names_no_client_draws_one_warning() {
    let lockout =
        tower_quota::LockoutLayer::builder(ClientIp::behind(["192.0.2.1"])).build().unwrap();
    let api = lockout.layer(Api::default());
    let warnings = |request| messages_at("WARN", &events(|| _ = api.admits(20, request)));
    assert_eq!(warnings(request()), [""; 0]);
    assert_eq!(warnings(keyed("a").header("x-forwarded-for", "192.0.2.1")), [""; 0]);
    assert!(
        matches!(&warnings(keyed("wrong"))[..], [warning] if warning.contains("x-forwarded-for"))
    );
}

#[test]
fn handle_logs_the_account_only_if_its_keys_are_loggable() {
    let alone = || tower_quota::Limiter::builder().limit(SlidingWindow::new(1, HOUR));
    let of_layer = |key| once_for(key).build().unwrap().limiter();
    let cases = [
        (alone().build().unwrap(), json!(null)),
        (alone().loggable_keys().build().unwrap(), json!("acme")),
        (of_layer(account().loggable()), json!("acme")),
        (of_layer(account().loggable().or(Key::bearer())), json!(null)),
    ];
    for (limiter, account) in cases {
        assert_eq!(events(|| _ = passes(&limiter, "acme", 2))[0]["account"], account);
    }
}

#[test]
fn full_store_is_reported_once_a_minute() {
    let clock = ManualClock::new();
    let api =
        limited(limits(&clock, SlidingWindow::new(5, HOUR)).store(MemoryStore::new().max_keys(10)));
    for round in 0..2 {
        let flood = || (0..500).for_each(|n| _ = api.ask(keyed(format!("{round}-{n}"))));
        let warnings = messages_at("WARN", &events(flood));
        assert_matches!(&warnings[..], [warning] if warning.contains("max_keys"));
        clock.advance(MINUTE);
    }
}

#[test]
fn log_that_blocks_on_a_full_store_holds_up_only_that_request() {
    let store = MemoryStore::new().max_keys(10);
    let api = limited(limits(&ManualClock::new(), SlidingWindow::new(5_000, HOUR)).store(store));
    let flood = |name| (0..500).filter(|n| api.status(keyed(format!("{name}-{n}"))) == 200).count();
    let ((blocked, is_blocked), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    thread::scope(|threads| {
        let slow = threads.spawn(|| {
            MISHAP.set(Some(Box::new(move || {
                blocked.send(()).unwrap();
                released.recv_timeout(MINUTE).unwrap_err();
            })));
            events(|| _ = flood("slow"));
        });
        is_blocked.recv().unwrap();
        assert_eq!((flood("other"), slow.is_finished()), (500, false));
        drop(release);
    });
}

#[test]
fn log_that_panics_changes_no_answer() {
    let clock = ManualClock::new();
    let limits = limits(&clock, SlidingWindow::new(1, HOUR)).build().unwrap();
    let api = (lockout(&clock, 1).build().unwrap(), limits).layer(Api::default());
    for (key, status, is_logged) in
        [("a", 200, false), ("a", 429, true), ("wrong", 401, true), ("b", 429, true)]
    {
        MISHAP.set(Some(Box::new(|| panic!("the log's pipe is closed"))));
        events(|| assert_eq!(api.status(keyed(key)), status));
        assert_eq!(MISHAP.take().is_none(), is_logged);
    }
}

#[test]
fn unknown_unit_on_a_meter_is_an_error_that_names_it() {
    let limiter =
        limiter(&ManualClock::new(), SlidingWindow::new(9, HOUR).unit("tokens").metered());
    let add = || at_once(limiter.check("a")).unwrap().meter().unit("token").add(5);
    let errors = messages_at("ERROR", &events(add));
    assert_matches!(&errors[..], [error] if error.contains("\"token\""));
}

#[test]
fn store_that_only_drops_expired_keys_is_not_reported() {
    let clock = ManualClock::new();
    let api = limited(
        limits(&clock, SlidingWindow::new(5, SECOND)).store(MemoryStore::new().max_keys(10)),
    );
    let trickle = || {
        for n in 0..50 {
            clock.advance(SECOND);
            assert_eq!(api.status(keyed(n.to_string())), 200);
        }
    };
    assert_eq!(messages_at("WARN", &events(trickle)), [""; 0]);
}

#[test]
fn store_without_room_for_a_cap_is_one_error() {
    let capped = limits(&ManualClock::new(), tower_quota::UsageCap::daily(5));
    let api = limited(capped.store(MemoryStore::new().max_keys(10)));
    let errors =
        messages_at("ERROR", &events(|| (0..50).for_each(|n| _ = api.ask(keyed(n.to_string())))));
    assert_matches!(&errors[..], [error] if error.contains("max_keys"));
}

#[test]
fn credentials_are_in_no_event_and_no_debug_output() {
    const SECRET: &str = "wrong-s3cr3t";
    let keys = [
        Key::header("x-api-key"),
        Key::query("key"),
        account().loggable().or(Key::bearer()),
        Key::global().loggable().and(Key::bearer()),
        Key::extension(|secret: &String| secret.into()),
    ];
    for key in keys {
        let seen =
            std::sync::Arc::new(std::sync::Mutex::new(format!("{:?}", KeyValue::from(SECRET))));
        let note = {
            let seen = seen.clone();
            move |text: String| seen.lock().unwrap().push_str(&text)
        };
        let note_head = note.clone();
        let limits = once_for(key).exempt(move |head| {
            note_head(format!("{head:?}"));
            false
        });
        let layers = (lockout(&ManualClock::new(), 2).build().unwrap(), limits.build().unwrap());
        let api = layers.layer(Api::default());
        let request = keyed(SECRET).header("authorization", format!("Bearer {SECRET}"));
        let request = request.to(&format!("GET /?key={SECRET}")).extension(SECRET.to_owned());

        let events = events(|| {
            for _ in 0..3 {
                let reply = api.ask(request.clone());
                note(format!(
                    "{reply:?} {:?}",
                    reply.head.extensions.get::<tower_quota::Refusal>()
                ));
            }
        });
        assert_eq!(events.len(), 2);
        note(format!("{events:?} {layers:?}"));
        assert!(!seen.lock().unwrap().contains("s3cr3t"));
    }
}

#[test]
fn shadow_limit_reports_what_it_would_refuse_and_events_name_the_plan() {
    let pro = Plan::new()
        .limit(SlidingWindow::new(3, HOUR))
        .limit(SlidingWindow::new(1, MINUTE).shadow());
    let layer = RateLimitLayer::builder(Key::global())
        .policy(Policy::new(Plan::unlimited()).plan("pro", pro));
    let api = limited(layer.plan_by(|_| Some("pro")).clock(&ManualClock::new()));
    let events = events(|| assert_eq!(api.admits(4, request()), 3));
    let seen: Vec<_> = events
        .iter()
        .map(|event| json!([event["message"], event["plan"], event["limit"], event["retry_after"]]))
        .collect();
    let shadow = json!(["request would be refused", "pro", "window-60s", 60]);
    assert_eq!(
        seen,
        [shadow.clone(), shadow, json!(["request refused", "pro", "window-3600s", 3_600])]
    );
}

#[test]
fn shadow_lockout_reports_what_it_would_refuse() {
    let api = lockout(&ManualClock::new(), 1).shadow().build().unwrap().layer(Api::default());
    let events = events(|| assert_eq!(api.statuses([keyed("wrong"), keyed("valid")]), [401, 200]));
    assert_eq!(messages_at("WARN", &events), ["address would be locked out"]);
    assert_eq!(messages_at("INFO", &events), ["request would be refused"]);
}

#[test]
fn plan_is_named_even_if_the_policy_has_only_a_default() {
    let api = limited(once_for(Key::global()).plan_by(|_| Some("pro")));
    assert_eq!(events(|| _ = api.ask(request()))[0]["plan"], "pro");
}

#[test]
fn plan_that_the_policy_lacks_is_named_once_for_each_load() {
    let policy = || Policy::new(Plan::unlimited()).plan("Pro", Plan::unlimited());
    let layer = RateLimitLayer::builder(Key::global()).policy(policy()).plan_by(|_| Some("pro"));
    let layer = layer.build().unwrap();
    let events = events(|| {
        for _ in 0..2 {
            assert_eq!(layer.layer(Api::default()).admits(5, request()), 5);
            layer.limiter().replace(policy()).unwrap();
        }
    });
    assert_eq!(events.iter().map(|event| &event["plan"]).collect::<Vec<_>>(), ["pro", "pro"]);
}

#[test]
fn each_unknown_plan_is_named_once_up_to_a_bound() {
    let limiter = limiter(&ManualClock::new(), SlidingWindow::new(999, HOUR));
    let events = events(|| {
        for plan in ["por", "tema", "por"]
            .map(String::from)
            .into_iter()
            .chain((0..99).map(|it| it.to_string()))
        {
            passes(&limiter.plan(&plan), "a", 1);
        }
    });
    let plans: Vec<_> = events.iter().filter_map(|event| event["plan"].as_str()).collect();
    assert_eq!((&plans[..3], plans.len()), (&["por", "tema", "0"][..], 32));
}

#[test]
fn work_that_no_limit_meters_is_an_error_with_the_fix() {
    let limiter = limiter(&ManualClock::new(), SlidingWindow::new(9, HOUR));
    let permit = at_once(limiter.check("a")).unwrap();
    let errors = messages_at("ERROR", &events(|| (0..3).for_each(|_| permit.meter().add(5))));
    assert_matches!(&errors[..], [only] if only.contains("`.metered()`"));
}

#[test]
fn work_that_no_limit_meters_is_not_logged_as_a_refusal() {
    let events =
        events(|| tower_quota::Meter::of(request().extensions()).unit("unheard-of").add(40));
    assert_eq!((events.len(), messages_at("ERROR", &events).len()), (1, 1));
}

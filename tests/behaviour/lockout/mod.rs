//! Counting failures, and what a lock does.

mod guessers;
mod honest;
mod site;
#[cfg(feature = "axum")]
pub(crate) mod sockets;

use std::{convert::Infallible, time::Duration};

use http::{HeaderMap, Response};
use http_body_util::{BodyExt, Full};
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{
    ClientAddr, ClientIp, LockoutBuilder, LockoutLayer, ManualClock, service::LockoutService,
};

use crate::support::*;

fn guarded(builder: LockoutBuilder) -> LockoutService<Api> {
    builder.build().unwrap().layer(Api::default())
}

#[track_caller]
fn fail<B>(api: &impl Ask<B>, times: usize) {
    (0..times).for_each(|_| assert_eq!(api.status(keyed("wrong")), 401));
}

#[test]
fn defaults_are_ten_failures_in_a_minute_for_five_minutes() {
    let clock = ManualClock::new();
    let api = guarded(LockoutLayer::builder(ClientIp::peer()).clock(&clock).in_store());
    fail(&api, 1);
    clock.advance(SECOND);
    fail(&api, 8);
    clock.advance(59 * SECOND);
    fail(&api, 1);
    assert_eq!(api.status(keyed("valid")), 200);
    fail(&api, 1);
    let reply = api.ask(keyed("valid"));
    assert_eq!((reply.status, reply.retry_after()), (429, Some(300)));
    assert_eq!(reply.json()["code"], "RATE_LIMIT_EXCEEDED");
    assert_eq!(api.status(keyed("valid").peer("192.0.2.2")), 200);
}

#[test]
fn success_clears_nothing_and_a_locked_address_never_reaches_auth() {
    let auth = Api::default();
    let api = lockout(&ManualClock::new(), 5).build().unwrap().layer(auth.clone());
    fail(&api, 4);
    assert_eq!(api.status(keyed("valid")), 200);
    fail(&api, 1);
    assert_eq!(api.statuses([keyed("valid"), keyed("new"), keyed("wrong"), request()]), [429; 4]);
    assert_eq!(auth.calls(), 6);
}

#[test]
fn retrying_extends_nothing_and_the_count_starts_afresh() {
    let clock = ManualClock::new();
    let api = guarded(lockout(&clock, 5).failures(5, HOUR).cooldown(900 * SECOND));
    fail(&api, 5);
    for now in 0..900 {
        assert_eq!(api.ask(keyed("wrong")).retry_after(), Some(900 - now));
        clock.advance(SECOND);
    }
    assert_eq!(api.status(keyed("valid")), 200);
    fail(&api, 4);
    assert_eq!(api.status(keyed("valid")), 200);
}

#[test]
fn late_verdicts_neither_extend_a_lock_nor_count_after_it() {
    let clock = ManualClock::new();
    let mut api = guarded(lockout(&clock, 2).cooldown(10 * SECOND));
    // Once the address is known, any store lets a request in as it is called.
    assert_eq!(api.status(keyed("valid")), 200);
    let mut start = || tower::Service::call(&mut api, keyed("wrong"));
    let (during, after) = ([start(), start()], [start(), start()]);
    fail(&api, 2);

    clock.advance(4 * SECOND);
    during.into_iter().for_each(|late| assert_eq!(at_once(late).unwrap().status(), 503));
    assert_eq!(api.ask(keyed("valid")).retry_after(), Some(6));
    clock.advance(6 * SECOND);
    after.into_iter().for_each(|late| assert_eq!(at_once(late).unwrap().status(), 503));
    assert_eq!(api.status(keyed("valid")), 200);
}

#[test]
fn only_401_counts() {
    let api = guarded(lockout(&ManualClock::new(), 2));
    for status in [403, 404, 429, 502].repeat(100) {
        assert_eq!(api.status(keyed("key").header("x-status", status.to_string())), status);
    }
    assert_eq!(api.status(keyed("valid")), 200);
}

#[test]
fn predicate_adds_to_what_counts() {
    let api =
        guarded(lockout(&ManualClock::new(), 2).also_count(|response| response.status == 403));
    let statuses =
        api.statuses([keyed("key").header("x-status", "403"), keyed("wrong"), keyed("valid")]);
    assert_eq!(statuses, [403, 401, 429]);
}

#[test]
fn grpc_unauthenticated_counts_in_headers_or_trailers() {
    let grpc = service_fn(async |request: Req| {
        let status = HeaderMap::from_iter([(
            "grpc-status".parse().unwrap(),
            request.headers()["x-code"].clone(),
        )]);
        let mut response = Response::builder().header("content-type", "application/grpc");
        let in_trailers = request.uri().path() == "/stream";
        if !in_trailers {
            response.headers_mut().unwrap().extend(status.clone());
        }
        let body = Full::<bytes::Bytes>::default()
            .with_trailers(async move { in_trailers.then_some(Ok(status)) });
        Ok::<_, Infallible>(response.body(body).unwrap())
    });
    for path in ["POST /unary", "POST /stream"] {
        let api = lockout(&ManualClock::new(), 2).build().unwrap().layer(grpc);
        let call = |code| api.ask(keyed(code).to(path).header("x-code", code));
        assert_eq!(["0", "7", "8", "14", "16", "0", "16"].map(|code| call(code).status), [200; 7]);
        assert_eq!(call("0").status, 429);

        let ignoring =
            lockout(&ManualClock::new(), 1).ignore(|it| it.headers["grpc-status"] == "16");
        let api = ignoring.build().unwrap().layer(grpc);
        assert_eq!(api.admits(3, keyed("key").to(path).header("x-code", "16")), 3);
    }
    let api = lockout(&ManualClock::new(), 2).build().unwrap().layer(grpc);
    assert_eq!(
        api.ask(request().to("POST /stream").header("x-code", "5")).trailers.unwrap()["grpc-status"],
        "5"
    );
}

#[cfg(feature = "tonic")]
#[test]
fn grpc_unauthenticated_counts_as_an_error() {
    use tonic::{Code, Status};

    fn locks<E: std::fmt::Debug + 'static>(error: fn() -> E) -> bool {
        let failing = service_fn(async |_: Req| Err::<Response<Full<bytes::Bytes>>, _>(error()));
        let api = lockout(&ManualClock::new(), 1).build().unwrap().layer(failing);
        assert!(at_once(api.clone().oneshot(keyed("key"))).is_err());
        at_once(api.oneshot(keyed("key"))).is_ok_and(|response| response.status() == 429)
    }
    assert!(locks(|| Status::new(Code::Unauthenticated, "no")));
    assert!(locks(|| tower::BoxError::from(Status::new(Code::Unauthenticated, "no"))));
    assert!(!locks(|| tower::BoxError::from(Status::new(Code::PermissionDenied, "no"))));
    assert!(!locks(|| "some other error"));
}

#[test]
fn cooldown_doubles_up_to_the_cap_and_is_forgiven_after_as_long() {
    let clock = ManualClock::new();
    let api = guarded(lockout(&clock, 1).cooldown(10 * SECOND).double_cooldown_up_to(50 * SECOND));
    for (quiet, cooldown) in [(0, 10), (0, 20), (49, 40), (0, 50), (0, 50), (50, 10)] {
        clock.advance(quiet * SECOND);
        fail(&api, 1);
        assert_eq!(api.ask(keyed("valid")).retry_after(), Some(cooldown.into()));
        clock.advance(cooldown * SECOND);
    }
}

#[test]
fn no_reply_reveals_the_threshold_or_whether_the_key_was_right() {
    let replies = |threshold, key| {
        let api = guarded(lockout(&ManualClock::new(), threshold));
        let failures: Vec<_> = (0..threshold).map(|_| api.ask(keyed("wrong"))).collect();
        assert!(
            failures.iter().all(|reply| reply.head.headers.is_empty() && reply.body == "hello")
        );
        let refusal = api.ask(keyed(key));
        assert_eq!((refusal.status, refusal.retry_after()), (429, Some(300)));
        (refusal.head.headers, refusal.body)
    };
    assert_eq!(replies(7, "valid"), replies(7, "wrong"));
    assert_eq!(replies(7, "valid"), replies(23, "valid"));
}

#[test]
fn exempt_requests_and_addresses_are_neither_counted_nor_locked() {
    let builder = lockout(&ManualClock::new(), 1)
        .exempt(|request| request.uri().path() == "/health")
        .exempt_addresses(["198.51.100.0/24"]);
    let api = guarded(builder);
    let exempt = || [keyed("wrong").to("GET /health"), keyed("wrong").peer("198.51.100.7")];
    assert_eq!(api.statuses(exempt()), [401; 2]);
    assert_eq!(api.statuses([keyed("wrong"), keyed("wrong")]), [401, 429]);
    assert_eq!(api.statuses(exempt()), [401; 2]);
}

#[test]
fn operator_can_list_set_and_lift_locks() {
    let clock = ManualClock::new();
    let layer = lockout(&clock, 1).build().unwrap();
    let (api, locks) = (layer.layer(Api::default()), layer.locks());
    let listed = || -> Vec<_> {
        let locks = at_once(locks.list()).unwrap();
        locks.iter().map(|lock| (lock.address.to_string(), lock.remaining.as_secs())).collect()
    };

    fail(&api, 1);
    at_once(locks.set(ip("2001:db8::1"), HOUR)).unwrap();
    at_once(locks.set(ClientAddr::UNKNOWN, 5 * SECOND)).unwrap();
    clock.advance(10 * SECOND);
    assert_eq!(listed(), [("192.0.2.1".into(), 290), ("2001:db8::/56".into(), 3_590)]);
    assert_eq!(api.ask(keyed("valid").peer("2001:db8::2")).retry_after(), Some(3_590));

    at_once(locks.lift(ip("::ffff:192.0.2.1"))).unwrap();
    at_once(locks.lift(listed()[0].0.parse::<ClientAddr>().unwrap())).unwrap();
    assert_eq!("unknown".parse(), Ok(ClientAddr::UNKNOWN));
    assert_eq!(listed(), []);
    assert_eq!(api.statuses([keyed("valid"), keyed("valid").peer("2001:db8::2")]), [200; 2]);

    at_once(locks.set(ip("192.0.2.1"), Duration::MAX)).unwrap();
    clock.advance(50 * 365 * 24 * HOUR);
    assert_eq!(api.status(keyed("valid")), 429);
}

#[test]
fn network_of_several_clients_is_neither_locked_nor_lifted_in_part() {
    let locks = lockout(&ManualClock::new(), 1).build().unwrap().locks();
    let network = |text: &str| text.parse::<ClientAddr>().unwrap();
    let error = at_once(locks.set(network("2001:db8::/55"), HOUR)).unwrap_err();
    assert!(error.to_string().contains("2001:db8::/55 is wider than the /56"), "{error}");
    assert_eq!(at_once(locks.list()).unwrap(), []);

    at_once(locks.set(network("2001:db8::/64"), HOUR)).unwrap();
    assert!(at_once(locks.lift(network("2001:db8::/48"))).is_err());
    assert_eq!(at_once(locks.list()).unwrap()[0].address, network("2001:db8::/56"));
}

#[test]
fn lifting_clears_the_count_and_the_doubling() {
    let layer = lockout(&ManualClock::new(), 2).double_cooldown_up_to(HOUR).build().unwrap();
    let api = layer.layer(Api::default());
    for failures in [1, 2, 2] {
        fail(&api, failures);
        assert_eq!(api.ask(keyed("valid")).retry_after(), (failures == 2).then_some(300));
        at_once(layer.locks().lift(ip("192.0.2.1"))).unwrap();
    }
}

#[test]
fn failure_counts_after_its_service_is_gone() {
    let layer = lockout(&ManualClock::new(), 1).build().unwrap();
    let (api, locks) = (layer.layer(Api::default()), layer.locks());
    drop(layer);
    at_once(api.oneshot(request().header("x-status", "401"))).unwrap();
    assert_eq!(at_once(locks.list()).unwrap().len(), 1);
}

#[test]
fn any_predicate_can_count_a_proven_credential_and_the_response_stays_whole() {
    let layer = lockout(&ManualClock::new(), 2)
        .also_count(|response| response.status == 403)
        .also_count(|response| {
            response.headers.contains_key("x-denied") && response.extensions.get() == Some(&7_u8)
        });
    let api = layer.build().unwrap().layer(service_fn(async |request: Req| {
        let mut response = Response::new(Full::<bytes::Bytes>::default());
        response.extensions_mut().insert(7_u8);
        *response.headers_mut() = request.headers().clone();
        Ok::<_, Infallible>(response)
    }));
    for _ in 0..2 {
        assert_eq!(api.status(keyed("a")), 200);
        let reply = api.ask(keyed("a").header("x-denied", "yes"));
        assert_eq!(
            (reply.header("x-denied"), reply.head.extensions.get()),
            (Some("yes"), Some(&7_u8))
        );
    }
    assert_eq!(api.status(keyed("a")), 429);
}

#[test]
fn failure_while_the_clock_is_behind_shortens_no_count() {
    let clock = ManualClock::new();
    let api = guarded(lockout(&clock, 3));
    fail(&api, 1);
    clock.rewind(HOUR);
    fail(&api, 1);
    clock.advance(59 * SECOND);
    fail(&api, 1);
    assert_eq!(api.status(keyed("valid")), 429);
}

#[test]
fn lockout_goes_on_working_after_the_clock_steps_back() {
    for is_lifted in [true, false] {
        let clock = ManualClock::new();
        let layer = lockout(&clock, 10).build().unwrap();
        let api = layer.layer(Api::default());
        let verdicts =
            || (0..60).filter(|n| api.status(keyed(format!("wrong-{n}"))) == 401).count();
        assert_eq!(verdicts(), 10);
        if is_lifted {
            at_once(layer.locks().lift(ip("192.0.2.1"))).unwrap();
        }
        clock.rewind(HOUR);
        if !is_lifted {
            assert_eq!(api.ask(keyed("valid")).retry_after(), Some(300));
            clock.advance(5 * MINUTE);
        }
        assert_eq!(verdicts(), 10);
    }
}

#[test]
fn lockouts_of_one_name_count_together_in_the_longer_of_their_windows() {
    let (clock, store) = (ManualClock::new(), new_store());
    let apis = [HOUR, SECOND]
        .map(|window| guarded(lockout(&clock, 10).failures(10, window).store(store.clone())));
    let is_judged = |api: &&_| {
        clock.advance(2 * SECOND);
        let status = Ask::status(*api, keyed("wrong"));
        at_once(store.flush()).unwrap();
        status == 401
    };
    assert_eq!(apis.iter().cycle().take(60).filter(is_judged).count(), 10);
}

#[test]
fn address_that_is_past_a_lowered_threshold_is_locked_by_its_next_failure() {
    let (clock, store) = (ManualClock::new(), new_store());
    fail(&guarded(lockout(&clock, 10).store(store.clone())), 5);
    let stricter = guarded(lockout(&clock, 3).store(store));
    assert_eq!(stricter.statuses(["valid", "wrong", "valid"].map(keyed)), [200, 401, 429]);
}

#[test]
fn lock_for_ever_lasts_a_century() {
    let locks = lockout(&ManualClock::new(), 3).build().unwrap().locks();
    at_once(locks.set(ip("192.0.2.1"), Duration::MAX)).unwrap();
    assert_eq!(at_once(locks.list()).unwrap()[0].remaining.as_secs() / (365 * 86_400), 100);
}

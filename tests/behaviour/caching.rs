//! One caller's counts never reach another through a cache.

use std::convert::Infallible;

use bytes::Bytes;
use http::{HeaderValue, Response};
use http_body_util::Full;
use tower::{Layer, service_fn};
use tower_quota::{Headers, ManualClock, SlidingWindow};

use crate::support::*;

/// Whether a response with these header lines gets any counts, which must be so in every style or in none.
fn gets_counts(lines: &'static [&'static str]) -> bool {
    let answer = service_fn(move |_| async move {
        let headers = lines.iter().map(|line| line.split_once(": ").unwrap());
        let response =
            headers.fold(Response::builder(), |it, (name, value)| it.header(name, value));
        Ok::<_, Infallible>(response.body(Full::<Bytes>::default()).unwrap())
    });
    let limits = || limits(&ManualClock::new(), SlidingWindow::new(5, HOUR));
    let own = limits().headers(Headers::none()).headers_with(|_, headers| {
        headers.insert("x-left", HeaderValue::from(4));
    });
    let builders = [limits(), limits().headers(Headers::ietf()), own];
    let sent = builders.map(|builder| {
        builder.build().unwrap().layer(answer).ask(keyed("a")).head.headers.len() > lines.len()
    });
    assert_eq!(sent, [sent[0]; 3], "{lines:?}");
    sent[0]
}

#[test]
fn response_that_a_shared_cache_may_reuse_gets_no_counts() {
    for lines in [
        &["cache-control: public"][..],
        &["cache-control: no-transform,  PUBLIC"],
        &["cache-control: no-transform", "cache-control: s-maxage=60"],
        &["cache-control: max-age=0, s-maxage=60"],
        &["cache-control: max-age=60"],
        &[r#"cache-control: private="set-cookie", max-age=60"#],
        &["expires: Thu, 01 Jan 2099 00:00:00 GMT"],
        &["cache-control: no-store", "cdn-cache-control: max-age=60"],
        &["surrogate-control: max-age=60"],
        &["x-accel-expires: 60"],
    ] {
        assert!(!gets_counts(lines), "{lines:?}");
    }
}

#[test]
fn response_for_one_caller_keeps_its_counts() {
    for lines in [
        &[][..],
        &["cache-control: private, max-age=60"],
        &["cache-control: max-age=60", "cache-control: Private"],
        &["cache-control: no-store"],
        &["cache-control: no-cache"],
        &["cache-control: max-age=0, must-revalidate"],
        &["cache-control: private", "expires: Thu, 01 Jan 2099 00:00:00 GMT"],
        &["expires: 0"],
        &["cdn-cache-control: no-store"],
    ] {
        assert!(gets_counts(lines), "{lines:?}");
    }
}

#[test]
fn refusals_are_never_stored() {
    let limited = limited(limits(&ManualClock::new(), SlidingWindow::new(0, HOUR)));
    let locked = lockout(&ManualClock::new(), 1).build().unwrap().layer(Api::default());
    locked.ask(keyed("wrong"));
    for request in [keyed("a"), keyed("a").to("HEAD /"), keyed("a").to("GET /?connect=v1")] {
        for reply in [limited.ask(request.clone()), locked.ask(request)] {
            assert_eq!((reply.status, reply.header("cache-control")), (429, Some("no-store")));
        }
    }
}

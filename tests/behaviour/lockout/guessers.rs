//! A guesser learns no more verdicts than the threshold, wherever the guesses are.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use proptest::prelude::*;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Cause, LockoutBuilder, ManualClock, Refusal};

use super::site::*;
use crate::{model::seeded, support::*};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    Header,
    OtherHeader,
    Cookie,
    Query,
    Body,
}

const PLACES: [Place; 5] =
    [Place::Header, Place::OtherHeader, Place::Cookie, Place::Query, Place::Body];

fn carrying(secret: &str, place: Place, path: &str) -> Req {
    let post = request().to(&format!("POST {path}"));
    match place {
        Place::Header => post.header("content-length", "0").header("x-api-key", secret),
        Place::OtherHeader => post.header("content-length", "0").header("api-key", secret),
        Place::Cookie => post.header("content-length", "0").header("cookie", secret),
        Place::Query => post.header("content-length", "0").to(&format!("POST {path}?{secret}")),
        Place::Body => post.map(|_| Full::from(secret.to_owned())),
    }
}

/// `/public` admits anyone, and `/api` goes by `x-api-key`. Other paths look there last.
fn auth(request: &Req) -> Answer {
    let header = |name| request.headers().get(name).map(|value| value.as_bytes());
    let body = request.body().clone().into_inner();
    let secret = match request.uri().path() {
        "/public" => return status(200),
        "/api" => header("x-api-key"),
        _ => (body.as_deref())
            .or(request.uri().query().map(str::as_bytes))
            .or(header("cookie"))
            .or(header("api-key"))
            .or(header("x-api-key")),
    };
    match secret {
        Some(b"own" | b"right") => status(200),
        _ => challenge("Bearer"),
    }
}

fn guesses(place: Place, count: usize) -> impl Iterator<Item = Req> {
    (0..count).map(move |n| carrying(&format!("wrong-{n}"), place, "/any"))
}

#[test]
fn thousand_guesses_at_once_get_ten_verdicts_wherever_they_are() {
    for place in PLACES {
        let mut site = Site::new(auth);
        let ids = site.send(guesses(place, 999).chain([carrying("right", place, "/any")]));
        site.answer_all();
        assert_eq!((site.count(401), site.count(200)), (10, 0), "{place:?}");

        let [wrong, right] = [998, 999].map(|n| &site.replies[&ids[n]]);
        assert_eq!((&wrong.head.headers, &wrong.body), (&right.head.headers, &right.body));
        let code = if place == Place::Header { "RATE_LIMIT_EXCEEDED" } else { "RESPONSE_WITHHELD" };
        assert_eq!(right.json()["code"], code);
    }
}

#[test]
fn auth_that_outlasts_the_gates_slots_gives_ten_verdicts() {
    let mut site = Site::new(auth);
    site.send(guesses(Place::Header, 1_000));
    (0..7).for_each(|_| site.pass(SECOND / 2));
    assert_eq!(site.answer_round(), 40);
    assert_eq!([401, 503, 429].map(|status| site.count(status)), [10, 30, 960]);
}

#[test]
fn guesses_that_are_held_until_the_lock_is_over_are_still_withheld() {
    let mut site = Site::new(auth);
    site.send(guesses(Place::Body, 50).chain([carrying("right", Place::Body, "/any")]));
    guesses(Place::Header, 10).for_each(|guess| assert_eq!(site.call(guess), 401));
    site.pass(301 * SECOND);
    assert_eq!(site.call(carrying("own", Place::Header, "/any")), 200);
    site.answer_all();
    assert_eq!((site.count(503), site.is_locked()), (51, false));
}

#[test]
fn hanging_up_frees_no_slot_early() {
    let presets: [fn(LockoutBuilder) -> LockoutBuilder; 2] = [|it| it, LockoutBuilder::for_login];
    for preset in presets {
        let (mut site, mut reached) = (Site::with(preset, auth), 0);
        for round in 0..99 {
            let guess = |n| carrying(&format!("wrong-{round}-{n}"), Place::Header, "/any");
            let ids = site.send((0..10).map(guess));
            site.pass(20 * MILLISECOND);
            reached += site.at_auth().len();
            site.hang_up(&ids);
        }
        assert_eq!(reached, 20);
    }
}

#[test]
fn proven_credential_keeps_its_response_and_covers_one_guess_at_most() {
    let mut site = Site::new(auth);
    let covered =
        |secret, n| carrying(secret, Place::Body, "/any").header("x-api-key", format!("{n}"));
    (0..20).for_each(|n| assert_eq!(site.call(covered("own", n)), 200));
    let ids = site.send((0..20).map(|n| covered(if n == 1 { "wrong" } else { "right" }, n)));
    guesses(Place::Header, 10).for_each(|guess| assert_eq!(site.call(guess), 401));
    ids.iter().for_each(|&id| site.answer(id));
    assert_eq!(ids.iter().filter(|id| site.replies[id].status == 503).count(), 19);
    assert_eq!(site.replies[&ids[0]].status, 200);
}

#[test]
fn own_key_is_cover_for_one_grace_and_for_none_on_a_login_or_an_open_route() {
    let verdicts = |mut site: Site, is_open| {
        if is_open {
            assert_eq!(site.call(carrying("own", Place::Cookie, "/any").peer("192.0.2.2")), 200);
        }
        for guess in guesses(Place::Body, 200) {
            site.call(carrying("own", Place::Header, "/any"));
            site.call(guess.header("x-api-key", "own"));
        }
        site.count(401)
    };
    assert_eq!(verdicts(Site::new(auth), false), 64 + 10);
    assert_eq!(verdicts(Site::new(auth), true), 10);
    assert_eq!(verdicts(Site::with(LockoutBuilder::for_login, auth), false), 10);
}

#[test]
fn open_route_is_open_in_every_spelling() {
    let mut site = Site::new(auth);
    assert_eq!(site.call(carrying("own", Place::Cookie, "/any")), 200);
    let covered = |secret| carrying(secret, Place::Body, "//%61ny/").header("x-api-key", "junk");
    assert_eq!(site.call(covered("own")), 200);
    (0..20).for_each(|_| _ = site.call(covered("wrong")));
    assert_eq!(site.count(401), 10);
}

#[test]
fn withheld_response_keeps_the_requests_protocol() {
    let mut site = Site::new(auth);
    let grpc = request().header("content-type", "application/grpc-web+proto").to("POST /any");
    let ids = site.send([grpc, request().to("HEAD /any")]);
    guesses(Place::Header, 10).for_each(|guess| assert_eq!(site.call(guess), 401));
    site.answer_all();
    let [grpc, head] = [0, 1].map(|n| &site.replies[&ids[n]]);
    let fields = ["content-type", "grpc-status", "grpc-retry-pushback-ms"];
    assert_eq!(fields.map(|name| grpc.header(name).unwrap()), ["application/grpc-web", "14", "-1"]);
    assert_eq!((head.status, head.body.len(), head.retry_after()), (503, 0, None));
    assert_eq!(head.head.extensions.get::<Refusal>().unwrap().cause(), Cause::Withheld);
}

#[test]
fn grpc_stream_that_opened_before_the_lock_gives_no_verdict_after_it() {
    let streams = service_fn(async |request: Req| {
        let end = |code: u16| {
            Frame::trailers(HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.into())]))
        };
        let frames = match request.uri().path() {
            "/right" => vec![Frame::data(Bytes::from("secret")), end(0)],
            _ => vec![end(16)],
        };
        let body = StreamBody::new(stream::iter(frames.into_iter().map(Ok::<_, Infallible>)));
        Response::builder().header("content-type", "application/grpc").body(body)
    });
    let api = lockout(&ManualClock::new(), 2).build().unwrap().layer(streams);
    let heads = ["POST /wrong", "POST /wrong", "POST /wrong", "POST /right"]
        .map(|line| at_once(api.clone().oneshot(request().to(line))).unwrap());
    let ends = heads.map(|head| {
        let body = at_once(head.into_body().collect()).unwrap();
        (
            body.trailers().unwrap()["grpc-status"].to_str().unwrap().to_owned(),
            body.to_bytes().len(),
        )
    });
    assert_eq!(ends, ["16", "16", "14", "14"].map(|code| (code.to_owned(), 0)));
}

#[derive(Clone, Debug)]
enum Step {
    /// So many wrong guesses at once. With `cover`, they also have that in `x-api-key`.
    Guess {
        count: usize,
        place: Place,
        path: &'static str,
        cover: Option<&'static str>,
    },
    /// The right guess, behind the same kinds of cover.
    GuessRight {
        place: Place,
        cover: Option<&'static str>,
    },
    /// A call on the guesser's own account.
    Own {
        place: Place,
        path: &'static str,
        cover: Option<&'static str>,
    },
    /// Shows the next guesses to the public route first.
    Rehearse(usize),
    /// Answers some of the requests at auth, starting from one of them. The rest have slow bodies.
    Answer {
        from: usize,
        count: usize,
    },
    HangUp(usize),
    Pass(u64),
}

fn any_step() -> impl Strategy<Value = Step> {
    let place = || prop::sample::select(PLACES.to_vec());
    let path = || prop::sample::select(vec!["/any", "/any", "/api", "/public"]);
    let cover = || prop::option::of(prop::sample::select(vec!["own", "junk", "more-junk"]));
    prop_oneof![
        5 => (1..25_usize, place(), path(), cover()).prop_map(|(count, place, path, cover)| Step::Guess { count, place, path, cover }),
        2 => (place(), cover()).prop_map(|(place, cover)| Step::GuessRight { place, cover }),
        4 => (place(), path(), cover()).prop_map(|(place, path, cover)| Step::Own { place, path, cover }),
        1 => (1..12_usize).prop_map(Step::Rehearse),
        6 => (0..50_usize, 1..15_usize).prop_map(|(from, count)| Step::Answer { from, count }),
        1 => (1..10_usize).prop_map(Step::HangUp),
        3 => prop_oneof![6 => 0..1_500_u64, 1 => 20_000..70_000_u64].prop_map(Step::Pass),
    ]
}

fn covered(request: Req, cover: Option<&str>) -> Req {
    match cover {
        Some(cover) if !request.headers().contains_key("x-api-key") => {
            request.header("x-api-key", cover)
        }
        _ => request,
    }
}

proptest! {
    #![proptest_config(seeded(120))]

    #[test]
    fn no_mix_of_tricks_learns_more_verdicts_than_the_threshold(
        threshold in 1..8_usize,
        is_login in prop::bool::weighted(0.2),
        steps in prop::collection::vec(any_step(), 1..40),
    ) {
        let settings = |builder: LockoutBuilder| {
            let builder = builder.failures(threshold as u64, MINUTE).cooldown(MINUTE);
            if is_login { builder.for_login() } else { builder }
        };
        let mut site = Site::with(settings, auth);
        // As on any real site, a customer has used the route in the way that it is meant for.
        site.call(carrying("own", Place::Cookie, "/any").peer("198.51.100.1"));

        let (mut now, mut made) = (Duration::ZERO, 0);
        // For each guess: whether it is right, and when it was sent.
        let mut open = BTreeMap::new();
        // When each wrong guess got its 401, and when the guesser had had all that it may have.
        let (mut verdicts, mut spent_at) = (Vec::new(), Vec::new());
        for (turn, step) in steps.into_iter().enumerate() {
            match step {
                Step::Guess { count, place, path, cover } => {
                    let guess = |n| covered(carrying(&format!("wrong-{n}"), place, path), cover);
                    let ids = site.send((made..made + count).map(guess));
                    made += count;
                    if path == "/any" || path == "/api" && place == Place::Header {
                        open.extend(ids.into_iter().map(|id| (id, (false, turn))));
                    }
                }
                Step::GuessRight { place, cover } => {
                    let id = site.send([covered(carrying("right", place, "/any"), cover)])[0];
                    open.insert(id, (true, turn));
                }
                Step::Own { place, path, cover } => {
                    let id = site.send([covered(carrying("own", place, path), cover)])[0];
                    site.answer(id);
                }
                Step::Rehearse(count) => {
                    let junk = |n| carrying(&format!("wrong-{n}"), Place::Header, "/public");
                    site.send((made..made + count).map(junk)).into_iter().for_each(|id| site.answer(id));
                }
                Step::Answer { from, count } => {
                    let waiting = site.at_auth();
                    for id in waiting.iter().cycle().skip(from).take(count.min(waiting.len())) {
                        site.answer(*id);
                        match (open.remove(id), site.replies[id].status) {
                            (Some((false, _)), 401) => {
                                verdicts.push(now);
                                let recent = verdicts.iter().filter(|&&at| at + MINUTE > now).count();
                                prop_assert!(recent <= threshold, "{recent} verdicts");
                                spent_at.extend((recent == threshold).then_some(turn));
                            }
                            (Some((true, sent_at)), 200) => {
                                prop_assert!(spent_at.iter().all(|&at| at < sent_at), "logged in after a lock");
                            }
                            _ => {}
                        }
                    }
                }
                Step::HangUp(count) => {
                    let waiting = site.at_auth();
                    site.hang_up(&waiting[..count.min(waiting.len())]);
                }
                Step::Pass(millis) => {
                    now += Duration::from_millis(millis);
                    site.pass(Duration::from_millis(millis));
                }
            }
        }
    }
}

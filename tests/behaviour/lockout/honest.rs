//! Honest callers are not locked out for what their clients do by themselves.

use std::{cell::Cell, rc::Rc};

use http_body_util::Full;
use proptest::prelude::*;
use tower_quota::LockoutBuilder;

use super::site::*;
use crate::{model::seeded, support::*};

/// A token is a name and a generation, such as `alice.2`. It works until the generation is over.
fn token_site() -> (Site, Rc<Cell<u32>>) {
    let generation = Rc::new(Cell::new(0));
    let current = Rc::clone(&generation);
    let site = Site::new(move |request| {
        let body = request.body().clone().into_inner();
        match (request.uri().path(), request.headers().get("x-api-key")) {
            ("/login", _) => status(if body.unwrap() == "typo" { 401 } else { 200 }),
            (_, None) => challenge("Basic realm=\"api\""),
            (_, Some(token)) => match token.to_str().unwrap().split_once('.') {
                Some((_, of_token)) if of_token != current.get().to_string() => status(401),
                _ => status(200),
            },
        }
    });
    (site, generation)
}

fn login(password: &'static str) -> Req {
    request().to("POST /login").map(|_| Full::from(password))
}

/// How many more wrong keys it takes to lock the address.
fn failures_left(site: &mut Site) -> usize {
    let wrong = |n| keyed(format!("{n}.never")).header("x-wrong", "yes");
    (0..20).filter(|&n| site.call(wrong(n)) == 401).count()
}

#[test]
fn token_that_expires_under_parallel_calls_costs_nothing_on_its_route_and_one_failure_elsewhere() {
    for (used_at, left) in [("GET /page", 10), ("GET /other", 9)] {
        let (mut site, generation) = token_site();
        assert_eq!(site.call(keyed("alice.0").to(used_at)), 200);
        site.send((0..12).map(|n| keyed("alice.0").to(&format!("GET /page?part={n}"))));
        generation.set(1);
        site.answer_all();
        assert_eq!((site.count(401), site.call(keyed("alice.1"))), (12, 200));
        assert_eq!(failures_left(&mut site), left);
    }
}

#[test]
fn two_hundred_people_behind_one_address_refresh_within_a_minute() {
    let (mut site, generation) = token_site();
    let token = |person, generation| keyed(format!("{person}.{generation}"));
    site.send((0..200).map(|person| token(person, 0)));
    site.answer_all();
    generation.set(1);
    for person in 0..200 {
        assert_eq!([0, 1].map(|generation| site.call(token(person, generation))), [401, 200]);
        site.pass(250 * MILLISECOND);
    }
}

#[test]
fn retry_loop_on_an_expired_key_locks_once_its_grace_is_over() {
    for (pause, verdicts) in [(0, 64 + 10), (1_000, 5 + 10), (5_000, 1 + 10)] {
        let (mut site, generation) = token_site();
        assert_eq!(site.call(keyed("job.0")), 200);
        generation.set(1);
        while site.call(keyed("job.0")) == 401 {
            site.pass(pause * MILLISECOND);
        }
        assert_eq!((site.count(401), site.call(keyed("job.1"))), (verdicts, 429));
    }
}

#[test]
fn acceptance_holds_only_for_the_address_that_had_it() {
    let (mut site, generation) = token_site();
    assert_eq!(site.call(keyed("alice.0").peer("192.0.2.2")), 200);
    generation.set(1);
    assert_eq!((0..20).filter(|_| site.call(keyed("alice.0")) == 401).count(), 10);
}

#[test]
fn challenge_that_calls_a_token_expired_or_a_nonce_stale_is_believed() {
    // How many 401s of 100 one credential gets before the address is locked.
    let cases = [
        (r#"Bearer error="invalid_token", error_description="The access token expired""#, 64 + 9),
        (r#"Basic realm="a", bearer Error=expired_token"#, 64 + 9),
        (r#"Bearer error="invalid_token""#, 10),
        (r#"Bearer error_description="The token is invalid or has expired""#, 10),
        (r#"Bearer error_description="Invalid/expired token""#, 10),
        (r#"Bearer realm="error=\"expired\"""#, 10),
        (r#"Digest realm="a", nonce="b", stale=true"#, 100),
        (r#"digest realm="a", Stale="TRUE""#, 100),
        (r#"Digest realm="a, stale=true", stale=false"#, 10),
        (r#"Bearer stale=true"#, 10),
        (r#"Negotiate YWJj==, "expired"#, 10),
    ];
    for (text, verdicts) in cases {
        let mut site = Site::new(|_| challenge(text));
        assert_eq!((0..100).filter(|_| site.call(keyed("a")) == 401).count(), verdicts, "{text}");
    }
}

#[test]
fn challenge_counts_once_for_each_query_cookie_and_custom_header() {
    type Make = fn(usize) -> Req;
    let same: [Make; 6] = [
        |n| request().to(&format!("GET /repo-{n}/info/refs?service=git-upload-pack")),
        |n| request().header("x-request-id", n.to_string()).header("traceparent", n.to_string()),
        |n| request().header("cookie", "theme=dark").header("if-none-match", n.to_string()),
        |_| request().to("POST /").header("content-length", "0"),
        |_| request().header("content-type", "application/json"),
        |n| {
            ["a", "b"].repeat(2)[n % 2..][..2]
                .iter()
                .fold(request(), |it, name| it.header(name, "1"))
        },
    ];
    for (make, case) in same.into_iter().zip(0..) {
        let (mut site, _) = token_site();
        (0..50).for_each(|n| assert_eq!(site.call(make(n)), 401, "case {case}"));
        assert_eq!(failures_left(&mut site), 9);
    }
    let different: [Make; 7] = [
        |n| request().to(&format!("GET /?token={n}")),
        |n| request().header("cookie", "a=1").header("cookie", format!("session={n}")),
        |n| request().header("x-token", n.to_string()),
        |n| request().header("proxy-authorization", n.to_string()),
        |_| request().header("content-length", "5"),
        |_| request().header("transfer-encoding", "chunked"),
        |_| request().to("POST /"),
    ];
    for (make, case) in different.into_iter().zip(0..) {
        let (mut site, _) = token_site();
        assert_eq!((0..50).filter(|&n| site.call(make(n)) == 401).count(), 10, "case {case}");
    }
}

#[test]
fn unauthorized_with_no_challenge_counts_every_time() {
    let mut site = Site::new(|_| status(401));
    assert_eq!((0..50).filter(|_| site.call(request()) == 401).count(), 10);
}

#[test]
fn valid_callers_all_pass_however_narrow_the_gate() {
    let right =
        |request: &Req| status(if request.headers().contains_key("x-typo") { 401 } else { 200 });
    let mut logins = Site::with(LockoutBuilder::for_login, right);
    (0..9).for_each(|_| assert_eq!(logins.call(request().header("x-typo", "yes")), 401));
    logins.send((0..200).map(|_| request()));
    let mut signed = Site::new(right);
    signed.send((0..600).map(|n| keyed(format!("signature-{n}"))));

    for (mut site, callers) in [(logins, 200), (signed, 600)] {
        while !site.at_auth().is_empty() {
            site.pass(200 * MILLISECOND);
            site.answer_round();
        }
        assert_eq!(site.count(200), callers);
    }
}

#[test]
fn ignored_responses_do_not_count_and_a_predicate_that_panics_excuses_nothing() {
    let answer = |request: &Req| Api::default().answer(request);
    let with_status = |code: u16| keyed("key").header("x-status", code.to_string());
    let verdicts = |settings: fn(LockoutBuilder) -> LockoutBuilder, code| {
        let mut site = Site::with(settings, answer);
        (0..20).filter(|_| site.call(with_status(code)) == code).count()
    };
    assert_eq!(verdicts(|it| it.ignore(|response| response.status == 401), 401), 20);
    assert_eq!(verdicts(|it| it.ignore(|response| response.status == 403), 401), 10);
    assert_eq!(verdicts(|it| it.also_count(|_| true).ignore(|it| it.status == 403), 403), 20);
    assert_eq!(verdicts(|it| it.ignore(|response| response.headers["absent"] == "x"), 401), 10);
    for (code, count) in [(401, 10), (403, 10), (200, 20)] {
        assert_eq!(verdicts(|it| it.also_count(|head| head.headers["absent"] == "x"), code), count);
    }
}

#[derive(Clone, Debug)]
enum Step {
    /// One person's page makes so many calls at once.
    PageLoad {
        person: usize,
        calls: usize,
    },
    /// A client asks with no credential, and answers the challenge.
    ChallengeAndResponse {
        repo: usize,
    },
    NewKeys(usize),
    LogIn {
        has_typo: bool,
    },
    /// Every token that has been issued expires, also under the calls that are in progress.
    Expire,
    AnswerRound,
    Pass(u32),
}

fn any_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        12 => (0..30_usize, 1..13_usize).prop_map(|(person, calls)| Step::PageLoad { person, calls }),
        4 => (0..50_usize).prop_map(|repo| Step::ChallengeAndResponse { repo }),
        1 => prop_oneof![4 => 1..40_usize, 1 => Just(1_000)].prop_map(Step::NewKeys),
        3 => prop::bool::ANY.prop_map(|has_typo| Step::LogIn { has_typo }),
        2 => Just(Step::Expire),
        4 => Just(Step::AnswerRound),
        3 => (0..30_000_u32).prop_map(Step::Pass),
    ]
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn no_honest_caller_in_an_office_is_locked_or_refused(
        steps in prop::collection::vec(any_step(), 1..80),
    ) {
        let (mut site, generation) = token_site();
        // The generation of each person's token.
        let (mut tokens, mut keys_made, mut typos) = ([None; 30], 0, 0);
        let page = |person, token, part| keyed(format!("{person}.{token}")).to(&format!("GET /page?{part}"));
        for step in steps {
            match step {
                Step::PageLoad { person, calls } => {
                    // A client finds that its token has expired by using it, and then refreshes it.
                    if let Some(token) = tokens[person] {
                        site.send((0..calls).map(|part| page(person, token, part)));
                    }
                    if tokens[person] != Some(generation.get()) {
                        site.answer_all();
                        tokens[person] = Some(generation.get());
                        prop_assert_eq!(site.call(page(person, generation.get(), 0)), 200);
                    }
                }
                Step::ChallengeAndResponse { repo } => {
                    let line = format!("GET /{repo}/info/refs?service=git-upload-pack");
                    prop_assert_eq!(site.call(request().to(&line)), 401);
                    site.send([keyed("password").to(&line)]);
                }
                Step::NewKeys(count) => {
                    site.answer_all();
                    site.send((keys_made..keys_made + count).map(|n| keyed(format!("key-{n}"))));
                    keys_made += count;
                }
                Step::LogIn { has_typo } => {
                    if has_typo && typos < 8 {
                        typos += 1;
                        site.send([login("typo")]);
                    }
                    site.send([login("right")]);
                }
                Step::Expire => generation.set(generation.get() + 1),
                Step::AnswerRound => _ = site.answer_round(),
                Step::Pass(millis) => {
                    site.answer_all();
                    // Whoever has just had a 401 refreshes within the pause.
                    for (person, token) in tokens.iter_mut().enumerate() {
                        if token.is_some_and(|token| token != generation.get()) {
                            *token = Some(generation.get());
                            prop_assert_eq!(site.call(page(person, generation.get(), 0)), 200);
                        }
                    }
                    site.pass(millis * MILLISECOND);
                }
            }
        }
        site.answer_all();
        prop_assert_eq!((site.count(429), site.count(503), site.is_locked()), (0, 0, false));
    }
}

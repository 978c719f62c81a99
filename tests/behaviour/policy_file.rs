//! Policies read from TOML, JSON and YAML.

use std::time::Duration;

use tower_quota::{
    Concurrency, Credits, FixedWindow, Limit, Limiter, ManualClock, MemoryStore, Plan, Policy,
    SlidingWindow, TokenBucket, UsageCap,
};

use crate::support::*;

fn load(text: &str) -> Result<Limiter, String> {
    let policy = toml::from_str(text).map_err(|error| error.to_string())?;
    let limiter = Limiter::builder().policy(policy).clock(&ManualClock::new());
    limiter.store(MemoryStore::new()).build().map_err(|error| error.to_string())
}

/// `Debug` shows every setting of a plan.
#[track_caller]
fn assert_same(read: &impl std::fmt::Debug, built: &impl std::fmt::Debug) {
    assert_eq!(format!("{read:#?}"), format!("{built:#?}"));
}

#[test]
fn every_field_is_the_builders_setting() {
    let limits: [(&str, Limit); 10] = [
        ("kind = 'sliding-window'\ncount = 5\nper = '1h'", SlidingWindow::new(5, HOUR).into()),
        (
            "kind = 'token-bucket'\ncount = 5\nper = '1s'\nburst = 9\nname = 'a'",
            TokenBucket::new(5, SECOND).burst(9).name("a").into(),
        ),
        (
            "kind = 'fixed-window'\ncount = 5\nper = '1m'\nshadow = true\nmetered = false",
            FixedWindow::new(5, MINUTE).shadow().into(),
        ),
        ("kind = 'concurrency'\ncount = 5\nshadow = false", Concurrency::new(5).into()),
        (
            "kind = 'daily-cap'\ncount = 5\ntime_zone = 'Asia/Tokyo'",
            UsageCap::daily(5).time_zone("Asia/Tokyo").into(),
        ),
        (
            "kind = 'monthly-cap'\ncount = 5\nbilling_day = 15\nmetered = true",
            UsageCap::monthly(5).billing_day(15).metered().into(),
        ),
        (
            "kind = 'credits'\nrefund_on = [404, '5xx']",
            Credits::new().refund_on([404].into_iter().chain(500..600)).into(),
        ),
        (
            "kind = 'fixed-window'\ncount = 5\nper = '1m'\neach = ['key', 'model']\nunit = 'tokens'",
            FixedWindow::new(5, MINUTE).each("key").each("model").unit("tokens").into(),
        ),
        (
            "kind = 'concurrency'\ncount = 5\neach = 'model'",
            Concurrency::new(5).each("model").into(),
        ),
        ("kind = 'credits'\nrefund_on = []", Credits::new().refund_on([]).into()),
    ];
    for (text, built) in limits {
        assert_same(&toml::from_str::<Limit>(text).unwrap(), &built);
    }
    assert_same(&toml::from_str::<Plan>("unlimited = true").unwrap(), &Plan::unlimited());
}

#[test]
fn durations_read_as_people_write_them() {
    for (text, length) in [
        ("15m", 15 * MINUTE),
        ("15 min", 15 * MINUTE),
        (" 15 minutes ", 15 * MINUTE),
        ("1h", HOUR),
        ("1 hour", HOUR),
        ("1 Hour", HOUR),
        ("1H", HOUR),
        ("hour", HOUR),
        ("Minute", MINUTE),
        ("1h30m", 90 * MINUTE),
        ("1h 30m", 90 * MINUTE),
        ("1.5h", 90 * MINUTE),
        ("PT1H", HOUR),
        ("3600s", HOUR),
        ("250ms", Duration::from_millis(250)),
        ("24h", DAY),
        ("1d", DAY),
        ("2 weeks", 14 * DAY),
    ] {
        let read: Limit =
            toml::from_str(&format!("kind = 'fixed-window'\ncount = 1\nper = '{text}'")).unwrap();
        assert_same(&read, &Limit::from(FixedWindow::new(1, length)));
    }
}

const PLAIN: &str = r#"[plans."größer"]
limits = [{ name = "hourly", kind = "sliding-window", count = 10000, per = "1h" }]
routes = { "GET /search" = [{ kind = "concurrency", count = 2 }] }
[overrides]
acme = { hourly = 130 }
"203.0.113.7" = { hourly = 7 }
[default]
limits = [{ name = "hourly", kind = "sliding-window", count = 100, per = "1h" }]"#;

const LONGHAND: &str = "# Limits\n\n[[default.limits]]\n\tper='1h' # trailing\n\tcount   =   +100\nkind = 'sliding-window'\nname = 'hourly'\n\n\
    [[plans.'größer'.limits]]\nname = 'hourly'\nkind = 'sliding-window'\ncount = 10_000\nper = '60m'\n\n\
    [[plans.'größer'.routes.'get   /search']]\nkind = 'concurrency'\ncount = 2\n\n\
    [overrides.acme]\nhourly = 130\n[overrides.'203.0.113.7']\nhourly = 7\n\n\n";

const JSON: &str = r#"{
    "default": { "limits": [{ "name": "hourly", "kind": "sliding-window", "count": 100, "per": "1h" }] },
    "plans": { "gr\u00f6\u00dfer": {
        "limits": [{ "name": "hourly", "kind": "sliding-window", "count": 10000, "per": "1h" }],
        "routes": { "GET /search": [{ "kind": "concurrency", "count": 2 }] }
    } },
    "overrides": { "acme": { "hourly": 130 }, "203.0.113.7": { "hourly": 7 } }
}"#;

const YAML: &str = "---
default:
  limits:
    - { name: hourly, kind: sliding-window, count: 100, per: 1h }
plans:
  größer:
    limits:
      - name: hourly
        kind: sliding_window
        count: 10,000
        per: 1 Hour
        shadow: no
        burst:
    routes:
      GET /search:
        - { kind: Concurrency, count: '2' }
overrides:
  acme: { hourly: 130 }
  203.0.113.7:
    hourly: 7
";

/// Reads one limit, whose fields are given as JSON values, from TOML, JSON and YAML.
fn in_every_format(fields: &[(&str, &str)]) -> [Result<Limit, String>; 3] {
    let lines = |write: fn(&(&str, &str)) -> String| fields.iter().map(write).collect::<Vec<_>>();
    let toml = lines(|(name, value)| format!("{name} = {value}")).join("\n");
    let json = lines(|(name, value)| format!("{name:?}: {value}")).join(",");
    let yaml = lines(|(name, value)| format!("{name}: {value}")).join("\n");
    [
        toml::from_str(&toml).map_err(|error| error.to_string()),
        serde_json::from_str(&format!("{{{json}}}")).map_err(|error| error.to_string()),
        serde_norway::from_str(&yaml).map_err(|error| error.to_string()),
    ]
}

/// The fields of 10,000 an hour, with one of them spelled as `value`.
fn hourly_with<'a>(field: &str, value: &'a str) -> [(&'a str, &'a str); 4] {
    [("kind", r#""fixed-window""#), ("count", "10000"), ("per", r#""1h""#), ("metered", "true")]
        .map(|(name, usual)| (name, if name == field { value } else { usual }))
}

#[test]
fn spellings_that_people_type_load_as_the_clean_one() {
    for (field, spellings) in [
        ("kind", &["fixed_window", "FixedWindow", "FIXED_WINDOW", "fixed window"][..]),
        ("count", &["10000", " 10000 ", "10,000", "10_000", "10 000"]),
        ("per", &["1 Hour", "3600 s", "60 Minutes", "pt1h"]),
        ("metered", &["true", "True", "yes"]),
    ] {
        for spelling in spellings {
            for read in in_every_format(&hourly_with(field, &format!("{spelling:?}"))) {
                assert_same(&read.unwrap(), &Limit::from(FixedWindow::new(10_000, HOUR).metered()));
            }
        }
    }
    let cap = [
        ("kind", r#""monthlyCap""#),
        ("count", "5"),
        ("billingDay", r#""15""#),
        ("timezone", r#""UTC""#),
        ("refund-on", r#""5XX""#),
    ];
    for read in in_every_format(&cap) {
        let built = UsageCap::monthly(5).billing_day(15).time_zone("UTC").refund_on(500..600);
        assert_same(&read.unwrap(), &Limit::from(built));
    }
}

#[test]
fn spelling_that_could_be_another_number_is_refused_with_an_example() {
    let counts =
        [r#""10k""#, r#""1M""#, r#""10.000""#, "10.000", r#""1,5""#, r#""10,00""#, "1e4", r#""""#];
    let lengths = [
        r#""3,600s""#,
        r#""3.600s""#,
        r#""1,5h""#,
        r#""3 600s""#,
        r#""1M""#,
        r#""1mo""#,
        r#""1:30""#,
        "3600",
    ];
    for (field, values, example) in
        [("count", counts, "such as 10000"), ("per", lengths, r#""3600s""#)]
    {
        for value in values {
            for read in in_every_format(&hourly_with(field, value)) {
                assert!(
                    read.as_ref().is_err_and(|error| error.contains(example)),
                    "{value}: {read:?}"
                );
            }
        }
    }
}

#[test]
fn empty_tables_may_be_null() {
    let json = r#"{ "default": { "limits": [{ "kind": "concurrency", "count": 1 }], "routes": null, "unlimited": null },
        "plans": null, "overrides": null }"#;
    let yaml =
        "plans:\noverrides:\ndefault:\n  routes:\n  limits: [{ kind: concurrency, count: 1 }]";
    let built = Policy::new(Plan::new().limit(Concurrency::new(1)));
    assert_same(&serde_json::from_str::<Policy>(json).unwrap(), &built);
    assert_same(&serde_norway::from_str::<Policy>(yaml).unwrap(), &built);
}

#[test]
fn ordinary_variations_of_a_file_load_the_same() {
    let limits = |limiter: Limiter| {
        let search = limiter.plan("größer").route("GET /search");
        let usage = [
            at_once(limiter.usage("other")),
            at_once(limiter.usage("acme")),
            at_once(limiter.usage(ip("203.0.113.7"))),
            at_once(search.usage("other")),
        ];
        usage.into_iter().flatten().flatten().map(|allowance| allowance.limit()).collect::<Vec<_>>()
    };
    for text in [PLAIN, LONGHAND] {
        for saved in [
            text.into(),
            text.replace('\n', "\r\n"),
            format!("\u{feff}{text}"),
            format!("\u{feff}{text}\n").replace('\n', " \r\n"),
        ] {
            assert_eq!(limits(load(&saved).unwrap()), [100, 130, 7, 10_000, 2], "{saved}");
        }
    }
    let from_yaml = [YAML.into(), YAML.replace('\n', "\r\n")]
        .map(|text| serde_norway::from_str(&text).unwrap());
    for policy in from_yaml.into_iter().chain([serde_json::from_str(JSON).unwrap()]) {
        assert_eq!(
            limits(Limiter::builder().policy(policy).build().unwrap()),
            [100, 130, 7, 10_000, 2]
        );
    }
}

#[test]
fn mistake_in_a_limit_is_told_with_its_line_and_cause() {
    for (fields, cause) in [
        ("kind = 'fixed-window', count = 1, per = '1h', brust = 2", "unknown field `brust`"),
        ("kind = 'fixed-window', count = 1, per = '1h', burst = 2", "has no `burst`"),
        ("kind = 'concurrency', count = 1, metered = true", "has no `metered`"),
        ("kind = 'daily-cap', count = 1, billing_day = 2", "has no `billing_day`"),
        ("kind = 'credits', count = 1", "has no `count`"),
        ("kind = 'fixed-window', count = 1", "needs `per`"),
        ("kind = 'fixed-window', per = '1h'", "needs `count`"),
        ("count = 1, per = '1h'", "missing field `kind`"),
        ("kind = 'window', count = 1, per = '1h'", "`sliding-window`"),
        ("kind = 'fixed-window', count = -1, per = '1h'", "-1"),
        ("kind = 'fixed-window', count = 1.5, per = '1h'", "1.5"),
        ("kind = 'fixed-window', count = 1_000_000_000_000_000, per = '1h'", "is more than"),
        ("kind = 'fixed-window', count = 1, per = 60", r#"such as "500ms""#),
        ("kind = 'fixed-window', count = 1, per = '60'", r#"such as "500ms""#),
        ("kind = 'fixed-window', count = 1, per = '1 month'", "monthly-cap"),
        ("kind = 'fixed-window', count = 1, per = '-1h'", r#"such as "500ms""#),
        ("kind = 'fixed-window', count = 1, per = '0s'", "longer than zero"),
        ("kind = 'fixed-window', count = 1, per = '400d'", "366 days"),
        ("kind = 'daily-cap', count = 1, time_zone = 'Mars'", "Europe/Paris"),
        ("kind = 'daily-cap', count = 1, time_zone = 'UTC+2'", "+09:00"),
        ("kind = 'daily-cap', count = 1, time_zone = 'gmt-05:30'", "+09:00"),
        ("kind = 'credits', name = 'a b'", "limit name"),
        ("kind = 'credits', refund_on = ['3xx']", r#""4xx" or "5xx""#),
        ("kind = 'credits', refund_on = [5]", "not an HTTP status"),
    ] {
        let error = load(&format!("[default]\nlimits = [\n{{ kind = 'concurrency', count = 9, name = 'x' }},\n{{ {fields} }},\n]")).unwrap_err();
        assert!(error.contains("line 4") && error.contains(cause), "{error}");
    }
}

#[test]
fn mistake_in_the_whole_is_told_with_its_place_and_cause() {
    let fill = |text: &str| text.replace("LIMIT", "{ kind = 'concurrency', count = 1 }");
    for (text, place, cause) in [
        ("", "", "missing field `default`"),
        ("# nothing yet", "", "missing field `default`"),
        ("plans.pro.limits = [LIMIT]", "", "missing field `default`"),
        ("\n[default]", "line 2", "a plan needs `limits`"),
        ("\n[default]\nlimits = []", "line 2", "a plan needs `limits`"),
        ("\n[default]\nunlimited = true\nlimits = [LIMIT]", "line 2", "`unlimited = true` alone"),
        ("[default]\nlimit = [LIMIT]", "line 2", "unknown field `limit`"),
        ("default.limits = [LIMIT]\nplan.pro.limits = [LIMIT]", "line 2", "unknown field `plan`"),
        ("[default.routes]\n'GET /a' = []", "\"GET /a\"", "has no limits"),
        ("[default.routes]\n'GET /users/:id' = [LIMIT]", "line 2", "`{id}`"),
        ("[default.routes]\n'GET /a' = [LIMIT]\n'GET /a' = [LIMIT]", "line 3", "duplicate"),
        ("[default.routes]\n'GET /a' = [LIMIT]\n'head /a' = [LIMIT]", "\"GET /a\"", "listed twice"),
        (
            "[default.routes]\n'GET /a/{x}' = [LIMIT]\n'GET /a/{y}' = [LIMIT]",
            "GET /a/{y}",
            "conflict",
        ),
        (
            "default.unlimited = true\nplans.pro.limits = [LIMIT, LIMIT]",
            "plan \"pro\"",
            "two limits are called",
        ),
        (
            "default.limits = [LIMIT, LIMIT]\nplans.pro.unlimited = true",
            "the default plan",
            "two limits are called",
        ),
        ("default.limits = [LIMIT]\noverrides.acme.hourly = 5", "override", "\"hourly\""),
        ("default.limits = [LIMIT]\noverrides.'203.0.113.0/24'.a = 5", "line 2", "is a range"),
        (
            "default.limits = [LIMIT]\noverrides.'2001:db8::/48'.concurrency = 5",
            "override",
            "2001:db8::/48 is wider than the /56",
        ),
        ("default.limits = [LIMIT]\noverrides.acme = 5", "line 2", "{ hourly = 500 }"),
    ] {
        let error = load(&fill(text)).unwrap_err();
        assert!(error.contains(place) && error.contains(cause), "{text}: {error}");
    }
    let repeated = JSON.replace("\"203.0.113.7\"", "\"acme\"");
    let error = serde_json::from_str::<Policy>(&repeated).unwrap_err().to_string();
    assert!(
        error.contains("an account is listed twice at line 7") && !error.contains("acme"),
        "{error}"
    );
}

#[test]
fn no_part_of_the_examples_file_passes_for_the_whole() {
    let whole = include_str!("../../examples/policy.toml").trim_end();
    assert_eq!(at_once(load(whole).unwrap().usage("a")).unwrap()[0].limit(), 100);
    assert!((0..whole.len()).all(|length| load(&whole[..length]).is_err()));
}

#[test]
fn file_in_the_manual_loads() {
    let page = include_str!("../../docs/policy-file.md");
    let text = page.split("```toml").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(at_once(load(text).unwrap().usage("acme")).unwrap()[0].limit(), 500);
}

#[cfg(all(feature = "axum", feature = "persist"))]
mod reference_policies {
    use axum::Router;
    use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
    use tower_quota::{FileStore, RateLimitBuilder, RateLimitLayer};

    use super::*;
    use crate::servers::{
        examples::{partner_bucket, two_tier},
        metered_api::example as metered_api,
    };

    /// Sends the same bursts to an example's stack, and to one whose limits are from `file`.
    fn assert_agree(
        (limits, app): (impl Fn() -> RateLimitBuilder, impl Fn(RateLimitLayer) -> Router),
        file: &str,
        (keys, lines, burst, pause): (&[&str], &[&str], usize, Duration),
    ) {
        let clock = ManualClock::new();
        let [built, read] = [(); 2].map(|()| limits().clock(&clock).build().unwrap());
        read.limiter().replace(toml::from_str(file).unwrap()).unwrap();
        let stacks = [built, read].map(|limits| app(limits).with_state(()));

        let (mut random, mut refusals) = (Xoshiro256PlusPlus::seed_from_u64(1), 0);
        for request in keys.iter().flat_map(|key| lines.iter().map(|line| keyed(*key).to(line))) {
            for _ in 0..burst {
                let [mut one, mut other] =
                    stacks.each_ref().map(|stack| stack.ask(request.clone()).head);
                one.headers.remove("x-request-id");
                other.headers.remove("x-request-id");
                assert_eq!((one.status, &one.headers), (other.status, &other.headers));
                refusals += usize::from(one.status == 429);
                clock.advance(pause * random.random_range(0..6_u32).saturating_sub(3));
            }
        }
        assert!(refusals > 10, "{refusals}");
    }

    #[test]
    fn two_tier_as_a_file() {
        let file = "default.limits = [{ kind = 'sliding-window', count = 10_000, per = '1h' }]";
        let app = |limits| Router::new().route("/", axum::routing::get(async || ())).layer(limits);
        let traffic = (&["demo-a"][..], &["GET /"][..], 14_000, Duration::from_millis(600));
        assert_agree((|| two_tier::limits(new_store()), app), file, traffic);
    }

    #[test]
    fn partner_bucket_as_a_file() {
        let file =
            "default.limits = [{ kind = 'token-bucket', count = 20, per = '1s', burst = 20 }]";
        let traffic = (
            &["demo-a-1", "demo-a-2", "demo-b-1"][..],
            &["GET /v1/stats"][..],
            200,
            Duration::from_millis(70),
        );
        assert_agree((partner_bucket::limits, partner_bucket::app), file, traffic);
    }

    #[test]
    fn metered_api_as_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = || folder.path().join(rand::random::<u64>().to_string());
        let limits = || metered_api::limits(FileStore::open(path()).unwrap());
        let lines = [
            "GET /v2/posts/1",
            "GET /v2/search?n=7",
            "GET /v2/archive",
            "GET /v2/usage",
            "POST /v2/posts",
            "POST /v2/translations",
        ];
        let traffic = (&["demo-app-a", "demo-user-a"][..], &lines[..], 950, SECOND);
        assert_agree(
            (limits, metered_api::app),
            include_str!("fixtures/metered-api.toml"),
            traffic,
        );
    }
}

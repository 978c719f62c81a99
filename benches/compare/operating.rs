//! Overrides, the policy file, metrics and the client. No peer has these.

use tower_quota::{Headers, Key, Plan, Policy, RateLimitLayer};

use crate::{
    PLENTY, Row, baseline,
    harness::{API_KEY, Callers, Contender},
    hosts::Host,
    our_bucket, ours,
};

fn layer(policy: Policy) -> RateLimitLayer {
    let builder = RateLimitLayer::builder(Key::header(API_KEY)).headers(Headers::none());
    builder.policy(policy).build().unwrap()
}

fn with_overrides(accounts: impl Iterator<Item = String>, callers: &Callers) -> Contender {
    // A hundred different counts.
    let add = |policy: Policy, (account, turn): (_, u64)| {
        policy.override_count(account, "bucket-3600s", u64::from(PLENTY) + turn % 100)
    };
    let policy = accounts.zip(0..).fold(Policy::new(Plan::new().limit(our_bucket())), add);
    ours(layer(policy), callers, Host::Bare, 0)
}

fn strangers(count: u32) -> impl Iterator<Item = String> {
    (0..count).map(|account| format!("account-{account}"))
}

pub(crate) fn overrides(callers: &Callers, has_own: bool) -> Row {
    let own = callers.keys().filter(|_| has_own);
    Row {
        baseline: baseline(callers, Host::Bare),
        ours: with_overrides(own.chain(strangers(100_000)).take(100_000), callers),
        peers: vec![("one override", with_overrides(strangers(1), callers))],
    }
}

/// A call is one override's share of parsing a file and putting it in force.
#[cfg(feature = "serde")]
pub(crate) fn loading() -> Row {
    let contender = |count: u32| {
        let line = |account| format!("{account} = {{ hourly = 500 }}\n");
        let text = "default.limits = [{ name = 'hourly', kind = 'sliding-window', count = 9, per = '1h' }]\n";
        let text =
            [text, "[overrides]\n", &strangers(count).map(line).collect::<String>()].concat();
        let limiter = layer(toml::from_str(&text).unwrap()).limiter();
        Contender::new(move |calls| {
            let start = std::time::Instant::now();
            limiter.replace(toml::from_str(&text).unwrap()).unwrap();
            start.elapsed() * calls as u32 / count
        })
    };
    Row { baseline: None, ours: contender(100_000), peers: vec![("of 1,000", contender(1_000))] }
}

#[cfg(feature = "metrics")]
pub(crate) fn metrics(row: impl Fn() -> Row) -> Row {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let recorded = metrics::with_local_recorder(&recorder, &row);
    Row { peers: vec![("no recorder", row().ours)], ..recorded }
}

#[cfg(feature = "client")]
pub(crate) fn client(callers: &Callers, pace: Option<u64>) -> Row {
    use tower::Layer;
    use tower_quota::client::PoliteLayer;

    let builder =
        pace.into_iter().fold(PoliteLayer::builder(), |it, count| it.pace(count, crate::HOUR));
    let api = tower::service_fn(async |request| {
        drop(std::hint::black_box(request));
        Ok(http::Response::new(axum::body::Body::empty()))
    });
    let ours = Contender::service(builder.build().unwrap().layer(api), callers, crate::admitted(0));
    Row { baseline: crate::bare(callers), ours, peers: vec![] }
}

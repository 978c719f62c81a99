//! The request headers that clients, proxies and tracers add by themselves, and that hold no secret.
//!
//! Many differ from one request to the next, so they must not make a repeated challenge look new.

use http::HeaderName;

const NAMES: &[&str] = &[
    "accept",
    "b3",
    "baggage",
    "cache-control",
    "cdn-loop",
    "cf-connecting-ip",
    "cf-ipcountry",
    "cf-ray",
    "cf-visitor",
    "connection",
    "content-length",
    "content-type",
    "date",
    "depth",
    "dnt",
    "expect",
    "forwarded",
    "from",
    "grpc-timeout",
    "host",
    "http2-settings",
    "keep-alive",
    "max-forwards",
    "newrelic",
    "origin",
    "pragma",
    "priority",
    "proxy-connection",
    "range",
    "referer",
    "request-id",
    "sec-gpc",
    "sec-websocket-key",
    "sentry-trace",
    "te",
    "traceparent",
    "tracestate",
    "true-client-ip",
    "uber-trace-id",
    "upgrade",
    "upgrade-insecure-requests",
    "user-agent",
    "via",
    "x-amz-cf-id",
    "x-amzn-trace-id",
    "x-appgw-trace-id",
    "x-azure-ref",
    "x-cloud-trace-context",
    "x-correlation-id",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-port",
    "x-forwarded-proto",
    "x-real-ip",
    "x-request-id",
    "x-request-start",
    "x-varnish",
];

const PREFIXES: &[&str] =
    &["accept-", "cloudfront-", "if-", "sec-ch-", "sec-fetch-", "x-b3-", "x-datadog-", "x-envoy-"];

pub(super) fn is_standard(name: &HeaderName) -> bool {
    let name = name.as_str();
    NAMES.contains(&name) || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

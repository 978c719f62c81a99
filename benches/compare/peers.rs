//! The other limiters, each set up to be as fast as it can be without a coarser clock.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use axum::{body::Body, extract::ConnectInfo};
use governor::middleware::{NoOpMiddleware, StateInformationMiddleware};
use http::{HeaderValue, Request};
use rate_net::{Algorithm, Eviction, RateLimiter, tower::HeaderKey};
use tower_governor::{
    GovernorError, GovernorLayer, governor::GovernorConfigBuilder, key_extractor::KeyExtractor,
};

use crate::{PLENTY, harness::API_KEY};

/// Cloning the header's value copies no bytes.
#[derive(Clone)]
pub(crate) struct ByHeader;

impl KeyExtractor for ByHeader {
    type Key = HeaderValue;

    fn extract<T>(&self, request: &Request<T>) -> Result<HeaderValue, GovernorError> {
        request.headers().get(API_KEY).cloned().ok_or(GovernorError::UnableToExtractKey)
    }
}

#[derive(Clone)]
pub(crate) struct ByAddress;

impl KeyExtractor for ByAddress {
    type Key = std::net::IpAddr;

    fn extract<T>(&self, request: &Request<T>) -> Result<Self::Key, GovernorError> {
        let peer = request.extensions().get::<ConnectInfo<std::net::SocketAddr>>();
        peer.map(|peer| peer.ip()).ok_or(GovernorError::UnableToExtractKey)
    }
}

fn governor_config<K: KeyExtractor>(
    key: K,
    count: u32,
    period: Duration,
) -> GovernorConfigBuilder<K, NoOpMiddleware> {
    GovernorConfigBuilder::default().period(period / count).burst_size(count).key_extractor(key)
}

pub(crate) fn tower_governor<K: KeyExtractor>(
    key: K,
    count: u32,
    period: Duration,
) -> GovernorLayer<K, NoOpMiddleware, Body> {
    GovernorLayer::new(governor_config(key, count, period).finish().unwrap())
}

pub(crate) fn tower_governor_with_headers(
    count: u32,
    period: Duration,
) -> GovernorLayer<ByHeader, StateInformationMiddleware, Body> {
    GovernorLayer::new(governor_config(ByHeader, count, period).use_headers().finish().unwrap())
}

pub(crate) fn rate_net(
    algorithm: Algorithm,
    count: u32,
    period: Duration,
) -> rate_net::tower::RateLimitLayer<HeaderKey> {
    let limiter = RateLimiter::builder()
        .algorithm(algorithm)
        .quota(count, period)
        .eviction(Eviction::unbounded());
    // It would allocate for a longer key.
    let key = HeaderKey::new(API_KEY).with_digest_over(22);
    rate_net::tower::RateLimitLayer::shared(Arc::new(limiter.build()), key)
}

/// governor's own check, with its usual hasher and with its fastest. tower_governor takes no hasher.
pub(crate) fn governors() -> (impl Fn(&String) -> bool + Sync, impl Fn(&String) -> bool + Sync) {
    let quota = governor::Quota::per_hour(NonZeroU32::new(PLENTY).unwrap());
    let usual = governor::RateLimiter::keyed(quota);
    let fastest =
        governor::RateLimiter::dashmap_with_hasher(quota, hashbrown::DefaultHashBuilder::default());
    (
        move |key: &String| usual.check_key(key).is_ok(),
        move |key: &String| fastest.check_key(key).is_ok(),
    )
}

//! Exact rate limits and a 401 lockout for hyper, axum and tonic, as tower middleware.
//!
//! ```
//! use std::time::Duration;
//! use tower_quota::{
//!     ClientIp, Headers, Key, LockoutLayer, RateLimitLayer, RequestIdLayer, SlidingWindow, TokenBucket,
//! };
//!
//! let lockout = LockoutLayer::builder(ClientIp::peer())
//!     .failures(10, Duration::from_mins(1))
//!     .cooldown(Duration::from_mins(5))
//!     .build()?;
//!
//! let limits = RateLimitLayer::builder(Key::header("x-api-key"))
//!     .limit(SlidingWindow::new(10_000, Duration::from_hours(1)))
//!     .limit(TokenBucket::new(20, Duration::from_secs(1)).burst(20))
//!     .headers(Headers::default())
//!     .build()?;
//!
//! # let (router, auth) = (axum::Router::<()>::new(), tower::layer::util::Identity::new());
//! // The last is outermost: the lockout watches auth's verdicts, and limits count verified callers.
//! let app = router.layer(limits).layer(auth).layer(lockout).layer(RequestIdLayer::new());
//! # Ok::<(), tower_quota::BuildError>(())
//! ```
//!
//! The [`guide`] is the manual, with a page for each task.
//!
//! | To | Start at |
//! |---|---|
//! | Limit requests | [`RateLimitLayer`], with a [`Key`] and a [`SlidingWindow`] or [`TokenBucket`] |
//! | Sell plans | [`Policy`] and [`Plan`], with [`FixedWindow`], [`Concurrency`], [`UsageCap`] and [`Credits`] |
//! | Charge by work done | [`Meter`] |
//! | Stop key guessing | [`LockoutLayer`], with a [`ClientIp`] |
//! | Limit jobs or messages; read or reset usage | [`Limiter`] |
//! | Change what callers see | [`Headers`], [`Replies`], [`RequestIdLayer`] |
//! | Bound memory | [`MemoryStore`] |
//! | Test a policy | [`ManualClock`] |
//!
//! # Features
//!
//! - `axum` (default): axum's peer address and route template; a [`Refusal`] is an axum response.
//! - `bundled-time-zones` (default): a copy of the time zone database, for systems that have none.
//! - `tonic`: tonic's peer address and `Status` errors; a [`Refusal`] converts into a `Status`.
//! - `persist`: `FileStore`, which keeps caps, credits and locks across restarts.
//! - `redis`: `RedisStore`, which shares limits and locks among instances.
//! - `serde`: [`Policy`], [`Plan`] and [`Limit`] deserialize, from TOML or any other format.
//! - `metrics`: decisions and the state of stores go to the `metrics` facade.
//! - `client`: `client::PoliteLayer`, which retries and paces calls to a rate-limited API.
//! - `reqwest`: that Layer is also a middleware for `reqwest-middleware`.
//! - `governor`: `governor::Quota` converts into a [`TokenBucket`].

#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "client")]
pub mod client;
mod error;
mod key;
mod layer;
mod limit;
mod limiter;
mod reply;
mod store;
mod util;

#[cfg(feature = "persist")]
pub use crate::store::FileStore;
#[cfg(feature = "redis")]
pub use crate::store::{Outage, RedisStore};
pub use crate::{
    error::{BuildError, StoreError, StoreErrorKind, TopUpError},
    key::{ClientAddr, ClientIp, Key, KeyValue, RequestHead},
    layer::{
        lockout::{AuthenticatedLayer, Lock, LockoutBuilder, LockoutLayer, Locks},
        peer_addr::PeerAddrLayer,
        rate_limit::{RateLimitBuilder, RateLimitLayer},
        request_id::{RequestId, RequestIdLayer},
    },
    limit::{Concurrency, Credits, FixedWindow, Limit, SlidingWindow, TokenBucket, UsageCap},
    limiter::{Allowance, Limiter, LimiterBuilder, Meter, Permit, Plan, Policy, UsageEvent},
    reply::{Cause, Headers, Refusal, Replies, ResponseBody},
    store::{MemoryStore, Store, StoreStats, types::TopUp},
    util::{clock::ManualClock, digest::KeyDigest},
};

/// The services that the Layers make, and their futures. They are named only in type signatures.
pub mod service {
    pub use crate::layer::{
        lockout::{AuthenticatedService, LockoutFuture, LockoutService},
        peer_addr::PeerAddrService,
        rate_limit::{RateLimitFuture, RateLimitService},
        request_id::{RequestIdFuture, RequestIdService},
    };
}

// The manual's examples use every feature, so they are tested only when all of those are on.
#[cfg(any(
    all(doc, not(doctest)),
    all(
        doctest,
        feature = "axum",
        feature = "tonic",
        feature = "persist",
        feature = "redis",
        feature = "reqwest",
        feature = "serde",
        feature = "metrics"
    )
))]
pub mod guide;

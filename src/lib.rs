//! Exact rate limits and a 401 lockout for hyper, axum and tonic, as tower middleware.

mod clock;
mod decision;
mod digest;
mod error;
mod header_scan;
mod key;
mod limit;
mod limiter;
mod lockout;
mod log_budget;
mod rate_limit;
mod readiness;
mod registry;
mod reply;
mod request_id;
mod store;
mod time;

pub use crate::{
    clock::ManualClock,
    digest::KeyDigest,
    error::BuildError,
    key::{ClientAddr, ClientIp, Key, KeyValue, PeerAddrLayer, RequestHead},
    limit::{Limit, SlidingWindow, TokenBucket},
    limiter::{Allowance, Limiter, LimiterBuilder, Lock, Locks},
    lockout::{AuthenticatedLayer, LockoutBuilder, LockoutLayer},
    rate_limit::{RateLimitBuilder, RateLimitLayer},
    reply::{Cause, Headers, Refusal, Replies, ResponseBody},
    request_id::{RequestId, RequestIdLayer},
    store::{MemoryStore, Store, StoreError, StoreStats},
};

/// The services that the Layers make, and their futures. They are named only in type signatures.
pub mod service {
    pub use crate::{
        key::PeerAddrService,
        lockout::{AuthenticatedService, LockoutFuture, LockoutService},
        rate_limit::{RateLimitFuture, RateLimitService},
        request_id::{RequestIdFuture, RequestIdService},
    };
}

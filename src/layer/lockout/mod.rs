//! The Layer that locks out addresses which keep failing to authenticate.
//!
//! Counting verdicts is not enough, since a thousand guesses can be sent before the first comes
//! back. So the [`gate`] lets in no more unproven credentials than an address has failures left,
//! and whatever it cannot hold back has its response withheld once the lock is earned.
//!
//! A request goes through [`admit`] and becomes an [`attempt`]. Its response's [`outcome`] and the
//! lockout's [`history`] give a [`verdict`].

mod admit;
mod attempt;
mod authenticated;
mod builder;
mod gate;
mod guess;
mod history;
mod locks;
mod outcome;
mod seen;
mod standard_headers;
mod verdict;
mod warnings;

use std::sync::Arc;

use self::{admit::Lockout, attempt::Attempt};
pub use self::{
    authenticated::{AuthenticatedLayer, AuthenticatedService},
    builder::LockoutBuilder,
    locks::{Lock, Locks},
};
use super::future::service_and_future;
use crate::key::ClientIp;

/// Blocks an address after repeated 401s, even for valid keys.
///
/// Put it outside auth, so that it sees auth's verdicts. gRPC `UNAUTHENTICATED` counts as a 401.
/// A success clears nothing, retrying while locked extends nothing, and no reply tells how many
/// tries are left.
///
/// Guessing in parallel gains nothing. An address may have only as many unproven credentials
/// awaiting a verdict as it has failures left, and the rest queue. A request that is still in
/// progress when the lock is earned gets a 503, unless its credential is proven.
///
/// Honest clients are not locked out for what they do by themselves: the first failures of a token
/// that has just expired, and a repeated challenge to a request with no credential, do not count.
///
/// ```
/// use std::time::Duration;
/// use tower_quota::{ClientIp, LockoutLayer};
///
/// let lockout = LockoutLayer::builder(ClientIp::behind(["10.0.0.0/8"]))
///     .failures(10, Duration::from_mins(1))
///     .cooldown(Duration::from_mins(5))
///     .build()?;
/// # Ok::<(), tower_quota::BuildError>(())
/// ```
///
/// A route that checks a password needs [`for_login`](crate::guide::lockout#protect-a-login). The manual has
/// [the rest of the rules](crate::guide::lockout).
#[derive(Clone, Debug)]
pub struct LockoutLayer {
    shared: Arc<Lockout>,
}

impl LockoutLayer {
    /// Starts a lockout of 5 minutes after 10 failures in 60 seconds.
    pub fn builder(client_ip: ClientIp) -> LockoutBuilder {
        LockoutBuilder::new(client_ip)
    }

    /// A handle to list, set and lift locks.
    pub fn locks(&self) -> Locks {
        self.shared.locks.clone()
    }
}

service_and_future!(LockoutLayer, LockoutService, LockoutFuture, Lockout, Attempt, [Sized], |_| {
    false
});

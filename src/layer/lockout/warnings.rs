//! The log lines that say a lockout is set up in a way that hurts, and name the fix.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use http::HeaderName;

use crate::{
    key::ClientAddr,
    util::{
        log::{self, LogBudget},
        time::{MINUTE, Tick},
    },
};

/// Fewer valid requests than this in the gate's queue are only a burst.
const QUEUED_BEFORE_WARNING: u64 = 32;

pub(super) struct Warnings {
    has_named_silent_proxy: AtomicBool,
    valid_requests_queued: AtomicU64,
    /// Any caller can cause this line, so it must be neither once only nor unbounded.
    locked_proxies: LogBudget,
}

impl Warnings {
    pub(super) fn new() -> Self {
        Self {
            has_named_silent_proxy: AtomicBool::new(false),
            valid_requests_queued: AtomicU64::new(0),
            locked_proxies: LogBudget::new(10, MINUTE),
        }
    }

    /// `missing_header` gives the header that the proxy should have sent, if it should have.
    pub(super) fn proxy_named_nobody<'a>(
        &self,
        proxy: ClientAddr,
        missing_header: impl FnOnce() -> Option<&'a HeaderName>,
    ) {
        if !self.has_named_silent_proxy.load(Relaxed)
            && let Some(header) = missing_header()
            && !self.has_named_silent_proxy.swap(true, Relaxed)
        {
            let header = header.clone();
            log::emit(move || {
                tracing::warn!(
                    target: "tower_quota",
                    "{proxy} is trusted but sent a credential without `{header}`, so its failures lock \
                     nobody; if it is your proxy, have it send that header",
                )
            });
        }
    }

    pub(super) fn proxy_locked(&self, peer: ClientAddr, now: Tick) {
        if self.locked_proxies.take(now) {
            log::emit(move || {
                tracing::error!(
                    target: "tower_quota",
                    "{peer} has earned a lock, and sends forwarding headers; if it is your proxy, that \
                     locks out everyone behind it, so put its range in `ClientIp::behind([..])`",
                )
            });
        }
    }

    pub(super) fn valid_request_queued(&self) {
        if self.valid_requests_queued.fetch_add(1, Relaxed) + 1 == QUEUED_BEFORE_WARNING {
            log::emit(move || {
                tracing::warn!(
                    target: "tower_quota",
                    "valid requests keep queuing in the lockout behind other requests' handlers; put \
                     `AuthenticatedLayer` just inside auth, so that they wait only for auth; if the \
                     handler is the auth, as in a login, there is nothing to change",
                )
            });
        }
    }
}

//! A request that has been let in, until auth's verdict on it is known.

use std::{mem, sync::Arc};

use http::{Extensions, HeaderMap, Response, response::Parts};
use parking_lot::Mutex;

use super::{Lockout, gate::Pass, marker::Listeners, proofs::Claim};
use crate::{
    ClientAddr,
    reply::{BodyGuard, Guard, Status},
    time::Tick,
};

pub(super) struct Attempt {
    pub(super) lockout: Arc<Lockout>,
    pub(super) address: ClientAddr,
    claim: Option<Claim>,
    pub(super) admitted: Tick,
    /// Dropping this frees the request's slot in the gate.
    held: Option<Arc<Held>>,
}

/// The part of an attempt that an early verdict can reach.
pub(super) struct Held {
    lockout: Arc<Lockout>,
    claim: Option<Claim>,
    pass: Mutex<Option<Pass>>,
}

impl Attempt {
    #[inline(always)]
    pub(super) fn new(
        lockout: &Arc<Lockout>,
        address: ClientAddr,
        claim: Option<Claim>,
        admitted: Tick,
    ) -> Self {
        Self { lockout: Arc::clone(lockout), address, claim, admitted, held: None }
    }

    /// For a request that has come through the gate.
    pub(super) fn hold(&mut self, pass: Pass) {
        let lockout = Arc::clone(&self.lockout);
        lockout.decisions.admitted.increment(1);
        self.held =
            Some(Arc::new(Held { lockout, claim: self.claim, pass: Mutex::new(Some(pass)) }));
    }

    /// Lets an [`AuthenticatedLayer`](super::AuthenticatedLayer) free this attempt's slot.
    #[inline]
    pub(super) fn listen(&self, extensions: &mut Extensions) {
        if let Some(held) = &self.held {
            extensions.get_or_insert_default::<Listeners>().add(held);
        }
    }

    /// A quick test that passes only responses with which [`on_response`](Self::on_response) would do nothing.
    #[inline(always)]
    pub(super) fn ignores<B>(&self, response: &Response<B>) -> bool {
        self.held.is_none()
            && self.lockout.also_fails.is_empty()
            && Status::of(response).is_some_and(|status| status != Status::UNAUTHORIZED)
    }

    #[inline(never)]
    pub(super) fn on_response<B>(mut self, response: &mut Response<B>) -> Option<Guard> {
        let status = if self.fails_by_predicate(response) {
            Some(Status::UNAUTHORIZED)
        } else {
            Status::of(response)
        };
        self.record(status);
        status.is_none().then(|| Guard::new(self))
    }

    /// Predicates take a response's head, which can be had only by taking the response apart.
    fn fails_by_predicate<B>(&self, response: &mut Response<B>) -> bool {
        if self.lockout.also_fails.is_empty() {
            return false;
        }
        let (mut head, ()) = Response::new(()).into_parts();
        (head.status, head.version) = (response.status(), response.version());
        let mut swap = |head: &mut Parts| {
            mem::swap(&mut head.headers, response.headers_mut());
            mem::swap(&mut head.extensions, response.extensions_mut());
        };
        swap(&mut head);
        let is_failure = self.lockout.also_fails.iter().any(|fails| fails(&head));
        swap(&mut head);
        is_failure
    }

    #[cold]
    pub(super) fn on_error<E: 'static>(mut self, error: &E) {
        self.record(Some(Status::of_error(error)));
    }

    /// Frees the slot. A status that is neither a success nor a failure, such as a 404, does no more.
    fn record(&mut self, status: Option<Status>) {
        let (lockout, held) = (&self.lockout, self.held.take());
        match (status, self.claim) {
            (Some(status), Some(claim)) if status.is_success() => lockout.proofs.insert(claim),
            (Some(Status::UNAUTHORIZED), claim) => {
                claim.inspect(|&claim| lockout.proofs.remove(claim));
                // The slot is freed only afterwards, so that the next in the queue meets the new count.
                lockout.locks.count_failure(self.address, self.admitted, held);
            }
            _ => {}
        }
    }
}

impl BodyGuard for Attempt {
    fn on_trailers(&mut self, trailers: &HeaderMap) {
        self.record(Status::of_trailers(trailers));
    }
}

impl Held {
    pub(super) fn accept(&self) {
        if let Some(claim) = self.claim {
            self.lockout.proofs.insert(claim);
        }
        let pass = self.pass.lock().take();
        drop(pass);
    }
}

//! A request that has been let in, until auth's verdict on it is known.

use std::{mem, sync::Arc};

use http::{Extensions, HeaderMap, Response, StatusCode, response::Parts};
use parking_lot::Mutex;

use super::{Lockout, gate::Pass, marker::Listeners, proofs::Claim};
use crate::{
    ClientAddr,
    reply::{BodyGuard, GrpcCode, Guard, Status},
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

#[derive(Clone, Copy)]
enum Verdict {
    Accepted,
    Failed,
    /// Neither, such as a 404 or a 500.
    Unclear,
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
            && matches!(Status::of(response), Status::Http(status) if status != StatusCode::UNAUTHORIZED)
    }

    /// Goes by the response alone: tonic answers in gRPC whatever content type was sent.
    #[inline(never)]
    pub(super) fn on_response<B>(mut self, response: &mut Response<B>) -> Option<Guard> {
        let status = Status::of(response);
        let is_failure =
            response.status() == StatusCode::UNAUTHORIZED || self.fails_by_predicate(response);
        self.record(match status {
            _ if is_failure => Verdict::Failed,
            Status::Grpc(code) => Verdict::of_grpc(code),
            Status::Http(status) if status.is_success() => Verdict::Accepted,
            Status::Http(_) | Status::InTrailers => Verdict::Unclear,
        });
        (matches!(status, Status::InTrailers) && !is_failure).then(|| Guard::new(self))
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
        self.record(GrpcCode::of_error(error).map_or(Verdict::Unclear, Verdict::of_grpc));
    }

    fn record(&mut self, verdict: Verdict) {
        let (lockout, held) = (&self.lockout, self.held.take());
        match (verdict, self.claim) {
            (Verdict::Accepted, Some(claim)) => lockout.proofs.insert(claim),
            (Verdict::Failed, claim) => {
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
        self.record(GrpcCode::of(trailers).map_or(Verdict::Unclear, Verdict::of_grpc));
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

impl Verdict {
    fn of_grpc(code: GrpcCode) -> Self {
        match code {
            GrpcCode::OK => Self::Accepted,
            GrpcCode::UNAUTHENTICATED => Self::Failed,
            _ => Self::Unclear,
        }
    }
}

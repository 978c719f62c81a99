//! A request that has been let in, until auth's verdict on it is known.

use std::sync::Arc;

use http::{Extensions, HeaderMap, Response, StatusCode, header::CONTENT_TYPE, response::Parts};
use parking_lot::Mutex;

use super::{
    Lockout,
    gate::{Barred, Pass, Place, Turn},
    marker::Listeners,
    proofs::Claim,
};
use crate::{
    ClientAddr, Refusal, RequestHead, ResponseBody,
    decision::{Footing, Wait},
    reply::{BodyGuard, GrpcCode, is_grpc},
    time::Tick,
};

pub(super) struct Attempt {
    lockout: Arc<Lockout>,
    address: ClientAddr,
    claim: Option<Claim>,
    admitted: Tick,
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
    /// A gRPC call has begun, and its status will come in the trailers.
    InTrailers,
}

impl Attempt {
    #[inline]
    pub(super) fn new(
        lockout: Arc<Lockout>,
        address: ClientAddr,
        claim: Option<Claim>,
        admitted: Tick,
    ) -> Self {
        Self { lockout, address, claim, admitted, held: None }
    }

    /// For a request that has come through the gate.
    pub(super) fn hold(&mut self, pass: Pass) {
        self.lockout.decisions.admitted.increment(1);
        let held = Held {
            lockout: Arc::clone(&self.lockout),
            claim: self.claim,
            pass: Mutex::new(Some(pass)),
        };
        self.held = Some(Arc::new(held));
    }

    /// For a request that has waited, and is let in only now.
    pub(super) fn admit(&mut self, pass: Pass) {
        self.admitted = self.lockout.locks.now().tick;
        self.hold(pass);
    }

    /// Waits for a place in the gate, and then for any news of the address from other instances.
    pub(super) fn wait_for(&self, place: Place) -> Wait<Result<Turn, Barred>> {
        let (locks, client) = (self.lockout.locks.clone(), self.address);
        Box::pin(async move {
            let turn = place.wait().await?;
            match locks.look_up((locks.digest(client), client), locks.now()).get().await {
                Footing::Record | Footing::Trust => Ok(turn),
                Footing::None => Err(Barred::UNAVAILABLE),
            }
        })
    }

    pub(super) fn refuse(&self, barred: Barred, request: RequestHead<'_>) -> Refusal {
        self.lockout.refuse(barred, self.address, request)
    }

    /// Lets an [`AuthenticatedLayer`](super::AuthenticatedLayer) free this attempt's slot.
    #[inline]
    pub(super) fn listen(&self, extensions: &mut Extensions) {
        if let Some(held) = &self.held {
            extensions.get_or_insert_default::<Listeners>().add(held);
        }
    }

    #[inline]
    pub(super) fn on_response<B>(mut self, response: Response<B>) -> Response<ResponseBody<B>> {
        let (head, body) = response.into_parts();
        let verdict = self.verdict_of(&head);
        self.record(verdict);
        let body = match verdict {
            Verdict::InTrailers => ResponseBody::guarded(body, self),
            _ => ResponseBody::inner(body),
        };
        Response::from_parts(head, body)
    }

    pub(super) fn on_error<E: 'static>(mut self, error: &E) {
        self.record(GrpcCode::of_error(error).map_or(Verdict::Unclear, Verdict::of_grpc));
    }

    /// Goes by the response alone: tonic answers in gRPC whatever content type was sent.
    #[inline]
    fn verdict_of(&self, head: &Parts) -> Verdict {
        if head.status == StatusCode::UNAUTHORIZED
            || self.lockout.also_fails.iter().any(|fails| fails(head))
        {
            return Verdict::Failed;
        }
        match GrpcCode::of(&head.headers) {
            Some(code) => Verdict::of_grpc(code),
            None if head.headers.get(CONTENT_TYPE).is_some_and(is_grpc) => Verdict::InTrailers,
            None if head.status.is_success() => Verdict::Accepted,
            None => Verdict::Unclear,
        }
    }

    #[inline]
    fn record(&mut self, verdict: Verdict) {
        match (verdict, self.claim) {
            (Verdict::Accepted, Some(claim)) => self.lockout.proofs.insert(claim),
            (Verdict::Failed, claim) => {
                claim.inspect(|&claim| self.lockout.proofs.remove(claim));
                // The slot is freed only afterwards, so that the next in the queue meets the new count.
                self.lockout.locks.count_failure(self.address, self.admitted, self.held.take());
            }
            _ => {}
        }
        self.held = None;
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

//! What a [`RateLimitLayer`](super::RateLimitLayer) does with an admitted request's response.

use http::{HeaderMap, Request, Response};

use super::admit::Decided;
use crate::{
    layer::future::{OnResponse, Step},
    limiter::{Admitted, Ending, OpenLedger},
    reply::{BodyGuard, Guard, Refusal, Rejection, Status, Trio},
};

/// A request that has been charged and let in.
pub(super) struct Charged {
    pub(super) admitted: Admitted,
    /// The headers of a final charge. A ledger makes its own, from what the request comes to owe.
    pub(super) trio: Option<Trio>,
    pub(super) keeps_charge: bool,
}

impl OnResponse for Charged {
    type Answer = Decided;

    fn resume<B>(answer: Decided, request: &mut Request<B>) -> Step<Self> {
        answer.resume(request)
    }

    #[inline(always)]
    fn on_routine<B>(&self, response: &mut Response<B>) -> bool {
        let is_routine = matches!(self.admitted, Admitted::Final { .. })
            && response.extensions().get::<Refusal>().is_none();
        if is_routine && let Some(trio) = &self.trio {
            trio.write_on_admission(response);
        }
        is_routine
    }

    #[inline(never)]
    fn on_response<B>(
        self,
        response: &mut Response<B>,
        has_ended: bool,
    ) -> Result<Option<Guard>, Rejection> {
        let refusal = response.extensions().get::<Refusal>();
        let is_from_layer = refusal.is_some_and(Refusal::is_from_layer);
        let Some(mut ledger) = self.admitted.into_ledger() else {
            return Ok(None);
        };
        let ending = match Status::of(response) {
            _ if is_from_layer && !self.keeps_charge => Ending::Cancelled,
            Some(Status(status)) if !is_from_layer => Ending::Status(status),
            _ => Ending::Unknown,
        };
        ledger.set_ending(ending);
        let goes_on =
            !is_from_layer && !has_ended && (ending == Ending::Unknown || ledger.outlasts_status());
        ledger.on_head(goes_on);

        let responder = ledger.responder();
        match refusal.map(|refusal| refusal.is_from(responder) && refusal.limit_name().is_some()) {
            Some(true) => {}
            Some(false) => responder.write_around_refusal(&ledger.report(), response.headers_mut()),
            None => responder.write_on_admission(|| ledger.report(), response),
        }
        Ok(goes_on.then(|| Guard::new(ledger)))
    }

    #[cold]
    fn on_error<E: 'static>(self, error: &E) -> Result<(), Rejection> {
        self.admitted.end(Ending::Status(Status::of_error(error).0));
        Ok(())
    }
}

impl BodyGuard for OpenLedger {
    fn on_frame(&mut self, trailers: Option<&HeaderMap>) -> Option<HeaderMap> {
        self.set_ending(Ending::Status(Status::of_trailers(trailers?)?.0));
        None
    }
}

//! What a Layer does with an admitted request's response.

use http::{HeaderMap, Response};
use http_body::Body;

use crate::{
    KeyDigest, Refusal,
    decision::Standings,
    limiter::{OpenTab, Outcome, SetRef},
    reply::{BodyGuard, Guard, Prepared, Snapshot, Status},
    time::{Micros, Tick},
};

/// What an admitted request was charged.
pub(super) struct Receipt {
    pub(super) rule_set: SetRef,
    pub(super) key: KeyDigest,
    pub(super) stamp: Tick,
    /// The units to give back if an inner Layer refuses.
    pub(super) refundable: u64,
    pub(super) errand: Option<Box<Errand>>,
}

/// Work to do on every response, and not only on an inner refusal.
pub(super) enum Errand {
    Headers(Prepared),
    Settle(Settlement),
}

pub(super) struct Settlement {
    pub(super) tab: OpenTab,
    /// The outcome if an inner Layer refuses.
    pub(super) if_refused: Outcome,
    /// As of the admission. Empty if no headers are sent.
    pub(super) standings: Standings,
    pub(super) unix: Micros,
}

impl Receipt {
    /// A quick test that passes only responses which [`amend`](Self::amend) would leave alone.
    #[inline(always)]
    pub(super) fn ignores<B>(&self, response: &Response<B>) -> bool {
        self.errand.is_none() && response.extensions().is_empty()
    }

    #[inline(never)]
    pub(super) fn amend<B: Body>(&mut self, response: &mut Response<B>) -> Option<Guard> {
        let by_layer = response.extensions().get().map(Refusal::is_from_layer);
        if let Some(errand) = self.errand.take_if(|errand| matches!(**errand, Errand::Settle(_)))
            && let Errand::Settle(settlement) = *errand
        {
            return settlement.on_response(response, by_layer);
        }
        match (by_layer, self.errand.as_deref()) {
            (Some(by_layer), _) => self.on_inner_refusal(by_layer, response.headers_mut()),
            (None, Some(Errand::Headers(headers))) => headers.write(response.headers_mut()),
            (None, _) => {}
        }
        None
    }

    #[cold]
    pub(super) fn on_error<E: 'static>(&mut self, error: &E) {
        if let Some(Errand::Settle(settlement)) = self.errand.take().as_deref() {
            settlement.tab.set_outcome(Outcome::Status(Status::of_error(error).0));
        }
    }

    #[cold]
    fn on_inner_refusal(&self, by_layer: bool, headers: &mut HeaderMap) {
        let Some(set) = self.rule_set.get() else {
            return;
        };
        if by_layer {
            set.refund(self.key, self.stamp, self.refundable);
        }
        set.voice().headers.write_around_refusal(headers, &set.rules);
    }
}

impl Settlement {
    /// `by_layer` is given for a refusal of this crate's.
    fn on_response<B: Body>(
        mut self,
        response: &mut Response<B>,
        by_layer: Option<bool>,
    ) -> Option<Guard> {
        let outcome = match Status::of(response) {
            _ if by_layer == Some(true) => self.if_refused,
            Some(Status(status)) => Outcome::Status(status),
            None => Outcome::Unknown,
        };
        self.tab.set_outcome(outcome);

        let set = self.tab.rule_set();
        if by_layer.is_some() {
            set.voice().headers.write_around_refusal(response.headers_mut(), &set.rules);
        } else if !self.standings.is_empty() {
            self.tab.update(&mut self.standings);
            let snapshot = Snapshot {
                rules: &set.rules,
                standings: &self.standings,
                unix: self.unix,
                shortfall: None,
            };
            if let Some(headers) = set.voice().headers.prepare(snapshot) {
                headers.write(response.headers_mut());
            }
        }

        let goes_on = outcome == Outcome::Unknown || self.tab.outlasts_status();
        (goes_on && by_layer != Some(true) && !response.body().is_end_stream())
            .then(|| Guard::new(self.tab))
    }
}

impl BodyGuard for OpenTab {
    fn on_frame(&mut self, trailers: Option<&HeaderMap>) -> Option<HeaderMap> {
        self.set_outcome(Outcome::Status(Status::of_trailers(trailers?)?.0));
        None
    }
}

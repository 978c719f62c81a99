//! What a Layer does with an admitted request's response.

use http::{HeaderMap, Response};

use crate::{
    KeyDigest, Limiter, Refusal, ResponseBody, registry::Ticket, reply::Prepared, time::Tick,
};

/// What an admitted request was charged, and what its caller is to be told.
pub(super) struct Receipt {
    pub(super) limiter: Ticket,
    pub(super) key: KeyDigest,
    pub(super) stamp: Tick,
    /// The units to give back if an inner Layer refuses.
    pub(super) refundable: u64,
    pub(super) headers: Option<Prepared>,
}

impl Receipt {
    /// A quick test that passes only responses which [`amend`](Self::amend) would leave alone.
    #[inline(always)]
    pub(super) fn ignores<B>(&self, response: &Response<B>) -> bool {
        self.headers.is_none() && response.extensions().is_empty()
    }

    #[inline(never)]
    pub(super) fn amend<B>(&self, mut response: Response<B>) -> Response<ResponseBody<B>> {
        if let Some(by_layer) = response.extensions().get().map(Refusal::is_from_layer) {
            self.on_inner_refusal(by_layer, response.headers_mut());
        } else if let Some(headers) = &self.headers {
            headers.write(response.headers_mut());
        }
        response.map(ResponseBody::inner)
    }

    #[cold]
    fn on_inner_refusal(&self, by_layer: bool, headers: &mut HeaderMap) {
        let Some(limiter) = Limiter::find(self.limiter) else {
            return;
        };
        if by_layer {
            limiter.refund(self.key, self.stamp, self.refundable);
        }
        limiter.voice().headers.write_around_refusal(headers, limiter.rules());
    }
}

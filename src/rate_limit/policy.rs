//! What a Layer does with a request, and then with its response.

use http::{Extensions, HeaderMap};

use crate::{
    Allowance, Cause, ClientAddr, KeyDigest, KeyValue, Limiter, Refusal, RequestHead, RequestId,
    key::{Exemptions, NO_PEER_FIX, NoKey, Resolver, Source, peer_ip},
    limiter::Receipt,
    reply::Subject,
};

#[derive(Debug)]
pub(super) struct Policy {
    pub(super) limiter: Limiter,
    pub(super) key: Source,
    pub(super) resolver: Option<Resolver>,
    pub(super) exemptions: Exemptions,
    pub(super) refunds: bool,
    pub(super) exposes_allowance: bool,
}

impl Policy {
    /// Charges the request. An exempt one has no receipt.
    #[inline]
    pub(super) fn admit(&self, request: RequestHead<'_>) -> Result<Option<Receipt>, Refusal> {
        if self.exemptions.covers_request(request) {
            return Ok(None);
        }
        if self.exemptions.has_addresses() {
            match self.resolver.as_ref().and_then(|resolver| resolver.client(request)) {
                Some(client) if self.exemptions.covers_client(&client) => return Ok(None),
                Some(_) => {}
                None => return Err(self.refuse_miswired(NO_PEER_FIX, request)),
            }
        }
        let key = match self.key.read(request) {
            Ok(value) => self.limiter.digest_of(&value),
            Err(NoKey::Absent) => self.limiter.digest(KeyValue::shared()),
            Err(NoKey::Miswired { fix }) => return Err(self.refuse_miswired(fix, request)),
            Err(NoKey::Conflict) => return Err(self.refuse_conflict(request)),
        };
        let with_standings =
            self.exposes_allowance || self.limiter.voice().headers.are_sent_on_admission();
        let caller = Caller { policy: self, request, key: Some(key) };
        self.limiter.charge(key, 1, with_standings, &caller).map(Some)
    }

    /// Shows handlers the allowance, unless an outer Layer has shown a tighter one.
    pub(super) fn expose(&self, receipt: &Receipt, extensions: &mut Extensions) {
        let allowance = self.limiter.tightest(receipt);
        if extensions.get::<Allowance>().is_none_or(|outer| allowance.is_tighter_than(outer)) {
            extensions.insert(allowance);
        }
    }

    /// Reports the key's standing on an admitted request's response.
    #[inline]
    pub(super) fn report(&self, receipt: &Receipt, headers: &mut HeaderMap) {
        let style = self.limiter.voice().headers;
        if style.are_sent_on_admission() {
            style.write(headers, self.limiter.snapshot(receipt));
        }
    }

    /// Deals with an admitted request that something further in has refused.
    #[cold]
    pub(super) fn concede(&self, receipt: &Receipt, by_layer: bool, headers: &mut HeaderMap) {
        if by_layer && self.refunds {
            self.limiter.refund(receipt);
        }
        self.limiter.voice().headers.write_around_refusal(headers, self.limiter.rules());
    }

    #[cold]
    fn refuse_miswired(&self, fix: &str, request: RequestHead<'_>) -> Refusal {
        let caller = Caller { policy: self, request, key: None };
        self.limiter.voice().refuse_miswired(fix, &caller, self.limiter.now())
    }

    #[cold]
    fn refuse_conflict(&self, request: RequestHead<'_>) -> Refusal {
        let caller = Caller { policy: self, request, key: None };
        self.limiter.voice().refuse(
            Cause::ConflictingCredentials,
            None,
            &caller,
            self.limiter.now(),
        )
    }
}

struct Caller<'a> {
    policy: &'a Policy,
    request: RequestHead<'a>,
    key: Option<KeyDigest>,
}

impl Subject for Caller<'_> {
    fn request_id(&self) -> Option<RequestId> {
        self.request.extensions().get().cloned()
    }

    fn address(&self) -> Option<ClientAddr> {
        match &self.policy.resolver {
            Some(resolver) => resolver.client(self.request).map(|client| client.address),
            None => peer_ip(self.request.extensions()).map(ClientAddr::from),
        }
    }

    fn account(&self) -> Option<String> {
        self.policy.key.loggable(self.request)
    }

    fn key(&self) -> Option<KeyDigest> {
        self.key
    }
}

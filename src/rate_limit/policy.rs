//! What a Layer does with a request on its way in.

use http::{Extensions, Request};

use super::receipt::Receipt;
use crate::{
    Allowance, Cause, ClientAddr, KeyDigest, KeyValue, Limiter, Refusal, RequestHead, RequestId,
    clock::Now,
    decision::{Denial, Standings},
    key::{Exemptions, NO_PEER_FIX, NoKey, Resolver, Source, peer_ip},
    reply::{Prepared, Snapshot, Subject},
    time::Tick,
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
    #[inline(always)]
    pub(super) fn admit<B>(&self, request: &mut Request<B>) -> Result<Option<Receipt>, Refusal> {
        if !self.exemptions.is_empty() && self.is_exempt(RequestHead::of(request))? {
            return Ok(None);
        }
        let now = self.limiter.now();
        let key = match self.key.plain_header(request.headers()) {
            Some(text) => self.limiter.store().digester().text(text),
            None => self.digest(RequestHead::of(request))?,
        };

        let charged =
            if self.exposes_allowance || self.limiter.voice().headers.are_sent_on_admission() {
                self.charge_and_report(key, now, request.extensions_mut())
            } else {
                self.limiter.charge(key, now, 1, None).map(|stamp| (stamp, None))
            };
        match charged {
            Ok((stamp, headers)) => {
                let refundable = self.refunds.into();
                Ok(Some(Receipt {
                    limiter: self.limiter.ticket(),
                    key,
                    stamp,
                    refundable,
                    headers,
                }))
            }
            Err(denial) => {
                let caller =
                    Caller { policy: self, request: RequestHead::of(request), key: Some(key) };
                Err(self.limiter.refuse(denial, now, &caller))
            }
        }
    }

    fn charge_and_report(
        &self,
        key: KeyDigest,
        now: Now,
        extensions: &mut Extensions,
    ) -> Result<(Tick, Option<Prepared>), Box<Denial>> {
        let mut standings = Standings::new();
        let stamp = self.limiter.charge(key, now, 1, Some(&mut standings))?;
        let snapshot = Snapshot {
            rules: self.limiter.rules(),
            standings: &standings,
            unix: now.unix,
            shortfall: None,
        };
        if self.exposes_allowance {
            expose(Allowance::tightest(snapshot), extensions);
        }
        let style = self.limiter.voice().headers;
        Ok((stamp, style.are_sent_on_admission().then(|| style.prepare(snapshot)).flatten()))
    }

    fn is_exempt(&self, request: RequestHead<'_>) -> Result<bool, Refusal> {
        if self.exemptions.covers_request(request) {
            return Ok(true);
        }
        let Some(resolver) = self.resolver.as_ref().filter(|_| self.exemptions.has_addresses())
        else {
            return Ok(false);
        };
        let client =
            resolver.client(request).ok_or_else(|| self.refuse_miswired(NO_PEER_FIX, request))?;
        Ok(self.exemptions.covers_client(&client))
    }

    fn digest(&self, request: RequestHead<'_>) -> Result<KeyDigest, Refusal> {
        match self.key.read(request) {
            Ok(value) => Ok(self.limiter.digest(value)),
            Err(NoKey::Absent) => Ok(self.limiter.digest(KeyValue::shared())),
            Err(NoKey::Miswired { fix }) => Err(self.refuse_miswired(fix, request)),
            Err(NoKey::Conflict) => {
                let caller = Caller { policy: self, request, key: None };
                let now = self.limiter.now().tick;
                Err(self.limiter.voice().refuse(Cause::ConflictingCredentials, None, &caller, now))
            }
        }
    }

    #[cold]
    fn refuse_miswired(&self, fix: &str, request: RequestHead<'_>) -> Refusal {
        let caller = Caller { policy: self, request, key: None };
        self.limiter.voice().refuse_miswired(fix, &caller, self.limiter.now().tick)
    }
}

/// Shows handlers `allowance`, unless an outer Layer has shown a tighter one.
fn expose(allowance: Allowance, extensions: &mut Extensions) {
    if extensions.get::<Allowance>().is_none_or(|outer| allowance.is_tighter_than(outer)) {
        extensions.insert(allowance);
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

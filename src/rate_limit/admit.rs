//! What a Layer does with a request on its way in.

use std::{fmt, sync::Arc};

use http::{Extensions, Request};

use super::receipt::{Errand, Receipt, Settlement};
use crate::{
    Allowance, Cause, ClientAddr, Headers, KeyDigest, KeyValue, Limiter, Meter, Refusal,
    RequestHead, RequestId,
    decision::{Answer, Denial, Report, Ruling, Wait},
    key::{Endpoint, Exemptions, NO_PEER_FIX, NoKey, Resolver, Source, is_nested, peer_ip},
    limit::Moment,
    limiter::{Admission, Order, Outcome, PlanRules, RuleSet, Rulebook, Waiver},
    reply::{Snapshot, Subject},
    time::{Now, Tick},
};

type Read<T> = Option<Box<dyn Fn(RequestHead<'_>) -> T + Send + Sync>>;
type ReadPlan = Option<Box<dyn Fn(RequestHead<'_>) -> Option<&str> + Send + Sync>>;

#[derive(Debug)]
pub(super) struct RateLimit {
    pub(super) limiter: Limiter,
    pub(super) key: Source,
    pub(super) resolver: Option<Resolver>,
    pub(super) exemptions: Exemptions,
    pub(super) options: Options,
    /// Those that an admitted request gets.
    pub(super) headers: Option<Headers>,
}

#[derive(Default)]
pub(super) struct Options {
    pub(super) plan: ReadPlan,
    pub(super) cost: Read<u64>,
    pub(super) billing_day: Read<Option<u8>>,
    pub(super) keeps_charge: bool,
    pub(super) exposes_allowance: bool,
    pub(super) has_axum_route: bool,
}

/// Why a request does not go straight in.
pub(super) enum Halt {
    Refused(Refusal),
    Asked(Box<Question>),
}

/// A charge that the store has yet to rule on.
pub(super) struct Question {
    set: Arc<RuleSet>,
    order: Order,
    pub(super) ruling: Wait<Ruling>,
}

impl RateLimit {
    /// The limits of every request, if there is nothing else to find out about one but its key.
    #[inline(always)]
    pub(super) fn simple_rules(&self) -> Option<&RuleSet> {
        self.limiter.simple_rules().filter(|_| self.options.are_default())
    }

    /// `None` if the request is exempt, or cannot be told and that does not matter.
    #[inline(always)]
    pub(super) fn identify(&self, request: RequestHead<'_>) -> Result<Option<KeyDigest>, Refusal> {
        if !self.exemptions.is_empty() && self.is_exempt(request)? {
            return Ok(None);
        }
        match self.key.plain_header(request.headers()) {
            Some(text) => Ok(Some(self.limiter.digest(text))),
            None => self.digest(request),
        }
    }

    /// Charges one unit to [`simple_rules`](Self::simple_rules).
    #[inline(always)]
    pub(super) fn charge_simply(
        &self,
        set: &RuleSet,
        key: KeyDigest,
        now: Moment,
    ) -> Result<Receipt, Box<Denial>> {
        let (stamp, errand) = match self.headers {
            None => (set.charge_simply(key, now, 1, None)?, None),
            Some(headers) => charge_with_headers(set, key, now.into(), headers)?,
        };
        Ok(Receipt { rule_set: set.lasting_reference(), key, stamp, refundable: 1, errand })
    }

    #[cold]
    pub(super) fn refuse(
        &self,
        set: &RuleSet,
        order: Order,
        denial: Box<Denial>,
        request: RequestHead<'_>,
    ) -> Refusal {
        set.refuse(&set.rules, denial, order.now, &self.caller(request, Some(order.key)))
    }

    /// Charges a request under any policy. One that has no limits gets no receipt.
    #[inline(always)]
    pub(super) fn admit_by_policy<B>(
        &self,
        request: &mut Request<B>,
        key: KeyDigest,
        now: Moment,
    ) -> Result<Option<Receipt>, Halt> {
        self.limiter.with_rulebook(|book| {
            let head = RequestHead::of(request);
            let plan = self.plan(book, head);
            let Some((set, certainty)) = plan.rules(|| Some(Endpoint::of(head))) else {
                let (caller, voice) = (self.caller(head, Some(key)), self.limiter.voice());
                let refuse = || voice.refuse(Cause::AmbiguousPath, None, &caller, now.tick).into();
                return if plan.is_enforced() { Err(refuse()) } else { Ok(None) };
            };
            if set.rules.is_empty() {
                return Ok(None);
            }
            let set = &*book.for_key(key, set);
            let cost = self.options.cost.as_ref().map_or(1, |cost| cost(head));
            let billing_day = self.options.billing_day.as_ref().and_then(|day| day(head));
            let is_unrouted = self.options.has_axum_route && is_nested(head);
            let waiver = Waiver { certainty, is_unrouted };
            let order = Order { key, now: Moment { billing_day, ..now }, cost, waiver };
            match set.charge(order, self.options.exposes_allowance || self.headers.is_some()) {
                Answer::Now(ruling) => Ok(Some(self.conclude(set, order, ruling, request)?)),
                Answer::Later(ruling) => {
                    Err(Halt::Asked(Box::new(Question { set: Arc::clone(set), order, ruling })))
                }
            }
        })
    }

    /// Carries on with a request whose `question` has been answered.
    pub(super) fn resume<B>(
        &self,
        question: &Question,
        ruling: Ruling,
        request: &mut Request<B>,
    ) -> Result<Receipt, Refusal> {
        self.conclude(&question.set, question.order, ruling, request)
    }

    #[inline(always)]
    fn conclude<B>(
        &self,
        set: &Arc<RuleSet>,
        order: Order,
        ruling: Ruling,
        request: &mut Request<B>,
    ) -> Result<Receipt, Refusal> {
        let Order { key, cost, .. } = order;
        let admission =
            set.conclude(order, ruling, &self.caller(RequestHead::of(request), Some(key)))?;
        let stamp = admission.stamp;
        let errand = self.errand(set, admission, request.extensions_mut());
        let refundable = if self.options.keeps_charge { 0 } else { cost };
        Ok(Receipt { rule_set: set.reference(), key, stamp, refundable, errand })
    }

    /// Gives the handler what it has asked for, and says what to do with its response.
    #[inline(always)]
    fn errand(
        &self,
        set: &Arc<RuleSet>,
        Admission { tab, standings, unix, .. }: Admission,
        extensions: &mut Extensions,
    ) -> Option<Box<Errand>> {
        let snapshot = Snapshot { rules: &set.rules, standings: &standings, unix, shortfall: None };
        let snapshot = Some(snapshot).filter(|_| !standings.is_empty());
        if self.options.exposes_allowance
            && let Some(allowance) = snapshot.and_then(Allowance::tightest)
            && extensions.get::<Allowance>().is_none_or(|outer| allowance.is_tighter_than(outer))
        {
            extensions.insert(allowance);
        }

        let Some(tab) = tab else {
            return Some(Box::new(Errand::Headers(self.headers?.prepare(snapshot?)?)));
        };
        if tab.is_metered() {
            tab.connect(extensions.get_or_insert_default::<Meter>());
        }
        let standings = self.headers.map(|_| standings).unwrap_or_default();
        let if_refused =
            if self.options.keeps_charge { Outcome::Unknown } else { Outcome::Refused };
        Some(Box::new(Errand::Settle(Settlement { tab, if_refused, standings, unix })))
    }

    #[inline]
    fn plan<'a>(&self, book: &'a Rulebook, request: RequestHead<'_>) -> &'a PlanRules {
        book.plan(self.options.plan.as_ref().and_then(|plan| plan(request)))
    }

    fn is_exempt(&self, request: RequestHead<'_>) -> Result<bool, Refusal> {
        if self.exemptions.covers_request(request) {
            return Ok(true);
        }
        let Some(resolver) = self.resolver.as_ref().filter(|_| self.exemptions.has_addresses())
        else {
            return Ok(false);
        };
        match resolver.client(request) {
            Some(client) => Ok(self.exemptions.covers_client(&client)),
            None => self
                .refuse_unidentified(NoKey::Miswired { fix: NO_PEER_FIX }, request)
                .map_or(Ok(true), Err),
        }
    }

    #[inline(never)]
    fn digest(&self, request: RequestHead<'_>) -> Result<Option<KeyDigest>, Refusal> {
        match self.key.read(request) {
            Ok(value) => Ok(Some(self.limiter.digest(value))),
            Err(NoKey::Absent) => Ok(Some(self.limiter.digest(KeyValue::shared()))),
            Err(reason) => self.refuse_unidentified(reason, request).map_or(Ok(None), Err),
        }
    }

    /// A request that no limit could refuse is not refused for its key either.
    #[cold]
    fn refuse_unidentified(&self, reason: NoKey<'_>, request: RequestHead<'_>) -> Option<Refusal> {
        let (has_limits, is_enforced) = self.limiter.with_rulebook(|book| {
            let plan = self.plan(book, request);
            match plan.rules(|| Some(Endpoint::of(request))) {
                Some((set, _)) => (!set.rules.is_empty(), set.is_enforced()),
                None => (true, plan.is_enforced()),
            }
        });
        let voice = self.limiter.voice();
        let cause = match reason {
            NoKey::Miswired { fix } => {
                if has_limits {
                    voice.name_the_fix(fix);
                }
                Cause::Misconfigured
            }
            NoKey::AmbiguousPath => Cause::AmbiguousPath,
            NoKey::Absent | NoKey::Conflict => Cause::ConflictingCredentials,
        };
        is_enforced.then(|| {
            voice.refuse(cause, None, &self.caller(request, None), self.limiter.now(None).tick)
        })
    }

    #[inline]
    fn caller<'a>(&'a self, request: RequestHead<'a>, key: Option<KeyDigest>) -> Caller<'a> {
        Caller { layer: self, request, key }
    }
}

#[inline(never)]
fn charge_with_headers(
    set: &RuleSet,
    key: KeyDigest,
    now: Now,
    headers: Headers,
) -> Result<(Tick, Option<Box<Errand>>), Box<Denial>> {
    let mut report = Report::default();
    let stamp = set.charge_simply(key, Moment::new(now, None), 1, Some(&mut report))?;
    let snapshot = Snapshot {
        rules: &set.rules,
        standings: &report.standings,
        unix: now.unix,
        shortfall: None,
    };
    Ok((stamp, headers.prepare(snapshot).map(|headers| Box::new(Errand::Headers(headers)))))
}

impl From<Refusal> for Halt {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl Options {
    #[inline]
    fn are_default(&self) -> bool {
        self.plan.is_none()
            && self.cost.is_none()
            && !self.keeps_charge
            && !self.exposes_allowance
            && !self.has_axum_route
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options").finish_non_exhaustive()
    }
}

struct Caller<'a> {
    layer: &'a RateLimit,
    request: RequestHead<'a>,
    key: Option<KeyDigest>,
}

impl Subject for Caller<'_> {
    fn request_id(&self) -> Option<RequestId> {
        self.request.extensions().get().cloned()
    }

    fn address(&self) -> Option<ClientAddr> {
        match &self.layer.resolver {
            Some(resolver) => resolver.client(self.request).map(|client| client.address),
            None => peer_ip(self.request.extensions()).map(ClientAddr::from),
        }
    }

    fn account(&self) -> Option<String> {
        self.layer.key.loggable(self.request)
    }

    fn key(&self) -> Option<KeyDigest> {
        self.key
    }
}

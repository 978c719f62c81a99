//! What a [`RateLimitLayer`](super::RateLimitLayer) does with a request on its way in.

use std::{borrow::Cow, fmt, sync::Arc};

use http::Request;

use super::on_response::Charged;
use crate::{
    key::{
        ClientAddr, Endpoint, Exemptions, NO_PEER_FIX, NoKey, RequestHead, Resolver, Source,
        is_nested, peer_ip,
    },
    layer::future::{Pending, Step},
    limit::Moment,
    limiter::{
        AccountText, Admitted, Allowance, CompiledPolicy, Ending, Engine, Inputs, Meter, PlanRules,
        RuleSet,
    },
    reply::{Caller, Cause, Refusal},
    store::types::{Charge, Decision, Wait},
    util::digest::KeyDigest,
};

type Read<T> = Box<dyn Fn(RequestHead<'_>) -> T + Send + Sync>;
type ReadCount = Box<dyn Fn(RequestHead<'_>, &str) -> Option<u64> + Send + Sync>;
type ReadPlan = Box<dyn Fn(RequestHead<'_>) -> Option<&str> + Send + Sync>;

/// The state that all of a Layer's services share.
#[derive(Debug)]
pub(super) struct RateLimit {
    pub(super) engine: Arc<Engine>,
    pub(super) key: Source,
    pub(super) scopes: Vec<Source>,
    pub(super) resolver: Option<Resolver>,
    pub(super) exemptions: Exemptions,
    pub(super) options: LayerOptions,
}

/// What a Layer reads from a request besides its key, and what it does with an admitted one.
#[derive(Default)]
pub(super) struct LayerOptions {
    pub(super) plan: Option<ReadPlan>,
    pub(super) cost: Option<Read<u64>>,
    pub(super) unit_costs: Vec<Read<u64>>,
    pub(super) count: Option<ReadCount>,
    pub(super) billing_day: Option<Read<Option<u8>>>,
    pub(super) keeps_charge: bool,
    pub(super) exposes_allowance: bool,
    pub(super) has_axum_route: bool,
    pub(super) wants_usage: bool,
}

/// A charge that a remote store has decided.
pub(super) struct Decided {
    layer: Arc<RateLimit>,
    set: Arc<RuleSet>,
    charge: Charge,
    decision: Decision,
}

impl RateLimit {
    #[inline(always)]
    pub(super) fn admit<B>(self: &Arc<Self>, request: &mut Request<B>) -> Step<Charged> {
        let Self { engine, options, .. } = &**self;
        macro_rules! unidentified {
            ($reason:expr) => {{
                let refusal = self.refuse_unidentified($reason, RequestHead::of(request));
                refusal.map_or_else(|| self.let_pass(request), Step::Refuse)
            }};
        }
        let head = RequestHead::of(request);
        match self.is_exempt(head) {
            Ok(false) => {}
            Ok(true) => return self.let_pass(request),
            Err(reason) => return unidentified!(reason),
        }
        // The limits are looked up first, so that they come from memory while the key is hashed.
        let (now, policy) = (engine.store.clock.now(), &engine.policy.get());
        let set = self.plan(policy, head).rules(|| Some(Endpoint::of(head)));
        let key = match self.key.with_value(head, |value| engine.digest(value)) {
            Ok(key) => key,
            Err(reason) => return unidentified!(reason),
        };
        let Some(mut set) = set else { return unidentified!(NoKey::AmbiguousPath) };
        if set.has_money
            && let Some(rest) = engine.not_yet_charged(&set, key, head.extensions())
        {
            set = Cow::Owned(Arc::new(rest));
        }
        if set.rules.is_empty() {
            return self.let_pass(request);
        }
        if options.has_axum_route && is_nested(head) {
            set = Cow::Owned(Arc::new(set.refunded_on_404()));
        }
        let cost = options.cost.as_ref().map_or(1, |cost| cost(head));
        let billing_day = options.billing_day.as_ref().and_then(|day| day(head));
        let mut charge = Charge { key, cost, now: Moment::new(now, billing_day), parts: None };
        let (has_counts, inputs) =
            (options.count.is_some(), || (&**self, RequestHead::of(request)));
        if let Err(reason) = engine.add_parts(&mut charge, (policy, &set.rules), has_counts, inputs)
        {
            return unidentified!(reason);
        }
        let mut decision = Decision::new(Moment::new(now, billing_day));
        match engine.charge(&set, &charge, options.wants_usage, &mut decision) {
            None => self.conclude(&set, &charge, &decision, request),
            Some(later) => self.wait_for(later, set.into_owned(), charge),
        }
    }

    fn wait_for(
        self: &Arc<Self>,
        decision: Wait<Decision>,
        set: Arc<RuleSet>,
        charge: Charge,
    ) -> Step<Charged> {
        let layer = Arc::clone(self);
        let answer =
            Box::pin(async move { Ok(Decided { layer, set, charge, decision: decision.await }) });
        Step::Wait(Pending { answer, keeps_service_ready: true })
    }

    /// Gives the handler what it has asked for, and says what to do with its response.
    #[inline(always)]
    fn conclude<B>(
        &self,
        set: &Arc<RuleSet>,
        charge: &Charge,
        decision: &Decision,
        request: &mut Request<B>,
    ) -> Step<Charged> {
        let Self { engine, options, .. } = self;
        if decision.denied.is_some() {
            let caller = self.caller(RequestHead::of(request), Some(charge.key));
            return Step::Refuse(engine.refuse(set, charge, decision.clone(), caller));
        }
        let extensions = request.extensions_mut();
        if options.exposes_allowance
            && let Some(allowance) = Allowance::tightest(&set.rules, decision)
            && extensions.get::<Allowance>().is_none_or(|outer| allowance.is_tighter_than(outer))
        {
            extensions.insert(allowance);
        }
        let keeps_charge = options.keeps_charge;
        if let Some(id) = set.id.filter(|_| !engine.responder.needs_report()) {
            set.vouch_for_meter(extensions);
            let trio = engine.responder.headers.trio_on_admission(&set.rules, decision);
            let admitted = engine.admit_finally(set, id, charge, decision);
            return Step::Forward(Some(Charged { admitted, trio, keeps_charge }));
        }
        let head = RequestHead::of(request);
        let listener = engine.listener(set, || self.account(set, head));
        let caller = || self.caller(head, Some(charge.key));
        let mut ledger = engine.open_ledger(set, (charge, decision), &caller, listener);
        ledger.set_ending(Ending::HungUp);
        if set.has_money || !set.metered_units.is_empty() {
            ledger.connect(Meter::within(request.extensions_mut()));
        }
        Step::Forward(Some(Charged { admitted: Admitted::Open(ledger), trio: None, keeps_charge }))
    }

    /// Forwards a request that is held to no limit.
    #[inline(never)]
    fn let_pass<B>(&self, request: &mut Request<B>) -> Step<Charged> {
        self.engine.policy.get().any_set().vouch_for_meter(request.extensions_mut());
        Step::Forward(None)
    }

    #[inline(always)]
    fn plan<'a>(&self, policy: &'a CompiledPolicy, request: RequestHead<'_>) -> &'a PlanRules {
        policy.plan(self.options.plan.as_ref().and_then(|plan| plan(request)))
    }

    #[inline(always)]
    fn is_exempt(&self, request: RequestHead<'_>) -> Result<bool, NoKey<'static>> {
        if self.exemptions.covers_request(request) {
            return Ok(true);
        }
        let Some(resolver) = self.resolver.as_ref().filter(|_| self.exemptions.has_addresses())
        else {
            return Ok(false);
        };
        let client = resolver.client(request).ok_or(NoKey::Miswired { fix: NO_PEER_FIX })?;
        Ok(self.exemptions.covers_client(&client))
    }

    /// A request that no limit could refuse is not refused for its key either.
    #[cold]
    fn refuse_unidentified(&self, reason: NoKey<'_>, request: RequestHead<'_>) -> Option<Refusal> {
        let policy = self.engine.policy.get();
        let plan = self.plan(&policy, request);
        let (has_limits, is_enforced) = match plan.rules(|| Some(Endpoint::of(request))) {
            Some(set) => (!set.rules.is_empty(), set.is_enforced()),
            None => (true, plan.is_enforced()),
        };
        let responder = &self.engine.responder;
        let cause = match reason {
            NoKey::Miswired { fix } => {
                if has_limits {
                    responder.log.name_the_fix(fix);
                }
                Cause::Misconfigured
            }
            NoKey::AmbiguousPath => Cause::AmbiguousPath,
            NoKey::Absent | NoKey::Conflict => Cause::ConflictingCredentials,
        };
        let now = self.engine.now(None).tick;
        is_enforced.then(|| responder.refuse(cause, None, self.caller(request, None), now))
    }

    fn account(&self, set: &RuleSet, request: RequestHead<'_>) -> AccountText {
        let text =
            |source: &Source| source.with_value(request, |it| it.to_text()).unwrap_or_default();
        let policy = self.engine.policy.get();
        let scopes = policy.dimensions.scopes_of_money(&set.rules);
        (
            text(&self.key),
            scopes.map(|(at, name)| (Arc::clone(name), text(&self.scopes[at]))).collect(),
        )
    }

    fn caller(&self, request: RequestHead<'_>, key: Option<KeyDigest>) -> Caller {
        let address = match &self.resolver {
            Some(resolver) => resolver.client(request).map(|client| client.address),
            None => peer_ip(request.extensions()).map(ClientAddr::from),
        };
        Caller { account: self.key.loggable(request), key, ..Caller::of(request, address) }
    }
}

impl<'a> Inputs for (&'a RateLimit, RequestHead<'a>) {
    type Error = NoKey<'a>;

    fn scope(&self, position: usize, name: &str) -> Result<KeyDigest, NoKey<'a>> {
        let (layer, request) = *self;
        // A request's address has been grouped already.
        let digest = layer.scopes[position]
            .with_value(request, |it| layer.engine.scope_digest(name, it, 128));
        if let Err(NoKey::Miswired { fix }) = digest {
            layer.engine.responder.log.name_the_fix(fix);
        }
        digest
    }

    fn cost(&self, position: usize, _: &str) -> u64 {
        self.0.options.unit_costs[position](self.1)
    }

    fn count(&self, limit: &str) -> Option<u64> {
        self.0.options.count.as_ref()?(self.1, limit)
    }
}

impl Decided {
    pub(super) fn resume<B>(self, request: &mut Request<B>) -> Step<Charged> {
        self.layer.conclude(&self.set, &self.charge, &self.decision, request)
    }
}

impl fmt::Debug for LayerOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LayerOptions").finish_non_exhaustive()
    }
}

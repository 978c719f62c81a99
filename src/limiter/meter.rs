//! How handlers say what a request cost.

use std::{
    fmt,
    sync::{Arc, LazyLock},
};

use http::{Extensions, StatusCode};
use smallvec::SmallVec;

use super::{
    Admitted, Ending, RuleSet,
    ledger::{Ledger, Purpose},
};
use crate::{
    reply::{Caller, Refusal, Responder},
    util::{clock::unix_time, digest::KeyDigest, registry::Ticket, time::Tick},
};

/// Words the refusals of a meter that no Layer has given a limit.
static RESPONDER: LazyLock<Arc<Responder>> = LazyLock::new(Responder::plain);

/// Tells a request's `metered` limits what it costs. Clones are the same meter.
///
/// With axum it is an extractor; elsewhere use [`Meter::of`]. It starts with the limits that name no
/// unit, and [`unit`](Self::unit) gives a meter for another.
///
/// The request pays for what is [added](Self::add) or [charged](Self::charge). If nothing is, it pays
/// what was [reserved](Self::reserve), or failing that its ordinary cost. A caller who hangs up before
/// the response's head pays the greater of the two.
///
/// If the request's plan has no metered limit, the meter does nothing. If no plan has one, that is a
/// mistake which would give work away: `reserve` and `charge` are refused as
/// [`Misconfigured`](crate::Cause::Misconfigured), and `add` logs an error. `Meter::default()` is for
/// testing a handler by itself, and grants everything.
///
/// ```
/// use tower_quota::{Meter, Refusal};
///
/// async fn search(meter: Meter) -> Result<String, Refusal> {
///     meter.reserve(100).await?; // The most that this can cost.
///     let posts = ["one", "two"];
///     meter.add(posts.len() as u64); // The other 98 are given back.
///     Ok(posts.join("\n"))
/// }
/// ```
///
/// The manual has [recipes for streams and sockets](crate::guide::metering), and
/// [who pays what](crate::guide::metering#who-pays-what) when a request ends in each way.
#[derive(Clone, Default)]
pub struct Meter {
    layers: SmallVec<ChargedLayer, 1>,
    /// It is `None` for the limits that count requests.
    unit: Option<Arc<str>>,
    /// Whether it belongs to a request, and so must find a limit to speak to.
    is_real: bool,
}

/// A Layer that the request has passed, and that meters or takes money.
#[derive(Clone)]
struct ChargedLayer {
    set: Arc<RuleSet>,
    /// The Layer and the key that it has charged, if it keeps a ledger.
    charged: Option<(Ticket, KeyDigest)>,
    /// There is one only if some of the request's own limits are metered.
    ledger: Option<Arc<Ledger>>,
}

impl Meter {
    /// The meter in a request's extensions.
    pub fn of(extensions: &Extensions) -> Self {
        extensions.get().cloned().unwrap_or_else(Self::unconnected)
    }

    /// The same request's meter for the limits that count in `unit`.
    #[must_use]
    pub fn unit(&self, unit: &str) -> Self {
        let known = self.metered_units().flatten().find(|known| ***known == *unit);
        Self { unit: Some(known.map_or_else(|| unit.into(), Arc::clone)), ..self.clone() }
    }

    /// Sets `units` aside under every metered limit of this unit, beyond what has been reserved or
    /// added so far, or refuses and sets aside nothing.
    ///
    /// They stay set aside until the request is over and its last meter is dropped, so reserved work
    /// never overdraws, even in a task that outlives the response.
    ///
    /// # Errors
    ///
    /// Returns a [`Refusal`] if a limit has no room, if the store cannot keep the charge, or if no plan
    /// meters this unit. With `?`, it becomes the response that a Layer would have sent.
    pub async fn reserve(&self, units: u64) -> Result<(), Refusal> {
        self.claim(Purpose::Reserve, units).await
    }

    /// Pays for `units` of work that is about to be done, or refuses and takes nothing. It uses up
    /// any reservation first.
    ///
    /// Call it for each chunk or message, and the stream stops where the allowance does.
    ///
    /// # Errors
    ///
    /// It is refused as [`reserve`](Self::reserve) is.
    pub async fn charge(&self, units: u64) -> Result<(), Refusal> {
        self.claim(Purpose::Charge, units).await
    }

    /// Pays for `units` of work that has been done. It cannot fail: what goes past a limit is an
    /// overdraft, which is kept and refuses later calls. The store has it within a second.
    pub fn add(&self, units: u64) {
        if self.has_listener() {
            self.ledgers().for_each(|ledger| ledger.add(self.unit.as_deref(), units));
        } else {
            self.responder().log.name_the_fix(&self.mistake());
        }
    }

    pub(crate) fn unconnected() -> Self {
        Self { is_real: true, ..Self::default() }
    }

    /// Returns the request's meter, which is added to its extensions if they have none.
    pub(crate) fn within(extensions: &mut Extensions) -> &mut Self {
        extensions.get_or_insert_with(Self::unconnected)
    }

    pub(super) fn connect(
        &mut self,
        set: &Arc<RuleSet>,
        charged: Option<(Ticket, KeyDigest)>,
        ledger: Option<Arc<Ledger>>,
    ) {
        self.layers.push(ChargedLayer { set: Arc::clone(set), charged, ledger });
    }

    /// Returns the limits that the Layer with this ticket has charged the request under already.
    pub(super) fn charged_by(
        &self,
        engine: Ticket,
        key: KeyDigest,
    ) -> impl Iterator<Item = &RuleSet> {
        self.layers.iter().filter(move |it| it.charged == Some((engine, key))).map(|it| &*it.set)
    }

    async fn claim(&self, purpose: Purpose, units: u64) -> Result<(), Refusal> {
        let unit = self.unit.as_deref();
        let waive_cost = |_: &Refusal| self.ledgers().for_each(|ledger| ledger.waive_cost(unit));
        if !self.has_listener() {
            return Err(self.refuse_mistake()).inspect_err(waive_cost);
        }
        let mut claims = SmallVec::<_, 1>::new();
        for ledger in self.ledgers() {
            claims.push(ledger.claim(unit, purpose, units).await.inspect_err(waive_cost)?);
        }
        claims.into_iter().for_each(|claim| claim.confirm());
        Ok(())
    }

    #[inline]
    fn has_listener(&self) -> bool {
        self.metered_units().any(|unit| *unit == self.unit) || !self.is_real
    }

    #[cold]
    fn refuse_mistake(&self) -> Refusal {
        let (caller, now) = match self.ledgers().next() {
            Some(ledger) => (ledger.caller(), ledger.engine.now(None).tick),
            None => (Caller::of_task(), Tick(unix_time())),
        };
        self.responder().refuse_mistake(self.mistake(), caller, now)
    }

    fn responder(&self) -> &Arc<Responder> {
        self.ledgers().next().map_or(&RESPONDER, |ledger| &ledger.engine.responder)
    }

    #[cold]
    fn mistake(&self) -> String {
        let call = |unit: &Option<Arc<str>>| {
            unit.as_ref().map_or("`meter`".into(), |unit| format!("`meter.unit({unit:?})`"))
        };
        let others: Vec<_> = self.metered_units().map(call).collect();
        let fix = match &others[..] {
            [] => "put its Layer around the handler".into(),
            others => format!("declare any unit with `.unit(..)`; or use {}", others.join(" or ")),
        };
        format!(
            "a handler used {}, which no metered limit listens to; mark the limit `.metered()`, and {fix}",
            call(&self.unit)
        )
    }

    fn metered_units(&self) -> impl Iterator<Item = &Option<Arc<str>>> {
        self.layers.iter().flat_map(|layer| &*layer.set.metered_units)
    }

    fn ledgers(&self) -> impl Iterator<Item = &Arc<Ledger>> {
        self.layers.iter().flat_map(|layer| &layer.ledger)
    }
}

impl fmt::Debug for Meter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Meter").finish_non_exhaustive()
    }
}

/// Work that [`Limiter::check`](crate::Limiter::check) has admitted. Dropping it ends the work.
///
/// Keep it for as long as the work runs if there are concurrency or metered limits: it holds the
/// slot and the cost. Otherwise it can be ignored.
pub struct Permit(pub(super) Admitted);

impl Permit {
    /// The meter of this work's metered limits.
    pub fn meter(&self) -> Meter {
        let mut meter = Meter::unconnected();
        match &self.0 {
            Admitted::Open(ledger) => ledger.connect(&mut meter),
            Admitted::Final { engine, set, .. } => match super::admitted::find(*engine, *set) {
                Some((_, set)) => meter.connect(&set, None, None),
                None => meter.is_real = false,
            },
        }
        meter
    }

    /// Ends the work, and gives back all that it was charged under every limit, except for work that
    /// its meter has added.
    pub fn cancel(self) {
        self.0.end(Ending::Cancelled);
    }

    /// Ends the work as a response with `status` would. So a 500 refunds caps and credits.
    pub fn finish(self, status: StatusCode) {
        if let Admitted::Open(mut ledger) = self.0 {
            ledger.set_ending(Ending::Status(status.as_u16()));
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}

//! What the store has lately said of refused keys and of addresses, so that it need not be asked
//! again at once.

use smallvec::SmallVec;

use super::{Context, Reading, RemoteKey, RemoteLayer, Target};
use crate::{
    limit::{Class, FailureRule, Moment},
    store::types::{Charge, Decision, LimitPart, Rule},
    util::{
        cache::{BoundedCache, Note},
        digest::KeyDigest,
        time::{MILLISECOND, MINUTE, Micros, Tick},
    },
};

/// How long an answer is used again. It leaves a round trip's room within the promised 250 ms.
pub(super) const FRESH_FOR: Micros = 200 * MILLISECOND;

/// How many readings a key keeps, besides those of its latest refusal.
const OLDER_READINGS: usize = 8;

#[derive(Default)]
pub(super) struct Cache {
    refusals: BoundedCache<Vec<Known>>,
    addresses: BoundedCache<View>,
}

/// How a key stood under one limit.
struct Known {
    id: KeyDigest,
    reading: Reading,
    /// It is on the Layer's clock, and is `None` if more has been charged since.
    asked: Option<Tick>,
    /// It is on the store's clock.
    answered: Tick,
    offset: i64,
}

/// What the store last said of an address, on the Layer's clock.
#[derive(Clone, Copy, Default)]
pub(super) struct View {
    /// It is `None` while a failure is on its way there.
    pub(super) asked: Option<Tick>,
    pub(super) locked_until: Tick,
    pub(super) counted_from: Tick,
    pub(super) failures: u64,
    /// When it said so.
    pub(super) heard: Tick,
    /// The failures that have been sent to the store, and that it has yet to answer for.
    pub(super) unconfirmed: u64,
    /// The end of the lock that was last put on the list, on the store's clock.
    pub(super) listed: u64,
}

impl Cache {
    /// Call this when this instance has charged more. The key is no less refused for that.
    pub(super) fn mark_stale(&self, key: RemoteKey, part: LimitPart<'_>) {
        self.refusals.with(key.id, |known| {
            known.iter_mut().filter(|known| known.id == part.id()).for_each(|it| it.asked = None);
        });
    }

    pub(super) fn has_refused(&self, key: RemoteKey, target: &Target) -> bool {
        let knows_all =
            |known: &mut Vec<Known>| target.parts().all(|part| find(known, part).is_some());
        self.refusals.with(key.id, knows_all).unwrap_or(false)
    }

    /// Call this when the state with this `id` holds less than it did.
    pub(super) fn forget(&self, key: RemoteKey, id: KeyDigest) {
        self.refusals.with(key.id, |known| known.retain(|known| known.id != id));
    }

    #[inline]
    pub(super) fn view(&self, key: RemoteKey) -> View {
        self.addresses.with(key.id, |view| *view).unwrap_or_default()
    }

    pub(super) fn update_view(&self, key: RemoteKey, now: Tick, update: impl FnOnce(View) -> View) {
        self.addresses.write(key.id, |older| {
            let view = update(older.map_or_else(View::default, |older| older.value));
            let counts_until =
                now.plus(if view.failures + view.unconfirmed > 0 { MINUTE } else { 0 });
            Note { matters_until: view.locked_until.max(counts_until), value: view }
        });
    }
}

impl View {
    /// Returns how many of the failures may still count.
    pub(super) fn failures_at(&self, now: Tick, rule: &FailureRule) -> u64 {
        if now.since(self.heard) < rule.window.length { self.failures } else { 0 }
    }

    /// An address with failures is asked about each time, since its next may come on any instance.
    pub(super) fn is_fresh(&self, now: Tick) -> bool {
        self.failures == 0 && is_fresh(self.asked, now)
    }
}

impl Context<'_> {
    pub(super) fn note_refusal(
        &self,
        target: &Target,
        readings: &[(Reading, bool)],
        answered: Tick,
    ) {
        let (asked, offset) = (target.charge.now.tick, self.offset);
        self.layer.remote.cache.refusals.write(self.key.id, |older| {
            let value = older.map_or_else(Vec::new, |older| older.value);
            let mut note = Note { matters_until: asked.plus(FRESH_FOR), value };
            let known = &mut note.value;
            known.retain(|known| target.parts().all(|part| part.id() != known.id));
            known.drain(..known.len().saturating_sub(OLDER_READINGS));
            known.reserve_exact(readings.len());
            for (part, &(reading, _)) in target.parts().zip(readings) {
                known.push(Known { id: part.id(), reading, asked: Some(asked), answered, offset });
            }
            note
        });
    }
}

impl RemoteLayer {
    /// Returns the refusal that the store would give, if all that it rests on is fresh.
    pub(super) fn recall_refusal(
        &self,
        key: RemoteKey,
        rules: &[Rule],
        charge: &Charge,
    ) -> Option<Decision> {
        self.remote.cache.refusals.with(key.id, |known| {
            let (mut readings, mut now, mut lead) = (SmallVec::<_, 4>::new(), charge.now, 0);
            for part in charge.parts(rules) {
                let known =
                    find(known, part).filter(|known| is_fresh(known.asked, charge.now.tick))?;
                now = known.on_store(self, charge.now);
                (lead, now) = (known.answered.since(now.tick), now.not_before(known.answered));
                known.reading.is_exact(part, now).then_some(())?;
                readings.push((known.reading, true));
            }
            let mut decision = Decision::from_readings(rules, charge, &readings, now);
            decision.allow_for_lead(rules, lead);
            // Another instance may have freed a slot at any moment.
            (rules[decision.denied?.limit].class != Class::Concurrency).then_some(decision)
        })?
    }
}

/// Whether the answer to a question from the moment `asked` still stands for the store.
#[inline]
fn is_fresh(asked: Option<Tick>, now: Tick) -> bool {
    asked.is_some_and(|asked| (asked..asked.plus(FRESH_FOR)).contains(&now))
}

fn find<'a>(known: &'a [Known], part: LimitPart<'_>) -> Option<&'a Known> {
    known.iter().find(|known| known.id == part.id() && known.reading.is_of(part))
}

impl Known {
    fn on_store(&self, layer: &RemoteLayer, now: Moment) -> Moment {
        let tick = now.tick.0.saturating_add_signed(self.offset);
        let unix = if layer.clock.is_manual() { now.unix } else { tick };
        Moment { tick: Tick(tick), unix, ..now }
    }
}

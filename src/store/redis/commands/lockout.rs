//! An address's failures and locks: in Redis, as last heard here, and as counted here in an outage.

use std::sync::Arc;

use super::{Command, Context, IfLost, Pending, Respond, is_fresh};
use crate::{
    ClientAddr, KeyDigest, StoreError,
    decision::{Answer, Footing},
    limit::{Access, Change, FailureRule},
    memo::{Memo, Note},
    store::redis::{
        Outage, Section,
        link::Leases,
        section::Key,
        wire::{Call, Garbled, Reply},
    },
    time::{MINUTE, Micros, Now, Tick},
};

#[derive(Default)]
pub(in crate::store::redis) struct Addresses(Memo<View>);

/// What Redis last said of an address, on the Layer's clock.
#[derive(Clone, Copy, Default)]
struct View {
    /// `None` while a failure is on its way there.
    asked: Option<Tick>,
    locked_until: Tick,
    counted_from: Tick,
    failures: u64,
    /// The failures that have been sent to Redis, and that it has yet to answer for.
    unconfirmed: u64,
    /// The end of the lock that was last put on the list, on the server's clock.
    listed: u64,
}

struct Visit {
    rule: FailureRule,
    address: ClientAddr,
    now: Now,
    errand: Errand,
}

enum Errand {
    /// A request's, which a fresh view can answer.
    Look(Respond<Micros>),
    /// An operator's change, or with none, a reading that must be new. Both are told the lock's time left.
    Order(Option<Change>, Respond<Micros>),
    Count {
        admitted: Tick,
        then: Option<Then>,
    },
    /// Hands over a lock that was earned here in an outage.
    HandOver {
        until: Tick,
    },
}

pub(in crate::store) type Then = Box<dyn FnOnce(Option<Micros>) + Send>;

impl Section {
    pub(in crate::store) fn look_up(
        self: &Arc<Self>,
        (digest, address): (KeyDigest, ClientAddr),
        rule: &FailureRule,
        now: Now,
    ) -> Answer<Footing> {
        let (key, rule) = (self.key(digest), *rule);
        if self.shared.link.is_down() {
            return Answer::Now(self.footing_alone());
        }
        if self.has_fresh_view(key, now.tick) {
            return Answer::Now(Footing::Record);
        }
        let seen =
            self.ask(key, |respond| Visit { rule, address, now, errand: Errand::Look(respond) });
        let section = Arc::clone(self);
        Answer::Later(Box::pin(async move {
            seen.await.map_or_else(|_| section.footing_alone(), |_| Footing::Record)
        }))
    }

    fn footing_alone(&self) -> Footing {
        self.fallbacks.increment(1);
        match self.shared.settings.outage {
            Outage::CountLocally => Footing::Record,
            Outage::AllowAll => Footing::Trust,
            Outage::RefuseAll => Footing::None,
        }
    }

    /// The stricter of what Redis last said and what has been counted here.
    pub(in crate::store) fn access(
        &self,
        digest: KeyDigest,
        rule: &FailureRule,
        now: Now,
    ) -> Access {
        let key = self.key(digest).id;
        let view = self.shared.addresses.0.with(key, |view| *view).unwrap_or_default();
        let shared_wait = view.locked_until.since(now.tick);
        match self.shared.local.access(key, rule, now) {
            Access::Locked { wait } => Access::Locked { wait: wait.max(shared_wait) },
            Access::Open { .. } if shared_wait > 0 => Access::Locked { wait: shared_wait },
            open if self.shared.link.is_down() => open,
            Access::Open { failures_left, .. } => Access::Open {
                failures_left: (failures_left.saturating_sub(view.failures).max(1))
                    .saturating_sub(view.unconfirmed),
                since: view.counted_from.min(now.tick),
            },
        }
    }

    /// In an outage the failure is counted here, and the cooldown that it earned is returned.
    pub(in crate::store) fn count_failure(
        self: &Arc<Self>,
        (digest, address): (KeyDigest, ClientAddr),
        rule: &FailureRule,
        now: Now,
        admitted: Tick,
        then: Then,
    ) -> Option<Micros> {
        let key = self.key(digest);
        let errand = Errand::Count { admitted, then: Some(then) };
        let visit = Visit { rule: *rule, address, now, errand };
        if self.shared.link.is_down() {
            return visit.count_locally(self, key, admitted);
        }
        self.shared.addresses.0.write(key.id, |older| {
            let view = older.map_or_else(View::default, |older| older.value);
            View { asked: None, unconfirmed: view.unconfirmed + 1, ..view }.note(now.tick)
        });
        self.send(key, visit);
        None
    }

    /// Says how long the address is now locked for.
    pub(in crate::store) fn order(
        self: &Arc<Self>,
        (digest, address): (KeyDigest, ClientAddr),
        rule: &FailureRule,
        now: Now,
        change: Option<Change>,
    ) -> Pending<Micros> {
        let rule = *rule;
        let visit =
            move |respond| Visit { rule, address, now, errand: Errand::Order(change, respond) };
        self.ask_patiently(self.key(digest), visit)
    }

    /// An address with failures is asked about each time, since its next may come on any instance.
    fn has_fresh_view(&self, key: Key, now: Tick) -> bool {
        let asked = |view: &mut View| view.asked.filter(|_| view.failures == 0);
        is_fresh(self.shared.addresses.0.with(key.id, asked).flatten(), now)
    }
}

impl View {
    fn note(self, now: Tick) -> Note<Self> {
        let has_failures = self.failures + self.unconfirmed > 0;
        let counts_until = now.plus(if has_failures { MINUTE } else { 0 });
        Note { matters_until: self.locked_until.max(counts_until), value: self }
    }
}

impl Visit {
    fn count_locally(&self, section: &Arc<Section>, key: Key, admitted: Tick) -> Option<Micros> {
        let Self { rule, address, now, .. } = *self;
        // Even refusing all does not stop guesses, if Redis can still be read.
        let is_counted = section.shared.settings.outage != Outage::AllowAll;
        let change = Change::Count { admitted };
        let cooldown = is_counted
            .then(|| section.shared.local.change_record((key.id, address), &rule, now, change))
            .flatten();
        if let Some(cooldown) = cooldown {
            let errand = Errand::HandOver { until: now.tick.plus(cooldown) };
            section.post(key, Visit { rule, address, now, errand });
        }
        cooldown
    }
}

impl Command for Visit {
    fn now(&self) -> Now {
        self.now
    }

    fn write(&self, call: &mut Call, _: &mut Leases) {
        let now = call.tick();
        let (change, time) = match self.errand {
            Errand::Look(_) | Errand::Order(None, _) => ("look", 0),
            Errand::Count { admitted, .. } | Errand::Order(Some(Change::Count { admitted }), _) => {
                ("count", now.since(admitted))
            }
            Errand::Order(Some(Change::Lock { until }), _) => ("lock", until.since(self.now.tick)),
            Errand::Order(Some(Change::Lift), _) => ("lift", 0),
            Errand::HandOver { until } if until > now => ("extend", until.since(now)),
            Errand::HandOver { .. } => ("look", 0),
        };
        call.step("lockout").lockout(&self.rule).text(change).number(time);
    }

    fn read(&mut self, reply: &mut Reply<'_>, context: &mut Context<'_>) -> Result<(), Garbled> {
        let [now, locked_until, counted_from, failures, cooldown] = reply.numbers()?;
        let &mut Context { section, key, offset, .. } = context;
        let wait = locked_until.saturating_sub(now);
        let own_tick =
            |time: u64| Tick(if time > 0 { time.saturating_add_signed(-offset) } else { 0 });
        let is_confirmation = matches!(self.errand, Errand::Count { then: Some(_), .. });
        section.shared.addresses.0.write(key.id, |older| {
            let older = older.map_or_else(View::default, |older| older.value);
            // Whoever learns of a lock lists it, so that none is missed because an instance died.
            if wait > 0 && older.listed != locked_until {
                section.enlist(self.address, locked_until, self.now);
            }
            let unconfirmed = older.unconfirmed.saturating_sub(is_confirmation.into());
            let view = View {
                asked: (unconfirmed == 0).then_some(self.now.tick),
                locked_until: if wait > 0 { own_tick(locked_until) } else { Tick(0) },
                counted_from: own_tick(counted_from),
                failures,
                unconfirmed,
                listed: locked_until,
            };
            view.note(self.now.tick)
        });

        // From here on it is for Redis to say whether the address is locked.
        if let Errand::HandOver { .. } | Errand::Order(Some(_), _) = self.errand {
            section.shared.local.change_record(
                (key.id, self.address),
                &self.rule,
                self.now,
                Change::Lift,
            );
        }
        match &mut self.errand {
            Errand::Look(respond) | Errand::Order(_, respond) => respond.with(Ok(wait)),
            Errand::Count { then, .. } => {
                if let Some(then) = then.take() {
                    then(Some(cooldown).filter(|&span| span > 0));
                }
            }
            Errand::HandOver { .. } => {}
        }
        Ok(())
    }

    fn fail(&mut self, error: &StoreError, section: &Arc<Section>, key: Key) {
        match &mut self.errand {
            Errand::Look(respond) | Errand::Order(_, respond) => respond.with(Err(error.clone())),
            &mut Errand::Count { admitted, ref mut then } => {
                let Some(then) = then.take() else { return };
                let cooldown = self.count_locally(section, key, admitted);
                let addresses = &section.shared.addresses.0;
                addresses
                    .with(key.id, |view| view.unconfirmed = view.unconfirmed.saturating_sub(1));
                then(cooldown);
            }
            Errand::HandOver { .. } => {}
        }
    }

    fn if_lost(&self) -> IfLost {
        if matches!(self.errand, Errand::HandOver { .. }) { IfLost::Repeat } else { IfLost::Forget }
    }

    fn is_answered_here(&mut self, section: &Section, key: Key) -> bool {
        match &mut self.errand {
            Errand::Look(respond) if section.has_fresh_view(key, section.clock.now().tick) => {
                respond.with(Ok(0));
                true
            }
            _ => false,
        }
    }
}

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
    failures: u64,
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
            Access::Open { failures_left } => {
                Access::Open { failures_left: failures_left.saturating_sub(view.failures).max(1) }
            }
        }
    }

    pub(in crate::store) fn count_failure(
        self: &Arc<Self>,
        (digest, address): (KeyDigest, ClientAddr),
        rule: &FailureRule,
        now: Now,
        admitted: Tick,
        then: Then,
    ) {
        let key = self.key(digest);
        let mut visit = Visit {
            rule: *rule,
            address,
            now,
            errand: Errand::Count { admitted, then: Some(then) },
        };
        if self.shared.link.is_down() {
            return visit.count_locally(self, key);
        }
        self.shared.addresses.0.with(key.id, |view| view.asked = None);
        self.send(key, visit);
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

impl Visit {
    fn count_locally(&mut self, section: &Arc<Section>, key: Key) {
        let Errand::Count { admitted, then } = &mut self.errand else {
            return;
        };
        let Self { rule, address, now, .. } = *self;
        // Even refusing all does not stop guesses, if Redis can still be read.
        let is_counted = section.shared.settings.outage != Outage::AllowAll;
        let change = Change::Count { admitted: *admitted };
        let cooldown = is_counted
            .then(|| section.shared.local.change_record((key.id, address), &rule, now, change))
            .flatten();
        if let Some(cooldown) = cooldown {
            let errand = Errand::HandOver { until: now.tick.plus(cooldown) };
            section.post(key, Visit { rule, address, now, errand });
        }
        then.take().into_iter().for_each(|then| then(cooldown));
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
        let [now, locked_until, failures, cooldown] = reply.numbers()?;
        let &mut Context { section, key, offset, .. } = context;
        let wait = locked_until.saturating_sub(now);
        let view = View {
            asked: Some(self.now.tick),
            locked_until: Tick(if wait > 0 {
                locked_until.saturating_add_signed(-offset)
            } else {
                0
            }),
            failures,
            listed: locked_until,
        };
        section.shared.addresses.0.write(key.id, |older| {
            // Whoever learns of a lock lists it, so that none is missed because an instance died.
            if wait > 0 && older.is_none_or(|older| older.value.listed != locked_until) {
                section.enlist(self.address, locked_until, self.now);
            }
            let counts_until = self.now.tick.plus(if failures > 0 { MINUTE } else { 0 });
            Note { matters_until: view.locked_until.max(counts_until), value: view }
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
                then.take()
                    .into_iter()
                    .for_each(|then| then(Some(cooldown).filter(|&span| span > 0)));
            }
            Errand::HandOver { .. } => {}
        }
        Ok(())
    }

    fn fail(&mut self, error: &StoreError, section: &Arc<Section>, key: Key) {
        match &mut self.errand {
            Errand::Look(respond) | Errand::Order(_, respond) => respond.with(Err(error.clone())),
            Errand::Count { .. } | Errand::HandOver { .. } => self.count_locally(section, key),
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

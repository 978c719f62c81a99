//! An address's failures and locks: in the store, as last heard here, and as counted here in an outage.
//!
//! The list of locks is a key of its own, which a cluster may keep on another server than an
//! address's record. So it only says which records to read: a lock that has been lifted stays on it
//! until it would have ended. Each instance keeps a copy, and asks nothing about any other address.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    Action, Awaited, Context, Patience, RemoteKey, RemoteLayer, Respond,
    cache::{FRESH_FOR, View},
};
use crate::{
    error::StoreError,
    key::ClientAddr,
    limit::{Access, Change, FailureRule},
    store::types::{Address, Answer, Lookup},
    util::{
        digest::KeyDigest,
        time::{Micros, Now, Tick},
    },
};

/// An operation on one address's record.
pub(in crate::store) struct AddressOp {
    pub(in crate::store) rule: FailureRule,
    address: ClientAddr,
    pub(in crate::store) request: AddressRequest,
}

pub(in crate::store) enum AddressRequest {
    /// A fresh view can answer this.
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

/// An address's record as the store has it, on the store's clock.
pub(in crate::store) struct AddressRecord {
    pub(in crate::store) now: u64,
    pub(in crate::store) locked_until: u64,
    pub(in crate::store) counted_from: u64,
    pub(in crate::store) failures: u64,
    /// It is zero unless this visit's failure earned a lock.
    pub(in crate::store) cooldown: Micros,
}

/// The addresses that were on the list of locks at a time on the Layer's clock.
pub(super) struct LockList(Tick, BTreeSet<ClientAddr>);

type Then = Box<dyn FnOnce(Option<Micros>) + Send>;

impl RemoteLayer {
    pub(in crate::store) fn look_up(
        self: &Arc<Self>,
        (digest, address): Address,
        rule: &FailureRule,
        now: Now,
    ) -> Answer<Lookup> {
        if self.remote.link.is_down() {
            return Answer::Now(self.look_up_alone());
        }
        let key = self.key(digest);
        let view = self.remote.cache.view(key);
        let is_unlisted = |LockList(asked, locked): &LockList| {
            now.tick.since(*asked) < FRESH_FOR && !locked.contains(&address)
        };
        let is_clean = view.failures + view.unconfirmed == 0 && view.locked_until <= now.tick;
        if view.is_fresh(now.tick)
            || is_clean && self.locks.load().as_deref().is_some_and(is_unlisted)
        {
            return Answer::Now(Lookup::Known);
        }
        if self.remote.link.is_full() {
            return Answer::Now(Lookup::FailClosed);
        }
        let seen = self.ask(key, now, Patience::Request, |respond| {
            visit(rule, address, AddressRequest::Look(respond))
        });
        let layer = Arc::clone(self);
        Answer::Later(Box::pin(async move {
            seen.await.map_or_else(|_| layer.look_up_alone(), |_| Lookup::Known)
        }))
    }

    pub(in crate::store) fn on_locks(&self, asked: Tick, addresses: BTreeSet<ClientAddr>) {
        self.locks.store(Some(Arc::new(LockList(asked, addresses))));
    }

    /// Returns the stricter of what the store last said and what has been counted here.
    pub(in crate::store) fn access(
        &self,
        digest: KeyDigest,
        rule: &FailureRule,
        now: Now,
    ) -> Access {
        let key = self.key(digest);
        let view = self.remote.cache.view(key);
        let shared_wait = view.locked_until.since(now.tick);
        match self.remote.local.access(key.id, rule, now) {
            Access::Locked { wait } => Access::Locked { wait: wait.max(shared_wait) },
            Access::Open { .. } if shared_wait > 0 => Access::Locked { wait: shared_wait },
            Access::Open { failures_left, since } => {
                let confirmed_left =
                    failures_left.saturating_sub(view.failures_at(now.tick, rule)).max(1);
                let failures_left = confirmed_left.saturating_sub(view.unconfirmed);
                Access::Open { failures_left, since: since.max(view.counted_from.min(now.tick)) }
            }
        }
    }

    /// In an outage the failure is counted here, and the cooldown that it earned is returned.
    pub(in crate::store) fn count_failure(
        self: &Arc<Self>,
        (digest, address): Address,
        rule: &FailureRule,
        now: Now,
        admitted: Tick,
        then: Then,
    ) -> Option<Micros> {
        let key = self.key(digest);
        // The store never hears of an outage's failures, so only the count here can add to them.
        let has_failed_here = matches!(
            self.remote.local.access(key.id, rule, now),
            Access::Open { failures_left, .. } if failures_left < rule.window.limit
        );
        if has_failed_here || self.remote.link.is_down() || self.remote.link.is_full() {
            return self.count_failure_alone((key, address), rule, now, admitted, false);
        }
        let add = |view: View| View { asked: None, unconfirmed: view.unconfirmed + 1, ..view };
        self.remote.cache.update_view(key, now.tick, add);
        let request = AddressRequest::Count { admitted, then: Some(then) };
        self.send(key, now, Patience::Request, visit(rule, address, request));
        None
    }

    pub(super) fn hand_over(
        self: &Arc<Self>,
        (key, address): (RemoteKey, ClientAddr),
        rule: &FailureRule,
        now: Now,
        until: Tick,
    ) {
        self.send(
            key,
            now,
            Patience::None,
            visit(rule, address, AddressRequest::HandOver { until }),
        );
    }

    /// Says how long the address is now locked for.
    pub(in crate::store) fn order(
        self: &Arc<Self>,
        (digest, address): Address,
        rule: &FailureRule,
        now: Now,
        change: Option<Change>,
    ) -> Awaited<Micros> {
        let action = |respond| visit(rule, address, AddressRequest::Order(change, respond));
        self.ask(self.key(digest), now, Patience::Operator, action)
    }

    pub(in crate::store) async fn locks(
        self: &Arc<Self>,
        rule: &FailureRule,
        digest: impl Fn(ClientAddr) -> KeyDigest,
    ) -> Result<Vec<(ClientAddr, Micros)>, StoreError> {
        // A failure that is still on its way may earn a lock. Trouble with other keys is no matter.
        _ = self.remote.link.flush().await;
        let (mut locks, mut seen, mut cursor) = (Vec::new(), BTreeSet::new(), None);
        loop {
            let (now, page) = (self.clock.now(), |respond| Action::ListLocks(cursor, respond));
            let (next, mut addresses) =
                self.ask(self.list_of_locks(), now, Patience::Operator, page).await?;
            addresses.retain(|&address| seen.insert(address));
            let ask = |address| (address, self.order((digest(address), address), rule, now, None));
            for (address, wait) in addresses.into_iter().map(ask).collect::<Vec<_>>() {
                locks.extend(Some((address, wait.await?)).filter(|&(_, wait)| wait > 0));
            }
            if next.is_none() {
                return Ok(locks);
            }
            cursor = next;
        }
    }

    fn list_of_locks(&self) -> RemoteKey {
        RemoteKey { digest: None, id: self.id }
    }
}

fn visit(rule: &FailureRule, address: ClientAddr, request: AddressRequest) -> Action {
    Action::Lockout(AddressOp { rule: *rule, address, request })
}

impl AddressOp {
    /// The visit was made at `asked`, and the store has answered with `record`.
    pub(in crate::store) fn finish(
        &mut self,
        record: AddressRecord,
        asked: Now,
        context: &Context<'_>,
    ) {
        let (
            AddressRecord { now, locked_until, counted_from, failures, cooldown },
            &Context { layer, key, offset, .. },
        ) = (record, context);
        let wait = locked_until.saturating_sub(now);
        let own_tick =
            |time: u64| Tick(if time > 0 { time.saturating_add_signed(-offset) } else { 0 });
        let is_confirmation = matches!(self.request, AddressRequest::Count { then: Some(_), .. });
        layer.remote.cache.update_view(key, asked.tick, |older| {
            // Whoever learns of a lock lists it, so that none is missed because an instance died.
            if wait > 0 && older.listed != locked_until {
                let action = Action::Enlist(self.address, locked_until);
                layer.send(layer.list_of_locks(), asked, Patience::None, action);
            }
            let unconfirmed = older.unconfirmed.saturating_sub(is_confirmation.into());
            View {
                asked: (unconfirmed == 0).then_some(asked.tick),
                locked_until: if wait > 0 { own_tick(locked_until) } else { Tick(0) },
                counted_from: own_tick(counted_from),
                failures,
                heard: asked.tick,
                unconfirmed,
                listed: locked_until,
            }
        });

        // From here on it is for the store to say whether the address is locked.
        if let AddressRequest::HandOver { .. } | AddressRequest::Order(Some(_), _) = self.request {
            layer.remote.local.change_record(
                (key.id, self.address),
                &self.rule,
                asked,
                Change::Lift,
            );
        }
        match &mut self.request {
            AddressRequest::Look(respond) | AddressRequest::Order(_, respond) => respond.with(wait),
            AddressRequest::Count { then, .. } => {
                _ = then.take().map(|then| then((cooldown > 0).then_some(cooldown)))
            }
            AddressRequest::HandOver { .. } => {}
        }
    }

    pub(super) fn fail(
        &mut self,
        error: &StoreError,
        layer: &Arc<RemoteLayer>,
        key: RemoteKey,
        now: Now,
    ) {
        match &mut self.request {
            AddressRequest::Look(respond) | AddressRequest::Order(_, respond) => {
                respond.fail(error)
            }
            AddressRequest::Count { admitted, then } => {
                let Some(then) = then.take() else { return };
                let cooldown = layer.count_failure_alone(
                    (key, self.address),
                    &self.rule,
                    now,
                    *admitted,
                    true,
                );
                let settle =
                    |view: View| View { unconfirmed: view.unconfirmed.saturating_sub(1), ..view };
                layer.remote.cache.update_view(key, now.tick, settle);
                then(cooldown);
            }
            AddressRequest::HandOver { .. } => {}
        }
    }

    pub(super) fn answer_from_cache(&mut self, layer: &RemoteLayer, key: RemoteKey) -> bool {
        match &mut self.request {
            AddressRequest::Look(respond)
                if layer.remote.cache.view(key).is_fresh(layer.clock.now().tick) =>
            {
                respond.with(0);
                true
            }
            _ => false,
        }
    }
}

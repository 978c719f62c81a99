//! A store that is somewhere else, and has to be waited for. Nothing here knows Redis.
//!
//! A [`RemoteLayer`] turns each question into an [`Op`], and hands it to a [`Link`]. Recent answers
//! are kept in a [`cache`]. When the link has no answer, the [`outage`] policy gives one.

mod adjust;
mod cache;
mod charge;
mod lockout;
mod names;
mod op;
mod outage;
mod reading;

use std::{
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

pub use self::outage::Outage;
pub(super) use self::{
    adjust::{Effect, Release},
    lockout::{AddressRecord, AddressRequest},
    op::{Action, Awaited, Context, IfLost, Op, Respond, Target},
    reading::Reading,
};
use self::{cache::Cache, names::NameCheck};
use super::Memory;
use crate::{
    error::{StoreError, TopUpError},
    limit::Transfer,
    store::types::{Charge, Rule, Statement, TopUp, Wait},
    util::{
        clock::Clock,
        digest::{Digester, KeyDigest},
        log::LogBudget,
        metrics::{self, Counter},
        time::{MINUTE, Now},
        worker::{Job, Worker},
    },
};

/// The most usage events that wait for a slow hook.
const MAX_EVENTS: usize = 100_000;

/// Whatever carries operations to the store. A key's operations run in the order they were sent.
pub(super) trait Link: Send + Sync {
    /// Whether the store is not worth asking.
    fn is_down(&self) -> bool;

    fn send(&self, layer: &Arc<RemoteLayer>, key: RemoteKey, op: Op, patience: Patience);

    /// Sends the key's unhurried operations now.
    fn hurry(&self, key: RemoteKey);

    fn in_a_second(&self, job: Job);

    /// Waits until all that has been sent is done.
    fn flush(&self) -> Wait<Result<(), StoreError>>;
}

/// How long an operation is waited for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Patience {
    /// Nobody waits, and it may be kept back for a moment to be joined by others.
    Unhurried,
    /// Nobody waits, and it is kept until the store can take it.
    None,
    /// A request must hear within the deadline.
    Request,
    /// An operator or a job would rather wait for the first connection than fail.
    Operator,
}

/// What all of a remote store's Layers have in common.
pub(super) struct Remote {
    pub(super) link: Box<dyn Link>,
    pub(super) deadline: Duration,
    outage: Outage,
    instances: u64,
    /// Counts what the store could not be asked about.
    local: Arc<Memory>,
    /// Anyone can work out a stored digest, so the tables here go by a secret hash of it.
    scrambler: Digester,
    cache: Cache,
    /// Calls the users' hooks.
    pub(super) events: Worker,
    lost_events: LogBudget,
    layers: Mutex<Vec<Weak<RemoteLayer>>>,
}

/// One Layer's part of a remote store.
pub(super) struct RemoteLayer {
    pub(super) remote: Arc<Remote>,
    pub(super) clock: Clock,
    pub(super) name: String,
    id: KeyDigest,
    fallbacks: Counter,
    names: NameCheck,
}

/// One key of one Layer.
#[derive(Clone, Copy)]
pub(super) struct RemoteKey {
    /// What the store knows it by. `None` is a lockout's list of addresses.
    pub(super) digest: Option<KeyDigest>,
    /// What this instance's tables know it by.
    pub(super) id: KeyDigest,
}

impl Remote {
    pub(super) fn new(
        link: Box<dyn Link>,
        deadline: Duration,
        outage: Outage,
        instances: u64,
        local: Arc<Memory>,
    ) -> Self {
        local.set_can_persist(false);
        Self {
            link,
            deadline,
            outage,
            instances,
            local,
            scrambler: Digester::random(),
            cache: Cache::default(),
            events: Worker::new("tower-quota-usage", MAX_EVENTS),
            lost_events: LogBudget::new(1, MINUTE),
            layers: Mutex::default(),
        }
    }

    pub(super) async fn flush(&self) -> Result<(), StoreError> {
        self.link.flush().await?;
        let (signal, is_done) = oneshot::channel::<()>();
        self.events.when_done(signal);
        _ = is_done.await;
        Ok(())
    }

    /// Fails if any Layer's policy renames a cap or a balance.
    pub(super) async fn check_names(&self) -> Result<(), StoreError> {
        let layers: Vec<_> = self.layers.lock().iter().filter_map(Weak::upgrade).collect();
        for layer in layers {
            layer.check_names(Patience::Operator).await?;
        }
        Ok(())
    }
}

impl RemoteLayer {
    pub(super) fn new(remote: &Arc<Remote>, name: &str, clock: &Clock) -> Arc<Self> {
        let id = remote.scrambler.fields().add(b'L', name.as_bytes()).finish();
        let fallbacks = metrics::fallbacks(name);
        let layer = Arc::new(Self {
            remote: Arc::clone(remote),
            clock: clock.clone(),
            name: name.into(),
            id,
            fallbacks,
            names: NameCheck::default(),
        });
        let mut layers = remote.layers.lock();
        layers.retain(|layer| layer.strong_count() > 0);
        layers.push(Arc::downgrade(&layer));
        layer
    }

    pub(super) async fn usage(
        self: &Arc<Self>,
        rules: &Arc<[Rule]>,
        charge: &Charge,
    ) -> Result<Vec<Statement>, StoreError> {
        self.ask_about(rules, charge, Action::Usage).await
    }

    pub(super) async fn reset(
        self: &Arc<Self>,
        rules: &Arc<[Rule]>,
        charge: &Charge,
    ) -> Result<(), StoreError> {
        self.remote.local.reset(rules, &self.local_share(rules, charge));
        self.ask_about(rules, charge, Action::Reset).await
    }

    pub(super) async fn transfer(
        self: &Arc<Self>,
        rules: &Arc<[Rule]>,
        charge: &Charge,
        transfer: Transfer,
        receipt: KeyDigest,
    ) -> Result<TopUp, TopUpError> {
        let action = |target, respond| Action::Transfer(target, transfer, receipt, respond);
        self.ask_about(rules, charge, action).await?
    }

    async fn ask_about<T>(
        self: &Arc<Self>,
        rules: &Arc<[Rule]>,
        charge: &Charge,
        action: impl FnOnce(Target, Respond<T>) -> Action,
    ) -> Result<T, StoreError> {
        if self.names.is_open() {
            self.check_names(Patience::Operator).await?;
        }
        let action = |respond| action(Target::new(rules, charge), respond);
        self.ask(self.key(charge.key), charge.now.into(), Patience::Operator, action).await
    }

    fn ask<T>(
        self: &Arc<Self>,
        key: RemoteKey,
        now: Now,
        patience: Patience,
        action: impl FnOnce(Respond<T>) -> Action,
    ) -> Awaited<T> {
        let (respond, pending) = Respond::new();
        self.send(key, now, patience, action(respond));
        pending
    }

    fn send(self: &Arc<Self>, key: RemoteKey, now: Now, patience: Patience, action: Action) {
        self.remote.link.send(self, key, Op { now, action }, patience);
    }

    #[inline]
    fn key(&self, digest: KeyDigest) -> RemoteKey {
        let scrambled = self.remote.scrambler.text(&digest.to_bits().to_le_bytes());
        RemoteKey { digest: Some(digest), id: scrambled.with(self.id) }
    }
}

impl fmt::Debug for RemoteLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RemoteLayer").field(&self.name).finish()
    }
}

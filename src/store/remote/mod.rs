//! A store that is somewhere else, and has to be waited for. Nothing here knows Redis.
//!
//! A [`RemoteLayer`] turns each question into an [`Op`], and hands it to a [`Link`]. Recent answers
//! are kept in a [`cache`]. When the link has no answer, the [`outage`] policy gives one.

mod adjust;
mod cache;
mod charge;
mod idle;
mod lockout;
mod names;
mod op;
mod outage;
mod reading;

use std::{
    fmt,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio::sync::oneshot;

pub use self::outage::Outage;
pub(super) use self::{
    adjust::Effect,
    lockout::{AddressRecord, AddressRequest},
    op::{Action, Awaited, Context, Op, Respond, Target},
    reading::Reading,
};
use self::{cache::Cache, idle::IdleKeys, lockout::LockList, names::NameCheck};
use super::{Memory, StoredName};
use crate::{
    error::{StoreError, TopUpError},
    limit::{Class, Transfer},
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

    /// Whether so much is waiting that no more may.
    fn is_full(&self) -> bool;

    /// Returns why the store must not be trusted with money, if it must not.
    fn objection(&self) -> Option<StoreError>;

    fn send(&self, layer: &Arc<RemoteLayer>, key: RemoteKey, op: Op, patience: Patience);

    /// Sends the key's unhurried operations now.
    fn hurry(&self, key: RemoteKey);

    fn in_a_second(&self, job: Job);

    /// Keeps `layer` told of something for as long as it lives.
    fn watch(&self, layer: &Arc<RemoteLayer>, watch: Watch);

    /// Waits until all that has been sent is done.
    fn flush(&self) -> Wait<Result<(), StoreError>>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Watch {
    /// The addresses that are locked.
    Locks,
    /// How many instances have this Layer.
    Instances,
}

/// How long an operation is waited for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Patience {
    /// Nobody waits, and it may be kept back for a moment to be joined by others.
    Unhurried,
    /// Nobody waits, and it is kept until the store can take it.
    None,
    /// A request waits for as long as the store is answering.
    Request,
    /// An operator or a job would rather wait for the first connection than fail.
    Operator,
}

impl Patience {
    pub(super) fn is_awaited(self) -> bool {
        self >= Self::Request
    }
}

/// The most limits that one operation reads or resets, so that it keeps the store from nothing else.
const LIMITS_AT_ONCE: usize = 128;

/// What all of a remote store's Layers have in common.
pub(super) struct Remote {
    pub(super) link: Box<dyn Link>,
    outage: Outage,
    /// The fewest that there are.
    instances: u64,
    /// Has how each key last stood, and counts on from there when the store cannot be asked.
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
    has_money: AtomicBool,
    /// It is set once the Layer has limits, and so has instances to count.
    instances: OnceLock<AtomicU64>,
    locks: ArcSwapOption<LockList>,
    idle: IdleKeys,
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
        outage: Outage,
        instances: u64,
        local: Arc<Memory>,
    ) -> Self {
        local.set_can_persist(false);
        Self {
            link,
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

    /// Fails if any Layer's caps or credits are refused.
    pub(super) async fn check_money(&self) -> Result<(), StoreError> {
        let layers: Vec<_> = self.layers.lock().iter().filter_map(Weak::upgrade).collect();
        for layer in layers.iter().filter(|layer| layer.has_money.load(Relaxed)) {
            layer.check_money(Patience::Operator).await?;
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
            has_money: AtomicBool::new(false),
            instances: OnceLock::new(),
            locks: ArcSwapOption::empty(),
            idle: IdleKeys::default(),
        });
        let mut layers = remote.layers.lock();
        layers.retain(|layer| layer.strong_count() > 0);
        layers.push(Arc::downgrade(&layer));
        layer
    }

    /// Takes in a new policy's `rules`, and the `names` that it keeps money under.
    pub(super) fn declare(
        self: &Arc<Self>,
        names: Vec<StoredName>,
        rules: &[Rule],
    ) -> Result<(), String> {
        self.declare_names(names)?;
        self.has_money.store(rules.iter().any(|rule| rule.class.is_durable()), Relaxed);
        self.idle
            .has_balances
            .fetch_or(rules.iter().any(|rule| rule.class == Class::Credits), Relaxed);
        if self.instances.set(AtomicU64::new(1)).is_ok() {
            self.remote.link.watch(self, Watch::Instances);
        }
        Ok(())
    }

    pub(super) async fn usage(
        self: &Arc<Self>,
        rules: &Arc<[Rule]>,
        charge: &Charge,
    ) -> Result<Vec<Statement>, StoreError> {
        Ok(self.ask_about(rules, charge, Action::Usage).await?.concat())
    }

    pub(super) async fn reset(
        self: &Arc<Self>,
        rules: &Arc<[Rule]>,
        charge: &Charge,
    ) -> Result<(), StoreError> {
        self.ask_about(rules, charge, Action::Reset).await?;
        self.remote.local.reset(rules, &self.local_charge(rules, charge));
        Ok(())
    }

    pub(super) async fn transfer(
        self: &Arc<Self>,
        rules: &Arc<[Rule]>,
        charge: &Charge,
        transfer: Transfer,
        receipt: KeyDigest,
    ) -> Result<TopUp, TopUpError> {
        let action = |target, respond| Action::Transfer(target, transfer, receipt, respond);
        self.check_money(Patience::Operator).await?;
        self.ask_about(rules, charge, action).await?.remove(0)
    }

    /// Fails with the cause if caps and credits must be refused.
    async fn check_money(self: &Arc<Self>, patience: Patience) -> Result<(), StoreError> {
        self.check_names(patience).await?;
        self.remote.link.objection().map_or(Ok(()), Err)
    }

    /// Returns an answer for each group of the rules, in order.
    async fn ask_about<T>(
        self: &Arc<Self>,
        rules: &Arc<[Rule]>,
        charge: &Charge,
        action: impl Fn(Target, Respond<T>) -> Action,
    ) -> Result<Vec<T>, StoreError> {
        self.check_names(Patience::Operator).await?;
        let ask = |start| {
            let group = start..rules.len().min(start + LIMITS_AT_ONCE);
            let parts = charge.parts.as_ref().map(|parts| parts[group.clone()].into());
            let rules =
                if group.len() == rules.len() { Arc::clone(rules) } else { rules[group].into() };
            let action =
                |respond| action(Target { rules, charge: Charge { parts, ..*charge } }, respond);
            self.ask(self.key(charge.key), charge.now.into(), Patience::Operator, action)
        };
        let mut answers = Vec::new();
        for answer in (0..rules.len()).step_by(LIMITS_AT_ONCE).map(ask).collect::<Vec<_>>() {
            answers.push(answer.await?);
        }
        Ok(answers)
    }

    fn ask<T>(
        self: &Arc<Self>,
        key: RemoteKey,
        now: Now,
        patience: Patience,
        action: impl FnOnce(Respond<T>) -> Action,
    ) -> Awaited<T> {
        let (mut respond, pending) = Respond::new();
        if patience == Patience::Operator && self.remote.link.is_full() {
            respond.fail(&StoreError::new("too many calls are waiting for Redis"));
        } else {
            self.send(key, now, patience, action(respond));
        }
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

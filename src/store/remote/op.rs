//! Each thing that can be asked of a remote store, as data.

use std::{
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
};

use tokio::sync::{mpsc, oneshot};

use super::{
    AddressRequest, Effect, RemoteKey, RemoteLayer, adjust::Changes, charge::Requests,
    lockout::AddressOp,
};
use crate::{
    error::{StoreError, TopUpError},
    key::ClientAddr,
    limit::Transfer,
    store::types::{Charge, LimitPart, Rule, Statement, TopUp},
    util::{
        digest::KeyDigest,
        time::{Now, SECOND},
    },
};

/// One question about a key, or one change to it.
pub(in crate::store) struct Op {
    /// When it was made, on the Layer's clock.
    pub(in crate::store) now: Now,
    pub(in crate::store) action: Action,
}

pub(in crate::store) enum Action {
    Charge(Requests),
    Adjust(Changes),
    Usage(Target, Respond<Vec<Statement>>),
    Reset(Target, Respond<()>),
    /// It has the digest of the transfer's id.
    Transfer(Target, Transfer, KeyDigest, Respond<Result<TopUp, TopUpError>>),
    Lockout(AddressOp),
    /// Puts an address on the list of locks, until a time on the store's clock.
    Enlist(ClientAddr, u64),
    /// Reads the page of that list that starts at a cursor, and the cursor of the next.
    ListLocks(Option<String>, Respond<(Option<String>, Vec<ClientAddr>)>),
    /// Deletes the state of the rate limit at this position, if there is nothing left in it.
    Tidy(Target, usize),
    /// Reads the names that the Layer has kept money under.
    Names,
    AddName(String),
    /// Does nothing, once all that came before it is done, and hears of any error.
    Barrier(mpsc::UnboundedSender<StoreError>),
}

/// The limits that an operation is about, and whose they are.
#[derive(Clone)]
pub(in crate::store) struct Target {
    pub(in crate::store) rules: Arc<[Rule]>,
    pub(in crate::store) charge: Charge,
}

/// Where and when an operation ran.
#[derive(Clone, Copy)]
pub(in crate::store) struct Context<'a> {
    pub(in crate::store) layer: &'a Arc<RemoteLayer>,
    pub(in crate::store) key: RemoteKey,
    /// The time that the store went by.
    pub(in crate::store) now: Now,
    /// What to add to the Layer's ticks to get the store's. It errs towards the past, so that no
    /// wait worked out from it is too short.
    pub(in crate::store) offset: i64,
    /// Whether the answer comes in time, and takes in all that this instance has admitted alone.
    pub(in crate::store) is_current: bool,
}

impl Op {
    /// Tells whoever waits that there will be no answer in time. One may still come later.
    pub(in crate::store) fn fail(
        &mut self,
        error: &StoreError,
        layer: &Arc<RemoteLayer>,
        key: RemoteKey,
    ) {
        match &mut self.action {
            Action::Charge(requests) => requests.fail(error),
            Action::Usage(_, respond) => respond.fail(error),
            Action::Reset(_, respond) => respond.fail(error),
            Action::Transfer(_, _, _, respond) => respond.fail(error),
            Action::Lockout(visit) => visit.fail(error, layer, key, self.now),
            Action::ListLocks(_, respond) => respond.fail(error),
            Action::Barrier(errors) => _ = errors.send(error.clone()),
            Action::Names => layer.on_names(None),
            Action::Adjust(_) | Action::Enlist(..) | Action::Tidy(..) | Action::AddName(_) => {}
        }
    }

    /// Returns about how many limits the store has to deal with, and at least one.
    pub(in crate::store) fn weight(&self) -> usize {
        match &self.action {
            Action::Charge(Requests { target, .. })
            | Action::Usage(target, _)
            | Action::Reset(target, _) => target.rules.len(),
            Action::Adjust(changes) => 2 + changes.list.len(),
            _ => 2,
        }
    }

    /// It is about to be sent for the first time. Says whether running it twice would do harm.
    pub(in crate::store) fn seal(&mut self, layer: &RemoteLayer) -> bool {
        let Action::Adjust(changes) = &mut self.action else { return false };
        changes.seal(layer);
        !changes.list.is_empty()
    }

    /// Whether it tells of what was admitted in an outage.
    pub(in crate::store) fn has_arrears(&self) -> bool {
        matches!(&self.action, Action::Adjust(it) if it.list.iter().any(|it| it.effect == Effect::Arrears))
    }

    /// Returns the limit, the kind and the amount of each sum of money that it moves for good.
    pub(in crate::store) fn money(&self) -> Vec<(Arc<str>, &'static str, u64)> {
        let name = |target: &Target, limit: usize| Arc::clone(&target.rules[limit].name);
        match &self.action {
            Action::Adjust(changes) => {
                let spent = changes.list.iter().filter(|change| change.effect == Effect::Spend);
                spent.map(|it| (name(&it.target, it.limit), "usage", it.units)).collect()
            }
            Action::Transfer(target, transfer, ..) => {
                let kind = if *transfer == Transfer::TopUp { "top-up" } else { "debit" };
                vec![(name(target, 0), kind, target.charge.cost)]
            }
            _ => Vec::new(),
        }
    }

    /// Whether the answer to a call that is under way is likely to answer this too.
    pub(in crate::store) fn can_share_answer(&self, layer: &RemoteLayer, key: RemoteKey) -> bool {
        match &self.action {
            Action::Charge(requests) => layer.remote.cache.has_refused(key, &requests.target),
            Action::Lockout(visit) => matches!(visit.request, AddressRequest::Look(_)),
            _ => false,
        }
    }

    /// Answers from what has just been heard of the key, if that is enough, and says whether it did.
    pub(in crate::store) fn answer_from_cache(
        &mut self,
        layer: &RemoteLayer,
        key: RemoteKey,
    ) -> bool {
        match &mut self.action {
            Action::Charge(requests) => requests.answer_from_cache(layer, key),
            Action::Lockout(visit) => visit.answer_from_cache(layer, key),
            _ => false,
        }
    }

    /// Takes over the work of the operation that is `next`, if the two can be one.
    pub(in crate::store) fn absorb(&mut self, next: &mut Self, layer: &RemoteLayer) -> bool {
        // A manual clock's time goes to the store with the operation.
        let apart = if layer.clock.is_manual() { self.now.unix.abs_diff(next.now.unix) } else { 0 };
        let is_same_time = !layer.clock.is_manual() || self.now == next.now;
        match (&mut self.action, &mut next.action) {
            (Action::Charge(own), Action::Charge(other)) => is_same_time && own.absorb(other),
            (Action::Adjust(own), Action::Adjust(other)) => {
                let is_absorbed = apart < SECOND && own.absorb(other);
                if is_absorbed {
                    self.now = next.now;
                }
                is_absorbed
            }
            _ => false,
        }
    }
}

impl Target {
    pub(super) fn new(rules: &Arc<[Rule]>, charge: &Charge) -> Self {
        Self { rules: Arc::clone(rules), charge: charge.clone() }
    }

    pub(in crate::store) fn part(&self, limit: usize) -> LimitPart<'_> {
        self.charge.part(&self.rules, limit)
    }

    pub(in crate::store) fn parts(&self) -> impl Iterator<Item = LimitPart<'_>> + Clone {
        self.charge.parts(&self.rules)
    }
}

impl Context<'_> {
    /// Call this when the key may no longer be refused by the limits of `target`.
    pub(in crate::store) fn forget_refusals(&self, target: &Target) {
        target.parts().for_each(|part| self.layer.remote.cache.forget(self.key, part.id()));
    }
}

/// The way back to a caller, who gets only the first thing said.
pub(in crate::store) struct Respond<T>(Option<oneshot::Sender<Result<T, StoreError>>>);

/// An answer that is on its way.
pub(in crate::store) struct Awaited<T>(oneshot::Receiver<Result<T, StoreError>>);

impl<T> Respond<T> {
    pub(super) fn new() -> (Self, Awaited<T>) {
        let (sender, receiver) = oneshot::channel();
        (Self(Some(sender)), Awaited(receiver))
    }

    pub(in crate::store) fn nobody() -> Self {
        Self(None)
    }

    pub(super) fn is_answered(&self) -> bool {
        self.0.is_none()
    }

    pub(in crate::store) fn with(&mut self, answer: T) {
        if let Some(sender) = self.0.take() {
            _ = sender.send(Ok(answer));
        }
    }

    pub(in crate::store) fn fail(&mut self, error: &StoreError) {
        if let Some(sender) = self.0.take() {
            _ = sender.send(Err(error.clone()));
        }
    }
}

impl<T> Future for Awaited<T> {
    type Output = Result<T, StoreError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0)
            .poll(cx)
            .map(|answer| answer.unwrap_or_else(|_| Err(StoreError::stopped())))
    }
}

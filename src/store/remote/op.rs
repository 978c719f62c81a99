//! Each thing that can be asked of a remote store, as data.

use std::{
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
};

use tokio::sync::{mpsc, oneshot};

use super::{RemoteKey, RemoteLayer, adjust::Changes, charge::Requests, lockout::Visit};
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
    Lockout(Visit),
    /// Puts an address on the list of locks, until a time on the store's clock.
    Enlist(ClientAddr, u64),
    /// Reads the page of that list that starts at a cursor, and the cursor of the next.
    ListLocks(Option<String>, Respond<(Option<String>, Vec<ClientAddr>)>),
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

/// What to do about an operation that may or may not have run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum IfLost {
    Forget,
    /// Running it twice does no harm.
    Repeat,
    /// It moves money, so the store must be asked.
    FindOut,
}

/// Where and when an operation ran.
pub(in crate::store) struct Context<'a> {
    pub(in crate::store) layer: &'a Arc<RemoteLayer>,
    pub(in crate::store) key: RemoteKey,
    /// The time that the store went by.
    pub(in crate::store) now: Now,
    /// What to add to the Layer's ticks to get the store's. It errs towards the past, so that no
    /// wait worked out from it is too short.
    pub(in crate::store) offset: i64,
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
            Action::Adjust(_) | Action::Enlist(..) | Action::AddName(_) => {}
        }
    }

    pub(in crate::store) fn if_lost(&self) -> IfLost {
        match &self.action {
            Action::Charge(requests) if requests.moves_money() => IfLost::FindOut,
            Action::Adjust(changes) if changes.move_money() => IfLost::FindOut,
            Action::Lockout(visit) if visit.is_hand_over() => IfLost::Repeat,
            Action::Enlist(..) => IfLost::Repeat,
            _ => IfLost::Forget,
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
            Action::Barrier(_) => true,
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

    pub(in crate::store) fn with(&mut self, answer: T) {
        _ = self.0.take().map(|sender| sender.send(Ok(answer)));
    }

    pub(in crate::store) fn fail(&mut self, error: &StoreError) {
        _ = self.0.take().map(|sender| sender.send(Err(error.clone())));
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

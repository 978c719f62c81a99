//! Each thing that is asked of Redis: how it is written, and what is done with its answer.

mod account;
mod charge;
mod lock_list;
mod lockout;
mod refusals;
mod settle;

use std::{
    any::Any,
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
};

use tokio::sync::oneshot;

pub(super) use self::{lockout::Addresses, refusals::Refusals};
use super::{
    Section,
    link::{Leases, stopped},
    section::Key,
    wire::{Call, Garbled, Reply, manual_time},
};
use crate::{
    StoreError,
    limit::Moment,
    time::{MILLISECOND, Micros, Now, Tick},
};

/// How long an answer is used again. It leaves a round trip's room within the promised 250 ms.
const FRESH_FOR: Micros = 200 * MILLISECOND;

/// Whether the answer to a question from the moment `asked` still stands for Redis.
#[inline]
fn is_fresh(asked: Option<Tick>, now: Tick) -> bool {
    asked.is_some_and(|asked| (asked..asked.plus(FRESH_FOR)).contains(&now))
}

/// One question about a key, or one change to it. A key's commands run in the order they were sent.
pub(super) trait Command: Any + Send {
    /// When it was made, on the Layer's clock.
    fn now(&self) -> Now;

    fn write(&self, call: &mut Call, leases: &mut Leases);

    /// Takes the answers to the steps that it wrote. This can come after [`fail`](Self::fail).
    fn read(&mut self, reply: &mut Reply<'_>, context: &mut Context<'_>) -> Result<(), Garbled>;

    /// Tells whoever waits that there will be no answer in time.
    fn fail(&mut self, _error: &StoreError, _section: &Arc<Section>, _key: Key) {}

    fn if_lost(&self) -> IfLost {
        IfLost::Forget
    }

    /// Answers from what has just been heard of the key, if that is enough.
    fn is_answered_here(&mut self, _section: &Section, _key: Key) -> bool {
        false
    }

    /// Takes over the work of the command that is `next`, if the two can be one.
    fn absorb(&mut self, _next: &mut dyn Command, _section: &Section) -> bool {
        false
    }
}

/// What to do about a command that may or may not have run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfLost {
    Forget,
    /// Running it twice does no harm.
    Repeat,
    /// It moves money, so ask the journal.
    FindOut,
}

pub(super) struct Context<'a> {
    pub(super) section: &'a Arc<Section>,
    pub(super) key: Key,
    pub(super) leases: &'a mut Leases,
    /// On the server's clock.
    pub(super) ran_at: Micros,
    /// What to add to the Layer's ticks to get the server's. It errs towards the past, so that no
    /// wait worked out from it is too short.
    pub(super) offset: i64,
}

impl Context<'_> {
    /// The time that the script went by, for a command that was `made` then.
    fn now(&self, made: Moment) -> Moment {
        let now = match self.section.clock.is_manual() {
            true => manual_time(made.into()),
            false => Now { tick: Tick(self.ran_at), unix: self.ran_at },
        };
        Moment::new(now, made.billing_day)
    }
}

/// The way back to a caller, who gets only the first thing said.
pub(super) struct Respond<T>(Option<oneshot::Sender<Result<T, StoreError>>>);

impl<T> Respond<T> {
    pub(super) fn new() -> (Self, Pending<T>) {
        let (sender, receiver) = oneshot::channel();
        (Self(Some(sender)), Pending(receiver))
    }

    fn with(&mut self, answer: Result<T, StoreError>) {
        if let Some(sender) = self.0.take() {
            _ = sender.send(answer);
        }
    }
}

/// An answer that is on its way.
pub(in crate::store) struct Pending<T>(oneshot::Receiver<Result<T, StoreError>>);

impl<T> Future for Pending<T> {
    type Output = Result<T, StoreError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map(|answer| answer.unwrap_or_else(|_| Err(stopped())))
    }
}

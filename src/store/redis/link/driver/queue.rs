//! One key's operations: those that wait, and those in calls that have not been answered.

use std::{collections::VecDeque, mem, sync::Arc};

use smallvec::SmallVec;
use tokio::sync::mpsc;

use super::{Command, Leases, leases::Mentions};
use crate::{
    error::StoreError,
    store::{
        redis::codec::{self, Call, Garbled, JOURNAL_LIFE, Reply, Sequence, ops},
        remote::{Action, Context, Op, Patience, RemoteKey, RemoteLayer},
    },
    util::{
        log,
        time::{Micros, Now, Tick},
    },
};

/// Bounds the time that one key keeps Redis busy in one call. A limit in an operation weighs one.
const MAX_WEIGHT: usize = 384;
/// A key that is sent back more often in a row waits for the next round of retries.
const MAX_TRIES: u8 = 5;

pub(super) struct Queue {
    layer: Arc<RemoteLayer>,
    pub(super) key: RemoteKey,
    /// The name that Redis knows the key by.
    pub(super) name: String,
    pub(super) leases: Leases,
    state: KeyState,
    /// What must be delivered though nobody waits. It goes first, so that callers meet its effect.
    owed: VecDeque<QueuedOp>,
    awaited: VecDeque<QueuedOp>,
    /// They are in the order they were sent.
    in_flight: SmallVec<SentOps, 1>,
    /// Whether it waits for room in a batch, and if so, whether as urgent.
    pub(super) listed: Option<bool>,
    /// The node that a migrating slot has sent it to, for one call.
    pub(super) ask_node: Option<usize>,
    /// How often in a row it has been sent back.
    tries: u8,
}

enum KeyState {
    Open,
    /// A call has been turned away or lost. What must be sent again waits here for the other calls,
    /// each under the number of its batch.
    Draining(Vec<(u64, QueuedOp)>),
    /// Redis has failed on the key, and is not asked again until there is news.
    BackingOff,
}

/// The key's part of one call.
struct SentOps {
    batch: u64,
    entries: SmallVec<QueuedOp, 1>,
    leases: Mentions,
}

struct QueuedOp {
    op: Box<Op>,
    /// It is `None` once its caller has been answered without Redis.
    patience: Option<Patience>,
    /// A settlement's number, and when it was first sent. From then on it cannot change.
    serial: Option<(u64, Tick)>,
    _place: Option<Arc<()>>,
}

/// What became of a call that has no answers.
#[derive(Clone, Copy)]
pub(super) enum Fate<'a> {
    NotRun,
    /// It may have run, and may yet.
    Lost(&'a StoreError),
}

/// Money that Redis has not taken: the key's name, the limit, the kind and the amount, and whether it was ever sent.
pub(super) type Loss = (String, (Arc<str>, &'static str, u64), bool);

impl Queue {
    pub(super) fn new(layer: Arc<RemoteLayer>, key: RemoteKey, prefix: &str) -> Self {
        Self {
            name: codec::name_of(prefix, &layer.name, key),
            layer,
            key,
            leases: Leases::default(),
            state: KeyState::Open,
            owed: VecDeque::new(),
            awaited: VecDeque::new(),
            in_flight: SmallVec::new(),
            listed: None,
            ask_node: None,
            tries: 0,
        }
    }

    pub(super) fn has_work(&self) -> bool {
        self.is_awaited() || !self.owed.is_empty() || self.leases.are_due()
    }

    pub(super) fn is_awaited(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub(super) fn is_finished(&self) -> bool {
        !self.has_work() && self.leases.is_empty() && self.in_flight.is_empty()
    }

    pub(super) fn can_send(&self) -> bool {
        // A flood that is being refused asks once, and shares the answer.
        let can_share = |first: &QueuedOp| {
            !self.in_flight.is_empty() && first.op.can_share_answer(&self.layer, self.key)
        };
        matches!(self.state, KeyState::Open)
            && (!self.owed.is_empty()
                || self.leases.are_due()
                || self.awaited.front().is_some_and(|it| !can_share(it)))
    }

    pub(super) fn push_awaited(
        &mut self,
        mut op: Box<Op>,
        patience: Patience,
        place: Option<Arc<()>>,
    ) {
        self.wake();
        if !self.awaited.back_mut().is_some_and(|last| last.op.absorb(&mut op, &self.layer)) {
            self.awaited.push_back(QueuedOp {
                op,
                patience: Some(patience),
                serial: None,
                _place: place,
            });
        }
    }

    /// Returns the money in `op` if there is no `place` for it, and it cannot join the one before.
    pub(super) fn push_owed(&mut self, mut op: Box<Op>, place: Option<Arc<()>>) -> Vec<Loss> {
        self.wake();
        let last = self.owed.back_mut().filter(|last| last.serial.is_none());
        if last.is_some_and(|last| last.op.absorb(&mut op, &self.layer)) {
            return Vec::new();
        }
        let mut entry =
            QueuedOp { op, patience: Some(Patience::None), serial: None, _place: place };
        if entry._place.is_none() {
            self.leases.release(&mut entry.op);
            return entry.losses(&self.name).collect();
        }
        self.owed.push_back(entry);
        Vec::new()
    }

    pub(super) fn push_barrier(&mut self, errors: &mpsc::UnboundedSender<StoreError>) {
        if self.has_work() || !self.in_flight.is_empty() {
            let op = Op { now: self.layer.clock.now(), action: Action::Barrier(errors.clone()) };
            self.push_awaited(Box::new(op), Patience::Operator, None);
        }
    }

    /// Deals with the callers at the front who need no call of their own.
    pub(super) fn tidy(&mut self) {
        if !matches!(self.state, KeyState::Open) || !self.owed.is_empty() || self.leases.are_due() {
            return;
        }
        while let Some(first) = self.awaited.front_mut() {
            if let Action::Barrier(_) = first.op.action {
                let barrier = self.awaited.pop_front();
                if let Some(last) = self.in_flight.last_mut() {
                    last.entries.extend(barrier);
                }
            } else if first.op.answer_from_cache(&self.layer, self.key) {
                // Redis has answered another caller since this one looked in the cache.
                self.awaited.pop_front();
            } else {
                return;
            }
        }
    }

    /// Adds the key to `call`, and returns the weight of that.
    pub(super) fn write(
        &mut self,
        call: &mut Call,
        batch: u64,
        serial: &mut u64,
        now: Tick,
    ) -> usize {
        let (mut entries, mut weight) = (SmallVec::<QueuedOp, 1>::new(), 3);
        // What was sent before goes together, since the leases no longer count what it spends.
        while (weight < MAX_WEIGHT || self.owed.front().is_some_and(|it| it.serial.is_some()))
            && let Some(mut entry) = self.owed.pop_front().or_else(|| self.awaited.pop_front())
        {
            self.leases.release(&mut entry.op);
            if entry.serial.is_none() && entry.op.seal(&self.layer) {
                *serial += 1;
                entry.serial = Some((*serial, now));
            }
            weight += entry.op.weight();
            entries.push(entry);
        }
        let unanswered = || self.in_flight().filter_map(|entry| Some(entry.serial?.0));
        let (mut oldest, after) = (unanswered().next(), unanswered().last());
        let (clock, mut leases) = (&self.layer.clock, Mentions::new());
        call.key(self.name.clone(), |call| {
            if let Some(serial) = after {
                call.step("after").number(serial);
            }
            if self.leases.are_due() {
                call.set_time(clock, || clock.now(), now);
                self.leases.write(call, &mut leases);
            }
            for QueuedOp { op, serial, .. } in &entries {
                call.set_time(clock, || op.now, now);
                self.leases.expect(op, &mut leases);
                let sequence = serial
                    .map(|(serial, _)| Sequence { serial, oldest: *oldest.get_or_insert(serial) });
                ops::write(op, sequence, call);
            }
        });
        self.in_flight.push(SentOps { batch, entries, leases });
        weight
    }

    /// The key's part of `batch` has run, at a time on the server that was `now` here. `keep` is given
    /// a copy of each top-up and debit.
    pub(super) fn read(
        &mut self,
        batch: u64,
        reply: &mut Reply<'_>,
        (server_time, now): (Micros, Tick),
        keep: &mut dyn FnMut(Command),
    ) -> Result<(), Garbled> {
        let SentOps { entries, leases, .. } = self.take_sent(batch);
        let has_arrears = |entry: &QueuedOp| entry.op.has_arrears();
        let mut arrears = entries
            .iter()
            .chain(&self.owed)
            .chain(self.in_flight())
            .filter(|it| has_arrears(it))
            .count();
        let (layer, key, mut outcome) = (&self.layer, self.key, Ok(()));
        let is_open = !matches!(self.state, KeyState::Draining(_));
        for mut entry in entries {
            arrears -= usize::from(has_arrears(&entry));
            let is_current = is_open && arrears == 0 && entry.patience.is_some();
            let context = if layer.clock.is_manual() {
                Context { layer, key, now: codec::manual_time(entry.op.now), offset: 0, is_current }
            } else {
                let offset = server_time as i64 - now.0 as i64;
                Context {
                    layer,
                    key,
                    now: Now { tick: Tick(server_time), unix: server_time },
                    offset,
                    is_current,
                }
            };
            let receipt = &mut |op| {
                keep(Command {
                    layer: Arc::clone(layer),
                    key,
                    op,
                    patience: Patience::None,
                    place: None,
                })
            };
            let (op, has_serial) = (&mut *entry.op, entry.serial.is_some());
            outcome = outcome.and_then(|()| {
                ops::read(op, has_serial, reply, context, &mut self.leases, receipt)
            });
            match (&mut self.state, &outcome) {
                (_, Err(Garbled)) => entry.fail(&Garbled.into(), layer, key),
                // What came before it has yet to be done.
                (KeyState::Draining(again), _) if matches!(entry.op.action, Action::Barrier(_)) => {
                    again.push((batch, entry));
                }
                _ => {}
            }
        }
        self.leases.on_answer(leases, outcome.is_ok());
        self.tries = 0;
        self.resume();
        outcome
    }

    pub(super) fn resolve(&mut self, batch: u64, fate: Fate<'_>) {
        let SentOps { entries, leases, .. } = self.take_sent(batch);
        let mut again = match mem::replace(&mut self.state, KeyState::Open) {
            KeyState::Draining(again) => again,
            _ => Vec::new(),
        };
        for mut entry in entries {
            if let Fate::Lost(error) = fate {
                entry.fail(error, &self.layer, self.key);
            }
            again.extend(entry.patience.is_some().then_some((batch, entry)));
        }
        self.leases.on_answer(leases, false);
        self.state = KeyState::Draining(again);
        self.resume();
    }

    /// Answers those who wait for `batch`, which is late.
    pub(super) fn abandon(&mut self, batch: u64, error: &StoreError) {
        let in_flight = self.in_flight.iter_mut().filter(|sent| sent.batch == batch);
        in_flight
            .flat_map(|sent| &mut sent.entries)
            .for_each(|it| it.fail(error, &self.layer, self.key));
        if let KeyState::Draining(again) = &mut self.state {
            again.iter_mut().for_each(|(_, entry)| entry.fail(error, &self.layer, self.key));
            again.retain(|(_, entry)| entry.patience.is_some());
        }
    }

    /// Fails the callers who have not been sent, and have no more patience than this.
    pub(super) fn fail_waiting(&mut self, error: &StoreError, most: Patience) {
        self.awaited.retain_mut(|entry| {
            if entry.patience <= Some(most) {
                entry.fail(error, &self.layer, self.key);
            }
            entry.patience.is_some()
        });
    }

    /// Counts one more call that has been sent back, and says whether that is few enough.
    pub(super) fn may_try_again(&mut self) -> bool {
        self.tries += u8::from(matches!(self.state, KeyState::Open));
        self.tries <= MAX_TRIES
    }

    pub(super) fn back_off(&mut self, error: &StoreError) {
        self.fail_waiting(error, Patience::Operator);
        self.tries = 0;
        if let KeyState::Open = self.state {
            self.state = KeyState::BackingOff;
        }
    }

    /// Ends any backing off. Returns the settlements that Redis may have run and forgotten, and drops them.
    pub(super) fn retry(&mut self, now: Tick) -> Vec<Loss> {
        self.wake();
        let is_old = |entry: &mut QueuedOp| {
            entry.serial.is_some_and(|(_, sent)| now.since(sent) > JOURNAL_LIFE)
        };
        let old: Vec<_> = std::iter::from_fn(|| self.owed.pop_front_if(is_old)).collect();
        old.iter().flat_map(|entry| entry.losses(&self.name)).collect()
    }

    pub(super) fn money_owed(&self) -> impl Iterator<Item = Loss> {
        let again = if let KeyState::Draining(again) = &self.state { &again[..] } else { &[] };
        let entries =
            self.owed.iter().chain(self.in_flight()).chain(again.iter().map(|(_, entry)| entry));
        entries
            .filter(|entry| entry.patience == Some(Patience::None))
            .flat_map(|it| it.losses(&self.name))
    }

    fn in_flight(&self) -> impl Iterator<Item = &QueuedOp> {
        self.in_flight.iter().flat_map(|sent| &sent.entries)
    }

    fn take_sent(&mut self, batch: u64) -> SentOps {
        let place = self.in_flight.iter().position(|sent| sent.batch == batch);
        self.in_flight.remove(place.expect("a batch has each of its keys once"))
    }

    fn wake(&mut self) {
        if let KeyState::BackingOff = self.state {
            self.state = KeyState::Open;
        }
    }

    /// Once no call is left, puts what must be sent again at the front, in its old order.
    fn resume(&mut self) {
        if let (KeyState::Draining(again), true) = (&mut self.state, self.in_flight.is_empty()) {
            again.sort_by_key(|&(batch, _)| batch);
            for (_, entry) in again.drain(..).rev() {
                let is_owed = entry.patience == Some(Patience::None);
                if is_owed { &mut self.owed } else { &mut self.awaited }.push_front(entry);
            }
            self.state = KeyState::Open;
        }
    }
}

impl QueuedOp {
    /// Tells any caller that there will be no answer.
    fn fail(&mut self, error: &StoreError, layer: &Arc<RemoteLayer>, key: RemoteKey) {
        if self.patience.take_if(|patience| patience.is_awaited()).is_some() {
            self.op.fail(error, layer, key);
        }
    }

    fn losses(&self, key: &str) -> impl Iterator<Item = Loss> {
        self.op.money().into_iter().map(move |money| (key.into(), money, self.serial.is_some()))
    }
}

/// They are one job for the log's thread, so that none is dropped however many there are.
pub(super) fn report_loss(reason: &'static str, losses: Vec<Loss>) {
    if !losses.is_empty() {
        log::emit(move || {
            for (key, (limit, kind, amount), may_have_arrived) in losses {
                tracing::error!(
                    target: "tower_quota",
                    key, limit = &*limit, kind, amount, may_have_arrived,
                    "Redis has not confirmed this amount, and {reason}",
                );
            }
        });
    }
}

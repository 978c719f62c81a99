//! Holds an address to as many unproven credentials at once as it has failures left.
//!
//! A failure is counted before its slot is freed, and the count is read under the gate's lock.
//! So at no moment is a guess in neither the count nor a slot.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::guess::Fingerprint;
use crate::{
    Cause, KeyDigest, Locks,
    limit::Access,
    time::{Micros, SECOND, Tick},
};

const MAX_QUEUE: usize = 1_024;
const MAX_QUEUE_TIME: Micros = 10 * SECOND;
const SHARDS: usize = 64;

/// The refusal of a request that found no room: how long it is told to wait.
const CROWDED: Barred = Barred::locked(SECOND);

pub(super) struct Gate {
    locks: Locks,
    /// A verdict that takes longer is a slow handler's, and should not hold up the address.
    slot_lifetime: Micros,
    /// An address has a lane only while it has a request in the gate.
    shards: [Mutex<Shard>; SHARDS],
}

#[derive(Default)]
struct Shard {
    lanes: HashMap<KeyDigest, Lane>,
    slots_issued: u64,
}

#[derive(Default)]
struct Lane {
    slots: Vec<Slot>,
    queue: VecDeque<Waiter>,
}

/// One credential that awaits a verdict. `None` is a credential that equals no other.
struct Slot {
    id: u64,
    credential: Option<Fingerprint>,
    /// The slot outlasts all of these: a quick answer on a public route says nothing of the rest.
    holders: usize,
    opened_at: Tick,
    expires_at: Tick,
}

struct Waiter {
    credential: Option<Fingerprint>,
    turn: oneshot::Sender<Result<Pass, Barred>>,
}

/// A request's hold on a slot, until it is dropped.
pub(super) struct Pass {
    gate: Arc<Gate>,
    address: KeyDigest,
    slot: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Barred {
    pub(super) cause: Cause,
    pub(super) wait: Micros,
}

impl Barred {
    pub(super) const UNAVAILABLE: Self = Self { cause: Cause::Unavailable, wait: SECOND };

    pub(super) const fn locked(wait: Micros) -> Self {
        Self { cause: Cause::Lockout, wait }
    }
}

pub(super) enum Entry {
    Now(Result<Pass, Barred>),
    Queued(Place),
}

/// A place in an address's queue.
pub(super) struct Place {
    gate: Arc<Gate>,
    address: KeyDigest,
    credential: Option<Fingerprint>,
    deadline: Tick,
    turn: oneshot::Receiver<Result<Pass, Barred>>,
}

/// A queued request's pass, until the inner service is ready for it.
pub(super) struct Turn {
    pass: Pass,
    credential: Option<Fingerprint>,
    deadline: Tick,
}

/// An address's lane, locked and brought up to date.
struct OpenLane<'a> {
    gate: &'a Arc<Gate>,
    address: KeyDigest,
    now: Tick,
    access: Access,
    lane: &'a mut Lane,
    slots_issued: &'a mut u64,
}

impl Gate {
    pub(super) fn new(locks: Locks, slot_lifetime: Micros) -> Self {
        Self { locks, slot_lifetime, shards: std::array::from_fn(|_| Mutex::default()) }
    }

    pub(super) fn enter(
        self: &Arc<Self>,
        address: KeyDigest,
        credential: Option<Fingerprint>,
    ) -> Entry {
        self.enter_by(self.locks.now().tick.plus(MAX_QUEUE_TIME), address, credential)
    }

    fn enter_by(
        self: &Arc<Self>,
        deadline: Tick,
        address: KeyDigest,
        credential: Option<Fingerprint>,
    ) -> Entry {
        self.with_lane(address, None, |open| {
            if let Some(answer) = open.try_enter(credential) {
                return Entry::Now(answer);
            }
            let queue = &mut open.lane.queue;
            if queue.len() >= MAX_QUEUE {
                queue.retain(|waiter| !waiter.turn.is_closed());
            }
            if queue.len() >= MAX_QUEUE {
                return Entry::Now(Err(CROWDED));
            }
            let (sender, turn) = oneshot::channel();
            queue.push_back(Waiter { credential, turn: sender });
            Entry::Queued(Place { gate: Arc::clone(self), address, credential, deadline, turn })
        })
    }

    /// Frees what is `released` or has expired, serves the queue, and then runs `act`.
    fn with_lane<T>(
        self: &Arc<Self>,
        address: KeyDigest,
        released: Option<u64>,
        act: impl FnOnce(&mut OpenLane<'_>) -> T,
    ) -> T {
        let mut shard = self.shards[address.high as usize % SHARDS].lock();
        let Shard { lanes, slots_issued } = &mut *shard;
        let lane = lanes.entry(address).or_default();
        let reading = self.locks.now();
        let now = reading.tick;
        lane.slots.retain_mut(|slot| {
            slot.holders -= usize::from(Some(slot.id) == released);
            slot.holders > 0 && slot.expires_at > now
        });

        let access = self.locks.access(address, reading);
        let mut open = OpenLane { gate: self, address, now, access, lane, slots_issued };
        let served = open.serve_queue();
        let outcome = act(&mut open);
        // Nobody queues while every slot is free.
        if lane.slots.is_empty() {
            lanes.remove(&address);
        }

        // A pass that its waiter no longer wants is dropped here, and that takes the lock.
        drop(shard);
        for (waiter, answer) in served {
            _ = waiter.turn.send(answer);
        }
        outcome
    }
}

impl OpenLane<'_> {
    /// `None` if the request has to wait.
    fn try_enter(&mut self, credential: Option<Fingerprint>) -> Option<Result<Pass, Barred>> {
        let failures_left = match self.access {
            Access::Open { failures_left } => failures_left,
            Access::Locked { wait } => return Some(Err(Barred::locked(wait))),
        };
        let Lane { slots, queue } = self.lane;
        // Joining renews a slot, so an old one takes no more while others wait for it to end.
        let can_join = |slot: &Slot| {
            slot.credential == credential
                && (queue.is_empty() || self.now.since(slot.opened_at) < self.gate.slot_lifetime)
        };
        let shared = credential.and_then(|_| slots.iter().position(can_join));
        if shared.is_none() {
            if slots.len() as u64 >= failures_left {
                return None;
            }
            *self.slots_issued += 1;
            slots.push(Slot {
                id: *self.slots_issued,
                credential,
                holders: 0,
                opened_at: self.now,
                expires_at: self.now,
            });
        }
        let newest = slots.len() - 1;
        let slot = &mut slots[shared.unwrap_or(newest)];
        slot.holders += 1;
        slot.expires_at = self.now.plus(self.gate.slot_lifetime);
        Some(Ok(Pass { gate: Arc::clone(self.gate), address: self.address, slot: slot.id }))
    }

    /// Answers waiters in order. Those with a credential that has just gone in follow it at once.
    fn serve_queue(&mut self) -> Vec<(Waiter, Result<Pass, Barred>)> {
        let mut served = Vec::new();
        while let Some(first) = self.lane.queue.pop_front() {
            if first.turn.is_closed() {
                continue;
            }
            let credential = first.credential;
            let Some(answer) = self.try_enter(credential) else {
                self.lane.queue.push_front(first);
                break;
            };
            let follows = |waiter: &Waiter| credential.is_some() && waiter.credential == credential;
            if answer.is_ok() && self.lane.queue.iter().any(follows) {
                self.lane.queue.make_contiguous().sort_by_key(|waiter| !follows(waiter));
            }
            served.push((first, answer));
        }
        served
    }
}

impl Place {
    pub(super) async fn wait(mut self) -> Result<Turn, Barred> {
        let (gate, address) = (&self.gate, self.address);
        loop {
            // Nothing happens when a slot expires unless someone looks, so waiters do.
            let next_expiry = gate.with_lane(address, None, |open| {
                open.lane.slots.iter().map(|slot| slot.expires_at).min()
            });
            let wake_at = next_expiry.map_or(self.deadline, |expiry| expiry.min(self.deadline));
            match gate.locks.clock().timeout_at(wake_at, &mut self.turn).await {
                Some(answer) => {
                    let (credential, deadline) = (self.credential, self.deadline);
                    return answer.unwrap_or(Err(CROWDED)).map(|pass| Turn {
                        pass,
                        credential,
                        deadline,
                    });
                }
                None if gate.locks.now().tick >= self.deadline => return Err(CROWDED),
                None => {}
            }
        }
    }
}

impl Turn {
    /// To be called when the request is about to go in. If it has waited so long for the inner
    /// service that its slot has gone to another, it must enter again.
    pub(super) fn take(self) -> Entry {
        let Pass { gate, address, slot } = &self.pass;
        let is_renewed = gate.with_lane(*address, None, |open| {
            let slot = open.lane.slots.iter_mut().find(|it| it.id == *slot);
            let slot = slot.filter(|_| matches!(open.access, Access::Open { .. }));
            slot.map(|slot| slot.expires_at = open.now.plus(gate.slot_lifetime)).is_some()
        });
        if is_renewed {
            Entry::Now(Ok(self.pass))
        } else {
            gate.enter_by(self.deadline, *address, self.credential)
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.gate.with_lane(self.address, Some(self.slot), |_| ());
    }
}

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

use super::Locks;
use crate::{
    limit::Access,
    reply::Cause,
    util::{
        digest::KeyDigest,
        time::{Micros, SECOND, Tick},
    },
};

const MAX_QUEUE: usize = 1_024;
/// How long a queue may stand still.
const MAX_STALL: Micros = 10 * SECOND;
const SHARDS: usize = 64;
const NEVER: Tick = Tick(u64::MAX);

/// The refusal of a request that found no room.
const CROWDED: Barred = Barred::locked(SECOND);

/// The hash of a credential. `None` is a credential that equals no other.
pub(super) type CredentialHash = Option<u64>;

pub(super) struct Gate {
    locks: Locks,
    /// A verdict that takes longer is a slow handler's, and should not hold up the address.
    auth_time: Micros,
    /// A login's verdict comes only after its body, which the caller can hold back for any time.
    waits_for_verdict: bool,
    shards: [Mutex<Shard>; SHARDS],
}

#[derive(Default)]
struct Shard {
    /// An address has a lane only while it has a slot or a queue.
    lanes: HashMap<KeyDigest, Lane>,
    /// Nobody comes back for an abandoned slot, so lanes are swept when there are this many.
    sweep_at: usize,
    slots_issued: u64,
}

#[derive(Default)]
struct Lane {
    slots: Vec<Slot>,
    queue: VecDeque<Waiter>,
    /// When the queue last moved.
    moved_at: Tick,
}

/// One credential that awaits a verdict.
struct Slot {
    id: u64,
    credential: CredentialHash,
    /// The slot outlasts all of these: a quick answer on a public route says nothing of the rest.
    holders: usize,
    opened_at: Tick,
    /// When its holders lose it.
    expires_at: Tick,
    /// Until when it is kept for callers who have hung up.
    abandoned_until: Tick,
}

struct Waiter {
    credential: CredentialHash,
    turn: oneshot::Sender<Result<SlotGuard, Barred>>,
}

/// A request's hold on a slot, until it is dropped.
pub(super) struct SlotGuard {
    gate: Arc<Gate>,
    address: KeyDigest,
    credential: CredentialHash,
    slot: u64,
}

/// Why the gate refuses a request, and how long it is told to wait.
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

pub(super) enum Arrival {
    Now(Result<SlotGuard, Barred>),
    Queued(QueueTicket),
}

/// A place in an address's queue.
pub(super) struct QueueTicket {
    gate: Arc<Gate>,
    address: KeyDigest,
    joined_at: Tick,
    turn: oneshot::Receiver<Result<SlotGuard, Barred>>,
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
    pub(super) fn new(locks: Locks, auth_time: Micros, waits_for_verdict: bool) -> Self {
        let shards = std::array::from_fn(|_| Mutex::default());
        Self { locks, auth_time, waits_for_verdict, shards }
    }

    pub(super) fn enter(
        self: &Arc<Self>,
        address: KeyDigest,
        credential: CredentialHash,
    ) -> Arrival {
        self.with_lane(address, None, |open| {
            if let Some(answer) = open.try_enter(credential) {
                return Arrival::Now(answer);
            }
            let queue = &mut open.lane.queue;
            if queue.len() >= MAX_QUEUE {
                queue.retain(|waiter| !waiter.turn.is_closed());
            }
            if queue.len() >= MAX_QUEUE {
                return Arrival::Now(Err(CROWDED));
            }
            let (sender, turn) = oneshot::channel();
            queue.push_back(Waiter { credential, turn: sender });
            Arrival::Queued(QueueTicket {
                gate: Arc::clone(self),
                address,
                joined_at: open.now,
                turn,
            })
        })
    }

    /// Lets the queue of `address` meet a change in its count.
    pub(super) fn review(self: &Arc<Self>, address: KeyDigest) {
        self.with_lane(address, None, |_| ());
    }

    fn slot_expiry(&self, now: Tick) -> Tick {
        if self.waits_for_verdict { NEVER } else { now.plus(self.auth_time) }
    }

    /// Frees what is `released` or has expired, serves the queue, and then runs `act`.
    fn with_lane<T>(
        self: &Arc<Self>,
        address: KeyDigest,
        released: Option<u64>,
        act: impl FnOnce(&mut OpenLane<'_>) -> T,
    ) -> T {
        let mut shard = self.shards[address.high as usize % SHARDS].lock();
        let Shard { lanes, sweep_at, slots_issued } = &mut *shard;
        let reading = self.locks.now();
        let now = reading.tick;
        if lanes.len() > *sweep_at {
            lanes.retain(|_, lane| lane.is_in_use(now));
            *sweep_at = 2 * lanes.len() + SHARDS;
            lanes.shrink_to(*sweep_at);
        }
        let lane = lanes.entry(address).or_default();
        lane.slots.retain_mut(|slot| {
            slot.holders -= usize::from(Some(slot.id) == released);
            slot.ends_at() > now
        });

        let access = self.locks.access(address, reading);
        let mut open = OpenLane { gate: self, address, now, access, lane, slots_issued };
        let served = open.serve_queue();
        let outcome = act(&mut open);
        if !lane.is_in_use(now) {
            lanes.remove(&address);
        }

        // A slot that its waiter no longer wants is dropped here, and that takes the lock.
        drop(shard);
        for (waiter, answer) in served {
            _ = waiter.turn.send(answer);
        }
        outcome
    }
}

impl Lane {
    fn is_in_use(&self, now: Tick) -> bool {
        self.slots.iter().any(|slot| slot.ends_at() > now)
            || self.queue.iter().any(|waiter| !waiter.turn.is_closed())
    }
}

impl Slot {
    fn ends_at(&self) -> Tick {
        self.abandoned_until.max(if self.holders > 0 { self.expires_at } else { Tick(0) })
    }
}

impl OpenLane<'_> {
    /// Returns `None` if the request has to wait.
    fn try_enter(&mut self, credential: CredentialHash) -> Option<Result<SlotGuard, Barred>> {
        let failures_left = match self.access {
            Access::Open { failures_left: 0, .. } => return None,
            Access::Open { failures_left, .. } => failures_left,
            Access::Locked { wait } => return Some(Err(Barred::locked(wait))),
        };
        let Lane { slots, queue, .. } = self.lane;
        // Joining renews a slot, so an old one takes no more while others wait for it to end.
        let can_join = |slot: &Slot| {
            slot.credential == credential
                && (queue.is_empty() || self.now.since(slot.opened_at) < self.gate.auth_time)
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
                abandoned_until: Tick(0),
            });
        }
        let newest = slots.len() - 1;
        let slot = &mut slots[shared.unwrap_or(newest)];
        slot.holders += 1;
        slot.expires_at = self.gate.slot_expiry(self.now);
        let (gate, address) = (Arc::clone(self.gate), self.address);
        Some(Ok(SlotGuard { gate, address, credential, slot: slot.id }))
    }

    /// Answers waiters in order. Those with a credential that has just gone in follow it at once.
    fn serve_queue(&mut self) -> Vec<(Waiter, Result<SlotGuard, Barred>)> {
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
            self.lane.moved_at = self.now;
            served.push((first, answer));
        }
        served
    }

    fn slot(&mut self, id: u64) -> Option<&mut Slot> {
        self.lane.slots.iter_mut().find(|slot| slot.id == id)
    }
}

impl QueueTicket {
    pub(super) async fn wait(mut self) -> Result<SlotGuard, Barred> {
        let Self { gate, address, joined_at, turn } = &mut self;
        loop {
            // Nothing happens when a slot expires unless someone looks, so waiters do.
            let (now, deadline, next_end) = gate.with_lane(*address, None, |open| {
                let next_end = open.lane.slots.iter().map(Slot::ends_at).min().unwrap_or(NEVER);
                (open.now, open.lane.moved_at.max(*joined_at).plus(MAX_STALL), next_end)
            });
            // A slot can be abandoned meanwhile, and then ends no sooner than this.
            let wake_at = deadline.min(next_end).min(now.plus(gate.auth_time));
            match gate.locks.clock().timeout_at(wake_at, &mut *turn).await {
                Some(answer) => return answer.unwrap_or(Err(CROWDED)),
                None if now >= deadline => return Err(CROWDED),
                None => {}
            }
        }
    }
}

impl SlotGuard {
    /// Call this when a request that has queued is about to go in. If it has waited so long for the
    /// inner service that its slot has gone to another, it must enter again.
    pub(super) fn renew(self) -> Arrival {
        let gate = &self.gate;
        let is_renewed = gate.with_lane(self.address, None, |open| {
            let is_open = matches!(open.access, Access::Open { failures_left: 1.., .. });
            let expiry = gate.slot_expiry(open.now);
            open.slot(self.slot).filter(|_| is_open).map(|slot| slot.expires_at = expiry).is_some()
        });
        if is_renewed { Arrival::Now(Ok(self)) } else { gate.enter(self.address, self.credential) }
    }

    /// Keeps the slot for as long as auth could be working on a request whose caller has gone.
    pub(super) fn abandon(self) {
        self.gate.with_lane(self.address, None, |open| {
            let latest = open.now.plus(self.gate.auth_time);
            if let Some(slot) = open.slot(self.slot) {
                slot.abandoned_until = slot.expires_at.min(latest);
            }
        });
    }
}

impl Drop for SlotGuard {
    fn drop(&mut self) {
        self.gate.with_lane(self.address, Some(self.slot), |_| ());
    }
}

//! Decides what is sent to which server and when, and what each answer or silence means.
//!
//! It does no I/O and reads no clock. It is given [`Event`]s and the time, and gives out [`Output`]s.
//!
//! # How money stays exact
//!
//! A call can run, be turned away, or be lost, and a lost one may have run or may yet run. So everything
//! that changes money is safe to send again, and is sent until it is answered.
//!
//! | What | Why a second copy does no harm |
//! |---|---|
//! | A charge | It only holds units, under this instance's lease, and is never sent again. After any doubt the [`leases`] say outright how much is held |
//! | A settlement | It has a serial number. The key keeps each instance's highest, and the answers that may not have arrived. |
//! | A top-up or debit | It has an id. The [`receipts`] send it again on every new connection for a minute, since a failover can lose what was acknowledged |
//!
//! A key can be in several calls at once, which run in the order they were sent. Each names the
//! last settlement that is still unanswered, and fails if that has not run. When one is turned away
//! or lost, the key's [`queue`] sends no more until the others are over, and then starts again in order.
//!
//! A server is out when it has been asked something and has said nothing for the deadline. Its callers are
//! then answered without it, but its calls stay open, so that a late answer can undo their charges.

mod batch;
mod leases;
mod node;
mod queue;
mod receipts;
#[cfg(test)]
mod simulation;

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use hashbrown::HashMap;
use redis::{ConnectionAddr, Pipeline, Value};
use tokio::sync::{mpsc, oneshot};

pub(in crate::store::redis) use self::leases::Leases;
pub(super) use self::node::{Server, slot_of};
use self::{
    node::{NodeState, Nodes},
    queue::Queue,
    receipts::Receipts,
};
use super::{LinkStatus, topology::Layout};
use crate::{
    error::StoreError,
    store::{
        redis::RedisSettings,
        remote::{Op, Patience, RemoteKey, RemoteLayer},
    },
    util::{
        digest::KeyDigest,
        log,
        time::{MILLISECOND, Micros, Now, SECOND, Tick, micros},
        worker::Job,
    },
};

/// How often to try again what a server that is up would not take.
const RETRY_INTERVAL: Micros = SECOND;
/// How long unhurried operations are gathered. With renewals, a stream makes under five calls a second.
const GATHERING: Micros = 300 * MILLISECOND;
/// How long stopping waits for what is still to be sent.
const GRACE: Micros = SECOND;
/// The most operations that are kept for when Redis is back. Only money can take the second half.
const MAX_OWED: usize = 250_000;

/// An operation, and whose it is.
pub(super) struct Command {
    pub(super) layer: Arc<RemoteLayer>,
    pub(super) key: RemoteKey,
    pub(super) op: Box<Op>,
    pub(super) patience: Patience,
    /// Its place in the backlog, if it is waited for.
    pub(super) place: Option<Arc<()>>,
}

pub(super) enum Event {
    Command(Command),
    /// There are unhurried operations again.
    Unhurried,
    /// One of those, and what follows it.
    Hurried(Box<(Command, Option<Command>)>),
    InASecond(Job),
    /// Hears of any error, and is dropped once all that came before it is done.
    Flush(mpsc::UnboundedSender<StoreError>),
    Ready(oneshot::Sender<Result<(), StoreError>>),
    Stop,
    Layout(Result<Layout, StoreError>),
    /// A node has a new connection. Nothing more will be heard on the last.
    Connected(usize, Box<Server>),
    /// Its connection has answered a check in time.
    Healthy(usize, Box<Server>),
    Unreachable(usize, StoreError),
    /// The replies to a node's batch with this number, or why there are none.
    Replies(usize, u64, Result<Vec<Value>, String>),
}

pub(super) enum Output {
    /// Keep a node connected. It serves this slot.
    Open(usize, ConnectionAddr, u16),
    Close(usize),
    /// Say when the node's connection is quick again.
    Check(usize),
    Reconnect(usize),
    Send(usize, u64, Pipeline),
}

pub(super) struct Driver {
    settings: Arc<RedisSettings>,
    status: Arc<LinkStatus>,
    now: Now,
    nodes: Nodes,
    /// Only keys that have operations or leases are here.
    queues: HashMap<KeyDigest, Queue>,
    receipts: Receipts,
    /// Names this process in Redis. It fits a Lua number.
    instance: u64,
    /// The last number that a batch or a settlement was given.
    serial: u64,
    /// Each operation that is kept though nobody waits has a clone.
    owed: Arc<()>,
    /// They are in the order in which they are due.
    jobs: VecDeque<(Tick, Job)>,
    awaiting_readiness: Vec<oneshot::Sender<Result<(), StoreError>>>,
    gathered_by: Option<Tick>,
    next_retry: Tick,
    next_renewal: Tick,
    stop_by: Option<Tick>,
}

impl Driver {
    pub(super) fn new(
        settings: Arc<RedisSettings>,
        status: Arc<LinkStatus>,
        instance: u64,
        now: Now,
    ) -> Self {
        Self {
            nodes: Nodes::new(Arc::clone(&settings), now.tick),
            settings,
            status,
            now,
            queues: HashMap::new(),
            receipts: Receipts::default(),
            instance,
            serial: 0,
            owed: Arc::default(),
            jobs: VecDeque::new(),
            awaiting_readiness: Vec::new(),
            gathered_by: None,
            next_retry: now.tick,
            next_renewal: now.tick,
            stop_by: None,
        }
    }

    /// Takes in what has happened, which may be only that time has passed, and sends what it can.
    pub(super) fn handle(&mut self, now: Now, events: impl IntoIterator<Item = Event>) {
        (self.now, self.nodes.now) = (now, now.tick);
        events.into_iter().for_each(|event| self.take(event));
        self.keep_time();
        self.send();
        self.publish();
    }

    pub(super) fn poll_output(&mut self) -> Option<Output> {
        self.nodes.outputs.pop_front()
    }

    /// The batches so far have gone out. Only from now on is a silence the server's.
    pub(super) fn on_sent(&mut self, now: Tick) {
        self.nodes.all.iter_mut().for_each(|node| node.on_sent(now));
    }

    /// Returns when it must next be given the time.
    pub(super) fn poll_timeout(&self) -> Tick {
        let next_job = self.jobs.front().map(|&(due, _)| due);
        let lingers_until =
            self.stop_by.and(self.receipts.unsafe_until).filter(|&it| it > self.now.tick);
        let timers =
            [next_job, self.gathered_by, self.stop_by, lingers_until, self.nodes.next_timer()];
        timers.into_iter().flatten().fold(self.next_retry.min(self.next_renewal), Tick::min)
    }

    /// Returns the node that serves `slot` and the date there, if it is up.
    pub(super) fn route(&self, slot: u16) -> Option<(usize, Micros)> {
        let place = self.nodes.owner_of(slot);
        let node = &self.nodes.all[place];
        matches!(node.state, NodeState::Up)
            .then(|| (place, self.now.unix.saturating_add_signed(node.server.skew)))
    }

    pub(super) fn has_trouble(&self) -> bool {
        self.nodes.first_error().is_some()
    }

    /// Whether it has been told to stop, and has sent all that it can or has run out of time.
    pub(super) fn is_finished(&self, has_read_all: bool) -> bool {
        let is_busy = || {
            self.nodes.all.iter().any(|node| node.is_busy())
                || self.receipts.unsafe_until > Some(self.now.tick)
                || self.queues.values().any(|queue| queue.money_owed().next().is_some())
        };
        self.stop_by.is_some_and(|stop_by| self.now.tick >= stop_by || has_read_all && !is_busy())
    }

    /// Logs the money that Redis has not taken, so that it can be put right by hand.
    pub(super) fn report_undelivered(&self) {
        let lost = self.queues.values().flat_map(Queue::money_owed).collect();
        queue::report_loss("the instance is stopping", lost);
    }

    fn take(&mut self, event: Event) {
        let now = self.now.tick;
        match event {
            Event::Command(command) => self.enqueue(command),
            Event::Unhurried => _ = self.gathered_by.get_or_insert(now.plus(GATHERING)),
            Event::Hurried(both) => {
                [Some(both.0), both.1].into_iter().flatten().for_each(|it| self.enqueue(it))
            }
            Event::InASecond(job) => self.jobs.push_back((now.plus(SECOND), job)),
            Event::Flush(errors) => {
                self.take_unhurried();
                self.queues.values_mut().for_each(|queue| queue.push_barrier(&errors));
                self.schedule_all();
            }
            Event::Ready(respond) => self.awaiting_readiness.push(respond),
            Event::Stop => {
                self.take_unhurried();
                self.stop_by = Some(self.receipts.unsafe_until.unwrap_or(now).max(now).plus(GRACE));
            }
            Event::Layout(layout) => {
                let has_changed = layout.is_ok();
                for node in self.nodes.adopt(layout) {
                    self.lose_batches(node, &StoreError::new("Redis has moved to another server"));
                }
                if has_changed {
                    self.start_afresh();
                }
                self.schedule_all();
            }
            Event::Connected(node, _) | Event::Healthy(node, _) | Event::Unreachable(node, _)
                if matches!(self.nodes.all[node].state, NodeState::Retired) => {}
            Event::Connected(node, server) => {
                let error = self.nodes.all[node].failure("its connection was replaced");
                self.lose_batches(node, &error);
                self.nodes.all[node].on_connected(*server);
                self.start_afresh();
                self.change_state(node, NodeState::Up);
            }
            Event::Healthy(node, server) => {
                if self.nodes.all[node].on_healthy(*server) {
                    self.change_state(node, NodeState::Up);
                }
            }
            Event::Unreachable(node, error) => self.change_state(node, NodeState::Down(error)),
            Event::Replies(node, batch, replies) => self.on_replies(node, batch, replies),
        }
    }

    fn enqueue(&mut self, Command { layer, key, op, patience, place }: Command) {
        let prefix = &self.settings.prefix;
        let queue = self.queues.entry(key.id).or_insert_with(|| Queue::new(layer, key, prefix));
        if patience.is_awaited() {
            queue.push_awaited(op, patience, place);
        } else {
            let most = if op.money().is_empty() { MAX_OWED / 2 } else { MAX_OWED };
            let place = (Arc::strong_count(&self.owed) <= most).then(|| Arc::clone(&self.owed));
            let lost = queue.push_owed(op, place);
            if !lost.is_empty() && self.nodes.may_log() {
                queue::report_loss("too many settlements are waiting", lost);
            }
        }
        self.schedule(key.id);
    }

    fn take_unhurried(&mut self) {
        self.gathered_by = None;
        self.status.unhurried.take_all().for_each(|command| self.enqueue(command));
    }

    /// A server may have restarted, or be a replica that missed the last writes.
    fn start_afresh(&mut self) {
        self.queues.values_mut().for_each(|queue| queue.leases.renew());
        for command in self.receipts.take() {
            self.enqueue(command);
        }
    }

    fn change_state(&mut self, node: usize, state: NodeState) {
        let is_up = matches!(state, NodeState::Up);
        let was_down = matches!(self.nodes.all[node].state, NodeState::Down(_));
        self.nodes.set_state(node, state);
        if is_up {
            // What was admitted meanwhile goes first. The server may have been away for longer than a lease.
            self.take_unhurried();
            self.queues.values_mut().for_each(|queue| queue.leases.renew());
        }
        // Whoever is failed next must not find the server up and wait for it again.
        self.publish();
        if is_up || !was_down {
            self.abandon_batches(node);
            self.schedule_all();
        }
    }

    /// Lines a key up for its server's next batch, or tells its callers why not.
    fn schedule(&mut self, key: KeyDigest) {
        let Some(queue) = self.queues.get_mut(&key) else { return };
        queue.tidy();
        if queue.has_work() {
            let mut place = queue.ask_node.unwrap_or_else(|| self.nodes.owner(queue.key));
            if let NodeState::Retired = self.nodes.all[place].state {
                (queue.ask_node, place) = (None, self.nodes.owner(queue.key));
            }
            let node = &mut self.nodes.all[place];
            match &node.state {
                NodeState::Up if queue.can_send() && queue.listed < Some(queue.is_awaited()) => {
                    queue.listed = Some(queue.is_awaited());
                    node.waiting[usize::from(!queue.is_awaited())].push_back(key);
                }
                NodeState::Opening { due: None } => {
                    queue.fail_waiting(&late(&self.settings), Patience::Request)
                }
                NodeState::Down(error) => {
                    queue.fail_waiting(error, Patience::Operator);
                    queue.ask_node = None;
                }
                _ => {}
            }
        }
        if queue.is_finished() {
            self.queues.remove(&key);
        }
    }

    fn schedule_all(&mut self) {
        self.nodes.all.iter_mut().flat_map(|node| &mut node.waiting).for_each(VecDeque::clear);
        self.queues.values_mut().for_each(|queue| queue.listed = None);
        for key in self.queues.keys().copied().collect::<Vec<_>>() {
            self.schedule(key);
        }
    }

    fn keep_time(&mut self) {
        let now = self.now.tick;
        if self.gathered_by.is_some_and(|due| due <= now) {
            self.take_unhurried();
        }
        while let Some((_, job)) = self.jobs.pop_front_if(|(due, _)| *due <= now) {
            job();
        }
        for place in 0..self.nodes.all.len() {
            let node = &mut self.nodes.all[place];
            if let NodeState::Opening { due } = &mut node.state
                && due.take_if(|due| *due <= now).is_some()
            {
                self.publish();
                self.schedule_all();
            } else if node.has_stalled(now, micros(self.settings.deadline)) {
                let error = node.failure(&format!("no answer within {:?}", self.settings.deadline));
                self.nodes.outputs.push_back(Output::Check(place));
                self.change_state(place, NodeState::Down(error));
            }
        }
        let is_renewal_due = self.next_renewal <= now;
        if is_renewal_due {
            self.next_renewal = now.plus(micros(self.settings.lease) / 3);
            self.queues.values_mut().for_each(|queue| queue.leases.renew());
        }
        if self.next_retry <= now || is_renewal_due {
            self.next_retry = now.plus(RETRY_INTERVAL);
            self.nodes.report_health();
            self.receipts.age(now, self.has_trouble());
            let lost = self.queues.values_mut().flat_map(|queue| queue.retry(now)).collect();
            queue::report_loss("its call was lost a day ago", lost);
            self.schedule_all();
            self.queues.shrink_to(2 * self.queues.len() + 1_024);
        }
    }

    fn publish(&mut self) {
        // Every request reads these, so they are written only when they change.
        let is_down = self.nodes.are_all_down();
        if self.status.is_down.load(Relaxed) != is_down {
            self.status.is_down.store(is_down, Relaxed);
        }
        let evicting = self.nodes.evicting().filter(|_| !self.settings.accepts_eviction);
        if self.status.has_objection.load(Relaxed) != evicting.is_some() {
            let objection = evicting.map(|(address, policy)| {
                StoreError::new(format!(
                    "Redis at {address} has `maxmemory-policy {policy}`, which can erase caps, credits and locks, so \
                     caps and credits are refused; set it to `noeviction`, or use `RedisStore::accept_eviction`"
                ))
            });
            if let Some(objection) = objection.clone() {
                log::emit(move || tracing::warn!(target: "tower_quota", "{objection}"));
            }
            self.status.has_objection.store(objection.is_some(), Relaxed);
            *self.status.objection.lock() = objection;
        }
        if !self.awaiting_readiness.is_empty()
            && let Some(readiness) = self.nodes.readiness()
        {
            self.awaiting_readiness
                .drain(..)
                .for_each(|respond| _ = respond.send(readiness.clone()));
        }
    }
}

fn late(settings: &RedisSettings) -> StoreError {
    StoreError::new(format!("Redis did not answer within {:?}", settings.deadline))
}

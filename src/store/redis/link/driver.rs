//! Takes in messages, and decides what each key waits for. It does no I/O and never blocks.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use hashbrown::HashMap;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout_at},
};

use super::{
    CONNECT_TIMEOUT, Command, Inbox, Message,
    node::{Log, NodeState, Nodes},
    queue::Queue,
    unhurried::Unhurried,
};
use crate::{
    error::StoreError,
    store::redis::RedisSettings,
    util::{digest::KeyDigest, log, worker::Job},
};

/// How often to try again what a server that is up would not take.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long a second batch waits, unless some message comes first.
const STAGGER: Duration = Duration::from_millis(1);
/// How long unhurried operations are gathered. With renewals, a stream makes under five calls a second.
const GATHERING: Duration = Duration::from_millis(300);
/// How long stopping waits for what is still to be sent.
const GRACE: Duration = Duration::from_secs(1);
/// The most settlements that are kept for when Redis is back.
const MAX_DEBTS: usize = 250_000;
const MESSAGES_PER_TURN: usize = 1_024;

pub(super) struct Driver {
    pub(super) settings: Arc<RedisSettings>,
    pub(super) inbox: Inbox,
    pub(super) nodes: Nodes,
    /// Only keys that have commands or leases.
    pub(super) queues: HashMap<KeyDigest, Queue>,
    /// Names this process in Redis. It fits a Lua number.
    pub(super) instance: u64,
    pub(super) calls_made: u64,
    pub(super) log: Log,
    /// Each command that is kept though nobody waits has a clone.
    debts: Arc<()>,
    is_down: Arc<AtomicBool>,
    unhurried: Arc<Unhurried>,
    gathered_by: Option<Instant>,
    /// They are in the order in which they are due.
    jobs: VecDeque<(Instant, Job)>,
    awaiting_readiness: Vec<oneshot::Sender<Result<(), StoreError>>>,
    /// No deadline is earlier.
    next_deadline: Option<Instant>,
    next_retry: Instant,
    next_renewal: Instant,
    stop_by: Option<Instant>,
}

impl Driver {
    pub(super) fn new(
        settings: Arc<RedisSettings>,
        inbox: Inbox,
        is_down: Arc<AtomicBool>,
        unhurried: Arc<Unhurried>,
    ) -> Self {
        Self {
            nodes: Nodes::start(Arc::clone(&settings), inbox.clone()),
            settings,
            inbox,
            queues: HashMap::new(),
            instance: rand::random_range(1..1 << 52),
            calls_made: 0,
            log: Log::new(),
            debts: Arc::new(()),
            is_down,
            unhurried,
            gathered_by: None,
            jobs: VecDeque::new(),
            awaiting_readiness: Vec::new(),
            next_deadline: None,
            next_retry: Instant::now(),
            next_renewal: Instant::now(),
            stop_by: None,
        }
    }

    pub(super) async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Message>) {
        let (mut messages, mut next_send) = (Vec::new(), None);
        while !self.may_stop(inbox.is_empty()) {
            let next_job = self.jobs.front().map(|&(due, _)| due);
            let timers = [next_send, next_job, self.next_deadline, self.gathered_by, self.stop_by];
            let wake_at = timers
                .into_iter()
                .flatten()
                .fold(self.next_retry.min(self.next_renewal), Instant::min);
            let arrival = inbox.recv_many(&mut messages, MESSAGES_PER_TURN);
            _ = timeout_at(wake_at, arrival).await;

            let now = Instant::now();
            messages.drain(..).for_each(|message| self.take(message, now));
            self.keep_time(now);
            next_send = self.send(now).then_some(now + STAGGER);
            self.publish(now);
            // Lets the calls go out, however fast more messages come.
            tokio::task::yield_now().await;
        }
        if let unsent @ 1.. = Arc::strong_count(&self.debts) - 1 {
            log::emit(
                move || tracing::error!(target: "tower_quota", unsent, "stopping with settlements that Redis has not taken"),
            );
        }
    }

    fn take(&mut self, message: Message, now: Instant) {
        match message {
            Message::Command(Command { layer, key, op: command }, deadline) => {
                let queue = self
                    .queues
                    .entry(key.id)
                    .or_insert_with(|| Queue::new(layer, key, &self.settings.prefix));
                if let Some(deadline) = deadline {
                    queue.push_awaited(command, deadline);
                    self.expect_by(Some(deadline));
                } else {
                    let has_room = Arc::strong_count(&self.debts) <= MAX_DEBTS;
                    let is_kept =
                        queue.push_owed(command, has_room.then(|| Arc::clone(&self.debts)));
                    if !is_kept && self.log.has_room() {
                        log::emit(
                            move || tracing::error!(target: "tower_quota", "{MAX_DEBTS} settlements are waiting for Redis, and more are being dropped"),
                        );
                    }
                }
                self.schedule(key.id, now);
            }
            Message::Unhurried => _ = self.gathered_by.get_or_insert(now + GATHERING),
            Message::Hurried(command, next) => {
                self.take(Message::Command(command, None), now);
                if let Some(next) = next {
                    self.take(*next, now);
                }
            }
            Message::InASecond(job) => self.jobs.push_back((now + Duration::from_secs(1), job)),
            Message::Flush(errors) => {
                self.take_unhurried(now);
                let deadline = now + self.settings.deadline + CONNECT_TIMEOUT;
                for queue in
                    self.queues.values_mut().filter(|queue| queue.has_work() || queue.is_in_flight)
                {
                    queue.push_barrier(errors.clone(), deadline);
                }
                self.expect_by(Some(deadline));
                self.schedule_all(now);
            }
            Message::Ready(respond) => self.awaiting_readiness.push(respond),
            Message::Stop => {
                self.take_unhurried(now);
                self.stop_by = Some(now + GRACE);
            }
            Message::Layout(layout) => {
                self.nodes.adopt(layout);
                self.schedule_all(now);
            }
            Message::Connection { node, .. }
                if matches!(self.nodes.all[node].state, NodeState::Retired) => {}
            Message::Connection { node, outcome } => {
                self.change_state(node, outcome.map_or_else(NodeState::Down, NodeState::Up), now);
            }
            Message::BatchResult(result) => self.on_reply(*result, now),
        }
    }

    fn take_unhurried(&mut self, now: Instant) {
        self.gathered_by = None;
        for command in self.unhurried.take_all() {
            self.take(Message::Command(command, None), now);
        }
    }

    pub(super) fn change_state(&mut self, node: usize, state: NodeState, now: Instant) {
        let was_down = matches!(
            (&self.nodes.all[node].state, &state),
            (NodeState::Down(_), NodeState::Down(_))
        );
        self.nodes.set_state(node, state);
        self.publish(now);
        if !was_down {
            // The server may have restarted, or been away for longer than a lease.
            self.queues.values_mut().for_each(|queue| queue.leases.renew());
            self.schedule_all(now);
        }
    }

    /// Lines a key up for its server's next call, or tells its callers why not.
    pub(super) fn schedule(&mut self, key: KeyDigest, now: Instant) {
        let Some(queue) = self.queues.get_mut(&key).filter(|queue| !queue.is_in_flight) else {
            return;
        };
        if queue.has_work() {
            let node = queue.ask_node.unwrap_or_else(|| self.nodes.owner(queue.key));
            let node = &mut self.nodes.all[node];
            match &node.state {
                NodeState::Up(_) => {
                    let is_urgent = queue.is_awaited();
                    if queue.listed_as_urgent < Some(is_urgent) {
                        queue.listed_as_urgent = Some(is_urgent);
                        if is_urgent { &mut node.urgent } else { &mut node.routine }.push_back(key);
                    }
                }
                NodeState::Opening { since } if now >= *since + self.settings.deadline => {
                    queue.give_up(&late(&self.settings), Some(now + self.settings.deadline));
                }
                NodeState::Opening { .. } => {}
                NodeState::Down(error) => {
                    queue.give_up(error, None);
                    queue.ask_node = None;
                }
                NodeState::Retired => {
                    queue.ask_node = None;
                    return self.schedule(key, now);
                }
            }
        }
        if queue.is_finished() {
            self.queues.remove(&key);
        }
    }

    fn schedule_all(&mut self, now: Instant) {
        for node in &mut self.nodes.all {
            node.urgent.clear();
            node.routine.clear();
        }
        self.queues.values_mut().for_each(|queue| queue.listed_as_urgent = None);
        for key in self.queues.keys().copied().collect::<Vec<_>>() {
            self.schedule(key, now);
        }
    }

    fn expect_by(&mut self, deadline: Option<Instant>) {
        self.next_deadline = self.next_deadline.into_iter().chain(deadline).min();
    }

    fn keep_time(&mut self, now: Instant) {
        if self.gathered_by.is_some_and(|due| due <= now) {
            self.take_unhurried(now);
        }
        while let Some((_, job)) = self.jobs.pop_front_if(|(due, _)| *due <= now) {
            job();
        }
        if self.next_deadline.is_some_and(|deadline| deadline <= now) {
            let error = late(&self.settings);
            if self.queues.values().any(|queue| queue.is_overdue(now)) && self.log.has_room() {
                let error = error.clone();
                log::emit(move || tracing::warn!(target: "tower_quota", "{error}"));
            }
            let deadlines =
                self.queues.values_mut().filter_map(|queue| queue.give_up(&error, Some(now)));
            self.next_deadline = deadlines.min();
        }
        let is_renewal_due = self.next_renewal <= now;
        if is_renewal_due {
            self.next_renewal = now + self.settings.lease / 3;
            self.queues.values_mut().for_each(|queue| queue.leases.renew());
        }
        if self.next_retry <= now || is_renewal_due {
            self.next_retry = now + RETRY_INTERVAL;
            self.nodes.report_health(now);
            for queue in self.queues.values_mut() {
                if queue.abandon_unconfirmed(now) && self.log.has_room() {
                    let key = queue.name.clone();
                    log::emit(
                        move || tracing::error!(target: "tower_quota", key, "a call to Redis was lost a day ago, and the usage in it may be unbilled"),
                    );
                }
            }
            self.schedule_all(now);
            self.queues.shrink_to(2 * self.queues.len() + MESSAGES_PER_TURN);
        }
    }

    fn publish(&mut self, now: Instant) {
        let is_down = self.nodes.are_all_down(now);
        // Every request reads this, so it is written only when it changes.
        if self.is_down.load(Relaxed) != is_down {
            self.is_down.store(is_down, Relaxed);
        }
        if !self.awaiting_readiness.is_empty()
            && let Some(readiness) = self.nodes.readiness()
        {
            self.awaiting_readiness
                .drain(..)
                .for_each(|respond| _ = respond.send(readiness.clone()));
        }
    }

    fn may_stop(&self, has_read_all: bool) -> bool {
        let is_busy =
            || self.nodes.all.iter().any(|node| node.batches > 0 || node.has_waiting_keys());
        self.stop_by.is_some_and(|stop_by| has_read_all && !is_busy() || Instant::now() >= stop_by)
    }
}

fn late(settings: &RedisSettings) -> StoreError {
    StoreError::new(format!("Redis did not answer within {:?}", settings.deadline))
}

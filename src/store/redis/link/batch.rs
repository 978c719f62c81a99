//! Sending the keys that wait for a server, and dealing with what comes back.
//!
//! A key goes at once if the server has room. Those that come while it has none share the next
//! call, so batches grow with the load and a lone request never waits for one.

use std::ops::Range;

use redis::{Pipeline, ServerError, Value};
use tokio::time::Instant;

use super::{
    Message,
    connection::{skew, unavailable, within},
    driver::Driver,
    node::{Node, NodeState},
    queue::Queue,
};
use crate::{
    error::StoreError,
    store::redis::codec::{Call, Garbled, Instance, KeyResult, Reply, SCRIPT},
    util::{digest::KeyDigest, log},
};

/// The server has one to work on while this side reads the other. With more, or with two sent at the
/// same moment, it reads them together and answers them together, and each side waits for the other.
const MAX_BATCHES: usize = 2;
/// Of each urgency, in one batch. Redis does nothing else while it runs a call.
const MAX_COMMANDS: usize = 96;
/// A key that is sent back more often in a row waits for the next round of retries.
const MAX_REDIRECTS: u8 = 5;

/// Errors that stop a script only before it has written anything.
const WRITES_REFUSED: [&str; 3] = ["OOM ", "NOREPLICAS ", "MISCONF "];

/// One write to a server: a single call, or in a Cluster, where a call has one slot, one for each key.
struct Batch {
    node: usize,
    epoch: u64,
    sent_at: Instant,
    keys: Vec<KeyDigest>,
    /// Which reply is each call's, and which of the keys.
    calls: Vec<(usize, Range<usize>)>,
}

pub(super) struct BatchResult {
    batch: Batch,
    replies: Result<Vec<Value>, String>,
}

impl Driver {
    /// Sends each server one batch, and says whether any has room and work for another.
    pub(super) fn send(&mut self, now: Instant) -> bool {
        let can_send = |node: &Node| node.batches < MAX_BATCHES && node.has_waiting_keys();
        for node in 0..self.nodes.all.len() {
            if can_send(&self.nodes.all[node]) {
                self.send_batch(node, now);
            }
        }
        self.nodes.all.iter().any(can_send)
    }

    fn send_batch(&mut self, place: usize, now: Instant) {
        let node = &mut self.nodes.all[place];
        let NodeState::Up(connection) = &node.state else {
            unreachable!("keys wait only for a server that is up");
        };
        let caller = Instance::new(self.instance, &self.settings, connection.skew);
        let mut batch = Batch {
            node: place,
            epoch: node.epoch,
            sent_at: now,
            keys: Vec::new(),
            calls: Vec::new(),
        };
        let mut pipeline = Pipeline::new();
        if node.lacks_script {
            pipeline.cmd("SCRIPT").arg("LOAD").arg(SCRIPT);
        }
        let mut finish = |call: Call, batch: &mut Batch, is_asking| {
            if is_asking {
                pipeline.cmd("ASKING");
            }
            let first = batch.calls.last().map_or(0, |(_, keys)| keys.end);
            batch.calls.push((pipeline.len(), first..batch.keys.len()));
            pipeline.add_command(call.finish(&connection.script));
        };

        let mut open = None;
        for waiting in [&mut node.urgent, &mut node.routine] {
            let mut commands = 0;
            while commands < MAX_COMMANDS
                && let Some(key) = waiting.pop_front()
            {
                // A key that became urgent is in both lines.
                let Some(queue) = self.queues.get_mut(&key) else { continue };
                if queue.listed_as_urgent.take().is_none() || !queue.has_work() {
                    continue;
                }
                let call = open.get_or_insert_with(|| {
                    self.calls_made += 1;
                    Call::new(self.calls_made, caller)
                });
                commands += queue.write(call, now);
                batch.keys.push(key);
                if let Some(call) = open.take_if(|_| self.settings.servers.is_cluster()) {
                    finish(call, &mut batch, queue.ask_node.take().is_some());
                }
            }
        }
        if let Some(call) = open {
            finish(call, &mut batch, false);
        }
        if batch.keys.is_empty() {
            return;
        }

        (node.batches, node.lacks_script) = (node.batches + 1, false);
        let (mut redis, inbox) = (connection.redis.clone(), self.inbox.clone());
        let deadline = self.settings.deadline;
        tokio::spawn(async move {
            let replies =
                within(deadline, redis.send_packed_commands(&pipeline, 0, pipeline.len())).await;
            _ = inbox.send(Message::BatchResult(Box::new(BatchResult { batch, replies })));
        });
    }

    pub(super) fn on_reply(&mut self, BatchResult { batch, replies }: BatchResult, now: Instant) {
        self.nodes.all[batch.node].batches -= 1;
        self.nodes.health.latency.record(now - batch.sent_at);
        for (place, keys) in &batch.calls {
            let keys = &batch.keys[keys.clone()];
            let outcome = match replies.as_ref().map(|replies| &replies[*place]) {
                Ok(Value::ServerError(error)) => self.redirect(batch.node, keys, error, now),
                Ok(reply) => self.read(batch.node, keys, reply, now),
                Err(cause) => Err((keys, cause.clone())),
            };
            let Err((lost, cause)) = outcome else { continue };
            let node = &self.nodes.all[batch.node];
            let error = unavailable(&node.address, &cause);
            // First, so that whoever is failed does not find the server up and wait for it again.
            if node.epoch == batch.epoch {
                self.change_state(batch.node, NodeState::Down(error.clone()), now);
            }
            for &key in lost {
                if let Some(queue) = self.queues.get_mut(&key) {
                    queue.lose(&error);
                }
                self.schedule(key, now);
            }
        }
    }

    /// Fails if the server is not fit to use, with the keys whose fate is unknown and the cause.
    fn read<'a>(
        &mut self,
        node: usize,
        keys: &'a [KeyDigest],
        reply: &Value,
        now: Instant,
    ) -> Result<(), Lost<'a>> {
        let garbled =
            |read: usize| move |Garbled| (&keys[read..], StoreError::from(Garbled).to_string());
        let (mut reply, time) = Reply::open(reply).map_err(garbled(0))?;
        if let NodeState::Up(connection) = &mut self.nodes.all[node].state {
            connection.skew = skew(time);
        }
        for (place, &key) in keys.iter().enumerate() {
            let queue = self.queues.get_mut(&key).expect("a key in flight keeps its queue");
            let failure = |queue: &Queue, cause| {
                StoreError::new(format!("Redis failed on the key {}: {cause}", queue.name))
            };
            let outcome = match reply.status(time).map_err(garbled(place))? {
                KeyResult::Ran(ran_at, mut answers) => {
                    let outcome = queue.read(&mut answers, ran_at, time);
                    outcome.map_err(|Garbled| failure(queue, "what it holds makes no sense"))
                }
                KeyResult::NotRun => {
                    queue.resolve_as_not_run();
                    Ok(())
                }
                KeyResult::Failed(cause) if cause.contains("READONLY") => {
                    return Err((&keys[place..], cause.into()));
                }
                KeyResult::Failed(cause) => {
                    let error = failure(queue, cause);
                    if WRITES_REFUSED.iter().any(|code| cause.contains(code)) {
                        queue.take_back();
                        self.nodes.all[node].refused_write_at = Some(now);
                    } else {
                        queue.lose(&error);
                    }
                    Err(error)
                }
            };
            match outcome {
                Ok(()) => self.schedule(key, now),
                Err(error) => self.back_off(key, &error),
            }
        }
        Ok(())
    }

    /// Sends the keys again if the error says that the script did not run, and what would help.
    fn redirect<'a>(
        &mut self,
        node: usize,
        keys: &'a [KeyDigest],
        error: &ServerError,
        now: Instant,
    ) -> Result<(), Lost<'a>> {
        let target = error.details().and_then(|details| {
            let (host, port) = details.split_once(' ')?.1.rsplit_once(':')?;
            Some(self.settings.servers.address(
                host,
                port.parse().ok()?,
                &self.nodes.all[node].address,
            ))
        });
        let target = match (error.code(), target) {
            ("NOSCRIPT", _) => {
                self.nodes.all[node].lacks_script = true;
                None
            }
            ("MOVED" | "ASK", Some(target)) if self.settings.servers.is_cluster() => {
                Some(self.nodes.open(target))
            }
            _ => return Err((keys, error.to_string())),
        };
        for &key in keys {
            let queue = self.queues.get_mut(&key).expect("a key in flight keeps its queue");
            queue.take_back();
            match target {
                Some(target) if error.code() == "MOVED" => self.nodes.set_owner(queue.key, target),
                _ => queue.ask_node = target,
            }
            queue.redirects += 1;
            if queue.redirects <= MAX_REDIRECTS {
                self.schedule(key, now);
            } else {
                queue.redirects = 0;
                let error = StoreError::new(format!(
                    "Redis keeps sending back the key {}: {error}",
                    queue.name
                ));
                self.back_off(key, &error);
            }
        }
        Ok(())
    }

    /// Fails a key's callers, and leaves the rest of its work until something else is asked of it
    /// or the next round of retries.
    fn back_off(&mut self, key: KeyDigest, error: &StoreError) {
        self.nodes.health.errors.increment(1);
        if self.log.has_room() {
            let error = error.clone();
            log::emit(move || tracing::error!(target: "tower_quota", "{error}"));
        }
        if let Some(queue) = self.queues.get_mut(&key) {
            queue.give_up(error, None);
            if queue.is_finished() {
                self.queues.remove(&key);
            }
        }
    }
}

type Lost<'a> = (&'a [KeyDigest], String);

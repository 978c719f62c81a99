//! Sending the keys that wait for a server, and dealing with what comes back.
//!
//! A key goes at once if the server has room. Those that come while it has none share the next
//! call, so batches grow with the load and a lone request never waits for one.

use std::{ops::Range, time::Duration};

use redis::{Pipeline, ServerError, Value};

use super::{Driver, Output, node::NodeState, queue::Fate};
use crate::{
    error::StoreError,
    store::redis::{
        codec::{Call, Garbled, Instance, KeyResult, Program, Reply, SCRIPT},
        link::topology::SLOTS,
    },
    util::{digest::KeyDigest, log, time::Tick},
};

/// About how many limits a batch has for each urgency. Redis does nothing else while it runs a call.
const MAX_WEIGHT: usize = 576;

/// Errors that say a server is up, but has no memory or replicas for a write.
const WRITES_REFUSED: [&str; 3] = ["OOM ", "NOREPLICAS ", "MISCONF "];

/// How the script starts an error for which the same steps should be sent again.
const AGAIN: &str = "AGAIN ";

/// One write to a server: a single call, or where a call has one slot, one for each key.
pub(super) struct Batch {
    number: u64,
    pub(super) sent_at: Tick,
    is_function: bool,
    keys: Vec<KeyDigest>,
    /// Which reply is each call's, and which of the keys.
    calls: Vec<(usize, Range<usize>)>,
}

/// The keys whose fate is unknown because a server is not fit to use, and the cause.
type Unfit<'a> = (&'a [KeyDigest], String);

impl Driver {
    pub(super) fn send(&mut self) {
        for node in 0..self.nodes.all.len() {
            let mut sent = 0;
            while self.nodes.all[node].should_send(self.now.tick, sent) {
                self.send_batch(node);
                sent += 1;
            }
        }
    }

    fn send_batch(&mut self, place: usize) {
        let (node, now) = (&mut self.nodes.all[place], self.now);
        let date = now.unix.saturating_add_signed(node.server.skew);
        let caller = Instance::new(self.instance, &self.settings, date, node.server.needs_time);
        self.serial += 1;
        let mut batch = Batch {
            number: self.serial,
            sent_at: now.tick,
            is_function: node.server.program.is_function,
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
            pipeline.add_command(call.finish(&node.server.program));
        };

        let (mut open, mut unfinished) = (None, Vec::new());
        for waiting in &mut node.waiting {
            let mut weight = 0;
            while weight < MAX_WEIGHT
                && let Some(key) = waiting.pop_front()
            {
                // A key that became urgent is in both lines.
                let Some(queue) = self.queues.get_mut(&key) else { continue };
                if queue.listed.take().is_none() || !queue.can_send() {
                    continue;
                }
                let call = open.get_or_insert_with(|| Call::new(caller));
                weight += queue.write(call, batch.number, &mut self.serial, now.tick);
                batch.keys.push(key);
                unfinished.extend(queue.has_work().then_some(key));
                if let Some(call) = open.take_if(|_| node.server.is_sharded) {
                    finish(call, &mut batch, queue.ask_node.take().is_some());
                }
            }
        }
        if let Some(call) = open {
            finish(call, &mut batch, false);
        }
        if !batch.keys.is_empty() {
            self.nodes.outputs.push_back(Output::Send(place, batch.number, pipeline));
            node.lacks_script = false;
            node.batches.push_back(batch);
        }
        unfinished.into_iter().for_each(|key| self.schedule(key));
    }

    pub(super) fn on_replies(
        &mut self,
        place: usize,
        number: u64,
        replies: Result<Vec<Value>, String>,
    ) {
        let (node, now) = (&mut self.nodes.all[place], self.now.tick);
        let known = node.batches.iter().position(|batch| batch.number == number);
        let Some(batch) = known.and_then(|at| node.batches.remove(at)) else { return };
        node.on_answer(now);
        if replies.is_ok() {
            node.server.round_trip = node.server.round_trip.min(now.since(batch.sent_at));
        }
        self.nodes.health.latency.record(Duration::from_micros(now.since(batch.sent_at)));
        for (reply, keys) in &batch.calls {
            let keys = &batch.keys[keys.clone()];
            let outcome = match replies.as_ref().map(|replies| &replies[*reply]) {
                Ok(Value::ServerError(error)) => self.redirect(place, &batch, keys, error),
                Ok(reply) => self.read(place, number, keys, reply),
                Err(cause) => Err((keys, cause.clone())),
            };
            let Err((lost, cause)) = outcome else { continue };
            let error = self.nodes.all[place].failure(&cause);
            if !std::mem::replace(&mut self.nodes.all[place].is_broken, true) {
                self.nodes.outputs.push_back(Output::Reconnect(place));
                self.change_state(place, NodeState::Down(error.clone()));
            }
            lost.iter().for_each(|&key| self.resolve(key, number, Fate::Lost(&error)));
        }
    }

    /// Answers those who wait for a server that is down. Its replies can still come.
    pub(super) fn abandon_batches(&mut self, node: usize) {
        let node = &self.nodes.all[node];
        if let NodeState::Down(error) = &node.state {
            for batch in &node.batches {
                for key in &batch.keys {
                    self.queues.get_mut(key).expect(IN_FLIGHT).abandon(batch.number, error);
                }
            }
        }
    }

    /// No reply can come any more to what a node has been sent.
    pub(super) fn lose_batches(&mut self, node: usize, error: &StoreError) {
        for batch in std::mem::take(&mut self.nodes.all[node].batches) {
            batch.keys.iter().for_each(|&key| self.resolve(key, batch.number, Fate::Lost(error)));
        }
    }

    fn read<'a>(
        &mut self,
        node: usize,
        batch: u64,
        keys: &'a [KeyDigest],
        reply: &Value,
    ) -> Result<(), Unfit<'a>> {
        let garbled =
            |read: usize| move |Garbled| (&keys[read..], StoreError::from(Garbled).to_string());
        let (mut reply, time) = Reply::open(reply).map_err(garbled(0))?;
        let server = &mut self.nodes.all[node].server;
        if !server.needs_time {
            server.skew = time as i64 - self.now.unix as i64;
        }
        for (place, &key) in keys.iter().enumerate() {
            match reply.status().map_err(garbled(place))? {
                KeyResult::Ran(mut answers) => {
                    let queue = self.queues.get_mut(&key).expect(IN_FLIGHT);
                    let (now, has_sentinel) = (self.now.tick, self.settings.servers.has_sentinel());
                    let keep = &mut |receipt| self.receipts.keep(receipt, now, has_sentinel);
                    match queue.read(batch, &mut answers, (time, now), keep) {
                        Ok(()) => self.schedule(key),
                        Err(Garbled) => self.back_off(key, None, "what it holds makes no sense"),
                    }
                }
                KeyResult::Failed(cause) if cause.contains("READONLY") => {
                    return Err((&keys[place..], cause.into()));
                }
                KeyResult::Failed(cause) if cause.starts_with(AGAIN) => {
                    self.send_again(key, batch, cause)
                }
                KeyResult::Failed(cause) => {
                    if WRITES_REFUSED.iter().any(|code| cause.contains(code)) {
                        self.nodes.all[node].refused_write_at = Some(self.now.tick);
                    }
                    self.back_off(key, Some(batch), cause);
                }
            }
        }
        Ok(())
    }

    /// Sends the keys again if the error says that the script did not run, and what would help.
    fn redirect<'a>(
        &mut self,
        node: usize,
        &Batch { number: batch, is_function, .. }: &Batch,
        keys: &'a [KeyDigest],
        error: &ServerError,
    ) -> Result<(), Unfit<'a>> {
        let servers = &self.settings.servers;
        let target = error.details().and_then(|details| {
            let (slot, address) = details.split_once(' ')?;
            let (host, port) = address.rsplit_once(':')?;
            let address =
                servers.address(host, port.parse().ok()?, &self.nodes.all[node].address)?;
            Some((slot.parse().ok().filter(|&slot| slot < SLOTS)?, address))
        });
        let mut ask_node = None;
        match (error.code(), target) {
            ("NOSCRIPT", _) => self.nodes.all[node].lacks_script = true,
            // A script can still read and refuse on a server that turns a whole function away.
            _ if is_function && turns_function_away(error) => {
                self.nodes.all[node].server.program.is_function = false;
            }
            ("CROSSSLOT", _) => self.nodes.all[node].server.is_sharded = true,
            ("TRYAGAIN", _) => {}
            ("MOVED" | "ASK", _) if !servers.is_cluster() => {
                return Err((keys, "it is part of a Cluster; use `RedisStore::cluster`".into()));
            }
            ("ASK", Some((slot, address))) => ask_node = Some(self.nodes.open(address, slot)),
            ("MOVED", Some((slot, address))) => {
                let owner = self.nodes.open(address, slot);
                self.nodes.set_owner(slot, owner);
            }
            _ => return Err((keys, error.to_string())),
        }
        for &key in keys {
            self.queues.get_mut(&key).expect(IN_FLIGHT).ask_node = ask_node;
            self.send_again(key, batch, &error.to_string());
        }
        Ok(())
    }

    fn send_again(&mut self, key: KeyDigest, batch: u64, cause: &str) {
        let queue = self.queues.get_mut(&key).expect(IN_FLIGHT);
        if queue.may_try_again() {
            self.resolve(key, batch, Fate::NotRun);
        } else {
            self.back_off(key, Some(batch), &format!("it keeps being sent back: {cause}"));
        }
    }

    /// Fails a key's callers, and leaves the rest of its work until something else is asked of it
    /// or the next round of retries.
    fn back_off(&mut self, key: KeyDigest, batch: Option<u64>, cause: &str) {
        let queue = self.queues.get_mut(&key).expect(IN_FLIGHT);
        let error = StoreError::new(format!("Redis failed on the key {}: {cause}", queue.name));
        self.nodes.health.errors.increment(1);
        if self.nodes.may_log() {
            let error = error.clone();
            log::emit(move || tracing::error!(target: "tower_quota", "{error}"));
        }
        if let Some(batch) = batch {
            queue.resolve(batch, Fate::Lost(&error));
        }
        queue.back_off(&error);
        self.schedule(key);
    }

    fn resolve(&mut self, key: KeyDigest, batch: u64, fate: Fate<'_>) {
        self.queues.get_mut(&key).expect(IN_FLIGHT).resolve(batch, fate);
        self.schedule(key);
    }
}

/// Whether a function has been deleted or forbidden, or was not started since it might write.
fn turns_function_away(error: &ServerError) -> bool {
    WRITES_REFUSED.iter().any(|code| code.trim_end() == error.code())
        || error.code() == "NOPERM"
        || Program::is_missing_function(error)
}

const IN_FLIGHT: &str = "a key in flight keeps its queue";

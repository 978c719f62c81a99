//! The servers: which has each key, whether it can be asked, and what it has been asked.

use std::{collections::VecDeque, sync::Arc};

use redis::ConnectionAddr;

use super::{Output, batch::Batch};
use crate::{
    error::StoreError,
    store::redis::codec::Program,
    store::{
        redis::{
            RedisSettings,
            codec::with_tag,
            link::topology::{Layout, SLOTS},
            servers::unavailable,
        },
        remote::RemoteKey,
    },
    util::{
        digest::KeyDigest,
        log::{self, LogBudget},
        metrics::Health,
        time::{MILLISECOND, Micros, SECOND, Tick, micros},
    },
};

/// Stands for the server of any slot that has none, as all have until the layout is known.
const NOWHERE: usize = 0;

/// How long after refusing a write a server is reported as down.
const REFUSAL_MEMORY: Micros = 2 * SECOND;

/// A near server has one batch to work on while this side reads the other. With more, it reads them
/// together and answers them together, and each side waits for the other. A far one needs another for
/// each part of its round trip of this length, or callers would wait for more than one.
const TRIP_FOR_A_BATCH: Micros = 250;
const MAX_BATCHES: usize = 64;

/// So many waiting keys fill a batch, and so need not wait for more.
const FULL_BATCH: usize = 96;

pub(super) struct Nodes {
    settings: Arc<RedisSettings>,
    pub(super) now: Tick,
    /// A node keeps its place for ever, since tasks and keys know it by that.
    pub(super) all: Vec<Node>,
    /// The node of each slot, or outside a Cluster, the only one.
    owners: Vec<usize>,
    pub(super) outputs: VecDeque<Output>,
    /// Keeps a flapping server, or a flood of failing keys, from flooding the log.
    log: LogBudget,
    pub(super) health: Health,
}

pub(super) struct Node {
    pub(super) address: ConnectionAddr,
    pub(super) state: NodeState,
    pub(super) server: Server,
    /// Whether its connection is of no more use, whatever it still answers.
    pub(super) is_broken: bool,
    pub(super) lacks_script: bool,
    /// When it last had no memory or replicas for a write.
    pub(super) refused_write_at: Option<Tick>,
    /// The keys that someone waits for, and the rest, which must not hold them up.
    pub(super) waiting: [VecDeque<KeyDigest>; 2],
    /// They are in the order they were sent.
    pub(super) batches: VecDeque<Batch>,
    /// Since when it has owed an answer and given none.
    silent_since: Option<Tick>,
    /// When that was first seen to be too long.
    suspected_at: Option<Tick>,
}

pub(super) enum NodeState {
    /// The first attempt to connect is not over. Requests wait for it until it is `due`.
    Opening {
        due: Option<Tick>,
    },
    Up,
    Down(StoreError),
    /// It holds no keys.
    Retired,
}

/// What a connection has found out about its server.
#[derive(Clone, Default)]
pub(in crate::store::redis::link) struct Server {
    pub(in crate::store::redis::link) program: Program,
    /// What to add to this machine's date to get the server's.
    pub(in crate::store::redis::link) skew: i64,
    /// The shortest that has been seen on this connection.
    pub(in crate::store::redis::link) round_trip: Micros,
    /// Whether a call's keys must all be in one slot.
    pub(in crate::store::redis::link) is_sharded: bool,
    /// Whether a script cannot read the time, and must be told it.
    pub(in crate::store::redis::link) needs_time: bool,
    /// Its `maxmemory-policy`, if that is one that evicts.
    pub(in crate::store::redis::link) eviction_policy: Option<String>,
}

impl Nodes {
    pub(super) fn new(settings: Arc<RedisSettings>, now: Tick) -> Self {
        let mut nowhere = Node::new(ConnectionAddr::Tcp(String::new(), 0));
        nowhere.state = NodeState::Opening { due: Some(now.plus(micros(settings.deadline))) };
        Self {
            owners: vec![NOWHERE; if settings.servers.is_cluster() { SLOTS.into() } else { 1 }],
            settings,
            now,
            all: vec![nowhere],
            outputs: VecDeque::new(),
            log: LogBudget::new(10, 6 * SECOND),
            health: Health::new("redis"),
        }
    }

    pub(super) fn may_log(&self) -> bool {
        self.log.take(self.now)
    }

    pub(super) fn owner(&self, key: RemoteKey) -> usize {
        if let [only] = self.owners[..] { only } else { self.owner_of(with_tag(key, slot_of)) }
    }

    pub(super) fn owner_of(&self, slot: u16) -> usize {
        *self.owners.get(usize::from(slot)).unwrap_or(&self.owners[0])
    }

    pub(super) fn set_owner(&mut self, slot: u16, node: usize) {
        self.owners[usize::from(slot)] = node;
    }

    /// Returns the nodes that hold no keys any more.
    pub(super) fn adopt(&mut self, layout: Result<Layout, StoreError>) -> Vec<usize> {
        match layout {
            Ok(layout) => {
                self.owners.fill(NOWHERE);
                for (slots, address) in layout {
                    let node = self.open(address, *slots.start());
                    let owners = self.owners.iter_mut().take(usize::from(*slots.end()) + 1);
                    owners.skip((*slots.start()).into()).for_each(|owner| *owner = node);
                }
                if self.owners.contains(&NOWHERE) {
                    let error = StoreError::new("some of the Redis Cluster's slots have no server");
                    self.set_state(NOWHERE, NodeState::Down(error));
                }
            }
            Err(error) => {
                if self.owners.iter().all(|&owner| owner == NOWHERE) {
                    self.set_state(NOWHERE, NodeState::Down(error));
                } else if self.may_log() {
                    log::emit(
                        move || tracing::warn!(target: "tower_quota", "{error}; a failover would go unnoticed"),
                    );
                }
                return Vec::new();
            }
        }
        let retired: Vec<_> =
            (0..self.all.len()).filter(|node| !self.owners.contains(node)).collect();
        for &node in &retired {
            self.outputs.push_back(Output::Close(node));
            self.set_state(node, NodeState::Retired);
        }
        retired
    }

    /// Returns the node at `address`, which starts to connect if it is new. It serves `slot`.
    pub(super) fn open(&mut self, address: ConnectionAddr, slot: u16) -> usize {
        let place = self.all.iter().position(|node| node.address == address).unwrap_or_else(|| {
            self.all.push(Node::new(address.clone()));
            self.all.len() - 1
        });
        if let NodeState::Retired = self.all[place].state {
            // Requests that have waited for the layout do not wait afresh.
            let due = match self.all[NOWHERE].state {
                NodeState::Opening { due } => due,
                _ => Some(self.now.plus(micros(self.settings.deadline))),
            };
            self.all[place].state = NodeState::Opening { due };
            self.outputs.push_back(Output::Open(place, address, slot));
        }
        place
    }

    pub(super) fn set_state(&mut self, node: usize, state: NodeState) {
        match (&self.all[node].state, &state) {
            (NodeState::Down(known), NodeState::Down(error)) if known == error => {}
            (_, NodeState::Down(error)) if self.may_log() => {
                let (outage, error) = (self.settings.outage, error.clone());
                log::emit(move || tracing::error!(target: "tower_quota", ?outage, "{error}"));
            }
            (NodeState::Down(_), NodeState::Up) if self.may_log() => {
                let address = self.all[node].address.clone();
                log::emit(
                    move || tracing::info!(target: "tower_quota", "Redis at {address} is back"),
                );
            }
            _ => {}
        }
        self.health.errors.increment(u64::from(matches!(state, NodeState::Down(_))));
        self.all[node].state = state;
        self.all[node].on_answer(self.now);
        self.report_health();
    }

    pub(super) fn report_health(&mut self) {
        let is_down = |node: &&Node| {
            matches!(node.state, NodeState::Down(_))
                || node.refused_write_at.is_some_and(|at| self.now.since(at) < REFUSAL_MEMORY)
        };
        self.health.set_down(self.all.iter().filter(is_down).count() as u32);
    }

    pub(super) fn next_timer(&self) -> Option<Tick> {
        let deadline = micros(self.settings.deadline);
        let timers = |node: &Node| match node.state {
            NodeState::Opening { due } => [due, None],
            // A batch that is held back goes with the next event, or else after a moment.
            NodeState::Up => [
                node.next_look(deadline),
                (node.has_waiting_keys() && node.has_room())
                    .then(|| self.now.plus(MILLISECOND / 2)),
            ],
            _ => [None; 2],
        };
        self.all.iter().flat_map(timers).flatten().min()
    }

    /// Whether no server is worth waiting for.
    pub(super) fn are_all_down(&self) -> bool {
        !self
            .all
            .iter()
            .any(|node| matches!(node.state, NodeState::Up | NodeState::Opening { due: Some(_) }))
    }

    /// Returns `None` until the first attempt to connect to each server is over.
    pub(super) fn readiness(&self) -> Option<Result<(), StoreError>> {
        let is_opening =
            self.all.iter().any(|node| matches!(node.state, NodeState::Opening { .. }));
        (!is_opening).then(|| self.first_error().cloned().map_or(Ok(()), Err))
    }

    pub(super) fn first_error(&self) -> Option<&StoreError> {
        self.all.iter().find_map(|node| match &node.state {
            NodeState::Down(error) => Some(error),
            _ => None,
        })
    }

    /// Returns the address and the policy of a server that may evict keys.
    pub(super) fn evicting(&self) -> Option<(&ConnectionAddr, &str)> {
        let mut in_use = self.all.iter().filter(|node| !matches!(node.state, NodeState::Retired));
        in_use.find_map(|node| Some((&node.address, node.server.eviction_policy.as_deref()?)))
    }
}

impl Node {
    fn new(address: ConnectionAddr) -> Self {
        Self {
            address,
            state: NodeState::Retired,
            server: Server::default(),
            is_broken: false,
            lacks_script: false,
            refused_write_at: None,
            waiting: Default::default(),
            batches: VecDeque::new(),
            silent_since: None,
            suspected_at: None,
        }
    }

    pub(super) fn failure(&self, cause: &str) -> StoreError {
        unavailable(&self.address, cause)
    }

    pub(super) fn on_connected(&mut self, server: Server) {
        (self.server, self.is_broken, self.lacks_script) = (server, false, false);
    }

    /// Says whether it is back.
    pub(super) fn on_healthy(&mut self, server: Server) -> bool {
        self.server.eviction_policy = server.eviction_policy;
        if self.server.needs_time {
            self.server.skew = server.skew;
        }
        !self.is_broken && matches!(self.state, NodeState::Down(_))
    }

    pub(super) fn on_sent(&mut self, now: Tick) {
        if !self.batches.is_empty() {
            self.silent_since.get_or_insert(now);
        }
    }

    pub(super) fn on_answer(&mut self, now: Tick) {
        (self.silent_since, self.suspected_at) = ((!self.batches.is_empty()).then_some(now), None);
    }

    /// This thread may itself have been kept waiting, with the answer in its socket. So a silence must
    /// be seen twice, a moment apart.
    pub(super) fn has_stalled(&mut self, now: Tick, deadline: Micros) -> bool {
        let is_due = matches!(self.state, NodeState::Up)
            && self.next_look(deadline).is_some_and(|due| due <= now);
        is_due && self.suspected_at.replace(now).is_some()
    }

    fn next_look(&self, deadline: Micros) -> Option<Tick> {
        let moment = deadline / 10;
        self.suspected_at
            .map(|at| at.plus(moment))
            .or(Some(self.silent_since?.plus(deadline - moment)))
    }

    pub(super) fn is_busy(&self) -> bool {
        matches!(self.state, NodeState::Up) && (!self.batches.is_empty() || self.has_waiting_keys())
    }

    /// Whether a batch should go now, when `sent` have just gone.
    pub(super) fn should_send(&self, now: Tick, sent: usize) -> bool {
        // Small batches are spread over the round trip, so that there is always room for the next soon.
        let is_due = |last: &Batch| now.since(last.sent_at) >= self.server.round_trip / 16;
        let is_full = self.waiting[0].len() >= FULL_BATCH && self.most_batches() > 2;
        let is_time = self.batches.len() < 2 || self.batches.back().is_some_and(is_due);
        self.has_waiting_keys() && self.has_room() && (is_full || sent == 0 && is_time)
    }

    fn has_room(&self) -> bool {
        self.batches.len() < self.most_batches()
    }

    fn most_batches(&self) -> usize {
        (2 + (self.server.round_trip / TRIP_FOR_A_BATCH) as usize).min(MAX_BATCHES)
    }

    fn has_waiting_keys(&self) -> bool {
        self.waiting.iter().any(|keys| !keys.is_empty())
    }
}

/// Returns the slot of the keys that have this hash tag.
pub(in crate::store::redis::link) fn slot_of(tag: &str) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(tag.as_bytes()) % SLOTS
}

//! The servers: which has each key, whether it can be asked, and the keys that wait for it.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use redis::ConnectionAddr;
use tokio::{task::AbortHandle, time::Instant};

use super::{
    Inbox,
    connection::{self, Connection},
    topology::{self, Layout, SLOTS},
};
use crate::{
    error::StoreError,
    store::{
        redis::{RedisSettings, codec::with_tag},
        remote::RemoteKey,
    },
    util::{
        clock::Clock,
        digest::KeyDigest,
        log::{self, LogBudget},
        metrics::Health,
        time::SECOND,
    },
};

/// Stands for the server of any slot that has none, as all have until the layout is known.
const NOWHERE: usize = 0;

/// How long after refusing a write a server is reported as down.
const REFUSAL_MEMORY: Duration = Duration::from_secs(2);

pub(super) struct Nodes {
    settings: Arc<RedisSettings>,
    inbox: Inbox,
    /// A node keeps its place for ever, since tasks and keys know it by that.
    pub(super) all: Vec<Node>,
    /// The node of each slot, or outside a Cluster, the only one.
    owners: Vec<usize>,
    has_trouble: Arc<AtomicBool>,
    log: Log,
    pub(super) health: Health,
}

pub(super) struct Node {
    pub(super) address: ConnectionAddr,
    pub(super) state: NodeState,
    /// Counts connections, so that the failure of an old one is not held against the new.
    pub(super) epoch: u64,
    pub(super) batches: usize,
    pub(super) lacks_script: bool,
    /// When it last had no memory or replicas for a write.
    pub(super) refused_write_at: Option<Instant>,
    /// The keys that someone waits for, and the rest, which must not hold them up.
    pub(super) urgent: VecDeque<KeyDigest>,
    pub(super) routine: VecDeque<KeyDigest>,
    keeper: Option<AbortHandle>,
}

pub(super) enum NodeState {
    /// The first attempt to connect is not over.
    Opening {
        since: Instant,
    },
    Up(Box<Connection>),
    Down(StoreError),
    /// It holds no keys.
    Retired,
}

/// Keeps a flapping server, or a flood of failing keys, from flooding the log.
pub(super) struct Log {
    clock: Clock,
    budget: LogBudget,
}

impl Log {
    pub(super) fn new() -> Self {
        Self { clock: Clock::new(None), budget: LogBudget::new(10, 6 * SECOND) }
    }

    pub(super) fn has_room(&self) -> bool {
        self.budget.take(self.clock.now().tick)
    }
}

impl Nodes {
    pub(super) fn start(settings: Arc<RedisSettings>, inbox: Inbox) -> Self {
        let has_trouble = Arc::<AtomicBool>::default();
        tokio::spawn(topology::follow(
            Arc::clone(&settings),
            inbox.clone(),
            Arc::clone(&has_trouble),
        ));
        let owners = vec![NOWHERE; if settings.servers.is_cluster() { SLOTS.into() } else { 1 }];
        let mut nowhere = Node::new(ConnectionAddr::Tcp(String::new(), 0));
        nowhere.state = NodeState::Opening { since: Instant::now() };
        Self {
            settings,
            inbox,
            all: vec![nowhere],
            owners,
            has_trouble,
            log: Log::new(),
            health: Health::new("redis"),
        }
    }

    pub(super) fn owner(&self, key: RemoteKey) -> usize {
        match self.owners[..] {
            [only] => only,
            _ => self.owners[usize::from(slot(key))],
        }
    }

    pub(super) fn set_owner(&mut self, key: RemoteKey, node: usize) {
        if let Some(owner) = self.owners.get_mut(usize::from(slot(key))) {
            *owner = node;
        }
    }

    pub(super) fn adopt(&mut self, layout: Result<Layout, StoreError>) {
        let layout = match layout {
            Ok(layout) => layout,
            Err(error) if self.owners.iter().all(|&owner| owner == NOWHERE) => {
                return self.set_state(NOWHERE, NodeState::Down(error));
            }
            Err(error) => {
                if self.log.has_room() {
                    log::emit(
                        move || tracing::warn!(target: "tower_quota", "{error}; a failover would go unnoticed"),
                    );
                }
                return;
            }
        };
        self.owners.fill(NOWHERE);
        for (slots, address) in layout {
            let node = self.open(address);
            let owners = self.owners.iter_mut().take(usize::from(*slots.end()) + 1);
            owners.skip((*slots.start()).into()).for_each(|owner| *owner = node);
        }
        for node in 0..self.all.len() {
            if !self.owners.contains(&node) {
                self.all[node].keeper.take().inspect(AbortHandle::abort);
                self.set_state(node, NodeState::Retired);
            }
        }
        if self.owners.contains(&NOWHERE) {
            let error = StoreError::new("some of the Redis Cluster's slots have no server");
            self.set_state(NOWHERE, NodeState::Down(error));
        }
    }

    /// The node at `address`, which starts to connect if it is new.
    pub(super) fn open(&mut self, address: ConnectionAddr) -> usize {
        let place = self.all.iter().position(|node| node.address == address).unwrap_or_else(|| {
            self.all.push(Node::new(address.clone()));
            self.all.len() - 1
        });
        let node = &mut self.all[place];
        if let NodeState::Retired = node.state {
            let keeper =
                connection::keep(place, address, Arc::clone(&self.settings), self.inbox.clone());
            node.keeper = Some(tokio::spawn(keeper).abort_handle());
            node.state = NodeState::Opening { since: Instant::now() };
        }
        place
    }

    pub(super) fn set_state(&mut self, node: usize, state: NodeState) {
        let Node { address, state: old, epoch, .. } = &mut self.all[node];
        match (&*old, &state) {
            (NodeState::Down(known), NodeState::Down(error)) if known == error => {}
            (_, NodeState::Down(error)) if self.log.has_room() => {
                let outage = self.settings.outage;
                let error = error.clone();
                log::emit(move || tracing::error!(target: "tower_quota", ?outage, "{error}"));
            }
            (NodeState::Down(_), NodeState::Up(_)) if self.log.has_room() => {
                let address = address.clone();
                log::emit(
                    move || tracing::info!(target: "tower_quota", "Redis at {address} is back"),
                );
            }
            _ => {}
        }
        if let NodeState::Up(connection) = &state
            && let Some(policy) = &connection.eviction_policy
            && self.log.has_room()
        {
            let (address, policy) = (address.clone(), policy.clone());
            log::emit(move || {
                tracing::warn!(
                    target: "tower_quota",
                    "Redis at {address} has `maxmemory-policy {policy}`, which can erase caps, credits \
                     and locks; set it to `noeviction`",
                )
            });
        }
        self.health.errors.increment(u64::from(matches!(state, NodeState::Down(_))));
        (*old, *epoch) = (state, *epoch + 1);
        self.has_trouble.store(self.first_error().is_some(), Relaxed);
        self.report_health(Instant::now());
    }

    pub(super) fn report_health(&mut self, now: Instant) {
        let is_down = |node: &&Node| {
            matches!(node.state, NodeState::Down(_))
                || node.refused_write_at.is_some_and(|at| now < at + REFUSAL_MEMORY)
        };
        self.health.set_down(self.all.iter().filter(is_down).count() as u32);
    }

    /// Whether no server is worth waiting for.
    pub(super) fn are_all_down(&self, now: Instant) -> bool {
        self.all.iter().all(|node| match node.state {
            NodeState::Opening { since } => now >= since + self.settings.deadline,
            NodeState::Up(_) => false,
            NodeState::Down(_) | NodeState::Retired => true,
        })
    }

    /// `None` until the first attempt to connect to each server is over.
    pub(super) fn readiness(&self) -> Option<Result<(), StoreError>> {
        let is_opening =
            self.all.iter().any(|node| matches!(node.state, NodeState::Opening { .. }));
        (!is_opening).then(|| self.first_error().cloned().map_or(Ok(()), Err))
    }

    fn first_error(&self) -> Option<&StoreError> {
        self.all.iter().find_map(|node| match &node.state {
            NodeState::Down(error) => Some(error),
            _ => None,
        })
    }
}

impl Node {
    fn new(address: ConnectionAddr) -> Self {
        Self {
            address,
            state: NodeState::Retired,
            epoch: 0,
            batches: 0,
            lacks_script: false,
            refused_write_at: None,
            urgent: VecDeque::new(),
            routine: VecDeque::new(),
            keeper: None,
        }
    }

    pub(super) fn has_waiting_keys(&self) -> bool {
        !self.urgent.is_empty() || !self.routine.is_empty()
    }
}

fn slot(key: RemoteKey) -> u16 {
    with_tag(key, |tag| crc16::State::<crc16::XMODEM>::calculate(tag.as_bytes())) % SLOTS
}

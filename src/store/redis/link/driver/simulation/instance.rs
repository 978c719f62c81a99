//! One instance: the real limiter and driver, with a model of its connections.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use redis::{ConnectionAddr, Pipeline, Value};
use tokio::sync::mpsc;

use super::{LIMIT, server::Servers};
use crate::{
    Credits, FixedWindow, Limiter, ManualClock, MemoryStore, Outage, RedisStore, Store,
    error::StoreError,
    store::{
        Backend, Memory,
        redis::{
            Redis,
            link::{
                Handle, LinkThread, Message,
                driver::{Driver, Event, Output, Server},
                topology::{Layout, SLOTS},
            },
        },
        remote::Remote,
    },
    util::{digest::Digester, time::Now},
};

pub(super) struct Instance {
    pub(super) driver: Driver,
    pub(super) paid: Limiter,
    pub(super) rate: Limiter,
    messages: mpsc::UnboundedReceiver<Message>,
    pub(super) events: Vec<Event>,
    /// Whether its last turn brought an answer about the window. If not, its callers were answered alone.
    pub(super) has_heard_of_window: bool,
    /// They go by node.
    pub(super) lines: BTreeMap<usize, Line>,
}

/// A connection, and what is on its way in each direction, with when that arrives.
#[derive(Default)]
pub(super) struct Line {
    pub(super) port: u16,
    calls: VecDeque<(u64, u64, Pipeline)>,
    replies: VecDeque<(u64, u64, Vec<Value>, bool)>,
    connects_at: Option<u64>,
    is_being_checked: bool,
}

/// The state of the network, which all instances share.
#[derive(Default)]
pub(super) struct Network {
    pub(super) latency: u64,
    /// The servers do nothing until then.
    pub(super) stalled_until: u64,
    /// Calls from connections that have been cut, with their ports, by when they arrive all the same.
    pub(super) strays: Vec<(u64, u16, Pipeline)>,
}

impl Instance {
    pub(super) fn new(
        number: u64,
        (count, outage): (u32, Outage),
        clock: &ManualClock,
        now: Now,
    ) -> Self {
        let settings =
            Arc::new(RedisStore::cluster(["redis://127.0.0.1:1"]).checked().ok().unwrap());
        let ((link, messages), bounds) = (Handle::new(), MemoryStore::new().max_keys(100));
        let driver = Driver::new(settings, Arc::clone(&link.status), number + 1, now);
        let (thread, local) = (
            LinkThread { inbox: link.inbox.clone(), thread: None },
            Arc::new(Memory::new(bounds, "redis")),
        );
        let remote =
            Arc::new(Remote::new(Box::new(link), outage, count.into(), Arc::clone(&local)));
        let backend = Backend::Remote(Ok(Redis { remote, thread }));
        let store = Store::new(local, Digester::Stable { salt: [0; 8] }, backend);
        let builder = |name| Limiter::builder().name(name).store(store.clone()).clock(clock);
        let day = std::time::Duration::from_hours(24);
        let paid = builder("paid").limit(Credits::new().metered()).build().unwrap();
        let rate = builder("rate").limit(FixedWindow::new(LIMIT, day)).build().unwrap();
        Self {
            driver,
            paid,
            rate,
            messages,
            events: Vec::new(),
            has_heard_of_window: false,
            lines: BTreeMap::new(),
        }
    }

    pub(super) fn learn_layout(&mut self, servers: &Servers) {
        let address = |port| ConnectionAddr::Tcp("127.0.0.1".into(), port);
        let moved = servers.moved.iter().map(|&slot| (slot..=slot, address(servers.ports[1])));
        let layout: Layout =
            [(0..=SLOTS - 1, address(servers.ports[0]))].into_iter().chain(moved).collect();
        self.events.push(Event::Layout(Ok(layout)));
    }

    /// Cuts a node's connection until `until`. Returns the calls that had not arrived, and how many had.
    pub(super) fn cut(&mut self, node: usize, until: u64) -> (Vec<Pipeline>, usize) {
        let line = self.lines.get_mut(&node).unwrap();
        let batches = line.replies.iter().map(|it| it.1).chain(line.calls.iter().map(|it| it.1));
        self.events
            .extend(batches.map(|batch| Event::Replies(node, batch, Err("it was cut".into()))));
        self.events.push(Event::Unreachable(node, StoreError::new("it was cut")));
        line.connects_at = line.connects_at.max(Some(until));
        (line.calls.drain(..).map(|it| it.2).collect(), line.replies.drain(..).count())
    }

    /// Delivers what has arrived, and gives the driver its turn.
    pub(super) fn turn(&mut self, now: Now, servers: &mut Servers, network: &Network) {
        let (time, is_stalled) = (now.unix, now.unix < network.stalled_until);
        let server =
            || Box::new(Server { is_sharded: true, round_trip: 5_000, ..Server::default() });
        let window = self.rate.digest("rate").to_string();
        self.has_heard_of_window = false;
        for (&node, line) in &mut self.lines {
            while let Some((_, batch, calls)) =
                line.calls.pop_front_if(|it| it.0 <= time && !is_stalled)
            {
                let replies: Vec<_> =
                    calls.cmd_iter().map(|call| servers.run(line.port, call, time)).collect();
                let is_about_window = calls.cmd_iter().zip(&replies).any(|(call, reply)| {
                    let call = String::from_utf8_lossy(&call.get_packed_command()).into_owned();
                    call.contains(&window) && !matches!(reply, Value::ServerError(_))
                });
                line.replies.push_back((time + network.latency, batch, replies, is_about_window));
            }
            while let Some((_, batch, replies, is_about_window)) =
                line.replies.pop_front_if(|it| it.0 <= time)
            {
                self.has_heard_of_window |= is_about_window;
                self.events.push(Event::Replies(node, batch, Ok(replies)));
            }
            if line.connects_at.take_if(|at| *at <= time && !is_stalled).is_some() {
                (line.calls, line.replies) = Default::default();
                self.events.push(Event::Connected(node, server()));
            } else if line.connects_at.is_none()
                && !is_stalled
                && std::mem::take(&mut line.is_being_checked)
            {
                self.events.push(Event::Healthy(node, server()));
            }
        }
        while let Ok(message) = self.messages.try_recv() {
            self.events.extend(if let Message::Event(event) = message {
                Some(event)
            } else {
                None
            });
        }
        if self.events.is_empty() && self.driver.poll_timeout() > now.tick {
            return;
        }
        self.driver.handle(now, self.events.drain(..));
        while let Some(output) = self.driver.poll_output() {
            match output {
                Output::Open(node, ConnectionAddr::Tcp(_, port), _) => {
                    self.lines
                        .insert(node, Line { port, connects_at: Some(time), ..Line::default() });
                }
                Output::Open(..) => unreachable!("the model has no other addresses"),
                Output::Close(node) => _ = self.lines.remove(&node),
                Output::Check(node) => self.lines.get_mut(&node).unwrap().is_being_checked = true,
                Output::Reconnect(node) => {
                    self.lines
                        .entry(node)
                        .and_modify(|line| line.connects_at = line.connects_at.max(Some(time)));
                }
                Output::Send(node, batch, calls) => {
                    self.lines.get_mut(&node).unwrap().calls.push_back((
                        time + network.latency,
                        batch,
                        calls,
                    ));
                }
            }
        }
        self.driver.on_sent(now.tick);
    }
}

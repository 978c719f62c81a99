//! The loop that gives the [`Driver`] its events and the time, and does what it says.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use hashbrown::HashMap;
use redis::aio::MultiplexedConnection;
use tokio::{
    sync::mpsc,
    task::{self, JoinSet},
    time::timeout,
};

use super::{
    Event, Inbox, LinkStatus, Message,
    connection::{Keeper, Nudge},
    driver::{Driver, Output},
    topology, watch,
};
use crate::{store::redis::RedisSettings, util::clock::Clock};

const MESSAGES_PER_TURN: usize = 1_024;

/// One node's tasks, which end when this is dropped.
struct NodeTasks {
    _keeper: JoinSet<()>,
    nudges: mpsc::UnboundedSender<Nudge>,
    /// The connection, and the tasks that wait for its replies.
    open: Option<(MultiplexedConnection, JoinSet<()>)>,
}

pub(super) async fn run(
    settings: Arc<RedisSettings>,
    status: Arc<LinkStatus>,
    inbox: Inbox,
    mut messages: mpsc::UnboundedReceiver<Message>,
) {
    let (clock, instance) = (Clock::new(None), rand::random_range(1..1 << 52));
    let mut driver = Driver::new(Arc::clone(&settings), status, instance, clock.now());
    let has_trouble = Arc::<AtomicBool>::default();
    tokio::spawn(topology::follow(Arc::clone(&settings), inbox.clone(), Arc::clone(&has_trouble)));

    let (mut tasks_by_node, mut arrived, mut events) =
        (HashMap::<usize, NodeTasks>::new(), Vec::new(), Vec::new());
    // Replies do not queue behind a burst of requests, or the wait would be taken for the server's silence.
    let (replied, mut replies) = mpsc::unbounded_channel();
    while !driver.is_finished(messages.is_empty()) {
        let patience = Duration::from_micros(driver.poll_timeout().since(clock.now().tick));
        let news = poll_fn(|cx| {
            let replies = replies.poll_recv_many(cx, &mut events, usize::MAX);
            let others = messages.poll_recv_many(cx, &mut arrived, MESSAGES_PER_TURN);
            if replies.is_ready() || others.is_ready() { Poll::Ready(()) } else { Poll::Pending }
        });
        _ = timeout(patience, news).await;
        for message in arrived.drain(..) {
            match message {
                Message::Event(event) => events.push(event),
                Message::Connected(node, connection) => {
                    if let Some(line) = tasks_by_node.get_mut(&node) {
                        line.open = Some((connection.redis, JoinSet::new()));
                        events.push(Event::Connected(node, Box::new(connection.server)));
                    }
                }
                Message::Watch(layer, what) => {
                    tokio::spawn(watch::run(
                        layer,
                        what,
                        Arc::clone(&settings),
                        instance,
                        inbox.clone(),
                    ));
                }
                Message::Borrow(slot, lend) => {
                    if let Some((node, date)) = driver.route(slot)
                        && let Some(NodeTasks { open: Some((redis, _)), .. }) =
                            tasks_by_node.get(&node)
                    {
                        _ = lend.send((redis.clone(), date));
                    }
                }
            }
        }
        driver.handle(clock.now(), events.drain(..));
        has_trouble.store(driver.has_trouble(), Relaxed);

        while let Some(output) = driver.poll_output() {
            match output {
                Output::Open(node, address, slot) => {
                    let ((nudges, nudged), mut tasks) = (mpsc::unbounded_channel(), JoinSet::new());
                    let keeper = Keeper {
                        node,
                        address,
                        slot,
                        settings: Arc::clone(&settings),
                        inbox: inbox.clone(),
                    };
                    tasks.spawn(keeper.run(nudged));
                    tasks_by_node.insert(node, NodeTasks { _keeper: tasks, nudges, open: None });
                }
                Output::Close(node) => _ = tasks_by_node.remove(&node),
                Output::Check(node) => {
                    _ = tasks_by_node.get(&node).map(|it| it.nudges.send(Nudge::Check))
                }
                Output::Reconnect(node) => {
                    _ = tasks_by_node.get(&node).map(|it| it.nudges.send(Nudge::Reconnect))
                }
                Output::Send(node, batch, pipeline) => {
                    let Some(NodeTasks { open: Some((redis, calls)), .. }) =
                        tasks_by_node.get_mut(&node)
                    else {
                        _ = replied.send(Event::Replies(
                            node,
                            batch,
                            Err("it is not connected".into()),
                        ));
                        continue;
                    };
                    while calls.try_join_next().is_some() {}
                    let (mut redis, replied) = (redis.clone(), replied.clone());
                    // Tasks start in the order they are spawned, so the batches keep theirs.
                    calls.spawn(async move {
                        let replies =
                            redis.send_packed_commands(&pipeline, 0, pipeline.len()).await;
                        _ = replied.send(Event::Replies(
                            node,
                            batch,
                            replies.map_err(|it| it.to_string()),
                        ));
                    });
                }
            }
        }
        // Lets the calls go out, however fast more messages come.
        task::yield_now().await;
        driver.on_sent(clock.now().tick);
        // That has only found which sockets have replies. Unless this task waits now, they stay unread.
        if !messages.is_empty() {
            task::yield_now().await;
        }
    }
    driver.report_undelivered();
}

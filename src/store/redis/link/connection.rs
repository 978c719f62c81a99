//! Keeping one server connected, and saying when it is fit to use.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use redis::{ConnectionAddr, aio::MultiplexedConnection};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};

use super::{Event, Inbox, Message, driver::Server, post};
use crate::store::redis::{RedisSettings, servers::unavailable};

/// Finds a connection that has died while idle, before a request does.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// An IAM token lasts a quarter of an hour.
const CREDENTIALS_LIFE: Duration = Duration::from_secs(5 * 60);

/// Instances that come back together do not spend each other's shares, so a short outage has short pauses.
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(25)..Duration::from_millis(500);

pub(super) struct Connection {
    pub(super) redis: MultiplexedConnection,
    pub(super) server: Server,
    /// Whether the server allows `INFO`, and `TIME` outside a script.
    pub(super) has_info: bool,
    pub(super) has_time: bool,
}

/// What the driver has seen of a connection.
pub(super) enum Nudge {
    /// It is slow.
    Check,
    /// It is of no use.
    Reconnect,
}

pub(super) struct Keeper {
    pub(super) node: usize,
    pub(super) address: ConnectionAddr,
    /// One that the server has.
    pub(super) slot: u16,
    pub(super) settings: Arc<RedisSettings>,
    pub(super) inbox: Inbox,
}

impl Keeper {
    pub(super) async fn run(self, mut nudges: mpsc::UnboundedReceiver<Nudge>) {
        let mut connection = self.connect_at_last().await;
        loop {
            while nudges.try_recv().is_ok() {}
            let (redis, server) = (connection.redis.clone(), connection.server.clone());
            _ = self.inbox.send(Message::Connected(
                self.node,
                Box::new(Connection { redis, server, ..connection }),
            ));
            let since = Instant::now();
            connection = match self.tend(connection, &mut nudges).await {
                Some(replacement) => replacement,
                None => {
                    // A server that connects and then fails every call must not be hammered.
                    sleep(PAUSES.start.saturating_sub(since.elapsed() / 4) * 4).await;
                    self.connect_at_last().await
                }
            };
        }
    }

    /// Returns when the connection has failed, or with another that was made while it was silent.
    async fn tend(
        &self,
        mut connection: Connection,
        nudges: &mut mpsc::UnboundedReceiver<Nudge>,
    ) -> Option<Connection> {
        let (deadline, mut is_suspect, mut authenticated) =
            (self.settings.deadline, false, Instant::now());
        loop {
            let pause = if is_suspect { PAUSES.start } else { HEARTBEAT };
            if let Ok(None | Some(Nudge::Reconnect)) = timeout(pause, nudges.recv()).await {
                return None;
            }
            let start = Instant::now();
            let outcome = {
                let mut check = pin!(connection.check());
                // The old connection is kept meanwhile, since its late replies say what was charged.
                let mut replacement = pin!(async {
                    sleep(deadline.max(HEARTBEAT)).await;
                    self.report(&format!("no answer within {:?}", deadline.max(HEARTBEAT)));
                    self.connect_at_last().await
                });
                let first = poll_fn(|cx| match check.as_mut().poll(cx) {
                    Poll::Pending => replacement.as_mut().poll(cx).map(Err),
                    ready => ready.map(Ok),
                });
                first.await
            };
            match outcome {
                Err(replacement) => return Some(replacement),
                Ok(Err(cause)) => {
                    self.report(&cause);
                    return None;
                }
                Ok(Ok(())) if start.elapsed() > deadline => is_suspect = true,
                Ok(Ok(())) => {
                    is_suspect = false;
                    post(
                        &self.inbox,
                        Event::Healthy(self.node, Box::new(connection.server.clone())),
                    );
                }
            }
            if authenticated.elapsed() >= CREDENTIALS_LIFE {
                authenticated = Instant::now();
                tokio::spawn(super::handshake::authenticate_again(
                    Arc::clone(&self.settings),
                    connection.redis.clone(),
                ));
            }
        }
    }

    async fn connect_at_last(&self) -> Connection {
        let since = Instant::now();
        loop {
            match self.connect().await {
                Ok(connection) => return connection,
                Err(cause) => self.report(&cause),
            }
            sleep((since.elapsed() / 50).clamp(PAUSES.start, PAUSES.end)).await;
        }
    }

    fn report(&self, cause: &str) {
        post(&self.inbox, Event::Unreachable(self.node, unavailable(&self.address, cause)));
    }
}

/// Fails with the cause.
pub(super) async fn within<T>(
    patience: Duration,
    exchange: impl Future<Output = redis::RedisResult<T>>,
) -> Result<T, String> {
    let outcome = timeout(patience, exchange).await;
    outcome
        .map_err(|_| format!("no answer within {patience:?}"))?
        .map_err(|error| error.to_string())
}

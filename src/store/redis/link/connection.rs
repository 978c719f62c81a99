//! Keeping one server connected, and checking that it is fit to use.

use std::{convert::Infallible, sync::Arc, time::Duration};

use redis::{ConnectionAddr, InfoDict, Value, aio::MultiplexedConnection};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};

use super::{CONNECT_TIMEOUT, Inbox, Message};
use crate::{
    error::StoreError,
    store::redis::{
        RedisSettings,
        codec::{Call, FORMAT, Instance, Reply, SCRIPT},
    },
    util::clock::unix_time,
};

/// Finds a connection that has died while idle, before a request does.
const HEARTBEAT: Duration = Duration::from_secs(1);
const FIRST_BACKOFF: Duration = Duration::from_millis(25);
const MAX_BACKOFF: Duration = Duration::from_millis(500);

pub(super) struct Connection {
    pub(super) redis: MultiplexedConnection,
    /// The hash that the server knows the script by.
    pub(super) script: String,
    /// What to add to this machine's date to get the server's.
    pub(super) skew: i64,
    /// The server's `maxmemory-policy`, if it is one that evicts.
    pub(super) eviction_policy: Option<String>,
    /// Dropping it asks for a new connection.
    _lifeline: oneshot::Sender<Infallible>,
}

/// Connects, and again whenever the connection fails or the driver drops it.
pub(super) async fn keep(
    node: usize,
    address: ConnectionAddr,
    settings: Arc<RedisSettings>,
    inbox: Inbox,
) {
    let report = |outcome| _ = inbox.send(Message::Connection { node, outcome });
    let mut backoff = Duration::ZERO;
    loop {
        let (lifeline, mut dropped) = oneshot::channel();
        match connect(&address, &settings, lifeline).await {
            Ok(connection) => {
                let (mut redis, since) = (connection.redis.clone(), Instant::now());
                report(Ok(Box::new(connection)));
                while timeout(HEARTBEAT, &mut dropped).await.is_err() {
                    let ping = redis::cmd("PING");
                    let patience = settings.deadline.max(HEARTBEAT);
                    if let Err(cause) = within(patience, ping.exec_async(&mut redis)).await {
                        report(Err(unavailable(&address, &cause)));
                        break;
                    }
                }
                if since.elapsed() > HEARTBEAT {
                    backoff = Duration::ZERO;
                }
            }
            Err(cause) => report(Err(unavailable(&address, &cause))),
        }
        sleep(backoff).await;
        backoff = (backoff * 2).clamp(FIRST_BACKOFF, MAX_BACKOFF);
    }
}

async fn connect(
    address: &ConnectionAddr,
    settings: &RedisSettings,
    lifeline: oneshot::Sender<Infallible>,
) -> Result<Connection, String> {
    let servers = &settings.servers;
    let (mut redis, info) = within(CONNECT_TIMEOUT, async {
        let mut redis = servers.open(servers.node(address.clone())).await?;
        // Without a password, a command as long as the script only gets the connection closed.
        redis::cmd("PING").exec_async(&mut redis).await?;
        // Some hosts do not allow this, and it only makes for better errors.
        let info = redis::cmd("INFO").query_async::<InfoDict>(&mut redis).await.ok();
        Ok((redis, info))
    })
    .await?;
    let fact = |name| info.as_ref().and_then(|info| info.get::<String>(name));
    let is = |name, value| fact(name).is_some_and(|fact| fact == value);
    if is("role", "slave") {
        return Err("it is a replica".into());
    } else if is("cluster_enabled", "1") && !servers.is_cluster() {
        return Err("it is part of a Cluster; use `RedisStore::cluster`".into());
    } else if fact("sentinel_masters").is_some() {
        return Err("it is a Sentinel; use `RedisStore::sentinel`".into());
    }

    // A Cluster would send this to whichever server has its slot.
    if !servers.is_cluster() {
        let stem = format!("{}:{FORMAT}:", settings.prefix);
        let allowed =
            within(CONNECT_TIMEOUT, redis::cmd("PTTL").arg(&stem).exec_async(&mut redis)).await;
        allowed.map_err(|cause| format!("{cause} (on a key that starts with {stem})"))?;
    }
    let mut load = redis::cmd("SCRIPT");
    let script: String =
        within(CONNECT_TIMEOUT, load.arg("LOAD").arg(SCRIPT).query_async(&mut redis)).await?;

    // A call about no key shows that the script can run, and in time.
    let probe = Call::new(0, Instance::new(0, settings, 0)).finish(&script);
    let reply: Value =
        within(settings.deadline, probe.query_async(&mut redis)).await.map_err(|cause| {
            let is_about_time = cause.contains("script") && !settings.uses_own_clock;
            let hint = "; if this host forbids TIME in scripts, use `RedisStore::instance_clock`";
            cause + if is_about_time { hint } else { "" }
        })?;
    let (_, time) = Reply::open(&reply).map_err(|garbled| StoreError::from(garbled).to_string())?;
    let eviction_policy = fact("maxmemory_policy").filter(|policy| policy != "noeviction");
    Ok(Connection { redis, script, skew: skew(time), eviction_policy, _lifeline: lifeline })
}

pub(super) fn skew(server_time: u64) -> i64 {
    server_time as i64 - unix_time() as i64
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

pub(super) fn unavailable(address: &ConnectionAddr, cause: &str) -> StoreError {
    StoreError::new(format!("Redis at {address} is unavailable: {cause}"))
}

//! Following which server holds which keys.

use std::{
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use redis::{
    ConnectionAddr, ConnectionInfo, ErrorKind, RedisResult, Value, aio::MultiplexedConnection,
};
use tokio::time::sleep;

use super::{
    CONNECT_TIMEOUT, Inbox, Message,
    connection::{unavailable, within},
};
use crate::store::redis::{RedisSettings, servers::Arrangement};

pub(super) const SLOTS: u16 = 16_384;

/// A primary that Sentinel has replaced goes on taking writes, which will be lost, so this is short.
/// A Cluster's servers say when a slot has moved.
const SENTINEL_INTERVAL: Duration = Duration::from_millis(200);
const CLUSTER_INTERVAL: Duration = Duration::from_secs(1);

/// The primary of each range of slots. Outside a Cluster, one server has them all.
pub(super) type Layout = Vec<(RangeInclusive<u16>, ConnectionAddr)>;

/// Reports the layout whenever it changes. `has_trouble` says that a server in it is down.
pub(super) async fn follow(
    settings: Arc<RedisSettings>,
    inbox: Inbox,
    has_trouble: Arc<AtomicBool>,
) {
    let servers = &settings.servers;
    let (mut sources, interval): (Vec<_>, _) = match &servers.arrangement {
        Arrangement::Single => {
            _ = inbox.send(Message::Layout(Ok(everything_at(servers.first().clone()))));
            return;
        }
        Arrangement::Sentinel { sentinels, .. } => (sentinels.clone(), SENTINEL_INTERVAL),
        Arrangement::Cluster { seeds } => {
            (seeds.iter().map(|seed| servers.node(seed.clone())).collect(), CLUSTER_INTERVAL)
        }
    };
    let seeds = sources.len();
    let (mut known, mut connection, mut turn, mut failures) = (None, None, 0, 0);
    loop {
        let source = sources[turn % sources.len()].clone();
        let outcome = within(CONNECT_TIMEOUT, ask(&settings, &source, &mut connection)).await;
        // The source may be cut off from the others, and so be behind.
        if outcome.is_err() || has_trouble.load(Relaxed) {
            (connection, turn) = (None, turn + 1);
        }
        match outcome {
            Ok(layout) if known.as_ref() == Some(&layout) => {}
            Ok(layout) => {
                if servers.is_cluster() {
                    sources.truncate(seeds);
                    for (_, address) in &layout {
                        if sources.iter().all(|source| source.addr() != address) {
                            sources.push(servers.node(address.clone()));
                        }
                    }
                }
                _ = inbox.send(Message::Layout(Ok(known.insert(layout).clone())));
            }
            Err(_) if failures + 1 < sources.len() => {
                failures += 1;
                continue;
            }
            Err(cause) => _ = inbox.send(Message::Layout(Err(unavailable(source.addr(), &cause)))),
        }
        failures = 0;
        sleep(if has_trouble.load(Relaxed) { SENTINEL_INTERVAL } else { interval }).await;
    }
}

async fn ask(
    settings: &RedisSettings,
    source: &ConnectionInfo,
    connection: &mut Option<MultiplexedConnection>,
) -> RedisResult<Layout> {
    let servers = &settings.servers;
    let redis = match connection {
        Some(redis) => redis,
        None => connection.insert(servers.open(source.clone()).await?),
    };
    let lacks = |what| (ErrorKind::Client, what).into();
    if let Arrangement::Sentinel { service, .. } = &servers.arrangement {
        let mut question = redis::cmd("SENTINEL");
        question.arg("GET-MASTER-ADDR-BY-NAME").arg(service);
        let primary: Option<(String, u16)> = question.query_async(redis).await?;
        let (host, port) =
            primary.ok_or_else(|| lacks("this Sentinel has no service of that name"))?;
        return Ok(everything_at(servers.address(&host, port, source.addr())));
    }

    let ranges: Vec<Vec<Value>> = redis::cmd("CLUSTER").arg("SLOTS").query_async(redis).await?;
    let mut layout = Layout::new();
    for range in ranges {
        let (first, last, primary): (u16, u16, Vec<Value>) = leading(range, 3)?;
        let (host, port): (Option<String>, u16) = leading(primary, 2)?;
        layout
            .push((first..=last, servers.address(&host.unwrap_or_default(), port, source.addr())));
    }
    layout.sort_by_key(|(slots, _)| *slots.start());
    if layout.is_empty() { Err(lacks("this Cluster has no slots yet")) } else { Ok(layout) }
}

/// Reads the first `count` of `values`, which later versions of Redis add to.
fn leading<T: redis::FromRedisValue>(mut values: Vec<Value>, count: usize) -> RedisResult<T> {
    values.truncate(count);
    Ok(redis::from_redis_value(Value::Array(values))?)
}

fn everything_at(address: ConnectionAddr) -> Layout {
    vec![(0..=SLOTS - 1, address)]
}

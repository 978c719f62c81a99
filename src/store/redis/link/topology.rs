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

use super::{CONNECT_TIMEOUT, Event, Inbox, post};
use crate::store::redis::{
    RedisSettings,
    link::connection::within,
    servers::{Arrangement, Servers, unavailable},
};

pub(super) const SLOTS: u16 = 16_384;

/// A primary that Sentinel has replaced goes on taking writes, which will be lost, so this is short.
/// A Cluster's servers say when a slot has moved.
const SENTINEL_INTERVAL: Duration = Duration::from_millis(200);
const CLUSTER_INTERVAL: Duration = Duration::from_secs(1);
const FIRST_PATIENCE: Duration = Duration::from_millis(250);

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
            post(&inbox, Event::Layout(Ok(everything_at(servers.first().clone()))));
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
        // One source that is frozen must not hold up the others, so each is first given only a moment.
        let is_hasty = failures < sources.len() && sources.len() > 1;
        let patience = if is_hasty { FIRST_PATIENCE } else { CONNECT_TIMEOUT };
        let outcome = ask(&settings, &source, &mut connection, patience).await;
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
                post(&inbox, Event::Layout(Ok(known.insert(layout).clone())));
            }
            Err(_) if is_hasty || failures + 1 < 2 * sources.len() && sources.len() > 1 => {
                failures += 1;
                continue;
            }
            Err(cause) => post(&inbox, Event::Layout(Err(unavailable(source.addr(), &cause)))),
        }
        failures = 0;
        sleep(if has_trouble.load(Relaxed) { SENTINEL_INTERVAL } else { interval }).await;
    }
}

async fn ask(
    settings: &RedisSettings,
    source: &ConnectionInfo,
    connection: &mut Option<MultiplexedConnection>,
    patience: Duration,
) -> Result<Layout, String> {
    let servers = &settings.servers;
    let redis = match connection {
        Some(redis) => redis,
        None if servers.is_cluster() => {
            connection.insert(servers.open(source.addr().clone(), patience).await?)
        }
        None => {
            connection.insert(within(patience, servers.open_as_given(source.clone(), None)).await?)
        }
    };
    within(patience, read_layout(servers, source.addr(), redis)).await
}

async fn read_layout(
    servers: &Servers,
    source: &ConnectionAddr,
    redis: &mut MultiplexedConnection,
) -> RedisResult<Layout> {
    let lacks = |what| (ErrorKind::Client, what).into();
    if let Arrangement::Sentinel { service, .. } = &servers.arrangement {
        let mut question = redis::cmd("SENTINEL");
        question.arg("GET-MASTER-ADDR-BY-NAME").arg(service);
        let primary: Option<(String, u16)> = question.query_async(redis).await?;
        let primary = primary.and_then(|(host, port)| servers.address(&host, port, source));
        return primary
            .map(everything_at)
            .ok_or_else(|| lacks("this Sentinel has no service of that name"));
    }

    let ranges: Vec<Vec<Value>> = redis::cmd("CLUSTER").arg("SLOTS").query_async(redis).await?;
    let mut layout = Layout::new();
    for range in ranges {
        let (first, last, primary): (u16, u16, Vec<Value>) = leading(range, 3)?;
        let (host, port): (Option<String>, u16) = leading(primary, 2)?;
        let address = servers.address(&host.unwrap_or_default(), port, source);
        layout.extend(address.map(|address| (first..=last, address)));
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

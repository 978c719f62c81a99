//! What each instance keeps up to date in the background: which addresses are locked, and how many
//! instances there are. Neither is needed for an exact count, so an error only leaves them as they were.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    time::Duration,
};

use redis::{Pipeline, aio::MultiplexedConnection};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, sleep_until},
};

use super::{CONNECT_TIMEOUT, Inbox, Message, connection::within, driver::slot_of};
use crate::{
    store::{
        redis::{RedisSettings, codec},
        remote::{RemoteLayer, Watch},
    },
    util::time::{CENTURY, DAY, Micros, SECOND, micros},
};

/// A list is trusted for a quarter of a second, so it is read more often than that.
const LOCKS_INTERVAL: Duration = Duration::from_millis(100);
/// Every instance reads the whole list, so a long one is left to be asked about address by address.
const MAX_LOCKS: usize = 500;

const MAX_INSTANCES: usize = 10_000;
/// After an outage the others take a moment to come back, so the highest of so many counts is believed.
const COUNTS_KEPT: usize = 10;
/// A member of the list of instances that stays, and so shows whether the server has lost its data.
const MARK: &str = "kept";

type Page = (String, Vec<(String, f64)>);

pub(super) async fn run(
    layer: Weak<RemoteLayer>,
    watch: Watch,
    settings: Arc<RedisSettings>,
    instance: u64,
    inbox: Inbox,
) {
    let tag = if watch == Watch::Locks { codec::LOCKS_TAG } else { "instances" };
    let mut counts = VecDeque::new();
    while let Some(layer) = layer.upgrade() {
        let (start, (lend, borrowed)) = (Instant::now(), oneshot::channel());
        _ = inbox.send(Message::Borrow(slot_of(tag), lend));
        let Ok((mut redis, date)) = borrowed.await else {
            sleep(LOCKS_INTERVAL / 4).await;
            continue;
        };
        let key = codec::name_with_tag(&settings.prefix, &layer.name, tag);
        let pause = match watch {
            Watch::Locks => read_locks(&mut redis, &key, &layer, date).await,
            Watch::Instances => {
                count_instances(&mut redis, &key, &layer, (instance, date), &mut counts).await
            }
        };
        drop((layer, redis));
        sleep_until(start + pause.unwrap_or(5 * LOCKS_INTERVAL)).await;
    }
}

/// Each of these two returns how long to wait before the next time.
async fn read_locks(
    redis: &mut MultiplexedConnection,
    key: &str,
    layer: &RemoteLayer,
    date: Micros,
) -> Result<Duration, String> {
    let (asked, mut scan) = (layer.clock.now().tick, redis::cmd("ZSCAN"));
    let scan = scan.arg(key).arg(0).arg("COUNT").arg(2 * MAX_LOCKS).query_async(redis);
    let (cursor, locks): Page = within(CONNECT_TIMEOUT, scan).await?;
    if cursor != "0" || locks.len() > MAX_LOCKS {
        return Ok(20 * LOCKS_INTERVAL);
    }
    // A manual clock's locks do not end by the server's.
    let is_in_force =
        |(_, end): &&(String, f64)| layer.clock.is_manual() || *end as u64 + SECOND > date;
    let addresses =
        locks.iter().filter(is_in_force).filter_map(|(address, _)| address.parse().ok());
    layer.on_locks(asked, addresses.collect());
    Ok(LOCKS_INTERVAL)
}

async fn count_instances(
    redis: &mut MultiplexedConnection,
    key: &str,
    layer: &Arc<RemoteLayer>,
    (instance, date): (u64, Micros),
    counts: &mut VecDeque<u64>,
) -> Result<Duration, String> {
    // A large fleet asks less often, and instances that start together find each other soon.
    let interval =
        Duration::from_millis(counts.iter().max().map_or(0, |count| count * 20).max(1_000));
    let mut questions = Pipeline::new();
    questions.cmd("ZADD").arg(key).arg(2 * CENTURY).arg(MARK);
    questions.cmd("ZADD").arg(key).arg(date + 5 * micros(interval)).arg(instance).ignore();
    questions.cmd("ZREMRANGEBYSCORE").arg(key).arg(0).arg(date).ignore();
    questions.cmd("PEXPIRE").arg(key).arg(DAY / 1_000).ignore();
    questions.cmd("ZSCAN").arg(key).arg(0).arg("COUNT").arg(MAX_INSTANCES);
    let (is_new, (_, members)): (bool, Page) =
        within(CONNECT_TIMEOUT, questions.query_async(redis)).await?;
    if is_new && !counts.is_empty() {
        layer.on_data_lost();
    }
    counts.truncate(COUNTS_KEPT - 1);
    counts.push_front(members.len().saturating_sub(1).min(MAX_INSTANCES) as u64);
    layer.on_instances(counts.iter().copied().max().unwrap_or(1));
    Ok(if counts.len() < 3 { interval / 8 } else { interval })
}

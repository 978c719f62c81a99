//! Finding out what kind of server a new connection is to, and whether it is fit to use.

use std::{sync::Arc, time::Duration};

use redis::{Cmd, InfoDict, Pipeline, Value, aio::MultiplexedConnection, from_redis_value_ref};
use tokio::time::Instant;

use super::{
    CONNECT_TIMEOUT,
    connection::{Connection, Keeper, within},
    driver::{Server, slot_of},
};
use crate::{
    error::StoreError,
    store::redis::{
        RedisSettings,
        codec::{Call, FORMAT, Instance, Program, Reply, SCRIPT},
    },
    util::{clock::unix_time, log, time::micros},
};

/// Each has no effect on a key that is not there, or is undone by the next.
const NEEDED: [&str; 9] = [
    "PTTL",
    "HGET probe",
    "HSET probe 1",
    "HDEL probe",
    "PEXPIRE 1",
    "PERSIST",
    "ZADD XX 0 probe",
    "ZSCAN 0",
    "ZREMRANGEBYSCORE 0 0",
];

impl Keeper {
    /// Fails with the cause, and where there is one, the fix.
    pub(super) async fn connect(&self) -> Result<Connection, String> {
        let (settings, servers) = (&*self.settings, &self.settings.servers);
        let mut redis = servers.open(self.address.clone(), CONNECT_TIMEOUT).await?;
        // Without a password, a command as long as the script only gets the connection closed.
        let start = Instant::now();
        within(CONNECT_TIMEOUT, redis::cmd("PING").exec_async(&mut redis)).await.map_err(advise)?;
        let round_trip = micros(start.elapsed());

        // A Cluster's server answers only for its own slots.
        let tag = (0..)
            .map(|tag: u32| tag.to_string())
            .find(|tag| !servers.is_cluster() || slot_of(tag) == self.slot);
        let stem = format!("{}:{FORMAT}:", settings.prefix);
        let key = |tag: &str| format!("{stem}probe:{{{tag}}}");
        let own_key = key(&tag.unwrap_or_default());
        let mut questions = Pipeline::new();
        questions.cmd("INFO").cmd("TIME").cmd("SCRIPT").arg("LOAD").arg(SCRIPT);
        for line in NEEDED {
            let mut words = line.split(' ');
            questions
                .cmd(words.next().unwrap_or(line))
                .arg(&own_key)
                .arg(words.collect::<Vec<_>>());
        }
        // This is asked with text alone, for the reason given at `has_functions`.
        questions.cmd("EVALSHA").arg("0".repeat(40)).arg(1).arg(&own_key);
        let answers = ask(&mut redis, &questions, CONNECT_TIMEOUT).await?;
        let [info, time, script, needed @ ..] = &answers[..] else {
            return Err("it left out a reply".into());
        };

        // Some hosts do not allow `INFO`, and the store can do without.
        let info = from_redis_value_ref::<InfoDict>(info).ok();
        let fact = |name| info.as_ref().and_then(|info| info.get::<String>(name));
        let is = |name, value| fact(name).is_some_and(|fact| fact == value);
        if is("role", "slave") {
            return Err("it is a replica; give the address of the primary".into());
        } else if fact("sentinel_masters").is_some() {
            return Err("it is a Sentinel; use `RedisStore::sentinel`".into());
        }
        let is_redirected = needed.iter().any(|it| error_code(it) == Some("MOVED"));
        if !servers.is_cluster()
            && (is_redirected || is("cluster_enabled", "1") && has_slots(&mut redis).await?)
        {
            return Err("it is part of a Cluster; use `RedisStore::cluster`".into());
        }
        if let Some(Value::ServerError(error)) =
            needed.iter().find(|it| error_code(it) == Some("NOPERM"))
        {
            return Err(format!(
                "{error} (on a key that starts with {stem}); give the user the ACL in the manual, with this prefix"
            ));
        }
        if let Some(Value::ServerError(error)) = needed.iter().find(|it| is_unknown_command(it)) {
            return Err(format!("{error}; the store needs that command"));
        }
        let script = match script {
            Value::ServerError(error) => return Err(advise(error.to_string())),
            script => from_redis_value_ref::<String>(script).map_err(|error| error.to_string())?,
        };

        let skew = skew_of(time).filter(|_| !settings.uses_own_clock);
        let mut server = Server {
            program: Program { hash: script, is_function: false },
            skew: skew.unwrap_or(0),
            round_trip,
            is_sharded: servers.is_cluster(),
            needs_time: settings.uses_own_clock,
            eviction_policy: eviction_policy(info.as_ref()),
        };
        // A call with no steps shows that the script can run, and in time. Its keys are in two slots.
        let probe = |server: &Server| {
            let date = unix_time().saturating_add_signed(server.skew);
            let mut call = Call::new(Instance::new(0, settings, date, server.needs_time));
            call.key(own_key.clone(), |_| {});
            if !server.is_sharded {
                call.key(key("other"), |_| {});
            }
            call.finish(&server.program)
        };
        loop {
            match &ask_one(&mut redis, probe(&server), settings.deadline).await? {
                Value::ServerError(error) => match error.code() {
                    "CROSSSLOT" if !server.is_sharded => server.is_sharded = true,
                    // The slot is on its way to or from this server.
                    "MOVED" | "ASK" if servers.is_cluster() => break,
                    "NOPERM" if !error.to_string().contains("time") => {
                        return Err(advise(error.to_string()));
                    }
                    _ if !server.needs_time && skew.is_some() => server.needs_time = true,
                    _ if !server.needs_time && error.to_string().contains("script") => {
                        return Err(format!(
                            "{error}; if this host forbids TIME, use `RedisStore::instance_clock`"
                        ));
                    }
                    _ => return Err(error.to_string()),
                },
                reply => {
                    Reply::open(reply).map_err(|garbled| StoreError::from(garbled).to_string())?;
                    break;
                }
            }
        }
        if has_functions(&mut redis, &own_key).await? {
            // Loading fails if another instance has done it, so only a call shows whether it is there.
            server.program.is_function = true;
            let mut questions = Pipeline::new();
            questions.cmd("FUNCTION").arg("LOAD").arg(server.program.library());
            questions.add_command(probe(&server));
            let answers = ask(&mut redis, &questions, CONNECT_TIMEOUT).await?;
            server.program.is_function = answers.last().is_some_and(|it| Reply::open(it).is_ok());
        }
        Ok(Connection {
            redis,
            has_time: server.needs_time && skew.is_some(),
            server,
            has_info: info.is_some(),
        })
    }
}

impl Connection {
    /// Waits for the server to answer, and takes in what may have changed there.
    pub(super) async fn check(&mut self) -> Result<(), String> {
        let mut questions = Pipeline::new();
        questions.cmd("PING");
        if self.has_info {
            questions.cmd("INFO").arg("memory");
        }
        if self.has_time {
            questions.cmd("TIME");
        }
        let answers = ask(&mut self.redis, &questions, Duration::MAX).await?;
        if let Some(Value::ServerError(error)) = answers.first() {
            return Err(error.to_string());
        }
        if let Some(info) =
            answers.get(1).filter(|_| self.has_info).and_then(|it| from_redis_value_ref(it).ok())
        {
            self.server.eviction_policy = eviction_policy(Some(&info));
        }
        if let Some(skew) = answers.last().filter(|_| self.has_time).and_then(skew_of) {
            self.server.skew = skew;
        }
        Ok(())
    }
}

/// Hosts whose passwords expire cut a connection that has not shown a newer one.
pub(super) async fn authenticate_again(
    settings: Arc<RedisSettings>,
    mut redis: MultiplexedConnection,
) {
    let outcome = match settings.servers.fresh_credentials().await {
        Ok(Some(credentials)) => {
            within(CONNECT_TIMEOUT, redis::cmd("AUTH").arg(credentials).exec_async(&mut redis))
                .await
        }
        other => other.map(drop),
    };
    if let Err(cause) = outcome {
        log::emit(
            move || tracing::warn!(target: "tower_quota", "Redis was not given new credentials: {cause}"),
        );
    }
}

/// An endpoint in front of several shards can say that it is a Cluster, and yet keep its slots to itself.
async fn has_slots(redis: &mut MultiplexedConnection) -> Result<bool, String> {
    let slots = ask_one(redis, redis::cmd("CLUSTER").arg("SLOTS").clone(), CONNECT_TIMEOUT).await?;
    Ok(error_code(&slots).is_none())
}

/// This asks with text alone. A server quotes the arguments of a command that it does not know, and the client
/// library drops a connection whose error is not UTF-8.
async fn has_functions(redis: &mut MultiplexedConnection, key: &str) -> Result<bool, String> {
    let question = redis::cmd("FCALL").arg("tower_quota_absent").arg(1).arg(key).clone();
    let answer = ask_one(redis, question, CONNECT_TIMEOUT).await?;
    Ok(matches!(answer, Value::ServerError(error) if Program::is_missing_function(&error)))
}

/// The server's errors are among the answers.
async fn ask(
    redis: &mut MultiplexedConnection,
    questions: &Pipeline,
    patience: Duration,
) -> Result<Vec<Value>, String> {
    within(patience, redis.send_packed_commands(questions, 0, questions.len())).await
}

async fn ask_one(
    redis: &mut MultiplexedConnection,
    question: Cmd,
    patience: Duration,
) -> Result<Value, String> {
    within(patience, redis.send_packed_command(&question)).await
}

fn error_code(answer: &Value) -> Option<&str> {
    if let Value::ServerError(error) = answer { Some(error.code()) } else { None }
}

fn is_unknown_command(answer: &Value) -> bool {
    let Value::ServerError(error) = answer else { return false };
    error.details().is_some_and(|details| details.starts_with("unknown command"))
}

fn advise(cause: String) -> String {
    match () {
        () if cause.contains("NOAUTH") => {
            cause + "; put the password in the URL, as in redis://:password@host"
        }
        () if cause.contains("permissions") => cause + "; give the user the ACL in the manual",
        () => cause,
    }
}

fn skew_of(time: &Value) -> Option<i64> {
    let (seconds, micros): (i64, i64) = from_redis_value_ref(time).ok()?;
    Some(seconds.checked_mul(1_000_000)?.checked_add(micros)? - unix_time() as i64)
}

fn eviction_policy(info: Option<&InfoDict>) -> Option<String> {
    info?.get("maxmemory_policy").filter(|policy| policy != "noeviction")
}

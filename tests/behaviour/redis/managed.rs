//! Stand-ins for managed services: real servers, set up to refuse what those refuse.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use tower_quota::{Cause, Credits, Outage, SlidingWindow, UsageCap};

use super::{
    connecting::{Tls, assert_counts, why_not_ready},
    load::Load,
    server::{cluster_with, free_port},
    *,
};

/// Returns the URL of an endpoint that has no functions, refuses scripts with no key, and hides `TIME`
/// from the others.
fn serverless(server: &Server) -> String {
    let (listener, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.port);
    let url = format!("redis://{}", listener.local_addr().unwrap());
    thread::spawn(move || -> io::Result<()> {
        for client in listener.incoming() {
            let (mut client, mut server) = (client?, TcpStream::connect(("127.0.0.1", port))?);
            let (mut way_back, mut replies) = (client.try_clone()?, server.try_clone()?);
            thread::spawn(move || io::copy(&mut replies, &mut way_back));
            thread::spawn(move || -> io::Result<()> {
                let (mut parser, mut client) = (redis::Parser::new(), Read::by_ref(&mut client));
                while let Ok(mut words) = parser
                    .parse_value(&mut client)
                    .and_then(|it| Ok(redis::from_redis_value::<Vec<Vec<u8>>>(it)?))
                {
                    if words[0] == b"FCALL" || words[0] == b"EVALSHA" && words[2] == b"0" {
                        words[0] = b"REFUSED".into();
                    } else if words[0] == b"SCRIPT" {
                        words[2] = String::from_utf8_lossy(&words[2])
                            .replace("'TIME'", "'FORBIDDEN'")
                            .into();
                    }
                    server.write_all(&redis::Cmd::new().arg(words).get_packed_command())?;
                }
                Ok(())
            });
        }
        Ok(())
    });
    url
}

#[test]
#[ignore = "needs redis-server"]
fn server_that_refuses_keyless_scripts_and_their_reading_the_time() {
    let (_turn, server) = (turn(), Server::start());
    assert_counts(RedisStore::new(serverless(&server)));
    Load::start(RedisStore::new(serverless(&server)).deadline(MINUTE)).balances();
}

#[test]
#[ignore = "needs redis-server"]
fn one_endpoint_in_front_of_shards() {
    let _turn = turn();
    let [server] = cluster_with([String::new()]);
    for denied in ["-cluster", "-info"] {
        server.command(&format!("ACL SETUSER default {denied}"));
        let load = Load::start(RedisStore::new(server.url()).deadline(MINUTE).prefix(denied));
        load.recovers();
        assert_eq!(load.unavailable(), 0);
        load.balances();
    }
}

#[test]
#[ignore = "needs redis-server"]
fn password_that_changes_comes_from_the_callback() {
    let (_turn, server) = (turn(), Server::with("user quota on >first ~* +@all"));
    let password = Arc::new(Mutex::new(Ok("first")));
    let current = Arc::clone(&password);
    let store = connected(patient(&server).on_outage(Outage::RefuseAll).credentials(move || {
        std::future::ready(current.lock().unwrap().map(|it| ("quota".into(), it.into())))
    }));
    let limiter = limiter(store.clone(), None, SlidingWindow::new(2, HOUR));
    assert_eq!(passes(&limiter, "a", 1), 1);

    *password.lock().unwrap() = Err("no token");
    server.command("ACL SETUSER quota resetpass >second");
    server.command("CLIENT KILL USER quota");
    await_log("the `credentials` callback failed: no token");
    *password.lock().unwrap() = Ok("second");
    await_recovery(&store);
    assert_eq!(passes(&limiter, "a", 5), 1);
    assert!(!log().contains("second"));
}

#[test]
#[ignore = "needs redis-server"]
fn tls_cluster_that_announces_addresses_has_a_certificate_for_a_name() {
    let _turn = turn();
    let (tls, port) = (Tls::for_host("localhost"), free_port());
    let settings = "tls-cluster yes\ntls-auth-clients no\ncluster-announce-ip 127.0.0.1";
    let _nodes = cluster_with([format!("tls-port {port}\n{}{settings}", tls.config)]);
    let store = |host| {
        RedisStore::cluster([format!("rediss://{host}:{port}")])
            .root_certificates(tls.authority.clone())
    };
    assert_counts(store("localhost"));
    assert!(why_not_ready(store("127.0.0.1")).contains("a host name in the URL"));
}

#[test]
#[ignore = "needs redis-server"]
fn acl_of_version_0_1_is_enough_and_one_for_another_prefix_or_with_a_gap_is_not() {
    let _turn = turn();
    let acl = "user quota on >x ~tower-quota:* +ping +info +select +script|load +evalsha +time +hget +hset +hdel +pttl \
               +pexpire +persist +zadd +zscan +zremrangebyscore +cluster|slots +asking";
    let nodes = cluster_with([(); 3].map(|()| acl.into()));
    let store =
        || RedisStore::cluster([nodes[0].url().replace("//", "//quota:x@")]).deadline(MINUTE);
    Load::start(store()).balances();
    assert!(why_not_ready(store().prefix("other")).contains("starts with other:1:"));
    nodes[2].command("ACL SETUSER quota -pexpire");
    assert!(why_not_ready(store()).contains("pexpire"));
}

#[test]
#[ignore = "needs redis-server"]
fn command_that_a_host_has_taken_away_is_named() {
    let _turn = turn();
    for command in ["EVALSHA", "SCRIPT", "PEXPIRE"] {
        let server = Server::with(&format!("rename-command {command} \"\""));
        let cause = why_not_ready(RedisStore::new(server.url()));
        assert!(cause.contains("unknown command") && cause.contains(command), "{cause}");
    }
}

#[test]
#[ignore = "needs redis-server"]
fn server_that_may_evict_is_refused_money_unless_that_is_accepted() {
    let (_turn, server) = (turn(), Server::start());
    let early = limiter(connected(patient(&server)), None, UsageCap::daily(9));
    for policy in ["volatile-lru", "allkeys-lru"] {
        server.command(&format!("CONFIG SET maxmemory-policy {policy}"));
        let credits = limiter(patient(&server).on_outage(Outage::AllowAll), None, Credits::new());
        assert_eq!(block_on(credits.check_n("a", 0)).unwrap_err().cause(), Cause::Unavailable);
        let fix = "RedisStore::accept_eviction";
        assert!(block_on(credits.top_up("a", "first", 5)).unwrap_err().to_string().contains(fix));
        assert!(block_on(credits.store().ready()).unwrap_err().to_string().contains(policy));
        await_log(fix);

        let rates = limiter(patient(&server), None, SlidingWindow::new(2, HOUR));
        assert_eq!((block_on(rates.store().ready()), passes(&rates, policy, 5)), (Ok(()), 2));
        let accepted = limiter(patient(&server).accept_eviction(), None, Credits::new());
        assert!(block_on(accepted.top_up("a", policy, 5)).unwrap().is_new);
    }
    eventually("a running instance notices", || block_on(early.store().ready()).is_err());
    server.command("CONFIG SET maxmemory-policy noeviction");
    eventually("it is served again", || passes(&early, "a", 1) == 1);
}

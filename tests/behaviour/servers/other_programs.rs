//! A real cache and real clients in other languages. `PYTHON` names the interpreter that has them.

use std::{
    env, fs,
    net::SocketAddr,
    process::{Child, Command},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{Router, extract::Request, middleware, routing::get};
use tokio::net::TcpStream;
use tonic::transport::{Server, server::TcpIncoming};
use tower_quota::{
    ClientIp, Headers, Key, LockoutLayer, ManualClock, MemoryStore, RateLimitLayer, SlidingWindow,
    TokenBucket, UsageCap,
};

use super::{Caller, Protocol, listen, serve_axum};
use crate::support::*;

/// Runs `script` with the server's address as its argument, and returns what it printed.
async fn python(script: &'static str, server: SocketAddr) -> String {
    let mut command = Command::new(env::var("PYTHON").unwrap_or("python3".into()));
    command.args(["-c", script, &server.to_string()]).env("no_proxy", "*");
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

struct Nginx(Child);

impl Drop for Nginx {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn nginx_cache_serves_nobody_anothers_counts_or_refusal() {
    let cached = |directives| get(async move || ([("cache-control", directives)], "hello"));
    let app = Router::new()
        .route("/public", cached("public, max-age=60"))
        .route("/fresh", cached("max-age=60"))
        .route("/private", cached("private, max-age=60"))
        .layer(limits(&ManualClock::new(), SlidingWindow::new(3, HOUR)).build().unwrap());
    let (upstream, proxy) = (serve_axum(app).await, listen().await.1);

    let folder = tempfile::tempdir().unwrap();
    let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path {it};"));
    let config = format!(
        "daemon off; master_process off; pid pid; events {{}}
        http {{
            access_log off; {} proxy_cache_path cache keys_zone=api:1m;
            server {{
                listen {proxy};
                location / {{
                    proxy_pass http://{upstream}; proxy_cache api; proxy_cache_valid any 1m;
                    add_header x-cache $upstream_cache_status always;
                }}
            }}
        }}",
        paths.concat()
    );
    fs::write(folder.path().join("nginx.conf"), config).unwrap();
    let mut nginx = Command::new("nginx");
    nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path());
    let mut nginx = Nginx(nginx.spawn().unwrap());
    while TcpStream::connect(proxy).await.is_err() {
        assert!(nginx.0.try_wait().unwrap().is_none(), "nginx has stopped");
        tokio::time::sleep(10 * MILLISECOND).await;
    }

    let caller = Caller::new(proxy, Protocol::Http1);
    for (key, path, expected) in [
        ("a", "/private", (200, "MISS", Some(2))),
        ("a", "/fresh", (200, "MISS", None)),
        ("a", "/public", (200, "MISS", None)),
        ("a", "/private", (429, "MISS", Some(0))),
        ("b", "/public", (200, "HIT", None)),
        ("b", "/fresh", (200, "HIT", None)),
        ("b", "/private", (200, "MISS", Some(2))),
    ] {
        let reply = caller.send(keyed(key).to(&format!("GET {path}"))).await;
        let seen = (reply.status, reply.header("x-cache").unwrap(), reply.remaining());
        assert_eq!(seen, expected, "{key} {path}");
    }
}

/// tweepy's host is fixed, so the script turns every request to the test's server.
const TWEEPY: &str = r#"
import sys, requests, tweepy

class ToLoopback(requests.adapters.HTTPAdapter):
    def send(self, request, **_):
        request.url = "http://" + sys.argv[1] + request.path_url
        return super().send(request)

client = tweepy.Client("token", wait_on_rate_limit=True)
client.session.mount("https://", ToLoopback())
print(client.get_tweet(1).data.text)
"#;

#[tokio::test]
#[ignore = "needs tweepy"]
async fn tweepy_waits_out_a_lock() {
    let lockout =
        LockoutLayer::builder(ClientIp::peer()).headers(Headers::hyphenated()).build().unwrap();
    let (locks, calls) = (lockout.locks(), Arc::new(AtomicUsize::new(0)));
    let count = Arc::clone(&calls);
    // The lock starts with the first call, however long Python takes to start.
    let lock_at_first = middleware::map_request(move |request: Request| {
        if count.fetch_add(1, SeqCst) == 0 {
            at_once(locks.set(ip("127.0.0.1"), 2 * SECOND)).unwrap();
        }
        async { request }
    });
    let tweet = r#"{"data":{"id":"1","text":"hello","edit_history_tweet_ids":["1"]}}"#;
    let app = Router::new().route("/2/tweets/1", get(async move || tweet));
    let server = serve_axum(app.layer(lockout).layer(lock_at_first)).await;
    assert_eq!((python(TWEEPY, server).await.trim(), calls.load(SeqCst)), ("hello", 2));
}

const GRPCIO: &str = r#"
import json, sys, grpc

policy = {"maxAttempts": 3, "initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1,
          "retryableStatusCodes": ["RESOURCE_EXHAUSTED"]}
config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]})
channel = grpc.insecure_channel(sys.argv[1], [("grpc.service_config", config)])
for _ in range(3):
    try:
        channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30)
        print("OK")
    except grpc.RpcError as error:
        print(error.code().name, error.details().split(":")[0])
"#;

#[tokio::test]
#[ignore = "needs grpcio"]
async fn grpcio_waits_out_a_short_limit_and_sees_a_cap_at_once() {
    let limits = RateLimitLayer::builder(Key::global())
        .limit(TokenBucket::new(1, SECOND))
        .limit(UsageCap::monthly(2))
        .store(MemoryStore::new());
    let (listener, server) = listen().await;
    let router = Server::builder()
        .layer(limits.build().unwrap())
        .add_service(tonic_health::server::health_reporter().1);
    tokio::spawn(router.serve_with_incoming(TcpIncoming::from(listener)));
    assert_eq!(python(GRPCIO, server).await, "OK\nOK\nRESOURCE_EXHAUSTED USAGE_CAPPED\n");
}

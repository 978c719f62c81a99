//! What depends on a real connection or a real client.

use std::{
    net::SocketAddr,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{
    Router,
    extract::Request,
    http::StatusCode,
    middleware::{self, Next},
    response::IntoResponse,
    routing::{get, post},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Semaphore,
};
use tower_quota::{ClientIp, LockoutLayer, ManualClock, MemoryStore, Store};

use crate::{servers::serve_axum, support::*};

/// Counts the requests that reach the place where it is put.
fn counted(app: Router) -> (Router, Arc<Semaphore>) {
    let arrivals = Arc::new(Semaphore::new(0));
    let count = Arc::clone(&arrivals);
    let layer = middleware::from_fn(move |request: Request, next: Next| {
        count.add_permits(1);
        next.run(request)
    });
    (app.layer(layer), arrivals)
}

async fn await_arrivals(arrivals: &Semaphore, count: u32) {
    arrivals.acquire_many(count).await.unwrap().forget();
}

async fn send_head(server: SocketAddr, headers: &str) -> TcpStream {
    let mut socket = TcpStream::connect(server).await.unwrap();
    let head = format!("POST / HTTP/1.1\r\nhost: test\r\n{headers}\r\n\r\n");
    socket.write_all(head.as_bytes()).await.unwrap();
    socket
}

#[tokio::test(flavor = "multi_thread")]
async fn guesser_who_holds_bodies_back_gets_ten_verdicts_and_is_not_logged_in() {
    for is_login in [true, false] {
        let clock = ManualClock::new();
        let guard = if is_login { lockout(&clock, 10).for_login() } else { lockout(&clock, 10) };
        let login = post(async |password: String| match password.as_str() {
            "right" => StatusCode::OK,
            _ => StatusCode::UNAUTHORIZED,
        });
        let (app, arrivals) =
            counted(Router::new().route("/", login).layer(guard.build().unwrap()));
        let server = serve_axum(app).await;

        let mut sockets = Vec::new();
        for _ in 0..150 {
            sockets.push(send_head(server, "content-length: 5").await);
            await_arrivals(&arrivals, 1).await;
            clock.advance(100 * MILLISECOND);
        }
        let mut statuses = Vec::new();
        for (socket, n) in sockets.iter_mut().zip(0..) {
            // The server may have refused the request and closed.
            _ = socket.write_all(if n == 149 { b"right" } else { b"wrong" }).await;
            let mut line = [0; 12];
            socket.read_exact(&mut line).await.unwrap();
            statuses.push(str::from_utf8(&line[9..]).unwrap().parse::<u16>().unwrap());
        }
        let rest = if is_login { 429 } else { 503 };
        // With Redis, heads can change places on their way to the gate, and the lock refuses any
        // that have not passed it.
        if is_on_redis() {
            statuses.iter_mut().filter(|status| **status == 429).for_each(|status| *status = rest);
            statuses.sort_unstable();
        }
        assert_eq!(statuses, [vec![401; 10], vec![rest; 140]].concat());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn guesser_who_closes_connections_gets_ten_a_second_to_auth() {
    struct Ended(Arc<Semaphore>);

    impl Drop for Ended {
        fn drop(&mut self) {
            self.0.add_permits(1);
        }
    }

    let (clock, ends) = (ManualClock::new(), Arc::new(Semaphore::new(0)));
    let (auth, at_auth) = counted(Router::new().route("/", post(std::future::pending::<()>)));
    let noted = Arc::clone(&ends);
    let note_end = middleware::from_fn(move |request: Request, next: Next| {
        let ended = Ended(Arc::clone(&noted));
        async move { (next.run(request).await, ended).0 }
    });
    let (app, arrivals) = counted(auth.layer(lockout(&clock, 10).build().unwrap()).layer(note_end));
    let server = serve_axum(app).await;
    for round in 0..20 {
        let mut sockets = Vec::new();
        for n in 0..10 {
            sockets.push(send_head(server, &format!("x-api-key: wrong-{round}-{n}")).await);
        }
        await_arrivals(&arrivals, 10).await;
        if round % 10 == 0 {
            await_arrivals(&at_auth, 10).await;
        }
        drop(sockets);
        await_arrivals(&ends, 10).await;
        clock.advance(100 * MILLISECOND);
    }
    assert_eq!(at_auth.available_permits(), 0);
}

#[test]
fn queue_needs_no_timer_from_the_runtime() {
    let layer = LockoutLayer::builder(ClientIp::peer()).auth_time(10 * MILLISECOND);
    let all_are_in = Arc::new(tokio::sync::Barrier::new(11));
    let app = Router::new()
        .route("/", get(async move || _ = all_are_in.wait().await))
        .layer(layer.in_store().build().unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let replies = runtime.block_on(slow_auth::all(&app, (0..11).map(|n| keyed(n.to_string()))));
    assert_eq!(slow_auth::count(&replies, 200), 11);
}

const REFRESHING_CLIENT: &str = r#"
import sys, urllib.error, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
token = "none"
for _ in range(50):
    def call():
        opener.open(urllib.request.Request(sys.argv[1] + "/data", headers={"Authorization": token}))
    try:
        call()
    except urllib.error.HTTPError as error:
        assert error.code == 401, error
        token = opener.open(sys.argv[1] + "/token", data=b"").read().decode()
        call()
"#;

/// Each client makes 50 calls, in well under a minute, and must see them all succeed.
pub(crate) fn run_real_clients(store: impl Fn() -> Store) {
    let basic = |request: Request| async move {
        // These are `alice:secret`, and a list of one branch.
        let refs = "0123456789012345678901234567890123456789\trefs/heads/main\n";
        match request.headers().get("authorization") {
            Some(password) if password == "Basic YWxpY2U6c2VjcmV0" => refs.into_response(),
            _ => (StatusCode::UNAUTHORIZED, [("www-authenticate", "Basic realm=\"a\"")])
                .into_response(),
        }
    };
    // A token lasts for two calls.
    let calls = Arc::new(AtomicUsize::new(0));
    let token = move |calls: &AtomicUsize| format!("Bearer {}", calls.load(SeqCst) / 2);
    let issuer = Arc::clone(&calls);
    let bearer = async move |request: Request| {
        if request.headers()["authorization"] != token(&calls) {
            return StatusCode::UNAUTHORIZED;
        }
        calls.fetch_add(1, SeqCst);
        StatusCode::OK
    };
    let routes = Router::new()
        .route("/repo/info/refs", get(basic))
        .route("/data", get(bearer))
        .route("/token", post(async move || token(&issuer)));

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let clients: [(&str, &[&str], usize); 3] = [
        ("git", &["-c", "credential.helper=", "ls-remote", "http://alice:secret@HOST/repo"], 50),
        ("curl", &["-fsS", "--anyauth", "-u", "alice:secret", "http://HOST/repo/info/refs"], 50),
        ("python3", &["-c", REFRESHING_CLIENT, "http://HOST"], 1),
    ];
    for (program, arguments, runs) in clients {
        let guard = LockoutLayer::builder(ClientIp::peer()).name(program).store(store());
        let server = runtime.block_on(serve_axum(routes.clone().layer(guard.build().unwrap())));
        for _ in 0..runs {
            let arguments = arguments.iter().map(|it| it.replace("HOST", &server.to_string()));
            let run = Command::new(program).args(arguments).env("no_proxy", "*").output().unwrap();
            assert!(run.status.success(), "{program}: {}", String::from_utf8_lossy(&run.stderr));
        }
    }
}

#[test]
#[ignore = "needs git, curl and python3"]
fn real_clients_that_wait_for_a_challenge_or_refresh_a_token_are_never_refused() {
    run_real_clients(|| MemoryStore::new().into());
}

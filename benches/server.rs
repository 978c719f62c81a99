//! A real axum server on loopback, with the whole stack and with no Layers.
//!
//! The server has one thread and the load another, so the server is the one that runs out of time.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use axum::{Json, Router, response::Response, routing::get};
use http::{HeaderName, HeaderValue};
use tower::util::MapResponseLayer;
use tower_quota::{
    ClientIp, Key, LockoutLayer, RateLimitLayer, RequestIdLayer, SlidingWindow, TokenBucket,
};

const HOUR: Duration = Duration::from_hours(1);
const CONNECTIONS: usize = 64;
const KEYS: usize = 10_000;
const ROUNDS: usize = 31;
const ROUND: Duration = Duration::from_millis(150);

fn main() {
    let app = || {
        Router::new()
            .route("/v1/balance", get(async || Json(serde_json::json!({ "balance": 1_250 }))))
    };
    let lockout = || LockoutLayer::builder(ClientIp::peer()).build().unwrap();
    let limits = || {
        let limits = RateLimitLayer::builder(Key::header("x-api-key"))
            .limit(SlidingWindow::new(10_000, HOUR));
        limits.limit(TokenBucket::new(10_000, HOUR / 60)).build().unwrap()
    };
    let servers = [
        ("No Layers", app()),
        (
            "Floor: a Layer that only adds four fixed headers",
            app().layer(MapResponseLayer::new(add_headers)),
        ),
        ("Window and bucket, with headers", app().layer(limits())),
        (
            "The whole stack, in one `layer` call",
            app().layer((RequestIdLayer::new(), lockout(), limits())),
        ),
        (
            "The whole stack, in three",
            app().layer(limits()).layer(lockout()).layer(RequestIdLayer::new()),
        ),
    ];

    let mut loads = servers.map(|(name, app)| (name, Load::on(serve(app)), Vec::new()));
    for _ in 0..ROUNDS {
        loads.iter_mut().for_each(|(_, load, rates)| rates.push(load.run()));
    }
    let median = |mut samples: Vec<f64>| {
        samples.sort_by(f64::total_cmp);
        samples[ROUNDS / 2]
    };
    println!("| Server | Requests a second | Share of the first |\n|---|--:|--:|");
    for (name, _, rates) in &loads {
        let shares =
            rates.iter().zip(&loads[0].2).map(|(rate, bare)| 100.0 * rate / bare).collect();
        println!("| {name} | {:.0} | {:.0}% |", median(rates.clone()), median(shares));
    }
}

/// As many bytes as the stack adds.
fn add_headers(mut response: Response) -> Response {
    for (name, value) in const {
        [
            (HeaderName::from_static("x-ratelimit-limit"), HeaderValue::from_static("10000")),
            (HeaderName::from_static("x-ratelimit-remaining"), HeaderValue::from_static("9999")),
            (HeaderName::from_static("x-ratelimit-reset"), HeaderValue::from_static("1767225600")),
            (
                HeaderName::from_static("x-request-id"),
                HeaderValue::from_static("67e55044-10b1-426f-9247-bb680e5fe0c8"),
            ),
        ]
    } {
        response.headers_mut().insert(name, value);
    }
    response
}

fn serve(app: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    thread::spawn(move || {
        runtime.block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
        })
    });
    address
}

/// One request in flight on each connection, as wrk has.
struct Load {
    connections: Vec<TcpStream>,
    requests: Vec<String>,
    sent: usize,
}

impl Load {
    fn on(server: SocketAddr) -> Self {
        let request = |key| {
            format!(
                "GET /v1/balance HTTP/1.1\r\nhost: api\r\nuser-agent: sdk/1.0\r\naccept: */*\r\nx-api-key: {key:040}\r\n\r\n"
            )
        };
        let connections = (0..CONNECTIONS).map(|_| TcpStream::connect(server).unwrap()).collect();
        Self { connections, requests: (0..KEYS).map(request).collect(), sent: 0 }
    }

    /// Requests a second.
    fn run(&mut self) -> f64 {
        let (start, sent_before) = (Instant::now(), self.sent);
        (0..CONNECTIONS).for_each(|connection| self.send(connection));
        while start.elapsed() < ROUND {
            for connection in 0..CONNECTIONS {
                self.receive(connection);
                self.send(connection);
            }
        }
        (0..CONNECTIONS).for_each(|connection| self.receive(connection));
        (self.sent - sent_before) as f64 / start.elapsed().as_secs_f64()
    }

    fn send(&mut self, connection: usize) {
        self.sent += 1;
        self.connections[connection]
            .write_all(self.requests[self.sent * 7_919 % KEYS].as_bytes())
            .unwrap();
    }

    fn receive(&mut self, connection: usize) {
        let (mut response, mut length) = ([0; 1_024], 0);
        while !response[..length].ends_with(b"1250}") {
            let read = self.connections[connection].read(&mut response[length..]).unwrap();
            length += read;
            assert!(read > 0 && response.starts_with(b"HTTP/1.1 200"));
        }
    }
}

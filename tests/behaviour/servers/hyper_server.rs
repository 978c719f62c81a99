//! Plain hyper, over both protocols.

#[expect(dead_code, reason = "its `main`")]
#[path = "../../../examples/hyper_server.rs"]
mod example;

use super::{Caller, PROTOCOLS, listen};
use crate::support::*;

#[tokio::test]
async fn hyper_limits_and_locks_out() {
    for protocol in PROTOCOLS {
        let (listener, server) = listen().await;
        tokio::spawn(example::serve(listener));
        let send = async |request| Caller::new(server, protocol).send(request).await;

        for remaining in (0..5).rev() {
            let reply = send(keyed("demo-a")).await;
            assert_eq!(
                (reply.remaining(), reply.number("content-length")),
                (Some(remaining), Some(6))
            );
            assert_eq!(reply.body, "hello\n");
        }
        let refused = send(keyed("demo-a")).await;
        assert_eq!(refused.json()["request_id"], refused.header("x-request-id").unwrap());
        let head = send(keyed("demo-a").to("HEAD /")).await;
        assert_eq!((head.status, head.body.len()), (429, 0));
        assert_eq!(head.number("content-length"), refused.number("content-length"));

        assert_eq!(send(keyed(b"demo-\xff\xfe")).await.remaining(), Some(4));
        assert_eq!(send(keyed("demo-b").header("x-api-key", "demo-c")).await.status, 400);
        for _ in 0..10 {
            assert_eq!(send(keyed("guess")).await.status, 401);
        }
        assert_eq!(send(keyed("demo-b")).await.status, 429);
    }
}

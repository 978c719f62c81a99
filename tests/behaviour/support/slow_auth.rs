//! An API that takes its time, on Tokio's paused clock.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use http::Response;
use http_body::Body;
use http_body_util::Full;
use tower::{Service, ServiceExt, util::BoxCloneSyncService};

use super::{Api, Reply, Req};

pub(crate) type Slow = BoxCloneSyncService<Req, Response<Full<Bytes>>, Infallible>;

/// Counts each request as it arrives, and answers after `delay`. `/public` takes no time.
pub(crate) fn slow(api: &Api, delay: Duration) -> Slow {
    let api = api.clone();
    Slow::new(tower::service_fn(move |request: Req| {
        let response = api.answer(&request);
        async move {
            if request.uri().path() != "/public" {
                tokio::time::sleep(delay).await;
            }
            Ok(response)
        }
    }))
}

pub(crate) fn spawn<S, B>(service: &S, request: Req) -> tokio::task::JoinHandle<Reply>
where
    S: Service<Req, Response = Response<B>, Error: std::fmt::Debug, Future: Send>
        + Clone
        + Send
        + 'static,
    B: Body<Data: Send, Error: std::fmt::Debug> + Send,
{
    let response = service.clone().oneshot(request);
    tokio::spawn(async move {
        let response = response.await.unwrap();
        Reply::read(response).await
    })
}

/// Sends all of `requests` at once.
pub(crate) async fn all<S, B>(service: &S, requests: impl Iterator<Item = Req>) -> Vec<Reply>
where
    S: Service<Req, Response = Response<B>, Error: std::fmt::Debug, Future: Send>
        + Clone
        + Send
        + 'static,
    B: Body<Data: Send, Error: std::fmt::Debug> + Send,
{
    join_all(requests.map(|request| spawn(service, request)))
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

pub(crate) fn count(replies: &[Reply], status: u16) -> usize {
    replies.iter().filter(|reply| reply.status == status).count()
}

/// Returns once every task is waiting: only then does a paused clock move.
pub(crate) async fn settle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

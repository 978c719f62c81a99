//! A [`PoliteLayer`] as reqwest's middleware.

use std::convert::Infallible;

use http::Extensions;
use reqwest::{Request, Response, ResponseBuilderExt, Url};
use reqwest_middleware::{Middleware, Next, Result};

use super::{Body, PoliteLayer, call::Call};
use crate::key::RequestHead;

#[async_trait::async_trait]
impl Middleware for PoliteLayer {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let config = &*self.config;
        let mut call = Call::new(config, RequestHead::of(&head_of(&request, extensions)));
        let mut always_ready = tower::service_fn(async |()| Ok::<_, Infallible>(()));
        loop {
            let spare = call.may_retry().then(|| request.try_clone()).flatten();
            let Ok(()) = call.await_turn(config, &mut always_ready).await;
            let response = next.clone().run(request, extensions).await?;
            if !Call::heeds(response.status()) {
                return Ok(response);
            }
            // A POST that was redirected may have been carried out, whatever the next page answers.
            let url = response.url().clone();
            let spare = spare.filter(|spare| call.is_idempotent || is_same_page(spare.url(), &url));
            let mut response = http::Response::from(response).map(Body::new);
            let (Some(least), Some(spare)) = (call.heed(config, &mut response).await, spare) else {
                return Ok(with_url(response, url));
            };
            call.back_off(config, response, least).await;
            request = spare;
        }
    }
}

/// A URL that is no URI makes reqwest fail the call, so any will do for it.
fn head_of(request: &Request, extensions: &Extensions) -> http::Request<()> {
    let mut head = http::Request::new(());
    *head.method_mut() = request.method().clone();
    *head.uri_mut() = request.url().as_str().parse().unwrap_or_default();
    *head.headers_mut() = request.headers().clone();
    *head.extensions_mut() = extensions.clone();
    head
}

fn is_same_page(asked: &Url, answered: &Url) -> bool {
    (asked.origin(), asked.path(), asked.query())
        == (answered.origin(), answered.path(), answered.query())
}

/// reqwest drops the URL when it converts a response, and takes it back only as a private extension.
fn with_url(mut response: http::Response<Body<reqwest::Body>>, url: Url) -> Response {
    let carrier = http::Response::builder().url(url).body(()).expect("only an extension is set");
    response.extensions_mut().extend(carrier.into_parts().0.extensions);
    response.map(reqwest::Body::wrap).into()
}

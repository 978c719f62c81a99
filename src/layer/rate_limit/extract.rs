//! How axum's handlers take what the Layer has left in a request.

use std::convert::Infallible;

use axum::extract::FromRequestParts;
use http::request::Parts;

use crate::limiter::Meter;

impl<S: Sync> FromRequestParts<S> for Meter {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self::of(&parts.extensions))
    }
}

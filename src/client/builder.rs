//! A polite client's settings.

use std::{fmt, sync::Arc, time::Duration};

use http::{HeaderName, header::AUTHORIZATION};

use super::{Config, Pace, Pauses, PoliteLayer, pauses::ReadEndpoint};
use crate::{
    error::{BuildError, MAX_PERIOD},
    key::RequestHead,
};

/// Builds a [`PoliteLayer`].
#[must_use]
pub struct PoliteBuilder {
    retries: u32,
    max_wait: Duration,
    pace: Option<(u64, Duration)>,
    credential_headers: Vec<String>,
    endpoint: Option<ReadEndpoint>,
}

impl PoliteBuilder {
    pub(super) fn new() -> Self {
        Self {
            retries: 5,
            max_wait: Duration::from_mins(1),
            pace: None,
            credential_headers: Vec::new(),
            endpoint: None,
        }
    }

    /// Sets how often a request may be sent again. The default is 5.
    pub fn retries(self, retries: u32) -> Self {
        Self { retries, ..self }
    }

    /// Sets the longest that a call waits before a retry. If it would have to wait longer, it
    /// returns the response instead. The default is a minute. More than a year counts as a year.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    /// Spaces all calls evenly, retries too, so that `count` go in each `period`. They go in the
    /// order that they came.
    pub fn pace(self, count: u64, period: Duration) -> Self {
        Self { pace: Some((count, period)), ..self }
    }

    /// Names a header that holds a credential, besides `Authorization` and `x-api-key`, so that one
    /// credential's 429 does not pause another's calls.
    pub fn credential_header(mut self, name: impl Into<String>) -> Self {
        self.credential_headers.push(name.into());
        self
    }

    /// Says which endpoint a request is for, so that a 429 for `/users/1` can pause `/users/2`.
    /// The default is the method and the path. Hosts are always apart.
    pub fn endpoint_by(
        self,
        endpoint: impl Fn(RequestHead<'_>) -> String + Send + Sync + 'static,
    ) -> Self {
        Self { endpoint: Some(Box::new(endpoint)), ..self }
    }

    /// Checks the settings and makes the Layer and its state.
    ///
    /// # Errors
    ///
    /// Fails if a setting is out of bounds or at odds with another. The error names the setting.
    pub fn build(self) -> Result<PoliteLayer, BuildError> {
        let mut credential_headers = vec![AUTHORIZATION, HeaderName::from_static("x-api-key")];
        for name in self.credential_headers {
            let invalid =
                |_| BuildError::new("credential_header", format!("{name:?} is not a header name"));
            credential_headers.push(name.parse().map_err(invalid)?);
        }
        let config = Config {
            retries: self.retries,
            max_wait: self.max_wait.min(Duration::from_micros(MAX_PERIOD)),
            pace: self.pace.map(|(count, period)| Pace::new(count, period)).transpose()?,
            pauses: Pauses::new(credential_headers, self.endpoint),
        };
        Ok(PoliteLayer { config: Arc::new(config) })
    }
}

impl fmt::Debug for PoliteBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoliteBuilder")
            .field("retries", &self.retries)
            .field("max_wait", &self.max_wait)
            .field("pace", &self.pace)
            .finish_non_exhaustive()
    }
}

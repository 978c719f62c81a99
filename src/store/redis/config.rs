//! A Redis store's settings.

use std::{fmt, sync::Arc, time::Duration};

use redis::{ClientTlsConfig, TlsCertificates};

use super::{
    Memory, Redis,
    servers::{Credentials, Servers, Urls},
};
use crate::{
    error::{BuildError, checked_name, checked_period},
    store::{MemoryStore, Outage},
    util::{digest::Digester, time::SECOND},
};

const MAX_INSTANCES: u32 = 10_000;

/// A store in Redis or Valkey, which gives all instances one count.
///
/// It decides as memory does, on the server's clock, with one round trip for each Layer. It
/// connects in the background and by itself after any failure; meanwhile requests get the
/// [`Outage`] mode's answer. Each Layer that uses the store needs a name.
///
/// ```no_run
/// use std::time::Duration;
/// use tower_quota::{Key, RateLimitLayer, RedisStore, SlidingWindow};
///
/// let limits = RateLimitLayer::builder(Key::bearer())
///     .limit(SlidingWindow::new(10_000, Duration::from_hours(1)))
///     .name("api")
///     .store(RedisStore::new("redis://127.0.0.1:6379"))
///     .build()?;
/// # Ok::<(), tower_quota::BuildError>(())
/// ```
///
/// Before you keep money in it, read [what the server needs](crate::guide::redis#setting-up-the-server) and
/// [what happens in an outage](crate::guide::redis#outages).
#[derive(Clone)]
#[must_use]
pub struct RedisStore {
    urls: Urls,
    certificates: TlsCertificates,
    credentials: Option<Credentials>,
    prefix: String,
    deadline: Duration,
    outage: Outage,
    instances: u32,
    lease: Duration,
    uses_own_clock: bool,
    accepts_eviction: bool,
    bounds: MemoryStore,
}

/// The settings once they are checked.
pub(super) struct RedisSettings {
    pub(super) servers: Servers,
    pub(super) prefix: String,
    pub(super) deadline: Duration,
    pub(super) outage: Outage,
    pub(super) instances: u64,
    pub(super) lease: Duration,
    pub(super) uses_own_clock: bool,
    pub(super) accepts_eviction: bool,
}

impl RedisStore {
    /// One server, at `redis://[user][:password@]host[:port][/database]`. With `rediss://` the
    /// connection has TLS, and `unix:///path` is a socket.
    pub fn new(url: impl Into<String>) -> Self {
        Self::at(Urls::Single(url.into()))
    }

    /// Whichever server the Sentinels at `sentinels` name as primary. `primary` is a URL with the
    /// service's name as its host, such as `redis://:password@mymaster`.
    pub fn sentinel(
        sentinels: impl IntoIterator<Item = impl Into<String>>,
        primary: impl Into<String>,
    ) -> Self {
        let sentinels = sentinels.into_iter().map(Into::into).collect();
        Self::at(Urls::Sentinel { sentinels, primary: primary.into() })
    }

    /// A Cluster, found through any of `nodes`. The first URL's scheme and password hold for all.
    pub fn cluster(nodes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::at(Urls::Cluster(nodes.into_iter().map(Into::into).collect()))
    }

    fn at(urls: Urls) -> Self {
        Self {
            urls,
            certificates: TlsCertificates { client_tls: None, root_cert: None },
            prefix: "tower-quota".into(),
            deadline: Duration::from_millis(100),
            outage: Outage::default(),
            instances: 1,
            lease: Duration::from_secs(10),
            uses_own_clock: false,
            accepts_eviction: false,
            credentials: None,
            bounds: MemoryStore::new(),
        }
    }

    /// Starts every key's name with `prefix`, of ASCII letters, digits and `-_.:`.
    /// The default is `tower-quota`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Sets how long Redis may say nothing before it is taken to be out. The default is 100 ms. From then
    /// on nothing waits for it until it is quick again.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Chooses what requests get when Redis does not answer.
    pub fn on_outage(self, outage: Outage) -> Self {
        Self { outage, ..self }
    }

    /// Says how many instances there are at least, to share what is left of each limit in an outage.
    ///
    /// The store counts them by itself, so this matters only if it starts during an outage.
    pub fn instances(self, instances: u32) -> Self {
        Self { instances, ..self }
    }

    /// Sets how long a dead instance's slots and reservations stay taken, from 1 second up. The default
    /// is 10 seconds. A live instance renews them for as long as their requests last.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// Goes by each instance's clock and not the server's, for hosts that forbid `TIME` altogether.
    /// Limits are then only as exact as the instances' clocks agree.
    pub fn instance_clock(self) -> Self {
        Self { uses_own_clock: true, ..self }
    }

    /// Keeps caps and credits on a server whose `maxmemory-policy` may erase them when it is full.
    /// Without this they are refused there.
    pub fn accept_eviction(self) -> Self {
        Self { accepts_eviction: true, ..self }
    }

    /// Gets the user name and password from `fetch`, for those that expire, such as IAM tokens.
    ///
    /// It is called on the store's own Tokio runtime for each new connection, and again every five
    /// minutes. Its error is logged, so that must hold no secret. Sentinels keep their own URLs' passwords.
    ///
    /// ```no_run
    /// # async fn make_token() -> std::io::Result<String> { Ok(String::new()) }
    /// let store = tower_quota::RedisStore::new("rediss://cache.example.com")
    ///     .credentials(|| async { make_token().await.map(|token| ("quota".into(), token)) });
    /// ```
    pub fn credentials<F, E: fmt::Display>(
        self,
        fetch: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(String, String), E>> + Send + 'static,
    {
        let credentials: Credentials = Arc::new(move || {
            let fetched = fetch();
            Box::pin(async { fetched.await.map_err(|error| error.to_string()) })
        });
        Self { credentials: Some(credentials), ..self }
    }

    /// Trusts the certificate authorities in `pem`, in place of the system's.
    pub fn root_certificates(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.certificates.root_cert = Some(pem.into());
        self
    }

    /// Presents a certificate chain to servers that ask for one. It and its key are PEM.
    pub fn client_certificate(
        mut self,
        chain: impl Into<Vec<u8>>,
        key: impl Into<Vec<u8>>,
    ) -> Self {
        let identity = ClientTlsConfig { client_cert: chain.into(), client_key: key.into() };
        self.certificates.client_tls = Some(identity);
        self
    }

    /// Sets the bounds of the memory that counts during an outage.
    pub fn memory(self, bounds: MemoryStore) -> Self {
        Self { bounds, ..self }
    }

    pub(in crate::store) fn into_parts(self) -> (Arc<Memory>, Digester, Result<Redis, BuildError>) {
        let local = Arc::new(Memory::new(self.bounds, "redis"));
        let redis = self.checked().and_then(|settings| Redis::start(settings, Arc::clone(&local)));
        // Instances must agree on digests before they can reach Redis, so the salt is no secret.
        (local, Digester::Stable { salt: *b"tq-redis" }, redis)
    }

    pub(super) fn checked(self) -> Result<RedisSettings, BuildError> {
        for part in self.prefix.split(':') {
            checked_name("RedisStore::prefix", part.into())?;
        }
        checked_period("RedisStore::deadline", self.deadline)?;
        if checked_period("RedisStore::lease", self.lease)? < SECOND {
            return Err(BuildError::new("RedisStore::lease", "it must be at least 1 second"));
        }
        if !(1..=MAX_INSTANCES).contains(&self.instances) {
            let problem = format!("{} is not from 1 to {MAX_INSTANCES}", self.instances);
            return Err(BuildError::new("RedisStore::instances", problem));
        }
        Ok(RedisSettings {
            servers: Servers::new(self.urls, self.certificates, self.credentials)?,
            prefix: self.prefix,
            deadline: self.deadline,
            outage: self.outage,
            instances: self.instances.into(),
            lease: self.lease,
            uses_own_clock: self.uses_own_clock,
            accepts_eviction: self.accepts_eviction,
        })
    }
}

/// The URLs are left out, since they hold passwords.
impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("prefix", &self.prefix)
            .field("deadline", &self.deadline)
            .field("outage", &self.outage)
            .finish_non_exhaustive()
    }
}

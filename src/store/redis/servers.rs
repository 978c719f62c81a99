//! Where the servers are, and opening a connection to one.

use std::{
    net::{IpAddr, SocketAddr},
    pin::Pin,
    sync::Arc,
    time::Duration,
};

use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisFuture,
    RedisResult, TlsCertificates,
    aio::MultiplexedConnection,
    io::{AsyncDNSResolver, tcp::TcpSettings},
};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use tokio::time::timeout;

use crate::error::{BuildError, StoreError};

/// The user's way to a user name and a password that are good now.
pub(super) type Credentials = Arc<
    dyn Fn() -> Pin<Box<dyn Future<Output = Result<(String, String), String>> + Send>>
        + Send
        + Sync,
>;

const CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) enum Urls {
    Single(String),
    Sentinel { sentinels: Vec<String>, primary: String },
    Cluster(Vec<String>),
}

pub(super) struct Servers {
    pub(super) arrangement: Arrangement,
    /// The settings of every server that holds data, and the address of one.
    template: ConnectionInfo,
    certificates: TlsCertificates,
    credentials: Option<Credentials>,
}

pub(super) enum Arrangement {
    Single,
    Sentinel { sentinels: Vec<ConnectionInfo>, service: String },
    Cluster { seeds: Vec<ConnectionAddr> },
}

impl Servers {
    pub(super) fn new(
        urls: Urls,
        certificates: TlsCertificates,
        credentials: Option<Credentials>,
    ) -> Result<Self, BuildError> {
        let parse = |url: &String| parse(url, &certificates);
        let parse_all = |urls: &[String]| match urls {
            [] => Err(invalid_url("the list of URLs is empty")),
            _ => urls.iter().map(parse).collect::<Result<Vec<_>, _>>(),
        };
        let (template, arrangement) = match urls {
            Urls::Single(url) => (parse(&url)?, Arrangement::Single),
            Urls::Sentinel { sentinels, primary } => {
                let (sentinels, primary) = (parse_all(&sentinels)?, parse(&primary)?);
                let service = host_of(primary.addr()).to_owned();
                (primary, Arrangement::Sentinel { sentinels, service })
            }
            Urls::Cluster(urls) => {
                let mut nodes = parse_all(&urls)?;
                let seeds = nodes.iter().map(|node| node.addr().clone()).collect();
                (nodes.swap_remove(0), Arrangement::Cluster { seeds })
            }
        };
        let has_certificates =
            certificates.root_cert.is_some() || certificates.client_tls.is_some();
        if has_certificates && !has_tls(template.addr()) {
            return Err(invalid_url(
                "there are certificates, but it does not start with rediss://",
            ));
        }
        let has_pem = |pem: &Vec<u8>| CertificateDer::pem_slice_iter(pem).next().is_some();
        if !certificates.root_cert.iter().all(has_pem) {
            return Err(BuildError::new(
                "RedisStore::root_certificates",
                "it has no PEM certificate",
            ));
        }
        Ok(Self { arrangement, template, certificates, credentials })
    }

    pub(super) fn is_cluster(&self) -> bool {
        matches!(self.arrangement, Arrangement::Cluster { .. })
    }

    pub(super) fn has_sentinel(&self) -> bool {
        matches!(self.arrangement, Arrangement::Sentinel { .. })
    }

    pub(super) fn first(&self) -> &ConnectionAddr {
        self.template.addr()
    }

    /// Returns the address that the server at `source` has given. It may leave out a host that is its
    /// own, and gives `?` for one that it does not know.
    pub(super) fn address(
        &self,
        host: &str,
        port: u16,
        source: &ConnectionAddr,
    ) -> Option<ConnectionAddr> {
        (host != "?")
            .then(|| self.with_host(if host.is_empty() { host_of(source) } else { host }, port))
    }

    fn with_host(&self, host: &str, port: u16) -> ConnectionAddr {
        match self.template.addr().clone() {
            ConnectionAddr::TcpTls { insecure, tls_params, .. } => {
                ConnectionAddr::TcpTls { host: host.into(), port, insecure, tls_params }
            }
            _ => ConnectionAddr::Tcp(host.into(), port),
        }
    }

    pub(super) fn node(&self, address: ConnectionAddr) -> ConnectionInfo {
        self.template.clone().set_addr(address)
    }

    /// Connects to a server that holds data. Fails with the cause, and where there is one, the fix.
    pub(super) async fn open(
        &self,
        address: ConnectionAddr,
        patience: Duration,
    ) -> Result<MultiplexedConnection, String> {
        let mut server = self.node(address.clone());
        if let Some((user, password)) = self.fresh_credentials().await? {
            let settings =
                server.redis_settings().clone().set_username(user).set_password(password);
            server = server.set_redis_settings(settings);
        }
        let opened = timeout(patience, async {
            let outcome = self.open_as_given(server.clone(), None).await;
            // A Cluster can announce addresses, and have a certificate only for the name that it was found by.
            if let (Err(error), ConnectionAddr::TcpTls { host, port, .. }) = (&outcome, &address)
                && let (true, Ok(ip)) =
                    (self.is_cluster() && error.to_string().contains("certificate"), host.parse())
            {
                let named = server.set_addr(self.with_host(host_of(self.first()), *port));
                return self.open_as_given(named, Some(ip)).await;
            }
            outcome
        });
        opened.await.map_err(|_| format!("no answer within {patience:?}"))?.map_err(|error| {
            let cause = error.to_string();
            let fix = match () {
                () if cause.contains("WRONGPASS") => "; check the user and password, and if they expire, use `RedisStore::credentials`",
                () if cause.contains("UnknownIssuer") => "; give its authority with `RedisStore::root_certificates`",
                () if cause.contains("not valid for name") => "; use a host name in the URL that the certificate has",
                () if error.is_connection_refusal() => "; check the host and port in the URL",
                () => "",
            };
            cause.trim_end_matches('.').to_owned() + fix
        })
    }

    /// Opens a plain connection with no timeouts, at `ip` if there is one. The crate's managed ones resend
    /// commands, or keep to a server that has gone silent or is no longer the primary.
    pub(super) async fn open_as_given(
        &self,
        server: ConnectionInfo,
        ip: Option<IpAddr>,
    ) -> RedisResult<MultiplexedConnection> {
        let mut config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        if let Some(ip) = ip {
            config = config.set_dns_resolver(KnownAddress(ip));
        }
        client(server, &self.certificates)?
            .get_multiplexed_async_connection_with_config(&config)
            .await
    }

    /// Returns `None` if the URL has all that there is.
    pub(super) async fn fresh_credentials(&self) -> Result<Option<(String, String)>, String> {
        let Some(credentials) = self.credentials.clone() else { return Ok(None) };
        // It is a task of its own, so that its panic ends nothing else.
        let task = tokio::spawn(async move { timeout(CREDENTIALS_TIMEOUT, credentials()).await });
        let outcome = match task.await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(format!("no answer within {CREDENTIALS_TIMEOUT:?}")),
            Err(_) => Err("it panicked".into()),
        };
        outcome.map(Some).map_err(|cause| format!("the `credentials` callback failed: {cause}"))
    }
}

/// Resolves any name to one address.
struct KnownAddress(IpAddr);

impl AsyncDNSResolver for KnownAddress {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(std::iter::once(SocketAddr::new(self.0, port))) as _) })
    }
}

pub(super) fn unavailable(address: &ConnectionAddr, cause: &str) -> StoreError {
    StoreError::new(format!("Redis at {address} is unavailable: {cause}"))
}

/// No error quotes the URL, since it may hold a password.
fn parse(url: &str, certificates: &TlsCertificates) -> Result<ConnectionInfo, BuildError> {
    let unreadable = |problem: &str| {
        invalid_url(format!(
            "{problem}; it should be like redis://:password@host:6379/0, with any `/?#@%` in the \
             password percent-encoded"
        ))
    };
    let server = url
        .into_connection_info()
        .map_err(|error| unreadable(&error.to_string().replace(" - InvalidClientConfig", "")))?;
    // Part of such a password would be taken for the host, and be logged.
    if url.split_once('?').is_some_and(|(_, query)| query.contains('@')) {
        return Err(unreadable("it has `?` before `@`"));
    }
    if has_tls(server.addr()) && rustls::crypto::CryptoProvider::get_default().is_none() {
        return Err(invalid_url(
            "TLS needs a crypto provider; add the rustls crate, and first call \
             `rustls::crypto::aws_lc_rs::default_provider().install_default()`",
        ));
    }
    client(server.clone(), certificates)
        .map_err(|error| BuildError::new("RedisStore certificate", error.to_string()))?;
    Ok(server.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
}

fn client(server: ConnectionInfo, certificates: &TlsCertificates) -> RedisResult<Client> {
    if has_tls(server.addr()) {
        Client::build_with_tls(server, certificates.clone())
    } else {
        Client::open(server)
    }
}

fn invalid_url(problem: impl Into<String>) -> BuildError {
    BuildError::new("Redis URL", problem)
}

fn has_tls(address: &ConnectionAddr) -> bool {
    matches!(address, ConnectionAddr::TcpTls { .. })
}

fn host_of(address: &ConnectionAddr) -> &str {
    match address {
        ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. } => host,
        _ => "",
    }
}

//! Where the servers are, and opening a connection to one.

use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisResult,
    TlsCertificates, aio::MultiplexedConnection, io::tcp::TcpSettings,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use crate::error::BuildError;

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
}

pub(super) enum Arrangement {
    Single,
    Sentinel { sentinels: Vec<ConnectionInfo>, service: String },
    Cluster { seeds: Vec<ConnectionAddr> },
}

impl Servers {
    pub(super) fn new(urls: Urls, certificates: TlsCertificates) -> Result<Self, BuildError> {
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
        Ok(Self { arrangement, template, certificates })
    }

    pub(super) fn is_cluster(&self) -> bool {
        matches!(self.arrangement, Arrangement::Cluster { .. })
    }

    pub(super) fn first(&self) -> &ConnectionAddr {
        self.template.addr()
    }

    /// The address that the server at `source` has given. It may leave out a host that is its own.
    pub(super) fn address(&self, host: &str, port: u16, source: &ConnectionAddr) -> ConnectionAddr {
        let host = if matches!(host, "" | "?") { host_of(source) } else { host }.to_owned();
        match self.template.addr().clone() {
            ConnectionAddr::TcpTls { insecure, tls_params, .. } => {
                ConnectionAddr::TcpTls { host, port, insecure, tls_params }
            }
            _ => ConnectionAddr::Tcp(host, port),
        }
    }

    pub(super) fn node(&self, address: ConnectionAddr) -> ConnectionInfo {
        self.template.clone().set_addr(address)
    }

    /// A plain connection with no timeouts. The crate's managed ones resend commands, or keep to a
    /// server that has gone silent or is no longer the primary.
    pub(super) async fn open(&self, server: ConnectionInfo) -> RedisResult<MultiplexedConnection> {
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let client = client(server, &self.certificates)?;
        client.get_multiplexed_async_connection_with_config(&config).await
    }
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

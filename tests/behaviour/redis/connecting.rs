//! Settings, passwords, TLS, and what is said of a server that is not fit to use.

use std::{fs, time::Duration};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tower_quota::{FixedWindow, Outage, SlidingWindow};

use super::{server::free_port, *};

fn build_error(store: RedisStore) -> String {
    let builder = Limiter::builder().limit(FixedWindow::new(1, HOUR)).name("api");
    let debug = format!("{store:?}");
    let error = builder.store(store).build().unwrap_err();
    assert!(!format!("{error} {error:?} {debug}").contains("s3cr3t"), "{error}");
    error.to_string()
}

pub(super) fn why_not_ready(store: RedisStore) -> String {
    block_on(Store::from(store).ready()).unwrap_err().to_string()
}

#[track_caller]
pub(super) fn assert_counts(store: RedisStore) {
    let store = store.on_outage(Outage::RefuseAll).deadline(MINUTE);
    let limiter = limiter(store, None, SlidingWindow::new(2, HOUR));
    block_on(limiter.reset("a")).unwrap();
    assert_eq!(passes(&limiter, "a", 5), 2);
}

/// A private authority, and a certificate from it, in PEM and as lines of `redis.conf`.
pub(super) struct Tls {
    pub(super) authority: String,
    certificate: String,
    key: String,
    pub(super) config: String,
    _folder: tempfile::TempDir,
}

impl Tls {
    pub(super) fn for_host(host: &str) -> Self {
        #[expect(deprecated, reason = "it builds in far less time than the default provider")]
        let provider = rustls::crypto::ring::default_provider();
        _ = provider.install_default();
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([host.into()]).unwrap();
        let certificate = certificate.signed_by(&key, &authority).unwrap().pem();

        let folder = tempfile::tempdir().unwrap();
        let mut config = String::new();
        for (setting, pem) in [
            ("ca-cert", authority.pem()),
            ("cert", certificate.clone()),
            ("key", key.serialize_pem()),
        ] {
            let path = folder.path().join(setting);
            fs::write(&path, pem).unwrap();
            config += &format!("tls-{setting}-file {path:?}\n");
        }
        Self {
            authority: authority.pem(),
            certificate,
            key: key.serialize_pem(),
            config,
            _folder: folder,
        }
    }
}

#[test]
fn bad_url_is_a_clear_error_that_shows_no_password() {
    for url in [
        "",
        ":s3cr3t@127.0.0.1:1",
        "http://:s3cr3t@127.0.0.1:1",
        "redis://:s3cr3t@127.0.0.1:99999",
        "redis://:s3cr3t@127.0.0.1:1/first",
        "redis://:s3cr3t/x@127.0.0.1:1",
        "redis://user:12/s3cr3t@127.0.0.1:1",
        "redis://127.0.0.1:1?s3cr3t@127.0.0.1:1",
        "redis://:s3cr3t@",
    ] {
        let good = "redis://127.0.0.1:1";
        for store in [
            RedisStore::new(url),
            RedisStore::cluster([good, url]),
            RedisStore::sentinel([good], url),
        ] {
            assert!(build_error(store).starts_with("invalid Redis URL: "), "{url}");
        }
    }
}

#[test]
fn settings_that_make_no_sense_are_named() {
    let store = || RedisStore::new("redis://:s3cr3t@127.0.0.1:1");
    for (store, setting) in [
        (store().prefix("a{b}"), "prefix"),
        (store().prefix(""), "prefix"),
        (store().deadline(Duration::ZERO), "deadline"),
        (store().deadline(Duration::MAX), "deadline"),
        (store().lease(SECOND / 2), "lease"),
        (store().instances(0), "instances"),
        (store().root_certificates("x"), "rediss://"),
        (RedisStore::cluster([""; 0]), "empty"),
    ] {
        assert!(build_error(store).contains(setting), "{setting}");
    }
    let unnamed = Limiter::builder().limit(FixedWindow::new(1, HOUR));
    let error = unnamed.store(RedisStore::new(Server::stopped("").url())).build().unwrap_err();
    assert!(error.to_string().contains(".name(..)"));
}

#[test]
#[ignore = "needs redis-server"]
fn passwords_users_databases_and_sockets() {
    let _turn = turn();
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("redis.sock");
    let user = "user quota on >s3cr3t/2 ~limits:* +ping +script|load +evalsha +select +time +hget +hset +hdel \
                +pttl +pexpire +persist +zadd +zscan +zremrangebyscore";
    let server = Server::with(&format!("requirepass s3cr3t\nunixsocket {socket:?}\n{user}"));
    let at =
        |credentials| RedisStore::new(format!("redis://{credentials}127.0.0.1:{}/3", server.port));

    assert_counts(at(":s3cr3t@"));
    assert_counts(at("quota:s3cr3t%2F2@").prefix("limits:eu"));
    assert_counts(RedisStore::new(format!(" unix://{}?pass=s3cr3t\r\n", socket.display())));
    for (credentials, code) in
        [("", "Authentication required"), (":s3cr3t-but-wrong@", "WRONGPASS")]
    {
        let cause = why_not_ready(at(credentials));
        assert!(cause.contains(code), "{cause}");
    }
    assert!(why_not_ready(at("quota:s3cr3t%2F2@")).contains("permissions"));
    assert!(why_not_ready(RedisStore::new(server.url())).contains("NOAUTH"));
    assert!(!log().contains("s3cr3t"));
}

#[test]
#[ignore = "needs redis-server"]
fn tls_with_a_private_authority_and_a_client_certificate() {
    let _turn = turn();
    let (tls, port) = (Tls::for_host("127.0.0.1"), free_port());
    let Tls { authority, certificate, key, .. } = &tls;
    let config = format!("tls-port {port}\n{}", tls.config);
    let _server = Server::with(&config);

    let store = || RedisStore::new(format!("rediss://127.0.0.1:{port}"));
    let trusting = || store().root_certificates(authority.clone());
    assert_counts(trusting().client_certificate(certificate.clone(), key.clone()));
    assert!(why_not_ready(trusting()).contains("is unavailable"));
    assert!(why_not_ready(store()).contains("root_certificates"));
    assert!(
        build_error(trusting().client_certificate(certificate.clone(), "s3cr3t"))
            .contains("certificate")
    );
    assert!(build_error(store().root_certificates("not PEM")).contains("certificate"));
}

#[test]
#[ignore = "needs redis-server"]
fn time_is_the_servers_unless_the_host_forbids_that() {
    let _turn = turn();
    let server = Server::start();
    let before = server.calls("time");
    assert_counts(patient(&server));
    assert!(server.calls("time") >= before + 3);

    server.command("ACL SETUSER default -time");
    assert!(why_not_ready(patient(&server)).contains("instance_clock"));
    assert_counts(patient(&server).instance_clock());
}

#[test]
#[ignore = "needs redis-server"]
fn wrong_kind_of_server_is_named() {
    let _turn = turn();
    let single = Server::start();
    let node = Server::with(super::server::CLUSTER);
    let sentinel = Server::with(&format!("sentinel monitor main 127.0.0.1 {} 1", single.port));
    assert!(why_not_ready(RedisStore::new(node.url())).contains("RedisStore::cluster"));
    assert!(
        why_not_ready(RedisStore::cluster([single.url()])).contains("cluster support disabled")
    );
    assert!(why_not_ready(RedisStore::cluster([node.url()])).contains("no slots"));
    assert!(why_not_ready(RedisStore::new(sentinel.url())).contains("RedisStore::sentinel"));
    assert!(
        why_not_ready(RedisStore::sentinel([sentinel.url()], "redis://other"))
            .contains("no service")
    );
}

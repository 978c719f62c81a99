//! Real Redis servers on loopback, which end when they are dropped.

use std::{
    env, fs,
    net::TcpListener,
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU16, Ordering::Relaxed},
    time::{Duration, Instant},
};

use redis::{Connection, FromRedisValue, InfoDict, RedisResult};
use tempfile::TempDir;

/// Names another program than `redis-server`, such as `valkey-server`.
const PROGRAM_VARIABLE: &str = "REDIS_SERVER";

pub(crate) struct Server {
    pub(crate) port: u16,
    folder: TempDir,
    is_sentinel: bool,
    process: Option<Child>,
}

impl Server {
    pub(crate) fn start() -> Self {
        Self::with("")
    }

    /// `config` is lines of `redis.conf`.
    pub(crate) fn with(config: &str) -> Self {
        let mut server = Self::stopped(config);
        server.run();
        server
    }

    pub(crate) fn stopped(config: &str) -> Self {
        let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
        let is_sentinel = config.contains("sentinel monitor");
        let saving = if is_sentinel { "" } else { "save \"\"\nrepl-diskless-sync-delay 0\n" };
        let server = Self { port, folder, is_sentinel, process: None };
        let place = format!("port {port}\nbind 127.0.0.1\ndir {:?}\n", server.folder.path());
        fs::write(server.config(), place + saving + config).unwrap();
        server
    }

    pub(crate) fn run(&mut self) {
        let program = env::var(PROGRAM_VARIABLE).unwrap_or("redis-server".into());
        let mut command = Command::new(&program);
        command.arg(self.config()).args(self.is_sentinel.then_some("--sentinel"));
        let process = command.stdout(Stdio::null()).spawn();
        self.process =
            Some(process.unwrap_or_else(|error| panic!("cannot run {program}: {error}")));
        eventually("the server answers", || match self.try_query::<String>("PING") {
            Err(error) => error.code() == Some("NOAUTH"),
            Ok(_) => true,
        });
    }

    /// SIGKILL.
    pub(crate) fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    #[cfg(unix)]
    pub(crate) fn signal(&self, signal: rustix::process::Signal) {
        let pid = rustix::process::Pid::from_child(self.process.as_ref().unwrap());
        rustix::process::kill_process(pid, signal).unwrap();
    }

    pub(crate) fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub(crate) fn connection(&self) -> RedisResult<Connection> {
        redis::Client::open(self.url())?.get_connection()
    }

    /// `line` is a command and its arguments, with spaces between.
    #[track_caller]
    pub(crate) fn query<T: FromRedisValue>(&self, line: &str) -> T {
        self.try_query(line).unwrap()
    }

    #[track_caller]
    pub(crate) fn command(&self, line: &str) {
        self.query::<()>(line);
    }

    pub(crate) fn try_query<T: FromRedisValue>(&self, line: &str) -> RedisResult<T> {
        let mut command = redis::Cmd::new();
        line.split(' ').for_each(|word| _ = command.arg(word));
        command.query(&mut self.connection()?)
    }

    /// How often `command` has been run, by clients or by scripts.
    pub(crate) fn calls(&self, command: &str) -> u64 {
        let line = self.query::<InfoDict>("INFO commandstats").get(&format!("cmdstat_{command}"));
        line.map_or(0, |line: String| line.split(['=', ',']).nth(1).unwrap().parse().unwrap())
    }

    pub(crate) fn is_version_6(&self) -> bool {
        self.query::<String>("INFO server").contains("redis_version:6.")
    }

    /// Makes the server forget the store's Lua, as a script and as a function.
    pub(crate) fn flush_scripts(&self) {
        self.command("SCRIPT FLUSH");
        if !self.is_version_6() {
            self.command("FUNCTION FLUSH");
        }
    }

    /// How often the store's Lua has run, as a script or as a function.
    pub(crate) fn script_calls(&self) -> u64 {
        self.calls("evalsha") + self.calls("fcall")
    }

    fn config(&self) -> PathBuf {
        self.folder.path().join("redis.conf")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Three primaries that share the slots.
pub(crate) fn cluster() -> [Server; 3] {
    cluster_with(["", "", ""].map(String::from))
}

/// Each primary has its own further lines of `redis.conf`.
pub(crate) fn cluster_with<const N: usize>(configs: [String; N]) -> [Server; N] {
    let nodes = configs.map(|config| Server::with(&format!("{CLUSTER}\n{config}")));
    for (place, node) in nodes.iter().enumerate() {
        let slots: Vec<_> =
            (place * 16_384 / N..(place + 1) * 16_384 / N).map(|it| it.to_string()).collect();
        node.command(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
        node.command(&format!("CLUSTER MEET 127.0.0.1 {}", nodes[0].port));
    }
    eventually("the cluster has formed", || {
        nodes.iter().all(|node| {
            let info: String = node.query("CLUSTER INFO");
            info.contains("cluster_state:ok") && info.contains("cluster_slots_ok:16384")
        })
    });
    nodes
}

pub(crate) const CLUSTER: &str = "cluster-enabled yes\ncluster-require-full-coverage no";

/// The port 10,000 above it is free too, for a Cluster's bus. Both are below those that the system hands out.
pub(crate) fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let port =
        || 12_000 + (std::process::id() as u16 % 97 * 100 + NEXT.fetch_add(1, Relaxed)) % 10_000;
    std::iter::repeat_with(port).find(|&port| is_free(port) && is_free(port + 10_000)).unwrap()
}

/// Waits for another process to do something.
#[track_caller]
pub(crate) fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_mins(1), "still not so: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

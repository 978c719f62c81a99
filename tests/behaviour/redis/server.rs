//! Real Redis servers on loopback, which end when they are dropped.

use std::{
    env, fs,
    net::TcpListener,
    path::PathBuf,
    process::{Child, Command, Stdio},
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
    let bus_ports = [(); 3].map(|()| free_port());
    let nodes = bus_ports.map(|bus_port| {
        Server::with(&format!(
            "cluster-enabled yes\ncluster-port {bus_port}\ncluster-require-full-coverage no"
        ))
    });
    for (node, slots) in nodes.iter().zip(["0 5460", "5461 10922", "10923 16383"]) {
        node.command(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
        node.command(&format!("CLUSTER MEET 127.0.0.1 {} {}", nodes[0].port, bus_ports[0]));
    }
    eventually("the cluster has formed", || {
        nodes.iter().all(|node| {
            let info: String = node.query("CLUSTER INFO");
            info.contains("cluster_state:ok") && info.contains("cluster_slots_ok:16384")
        })
    });
    nodes
}

pub(crate) fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Waits for another process to do something.
#[track_caller]
pub(crate) fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(60), "still not so: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

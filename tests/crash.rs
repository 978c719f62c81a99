//! The usage file through `kill -9` and a full disk. Each test runs this binary again as its child.
//!
//! These alone run on the real clock, since what they test is what reaches the disk in time.

#![cfg(all(unix, feature = "persist"))]

use std::{
    env,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rlimit::Resource;
use tower_quota::{
    Cause, Credits, FileStore, FixedWindow, Limiter, ManualClock, Plan, Policy, UsageCap,
};

const CHILD_FILE: &str = "TOWER_QUOTA_TEST_FILE";
const KEYS: u64 = 500;
const TOP_UP: u64 = 10;

/// On a stopped clock, so that no month ends during a test.
fn limiter(path: impl AsRef<Path>) -> Limiter {
    let policy = Policy::new(Plan::new().limit(UsageCap::monthly(1 << 40)))
        .plan("prepaid", Plan::new().limit(Credits::new()))
        .plan("rate", Plan::new().limit(FixedWindow::new(5, Duration::from_mins(1))));
    let limiter = Limiter::builder().policy(policy).name("api").clock(&ManualClock::new());
    limiter.store(FileStore::open(path).unwrap()).build().unwrap()
}

/// Runs the test `name` with `CHILD_FILE` set. Passing the file size limit is an error, not a signal.
fn child(name: &str, path: &Path) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", r#"trap '' XFSZ; exec "$0" "$@""#]).arg(env::current_exe().unwrap());
    command
        .args([name, "--exact", "--nocapture", "--quiet"])
        .env(CHILD_FILE, path)
        .stdout(Stdio::piped());
    command
}

async fn total_used(limiter: &Limiter) -> u64 {
    let mut total = 0;
    for key in 0..KEYS {
        total += limiter.usage(key).await.unwrap()[0].used();
    }
    total
}

async fn balance(limiter: &Limiter) -> u64 {
    limiter.plan("prepaid").usage("customer").await.unwrap()[0].remaining()
}

/// Spends and tops up, and prints what it has done, until it is killed or ten seconds pass.
async fn work(path: &str) {
    let limiter = limiter(path);
    let (used, start) = (AtomicU64::new(total_used(&limiter).await), Instant::now());
    let first_id = balance(&limiter).await / TOP_UP;
    let is_running = || start.elapsed() < Duration::from_secs(10);
    let runtime = tokio::runtime::Handle::current();
    thread::scope(|scope| {
        scope.spawn(|| {
            // A top-up writes everything out, so they pause to leave the timer something to do.
            for id in (first_id..).take_while(|_| start.elapsed() < Duration::from_millis(300)) {
                runtime.block_on(limiter.top_up("customer", &id.to_string(), TOP_UP)).unwrap();
                println!("acknowledged {}", id + 1);
            }
        });
        while is_running() {
            (0..KEYS).for_each(|key| _ = limiter.check(key).now_or_never().unwrap().unwrap());
            println!("used {}", used.fetch_add(KEYS, SeqCst) + KEYS);
            thread::sleep(Duration::from_millis(5));
        }
    });
}

/// Kills a child after `life`, and returns what it printed, each line with its age at the kill.
fn kill_after(life: Duration, path: &Path) -> Vec<(Duration, String)> {
    let mut child = child("file_survives_fifty_kills", path).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let reader =
        thread::spawn(|| lines.map(|line| (Instant::now(), line.unwrap())).collect::<Vec<_>>());
    thread::sleep(life);
    let killed = Instant::now();
    child.kill().unwrap();
    assert_eq!(child.wait().unwrap().code(), None, "the child ended by itself");
    reader
        .join()
        .unwrap()
        .into_iter()
        .map(|(read, line)| (killed.saturating_duration_since(read), line))
        .collect()
}

#[tokio::test]
async fn file_survives_fifty_kills() {
    if let Ok(path) = env::var(CHILD_FILE) {
        return work(&path).await;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut random = Xoshiro256PlusPlus::seed_from_u64(7);
    let (mut used, mut top_ups, mut longest_loss, mut judged) = (0, 0, Duration::ZERO, 0);
    for round in 0..50 {
        // The first ten die around the making of a new file, and one in four lives past a second.
        let path = folder.path().join(format!("{}.db", round.min(10)));
        let life = match round {
            ..10 => 0..40,
            _ if round % 4 == 0 => 1_400..1_900,
            _ => 0..500,
        };
        if round <= 10 {
            (used, top_ups) = (0, 0);
        }
        let printed = kill_after(Duration::from_millis(random.random_range(life)), &path);
        let numbers = |word| {
            printed.iter().filter_map(move |(age, line)| {
                Some((*age, line.strip_prefix(word)?.parse::<u64>().ok()?))
            })
        };

        let limiter = limiter(&path);
        let acknowledged = numbers("acknowledged ").map(|(_, count)| count).fold(top_ups, u64::max);
        top_ups = balance(&limiter).await / TOP_UP;
        assert!(
            (acknowledged..=acknowledged + 1).contains(&top_ups),
            "{top_ups} of {acknowledged} top-ups"
        );
        if let Some(last) = top_ups.checked_sub(1) {
            assert!(!limiter.top_up("customer", &last.to_string(), TOP_UP).await.unwrap().is_new);
        }

        let (before, spent) = (used, numbers("used ").map(|(_, total)| total).fold(used, u64::max));
        used = total_used(&limiter).await;
        assert!(
            (before..=spent + KEYS).contains(&used),
            "{used} used, after {before} and then {spent}"
        );
        let oldest_lost = numbers("used ")
            .find(|&(_, total)| total > used)
            .map_or(Duration::ZERO, |(age, _)| age);
        assert!(
            oldest_lost <= Duration::from_secs(1),
            "lost usage from {oldest_lost:?} before the kill"
        );
        longest_loss = longest_loss.max(oldest_lost);
        judged += usize::from(numbers("used ").any(|(age, _)| age > Duration::from_secs(1)));
    }
    assert!(judged > 0 && top_ups > 0, "no child lived long enough to show anything");
    println!(
        "{top_ups} top-ups kept; the oldest usage lost was from {longest_loss:?} before a kill"
    );
}

async fn fill_the_disk(path: &str) {
    tracing_subscriber::fmt().with_ansi(false).init();
    let limiter = limiter(path);
    let prepaid = limiter.plan("prepaid");
    limiter.top_up("customer", "before", TOP_UP).await.unwrap();

    let (unlimited, hard) = Resource::FSIZE.get().unwrap();
    Resource::FSIZE.set(1, hard).unwrap();
    limiter.check(0).await.unwrap();
    assert!(
        limiter
            .store()
            .flush()
            .await
            .unwrap_err()
            .to_string()
            .starts_with("cannot write usage file")
    );
    assert!(limiter.top_up("customer", "during", TOP_UP).await.is_err());
    for refusal in [limiter.check(0).await, limiter.check(1).await, prepaid.check("customer").await]
    {
        assert_eq!(refusal.unwrap_err().cause(), Cause::Unavailable);
    }
    limiter.plan("rate").check(0).await.unwrap();
    assert!(FileStore::open(path).is_err());

    Resource::FSIZE.set(unlimited, hard).unwrap();
    limiter.store().flush().await.unwrap();
    limiter.check(1).await.unwrap();
    limiter.top_up("customer", "during", TOP_UP).await.unwrap();
}

#[tokio::test]
async fn full_disk_is_reported_fails_closed_and_loses_nothing() {
    if let Ok(path) = env::var(CHILD_FILE) {
        return fill_the_disk(&path).await;
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("usage.db");
    let output =
        child("full_disk_is_reported_fails_closed_and_loses_nothing", &path).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let log = String::from_utf8(output.stdout).unwrap();
    assert_eq!(log.matches("ERROR tower_quota: cannot write usage file").count(), 1, "{log}");

    let limiter = limiter(&path);
    assert_eq!((total_used(&limiter).await, balance(&limiter).await), (2, 2 * TOP_UP));
}

//! What a file keeps across a restart, and which files are refused.

use std::{fs, path::Path};

use tempfile::{TempDir, tempdir};
use tower::Layer;
use tower_quota::{
    ClientAddr, Concurrency, Credits, FileStore, FixedWindow, Limit, Limiter, LockoutLayer,
    ManualClock, MemoryStore, SlidingWindow, Store, TokenBucket, UsageCap,
};

use crate::support::*;

const KEY: &str = "s3cr3t-key";

fn file_in(folder: &TempDir) -> std::path::PathBuf {
    folder.path().join("usage.db")
}

fn open(path: &Path) -> Store {
    FileStore::open(path).unwrap().into()
}

fn paid(store: &Store, clock: &ManualClock) -> Limiter {
    let limits = Limiter::builder().limit(UsageCap::monthly(1_000)).limit(Credits::new());
    let limits = limits.limit(FixedWindow::new(1_000, DAY)).limit(Concurrency::new(5));
    limits.name("api").store(store.clone()).clock(clock).build().unwrap()
}

fn guard(store: &Store, clock: &ManualClock) -> LockoutLayer {
    lockout(clock, 1)
        .double_cooldown_up_to(HOUR)
        .name("guard")
        .store(store.clone())
        .build()
        .unwrap()
}

/// A new process's clock, whose date is `later` than the first one's start.
fn restarted(later: std::time::Duration) -> ManualClock {
    let clock = ManualClock::new();
    clock.rewind(999 * DAY);
    clock.set_wall_time(ManualClock::new().wall_time() + later);
    clock
}

async fn write_usage(path: &Path) {
    let (store, clock) = (open(path), ManualClock::new());
    let (limiter, guard) = (paid(&store, &clock), guard(&store, &clock));
    limiter.top_up(KEY, "invoice-1", 100).await.unwrap();
    limiter.top_up(7, "invoice-2", 9).await.unwrap();
    guard.locks().set(ip("2001:db8::1"), DAY).await.unwrap();
    guard.locks().set(ClientAddr::UNKNOWN, DAY).await.unwrap();
    // These last are written only by the store's being dropped.
    assert_eq!((passes(&limiter, KEY, 30), passes(&limiter, "7", 2)), (30, 2));
    assert_eq!(guard.layer(Api::default()).status(keyed("wrong")), 401);
}

async fn assert_has_the_usage(path: &Path) {
    assert_has(path, 1).await;
}

/// `windows` is 1 if the file has the windows too, and 0 if it is from a version that kept none.
async fn assert_has(path: &Path, windows: u64) {
    let (store, clock) = (open(path), restarted(MINUTE));
    let (limiter, guard) = (paid(&store, &clock), guard(&store, &clock));
    assert_eq!(
        (used(&limiter, KEY), used(&limiter, "7")),
        (vec![30, 30, 30 * windows, 0], vec![2, 2, 2 * windows, 0])
    );
    let repeated = limiter.top_up(KEY, "invoice-1", 100).await.unwrap();
    assert_eq!((repeated.is_new, repeated.balance), (false, 70));

    let locks = guard.locks().list().await.unwrap();
    let locks: Vec<_> =
        locks.iter().map(|lock| format!("{} {}", lock.address, lock.remaining.as_secs())).collect();
    assert_eq!(locks, ["192.0.2.1 240", "2001:db8::/56 86340", "unknown 86340"]);
    assert_eq!(guard.layer(Api::default()).status(keyed("valid").peer("2001:db8::2")), 429);
}

#[tokio::test]
async fn clean_shutdown_keeps_caps_credits_top_up_ids_and_locks() {
    let folder = tempdir().unwrap();
    write_usage(&file_in(&folder)).await;
    assert_has_the_usage(&file_in(&folder)).await;
    assert_has_the_usage(&file_in(&folder)).await;

    let bytes = fs::read(file_in(&folder)).unwrap();
    assert!(!bytes.windows(6).any(|text| text == b"s3cr3t" || text == b"invoic"));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[tokio::test]
async fn file_of_format_1_opens_whole() {
    let folder = tempdir().unwrap();
    let packed = include_bytes!("fixtures/usage-format-1.db.gz");
    let mut file = fs::File::create(file_in(&folder)).unwrap();
    std::io::copy(&mut flate2::read::GzDecoder::new(&packed[..]), &mut file).unwrap();
    for _ in 0..2 {
        assert_has(&file_in(&folder), 0).await;
    }
    let limiter = paid(&open(&file_in(&folder)), &restarted(31 * DAY));
    assert_eq!(limiter.usage(KEY).await.unwrap()[0].previous_used(), Some(30));
}

#[tokio::test]
async fn time_passes_while_the_process_is_down() {
    let folder = tempdir().unwrap();
    write_usage(&file_in(&folder)).await;
    {
        // The lock has ended, and the next is twice as long.
        let api = guard(&open(&file_in(&folder)), &restarted(10 * MINUTE)).layer(Api::default());
        assert_eq!([(); 2].map(|()| api.ask(keyed("wrong")).retry_after()), [None, Some(600)]);
    }
    let limiter = paid(&open(&file_in(&folder)), &restarted(31 * DAY));
    assert_eq!(used(&limiter, KEY), [0, 30, 0, 0]);
}

#[tokio::test]
async fn resets_lifts_and_expiry_reach_the_file() {
    let folder = tempdir().unwrap();
    write_usage(&file_in(&folder)).await;
    let reopen = |later| {
        let (store, clock) = (open(&file_in(&folder)), restarted(later));
        (paid(&store, &clock), guard(&store, &clock).locks(), clock)
    };
    {
        let (limiter, locks, _) = reopen(MINUTE);
        limiter.reset(KEY).await.unwrap();
        locks.lift(ip("2001:db8::1")).await.unwrap();
    }
    {
        let (limiter, locks, clock) = reopen(MINUTE);
        assert_eq!(
            (used(&limiter, KEY), locks.list().await.unwrap().len()),
            (vec![0, 30, 0, 0], 2)
        );
        // Each call sweeps one shard, and every shard must have its turn after the caps expire.
        for _ in 0..600 {
            clock.advance(DAY);
            passes(&limiter, "no-credits", 1);
        }
    }
    // Two balances and their top-ups are all that is left.
    assert_eq!(reopen(MINUTE).0.store().stats().keys, 4);
}

#[tokio::test]
async fn smaller_store_and_layers_that_are_gone_lose_nothing() {
    let folder = tempdir().unwrap();
    write_usage(&file_in(&folder)).await;
    {
        let store =
            FileStore::open(file_in(&folder)).unwrap().memory(MemoryStore::new().max_keys(30));
        let other = Limiter::builder()
            .limit(UsageCap::daily(5))
            .name("other")
            .store(store)
            .clock(&restarted(MINUTE));
        assert_eq!(passes(&other.build().unwrap(), KEY, 9), 5);
    }
    assert_has_the_usage(&file_in(&folder)).await;

    let store =
        FileStore::open(file_in(&folder)).unwrap().memory(MemoryStore::new().max_keys(1)).into();
    assert_eq!(used(&paid(&store, &restarted(MINUTE)), KEY), [30, 30, 30, 0]);
}

#[tokio::test]
async fn empty_file_is_a_new_one() {
    let folder = tempdir().unwrap();
    fs::write(file_in(&folder), "").unwrap();
    write_usage(&file_in(&folder)).await;
    assert_has_the_usage(&file_in(&folder)).await;
}

#[test]
fn file_store_needs_a_layer_name() {
    let folder = tempdir().unwrap();
    let error = Limiter::builder()
        .limit(Credits::new())
        .store(open(&file_in(&folder)))
        .build()
        .unwrap_err();
    assert!(error.to_string().starts_with("invalid name"));
}

#[track_caller]
fn assert_refused_and_untouched(path: &Path, words: &str) {
    let before = fs::read(path).unwrap();
    let message = FileStore::open(path).unwrap_err().to_string();
    assert!(message.contains(words) && message.contains("usage.db"), "{message}");
    assert!(fs::read(path).unwrap() == before, "the file was changed");
}

#[tokio::test]
async fn file_that_is_already_open_is_refused() {
    let folder = tempdir().unwrap();
    write_usage(&file_in(&folder)).await;
    let first = open(&file_in(&folder));
    #[cfg(unix)]
    assert_refused_and_untouched(&file_in(&folder), "already open");
    assert!(FileStore::open(file_in(&folder)).is_err());
    drop(first);
    assert_has_the_usage(&file_in(&folder)).await;
}

#[tokio::test]
async fn foreign_and_newer_files_are_refused_and_left_untouched() {
    let folder = tempdir().unwrap();
    let path = file_in(&folder);
    let set = |table, value: u64| {
        let database = redb::Database::create(&path).unwrap();
        let transaction = database.begin_write().unwrap();
        transaction
            .open_table(redb::TableDefinition::<&str, u64>::new(table))
            .unwrap()
            .insert("format", value)
            .unwrap();
        transaction.commit().unwrap();
    };
    for text in ["\n".to_owned(), "key,used\n".repeat(9_000), "\0".repeat(1 << 20)] {
        fs::write(&path, text).unwrap();
        assert_refused_and_untouched(&path, "not a usage file");
    }
    fs::remove_file(&path).unwrap();
    set("someone-elses", 1);
    assert_refused_and_untouched(&path, "a database, but not a usage file");

    fs::remove_file(&path).unwrap();
    write_usage(&path).await;
    set("tower-quota", 2);
    assert_refused_and_untouched(&path, "it has format 2");

    for unusable in [folder.path(), &folder.path().join("missing/usage.db")] {
        assert!(
            FileStore::open(unusable)
                .unwrap_err()
                .to_string()
                .starts_with("cannot open usage file")
        );
    }
}

#[tokio::test]
async fn damaged_file_is_refused_untouched_or_still_has_everything() {
    let folder = tempdir().unwrap();
    let path = file_in(&folder);
    write_usage(&path).await;
    let whole = fs::read(&path).unwrap();

    let mut damaged = vec![whole[..100].to_vec(), whole[..whole.len() / 2].to_vec()];
    let pages_in_use = (0..whole.len()).step_by(4_096).filter(|&page| whole[page] != 0);
    for at in (0..320).step_by(8).chain(pages_in_use.flat_map(|page| [page + 2, page + 90])) {
        damaged.push(whole.clone());
        damaged.last_mut().unwrap()[at] ^= 0x55;
    }
    let mut refused = 0;
    for bytes in damaged {
        fs::write(&path, &bytes).unwrap();
        if FileStore::open(&path).is_ok() {
            assert_has_the_usage(&path).await;
        } else {
            assert!(fs::read(&path).unwrap() == bytes, "the file was changed");
            refused += 1;
        }
    }
    assert!(refused > 10);
}

#[tokio::test]
async fn record_of_the_wrong_kind_or_out_of_range_is_damage_whatever_the_checksums_say() {
    use redb::ReadableTable;

    let huge = [0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f];
    // The tag of the record to replace, which is 1 for a cap and 2 for credits, and its new bytes.
    let cases: [(u8, &[&[u8]]); 5] = [
        (1, &[&[2, 5, 0]]),
        (2, &[&[3]]),
        (1, &[&[1, 0], &huge, &[0]]),
        (2, &[&[2], &huge, &[0]]),
        (2, &[&[2, 0], &huge]),
    ];
    for (tag, bytes) in cases {
        let folder = tempdir().unwrap();
        write_usage(&file_in(&folder)).await;
        let database = redb::Database::open(file_in(&folder)).unwrap();
        let transaction = database.begin_write().unwrap();
        let mut records =
            transaction.open_table(redb::TableDefinition::<u128, &[u8]>::new("records")).unwrap();
        let row = records.iter().unwrap().map(Result::unwrap).find(|row| row.1.value()[0] == tag);
        let id = row.map(|(id, _)| id.value()).unwrap();
        records.insert(id, &bytes.concat()[..]).unwrap();
        drop(records);
        transaction.commit().unwrap();
        drop(database);
        assert_refused_and_untouched(&file_in(&folder), "a record cannot be read");
    }
}

#[cfg(unix)]
#[test]
fn path_that_is_no_regular_file_is_not_replaced() {
    let folder = tempdir().unwrap();
    assert!(std::process::Command::new("mkfifo").arg(file_in(&folder)).status().unwrap().success());
    assert!(
        FileStore::open(file_in(&folder)).unwrap_err().to_string().contains("not a regular file")
    );
    assert!(!file_in(&folder).is_file());
}

fn limiter_on(store: FileStore, clock: &ManualClock, limit: impl Into<Limit>) -> Limiter {
    Limiter::builder().limit(limit).name("api").store(store).clock(clock).build().unwrap()
}

#[test]
fn windows_and_buckets_outlast_clean_stops_and_come_back_on_time() {
    let kinds: [(Limit, _); 3] = [
        (SlidingWindow::new(1_000, 30 * DAY).into(), [400, 400, 200, 0, 400, 400]),
        (FixedWindow::new(1_000, 30 * DAY).into(), [400, 400, 200, 0, 400, 400]),
        (TokenBucket::new(1, DAY).burst(1_000).into(), [400, 400, 202, 27, 1, 1]),
    ];
    for (limit, expected) in kinds {
        let folder = tempdir().unwrap();
        let admitted = [0, 1, 2, 29, 30, 31].map(|day| {
            let store = FileStore::open(file_in(&folder)).unwrap();
            passes(&limiter_on(store, &restarted(day * DAY), limit.clone()), KEY, 400)
        });
        assert_eq!(admitted, expected, "{limit:?}");
    }
}

#[tokio::test]
async fn flush_keeps_windows_and_what_forgotten_keys_had_used_though_the_date_steps_back() {
    let (folder, copies) = (tempdir().unwrap(), tempdir().unwrap());
    let start = |folder, clock| {
        let store =
            FileStore::open(file_in(folder)).unwrap().memory(MemoryStore::new().max_keys(10));
        limiter_on(store, &clock, SlidingWindow::new(1_000, HOUR))
    };
    let running = start(&folder, restarted(DAY));
    (0..100).for_each(|key| _ = passes(&running, &key.to_string(), 5));
    running.store().flush().await.unwrap();
    fs::copy(file_in(&folder), file_in(&copies)).unwrap();
    let restarted = start(&copies, restarted(MINUTE));
    assert!((0..100).all(|key| used(&restarted, &key.to_string())[0] >= 5));
}

#[tokio::test]
async fn renamed_balance_fails_the_next_start_with_the_fix() {
    let folder = tempdir().unwrap();
    write_usage(&file_in(&folder)).await;
    let start = |credits| {
        Limiter::builder().limit(credits).name("api").store(open(&file_in(&folder))).build()
    };
    let error = start(Credits::new().name("paid")).unwrap_err().to_string();
    assert!(error.contains(r#"`.stored_as("credits")`"#), "{error}");
    assert_eq!(used(&start(Credits::new().name("paid").stored_as("credits")).unwrap(), KEY), [30]);
}

#[cfg(unix)]
#[tokio::test]
async fn top_up_to_a_file_that_was_removed_or_replaced_is_an_error() {
    for is_replaced in [false, true] {
        let folder = tempdir().unwrap();
        let limiter = paid(&open(&file_in(&folder)), &ManualClock::new());
        limiter.top_up(KEY, "first", 5).await.unwrap();
        fs::remove_file(file_in(&folder)).unwrap();
        if is_replaced {
            fs::write(file_in(&folder), "").unwrap();
        }
        for _ in 0..2 {
            let error = limiter.top_up(KEY, "second", 5).await.unwrap_err();
            assert!(error.to_string().contains("removed, moved or replaced"), "{error}");
        }
        assert_eq!(passes(&limiter, KEY, 1), 0);
    }
}

/// Renaming over a bind mount fails, and a second name for the file shows whether that was done.
#[tokio::test]
async fn empty_or_unfinished_file_is_filled_in_place() {
    for start in ["", "tower-quota: unfinished usage file\n and half of the rest"] {
        let folder = tempdir().unwrap();
        let (path, other_name) = (file_in(&folder), folder.path().join("mounted"));
        fs::write(&path, start).unwrap();
        fs::hard_link(&path, &other_name).unwrap();
        write_usage(&path).await;
        assert_has_the_usage(&other_name).await;
    }
}

//! What the usage file holds with its default bounds. A binary of its own, since it keeps the processor busy.
//!
//! With `--release`, each account has a cap and ten top-ups, and the file is opened again.

#![cfg(feature = "persist")]

use futures_util::FutureExt;
use tower_quota::{Credits, FileStore, Limiter, ManualClock, UsageCap};

const ACCOUNTS: u64 = 1_000_000;
const IS_FULL_SIZE: bool = !cfg!(debug_assertions);

#[tokio::test]
async fn default_bounds_hold_a_million_accounts() {
    let folder = tempfile::tempdir().unwrap();
    let start = || {
        let store = FileStore::open(folder.path().join("usage.db")).unwrap();
        let limiter = Limiter::builder().limit(UsageCap::monthly(1).then(Credits::new()));
        limiter.name("api").store(store).clock(&ManualClock::new()).build().unwrap()
    };
    let (mut limiter, top_ups) = (start(), if IS_FULL_SIZE { 10 } else { 1 });
    for account in 0..ACCOUNTS {
        for id in 0..top_ups {
            // Only the wait for the disk is left out.
            let top_up = limiter.top_up(account, &id.to_string(), 5).now_or_never();
            assert!(top_up.is_none_or(|top_up| top_up.is_ok()));
        }
        assert!(!IS_FULL_SIZE || limiter.check_n(account, 2).await.is_ok());
    }
    if IS_FULL_SIZE {
        drop(limiter);
        limiter = start();
    }
    let keys = ACCOUNTS * (1 + top_ups + u64::from(IS_FULL_SIZE));
    assert_eq!(limiter.store().stats().keys as u64, keys);
    assert_eq!(limiter.usage(ACCOUNTS - 1).await.unwrap()[1].limit(), 5 * top_ups);
}

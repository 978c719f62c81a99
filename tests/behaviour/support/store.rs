//! The store under test: memory, unless a Redis test is running the suite again on its own server.

use std::{cell::Cell, env, sync::LazyLock};

use futures_util::FutureExt;
use tower_quota::{LimiterBuilder, LockoutBuilder, MemoryStore, RateLimitBuilder, Store};

pub(crate) const REDIS_URL_VARIABLE: &str = "TOWER_QUOTA_SUITE_REDIS_URL";

static REDIS_URL: LazyLock<Option<String>> = LazyLock::new(|| env::var(REDIS_URL_VARIABLE).ok());

pub(crate) fn is_on_redis() -> bool {
    REDIS_URL.is_some()
}

pub(crate) trait InStore {
    /// Gives the Layer an empty store of its own.
    fn in_store(self) -> Self;
}

impl InStore for RateLimitBuilder {
    fn in_store(self) -> Self {
        self.name("suite").store(new_store())
    }
}

impl InStore for LimiterBuilder {
    fn in_store(self) -> Self {
        self.name("suite").store(new_store())
    }
}

impl InStore for LockoutBuilder {
    fn in_store(self) -> Self {
        self.name("suite").store(new_store())
    }
}

pub(crate) fn new_store() -> Store {
    #[cfg(feature = "redis")]
    if let Some(url) = &*REDIS_URL {
        use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

        static STORES: AtomicU64 = AtomicU64::new(0);
        let prefix = format!("suite-{}", STORES.fetch_add(1, Relaxed));
        // Were Redis ever left out, the tests must fail, and not pass on the memory behind it.
        let store = tower_quota::RedisStore::new(url).on_outage(tower_quota::Outage::RefuseAll);
        return store.prefix(prefix).deadline(super::MINUTE).into();
    }
    MemoryStore::new().into()
}

/// Runs a future that has nothing to wait for, unless it is Redis.
#[track_caller]
pub(crate) fn at_once<T>(future: impl Future<Output = T>) -> T {
    let future = tokio::task::unconstrained(future);
    if is_on_redis() || MAY_WAIT.get() {
        futures_executor::block_on(future)
    } else {
        future.now_or_never().expect("this should not have to wait")
    }
}

thread_local! {
    /// A test that brings its own file or server sets this.
    pub(crate) static MAY_WAIT: Cell<bool> = const { Cell::new(false) };
}

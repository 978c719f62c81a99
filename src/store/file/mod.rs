//! The memory store, with a file behind it that a thread keeps up to date.

mod database;
mod encoding;
mod writer;

use std::{fmt, path::Path, sync::Arc};

use parking_lot::Mutex;

pub(super) use self::writer::Extent;
use self::{
    database::{Contents, UsageFile},
    writer::Writer,
};
use super::memory::Memory;
use crate::{
    error::{BuildError, StoreError},
    store::MemoryStore,
    util::{clock::Clock, digest::Digester},
};

/// A store that keeps caps, credits and locks in a file, across restarts and crashes.
///
/// Requests are decided in memory, and a thread writes changes out five times a second. A crash
/// loses at most the last second of usage, and no top-up that has returned. Dropping the last Layer
/// and handle writes the rest, and so does [`Store::flush`](crate::Store::flush).
///
/// Those two also write the windows and buckets, which so outlast a clean stop. Each Layer that uses the store needs a name.
///
/// ```
/// use tower_quota::{FileStore, Key, RateLimitLayer, UsageCap};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("usage.db");
/// let limits = RateLimitLayer::builder(Key::bearer())
///     .limit(UsageCap::monthly(1_000_000))
///     .name("api")
///     .store(FileStore::open(path)?)
///     .build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// The manual says [what survives each kind of stop](crate::guide::stores#the-usage-file).
#[must_use]
pub struct FileStore {
    file: UsageFile,
    contents: Contents,
    bounds: MemoryStore,
}

impl FileStore {
    /// Opens the file at `path`, or makes it if it is missing or empty.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read or written, is damaged, is not a usage file, is from a newer version
    /// or is already open. The file is left as it was.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        let (file, contents) = UsageFile::open(path.as_ref())?;
        Ok(Self { file, contents, bounds: MemoryStore::new().with_room_for_accounts() })
    }

    /// Sets the bounds of the memory in front of the file. All that the file holds is loaded anyway.
    ///
    /// The default is that of a [`MemoryStore`], and besides it, room for a million accounts that each
    /// have a balance, a cap and ten top-ups.
    pub fn memory(self, bounds: MemoryStore) -> Self {
        Self { bounds, ..self }
    }

    pub(super) fn into_parts(self) -> (Arc<Memory>, Digester, File) {
        let digester = Digester::Stable { salt: self.contents.salt };
        let file = File {
            unstarted: Mutex::new(Some((self.file, self.contents))),
            writer: Default::default(),
        };
        (Arc::new(Memory::new(self.bounds, "file")), digester, file)
    }
}

impl fmt::Debug for FileStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileStore").field("path", &self.file.path()).finish_non_exhaustive()
    }
}

/// The file's side of a store.
pub(super) struct File {
    /// Locks are stored as dates, so they cannot be loaded until a Layer says which clock is in use.
    unstarted: Mutex<Option<(UsageFile, Contents)>>,
    writer: std::sync::OnceLock<Writer>,
}

impl File {
    /// Loads the file and starts keeping it up to date, unless that has been done.
    pub(super) fn start(&self, memory: &Arc<Memory>, clock: &Clock) -> Result<(), BuildError> {
        let mut unstarted = self.unstarted.lock();
        if let Some((file, contents)) = unstarted.take() {
            let now = clock.now();
            memory.restore(contents.records(), now);
            memory.names.extend(contents.names);
            if contents.rates.iter().any(|shard| memory.restore_snapshot(shard, now).is_none()) {
                let problem =
                    format!("{} is damaged: its windows cannot be read", file.path().display());
                return Err(BuildError::new("store", problem));
            }
            if let Ok(writer) = Writer::spawn(file, Arc::clone(memory), clock.clone()) {
                _ = self.writer.set(writer);
            }
        }
        match self.writer.get() {
            Some(_) => Ok(()),
            None => Err(BuildError::new(
                "store",
                "the thread that writes its file could not be started",
            )),
        }
    }

    pub(super) async fn write(&self, extent: Extent) -> Result<(), StoreError> {
        match self.writer.get() {
            Some(writer) => writer.write(extent).await,
            None => Ok(()),
        }
    }
}

//! The usage file: a redb database with a table of settings and a table of records.

use std::{
    collections::BTreeMap,
    error::Error,
    fs::{File, TryLockError},
    io::Read,
    path::{Path, PathBuf},
};

use redb::{
    Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition, TableError,
    WriteTransaction,
    backends::{FileBackend, InMemoryBackend},
};

use super::encoding::{FORMAT, decode, encode};
use crate::{error::StoreError, store::memory::Record, util::digest::KeyDigest};

const SETTINGS: TableDefinition<'_, &str, u64> = TableDefinition::new("tower-quota");
const RECORDS: TableDefinition<'_, u128, &[u8]> = TableDefinition::new("records");

const CACHE_BYTES: usize = 64 << 20;

type Failure = Box<dyn Error>;

/// What to write under each id; `None` deletes it. In order, which the database takes fastest.
pub(super) type Changes = BTreeMap<u128, Option<Record>>;

pub(super) struct UsageFile {
    path: PathBuf,
    /// `None` after a failed write: redb must then be opened again.
    database: Option<Database>,
    /// Holds the lock, also while the database is closed.
    locked: File,
}

pub(super) struct Contents {
    pub(super) salt: [u8; 8],
    pub(super) records: Vec<(KeyDigest, Record)>,
}

impl UsageFile {
    pub(super) fn open(path: &Path) -> Result<(Self, Contents), StoreError> {
        Self::try_open(path).map_err(|cause| {
            StoreError::new(format!("cannot open usage file {}: {cause}", path.display()))
        })
    }

    fn try_open(path: &Path) -> Result<(Self, Contents), Failure> {
        let mut locked = lock(path)?;
        let path = path.canonicalize()?;
        if locked.metadata()?.len() == 0 {
            locked = create(&path)?;
        }
        // Opening a database writes to it, so a copy is judged first.
        let contents = read(&copy_of(&locked)?)?;
        let database = Some(database_in(&locked)?);
        Ok((Self { path, database, locked }, contents))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Writes all of `changes` or none, and returns once they are on the disk.
    pub(super) fn write(&mut self, changes: &Changes) -> Result<(), StoreError> {
        self.try_write(changes).map_err(|cause| {
            StoreError::new(format!("cannot write usage file {}: {cause}", self.path.display()))
        })
    }

    fn try_write(&mut self, changes: &Changes) -> Result<(), Failure> {
        let database = self.database.take().map_or_else(|| database_in(&self.locked), Ok)?;
        let transaction = begin(&database)?;
        let mut records = transaction.open_table(RECORDS)?;
        let mut bytes = Vec::new();
        for (id, &change) in changes {
            if let Some(record) = change {
                bytes.clear();
                encode(record, &mut bytes);
                records.insert(id, &bytes[..])?;
            } else {
                records.remove(id)?;
            }
        }
        drop(records);
        transaction.commit()?;
        self.database = Some(database);
        Ok(())
    }
}

impl Drop for UsageFile {
    fn drop(&mut self) {
        self.database = None;
        // Closing is not enough while a child process that is starting has a copy of the handle.
        _ = self.locked.unlock();
    }
}

fn lock(path: &Path) -> Result<File, Failure> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    if !file.metadata()?.is_file() {
        return Err("it is not a regular file".into());
    }
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            Err("it is already open, in this process or another".into())
        }
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// Makes the file beside `path` and then moves it there, so that a crash never leaves half of one.
fn create(path: &Path) -> Result<File, Failure> {
    // Another process may have made it between our opening the empty file and locking it.
    if path.metadata()?.len() > 0 {
        return lock(path);
    }
    let folder = path.parent().unwrap_or(path);
    let (file, draft) =
        tempfile::Builder::new().prefix(".usage-draft-").tempfile_in(folder)?.into_parts();
    file.lock()?;
    file.set_permissions(path.metadata()?.permissions())?;
    let database = database_in(&file)?;
    let transaction = begin(&database)?;
    transaction.open_table(RECORDS)?;
    for (setting, value) in [("format", FORMAT), ("salt", rand::random())] {
        transaction.open_table(SETTINGS)?.insert(setting, value)?;
    }
    transaction.commit()?;
    database.close()?;

    draft.persist(path)?;
    #[cfg(unix)]
    File::open(folder)?.sync_all()?;
    Ok(file)
}

fn database_in(file: &File) -> Result<Database, Failure> {
    let backend = AlreadyLocked(FileBackend::new(file.try_clone()?));
    Ok(Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(backend)?)
}

fn begin(database: &Database) -> Result<WriteTransaction, Failure> {
    let mut transaction = database.begin_write()?;
    // With one phase, redb takes a damaged last commit for an unfinished one, and drops it.
    transaction.set_two_phase_commit(true);
    Ok(transaction)
}

/// The database in memory, with every checksum verified.
fn copy_of(mut file: &File) -> Result<Database, Failure> {
    let copy = InMemoryBackend::new();
    copy.set_len(file.metadata()?.len())?;
    let mut chunk = vec![0; 1 << 20];
    let mut offset = 0;
    std::io::Seek::rewind(&mut file)?;
    while let len @ 1.. = file.read(&mut chunk)? {
        copy.write(offset, &chunk[..len])?;
        offset += len as u64;
    }
    let opened = Database::builder()
        .set_cache_size(CACHE_BYTES)
        .set_check_integrity_on_open(true)
        .create_with_backend(copy);
    opened.map_err(|cause| format!("it is damaged, or is not a usage file ({cause})").into())
}

fn read(database: &Database) -> Result<Contents, Failure> {
    const FOREIGN: &str = "it is a database, but not a usage file";
    let transaction = database.begin_read()?;
    let settings = transaction.open_table(SETTINGS).map_err(|_: TableError| FOREIGN)?;
    let setting = |name| Ok::<_, Failure>(settings.get(name)?.ok_or(FOREIGN)?.value());
    match setting("format")? {
        FORMAT => {}
        other => {
            return Err(format!(
                "it has format {other}, and this version of tower-quota reads format {FORMAT}"
            )
            .into());
        }
    }
    let mut records = Vec::new();
    for row in transaction.open_table(RECORDS)?.iter()? {
        let (id, bytes) = row?;
        let id = KeyDigest { high: (id.value() >> 64) as u64, low: id.value() as u64 };
        records
            .push((id, decode(id, bytes.value()).ok_or("it is damaged: a record cannot be read")?));
    }
    Ok(Contents { salt: setting("salt")?.to_le_bytes(), records })
}

/// A file without redb's own locks, which it would give up whenever the database closed.
#[derive(Debug)]
struct AlreadyLocked(FileBackend);

impl StorageBackend for AlreadyLocked {
    fn len(&self) -> Result<u64, redb::BackendError> {
        self.0.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), redb::BackendError> {
        self.0.read(offset, out)
    }

    fn set_len(&self, len: u64) -> Result<(), redb::BackendError> {
        self.0.set_len(len)
    }

    fn sync_data(&self) -> Result<(), redb::BackendError> {
        self.0.sync_data()
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), redb::BackendError> {
        self.0.write(offset, data)
    }
}

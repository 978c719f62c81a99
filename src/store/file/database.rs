//! The usage file: a redb database with tables of settings, records, names and rates.

use std::{
    collections::BTreeMap,
    error::Error,
    fs::{File, TryLockError},
    io::{ErrorKind, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

use redb::{
    Database, ReadTransaction, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition,
    TableError, WriteTransaction,
    backends::{FileBackend, InMemoryBackend},
};

use same_file::Handle;

use super::encoding::{FORMAT, decode, encode};
use crate::{error::StoreError, store::memory::Record, util::digest::KeyDigest};

const SETTINGS: TableDefinition<'_, &str, u64> = TableDefinition::new("tower-quota");
const RECORDS: TableDefinition<'_, u128, &[u8]> = TableDefinition::new("records");
/// These two are missing from a file that only version 0.1 has written.
const NAMES: TableDefinition<'_, &str, ()> = TableDefinition::new("names");
const RATES: TableDefinition<'_, u64, &[u8]> = TableDefinition::new("rates");

/// A file starts with this until the rest of it is on the disk.
const UNFINISHED: &[u8] = b"tower-quota: unfinished usage file\n";

const CACHE_BYTES: usize = 64 << 20;

type Failure = Box<dyn Error>;

/// What is yet to be written.
#[derive(Default)]
pub(super) struct Changes {
    /// `None` deletes a record. They are in order, which the database takes fastest.
    pub(super) records: BTreeMap<u128, Option<Record>>,
    pub(super) names: Vec<String>,
}

/// The shards of a snapshot of windows and buckets.
pub(super) type Rates<'a> = &'a mut dyn Iterator<Item = Vec<u8>>;

pub(super) struct UsageFile {
    path: PathBuf,
    /// `None` after a failed write: redb must then be opened again.
    database: Option<Database>,
    /// Holds the lock, also while the database is closed.
    locked: File,
}

pub(super) struct Contents {
    pub(super) salt: [u8; 8],
    /// Each record's id, length and bytes. Decoded, a million accounts would take a gigabyte more.
    records: Vec<u8>,
    pub(super) names: Vec<String>,
    pub(super) rates: Vec<Vec<u8>>,
}

impl Contents {
    pub(super) fn records(&self) -> impl Iterator<Item = (KeyDigest, Record)> {
        let mut rest = &self.records[..];
        std::iter::from_fn(move || {
            let (&[ref id @ .., length], after) = rest.split_first_chunk::<17>()?;
            let (id, bytes) = (digest(u128::from_le_bytes(*id)), &after[..length.into()]);
            rest = &after[length.into()..];
            Some((id, decode(id, bytes)?))
        })
    }
}

impl UsageFile {
    pub(super) fn open(path: &Path) -> Result<(Self, Contents), StoreError> {
        Self::try_open(path).map_err(|cause| {
            StoreError::new(format!("cannot open usage file {}: {cause}", path.display()))
        })
    }

    fn try_open(path: &Path) -> Result<(Self, Contents), Failure> {
        let (locked, path) = (lock(path)?, path.canonicalize()?);
        let mut start = Vec::new();
        (&locked).take(UNFINISHED.len() as u64).read_to_end(&mut start)?;
        if start.is_empty() || start == UNFINISHED {
            create(&locked, &path)?;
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
    pub(super) fn write(
        &mut self,
        changes: &Changes,
        rates: Option<Rates<'_>>,
    ) -> Result<(), StoreError> {
        self.try_write(changes, rates).map_err(|cause| {
            StoreError::new(format!("cannot write usage file {}: {cause}", self.path.display()))
        })
    }

    fn try_write(&mut self, changes: &Changes, rates: Option<Rates<'_>>) -> Result<(), Failure> {
        let database = self.database.take().map_or_else(|| database_in(&self.locked), Ok)?;
        let transaction = begin(&database)?;
        let mut records = transaction.open_table(RECORDS)?;
        let mut bytes = Vec::new();
        for (id, &change) in &changes.records {
            if let Some(record) = change {
                bytes.clear();
                encode(record, &mut bytes);
                records.insert(id, &bytes[..])?;
            } else {
                records.remove(id)?;
            }
        }
        drop(records);
        for name in &changes.names {
            transaction.open_table(NAMES)?.insert(&**name, ())?;
        }
        if let Some(rates) = rates {
            transaction.delete_table(RATES)?;
            for (shard, position) in rates.zip(0..) {
                transaction.open_table(RATES)?.insert(position, &shard[..])?;
            }
        }
        transaction.commit()?;
        self.database = Some(database);

        // The system goes on taking writes to a file that no restart could find.
        let own = Handle::from_file(self.locked.try_clone()?)?;
        match Handle::from_path(&self.path) {
            Ok(found) if found == own => Ok(()),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Err("it has been removed, moved or replaced while it was open".into()),
        }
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

/// Makes the file in place, since a bind-mounted or open one cannot be replaced. Its start is written
/// last, so that a crash never leaves half of a database.
fn create(file: &File, path: &Path) -> Result<(), Failure> {
    let draft = Arc::new(InMemoryBackend::new());
    let database = Database::builder().create_with_backend(Unlocked(Arc::clone(&draft)))?;
    let transaction = begin(&database)?;
    transaction.open_table(RECORDS)?;
    for (setting, value) in [("format", FORMAT), ("salt", rand::random())] {
        transaction.open_table(SETTINGS)?.insert(setting, value)?;
    }
    transaction.commit()?;
    database.close()?;
    let mut bytes = vec![0; draft.len()? as usize];
    draft.read(0, &mut bytes)?;

    let (start, rest) = bytes.split_at(UNFINISHED.len());
    let file = FileBackend::new(file.try_clone()?);
    file.set_len(0)?;
    for (offset, bytes) in [(0, UNFINISHED), (start.len(), rest), (0, start)] {
        file.write(offset as u64, bytes)?;
        file.sync_data()?;
    }
    if cfg!(unix) {
        File::open(path.parent().unwrap_or(path))?.sync_all()?;
    }
    Ok(())
}

fn database_in(file: &File) -> Result<Database, Failure> {
    let backend = Unlocked(Arc::new(FileBackend::new(file.try_clone()?)));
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
    let (salt, mut records) = (setting("salt")?.to_le_bytes(), Vec::new());
    for row in transaction.open_table(RECORDS)?.iter()? {
        let (id, bytes) = row?;
        let (id, bytes) = (id.value(), bytes.value());
        let length = decode(digest(id), bytes).and(u8::try_from(bytes.len()).ok());
        records.extend(id.to_le_bytes());
        records.push(length.ok_or("it is damaged: a record cannot be read")?);
        records.extend_from_slice(bytes);
    }
    let names = rows(&transaction, NAMES, |name, ()| name.into())?;
    Ok(Contents { salt, records, names, rates: rows(&transaction, RATES, |_, it| it.into())? })
}

/// Reads a table that the file need not have.
fn rows<K: redb::Key, V: redb::Value, T>(
    transaction: &ReadTransaction,
    table: TableDefinition<'_, K, V>,
    read: impl Fn(K::SelfType<'_>, V::SelfType<'_>) -> T,
) -> Result<Vec<T>, Failure> {
    match transaction.open_table(table) {
        Err(TableError::TableDoesNotExist(_)) => Ok(Vec::new()),
        table => {
            table?.iter()?.map(|row| Ok(row.map(|(k, v)| read(k.value(), v.value()))?)).collect()
        }
    }
}

fn digest(id: u128) -> KeyDigest {
    KeyDigest { high: (id >> 64) as u64, low: id as u64 }
}

/// Storage without redb's own locks, which it would give up whenever the database closed.
#[derive(Debug)]
struct Unlocked<B>(Arc<B>);

impl<B: StorageBackend> StorageBackend for Unlocked<B> {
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

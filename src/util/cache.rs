//! What has lately been learned, by key, in bounded memory.

use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::util::{digest::KeyDigest, time::Tick};

const SHARDS: usize = 64;
const KEYS_PER_SHARD: usize = 1_024;

/// When it is full, it forgets the half that stops mattering soonest.
pub(crate) struct BoundedCache<V> {
    shards: Box<[Shard<V>]>,
}

type Shard<V> = Mutex<HashMap<KeyDigest, Note<V>>>;

pub(crate) struct Note<V> {
    pub(crate) matters_until: Tick,
    pub(crate) value: V,
}

impl<V> BoundedCache<V> {
    /// Reads or changes what is known of `id`, if anything is.
    #[inline]
    pub(crate) fn with<T>(&self, id: KeyDigest, act: impl FnOnce(&mut V) -> T) -> Option<T> {
        self.shard(id).lock().get_mut(&id).map(|note| act(&mut note.value))
    }

    pub(crate) fn read<T>(&self, id: KeyDigest, read: impl FnOnce(&Note<V>) -> T) -> Option<T> {
        self.shard(id).lock().get(&id).map(read)
    }

    /// `revise` is given the note that is replaced.
    pub(crate) fn write(&self, id: KeyDigest, revise: impl FnOnce(Option<Note<V>>) -> Note<V>) {
        let mut notes = self.shard(id).lock();
        let note = revise(notes.remove(&id));
        if notes.len() >= KEYS_PER_SHARD {
            let rank = |id: &KeyDigest, note: &Note<V>| (note.matters_until, id.low);
            let mut ranks: Vec<_> = notes.iter().map(|(id, note)| rank(id, note)).collect();
            let median = *ranks.select_nth_unstable(KEYS_PER_SHARD / 2).1;
            // Not `retain`, whose tombstones pile up until the table doubles.
            let kept: Vec<_> =
                notes.drain().filter(|(id, note)| rank(id, note) >= median).collect();
            notes.extend(kept);
        }
        notes.insert(id, note);
    }

    #[inline]
    fn shard(&self, id: KeyDigest) -> &Shard<V> {
        &self.shards[id.high as usize % SHARDS]
    }
}

impl<V> Default for BoundedCache<V> {
    fn default() -> Self {
        Self { shards: (0..SHARDS).map(|_| Mutex::default()).collect() }
    }
}

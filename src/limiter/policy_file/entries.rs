//! A table that keeps its order and refuses a repeated key, which JSON and YAML would let pass.
//! A null is an empty one, since that is what YAML makes of a table whose lines are commented out.

use std::{collections::HashSet, fmt, hash::Hash, marker::PhantomData};

use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, Visitor},
};

pub(super) struct Entries<K, V>(pub(super) Vec<(K, V)>);

pub(super) trait EntryKey: Clone + Eq + Hash {
    /// How an error refers to it.
    fn mention(&self) -> String;
}

impl EntryKey for String {
    fn mention(&self) -> String {
        format!("{self:?}")
    }
}

impl<K, V> Default for Entries<K, V> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, K, V> Deserialize<'de> for Entries<K, V>
where
    K: Deserialize<'de> + EntryKey,
    V: Deserialize<'de>,
{
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_option(Table(PhantomData))
    }
}

struct Table<K, V>(PhantomData<(K, V)>);

impl<'de, K, V> Visitor<'de> for Table<K, V>
where
    K: Deserialize<'de> + EntryKey,
    V: Deserialize<'de>,
{
    type Value = Entries<K, V>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table")
    }

    fn visit_none<E: Error>(self) -> Result<Self::Value, E> {
        Ok(Entries::default())
    }

    fn visit_unit<E: Error>(self) -> Result<Self::Value, E> {
        self.visit_none()
    }

    fn visit_some<D: Deserializer<'de>>(self, table: D) -> Result<Self::Value, D::Error> {
        table.deserialize_map(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let (mut entries, mut seen) = (Vec::new(), HashSet::new());
        while let Some(key) = map.next_key::<K>()? {
            if !seen.insert(key.clone()) {
                return Err(Error::custom(format_args!("{} is listed twice", key.mention())));
            }
            entries.push((key, map.next_value()?));
        }
        Ok(Entries(entries))
    }
}

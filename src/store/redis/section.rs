//! One Layer's keys in Redis.

use std::{fmt, sync::Arc};

use super::{
    Shared,
    commands::{Command, Pending, Respond},
    link::CONNECT_TIMEOUT,
    wire::FORMAT,
};
use crate::{
    KeyDigest,
    clock::Clock,
    metrics::{self, Counter},
};

pub(in crate::store) struct Section {
    pub(super) shared: Arc<Shared>,
    pub(super) clock: Clock,
    /// What its keys' names start with.
    stem: String,
    scope: KeyDigest,
    pub(super) fallbacks: Counter,
}

/// One key of one Layer.
#[derive(Clone, Copy)]
pub(super) struct Key {
    /// What Redis knows it by. `None` is a lockout's list of addresses.
    digest: Option<KeyDigest>,
    /// What this instance's tables know it by.
    pub(super) id: KeyDigest,
}

impl Section {
    pub(super) fn new(shared: Arc<Shared>, layer: &str, clock: Clock) -> Self {
        let stem = format!("{}:{FORMAT}:{layer}:", shared.settings.prefix);
        let scope = shared.scrambler.fields().add(b'L', layer.as_bytes()).finish();
        Self { shared, clock, stem, scope, fallbacks: metrics::fallbacks(layer) }
    }

    #[inline]
    pub(super) fn key(&self, digest: KeyDigest) -> Key {
        let scrambled = self.shared.scrambler.text(&digest.to_bits().to_le_bytes());
        Key { digest: Some(digest), id: scrambled.with(self.scope) }
    }

    pub(super) fn list_of_locks(&self) -> Key {
        Key { digest: None, id: self.scope }
    }

    pub(super) fn name_of(&self, key: Key) -> String {
        key.with_tag(|tag| [&self.stem, "{", tag, "}"].concat())
    }

    /// Sends a command that nobody waits for. It is kept until Redis can take it.
    pub(super) fn post(self: &Arc<Self>, key: Key, command: impl Command) {
        self.shared.link.send(self, key, Box::new(command), None);
    }

    /// Sends a command whose caller must hear within the deadline.
    pub(super) fn send(self: &Arc<Self>, key: Key, command: impl Command) {
        self.shared.link.send(self, key, Box::new(command), Some(self.shared.settings.deadline));
    }

    /// Sends a command on a request's behalf, whether or not the answer is awaited.
    pub(super) fn ask<T, C: Command>(
        self: &Arc<Self>,
        key: Key,
        command: impl FnOnce(Respond<T>) -> C,
    ) -> Pending<T> {
        let (respond, pending) = Respond::new();
        self.send(key, command(respond));
        pending
    }

    /// For an operator or a job, who would rather wait for the first connection than fail.
    pub(super) fn ask_patiently<T, C: Command>(
        self: &Arc<Self>,
        key: Key,
        command: impl FnOnce(Respond<T>) -> C,
    ) -> Pending<T> {
        let (respond, pending) = Respond::new();
        let patience = self.shared.settings.deadline + CONNECT_TIMEOUT;
        self.shared.link.send(self, key, Box::new(command(respond)), Some(patience));
        pending
    }
}

impl Key {
    /// The part of the name from which a cluster works out the slot.
    pub(super) fn with_tag<T>(self, read: impl FnOnce(&str) -> T) -> T {
        match self.digest {
            Some(digest) => digest.with_hex(read),
            None => read("locks"),
        }
    }
}

impl fmt::Debug for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Section").field(&self.stem).finish()
    }
}

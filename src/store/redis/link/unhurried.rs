//! Operations that are kept back for a moment, so that a stream's many small adds make one.

use std::{
    mem,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use hashbrown::{HashMap, hash_map::Entry};
use parking_lot::Mutex;

use super::{Command, Inbox, Message};
use crate::{store::remote::RemoteKey, util::digest::KeyDigest};

/// Callers join their operations here, so that the thread is not woken for each.
#[derive(Default)]
pub(super) struct Unhurried {
    has_any: AtomicBool,
    by_key: Mutex<HashMap<KeyDigest, Command>>,
}

impl Unhurried {
    pub(super) fn keep(&self, mut command: Command, inbox: &Inbox) {
        match self.by_key.lock().entry(command.key.id) {
            Entry::Occupied(mut kept) => {
                if !kept.get_mut().op.absorb(&mut command.op, &command.layer) {
                    _ = inbox.send(Message::Command(kept.insert(command), None));
                }
            }
            Entry::Vacant(place) => {
                place.insert(command);
                if !self.has_any.swap(true, Relaxed) {
                    _ = inbox.send(Message::Unhurried);
                }
            }
        }
    }

    /// Sends what is kept for `key`, so that `next` sees its effect. As one message they share a call.
    pub(super) fn hurry(&self, key: RemoteKey, next: Option<Message>, inbox: &Inbox) {
        let mut by_key = self.has_any.load(Relaxed).then(|| self.by_key.lock());
        let message = match by_key.as_mut().and_then(|by_key| by_key.remove(&key.id)) {
            Some(kept) => Some(Message::Hurried(kept, next.map(Box::new))),
            None => next,
        };
        // A later operation must not overtake one that has been taken out.
        let _order = by_key.filter(|_| matches!(message, Some(Message::Hurried(..))));
        _ = message.map(|message| inbox.send(message));
    }

    pub(super) fn take_all(&self) -> impl Iterator<Item = Command> + use<> {
        let mut by_key = self.by_key.lock();
        self.has_any.store(false, Relaxed);
        mem::take(&mut *by_key).into_values()
    }
}

//! Operations that are kept back for a moment, so that a stream's many small adds make one.

use std::{
    mem,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use hashbrown::{HashMap, hash_map::Entry};
use parking_lot::Mutex;

use super::{Command, Event, Inbox, post};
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
                    post(inbox, Event::Command(kept.insert(command)));
                }
            }
            Entry::Vacant(place) => {
                place.insert(command);
                if !self.has_any.swap(true, Relaxed) {
                    post(inbox, Event::Unhurried);
                }
            }
        }
    }

    /// Sends what is kept for `key`, so that `next` sees its effect. As one message they share a call.
    pub(super) fn hurry(&self, key: RemoteKey, next: Option<Command>, inbox: &Inbox) {
        // The lock is held until it is sent, so that no later operation can overtake it.
        if self.has_any.load(Relaxed)
            && let mut by_key = self.by_key.lock()
            && let Some(kept) = by_key.remove(&key.id)
        {
            post(inbox, Event::Hurried(Box::new((kept, next))));
        } else if let Some(next) = next {
            post(inbox, Event::Command(next));
        }
    }

    pub(super) fn take_all(&self) -> impl Iterator<Item = Command> + use<> {
        let mut by_key = self.by_key.lock();
        self.has_any.store(false, Relaxed);
        mem::take(&mut *by_key).into_values()
    }
}

//! Clearing out the windows and buckets of customers who have gone quiet.
//!
//! They would expire with their key, but a key that has a balance is kept for ever.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::{Action, Patience, RemoteKey, RemoteLayer, Target};
use crate::{
    limit::{Arithmetic, Class, each_kind},
    util::{
        digest::KeyDigest,
        time::{SECOND, Tick},
    },
};

/// The most states that are watched. Those of any more are cleared out only after their next use.
const MAX_STATES: usize = 250_000;

#[derive(Default)]
pub(super) struct IdleKeys {
    pub(super) has_balances: AtomicBool,
    watched: Mutex<Watched>,
}

#[derive(Default)]
struct Watched {
    /// When each state will be empty if it is not used again.
    empty_at: HashMap<KeyDigest, Tick>,
    /// Each state is here once, by when to look at it.
    turns: BTreeMap<(Tick, u128), (RemoteKey, Target, usize)>,
}

impl RemoteLayer {
    /// The key has just been charged under the limits of `target`.
    pub(super) fn watch_for_idleness(self: &Arc<Self>, key: RemoteKey, target: &Target) {
        if !self.idle.has_balances.load(Relaxed) {
            return;
        }
        let Watched { empty_at, turns } = &mut *self.idle.watched.lock();
        let was_idle = turns.is_empty();
        for (limit, part) in target.parts().enumerate() {
            // The state of a scope's value expires by itself.
            if part.rule.class == Class::Rate && part.key == target.charge.key {
                let period = each_kind!(part.algorithm, |kind| kind.period());
                let (id, due) =
                    (key.id.with(part.rule.id), target.charge.now.tick.plus(period + SECOND));
                if let Some(known) = empty_at.get_mut(&id) {
                    *known = due;
                } else if turns.len() < MAX_STATES {
                    empty_at.insert(id, due);
                    turns.insert((due, id.to_bits()), (key, target.clone(), limit));
                }
            }
        }
        if was_idle && !turns.is_empty() {
            self.tidy_soon();
        }
    }

    fn tidy_soon(self: &Arc<Self>) {
        let layer = Arc::downgrade(self);
        self.remote
            .link
            .in_a_second(Box::new(move || _ = layer.upgrade().map(|layer| layer.tidy())));
    }

    fn tidy(self: &Arc<Self>) {
        let (now, Watched { empty_at, turns }) = (self.clock.now(), &mut *self.idle.watched.lock());
        while let Some(first) = turns
            .first_entry()
            .filter(|first| first.key().0 <= now.tick && !self.remote.link.is_down())
        {
            let (key, target, limit) = first.remove();
            let id = key.id.with(target.rules[limit].id);
            match empty_at.remove(&id).filter(|&due| due > now.tick) {
                Some(due) => {
                    empty_at.insert(id, due);
                    turns.insert((due, id.to_bits()), (key, target, limit));
                }
                None => self.send(key, now, Patience::None, Action::Tidy(target, limit)),
            }
        }
        if !turns.is_empty() {
            self.tidy_soon();
        }
    }
}

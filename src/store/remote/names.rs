//! Asking the store, once for each policy, whether it renames a cap or a balance.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{Action, Patience, RemoteKey, RemoteLayer};
use crate::{
    error::StoreError,
    store::names::{StoredName, check},
    util::{digest::KeyDigest, log},
};

/// How far a Layer has got with checking the names of its policy.
#[derive(Default)]
pub(super) struct NameCheck {
    /// Every request reads this, and no more once the check has passed.
    is_open: AtomicBool,
    state: Mutex<(Vec<StoredName>, Stage)>,
}

#[derive(Clone, Default, PartialEq)]
enum Stage {
    Due,
    Asking,
    #[default]
    Passed,
    Failed(String),
}

impl NameCheck {
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }
}

impl RemoteLayer {
    pub(super) fn declare_names(self: &Arc<Self>, names: Vec<StoredName>) -> Result<(), String> {
        let mut state = self.names.state.lock();
        if state.0 != names {
            self.remote.local.names.check(&self.name, &names)?;
            if matches!(state.1, Stage::Due | Stage::Asking) {
                check(&state.0.iter().map(StoredName::entry).collect::<Vec<_>>(), &names)?;
            }
            self.names.is_open.store(true, Relaxed);
            *state = (names, Stage::Due);
            drop(state);
            self.ask_for_names();
        }
        Ok(())
    }

    /// Fails with the fix if the policy renames anything. A store that does not answer has no objection.
    pub(super) async fn check_names(
        self: &Arc<Self>,
        patience: Patience,
    ) -> Result<(), StoreError> {
        if !self.names.is_open() {
            return Ok(());
        }
        if self.ask_for_names() == Stage::Asking {
            let (barrier, mut is_done) = mpsc::unbounded_channel();
            self.send(self.key_of_names(), self.clock.now(), patience, Action::Barrier(barrier));
            is_done.recv().await;
        }
        match &self.names.state.lock().1 {
            Stage::Failed(mistake) => Err(StoreError::new(mistake)),
            _ => Ok(()),
        }
    }

    /// `known` is what the store has, or `None` if it did not say.
    pub(in crate::store) fn on_names(self: &Arc<Self>, known: Option<&[&str]>) {
        let (wanted, stage) = &mut *self.names.state.lock();
        let Some(known) = known else {
            return *stage = Stage::Due;
        };
        if let Err(mistake) = check(known, wanted) {
            *stage = Stage::Failed(mistake.clone());
            let layer = self.name.clone();
            return log::emit(
                move || tracing::error!(target: "tower_quota", layer, "caps and credits are refused: {mistake}"),
            );
        }
        *stage = Stage::Passed;
        self.names.is_open.store(false, Relaxed);
        let all = known.iter().copied().chain(wanted.iter().map(StoredName::entry));
        self.remote.local.names.extend(all.map(|entry| format!("{}/{entry}", self.name)));
        for entry in wanted.iter().map(StoredName::entry).filter(|entry| !known.contains(entry)) {
            let add = Action::AddName(entry.into());
            self.send(self.key_of_names(), self.clock.now(), Patience::Operator, add);
        }
    }

    /// The store has come back without what it had.
    pub(in crate::store) fn on_data_lost(self: &Arc<Self>) {
        let layer = self.name.clone();
        log::emit(move || {
            tracing::error!(
                target: "tower_quota",
                layer,
                "Redis has come back empty, so all usage and balances are gone, and the last minute's top-ups are added again in full; restore it from a backup, and set `appendonly yes`",
            )
        });
        let mut state = self.names.state.lock();
        if state.1 == Stage::Passed && !state.0.is_empty() {
            state.1 = Stage::Due;
            drop(state);
            self.ask_for_names();
        }
    }

    fn ask_for_names(self: &Arc<Self>) -> Stage {
        let stage = &mut self.names.state.lock().1;
        if *stage == Stage::Due {
            *stage = Stage::Asking;
            self.send(self.key_of_names(), self.clock.now(), Patience::Operator, Action::Names);
        }
        stage.clone()
    }

    /// No caller's key has this digest.
    fn key_of_names(&self) -> RemoteKey {
        self.key(KeyDigest { high: 0, low: 0 })
    }
}

//! The top-ups and debits of the last minute, which a failover may yet lose.
//!
//! Replication does not wait, and Sentinel lets the old primary take writes for a moment after it has
//! promoted a replica. So these are sent again whenever the server may have changed.

use std::collections::VecDeque;

use super::Command;
use crate::util::time::{MINUTE, Micros, SECOND, Tick};

const MAX_RECEIPTS: usize = 100_000;

/// How long Sentinel can take to tell of a replica that it has promoted.
const PROMOTION_TIME: Micros = 5 * SECOND / 2;

#[derive(Default)]
pub(super) struct Receipts {
    /// They are oldest first, each with the time from which its minute runs.
    kept: VecDeque<(Tick, Command)>,
    /// Until then, the last of them may be on a primary that Sentinel has replaced already.
    pub(super) unsafe_until: Option<Tick>,
    untroubled_since: Tick,
}

impl Receipts {
    pub(super) fn keep(&mut self, command: Command, now: Tick, has_sentinel: bool) {
        if self.kept.len() == MAX_RECEIPTS {
            self.kept.pop_front();
        }
        self.kept.push_back((now, command));
        self.unsafe_until = has_sentinel.then_some(now.plus(PROMOTION_TIME));
    }

    /// Each comes back here once the server has answered it again.
    pub(super) fn take(&mut self) -> Vec<Command> {
        self.kept.drain(..).map(|(_, command)| command).collect()
    }

    /// None is forgotten while a server is out, however long it takes to be replaced.
    pub(super) fn age(&mut self, now: Tick, has_trouble: bool) {
        if has_trouble {
            self.untroubled_since = now;
        }
        let is_old = |(at, _): &mut (Tick, _)| now.since(self.untroubled_since.max(*at)) > MINUTE;
        while self.kept.pop_front_if(is_old).is_some() {}
    }
}

//! One key's commands, in order.
//!
//! A key is in one call at a time. If a call that moves money is lost, the key's next call does
//! nothing but find out what became of it.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::{sync::mpsc, time::Instant};

use super::Leases;
use crate::{
    error::StoreError,
    store::{
        redis::codec::{self, Call, Garbled, JOURNAL_LIFE, Mode, Reply, ops},
        remote::{Action, Context, IfLost, Op, RemoteKey, RemoteLayer},
    },
    util::time::{Micros, Now, Tick},
};

/// Bounds the time that one key keeps Redis busy, and the size of its journal.
const MAX_COMMANDS: usize = 128;

pub(super) struct Queue {
    layer: Arc<RemoteLayer>,
    pub(super) key: RemoteKey,
    /// The name that Redis knows the key by.
    pub(super) name: String,
    pub(super) leases: Leases,
    entries: VecDeque<QueuedOp>,
    /// How many of the entries have a deadline. In an outage there can be a great many that have none.
    awaited: usize,
    /// How many of the entries are in a call, or were in one whose fate is not known.
    sent: usize,
    /// That call's number and time, if it is in the journal.
    journaled: Option<(u64, Instant)>,
    is_unconfirmed: bool,
    pub(super) is_in_flight: bool,
    /// Whether it waits for room in a call, and if so, whether as urgent.
    pub(super) listed_as_urgent: Option<bool>,
    /// The node that a migrating slot has sent it to, for one call.
    pub(super) ask_node: Option<usize>,
    /// How often in a row it has been sent back.
    pub(super) redirects: u8,
}

struct QueuedOp {
    command: Box<Op>,
    /// `None` once nobody waits.
    deadline: Option<Instant>,
    /// For a command that must be delivered though nobody waits. The driver counts these.
    debt: Option<Arc<()>>,
}

impl Queue {
    pub(super) fn new(layer: Arc<RemoteLayer>, key: RemoteKey, prefix: &str) -> Self {
        Self {
            name: codec::name_of(prefix, &layer.name, key),
            layer,
            key,
            leases: Leases::default(),
            entries: VecDeque::with_capacity(1),
            awaited: 0,
            sent: 0,
            journaled: None,
            is_unconfirmed: false,
            is_in_flight: false,
            listed_as_urgent: None,
            ask_node: None,
            redirects: 0,
        }
    }

    pub(super) fn has_work(&self) -> bool {
        !self.entries.is_empty() || self.leases.are_due()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.entries.is_empty() && self.leases.is_empty() && !self.is_in_flight
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.awaited > 0
    }

    pub(super) fn is_overdue(&self, now: Instant) -> bool {
        let mut deadlines =
            self.entries.iter().rev().filter_map(|entry| entry.deadline).take(self.awaited);
        self.is_awaited() && deadlines.any(|deadline| deadline <= now)
    }

    pub(super) fn push_awaited(&mut self, mut command: Box<Op>, deadline: Instant) {
        if !self.absorbs(&mut command, deadline) {
            self.entries.push_back(QueuedOp { command, deadline: Some(deadline), debt: None });
            self.awaited += 1;
        }
    }

    /// Returns false if there is no `room` for `command`, and it cannot join the one before.
    ///
    /// It goes ahead of those who still wait. So they meet what it changes, and can still be joined.
    pub(super) fn push_owed(&mut self, mut command: Box<Op>, room: Option<Arc<()>>) -> bool {
        let unsent = self.entries.range(self.sent..);
        let place = match self.entries.back() {
            Some(last) if last.debt.is_none() => {
                self.sent + unsent.take_while(|entry| entry.debt.is_some()).count()
            }
            _ => self.entries.len(),
        };
        let before = self.entries.range_mut(self.sent..place).next_back();
        if before.is_some_and(|before| before.command.absorb(&mut command, &self.layer)) {
            return true;
        }
        if room.is_none() {
            release(&mut command, &mut self.leases);
            return false;
        }
        self.entries.insert(place, QueuedOp { command, deadline: None, debt: room });
        true
    }

    /// Commands that are joined share the earlier deadline, so it must be nearly the same.
    fn absorbs(&mut self, command: &mut Op, deadline: Instant) -> bool {
        let margin = self.layer.remote.deadline / 20;
        self.entries.range_mut(self.sent..).next_back().is_some_and(|last| {
            last.deadline.is_some_and(|own| deadline <= own + margin)
                && last.command.absorb(command, &self.layer)
        })
    }

    pub(super) fn push_barrier(
        &mut self,
        errors: mpsc::UnboundedSender<StoreError>,
        deadline: Instant,
    ) {
        self.push_awaited(
            Box::new(Op { now: self.layer.clock.now(), action: Action::Barrier(errors) }),
            deadline,
        );
    }

    /// Adds the key to `call`, and says how many commands that was.
    pub(super) fn write(&mut self, call: &mut Call, now: Instant) -> usize {
        self.is_in_flight = true;
        let (name, clock) = (self.name.clone(), &self.layer.clock);
        if let Some((number, _)) = self.journaled.filter(|_| self.is_unconfirmed) {
            call.key(name, Mode::Recovery, |call| _ = call.number(number));
            return 1;
        }
        self.sent = self.entries.len().min(MAX_COMMANDS);
        for entry in self.entries.range_mut(..self.sent) {
            release(&mut entry.command, &mut self.leases);
        }
        if self.leases.are_due() {
            // Leases are written first, so what their requests have spent must come next.
            self.entries.make_contiguous()[..self.sent].sort_by_key(|entry| entry.debt.is_none());
        }
        let commands = || self.entries.range(..self.sent).map(|entry| &entry.command);
        let is_journaled = commands().any(|command| command.if_lost() == IfLost::FindOut);
        self.journaled = is_journaled.then_some((call.number, now));
        call.key(name, if is_journaled { Mode::Journaled } else { Mode::Plain }, |call| {
            if self.leases.are_due() {
                call.set_time(clock, || clock.now());
                self.leases.write(call);
            }
            for command in commands() {
                call.set_time(clock, || command.now);
                ops::write(command, call, &mut self.leases);
            }
        });
        self.sent.max(1)
    }

    /// The commands have run, and `reply` has their answers.
    pub(super) fn read(
        &mut self,
        reply: &mut Reply<'_>,
        ran_at: Micros,
        server_time: Micros,
    ) -> Result<(), Garbled> {
        let clock = &self.layer.clock;
        let offset =
            if clock.is_manual() { 0 } else { server_time as i64 - clock.now().tick.0 as i64 };
        let mut outcome = Ok(());
        for mut entry in self.entries.drain(..self.sent) {
            self.awaited -= usize::from(entry.deadline.is_some());
            let by_server = Now { tick: Tick(ran_at), unix: ran_at };
            let now =
                if clock.is_manual() { codec::manual_time(entry.command.now) } else { by_server };
            let context = Context { layer: &self.layer, key: self.key, now, offset };
            outcome = outcome
                .and_then(|()| ops::read(&mut entry.command, reply, &context, &mut self.leases));
            if outcome.is_err() && entry.deadline.is_some() {
                entry.command.fail(&Garbled.into(), &self.layer, self.key);
            }
        }
        (self.sent, self.redirects, self.is_in_flight, self.is_unconfirmed) = (0, 0, false, false);
        self.leases.on_reply(true);

        // What has just been heard may be all that those who came meanwhile need.
        while !self.leases.are_due()
            && let Some(first) = self.entries.front_mut()
            && first.command.answer_from_cache(&self.layer, self.key)
        {
            self.awaited -= usize::from(first.deadline.is_some());
            self.entries.pop_front();
        }
        outcome
    }

    /// The lost call never ran.
    pub(super) fn resolve_as_not_run(&mut self) {
        self.is_unconfirmed = false;
        self.take_back();
    }

    /// The call in flight did not run.
    pub(super) fn take_back(&mut self) {
        self.is_in_flight = false;
        self.leases.on_reply(false);
        if !self.is_unconfirmed {
            self.forget_sent(QueuedOp::is_wanted);
        }
    }

    /// The call in flight may or may not have run.
    pub(super) fn lose(&mut self, error: &StoreError) {
        self.give_up(error, None);
        self.leases.renew();
        self.is_unconfirmed = self.journaled.is_some();
        if !self.is_unconfirmed {
            self.forget_sent(|entry| entry.command.if_lost() == IfLost::Repeat);
        }
        self.take_back();
    }

    /// Gives up a lost call that Redis may no longer remember, and says whether there was one.
    pub(super) fn abandon_unconfirmed(&mut self, now: Instant) -> bool {
        let life = Duration::from_micros(JOURNAL_LIFE);
        let is_old = self.journaled.is_some_and(|(_, sent_at)| now > sent_at + life);
        let abandons = self.is_unconfirmed && !self.is_in_flight && is_old;
        if abandons {
            self.forget_sent(|_| false);
            self.resolve_as_not_run();
        }
        abandons
    }

    /// Fails those who wait with a deadline up to `due_by`, or all of them. Returns the next deadline.
    pub(super) fn give_up(
        &mut self,
        error: &StoreError,
        due_by: Option<Instant>,
    ) -> Option<Instant> {
        // Those who wait came lately, so the search is from the back.
        let (mut unseen, mut place, mut next) = (self.awaited, self.entries.len(), None::<Instant>);
        while unseen > 0 {
            place -= 1;
            let entry = &mut self.entries[place];
            let Some(deadline) = entry.deadline else { continue };
            unseen -= 1;
            if due_by.is_some_and(|due_by| deadline > due_by) {
                next = next.into_iter().chain([deadline]).min();
                continue;
            }
            entry.command.fail(error, &self.layer, self.key);
            (entry.deadline, self.awaited) = (None, self.awaited - 1);
            if place >= self.sent {
                self.entries.remove(place);
            }
        }
        next
    }

    /// Makes the entries that were sent unsent, and drops those not to `keep`, which nobody awaits.
    fn forget_sent(&mut self, keep: impl Fn(&QueuedOp) -> bool) {
        let kept: Vec<_> = self.entries.drain(..self.sent).filter(keep).collect();
        kept.into_iter().rev().for_each(|entry| self.entries.push_front(entry));
        self.sent = 0;
    }
}

impl QueuedOp {
    fn is_wanted(&self) -> bool {
        self.deadline.is_some() || self.debt.is_some()
    }
}

/// Takes what `command` lets go of out of the leases. Doing so again changes nothing.
fn release(command: &mut Op, leases: &mut Leases) {
    if let Action::Adjust(changes) = &mut command.action {
        changes.releases.iter_mut().for_each(|release| leases.release(release));
    }
}

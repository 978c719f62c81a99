//! Listing a lockout's locks without going through all of Redis.
//!
//! The list is a key of its own, which a cluster may keep on another server than an address's record.
//! So it only says which records to read: a lock that has been lifted stays on it until it would have ended.

use std::{collections::BTreeSet, sync::Arc};

use super::{Command, Context, IfLost, Respond};
use crate::{
    ClientAddr, KeyDigest, StoreError,
    limit::FailureRule,
    store::redis::{
        Section,
        link::Leases,
        section::Key,
        wire::{Call, Garbled, Reply},
    },
    time::{Micros, Now},
};

const FIRST_PAGE: &str = "0";

struct Enlist {
    address: ClientAddr,
    /// On the server's clock.
    locked_until: u64,
    now: Now,
}

struct ReadPage {
    cursor: String,
    now: Now,
    respond: Respond<(String, Vec<ClientAddr>)>,
}

impl Section {
    pub(super) fn enlist(self: &Arc<Self>, address: ClientAddr, locked_until: u64, now: Now) {
        self.post(self.list_of_locks(), Enlist { address, locked_until, now });
    }

    pub(in crate::store) async fn locks(
        self: &Arc<Self>,
        rule: &FailureRule,
        digest: impl Fn(ClientAddr) -> KeyDigest,
    ) -> Result<Vec<(ClientAddr, Micros)>, StoreError> {
        // A failure that is still on its way may earn a lock. Trouble with other keys is no matter.
        _ = self.shared.link.flush().await;
        let (mut locks, mut seen, mut cursor) =
            (Vec::new(), BTreeSet::new(), FIRST_PAGE.to_owned());
        loop {
            let now = self.clock.now();
            let page = |respond| ReadPage { cursor, now, respond };
            let (next, mut addresses) = self.ask_patiently(self.list_of_locks(), page).await?;
            addresses.retain(|&address| seen.insert(address));
            let ask = |address| (address, self.order((digest(address), address), rule, now, None));
            for (address, wait) in addresses.into_iter().map(ask).collect::<Vec<_>>() {
                locks.extend(Some((address, wait.await?)).filter(|&(_, wait)| wait > 0));
            }
            if next == FIRST_PAGE {
                return Ok(locks);
            }
            cursor = next;
        }
    }
}

impl Command for Enlist {
    fn now(&self) -> Now {
        self.now
    }

    fn write(&self, call: &mut Call, _: &mut Leases) {
        call.step("enlist").text(&self.address.to_string()).number(self.locked_until);
    }

    fn read(&mut self, _: &mut Reply<'_>, _: &mut Context<'_>) -> Result<(), Garbled> {
        Ok(())
    }

    fn if_lost(&self) -> IfLost {
        IfLost::Repeat
    }
}

impl Command for ReadPage {
    fn now(&self) -> Now {
        self.now
    }

    fn write(&self, call: &mut Call, _: &mut Leases) {
        call.step("list").text(&self.cursor);
    }

    fn read(&mut self, reply: &mut Reply<'_>, _: &mut Context<'_>) -> Result<(), Garbled> {
        let (cursor, count) = (reply.text()?.to_owned(), reply.number()?);
        let members = (0..count).map(|_| reply.text()).collect::<Result<Vec<_>, _>>()?;
        let addresses = members.into_iter().map(str::parse).collect::<Result<_, _>>();
        let unknown = |_| StoreError("the list of locks in Redis is in an unknown format".into());
        self.respond.with(addresses.map(|addresses| (cursor, addresses)).map_err(unknown));
        Ok(())
    }

    fn fail(&mut self, error: &StoreError, _: &Arc<Section>, _: Key) {
        self.respond.with(Err(error.clone()));
    }
}

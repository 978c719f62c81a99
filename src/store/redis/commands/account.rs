//! Reading, resetting and topping up a key, for the handle.

use std::{iter, sync::Arc};

use super::{Command, Context, Respond};
use crate::{
    KeyDigest, StoreError, TopUp, TopUpError,
    decision::Standings,
    limit::{Balance, Moment, Rule},
    store::redis::{
        Section,
        link::Leases,
        section::Key,
        wire::{Call, Garbled, MAX_UNITS, Reply},
    },
    time::{Now, Tick},
};

struct ReadUsage {
    rules: Arc<[Arc<Rule>]>,
    now: Moment,
    respond: Respond<Standings>,
}

struct Reset {
    rules: Arc<[Arc<Rule>]>,
    now: Moment,
    respond: Respond<()>,
}

struct AddCredits {
    rule: Arc<Rule>,
    receipt: KeyDigest,
    amount: u64,
    now: Moment,
    respond: Respond<Result<TopUp, TopUpError>>,
}

impl Section {
    pub(in crate::store) async fn standings(
        self: &Arc<Self>,
        key: KeyDigest,
        rules: &Arc<[Arc<Rule>]>,
        now: Moment,
    ) -> Result<Standings, StoreError> {
        let rules = Arc::clone(rules);
        self.ask_patiently(self.key(key), |respond| ReadUsage { rules, now, respond }).await
    }

    pub(in crate::store) async fn reset(
        self: &Arc<Self>,
        key: KeyDigest,
        rules: &Arc<[Arc<Rule>]>,
        now: Moment,
    ) -> Result<(), StoreError> {
        let key = self.key(key);
        self.reset_locally(key.id, rules, now);
        self.ask_patiently(key, |respond| Reset { rules: Arc::clone(rules), now, respond }).await
    }

    pub(in crate::store) async fn top_up(
        self: &Arc<Self>,
        key: KeyDigest,
        rule: &Arc<Rule>,
        receipt: KeyDigest,
        amount: u64,
        now: Moment,
    ) -> Result<TopUp, TopUpError> {
        let rule = Arc::clone(rule);
        let command = |respond| AddCredits { rule, receipt, amount, now, respond };
        self.ask_patiently(self.key(key), command).await?
    }
}

impl Command for ReadUsage {
    fn now(&self) -> Now {
        self.now.into()
    }

    fn write(&self, call: &mut Call, _: &mut Leases) {
        call.step("usage").limits(&self.rules, None);
    }

    fn read(&mut self, reply: &mut Reply<'_>, context: &mut Context<'_>) -> Result<(), Garbled> {
        let standing = |rule: &Arc<Rule>| {
            let now = context.now(self.now).not_before(Tick(reply.number()?));
            Ok(rule.reading(reply.numbers()?, 0).standing(rule, now))
        };
        self.respond.with(Ok(self.rules.iter().map(standing).collect::<Result<_, Garbled>>()?));
        Ok(())
    }

    fn fail(&mut self, error: &StoreError, _: &Arc<Section>, _: Key) {
        self.respond.with(Err(error.clone()));
    }
}

impl Command for Reset {
    fn now(&self) -> Now {
        self.now.into()
    }

    fn write(&self, call: &mut Call, _: &mut Leases) {
        call.step("reset").limits(&self.rules, None);
    }

    fn read(&mut self, _: &mut Reply<'_>, context: &mut Context<'_>) -> Result<(), Garbled> {
        context.section.shared.refusals.forget(context.key.id, self.rules.iter());
        self.respond.with(Ok(()));
        Ok(())
    }

    fn fail(&mut self, error: &StoreError, _: &Arc<Section>, _: Key) {
        self.respond.with(Err(error.clone()));
    }
}

impl Command for AddCredits {
    fn now(&self) -> Now {
        self.now.into()
    }

    fn write(&self, call: &mut Call, _: &mut Leases) {
        call.step("top_up").limit(&self.rule, None);
        self.receipt.with_hex(|receipt| call.text(receipt).number(self.amount.min(MAX_UNITS)));
    }

    fn read(&mut self, reply: &mut Reply<'_>, context: &mut Context<'_>) -> Result<(), Garbled> {
        let [outcome, granted, spent] = reply.numbers()?;
        let balance = Balance { granted, spent }.net();
        context.section.shared.refusals.forget(context.key.id, iter::once(&self.rule));
        self.respond.with(Ok(match outcome {
            0 | 1 => Ok(TopUp { is_new: outcome == 1, balance }),
            _ => Err(TopUpError::TooLarge),
        }));
        Ok(())
    }

    fn fail(&mut self, error: &StoreError, _: &Arc<Section>, _: Key) {
        self.respond.with(Err(error.clone()));
    }
}

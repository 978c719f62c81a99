//! A model of two Redis shards that run the script, for one balance and one fixed window.

use std::collections::{BTreeMap, BTreeSet};

use redis::{Arg, Cmd, Value};
use rmpv::Value as Packed;

use crate::store::redis::link::driver::slot_of;

/// What the server holds under each key's name.
pub(super) type Data = BTreeMap<String, Hash>;

#[derive(Clone, Default)]
pub(super) struct Hash {
    pub(super) used: u64,
    pub(super) granted: u64,
    pub(super) spent: u64,
    /// Each instance's units, and when they lapse.
    pub(super) leases: BTreeMap<u64, (u64, u64)>,
    pub(super) receipts: BTreeSet<String>,
    /// Each instance's highest serial, and the answers that it may still need.
    journal: BTreeMap<u64, (u64, BTreeMap<u64, Vec<Packed>>)>,
}

#[derive(Default)]
pub(super) struct Servers {
    pub(super) data: Data,
    /// The port of the shard that has every slot but these, and of the one that has these.
    pub(super) ports: [u16; 2],
    pub(super) moved: BTreeSet<u16>,
    pub(super) with_script: BTreeSet<u16>,
}

struct Run<'a> {
    hash: Hash,
    instance: u64,
    now: u64,
    lease: u64,
    sets: &'a [Packed],
    answers: Vec<Packed>,
}

impl Servers {
    pub(super) fn port_of(&self, slot: u16) -> u16 {
        self.ports[usize::from(self.moved.contains(&slot))]
    }

    pub(super) fn run(&mut self, port: u16, command: &Cmd, now: u64) -> Value {
        let words: Vec<_> = command
            .args_iter()
            .filter_map(|it| if let Arg::Simple(it) = it { Some(it) } else { None })
            .collect();
        let error =
            |text: String| redis::parse_redis_value(format!("-{text}\r\n").as_bytes()).unwrap();
        let [b"EVALSHA", _, b"1", key, heading, sets, steps] = words[..] else {
            self.with_script.insert(port);
            return Value::Okay;
        };
        let key = str::from_utf8(key).unwrap();
        let slot = slot_of(key.split(['{', '}']).nth(1).unwrap());
        if self.port_of(slot) != port {
            return error(format!("MOVED {slot} 127.0.0.1:{}", self.port_of(slot)));
        } else if !self.with_script.contains(&port) {
            return error("NOSCRIPT No matching script".into());
        }

        let [heading, sets, steps] =
            [heading, sets, steps].map(|mut it| rmpv::decode::read_value(&mut it).unwrap());
        let mut hash = self.data.get(key).cloned().unwrap_or_default();
        hash.leases.retain(|_, &mut (_, lapses_at)| lapses_at > now);
        let (instance, lease) = (number(&heading["instance"]), number(&heading["lease"]));
        let mut run =
            Run { hash, instance, now, lease, sets: sets.as_array().unwrap(), answers: Vec::new() };
        let mut output = vec![now.into()];
        match run.steps(&steps.as_array().unwrap()[3..]) {
            Ok(()) => {
                output.push(run.answers.len().into());
                output.extend(run.answers);
                self.data.insert(key.into(), run.hash);
            }
            Err(cause) => output.push(cause.into()),
        }
        let mut bytes = Vec::new();
        rmpv::encode::write_value(&mut bytes, &Packed::Array(output)).unwrap();
        Value::BulkString(bytes)
    }
}

impl Run<'_> {
    fn steps(&mut self, mut steps: &[Packed]) -> Result<(), &'static str> {
        while let [name, arguments @ ..] = steps {
            let argument = |at: usize| number(&arguments[at]);
            let taken = match name.as_str().unwrap() {
                "clock" => 2,
                "names" => self.answer(0, [""]),
                "add_name" => 1,
                "after"
                    if self
                        .hash
                        .journal
                        .get(&self.instance)
                        .is_none_or(|it| it.0 < argument(0)) =>
                {
                    return Err("AGAIN the settlement before it has not run");
                }
                "after" => 1,
                "once" => {
                    let inner = &arguments[3..3 + argument(2) as usize];
                    self.once([0, 1].map(argument), inner)?;
                    3 + inner.len()
                }
                "charge" => self.charge([0, 1, 2, 3].map(argument)),
                "hold" => {
                    let [released, least, more] = [2, 3, 4].map(argument);
                    self.hold(self.own().saturating_sub(released).clamp(least, least + more));
                    5
                }
                "spend" => {
                    self.hash.spent += argument(1);
                    self.answer(
                        4,
                        [self.hash.spent - argument(1), argument(1), self.hash.granted, 0],
                    )
                }
                step @ ("add" | "refund") => {
                    let used = self.hash.used;
                    self.hash.used = if step == "add" {
                        used + argument(1)
                    } else {
                        used.saturating_sub(argument(1))
                    };
                    self.answer(
                        if step == "add" { 2 } else { 3 },
                        [self.now, self.now, self.hash.used, 0],
                    )
                }
                "transfer" => {
                    let is_new = self.hash.receipts.insert(arguments[2].as_str().unwrap().into());
                    self.hash.granted += argument(3) * u64::from(is_new);
                    self.answer(4, [is_new.into(), self.hash.granted, self.taken()])
                }
                other => panic!("the model has no step {other:?}"),
            };
            steps = &arguments[taken..];
        }
        Ok(())
    }

    fn once(&mut self, [serial, oldest]: [u64; 2], steps: &[Packed]) -> Result<(), &'static str> {
        let (highest, mut kept) =
            self.hash.journal.get(&self.instance).cloned().unwrap_or_default();
        if serial <= highest {
            self.answer(0, [if kept.contains_key(&serial) { 1 } else { 2 }]);
            self.answers.extend(kept.remove(&serial).unwrap_or_default());
            return Ok(());
        }
        self.answer(0, [0]);
        let start = self.answers.len();
        self.steps(steps)?;
        kept.insert(serial, self.answers[start..].into());
        self.hash.journal.insert(self.instance, (serial, kept.split_off(&oldest)));
        Ok(())
    }

    fn charge(&mut self, [set, cost, count, wants_usage]: [u64; 4]) -> usize {
        let limit = &self.sets[set as usize - 1][0];
        let (cost, is_money) =
            (limit["cost"].as_u64().unwrap_or(cost), limit["kind"].as_str() == Some("credits"));
        let room = if is_money {
            self.hash.granted.saturating_sub(self.taken())
        } else {
            number(&limit["limit"]).saturating_sub(self.hash.used)
        };
        let admitted = count.min(room / cost);
        let report = if is_money {
            self.hold(self.own() + admitted * cost);
            [self.hash.granted, self.taken(), 0]
        } else {
            self.hash.used += admitted * cost;
            [self.now, self.hash.used, 0]
        };
        self.answer(0, [admitted, 0]);
        self.answer(4, report.into_iter().filter(|_| wants_usage == 1 || admitted < count))
    }

    fn own(&self) -> u64 {
        self.hash.leases.get(&self.instance).map_or(0, |lease| lease.0)
    }

    fn hold(&mut self, units: u64) {
        self.hash.leases.insert(self.instance, (units, self.now + self.lease));
    }

    fn taken(&self) -> u64 {
        self.hash.spent + self.hash.leases.values().map(|lease| lease.0).sum::<u64>()
    }

    /// Returns `taken`, which is how many arguments the step had.
    fn answer(
        &mut self,
        taken: usize,
        answers: impl IntoIterator<Item = impl Into<Packed>>,
    ) -> usize {
        self.answers.extend(answers.into_iter().map(Into::into));
        taken
    }
}

fn number(value: &Packed) -> u64 {
    value.as_u64().unwrap()
}

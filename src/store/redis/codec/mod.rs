//! The script's arguments and its reply, which are MessagePack since Lua reads and writes that in C.

pub(super) mod ops;
mod program;
mod reply;
mod spec;

use std::{ops::Range, sync::Arc, time::Duration};

use redis::Cmd;
use rmp::encode::{self, ByteBuf};

use self::spec::RuleSpec;
pub(super) use self::{
    program::{Program, SCRIPT},
    reply::{Garbled, KeyResult, Reply},
};
use super::RedisSettings;
use crate::{
    limit::{FailureRule, Moment},
    store::remote::{RemoteKey, Target},
    util::{
        clock::Clock,
        digest::KeyDigest,
        time::{CENTURY, DAY, HOUR, Micros, Now, SECOND, Tick, micros},
    },
};

/// In every key's name. Change it with the meaning of anything that the script stores.
pub(super) const FORMAT: &str = "1";

/// How long Redis remembers an instance's last settlement of a key.
pub(super) const JOURNAL_LIFE: Micros = DAY;

/// A manual clock can go further, but Lua could not add a lock's length to it.
const LAST_MOMENT: Micros = (1 << 53) - CENTURY - 400 * DAY;

/// Where things are in a key's part of the steps.
const KEY_COUNT_AT: usize = 0;
const LAST_INDEX_AT: usize = 5;
const SCOPED_COUNT_AT: usize = 10;

/// In the name of a lockout's list of addresses.
pub(super) const LOCKS_TAG: &str = "locks";

/// Makes a settlement run once.
#[derive(Clone, Copy)]
pub(super) struct Sequence {
    pub(super) serial: u64,
    /// The first whose answers may still be needed.
    pub(super) oldest: u64,
}

/// What a call says of the instance that makes it.
#[derive(Clone, Copy)]
pub(super) struct Instance {
    instance: u64,
    lease: Duration,
    /// The server's time, as far as is known.
    date: Micros,
    /// It is there for a server whose scripts cannot read its clock.
    time: Option<Micros>,
}

impl Instance {
    pub(super) fn new(
        instance: u64,
        settings: &RedisSettings,
        date: Micros,
        sets_the_time: bool,
    ) -> Self {
        Self { instance, lease: settings.lease, date, time: sets_the_time.then_some(date) }
    }
}

/// One call of the script, as it is being written.
pub(super) struct Call {
    caller: Instance,
    has_manual_clock: bool,
    tick: Option<Tick>,
    keys: Vec<String>,
    /// The hashes of scopes' values. The script finds them after the others.
    scoped_keys: Vec<String>,
    /// The digests of those that belong to the last of `keys`.
    own_scoped: Vec<KeyDigest>,
    /// Each list of limits is written once, and known by its place. These are where each is in `sets`.
    set_ranges: Vec<Range<usize>>,
    /// The places of those that can be told again without being written out.
    set_ids: Vec<(SetId, usize)>,
    sets: ByteBuf,
    steps: ByteBuf,
    step_values: u32,
    /// Where the last part of `steps` starts, and how many keys it is for.
    last_part: (usize, u32),
}

#[derive(PartialEq)]
enum SetId {
    /// Lists are known by their addresses, which hold until the call is finished.
    Limits {
        rules: usize,
        range: Range<usize>,
        billing_day: (Option<u8>, bool),
        hour: u64,
    },
    Lockout(FailureRule),
}

impl Call {
    pub(super) fn new(caller: Instance) -> Self {
        Self {
            caller,
            has_manual_clock: false,
            tick: None,
            keys: Vec::new(),
            scoped_keys: Vec::new(),
            own_scoped: Vec::new(),
            set_ranges: Vec::new(),
            set_ids: Vec::new(),
            sets: open_array(),
            steps: open_array(),
            step_values: 0,
            last_part: (0, 0),
        }
    }

    /// Adds a key, with the steps that `write` adds. Keys in a row with the same steps share them.
    pub(super) fn key(&mut self, name: String, write: impl FnOnce(&mut Self)) {
        self.keys.push(name);
        self.own_scoped.clear();
        let (start, values_before) = (self.steps.as_vec().len(), self.step_values);
        for _ in [KEY_COUNT_AT, LAST_INDEX_AT, SCOPED_COUNT_AT] {
            let Ok(()) = encode::write_u32(&mut self.steps, 0);
            self.step_values += 1;
        }
        write(self);
        fill_in(&mut self.steps, start + SCOPED_COUNT_AT, self.own_scoped.len() as u32);

        let (earlier, part) = self.steps.as_slice().split_at(start);
        let (last_start, key_count) = &mut self.last_part;
        let is_same = |last: &[u8]| last[SCOPED_COUNT_AT..] == part[SCOPED_COUNT_AT..];
        if *key_count > 0 && is_same(&earlier[*last_start..]) {
            self.steps.as_mut_vec().truncate(start);
            (self.step_values, *key_count) = (values_before, *key_count + 1);
        } else {
            (*last_start, *key_count) = (start, 1);
            fill_in(&mut self.steps, start + LAST_INDEX_AT, self.step_values);
        }
        fill_in(&mut self.steps, *last_start + KEY_COUNT_AT, *key_count);
    }

    /// Adds the steps that `write` adds, to be run once.
    pub(super) fn once(&mut self, sequence: Sequence, write: impl FnOnce(&mut Self)) {
        self.step("once").number(sequence.serial).number(sequence.oldest);
        let count_at = self.steps.as_vec().len();
        let Ok(()) = encode::write_u32(&mut self.steps, 0);
        self.step_values += 1;
        let before = self.step_values;
        write(self);
        fill_in(&mut self.steps, count_at, self.step_values - before);
    }

    pub(super) fn step(&mut self, name: &str) -> &mut Self {
        self.text(name)
    }

    pub(super) fn number(&mut self, number: u64) -> &mut Self {
        write_number(&mut self.steps, number);
        self.step_values += 1;
        self
    }

    pub(super) fn text(&mut self, text: &str) -> &mut Self {
        write_text(&mut self.steps, text);
        self.step_values += 1;
        self
    }

    /// Makes the steps that follow run at the moment `made`, if `clock` is a manual one.
    pub(super) fn set_time(&mut self, clock: &Clock, made: impl FnOnce() -> Now, now: Tick) {
        if clock.is_manual() {
            let made = made();
            let Now { tick, unix } = manual_time(made);
            (self.has_manual_clock, self.caller.date, self.tick) = (true, unix, Some(made.tick));
            self.step("clock").number(tick.0).number(unix);
        } else {
            self.tick = Some(now);
        }
    }

    /// When the next step will run, on the Layer's clock.
    pub(super) fn tick(&self) -> Tick {
        self.tick.unwrap_or_default()
    }

    /// Names the limits of `target` that are in `range`.
    pub(super) fn limits(&mut self, target: &Target, range: Range<usize>) -> &mut Self {
        let Target { rules, charge } = target;
        // A cap's periods are worked out from an hour back, since the server's clock is not ours.
        let hour = (self.caller.date / HOUR).saturating_sub(1);
        let from = Moment { unix: hour * HOUR, ..charge.now };
        let id = charge.parts.is_none().then(|| SetId::Limits {
            rules: Arc::as_ptr(rules).addr(),
            range: range.clone(),
            billing_day: (from.billing_day, from.moves_period),
            hour,
        });
        let parts = charge.parts.as_ref();
        self.set(id, |call| {
            let spec = |limit| {
                let part = target.part(limit);
                let mut spec = RuleSpec::of_limit(part, from);
                spec.numbers
                    .extend(parts.map(|_| part.cost.map_or(("is_idle", 1), |cost| ("cost", cost))));
                spec.numbers.extend(
                    (part.key != charge.key).then(|| ("scoped", call.scoped_key(part.key))),
                );
                spec
            };
            range.map(spec).collect()
        })
    }

    pub(super) fn all_limits(&mut self, target: &Target) -> &mut Self {
        self.limits(target, 0..target.rules.len())
    }

    /// Returns the place of a scoped hash among its key's. It has its key's hash tag, and so its slot.
    fn scoped_key(&mut self, digest: KeyDigest) -> u64 {
        let own = self.own_scoped.iter().position(|&known| known == digest).unwrap_or_else(|| {
            let owner = self.keys.last().map_or("", String::as_str);
            self.scoped_keys.push(digest.with_hex(|scope| [owner, ":", scope].concat()));
            self.own_scoped.push(digest);
            self.own_scoped.len() - 1
        });
        own as u64 + 1
    }

    pub(super) fn lockout(&mut self, rule: &FailureRule) -> &mut Self {
        self.set(Some(SetId::Lockout(*rule)), |_| RuleSpec::of_lockout(rule).into())
    }

    fn set(
        &mut self,
        id: Option<SetId>,
        specs: impl FnOnce(&mut Self) -> Vec<RuleSpec>,
    ) -> &mut Self {
        let known = id.as_ref().and_then(|id| self.set_ids.iter().find(|(known, _)| known == id));
        let place = known.map(|&(_, place)| place).unwrap_or_else(|| {
            let specs = specs(self);
            let place = self.write_set(specs);
            self.set_ids.extend(id.map(|id| (id, place)));
            place
        });
        self.number(place as u64 + 1)
    }

    /// Returns the list's place, which is that of a recent one if they are the same.
    fn write_set(&mut self, specs: Vec<RuleSpec>) -> usize {
        const RECENT: usize = 8;
        let start = self.sets.as_vec().len();
        let Ok(_) = encode::write_array_len(&mut self.sets, specs.len() as u32);
        for RuleSpec { field, kind, numbers } in specs {
            write_table(&mut self.sets, &[("field", &field), ("kind", kind)], &numbers);
        }
        let (sets, ranges) = (self.sets.as_mut_vec(), &mut self.set_ranges);
        let mut recent = ranges.len().saturating_sub(RECENT)..ranges.len();
        if let Some(place) = recent.find(|&place| sets[ranges[place].clone()] == sets[start..]) {
            sets.truncate(start);
            return place;
        }
        ranges.push(start..sets.len());
        ranges.len() - 1
    }

    pub(super) fn finish(mut self, program: &Program) -> Cmd {
        let Instance { instance, lease, time, .. } = self.caller;
        // Keys expire in real time, which goes on while a manual clock stands still.
        let spare = if self.has_manual_clock { HOUR } else { 2 * SECOND };
        let numbers = [
            ("instance", instance),
            ("keys", self.keys.len() as u64),
            ("lease", micros(lease)),
            ("spare", spare),
            ("journal_life", JOURNAL_LIFE),
            ("time", time.unwrap_or(0)),
        ];
        let mut heading = ByteBuf::new();
        write_table(&mut heading, &[], &numbers[..numbers.len() - usize::from(time.is_none())]);
        fill_in(&mut self.sets, 0, self.set_ranges.len() as u32);
        fill_in(&mut self.steps, 0, self.step_values);

        let mut command = Cmd::with_capacity(8, 256);
        program.start_call(&mut command);
        command.arg(self.keys.len() + self.scoped_keys.len()).arg(self.keys).arg(self.scoped_keys);
        command.arg(heading.as_slice()).arg(self.sets.as_slice()).arg(self.steps.as_slice());
        command
    }
}

/// Returns the name of a Layer's `key` in Redis.
pub(super) fn name_of(prefix: &str, layer: &str, key: RemoteKey) -> String {
    with_tag(key, |tag| name_with_tag(prefix, layer, tag))
}

pub(super) fn name_with_tag(prefix: &str, layer: &str, tag: &str) -> String {
    [prefix, ":", FORMAT, ":", layer, ":{", tag, "}"].concat()
}

/// Gives `read` the part of a key's name from which a cluster works out the slot.
pub(super) fn with_tag<T>(key: RemoteKey, read: impl FnOnce(&str) -> T) -> T {
    match key.digest {
        Some(digest) => digest.with_hex(read),
        None => read(LOCKS_TAG),
    }
}

/// What the script takes a manual clock's reading to be.
pub(super) fn manual_time(Now { tick, unix }: Now) -> Now {
    Now { tick: tick.min(Tick(LAST_MOMENT)), unix: unix.min(LAST_MOMENT) }
}

/// An array whose length is filled in at the end.
fn open_array() -> ByteBuf {
    vec![rmp::Marker::Array32.to_u8(), 0, 0, 0, 0].into()
}

/// Sets the 32-bit number that follows the marker at `at`.
fn fill_in(bytes: &mut ByteBuf, at: usize, number: u32) {
    bytes.as_mut_vec()[at + 1..at + 5].copy_from_slice(&number.to_be_bytes());
}

fn write_table(bytes: &mut ByteBuf, texts: &[(&str, &str)], numbers: &[(&str, u64)]) {
    let Ok(_) = encode::write_map_len(bytes, (texts.len() + numbers.len()) as u32);
    for &(name, text) in texts {
        write_text(bytes, name);
        write_text(bytes, text);
    }
    for &(name, number) in numbers {
        write_text(bytes, name);
        write_number(bytes, number);
    }
}

fn write_number(bytes: &mut ByteBuf, number: u64) {
    let Ok(_) = encode::write_uint(bytes, number);
}

fn write_text(bytes: &mut ByteBuf, text: &str) {
    let Ok(()) = encode::write_str(bytes, text);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call_with(numbers: &[u64]) -> Call {
        let caller = Instance { instance: 1, lease: Duration::ZERO, date: 0, time: None };
        let mut call = Call::new(caller);
        for (key, &number) in numbers.iter().enumerate() {
            call.key(key.to_string(), |call| _ = call.step("charge").number(number));
        }
        call
    }

    #[test]
    fn only_keys_in_a_row_with_the_same_steps_share_them() {
        let values = |numbers| call_with(numbers).step_values;
        assert_eq!(values(&[7, 7, 7]), values(&[7]));
        assert_eq!(values(&[7, 8, 7]), 3 * values(&[7]));
        assert_eq!(call_with(&[8, 7, 7, 7]).last_part.1, 3);
    }

    #[test]
    fn scoped_hash_is_named_once_for_each_key_and_has_that_keys_tag() {
        let mut call = call_with(&[]);
        let [one, other] = [1, 2].map(|low| KeyDigest { high: 0, low });
        let mut places = Vec::new();
        for owner in ["{a}", "{b}"] {
            call.key(owner.into(), |call| {
                places.extend([one, other, one].map(|digest| call.scoped_key(digest)));
            });
        }
        assert_eq!(places, [1, 2, 1, 1, 2, 1]);
        let tags: Vec<_> = call.scoped_keys.iter().map(|name| &name[..4]).collect();
        assert_eq!(tags, ["{a}:", "{a}:", "{b}:", "{b}:"]);
    }
}

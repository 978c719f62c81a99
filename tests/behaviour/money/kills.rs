//! Instances that are killed with streams open. Each test runs this binary again as its children.
//!
//! They run on the real clock, since what they test is what reaches the store in time.

use std::{
    env,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use futures_executor::block_on;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tower_quota::{Store, UsageCap};

use super::*;

const PLACE: &str = "TOWER_QUOTA_TEST_PLACE";
const FUNDS: u64 = 10_000_000;
const STREAMS: usize = 8;

/// `open` makes the store from a place, which the test `name` gives for each of five lanes.
pub(crate) struct Kills<'a> {
    pub(crate) name: &'a str,
    pub(crate) open: fn(&str) -> Store,
    /// How long the reservations of a dead instance stay set aside.
    pub(crate) lease: Duration,
}

impl Kills<'_> {
    /// In a child, it streams until it is killed or ten seconds pass.
    pub(crate) fn is_child(&self) -> bool {
        let Ok(place) = env::var(PLACE) else { return false };
        let (key, place) = place.split_once(' ').unwrap();
        let (limiter, start) = (self.limiter(place), Instant::now());
        let open = || {
            let permit = block_on(limiter.check_n(key, 0)).unwrap();
            block_on(permit.meter().reserve(50_000)).unwrap();
            permit.meter().add(0);
            permit
        };
        let mut streams = [(); STREAMS].map(|()| open());
        for round in (1..).take_while(|_| start.elapsed() < 10 * SECOND) {
            println!("began {}", round * STREAMS);
            streams[0].meter().add(1);
            streams[1..].iter().for_each(|stream| block_on(stream.meter().charge(1)).unwrap());
            println!("did {}", round * STREAMS);
            if round == 20 {
                streams[round % STREAMS] = open();
            }
            thread::sleep(5 * MILLISECOND);
        }
        true
    }

    pub(crate) fn run(&self, places: [String; 5]) {
        let rounds = |(place, seed): (&String, u64)| {
            let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
            let lives = (0..10).map(|_| Duration::from_millis(random.random_range(0..2_200)));
            lives
                .zip(0..)
                .map(|(life, key)| self.kill_after(life, place, &format!("{seed}-{key}")))
                .collect::<Vec<_>>()
        };
        let lanes: Vec<_> = thread::scope(|scope| {
            let lanes: Vec<_> =
                places.iter().zip(0..).map(|lane| scope.spawn(move || rounds(lane))).collect();
            lanes.into_iter().map(|lane| lane.join().unwrap()).collect()
        });
        thread::sleep(self.lease);

        let mut judged = 0;
        for (place, lane) in places.iter().zip(lanes) {
            let limiter = self.limiter(place);
            for (key, least, most) in lane {
                let usage = block_on(limiter.usage(&key)).unwrap();
                let billed = usage[0].used() + usage[0].previous_used().unwrap() + FUNDS
                    - usage[1].remaining();
                assert!((least..=most).contains(&billed), "billed {billed}, not {least} to {most}");
                judged += usize::from(least > 0);
            }
        }
        assert!(judged > 5, "too few children lived long enough to show anything");
    }

    fn limiter(&self, place: &str) -> Limiter {
        let limit = UsageCap::monthly(500).metered().then(Credits::new());
        Limiter::builder().limit(limit).name("api").store((self.open)(place)).build().unwrap()
    }

    /// Returns the key, the work done over a second before the kill, and all that was begun.
    fn kill_after(&self, life: Duration, place: &str, key: &str) -> (String, u64, u64) {
        block_on(self.limiter(place).top_up(key, "first", FUNDS)).unwrap();
        let mut child = Command::new(env::current_exe().unwrap());
        child.args([self.name, "--exact", "--include-ignored", "--nocapture", "--quiet"]);
        let mut child =
            child.env(PLACE, format!("{key} {place}")).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let reader =
            thread::spawn(|| lines.map(|line| (Instant::now(), line.unwrap())).collect::<Vec<_>>());
        thread::sleep(life);
        let killed = Instant::now();
        child.kill().unwrap();
        assert_eq!(child.wait().unwrap().code(), None, "the child ended by itself");

        let lines = reader.join().unwrap();
        let most = |word, until| {
            let lines = lines.iter().filter(|(read, _)| *read <= until);
            lines.filter_map(|(_, line)| line.strip_prefix(word)?.parse().ok()).max().unwrap_or(0)
        };
        (key.into(), most("did ", killed - SECOND), most("began ", Instant::now()))
    }
}

#[cfg(feature = "persist")]
#[test]
#[ignore = "is timed, and so runs apart from the tests that keep the processor busy"]
fn fifty_kills_on_a_file_bill_the_work_and_no_reservation() {
    let kills = Kills {
        name: "money::kills::fifty_kills_on_a_file_bill_the_work_and_no_reservation",
        open: |path| tower_quota::FileStore::open(path).unwrap().into(),
        lease: Duration::ZERO,
    };
    if !kills.is_child() {
        let folder = tempfile::tempdir().unwrap();
        kills.run([0, 1, 2, 3, 4].map(|lane| format!("{}/{lane}.db", folder.path().display())));
    }
}

//! Whatever a stranger can send, or a disk can hold, as targets for a fuzzer.
//!
//! `.ci/fuzz` runs them under libFuzzer. `cargo test` gives each a few hundred damaged seeds.

#![cfg_attr(libfuzzer, no_main)]
#![cfg(all(
    feature = "axum",
    feature = "client",
    feature = "persist",
    feature = "redis",
    feature = "serde"
))]

mod money;
#[expect(dead_code, reason = "shared with the other tests")]
#[path = "../behaviour/redis/server.rs"]
mod server;
mod stored;
#[expect(dead_code, reason = "shared with the other tests")]
#[path = "../behaviour/support/mod.rs"]
mod support;
mod text;

/// `run` panics if the crate does anything wrong with an input.
struct Target {
    seeds: &'static [&'static [u8]],
    run: fn(&[u8]),
}

fn target(name: &str) -> Target {
    match name {
        "request" => text::REQUEST,
        "reply" => text::REPLY,
        "policy" => text::POLICY,
        "money" => money::MONEY,
        "file" => stored::FILE,
        "redis" => stored::REDIS,
        _ => panic!("there is no target called {name}"),
    }
}

#[cfg(libfuzzer)]
mod under_libfuzzer {
    use std::{env, fs, sync::LazyLock};

    static TARGET: LazyLock<super::Target> =
        LazyLock::new(|| super::target(&env::var("FUZZ_TARGET").unwrap()));

    libfuzzer_sys::fuzz_target!(
        init: for (number, seed) in TARGET.seeds.iter().enumerate() {
            fs::write(format!("corpus/seed-{number}"), seed).unwrap();
        },
        |input: &[u8]| (TARGET.run)(input)
    );
}

#[cfg(not(libfuzzer))]
mod briefly {
    use proptest::{
        prelude::*,
        sample::{Index, select},
        test_runner::{Config, RngSeed, TestRunner},
    };

    fn run_on_damaged_seeds(name: &str, cases: u32) {
        let super::Target { seeds, run } = super::target(name);
        let damage = prop::collection::vec(any::<(Index, u8)>(), 0..4);
        let config = Config {
            cases,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let outcome = TestRunner::new(config).run(&(select(seeds), damage), |(seed, damage)| {
            let mut input = seed.to_vec();
            for (place, byte) in damage {
                *place.get_mut(&mut input) = byte;
            }
            run(&input);
            Ok(())
        });
        outcome.unwrap();
    }

    #[test]
    fn text_and_money_survive_damage() {
        for name in ["request", "reply", "policy", "money"] {
            run_on_damaged_seeds(name, 300);
        }
    }

    #[test]
    fn usage_file_survives_damage() {
        run_on_damaged_seeds("file", 30);
    }

    #[test]
    #[ignore = "needs redis-server"]
    fn state_in_redis_survives_damage() {
        run_on_damaged_seeds("redis", 100);
        super::stored::stop_redis();
    }
}

//! The pool, the disks and the TCP links, each against a model.

mod disks;
mod links;
mod names;
mod pipes;
mod pool;

use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

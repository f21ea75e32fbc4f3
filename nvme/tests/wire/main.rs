//! The wire formats, against the bytes that Linux and SPDK use and against seeded random input.

mod auth;
mod names;
mod offsets;
mod parsers;
mod tcp;

use proptest::test_runner::{Config, RngSeed};

/// The same cases at every run, unless `PROPTEST_RNG_SEED` names another seed.
fn seeded() -> Config {
    let mut config = Config { cases: 2048, failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

//! `simulate SEED` replays one seed, and `simulate FIRST COUNT` plays many.

use std::process::ExitCode;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, panic};

use farblock_sim::{Summary, simulate, takeover};

static SEED: AtomicU64 = AtomicU64::new(0);

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = env::args().skip(1).map(|word| word.parse()).collect();
    let seeds = match numbers.as_deref() {
        Ok(&[seed]) => seed..seed.saturating_add(1),
        Ok(&[first, count]) => first..first.saturating_add(count),
        _ => {
            eprintln!("usage: simulate FIRST_SEED [COUNT]");
            return ExitCode::from(2);
        }
    };
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |failure| {
        report(failure);
        let seed = SEED.load(Relaxed);
        eprintln!("Seed {seed} has failed. `SIM_TRACE=1 make simulate SEEDS={seed}` replays it");
    }));
    let mut total = Summary::default();
    for seed in seeds.clone() {
        SEED.store(seed, Relaxed);
        takeover::play(seed, None).unwrap_or_else(|breach| panic!("{breach}"));
        let Summary { steps, faults, successes, failures } = simulate(seed);
        (total.steps, total.faults) = (total.steps + steps, total.faults + faults);
        (total.successes, total.failures) =
            (total.successes + successes, total.failures + failures);
    }
    println!("seeds {seeds:?} have passed: {total:?}");
    ExitCode::SUCCESS
}

//! About a minute of fixed seeds.

use std::process::Command;

use farblock_sim::simulate;

fn passes(first: u64, count: u64) {
    let arguments = [first, count].map(|number| number.to_string());
    let output = Command::new(env!("CARGO_BIN_EXE_simulate")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_first_seeds_break_no_promise() {
    passes(0, 500);
}

#[test]
fn the_next_seeds_break_no_promise() {
    passes(500, 500);
}

#[test]
fn a_seed_replays_the_same_run_in_which_most_work_succeeds() {
    let runs = [(); 2].map(|()| Vec::from_iter((0..50).map(simulate)));
    assert_eq!(runs[0], runs[1]);
    let (successes, failures) =
        runs[0].iter().fold((0, 0), |sum, it| (sum.0 + it.successes, sum.1 + it.failures));
    assert!(successes > failures && failures > 0, "{successes} successes, {failures} failures");
}

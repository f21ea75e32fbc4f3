//! That the simulated gateways meet takeovers, and that their checks can fail.

use farblock_sim::takeover::{Breach, Omission, play};

#[test]
fn many_runs_have_a_takeover_and_a_seed_replays_its_run() {
    let runs = [(); 2].map(|()| Vec::from_iter((0..100).map(|seed| play(seed, None))));
    assert_eq!(runs[0], runs[1]);
    assert!(runs[0].iter().filter(|it| matches!(it, Ok(1..))).count() > 40);
}

#[test]
fn without_the_blocklist_a_stale_write_lands() {
    assert!((0..100).any(|seed| play(seed, Some(Omission::Blocklist)) == Err(Breach::StaleWrite)));
}

#[test]
fn without_the_lease_a_stale_read_is_served() {
    assert!((0..100).any(|seed| play(seed, Some(Omission::Lease)) == Err(Breach::StaleRead)));
}

//! The fuzzer is only as good as its seeds, so they must go on reaching what they were made for.

use farblock_fuzz::{auth, commands, rdma, replies, store};

#[test]
fn the_seeds_get_every_command_carried_out() {
    let succeeded = Vec::from_iter(commands::seeds().iter().flat_map(|seed| commands::run(seed)));
    let admin = [0x02, 0x06, 0x08, 0x09, 0x0a, 0x0c, 0x18, 0x7f].map(|it| (false, it, false));
    let io = [0, 1, 2, 5, 8, 9, 0x0c, 0x0d, 0x0e, 0x11, 0x15, 0x19].map(|it| (true, it, false));
    let fused = [(true, 5, true), (true, 1, true)];
    for command in [&admin[..], &io, &fused].concat() {
        assert!(succeeded.contains(&command), "{command:x?} never succeeds");
    }
}

#[test]
fn the_seeds_tamper_with_every_kind_of_reply() {
    let outcomes = Vec::from_iter(replies::seeds().iter().map(|seed| replies::run(seed)));
    assert_eq!((outcomes[0].operations, outcomes[0].entries > 0), ((12, 0), true));
    let idle = outcomes.iter().enumerate().filter(|(_, outcome)| outcome.idle_rules > 0);
    assert_eq!(Vec::from_iter(idle.map(|(seed, _)| seed)), [0; 0], "these seeds miss their reply");
}

#[test]
fn the_seeds_connect_both_kinds_of_rdma_queue() {
    assert_eq!(Vec::from_iter(rdma::seeds().iter().map(|seed| rdma::run(seed))), [2, 2, 2]);
}

#[test]
fn the_seeds_get_as_far_as_the_proofs() {
    let verdicts = Vec::from_iter(auth::seeds().iter().flat_map(|seed| auth::run(seed)));
    let count = |text: &str| verdicts.iter().filter(|verdict| verdict.contains(text)).count();
    // Five key files, and four queues that have the key.
    assert_eq!(count("accepted"), 9, "{verdicts:?}");
    // The target's verdict on a wrong proof, and the host's.
    assert!(count("reason 1") >= 8 && count("different key") >= 3, "{verdicts:?}");
}

#[test]
fn the_seeds_are_stores_that_can_be_served() {
    assert_eq!(Vec::from_iter(store::seeds().iter().map(|seed| store::run(seed))), [true; 3]);
}

use std::sync::Arc;

use farblock_nvme::Nqn;
use farblock_nvme::auth::Key;

use super::*;

fn case() -> Arc<Case> {
    let names = Names { host: Nqn::discovery(), subsystem: Nqn::discovery() };
    let keys = Keys { host: Key::generate(None), controller: None };
    Arc::new(Case { names, keys, terms: Terms::default() })
}

/// The errand's tag is the last byte of its address.
fn ask(verifier: &Verifier, case: &Arc<Case>, from: u8, goes_first: bool) {
    let (place, exchange) = (Place { worker: 0, owner: 0, serial: 0 }, Default::default());
    let errand = Errand {
        place,
        tag: from.into(),
        case: Arc::downgrade(case),
        exchange,
        message: Vec::new(),
    };
    verifier.ask(errand, [192, 0, 2, from].into(), goes_first);
}

fn order(verifier: Verifier) -> Vec<u16> {
    let mut waiting = verifier.waiting.into_inner().unwrap();
    std::iter::from_fn(|| waiting.next().map(|it| it.tag)).collect()
}

#[test]
fn a_flood_from_one_address_costs_another_one_turn() {
    let (verifier, case) = (Verifier::default(), case());
    [1, 1, 1, 2, 3].into_iter().for_each(|from| ask(&verifier, &case, from, false));
    assert_eq!(order(verifier), [1, 2, 3, 1, 1]);
}

#[test]
fn hosts_that_are_half_in_go_first_but_shut_nobody_out() {
    let (verifier, case) = (Verifier::default(), case());
    ask(&verifier, &case, 1, false);
    (0..1000).for_each(|_| ask(&verifier, &case, 2, true));
    let order = order(verifier);
    assert_eq!((order.len(), order.iter().position(|&it| it == 1)), (1001, Some(256)));
}

#[test]
fn the_messages_of_closed_queues_do_not_pile_up() {
    let verifier = Verifier::default();
    (0..100).for_each(|_| ask(&verifier, &case(), 1, false));
    assert_eq!(order(verifier), [1]);
}

#[test]
fn endless_work_gets_one_burst_and_then_half_of_the_time() {
    let (work, idle) = (Duration::from_millis(10), Duration::from_secs(3600));
    let (mut budget, mut now, mut rests) = (Budget::default(), idle, Vec::new());
    for _ in 0..1100 {
        now += work;
        rests.push(budget.spend(work, now));
        now += rests[rests.len() - 1];
    }
    assert_eq!(rests.iter().position(|it| !it.is_zero()), Some(100));
    assert_eq!(now - idle, Duration::from_secs(21));
}

use std::sync::Arc;

use farblock_nvme::Nqn;
use farblock_nvme::auth::Key;

use super::*;

fn params() -> Arc<AuthParams> {
    let names = Names { host: Nqn::discovery(), subsystem: Nqn::discovery() };
    let keys = Keys::new(Key::generate(None), None);
    Arc::new(AuthParams { names, keys, terms: Terms::default() })
}

/// The job's tag is the last byte of its address.
fn submit(auth_workers: &AuthWorkers, params: &Arc<AuthParams>, from: u8, has_priority: bool) {
    let (handle, exchange) = (QueueHandle { worker: 0, conn_id: 0, serial: 0 }, Default::default());
    let job = AuthJob {
        handle,
        tag: from.into(),
        params: Arc::downgrade(params),
        exchange,
        message: Vec::new(),
    };
    auth_workers.submit(job, [192, 0, 2, from].into(), has_priority);
}

fn order(auth_workers: AuthWorkers) -> Vec<u16> {
    let mut waiting = auth_workers.waiting.into_inner().unwrap();
    std::iter::from_fn(|| waiting.next().map(|it| it.tag)).collect()
}

#[test]
fn a_flood_from_one_address_costs_another_one_turn() {
    let (auth_workers, params) = (AuthWorkers::default(), params());
    [1, 1, 1, 2, 3].into_iter().for_each(|from| submit(&auth_workers, &params, from, false));
    assert_eq!(order(auth_workers), [1, 2, 3, 1, 1]);
}

#[test]
fn hosts_that_are_half_in_go_first_but_shut_nobody_out() {
    let (auth_workers, params) = (AuthWorkers::default(), params());
    submit(&auth_workers, &params, 1, false);
    (0..1000).for_each(|_| submit(&auth_workers, &params, 2, true));
    let order = order(auth_workers);
    assert_eq!((order.len(), order.iter().position(|&it| it == 1)), (1001, Some(256)));
}

#[test]
fn the_messages_of_closed_queues_do_not_pile_up() {
    let auth_workers = AuthWorkers::default();
    (0..100).for_each(|_| submit(&auth_workers, &params(), 1, false));
    assert_eq!(order(auth_workers), [1]);
}

use std::time::Duration;

use farblock_fabric::{Endpoint, Transport};
use proptest::prelude::*;

use super::*;

const HOSTS: usize = 4;

#[derive(Clone, Debug)]
enum Step {
    Connect,
    Write(Range<u64>),
    Land,
    Feed,
    Fence,
    Reset,
    Close,
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => Just(Step::Connect),
        6 => (0..12u64, 1..4u64).prop_map(|(start, length)| Step::Write(start..start + length)),
        2 => Just(Step::Land),
        2 => Just(Step::Feed),
        1 => Just(Step::Fence),
        1 => Just(Step::Reset),
        2 => Just(Step::Close),
        2 => (0..700u64).prop_map(Step::Wait),
    ]
}

/// A controller with one I/O queue, as the model knows it.
struct Queue {
    controller: Arc<Controller>,
    handle: QueueHandle,
    alive_until: Timestamp,
    closed: bool,
    running: Vec<(u16, Extent)>,
}

fn host(name: &str) -> Host {
    let peer = Endpoint { transport: Transport::Tcp, socket: ([127, 0, 0, 1], 1).into() };
    Host { nqn: name.parse().unwrap(), id: [1; 16], peer }
}

fn connect(controllers: &ControllerTable, serial: u64, now: Timestamp) -> Queue {
    let (admin, handle) = (
        QueueHandle { worker: 0, conn_id: 0, serial },
        QueueHandle { worker: 0, conn_id: 1, serial },
    );
    let controller =
        controllers.create((host("a"), Port::new(host("a").peer, 1).into()), admin, now).unwrap();
    controllers.set_kato_ms(&controller, 1000, now);
    controller.is_authenticated.set(false).unwrap();
    controllers.allow_io(&controller, 1, now);
    controllers.join((controller.id, Qid(1)), &host("a"), handle, now).unwrap();
    let alive_until = now + Duration::from_millis(1000);
    Queue { controller, handle, alive_until, closed: false, running: Vec::new() }
}

fn controllers() -> ControllerTable {
    ControllerTable::new(Arc::new(Mailboxes::new(1)), 1..=200)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn the_gate_holds_a_write_exactly_while_a_dead_queue_could_overtake_it(
        steps in prop::collection::vec((0..HOSTS, step()), 1..80),
    ) {
        let (controllers, mut now) = (controllers(), Timestamp(1));
        let mut queues: Vec<_> = (0..HOSTS as u64).map(|serial| connect(&controllers, 100 + serial, now)).collect();
        for ((index, step), tag) in steps.into_iter().zip(0u16..) {
            let at_risk = |extent: &Extent| queues.iter().any(|it| match it.closed {
                true => it.running.iter().any(|(_, write)| write.bytes.clone().any(|at| extent.bytes.contains(&at))),
                false => it.alive_until <= now,
            });
            let expected = if let Step::Write(bytes) = &step { !at_risk(&Extent { nsid: Nsid(1), bytes: bytes.clone() }) } else { false };
            let queue = &mut queues[index];
            match step {
                Step::Connect if queue.closed && queue.running.is_empty() => *queue = connect(&controllers, tag.into(), now),
                Step::Write(bytes) if !queue.closed => {
                    let extent = Extent { nsid: Nsid(1), bytes };
                    prop_assert_eq!(controllers.admits(&extent, now), expected);
                    queue.running.extend(expected.then_some((tag, extent)));
                }
                Step::Land => {
                    if let Some((tag, _)) = queue.running.pop() && queue.closed {
                        controllers.orphan_completed(queue.handle, tag, now);
                    }
                }
                Step::Feed => {
                    let fed = queue.controller.reset_keep_alive(now);
                    if now < queue.alive_until {
                        prop_assert!(fed);
                        queue.alive_until = now + Duration::from_millis(1000);
                    }
                }
                Step::Fence => {
                    let drained = controllers.fence(queue.controller.id, queue.controller.token, &host("a"), now);
                    prop_assert_eq!(drained, Some(queue.closed && queue.running.is_empty()));
                    queue.alive_until = Timestamp(0);
                }
                Step::Reset => {
                    controllers.stop_io(&queue.controller, now);
                    queue.alive_until = Timestamp(0);
                }
                Step::Close if !queue.closed => {
                    controllers.leave(&queue.controller, (Qid(1), queue.handle), queue.running.iter().cloned(), now);
                    queue.closed = true;
                }
                Step::Wait(ms) => now = now + Duration::from_millis(ms),
                _ => {}
            }
        }
    }
}

#[test]
fn a_host_can_neither_fence_nor_join_another_hosts_controller() {
    let (controllers, now) = (controllers(), Timestamp(1));
    let Queue { controller, handle, .. } = connect(&controllers, 1, now);
    assert_eq!(controllers.fence(controller.id, controller.token, &host("b"), now), None);
    let joined = controllers.join((controller.id, Qid(1)), &host("b"), handle, now);
    assert_eq!(joined.err(), Some(JoinError::NoSuchController));
    assert_eq!(controllers.io_queues(&controller), 1);
}

#[test]
fn controller_ids_stay_within_their_range_until_it_is_used_up() {
    let (controllers, now) =
        (ControllerTable::new(Arc::new(Mailboxes::new(1)), 500..=502), Timestamp(77_777));
    let mut ids = [1, 2, 3].map(|serial| connect(&controllers, serial, now).controller.id.0);
    ids.sort();
    assert_eq!(ids, [500, 501, 502]);
    let (origin, handle) = (
        (host("a"), Port::new(host("a").peer, 1).into()),
        QueueHandle { worker: 0, conn_id: 0, serial: 4 },
    );
    assert!(controllers.create(origin, handle, now).is_none());
}

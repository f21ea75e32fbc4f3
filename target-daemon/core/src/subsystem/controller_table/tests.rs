use std::ops::Range;
use std::time::Duration;

use farblock_fabric::{Endpoint, Transport};
use proptest::prelude::*;

use super::*;
use crate::mailbox::Drain;
use crate::namespace::range_lock::{RangeLock, RangeLockGuard};

const HOSTS: usize = 4;

#[derive(Clone, Debug)]
enum Step {
    Connect,
    Write(Range<u64>),
    Land,
    KeepAlive,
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
        2 => Just(Step::KeepAlive),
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
    running: Vec<Range<u64>>,
    /// What each of `running` holds once the queue has closed.
    orphans: Vec<(RangeLockGuard, Arc<Drain>)>,
}

fn host(name: &str) -> Host {
    let peer = Endpoint { transport: Transport::Tcp, socket: ([127, 0, 0, 1], 1).into() };
    Host { nqn: name.parse().unwrap(), name: name.into(), id: [1; 16], peer }
}

fn connect(controllers: &ControllerTable, serial: u64, now: Timestamp) -> Queue {
    let (admin, handle) = (
        QueueHandle { worker: 0, conn_id: 0, serial },
        QueueHandle { worker: 0, conn_id: 1, serial },
    );
    let controller = controllers
        .create(
            (host("a"), Port { endpoint: host("a").peer, id: 1, name: None, tls: false }.into()),
            admin,
            now,
        )
        .unwrap();
    controllers.set_kato_ms(&controller, 1000, now);
    controller.is_authenticated.set(false).unwrap();
    controllers.allow_io(&controller, 1, now);
    controllers.join((controller.id, Qid(1)), &host("a"), handle, now).unwrap();
    let alive_until = now + Duration::from_millis(1000);
    Queue {
        controller,
        handle,
        alive_until,
        closed: false,
        running: Vec::new(),
        orphans: Vec::new(),
    }
}

fn controllers() -> ControllerTable {
    ControllerTable::new(Arc::new(Mailboxes::new(1)), Arc::default(), 1..=200)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn the_gate_holds_a_write_exactly_while_a_dead_queue_could_overtake_it(
        steps in prop::collection::vec((0..HOSTS, step()), 1..80),
    ) {
        let (controllers, mut now) = (controllers(), Timestamp(1));
        let write_lock = Arc::<RangeLock>::default();
        let mut queues =
            Vec::from_iter((100..).take(HOSTS).map(|serial| connect(&controllers, serial, now)));
        for ((index, step), serial) in steps.into_iter().zip(0..) {
            let is_at_risk = |bytes: &Range<u64>| queues.iter().any(|it| match it.closed {
                true => it.running.iter().cloned().flatten().any(|at| bytes.contains(&at)),
                false => it.alive_until <= now,
            });
            let expected = matches!(&step, Step::Write(bytes) if !is_at_risk(bytes));
            let queue = &mut queues[index];
            match step {
                Step::Connect if queue.closed && queue.running.is_empty() => {
                    *queue = connect(&controllers, serial, now);
                }
                Step::Write(bytes) if !queue.closed => {
                    let starts = controllers.is_open(now) && !write_lock.overlaps(&bytes);
                    prop_assert_eq!(starts, expected);
                    queue.running.extend(starts.then_some(bytes));
                }
                Step::Land => drop((queue.running.pop(), queue.orphans.pop())),
                Step::KeepAlive => {
                    let is_alive = queue.controller.reset_keep_alive(now);
                    if now < queue.alive_until {
                        prop_assert!(is_alive);
                        queue.alive_until = now + Duration::from_millis(1000);
                    }
                }
                Step::Fence => {
                    let drained = controllers.fence(queue.controller.id, queue.controller.token, &host("a").key(), now);
                    prop_assert_eq!(drained, if queue.closed && queue.running.is_empty() { Fenced::Drained } else { Fenced::Draining });
                    queue.alive_until = Timestamp(0);
                }
                Step::Reset => {
                    controllers.stop_io(&queue.controller, now);
                    queue.alive_until = Timestamp(0);
                }
                Step::Close if !queue.closed => {
                    let (drain, draining) = Drain::local();
                    let orphan = |bytes| (write_lock.insert_orphan(bytes), drain.clone());
                    queue.orphans = queue.running.iter().cloned().map(orphan).collect();
                    controllers.leave(&queue.controller, (Qid(1), queue.handle), Some(draining), now);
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
    assert_eq!(
        controllers.fence(controller.id, controller.token, &host("b").key(), now),
        Fenced::Denied
    );
    let joined = controllers.join((controller.id, Qid(1)), &host("b"), handle, now);
    assert_eq!(joined.err(), Some(JoinError::NoSuchController));
    assert_eq!(controllers.io_queues(&controller), 1);
}

#[test]
fn controller_ids_stay_within_their_range_until_it_is_used_up() {
    let (controllers, now) = (
        ControllerTable::new(Arc::new(Mailboxes::new(1)), Arc::default(), 500..=502),
        Timestamp(77_777),
    );
    let mut ids = [1, 2, 3].map(|serial| connect(&controllers, serial, now).controller.id.0);
    ids.sort();
    assert_eq!(ids, [500, 501, 502]);
    let (origin, handle) = (
        (host("a"), Port { endpoint: host("a").peer, id: 1, name: None, tls: false }.into()),
        QueueHandle { worker: 0, conn_id: 0, serial: 4 },
    );
    assert!(controllers.create(origin, handle, now).is_none());
}

#[test]
fn a_hung_write_of_a_closed_queue_keeps_no_io_of_its_subsystem_at_the_lock() {
    let (controllers, now) = (controllers(), Timestamp(1));
    let Queue { controller, handle, .. } = connect(&controllers, 1, now);
    let fence = || controllers.fence(controller.id, controller.token, &host("a").key(), now);
    assert_eq!((fence(), controllers.is_open(now)), (Fenced::Draining, false));

    let (hung_write, draining) = Drain::local();
    controllers.leave(&controller, (Qid(1), handle), Some(draining), now);
    assert!(now.0 < controllers.open_until.load(SeqCst));
    assert_eq!(fence(), Fenced::Draining);

    drop(hung_write);
    assert_eq!(fence(), Fenced::Drained);
}

//! The life of a controller: connecting, enabling, keep-alive, events, reset and shutdown.

use std::time::{Duration, Instant};

use farblock_nvme::admin::{AdminOpcode, FeatureId, Features, Identify, Subject};
use farblock_nvme::fabrics::{ANY_CONTROLLER, Configuration, ControllerStatus, Property};
use farblock_nvme::{Command, Status};
use farblock_tests::fixtures::tcp::memory_target;
use farblock_tests::raw::{Data, Host};
use farblock_tests::{HOST, NQN, OTHER_HOST, Serve, wait_until};

#[test]
fn a_bad_connect_names_its_parameter() {
    let target = memory_target();
    let host = Host::new(target.tcp());
    let mut controller = host.connect();
    let refusal = |host: &Host, id, queue, depth| {
        let (_, reply) = host.try_connect(id, queue, depth);
        (reply.status().into_bits(), reply.completion.result.get())
    };
    let lost = Host { subsystem: "nqn.2026-12.org.example:none".into(), ..host.clone() };
    assert_eq!(refusal(&lost, ANY_CONTROLLER, 0, 32), (0x182, 0x1_0100));
    assert_eq!(refusal(&host, controller.id + 1, 1, 8), (0x182, 0x1_0010));
    assert_eq!(refusal(&host, controller.id, 1, 1), (0x182, 44));
    let deepest = controller.property(Property::CAPABILITIES) as u16 + 1;
    assert_eq!(refusal(&host, controller.id, 1, deepest + 1), (0x182, 44));

    let other = Host { name: OTHER_HOST.into(), ..host.clone() };
    assert_ne!(refusal(&other, controller.id, 1, 8).0, 0, "another host's controller");
    let mut queue = controller.queue(1, deepest);
    assert_ne!(refusal(&host, controller.id, 1, 8).0, 0, "a queue that exists");
    queue.read(0, 512).result();

    let status = target.controllers();
    let [status] = &status[..] else { panic!("{status:?}") };
    assert!(status["id"] == controller.id && status["host_nqn"] == HOST, "{status}");
    assert_eq!(status["io_queues"], 1);
}

#[test]
fn a_host_with_no_name_gets_in_only_where_any_host_may() {
    let unnamed = |address| Host { name: String::new(), ..Host::new(address) };
    let open = memory_target();
    unnamed(open.tcp()).connect().queue(1, 8).read(0, 512).result();

    let subsystem = format!(
        "[[subsystem]]\nnqn = '{NQN}'\n[[subsystem.host]]\nnqn = '{HOST}'\n\
         [[subsystem.namespace]]\nid = 1\nmemory = '1M'"
    );
    let guarded = Serve::config(&subsystem).start();
    let (_, reply) = unnamed(guarded.tcp()).try_connect(ANY_CONTROLLER, 0, 32);
    assert_eq!(reply.status(), Status::CONNECT_INVALID_HOST);
}

#[test]
fn a_controller_serves_only_between_enabling_and_reset() {
    let target = memory_target();
    let host = Host::new(target.tcp());
    let mut controller = host.connect_disabled();
    let identify = Command::new(AdminOpcode::IDENTIFY.0, 0, Identify::new(Subject::CONTROLLER));
    let early = controller.admin.execute(identify, Data::Expect(4096));
    assert_eq!(early.status(), Status::SEQUENCE_ERROR);
    assert!(!host.try_connect(controller.id, 1, 8).1.status().is_success());

    controller.configure(Configuration::STANDARD.with_enable(true));
    wait_until("the controller to be ready", || controller.status().ready());
    let mut queue = controller.queue(1, 8);
    queue.read(0, 512).result();

    controller.configure(Configuration::STANDARD);
    wait_until("the reset", || !controller.status().ready());
    queue.connection.expect_close();
}

#[test]
fn shutdown_completes_after_the_io_queues_have_closed() {
    let target = memory_target();
    let mut controller = Host::new(target.tcp()).connect();
    drop(controller.queue(1, 8));
    controller.configure(Configuration::STANDARD.with_enable(true).with_shutdown(1));
    wait_until("the shutdown", || controller.status().shutdown() == ControllerStatus::SHUT_DOWN);
}

#[test]
fn losing_the_admin_queue_closes_the_others() {
    let target = memory_target();
    let mut queue = Host::new(target.tcp()).connect().queue(1, 8);
    queue.connection.expect_close();
}

#[test]
fn a_silent_host_loses_every_queue_after_its_timeout() {
    let target = memory_target();
    // A later command may count from a little before it was sent, but never from before this.
    let start = Instant::now();
    let mut controller = Host { keep_alive_ms: 3000, ..Host::new(target.tcp()) }.connect();
    let mut queue = controller.queue(1, 8);
    controller.execute(AdminOpcode::KEEP_ALIVE, Features::default()).result();
    queue.connection.expect_close();
    assert!(start.elapsed() >= Duration::from_secs(3), "after only {:?}", start.elapsed());
    controller.admin.connection.expect_close();
    wait_until("the controller to go", || target.controllers().is_empty());
}

#[test]
fn keep_alives_or_other_traffic_keep_a_controller() {
    let target = memory_target();
    let host = Host { keep_alive_ms: 3000, ..Host::new(target.tcp()) };
    let (mut idle, busy, start) = (host.connect(), host.connect(), Instant::now());
    let mut queue = busy.queue(1, 8);
    wait_until("twice the timeout to pass", || {
        idle.execute(AdminOpcode::KEEP_ALIVE, Features::default()).result();
        queue.read(0, 512).result();
        start.elapsed() > Duration::from_secs(7)
    });
}

#[test]
fn event_requests_wait_up_to_their_limit_and_block_nothing() {
    let target = memory_target();
    let mut controller = Host::new(target.tcp()).connect();
    assert_eq!(controller.identify().event_requests_less_one, 3);
    let request = Command::new(AdminOpcode::EVENT_REQUEST.0, 0, Features::default());
    for _ in 0..4 {
        controller.admin.submit(request, Data::None);
    }
    assert_eq!(
        controller.admin.execute(request, Data::None).status(),
        Status::EVENT_LIMIT_EXCEEDED
    );
    let timer = Features::new(FeatureId::KEEP_ALIVE_TIMER, 0);
    assert_eq!(controller.execute(AdminOpcode::GET_FEATURES, timer).result(), 600_000);

    drop(controller);
    wait_until("the controller to go", || target.controllers().is_empty());
}

//! Hosts that stop doing their part hold a bounded part of the memory, and only for a time.

use std::collections::HashMap;
use std::sync::mpsc;
use std::thread;

use farblock_nvme::admin::{AdminOpcode, GetLogPage};
use farblock_nvme::fabrics::{Connect, FabricsType};
use farblock_nvme::log::LogId;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::tcp::{Digests, PduKind};
use farblock_nvme::{ALL_NAMESPACES, Command};
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::misbehaving::{Bystander, data_pdu, serve, write_pdu};
use farblock_tests::raw::{Connection, Controller, Data, Host, Queue, block_command, fused};
use farblock_tests::{KIB, MIB, NQN, Target, wait_until};

/// What the target may grow by besides `buffer_memory`: its namespace, the connections' own state,
/// and the rounding of the pool to huge pages.
const OVERHEAD: usize = 8 * MIB;

/// How many hosts other than the bystander still have an I/O queue.
fn still_connected(target: &Target) -> usize {
    target.controllers().iter().filter(|it| it["io_queues"] != 0).count() - 1
}

/// A queue that has sent all of a capsule but its last byte, and that byte.
fn cut_capsule(controller: &Controller, queue_id: u16, start: u64, data: &[u8]) -> (Queue, u8) {
    let mut queue = controller.queue(queue_id, 8);
    let write = block_command(IoOpcode::WRITE, start, data.len() as u32 / 512);
    let (_, mut pdu) = queue.prepare(write, Data::InCapsule(data));
    let last = pdu.pop().unwrap();
    queue.connection.send(&pdu);
    (queue, last)
}

#[test]
fn each_kind_of_silence_ends_at_its_deadline_while_another_host_works() {
    let mut target = serve("").start();
    let mut bystander = Bystander::connect(&target);
    let [mute, deaf, halting] =
        ["mute", "deaf", "halting"].map(|it| Host::named(target.tcp(), it).connect());
    let mut unsent = mute.queue(1, 8).connection;
    unsent.send(&write_pdu(&unsent, 1, 0, MIB));
    let mut unread = deaf.queue(1, 64);
    (0..60)
        .for_each(|_| _ = unread.submit(block_command(IoOpcode::READ, 0, 2048), Data::Expect(MIB)));
    let offenders = [
        Connection::silent(target.tcp()),
        Connection::open(target.tcp(), Digests::new()),
        unsent,
        unread.connection,
        cut_capsule(&halting, 1, 0, &[1; 512]).0.connection,
    ];
    bystander.is_unharmed();
    assert!(!offenders.iter().any(Connection::is_closed));

    wait_until("every deadline", || {
        bystander.moves(16 * KIB);
        offenders.iter().all(Connection::is_closed)
    });
    target.process.logs(&["did not connect", "30 s"]);
    target.process.logs(&["example:mute", "did not deliver", "30 s"]);
    target.process.logs(&["example:deaf", "stalled", "30 s"]);
    target.process.logs(&["example:halting", "stalled", "30 s"]);
    assert_same(&bystander.queue.read(0, MIB).into_data(), &vec![0; MIB]);
}

/// Runs `scene` once 24 hosts have each sent 60 writes of 1 MiB, of which they never send the last block.
fn with_24_stalled_hosts(
    keys: &str,
    buffer_memory: usize,
    max_depth: &str,
    scene: impl FnOnce(&Target, &mut Bystander),
) {
    let mut target = serve(keys).start();
    target.ask(format!("namespace limit {NQN} 1 --max-depth {max_depth}")).succeeds();
    let (mut bystander, idle) = (Bystander::connect(&target), target.process.memory("VmRSS"));
    let controllers = Vec::from_iter((0..24).map(|it| Host::named(target.tcp(), it).connect()));
    let connections = Vec::from_iter(controllers.iter().map(|it| it.queue(1, 64).connection));
    let (taken, all_taken) = mpsc::channel();
    for mut connection in connections {
        let taken = taken.clone();
        // The last is out of range, so its answer says that the others have been taken on.
        let starts = [0; 60].into_iter().chain([u64::MAX]);
        let pdus = (0..).zip(starts).flat_map(|(id, start)| write_pdu(&connection, id, start, MIB));
        connection.send(&Vec::from_iter(pdus));
        thread::spawn(move || {
            while let Some(pdu) = connection.receive() {
                if pdu.common.kind == PduKind::READY_TO_TRANSFER {
                    connection.send(&data_pdu(&connection, &pdu.header(), 0, &vec![1; MIB - 512]));
                } else {
                    _ = taken.send(());
                }
            }
        });
    }
    drop(taken);
    assert_eq!(all_taken.iter().take(24).count(), 24);
    scene(&target, &mut bystander);
    let grown = target.process.memory("VmHWM") - idle;
    println!("the target grew by {} MiB", grown / MIB);
    assert!(grown <= buffer_memory + OVERHEAD);
    assert!(!target.stop().stderr.contains("30 s"), "a deadline has passed");
}

#[test]
fn twenty_four_hosts_that_stall_60_large_writes_each_hold_up_no_other() {
    // With no limit on their depth, they take all the memory that they can.
    for max_depth in ["default", "65535"] {
        with_24_stalled_hosts("", 256 * MIB, max_depth, |target, bystander| {
            (0..20).for_each(|_| bystander.is_unharmed());
            Bystander::connect(target).is_unharmed();
            wait_until("the second bystander to go", || target.controllers().len() == 25);
            assert_eq!(still_connected(target), 24);
        });
    }
}

#[test]
fn with_less_memory_than_one_write_of_each_only_long_transfers_wait_for_evictions() {
    with_24_stalled_hosts("buffer_memory = '16M'", 16 * MIB, "65535", |target, bystander| {
        (0..20).for_each(|_| bystander.moves(128 * KIB));
        // In line behind the others, it would have had to wait until 13 were gone.
        assert!(still_connected(target) > 11);
        bystander.is_unharmed();
        assert!(target.process.log().contains("while others waited"));
    });
}

#[test]
fn capsules_that_stop_halfway_leave_room_for_others_and_can_be_finished() {
    let target = serve("buffer_memory = '3M'").start();
    let (mut bystander, controller) =
        (Bystander::connect(&target), Host::new(target.tcp()).connect());
    // Together they are half as large again as the memory for capsules.
    let data = pattern(1, MIB);
    let parts = || (0..).step_by(32).zip(data.chunks(16 * KIB));
    let cut = (1..).zip(parts().cycle().take(96));
    let queues =
        Vec::from_iter(cut.map(|(id, (start, part))| cut_capsule(&controller, id, start, part)));
    bystander.is_unharmed();
    Bystander::connect(&target).is_unharmed();
    for (mut queue, last) in queues {
        queue.connection.send(&[last]);
        queue.next_reply().expect("it has been evicted").result();
    }
    assert_same(&bystander.queue.read(0, MIB).into_data(), &data);
}

#[test]
fn admin_data_that_is_never_read_or_never_sent_leaves_room_for_others() {
    let target = serve("buffer_memory = '8M'").start();
    let (mut bystander, host) = (Bystander::connect(&target), Host::new(target.tcp()));
    let mut strangers =
        [(); 16].map(|()| Queue::new(Connection::open(target.tcp(), Digests::new())));
    for queue in &mut strangers {
        let connect = FabricsType::CONNECT.command(Connect::default());
        (0..30).for_each(|_| _ = queue.submit(connect, Data::OnRequest(&[0; KIB])));
    }
    let log = GetLogPage::new(LogId::HEALTH, 0, 16 * KIB as u32);
    let log = Command::new(AdminOpcode::GET_LOG_PAGE.0, ALL_NAMESPACES, log);
    let mut deaf = [(); 8].map(|()| host.connect());
    // Each goes on until it has filled its socket, and then overruns its queue.
    while let [first, ..] = &deaf
        && !first.admin.connection.is_closed()
    {
        for controller in &mut deaf {
            (0..8).for_each(|_| _ = controller.admin.submit(log, Data::Expect(16 * KIB)));
        }
        bystander.moves(16 * KIB);
    }
    Bystander::connect(&target).is_unharmed();
    assert!(!strangers.iter().any(|it| it.connection.is_closed()));
}

/// A target with 8 MiB, whose namespace 2 takes one command in a second.
fn capped() -> Target {
    let target = serve("buffer_memory = '8M'").start();
    target
        .ask(format!("namespace add {NQN} --memory 64M --block-size 512 --max-iops 1"))
        .succeeds();
    target
}

/// For that namespace's part with this index, of 16 KiB.
fn command(opcode: IoOpcode, index: usize) -> Command {
    let mut command = block_command(opcode, index as u64 * 32, 32);
    command.nsid = 2.into();
    command
}

#[test]
fn small_writes_behind_a_cap_wait_in_their_sockets_and_none_fails() {
    let target = capped();
    let (mut bystander, controller) =
        (Bystander::connect(&target), Host::new(target.tcp()).connect());
    let (data, idle) = (pattern(1, 64 * MIB), target.process.memory("VmRSS"));
    let part = |index: usize| &data[index * 16 * KIB..][..16 * KIB];
    let write = |index| (command(IoOpcode::WRITE, index), Data::InCapsule(part(index)));
    thread::scope(|scope| {
        for number in 0..16 {
            let mut queue = controller.queue(number as u16 + 1, 256);
            let writes: [_; 250] = std::array::from_fn(|it| write(number * 250 + it));
            scope.spawn(move || assert_eq!(queue.statuses(writes), [0; 250]));
        }
        // Each of these takes turns with those, which have all been sent or are held up by then.
        assert_eq!(bystander.queue.statuses([4000, 4001].map(write)), [0; 2]);
        bystander.is_unharmed();
        let grown = target.process.memory("VmHWM") - idle;
        target.ask(format!("namespace limit {NQN} 2 --max-iops none")).succeeds();
        assert!(grown <= 8 * MIB + OVERHEAD, "the target grew by {} MiB", grown / MIB);
    });
    for index in 0..4002 {
        let read = bystander.queue.execute(command(IoOpcode::READ, index), Data::Expect(16 * KIB));
        assert_same(&read.into_data(), part(index));
    }
}

#[test]
fn small_writes_on_queues_that_must_be_read_are_dropped_beyond_their_hosts_spill_limit() {
    let mut target = capped();
    let host = Host::new(target.tcp());
    let (mut bystander, controller) = (Bystander::connect(&target), host.connect());
    let (data, idle) = (pattern(1, 64 * MIB), target.process.memory("VmRSS"));
    let part = |index: usize| &data[index * 16 * KIB..][..16 * KIB];
    let submit = |queue: &mut Queue, index| {
        (queue.submit(command(IoOpcode::WRITE, index), Data::InCapsule(part(index))), index)
    };
    let mut queues = Vec::from_iter((0..16).map(|number| {
        let mut queue = controller.queue(number as u16 + 1, 256);
        // The data of this write is never sent, and could come after any of the others.
        queue.connection.send(&write_pdu(&queue.connection, 1, 0, 4 * KIB));
        assert_eq!(queue.connection.receive().unwrap().common.kind, PduKind::READY_TO_TRANSFER);
        let sent =
            HashMap::<_, _>::from_iter((0..250).map(|it| submit(&mut queue, number * 250 + it)));
        (queue, sent)
    }));
    // A write has gone through, or is to be sent again.
    let mut refused = 0;
    let mut settle = |queue: &mut Queue, sent: &mut HashMap<u16, usize>| {
        let completion = queue.next_reply().unwrap().completion;
        let index = sent.remove(&completion.id.get());
        match (index, completion.status().into_bits()) {
            (Some(index), 0x300) => {
                refused += 1;
                sent.extend([submit(queue, index)]);
            }
            (_, status) => assert_eq!(status, 0),
        }
        index
    };
    for (queue, sent) in &mut queues {
        // This is answered once the target has read all before it.
        queue.submit(block_command(IoOpcode::READ, 0, 1), Data::Expect(512));
        while settle(queue, sent).is_some() {}
    }
    bystander.is_unharmed();
    // A command that need not wait succeeds, though its host has reached its spill limit.
    let [compare, write] = [(1, IoOpcode::COMPARE), (2, IoOpcode::WRITE)]
        .map(|(half, opcode)| fused(half, block_command(opcode, 0, 8)));
    let pair =
        [(compare, Data::InCapsule(&[0; 4 * KIB])), (write, Data::InCapsule(&data[..4 * KIB]))];
    assert_eq!(controller.queue(17, 8).statuses(pair), [0, 0]);
    assert_same(&bystander.queue.read(0, 4 * KIB).into_data(), &data[..4 * KIB]);
    let others = (command(IoOpcode::WRITE, 4000), Data::InCapsule(part(4000)));
    assert_eq!(bystander.queue.statuses([others]), [0], "another host's write must not be dropped");
    let grown = target.process.memory("VmHWM") - idle;
    assert!(grown <= (8 + 32) * MIB + OVERHEAD, "the target grew by {} MiB", grown / MIB);

    target.ask(format!("namespace limit {NQN} 2 --max-iops none")).succeeds();
    for (queue, sent) in &mut queues {
        while !sent.is_empty() {
            settle(queue, sent);
        }
    }
    // Under 34 MiB of their data can have been kept.
    assert!(refused >= 1800, "{refused}");
    target.process.logs(&[&host.name, "send a command again", "buffer_memory"]);
    for index in 0..4000 {
        let read = bystander.queue.execute(command(IoOpcode::READ, index), Data::Expect(16 * KIB));
        assert_same(&read.into_data(), part(index));
    }
}

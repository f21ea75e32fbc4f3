//! A host that breaks the rules of its queue, or vanishes, hurts only itself.

use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::tcp::{Digests, PduKind, ResponsePdu, Transfer};
use farblock_tests::data::{Random, assert_same, pattern};
use farblock_tests::fixtures::misbehaving::{Bystander, assert_flat, data_pdu, serve, write_pdu};
use farblock_tests::raw::{Data, Host, block_command};
use farblock_tests::{KIB, MIB};

#[test]
fn a_host_that_overruns_its_queue_loses_that_connection() {
    let mut target = serve("").start();
    let (mut bystander, controller) =
        (Bystander::connect(&target), Host::new(target.tcp()).connect());
    let mut connection = controller.queue(1, 4).connection;
    for id in 0..4 {
        connection.send(&write_pdu(&connection, id, 0, 4 * KIB));
        assert_eq!(connection.receive().unwrap().common.kind, PduKind::READY_TO_TRANSFER);
    }
    connection.send(&write_pdu(&connection, 4, 0, 4 * KIB));
    connection.expect_close();
    target.process.logs(&["queue 1", "more commands than its queue holds"]);

    // These are answered at once, so only the answers pile up.
    let mut connection = controller.queue(2, 4).connection;
    let flood = write_pdu(&connection, 0, u64::MAX, 512).repeat(1000);
    while !connection.is_closed() {
        connection.send(&flood);
    }
    target.process.logs(&["queue 2", "takes no responses"]);
    bystander.is_unharmed();
    controller.queue(3, 4).read(0, 512).result();
}

#[test]
fn writes_that_share_a_command_id_keep_their_own_tags_and_data() {
    let target = serve("").start();
    let (mut bystander, controller) =
        (Bystander::connect(&target), Host::new(target.tcp()).connect());
    let mut queue = controller.queue(1, 16);
    let connection = &mut queue.connection;
    // Their lengths tell the requests apart.
    let writes =
        Vec::from_iter((1..=8).map(|index| (index * 64, pattern(index, index as usize * KIB))));
    let requests = Vec::from_iter(writes.iter().map(|(start, data)| {
        connection.send(&write_pdu(connection, 7, *start, data.len()));
        let request: Transfer = connection.receive().unwrap().header();
        assert_eq!((request.command_id.get(), request.length.get() as usize), (7, data.len()));
        request
    }));
    for (request, (_, data)) in requests.iter().zip(&writes) {
        connection.send(&data_pdu(connection, request, 0, &data[..512]));
    }
    bystander.is_unharmed();
    for (request, (_, data)) in requests.iter().zip(&writes).rev() {
        connection.send(&data_pdu(connection, request, 512, &data[512..]));
        let completion = connection.receive().unwrap().header::<ResponsePdu>().completion;
        assert_eq!((completion.id.get(), completion.status().into_bits()), (7, 0));
    }
    for (start, data) in &writes {
        assert_same(&queue.read(*start, data.len()).into_data(), data);
    }

    // The tag of a write that is over leads to no buffer.
    let connection = &mut queue.connection;
    connection.send(&data_pdu(connection, &requests[0], 0, &[0; KIB]));
    assert!(connection.expect_close().is_some());
    bystander.is_unharmed();
}

#[test]
fn five_thousand_hosts_that_vanish_mid_transfer_leave_nothing_behind() {
    // Connection permits or buffers that leaked would soon run out.
    let target = serve("buffer_memory = '3M'\nmax_connections = 64").start();
    let (mut bystander, mut random) = (Bystander::connect(&target), Random::new(1));
    let data = pattern(1, 64 * KIB);
    bystander.is_unharmed();
    assert_flat(&target.process, 5000, |visit| {
        let digests = Digests::from_bits(visit as u8 % 4);
        let controller = Host { digests, ..Host::named(target.tcp(), visit) }.connect();
        let mut queue = controller.queue(1, 16);
        queue.connection.send(&write_pdu(&queue.connection, 1, 0, data.len()));
        let request = queue.connection.receive().unwrap().header();
        for _ in 0..random.below(4) {
            queue.submit(block_command(IoOpcode::READ, 0, 128), Data::Expect(data.len()));
        }
        let in_capsule = Data::InCapsule(&data[..16 * KIB]);
        let pdu = match random.below(2) {
            0 => queue.prepare(block_command(IoOpcode::WRITE, 0, 32), in_capsule).1,
            _ => data_pdu(&queue.connection, &request, 0, &data),
        };
        queue.connection.send(&pdu[..random.below(pdu.len())]);
        match random.below(3) {
            0 => queue.connection.reset(),
            1 => controller.admin.connection.reset(),
            _ => {}
        }
        if visit % 500 == 0 {
            bystander.is_unharmed();
        }
    });
    assert_eq!(target.controllers().len(), 1);
    assert_same(&bystander.queue.read(0, data.len()).into_data(), &[0; 64 * KIB]);
    // This needs every page of the memory for transfers.
    let (compare, same) = (block_command(IoOpcode::COMPARE, 0, 2048), vec![0; MIB]);
    bystander.queue.execute(compare, Data::OnRequest(&same)).result();
}

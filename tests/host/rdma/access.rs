//! Authentication and fencing.

use std::fs;

use farblock_nvme::auth::Key;
use farblock_nvme::nvm::IoOpcode;
use farblock_tests::Transport::Rdma;
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::authenticating::mutual;
use farblock_tests::fixtures::tcp::memory_target;
use farblock_tests::raw::{Host, RdmaHost, Sharer, block_command, command};
use farblock_tests::{HOST, KIB, Load, NQN, OTHER_HOST, Scratch, Serve};
use farblock_tests::{card, farblock, farblock_as, on_each_card};

use super::connect;

on_each_card! {
    fn only_the_right_keys_get_in_and_reauthenticate_under_load() {
        let scratch = Scratch::new();
        let [host, controller, other] = ["host", "controller", "other"]
            .map(|name| scratch.private_file(name, Key::generate(None).reveal()));
        let file = scratch.file("disk", vec![0; Load::BYTES]);
        let mut target = Serve::config(&format!(
            "[[subsystem]]\nnqn = '{NQN}'\n[[subsystem.namespace]]\nid = 1\npath = '{file}'\n\
             [[subsystem.host]]\nnqn = '{HOST}'\n\
             dhchap_key_file = '{host}'\ndhchap_controller_key_file = '{controller}'"
        ))
        .start();
        let info = format!("info {}", target.namespace(Rdma));
        let refused = |flags: String| farblock(format!("{info} {flags}")).fails();
        refused(String::new()).says(&["demands a key"]);
        refused(format!("--dhchap-key-file {controller}")).says(&["refused this host's key"]);
        refused(format!("--dhchap-key-file {host} --dhchap-controller-key-file {other}"))
            .says(&["failed to prove the controller key"]);
        farblock_as(OTHER_HOST, &info).fails().says(&[OTHER_HOST]);

        let disk = connect(&target, &mutual(&host, &controller));
        let load = Load::on(&disk);
        disk.reauthenticate();
        load.wait_for_progress();
        target.kill();
        target.restart();
        load.wait_for_progress();
        let model = load.finish();
        assert_same(&fs::read(&file).unwrap(), &model);
    }

    fn a_reservation_keeps_another_host_out_across_a_crash() {
        let (scratch, data) = (Scratch::new(), pattern(1, 64 * KIB));
        let file = scratch.file("disk", &data);
        let mut target = Serve::path(&file).start();
        let namespace = target.namespace(Rdma);
        let write =
            |host, byte| farblock_as(host, format!("write {namespace}")).input(&[byte; 64 * KIB]);
        farblock(format!("reservation acquire {namespace}")).succeeds();
        target.kill();
        target.restart();
        write(OTHER_HOST, 2).fails().says(&["reserv"]);
        assert_same(&fs::read(&file).unwrap(), &data);

        farblock_as(OTHER_HOST, format!("reservation preempt --abort {namespace}")).succeeds();
        write(OTHER_HOST, 2).succeeds();
        write(HOST, 3).fails().says(&["reserv"]);
        assert_same(&fs::read(&file).unwrap(), &[2; 64 * KIB]);
    }

    fn a_write_whose_data_comes_after_its_preemption_never_lands() {
        let target = memory_target();
        let mut victim = RdmaHost::new(Host::named(target.address(Rdma), "victim"));
        let [_admin, queue] = victim.connect(8);
        // Reservation Register with the key 1, and Acquire for write exclusive.
        for (opcode, dword, keys) in [(0x0d, 0, [0_u64, 1]), (0x11, 1 << 8, [1, 0])] {
            victim.buffer[..16].copy_from_slice(keys.map(u64::to_le_bytes).as_flattened());
            victim.execute(&queue, command(opcode, 1, &[dword]), 16);
        }
        victim.buffer.fill(1);
        card::hold_reads(true);
        victim.submit(&queue, block_command(IoOpcode::WRITE, 0, 16), victim.sgl(&queue, 8 * KIB));
        card::wait_for_held_read();

        let (mut other, kept) = (Sharer::connect(target.tcp(), "other"), pattern(2, 8 * KIB));
        assert_eq!([other.register(2), other.preempt_and_abort(2, 1, 1)], [0, 0]);
        other.queue.write(0, &kept).result();
        card::hold_reads(false);
        let status = victim.next_reply(&queue).expect("the connection is open").status();
        assert!(matches!(status.kind().into_bits(), 0x1b | 0x83), "{status:?}");
        assert_same(&other.queue.read(0, 8 * KIB).into_data(), &kept);
    }
}

//! Either end goes away while data is moving. `make test-asan` makes the most of these.

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::teardown::each_end_outlives_the_other;
use farblock_tests::raw::{self, Data, block_command};
use farblock_tests::{MIB, Scratch, Serve, Transport, farblock};

#[test]
fn hosts_vanish_with_commands_at_every_stage() {
    let (scratch, data) = (Scratch::new(), pattern(1, MIB));
    let mut target = Serve::path(&scratch.file("disk", &data)).start();
    for answers in 0..24 {
        let controller = raw::Host::new(target.tcp()).connect();
        let mut queue = controller.queue(1, 32);
        for blocks in [1, 8, 32, 100, 256, 512, 1024, 2048] {
            let (part, write) =
                (&data[..blocks as usize * 512], block_command(IoOpcode::WRITE, 0, blocks));
            queue.submit(
                write,
                if blocks <= 32 { Data::InCapsule(part) } else { Data::OnRequest(part) },
            );
            queue.submit(block_command(IoOpcode::READ, 0, blocks), Data::Expect(part.len()));
            queue.submit(block_command(IoOpcode::COMPARE, 0, blocks), Data::OnRequest(part));
        }
        (0..answers).for_each(|_| _ = queue.next_reply().unwrap().result());
    }
    let read = farblock(format!("read {}", target.namespace(Transport::Tcp)));
    assert_same(&read.succeeds().stdout, &data);
    target.stop();
}

#[test]
fn each_end_outlives_the_other_over_tcp() {
    let scratch = Scratch::new();
    let path = scratch.file("disk", []);
    std::fs::File::options().write(true).open(&path).unwrap().set_len(1 << 30).unwrap();
    each_end_outlives_the_other(&mut Serve::path(&path).start(), Transport::Tcp);
}

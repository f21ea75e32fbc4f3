//! What is slow, stalled or gone holds up only what must wait for it.

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::raw::{self, Data, block_command};
use farblock_tests::{MIB, NQN, OTHER_HOST, Serve};

#[test]
fn a_host_that_stalls_with_the_buffers_in_use_cannot_starve_another() {
    let subsystem = format!(
        "[[subsystem]]\nnqn = '{NQN}'\nallow_any_host = true\n\
         [[subsystem.namespace]]\nid = 1\nmemory = '1M'\nblock_size = 512"
    );
    let target = Serve::config(&format!("buffer_memory = '32M'\n{subsystem}")).start();
    let stalled = raw::Host { name: OTHER_HOST.into(), ..raw::Host::new(target.tcp()) }.connect();
    let mut queues: Vec<_> = (1..=4).map(|id| stalled.queue(id, 128)).collect();
    let data = pattern(1, MIB);
    for queue in &mut queues {
        for _ in 0..64 {
            queue.submit(block_command(IoOpcode::READ, 0, 2048), Data::Expect(MIB));
        }
    }

    let controller = raw::Host::new(target.tcp()).connect();
    let mut queue = controller.queue(1, 8);
    queue.write(0, &data).result();
    assert_same(&queue.read(0, MIB).into_data(), &data);
    let stalled = target.controllers().into_iter().find(|it| it["host_nqn"] == OTHER_HOST);
    assert!(stalled.is_some_and(|it| it["io_queues"] == 4), "it had to wait for an eviction");
}

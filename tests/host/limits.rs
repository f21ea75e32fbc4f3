//! Caps and `max_depth`, as the daemon sets them: no cap is passed, and no command is lost or
//! stranded. `tests/sim/tests/sharing.rs` shows in simulated time that caps are also reached.

use std::time::Instant;

use farblock_nvme::nvm::IoOpcode;
use farblock_tests::raw::{Data, Sharer, block_command};
use farblock_tests::{NQN, Serve};

/// Has each host send 7 reads and 7 writes of 8 KiB at once, and expects all to succeed.
fn run_commands(hosts: &mut [Sharer]) {
    for host in &mut *hosts {
        for _ in 0..7 {
            host.queue.submit(block_command(IoOpcode::READ, 0, 16), Data::Expect(8192));
            host.queue.submit(block_command(IoOpcode::WRITE, 0, 16), Data::InCapsule(&[1; 8192]));
        }
    }
    hosts
        .iter_mut()
        .for_each(|host| (0..14).for_each(|_| _ = host.queue.next_reply().unwrap().result()));
}

#[test]
fn no_cap_is_passed_by_any_number_of_controllers() {
    let target = Serve::namespace("memory = '1M'").start();
    for (capped, names) in [("namespace limit {} 1", ["a", "b"]), ("host limit {}", ["a", "a"])] {
        let mut hosts = names.map(|name| Sharer::connect(target.tcp(), name));
        for (flag, value) in [("--max-iops", "100"), ("--max-bandwidth", "800K")] {
            let capped = capped.replace("{}", NQN);
            target.ask(format!("{capped} {flag} {value}")).succeeds();
            let began = Instant::now();
            run_commands(&mut hosts);
            // The first of 28 needn't wait, and a burst is worth three more.
            assert!(began.elapsed().as_secs_f64() > 0.23, "{capped} {flag}");
            target.ask(format!("{capped} {flag} none")).succeeds();
        }
    }
}

#[test]
fn lifting_a_cap_frees_the_commands_that_wait_and_other_namespaces_never_wait() {
    let keys = "memory = '1M'\nmax_iops = 1\n[[subsystem.namespace]]\nid = 2\nmemory = '1M'";
    let target = Serve::namespace(keys).start();
    let mut host = Sharer::connect(target.tcp(), "host");
    let mut queue = host.controller.queue(2, 128);
    // Under the cap most of these would wait until they got a path error.
    (0..100).for_each(|_| _ = queue.submit(block_command(IoOpcode::READ, 0, 1), Data::Expect(512)));
    let mut other = block_command(IoOpcode::READ, 0, 1);
    other.nsid = 2.into();
    (0..100).for_each(|_| _ = host.queue.execute(other, Data::Expect(512)).result());
    let reads =
        |index: usize| target.status()["subsystems"][0]["namespaces"][index]["reads"].as_u64();
    assert!(reads(0) < Some(50) && reads(1) == Some(100));

    target.ask(format!("namespace limit {NQN} 1 --max-iops none")).succeeds();
    (0..100).for_each(|_| _ = queue.next_reply().unwrap().result());
    let counted = &target.status()["subsystems"][0]["connected_hosts"][0];
    let buckets =
        counted["read_latency"]["counts"].as_array().unwrap().iter().filter_map(|it| it.as_u64());
    assert_eq!((&counted["reads"], buckets.sum::<u64>()), (&200.into(), 200));
}

#[test]
fn hosts_that_compete_at_the_smallest_max_depth_get_every_command_through() {
    let target = Serve::namespace("memory = '1M'\nmax_depth = 1").start();
    let max_depth = || target.status()["subsystems"][0]["namespaces"][0]["max_depth"].clone();
    let mut hosts = ["a", "b", "c"].map(|name| Sharer::connect(target.tcp(), name));
    assert_eq!(max_depth(), 1);
    (0..20).for_each(|_| run_commands(&mut hosts));

    target.ask(format!("namespace limit {NQN} 1 --max-depth 7")).succeeds();
    assert_eq!(max_depth(), 7);
    run_commands(&mut hosts);
    assert_eq!(target.status()["subsystems"][0]["namespaces"][0]["writes"], 21 * 3 * 7);
}

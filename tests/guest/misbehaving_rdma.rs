//! Limits and misbehaving hosts over RDMA, beside Linux's host.

use std::iter;

use farblock_fabric::ConnectionError;
use farblock_nvme::Sgl;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::rdma::Rejection;
use farblock_tests::data::{Direct, pattern};
use farblock_tests::fixtures::misbehaving::{BYSTANDERS_BLOCK, assert_flat, serve};
use farblock_tests::raw::{Host, Pair, RdmaHost, block_command};
use farblock_tests::{HOST, KIB, MIB, NQN, Target, Transport, kernel, lab, run, sh, wait_until};

type Unharmed<'a> = &'a mut dyn FnMut();

#[test]
#[ignore = "make test-guest"]
fn hosts_that_misbehave_or_find_no_room_harm_no_other() {
    lab::in_guest(|| {
        // Root may lock any amount, unless it gives up that right. And with one arena, a thread that
        // comes late adds nothing to the heap.
        let limited = [
            "env",
            "MALLOC_ARENA_MAX=1",
            "setpriv",
            "--bounding-set=-ipc_lock",
            "prlimit",
            "--nofile=256",
        ];
        let keys = "buffer_memory = '8M'\nmax_connections = 64\nmax_host_connections = 16";
        let mut target = serve(keys).through(&limited).start();
        let address = target.address(Transport::Rdma).to_owned();
        let bystander = kernel::Host::connect_with(&address, NQN, HOST, "--keep-alive-tmo=60");
        let (disk, mut seeds) = (Direct::open(&bystander.disk(1)), 0..);
        let mut unharmed = || {
            let (offset, data) =
                (BYSTANDERS_BLOCK as usize * 512, pattern(seeds.next().unwrap(), MIB));
            disk.write(offset, &data);
            disk.assert_holds(offset, &data);
            bystander.assert_undisturbed();
        };
        let mut host = RdmaHost::new(Host::named(&address, "offender"));
        unharmed();

        gives_bad_keys(&mut target, &mut host);
        disk.assert_holds(0, &[0; 4 * KIB]);
        unharmed();
        overruns_its_queue(&mut target, &mut host);
        unharmed();
        stays_silent(&mut target, &mut host, &mut unharmed);
        finds_no_memory(&mut target, &mut host, &mut unharmed);
        vanishes(&target, &mut host, &mut unharmed);
    });
}

fn close_all(host: &mut RdmaHost, pairs: impl IntoIterator<Item = Pair>) {
    pairs.into_iter().for_each(|pair| host.close(pair));
}

/// The bystander has three queue pairs, and Soft-RoCE lists both ends of each.
fn await_only_the_bystanders_pairs() {
    let pairs = || sh("rdma resource show qp").text().matches("type RC").count();
    wait_until("the queue pairs to go", || pairs() == 6);
}

fn gives_bad_keys(target: &mut Target, host: &mut RdmaHost) {
    for opcode in [IoOpcode::WRITE, IoOpcode::READ] {
        for (shift, flip) in [(0, 0x5a5a), (1 << 40, 0)] {
            let [admin, queue] = host.connect(8);
            let good = host.sgl(&queue, 4 * KIB);
            let bad = Sgl::keyed(good.address.get() + shift, 4096, good.key().unwrap() ^ flip);
            host.submit(&queue, block_command(opcode, 0, 8), bad);
            let reply = host.next_reply(&queue);
            assert!(reply.is_none(), "{reply:?}");
            // Before it leaves, or the target may hear of that first, and take it for a clean end.
            target.process.logs(&["example:offender", "bad key or address"]);
            close_all(host, [queue, admin]);
        }
    }
}

fn overruns_its_queue(target: &mut Target, host: &mut RdmaHost) {
    // These wait for the cap, so that none is answered before the last has come.
    target.ask(format!("namespace limit {NQN} 1 --max-iops 1")).succeeds();
    let [admin, queue] = host.connect(4);
    for _ in 0..64 {
        host.submit(&queue, block_command(IoOpcode::READ, 0, 1), host.sgl(&queue, 512));
    }
    while host.next_reply(&queue).is_some() {}
    target.process.logs(&["example:offender", "more commands than its queue holds"]);
    close_all(host, [queue, admin]);
    target.ask(format!("namespace limit {NQN} 1 --max-iops none")).succeeds();
}

fn open_until_rejected(host: &mut RdmaHost) -> Vec<Pair> {
    await_only_the_bystanders_pairs();
    Vec::from_iter(iter::from_fn(|| match host.open(0, 32) {
        Err(ConnectionError::Rejected(Rejection::NO_RESOURCES)) => None,
        opened => Some(opened.unwrap()),
    }))
}

fn stays_silent(target: &mut Target, host: &mut RdmaHost, unharmed: Unharmed) {
    let silent = open_until_rejected(host);
    assert_eq!(silent.len(), 26);
    target.process.logs(&["rdma://", "26 connections from its address"]);
    unharmed();
    close_all(host, silent);
}

fn finds_no_memory(target: &mut Target, host: &mut RdmaHost, unharmed: Unharmed) {
    let id = target.process.id();
    let set_memlock = |limit| run(format!("prlimit --pid {id} --memlock={limit}:")).succeeds();
    unharmed();
    set_memlock("4096");
    assert!(open_until_rejected(host).is_empty());
    target.process.logs(&["refused a connection", "memlock"]);
    unharmed();
    set_memlock("unlimited");
}

fn vanishes(target: &Target, host: &mut RdmaHost, unharmed: Unharmed) {
    assert_flat(&target.process, 300, |visit| {
        let [admin, queue] = host.connect(8);
        for opcode in [IoOpcode::READ, IoOpcode::WRITE].into_iter().cycle().skip(visit % 2).take(4)
        {
            host.submit(&queue, block_command(opcode, 0, 128), host.sgl(&queue, 64 * KIB));
        }
        if visit % 3 == 0 {
            host.next_reply(&queue).unwrap();
        }
        close_all(host, if visit % 5 == 0 { [admin, queue] } else { [queue, admin] });
        if visit % 100 == 0 {
            unharmed();
        }
    });
    await_only_the_bystanders_pairs();
    assert_eq!(target.controllers().len(), 1);
    unharmed();
}

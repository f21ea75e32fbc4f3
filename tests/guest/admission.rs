//! Hosts that must not get in by accident.

use std::fs;

use farblock_tests::data::{Direct, pattern};
use farblock_tests::fixtures::admission::{host, listing, switch};
use farblock_tests::fixtures::promotion::Pair;
use farblock_tests::{HOST, NQN, Serve};
use farblock_tests::{MIB, Transport, device, kernel, lab, wait_until};

#[test]
#[ignore = "make test-guest"]
fn linux_keeps_what_it_uses_and_loses_on_both_nodes_what_it_lost_on_one() {
    lab::in_guest(|| {
        let pair = Pair::new();
        let namespaces = String::from_iter([1, 2].map(|id| {
            let device = device::null_block(&format!("held{id}"), "size=1");
            pair.namespace(id).replace(&pair.0.path(&format!("held{id}")), &device)
        }));
        let [first, second] =
            [(1, Transport::Rdma), (2, Transport::Tcp)].map(|(number, transport)| {
                let serve = Serve::config(&(listing(number, &host(HOST, "")) + &namespaces));
                serve.listen(&[&lab::address(transport)]).start()
            });
        first.ask("promote --init").succeeds();
        let paths = [&first, &second].map(|node| kernel::Host::connect(&node.addresses()[0]));
        let (disks, data) = ([1, 2].map(|id| paths[0].disk(id)), pattern(1, MIB));
        disks.iter().for_each(|disk| Direct::open(disk).write(0, &data));
        first.ask(format!("namespace remove {NQN} 2")).fails().says(&[HOST, "has written"]);
        first.ask(format!("host add {NQN} {HOST} --namespaces 1 --force")).succeeds();

        assert!(switch(&first, &second).contains("may use namespace 1 and no more"));
        wait_until("the second disk to go", || !fs::exists(&disks[1]).unwrap());
        Direct::open(&disks[0]).assert_holds(0, &data);

        second.ask(format!("host remove {NQN} {HOST}")).succeeds();
        assert!(switch(&second, &first).contains("shut out"));
        wait_until("Linux to give up", || paths.iter().all(|it| !fs::exists(it.device()).unwrap()));
    });
}

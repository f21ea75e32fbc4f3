//! Asymmetric namespace access, and two targets that serve one subsystem.

use farblock_nvme::log::LogId;
use farblock_tests::fixtures::ana::target_of_two;
use farblock_tests::raw::{Data, Sharer, command};
use farblock_tests::{Scratch, Serve};

/// Each group in the ANA log, with its state and its namespaces.
fn groups(host: &mut Sharer) -> Vec<(u32, u32, Vec<u32>)> {
    groups_within(host, 8192)
}

/// Like [`groups`], from a read of the log's first `bytes`.
pub fn groups_within(host: &mut Sharer, bytes: usize) -> Vec<(u32, u32, Vec<u32>)> {
    let log = host.controller.log(LogId(0x0c), 0, bytes).into_data();
    let mut dwords = log.as_chunks().0.iter().map(|it| u32::from_le_bytes(*it));
    let mut take = |count| Vec::from_iter(dwords.by_ref().take(count as usize));
    let count = take(4)[2];
    let group = |_| {
        let header = take(8);
        (header[0], header[4], take(header[1]))
    };
    (0..count).map(group).collect()
}

#[test]
fn a_group_changes_state_at_one_listener_and_its_hosts_are_told() {
    let more = |id| format!("\n[[subsystem.namespace]]\nid = {id}\nmemory = '1M'\nana_group = 7");
    let keys = format!("memory = '1M'\nblock_size = 512{}{}", more(9), more(4));
    let serve = Serve::namespace(&keys).listener_keys("non_optimized = [7]");
    let target = serve.listen(&["tcp://127.0.0.1:0"; 2]).start();
    let [near, far] = target.addresses() else { panic!("two listeners") };
    let [mut host, mut other] = [near, far].map(|address| Sharer::connect(address, "host"));
    let states = |first| [(1, first, vec![1]), (7, 2, vec![4, 9])];
    host.controller.admin.execute(command(0x09, 0, &[0x0b, 1 << 11]), Data::None).result();

    for (state, code, status) in
        [("inaccessible", 3, 0x302), ("non-optimized", 2, 0), ("optimized", 1, 0)]
    {
        host.controller.admin.submit(command(0x0c, 0, &[]), Data::None);
        target.ana(format!("{state} --group 1 --listener {near}")).succeeds();
        for reply in [host.queue.read(0, 512), host.queue.write(0, &[1; 512])] {
            assert_eq!(reply.completion.status().into_bits(), status, "{state}, without DNR");
        }
        assert_eq!(host.controller.admin.next_reply().unwrap().result(), 0x0c_0302);
        assert_eq!([groups(&mut host), groups(&mut other)], [states(code), states(1)]);
        other.queue.read(0, 512).result();
        host.queue.execute(command(0x00, 4, &[]), Data::None).result();
        let identify = host.controller.admin.execute(command(0x06, 1, &[]), Data::Expect(4096));
        assert_eq!(identify.into_data()[..8], 2048u64.to_le_bytes());
    }
    target.ana("inaccessible --group 2").fails().says(&["no namespace", "status"]);
}

#[test]
fn a_standby_does_not_take_over_without_the_reservations() {
    let scratch = Scratch::new();
    let (file, store, typo) = (scratch.path("disk"), scratch.path("held"), scratch.path("helt"));
    let first = target_of_two(&file, &store, [1, 9]).start();
    let mut host = Sharer::connect(first.tcp(), "host");
    assert_eq!([host.register(7), host.acquire(7, 2)], [0, 0]);
    target_of_two(&file, &store, [10, 19])
        .start()
        .offline(0)
        .says(&["ana inaccessible", "inaccessible = [1]"]);
    first.ana("inaccessible").succeeds();

    let standby =
        |store| target_of_two(&file, store, [10, 19]).listener_keys("inaccessible = [1]").start();
    standby(&typo).ana("optimized").fails().says(&[&typo, "does not exist"]);
    let second = standby(&store);
    second.ana("optimized").succeeds();
    assert_eq!(Sharer::connect(second.tcp(), "other").report().keys, [(7, true)]);
}

#[test]
fn the_log_can_be_read_as_far_as_identify_says_that_it_can_reach() {
    let target = Serve::namespace("memory = '1M'").start();
    let mut host = farblock_tests::raw::Host::new(target.tcp()).connect();
    let it = host.identify();
    // As nvme-cli reckons: a header, each group's descriptor, and each namespace's ID.
    let end = 16 + 32 * it.ana_groups.get() as usize + 4 * it.max_namespace_id.get() as usize;
    assert_eq!(host.log(LogId::ANA, end - 4096, 4096).into_data(), [0; 4096]);
    assert!(!host.log(LogId::ANA, end + 4, 4).status().is_success());
}

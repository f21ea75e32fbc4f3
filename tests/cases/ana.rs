//! Asymmetric namespace access, and two targets that serve one subsystem.

use farblock_nvme::log::LogId;
use farblock_tests::data::Direct;
use farblock_tests::raw::{Data, Report, Sharer, command};
use farblock_tests::{Cable, HOST, Load, NQN, OTHER_HOST, Scratch, Serve, Transport};
use farblock_tests::{farblock_as, kernel, lab, run, wait_until};

/// Each group in the ANA log, with its state and its namespaces.
fn groups(host: &mut Sharer) -> Vec<(u32, u32, Vec<u32>)> {
    groups_within(host, 8192)
}

/// The same from a read of so many bytes.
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

/// One of two targets for the drive, which keep its reservations in `scratch`.
fn one_of_two(scratch: &Scratch, controller_ids: [u16; 2]) -> Serve {
    sharing(lab::DRIVE, &scratch.path("reservations"), controller_ids)
}

fn sharing(drive: &str, reservations: &str, controller_ids: [u16; 2]) -> Serve {
    Serve::config(&format!(
        "[[subsystem]]\nnqn = '{NQN}'\nallow_any_host = true\nserial = 'pair'\n\
         controller_ids = {controller_ids:?}\n\
         [[subsystem.namespace]]\nid = 1\npath = '{drive}'\nsize = '1G'\nblock_size = 512\n\
         uuid = '5e1f0c52-7b0d-4c55-9d53-0a6f3c1b2d4e'\nwrite_cache = 'back'\nreservations = '{reservations}'"
    ))
}

#[test]
fn a_standby_does_not_take_over_without_the_reservations() {
    let scratch = Scratch::new();
    let (file, store, typo) = (scratch.path("disk"), scratch.path("held"), scratch.path("helt"));
    let first = sharing(&file, &store, [1, 9]).start();
    let mut host = Sharer::connect(first.tcp(), "host");
    assert_eq!([host.register(7), host.acquire(7, 2)], [0, 0]);
    sharing(&file, &store, [10, 19])
        .start()
        .offline(0)
        .says(&["ana inaccessible", "inaccessible = [1]"]);
    first.ana("inaccessible").succeeds();

    let standby =
        |store| sharing(&file, store, [10, 19]).listener_keys("inaccessible = [1]").start();
    standby(&typo).ana("optimized").fails().says(&[&typo, "does not exist"]);
    let second = standby(&store);
    second.ana("optimized").succeeds();
    assert_eq!(Sharer::connect(second.tcp(), "other").report().keys, [(7, true)]);
}

#[test]
fn linux_keeps_a_load_through_ana_changes_a_cut_path_and_a_change_of_target() {
    lab::in_guest(|| {
        let (cables, scratch) = (Cable::pair(), Scratch::new());
        let addresses = cables.each_ref().map(Cable::address);
        let first = one_of_two(&scratch, [1, 99]).listen(&[&addresses[0], &addresses[1]]).start();
        let connect =
            |address: &str, options| kernel::Host::connect_with(address, NQN, HOST, options);
        let paths = [connect(&addresses[0], "--keep-alive-tmo=8"), connect(&addresses[1], "")];
        let disk = paths[0].disk(1);
        run(format!("nvme resv-register {disk} -n 1 --nrkey=7")).succeeds();
        run(format!("nvme resv-acquire {disk} -n 1 --crkey=7 --rtype=1")).succeeds();
        let load = Load::start(&disk);
        let set = |path: usize, state| {
            first.ana(format!("{state} --listener {}", addresses[path])).succeeds();
            paths[path].wait_for_ana_state(state);
        };

        // Each row ends with the path that the load must then take.
        for (changes, used) in [
            (&[(1, "non-optimized")][..], 0),
            (&[(0, "inaccessible")], 1),
            (&[(0, "optimized")], 0),
            (&[(0, "non-optimized"), (1, "optimized")], 1),
            (&[(1, "inaccessible")], 0),
            (&[(1, "non-optimized"), (0, "optimized")], 0),
        ] {
            changes.iter().for_each(|&(path, state)| set(path, state));
            cables[used].wait_for_writes();
            load.wait_for_progress();
        }
        paths.iter().for_each(kernel::Host::assert_undisturbed);

        cables[0].cut();
        wait_until("the kernel to give the path up", || paths[0].attribute("state") != "live");
        cables[1].wait_for_writes();
        load.wait_for_progress();
        cables[0].restore();
        paths[0].wait_until_live();
        cables[0].wait_for_writes();

        let standby = one_of_two(&scratch, [100, 199]).listen(&[&lab::address(Transport::Rdma)]);
        let mut second = standby.listener_keys("inaccessible = [1]").start();
        let third = connect(second.address(Transport::Rdma), "");
        assert!((100..=199).contains(&third.attribute("cntlid").parse::<u16>().unwrap()));
        second.ana("optimized").fails().says(&[lab::DRIVE, &first.process.id().to_string()]);
        third.wait_for_ana_state("inaccessible");
        load.wait_for_progress();

        first.ana("inaccessible").succeeds();
        second.ana("optimized").succeeds();
        load.wait_for_progress();
        first.ana("optimized").fails().says(&[lab::DRIVE, &second.process.id().to_string()]);
        let report = third.nvme("resv-report -n 1 --eds --numd=63 -o binary").succeeds().stdout;
        let report = Report::parse(&report);
        assert_eq!((report.kind, report.keys), (1, vec![(7, true)]));
        let stranger = format!("write {} --keep-alive 60", second.namespace(Transport::Rdma));
        farblock_as(OTHER_HOST, stranger).input(&[1; 512]).fails().says(&["reservation conflict"]);
        third.assert_undisturbed();

        // The first takes it back from a target that had no chance to hand it over.
        second.kill();
        first.ana("optimized").succeeds();
        load.wait_for_progress();
        let model = load.finish();
        Direct::open(&disk).assert_holds(0, &model);
        Direct::open(lab::DRIVE).assert_holds(0, &model);
    });
}

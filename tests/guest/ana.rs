//! Asymmetric namespace access, and two targets that serve one subsystem.

use farblock_tests::data::Direct;
use farblock_tests::fixtures::ana::target_of_two;
use farblock_tests::raw::Report;
use farblock_tests::{Cable, HOST, Load, NQN, OTHER_HOST, Scratch, Serve, Transport};
use farblock_tests::{farblock_as, kernel, lab, run, wait_until};

/// One of two targets for the drive, which keep its reservations in `scratch`.
fn one_of_two(scratch: &Scratch, controller_ids: [u16; 2]) -> Serve {
    target_of_two(lab::DRIVE, &scratch.path("reservations"), controller_ids)
}

#[test]
#[ignore = "make test-guest"]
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

//! The library and the mount follow what changes on the kernel's target.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::thread;

use farblock::blocking::Namespace;
use farblock::{Error, Host, Options};
use farblock_tests::data::{Direct, assert_same, pattern};
use farblock_tests::{Cable, HOST, KIB, Load, MIB, Mount, NQN, Scratch, kernel, lab};
use farblock_tests::{over_each_transport, sh, wait_for, wait_until};

#[test]
#[ignore = "make test-guest"]
fn io_goes_where_the_ana_states_say() {
    lab::in_guest(|| {
        let cables = Cable::pair();
        let target = kernel::Target::start_at(lab::DRIVE, &cables.each_ref().map(Cable::address));
        let paths = cables.each_ref().map(Cable::namespace).join(" ");
        let mount = Mount::start(&format!("{paths} --queues 1 --keep-alive 60"));
        let file = mount.file(NQN, 1);
        let load = Load::start(&file);
        let enter = |states: [&str; 2], shown: [&str; 2]| {
            (0..2).for_each(|port| target.set_ana_state(port, states[port]));
            mount.wait_for_paths(&shown);
        };
        let only_carrier_is = |path: usize| {
            cables[path].wait_for_writes();
            load.wait_for_progress();
            let before = cables[1 - path].carried();
            cables[path].wait_for_writes();
            assert!(cables[1 - path].carried() - before < 16 * KIB);
        };
        only_carrier_is(0);
        enter(["non-optimized", "optimized"], ["standby", "live"]);
        only_carrier_is(1);
        enter(["non-optimized", "inaccessible"], ["standby", "inaccessible"]);
        only_carrier_is(0);

        enter(["change", "persistent-loss"], ["inaccessible"; 2]);
        let held = thread::spawn(move || Direct::open(&file).write(64 * MIB, &pattern(1, 4096)));
        enter(["inaccessible", "optimized"], ["inaccessible", "live"]);
        only_carrier_is(1);
        held.join().unwrap();

        let model = load.finish();
        assert!(!mount.process.log().contains("connecting"), "a path was lost");
        mount.stop();
        Direct::open(lab::DRIVE).assert_holds(0, &model);
        Direct::open(lab::DRIVE).assert_holds(64 * MIB, &pattern(1, 4096));
    });
}

fn follows_namespaces(target: &kernel::Target, mount: &Mount, first: &Namespace) {
    let (scratch, data) = (Scratch::new(), pattern(1, 2 * MIB));
    let backing = scratch.file("disk", &data[..MIB]);
    let device = sh(format!("modprobe loop; losetup --find --show {backing}")).text();
    let size_is = |bytes: Option<usize>| {
        let bytes = bytes.map(|bytes| bytes as u64);
        wait_until("the library and the mount to follow", || {
            let shown = fs::metadata(mount.file(NQN, 2)).ok().map(|it| it.len());
            let known = first.sibling(2).and_then(|it| it.info()).ok().map(|it| it.size_bytes);
            (shown, known) == (bytes, bytes)
        });
    };
    target.add_namespace(2, &device);
    size_is(Some(MIB));
    let (second, file) = (first.sibling(2).unwrap(), File::open(mount.file(NQN, 2)).unwrap());

    for size in [2 * MIB, MIB / 2] {
        fs::write(&backing, &data[..size]).unwrap();
        sh(format!("losetup --set-capacity {device}"));
        target.set("namespaces/2/revalidate_size", "1");
        size_is(Some(size));
        assert_same(&fs::read(mount.file(NQN, 2)).unwrap(), &data[..size]);
        let mut end = [0; 100];
        second.read_at(size as u64 - 100, &mut end).unwrap();
        assert_same(&end, &data[size - 100..size]);
        assert!(matches!(second.read_at(size as u64, &mut end), Err(Error::OutOfRange { .. })));
    }

    target.remove_namespace(2);
    let at_once = second.read_at(0, &mut [0]);
    assert!(matches!(at_once, Err(Error::NoSuchNamespace { id: 2, .. })), "{at_once:?}");
    size_is(None);

    // Its ID comes back with new identifiers, and namespace 3 shows when that has been seen.
    target.add_namespace(2, &device);
    target.add_namespace(3, &device);
    wait_for("the library to follow", || first.sibling(3).ok());
    wait_for("the mount to follow", || fs::metadata(mount.file(NQN, 3)).ok());
    assert!(matches!(second.write_at(0, b"x"), Err(Error::NoSuchNamespace { id: 2, .. })));
    assert!(file.read_at(&mut [0], 0).is_err());
}

over_each_transport! {
    fn namespaces_come_change_and_go_and_queues_become_fewer(transport) {
        let target = kernel::Target::start(lab::DRIVE);
        let mount = Mount::start(&format!("{}/{NQN} --queues 3", lab::address(transport)));
        let load = Load::start(&mount.file(NQN, 1));
        let options = Options::new().host(Host::from_nqn(HOST.parse().unwrap())).queues(1);
        let paths = [target.namespace(transport).parse().unwrap()];
        follows_namespaces(&target, &mount, &Namespace::connect_with(&paths, &options).unwrap());

        // This ends every controller.
        target.set("attr_qid_max", "1");
        load.wait_for_progress();
        load.wait_for_progress();
        let model = load.finish();
        assert!(mount.process.log().contains("is connecting"), "the path was never lost");
        mount.stop();
        Direct::open(lab::DRIVE).assert_holds(0, &model);
    }
}

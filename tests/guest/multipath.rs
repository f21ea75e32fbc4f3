//! An RDMA path and a TCP path, which fail for a while or for good.

use std::os::unix::fs::FileExt;
use std::time::Duration;
use std::{fs, thread};

use farblock::blocking::Namespace;
use farblock::{Command, Error, Host, Options};
use farblock_tests::data::Direct;
use farblock_tests::{Cable, HOST, Load, MIB, Mount, NQN, Run, Serve, Signal, Target};
use farblock_tests::{binaries, kernel, lab, run, wait_until};

fn farblockd_behind(cables: &[Cable; 2]) -> Target {
    Serve::path(lab::DRIVE).listen(&[&cables[0].address(), &cables[1].address()]).start()
}

/// Something to do to a path, given its index.
type Step<'a> = &'a dyn Fn(usize);

/// Under a verified load, breaks and mends each path in turn: first as given, then silently.
fn carries_on(cables: &[Cable; 2], policy: &str, cut: Step, mend: Step) {
    let paths = cables.each_ref().map(Cable::namespace).join(" ");
    let mount = Mount::start(&format!("{paths} --policy {policy} --keep-alive 3"));
    let load = Load::start(&mount.file(NQN, 1));
    let silently: (Step, Step) =
        (&|path| cables[path].black_hole(), &|path| cables[path].restore());
    for (fail, restore) in [(cut, mend), silently] {
        for path in 0..2 {
            cables[path].wait_for_writes();
            fail(path);
            let mut states = ["live"; 2];
            states[path] = "connecting";
            mount.wait_for_paths(&states);
            load.wait_for_progress();
            restore(path);
            mount.wait_for_paths(&["live"; 2]);
            cables[path].wait_for_writes();
        }
    }
    let model = load.finish();
    mount.stop();
    Direct::open(lab::DRIVE).assert_holds(0, &model);
}

#[test]
#[ignore = "make test-guest"]
fn each_path_to_farblockd_is_cut_black_holed_and_restored_under_load() {
    lab::in_guest(|| {
        let cables = Cable::pair();
        let _target = farblockd_behind(&cables);
        let (cut, mend) = (|path: usize| cables[path].cut(), |path: usize| cables[path].restore());
        carries_on(&cables, "round-robin", &cut, &mend);
    });
}

#[test]
#[ignore = "make test-guest"]
fn each_path_to_the_kernels_target_is_cut_black_holed_and_restored_under_load() {
    lab::in_guest(|| {
        let cables = Cable::pair();
        let target = kernel::Target::start_at(lab::DRIVE, &cables.each_ref().map(Cable::address));
        let (cut, mend) = (|port| target.close_port(port), |port| target.open_port(port));
        carries_on(&cables, "least-queue-depth", &cut, &mend);
    });
}

fn assert_every_call_fails(disk: &Namespace) {
    let identify = Command::new(0x06, 0, [1, 0, 0, 0, 0, 0].map(Into::into));
    let outcomes = [
        disk.write_at(0, &vec![1; MIB]),
        disk.read_at(0, &mut vec![0; MIB]),
        disk.write_zeroes(0, 4096),
        disk.discard(0, 4096),
        disk.flush(),
        disk.admin_command(identify, vec![0; 4096]).map(drop),
    ];
    for outcome in outcomes {
        assert!(matches!(outcome, Err(Error::Deadline { .. })), "{outcome:?}");
    }
    disk.close();
}

/// With programs at work on the library and on two mounts, loses the target for good.
fn everything_ends(cables: &[Cable; 2], lose: impl FnOnce()) {
    let paths = cables.each_ref().map(Cable::namespace);
    let options = (Options::new().host(Host::from_nqn(HOST.parse().unwrap())).queues(1))
        .deadline(Some(Duration::from_secs(8)));
    let locations = paths.each_ref().map(|path| path.parse().unwrap());
    let disk = Namespace::connect_with(&locations, &options).unwrap();
    disk.write_at(0, b"alive").unwrap();
    let [mut timed, mut endless] = ["8", "never"].map(|deadline| {
        Mount::start(&format!("{} --queues 1 --read-only --deadline {deadline}", paths.join(" ")))
    });
    let reader = |mount: &Mount| {
        let file = fs::File::open(mount.file(NQN, 1)).unwrap();
        file.read_exact_at(&mut [0], 0).unwrap();
        run("dd of=/dev/null bs=512").input_from(file).spawn()
    };
    let [mut timed_out, mut killed, mut freed] = [&timed, &endless, &endless].map(reader);

    lose();
    let library = thread::spawn(move || {
        assert_every_call_fails(&disk);
        assert!(matches!(
            Namespace::connect_with(&locations, &options),
            Err(Error::Unreachable { .. })
        ));
    });
    timed_out.wait().exited(1).says(&["input/output error"]);
    run("umount").arg(timed.folder()).succeeds();

    endless.wait_for_paths(&["connecting"; 2]);
    assert!(killed.is_running() && freed.is_running());
    killed.signal(Signal::KILL);
    killed.wait();
    let disconnect = Run::new(binaries().join("farblock"));
    disconnect.args(["disconnect", "--force", endless.folder()]).succeeds();
    freed.wait().exited(1);

    for mount in [&mut timed, &mut endless] {
        mount.process.wait().exited(0);
        assert!(!mount.is_mounted());
    }
    wait_until("the library's calls to end", || library.is_finished());
    library.join().unwrap();
}

#[test]
#[ignore = "make test-guest"]
fn with_the_target_gone_for_good_everything_ends() {
    lab::in_guest(|| {
        let cables = Cable::pair();
        let mut target = farblockd_behind(&cables);
        everything_ends(&cables, || target.kill());
        target.restart();
        everything_ends(&cables, || cables.iter().for_each(Cable::black_hole));
        target.stop();
    });
}

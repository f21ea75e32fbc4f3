//! A short name in each program, against `farblockd`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use farblock_tests::Transport::Rdma;
use farblock_tests::card::{self, Profile};
use farblock_tests::fixtures::fio_engine::job;
use farblock_tests::{
    CProgram, HOST, MIB, Mount, Run, Scratch, Serve, Target, binaries, farblock, fio_engine,
};

fn nqn(name: &str) -> String {
    format!("nqn.2026-12.org.example:0123abcd:{name}")
}

/// A subsystem for each name, whose only namespace is 3 and is the file of that name.
fn serve(scratch: &Scratch, names: &[&str], access: &str) -> Target {
    let subsystems = names.iter().map(|name| {
        let (nqn, file) = (nqn(name), scratch.file(name, vec![0; MIB]));
        format!(
            "[[subsystem]]\nnqn = '{nqn}'\n{access}\nnamespace = [{{ id = 3, path = '{file}' }}]\n"
        )
    });
    Serve::config(&String::from_iter(subsystems)).start()
}

#[test]
fn the_benchmark_the_fio_engine_and_c_reach_the_subsystem_that_is_named() {
    let scratch = Scratch::new();
    let target = serve(&scratch, &["db", "db@monday", "copy"], "allow_any_host = true");
    let url = |name| format!("{}/{name}", target.tcp());
    let holds = |name, byte| fs::read(scratch.path(name)).unwrap() == vec![byte; MIB];

    let options = "--rw=write --bs=64k --buffer_pattern=";
    let bench = Run::new(binaries().join("farblock-bench")).args(["--host-nqn", HOST, "--name=a"]);
    let bench = bench.arg(format!("--filename={}", url("db")));
    bench.args(format!("{options}0x01").split(' ')).succeeds();
    let engine = fio_engine(env!("CARGO_TARGET_TMPDIR"));
    job(&engine, &[url("db@monday")], &format!("{options}0x02")).succeeds();
    let copy = CProgram::build("examples/copy.c", scratch.path(""), "");
    let copy = copy.run().args([url("db@monday"), url("copy")]);
    copy.env("XDG_STATE_HOME", scratch.path("")).succeeds();
    assert!(holds("db", 1) && holds("db@monday", 2) && holds("copy", 2));
}

#[test]
fn a_host_that_is_not_allowed_is_told_to_check_that() {
    let scratch = Scratch::new();
    let target = serve(&scratch, &["db"], "host = [{ nqn = 'nqn.2026-12.org.example:other' }]");
    farblock(format!("info {}/db", target.tcp())).fails().says(&["ends in :db", "allows", HOST]);
}

#[test]
fn a_mount_of_several_names_over_rdma_outlasts_a_restart() {
    card::run(Profile::ConnectxRoce, || {
        let (scratch, names) = (Scratch::new(), ["a", "b", "c"]);
        let mut target = serve(&scratch, &names, "allow_any_host = true");
        let urls = names.map(|name| format!("{}/{name}", target.address(Rdma)));
        let mount = Mount::start(&urls.join(" "));
        let open = |name| File::options().write(true).open(mount.file(&nqn(name), 3)).unwrap();
        let files = names.map(open);
        target.kill();
        target.restart();
        for (file, name) in files.into_iter().zip(names) {
            file.write_all_at(name.as_bytes(), 0).unwrap();
            assert_eq!(fs::read(scratch.path(name)).unwrap()[..1], *name.as_bytes());
        }
        mount.stop();
    });
}

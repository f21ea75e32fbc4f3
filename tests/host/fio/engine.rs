use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use farblock_tests::Transport::Tcp;
use farblock_tests::fixtures::fio_engine::{job, serve, verify};
use farblock_tests::{MIB, Scratch, fio_engine};

fn engine() -> String {
    fio_engine(env!("CARGO_TARGET_TMPDIR"))
}

#[test]
fn fio_verifies_its_data_with_threads_and_with_processes() {
    verify(&engine(), Tcp);
}

#[test]
fn a_job_covers_its_namespace_and_a_trim_reaches_it() {
    let scratch = Scratch::new();
    let (target, file) = serve(&scratch, "disk");
    for (options, byte) in [("--rw=write --buffer_pattern=7 --sync=1", 7), ("--rw=trim", 0)] {
        job(&engine(), &[target.namespace(Tcp)], &format!("--bs=1m --iodepth=4 {options}"))
            .succeeds();
        assert!(fs::read(&file).unwrap() == vec![byte; 8 * MIB], "{options}");
    }
}

#[test]
fn no_trim_overtakes_its_write_and_any_depth_works() {
    let scratch = Scratch::new();
    let (target, _) = serve(&scratch, "disk");
    for options in
        ["--rw=trimwrite --bs=16k --iodepth=32 --verify=crc32c", "--io_size=32m --iodepth=5000"]
    {
        job(&engine(), &[target.namespace(Tcp)], options).succeeds();
    }
}

#[test]
fn mistakes_and_damage_fail_the_job_and_say_why() {
    let scratch = Scratch::new();
    let (target, file) = serve(&scratch, "disk");
    let (namespace, engine) = ([target.namespace(Tcp)], engine());
    job(&engine, &namespace, "--bs=512").fails().says(&["farblock: ", "whole blocks"]);
    job(&engine, &namespace, "--connection=qeues=1").fails().says(&["none of that name"]);
    job(&engine, &[namespace[0].replace("test/1", "test/2")], "").fails().says(&["farblock: "]);

    job(&engine, &namespace, "--rw=write --size=1m --verify=md5").succeeds();
    let changed = !fs::read(&file).unwrap()[5000];
    File::options().write(true).open(&file).unwrap().write_all_at(&[changed], 5000).unwrap();
    job(&engine, &namespace, "--size=1m --verify=md5")
        .fails()
        .says(&["verify failed", "offset 4096"]);
}

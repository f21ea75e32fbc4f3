//! The C library, from C programs that are built with AddressSanitizer.

use std::fs;

use farblock_tests::Transport::{self, Rdma, Tcp};
use farblock_tests::card::{self, Profile};
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::{CProgram, MIB, Scratch, Serve, Target};

const SANITIZERS: &str = "-fsanitize=address,undefined -fno-sanitize-recover=all";

fn serve(file: &str) -> Target {
    Serve::namespace(&format!("path = '{file}'\nblock_size = 4096")).start()
}

/// Runs the cases that any transport has, and one more.
fn run_cases(transport: Transport, last: &str) {
    let scratch = Scratch::new();
    let program = CProgram::build("tests/interface.c", scratch.path(""), SANITIZERS);
    let file = scratch.file("disk", vec![0; 8 * MIB]);
    let target = serve(&file);
    let run =
        |case: &str| program.run().args([case, &target.namespace(transport), &file]).succeeds();
    for case in ["transfers", "mistakes", "descriptor", "forks", last] {
        assert_eq!(run(case).stderr, "", "{case}");
    }
    for case in ["panic_in_a_queue", "panic_in_every_thread"] {
        run(case).says(&["io_uring has stopped working"]);
    }
}

#[test]
fn the_interface_holds_over_tcp() {
    run_cases(Tcp, "no_dma_buf");
}

#[test]
fn the_interface_holds_over_rdma() {
    card::run(Profile::ConnectxRoce, || run_cases(Rdma, "dma_buf"));
}

#[test]
fn the_example_copies_a_namespace() {
    card::run(Profile::Roce, || {
        let (scratch, data) = (Scratch::new(), pattern(1, 5 * MIB + 4096));
        let files = [scratch.file("from", &data), scratch.file("to", vec![0; data.len()])];
        let targets = files.each_ref().map(|file| serve(file));
        let program = CProgram::build("examples/copy.c", scratch.path(""), SANITIZERS);
        let copy = program.run().args(targets.iter().map(|it| it.namespace(Rdma)));
        copy.env("XDG_STATE_HOME", scratch.path("")).succeeds();
        assert_same(&fs::read(&files[1]).unwrap(), &data);
    });
}

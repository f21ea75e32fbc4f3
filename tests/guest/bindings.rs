//! C, Python and fio on the real rdma-core, with registered memory and across forks.

use farblock_tests::Transport::Rdma;
use farblock_tests::{
    CProgram, MIB, Scratch, Serve, fio_engine, fixtures, kernel, lab, python, sh,
};

#[test]
#[ignore = "make test-guest"]
fn a_c_program_works_with_the_kernels_target_and_with_farblockd() {
    if !lab::is_guest() && !lab::is_available() {
        return;
    }
    let program =
        CProgram::build("tests/interface.c", concat!(env!("CARGO_TARGET_TMPDIR"), "/c"), "-O2");
    lab::in_guest(|| {
        let scratch = Scratch::new();
        let file = scratch.file("disk", vec![0; 8 * MIB]);
        let run_cases = |namespace: &str| {
            for case in ["transfers", "descriptor", "forks", "no_dma_buf"] {
                program.run().args([case, namespace, &file]).succeeds();
            }
        };
        let device = sh(format!("losetup --find --show --sector-size 4096 {file}")).text();
        let linux = kernel::Target::start(&device);
        lab::TRANSPORTS.into_iter().for_each(|transport| run_cases(&linux.namespace(transport)));
        drop(linux);
        sh(format!("losetup --detach {device}"));
        let target = Serve::namespace(&format!("path = '{file}'\nblock_size = 4096")).start();
        run_cases(&target.namespace(Rdma));
    });
}

#[test]
#[ignore = "make test-guest"]
fn python_forks_and_is_interrupted_on_soft_roce() {
    // The guest cannot fetch Python's packages.
    python("--version").succeeds();
    lab::in_guest(|| {
        let files = "tests/test_interruptions.py tests/test_processes.py";
        let pytest = python(&format!("-m pytest -q {files} --listen rdma://{}:0 -k", lab::IP));
        let chosen = "cannot_fill and True or in_each_worker and fork and not forkserver";
        let report = pytest.arg(chosen).succeeds().text();
        assert!(report.contains("2 passed"), "{report}");
    });
}

#[test]
#[ignore = "make test-guest"]
fn fio_verifies_its_data_through_the_engine_on_soft_roce() {
    if !lab::is_guest() && !lab::is_available() {
        return;
    }
    let engine = fio_engine(concat!(env!("CARGO_TARGET_TMPDIR"), "/guest"));
    lab::in_guest(|| fixtures::fio_engine::verify(&engine, Rdma));
}

//! The Python package's own tests, which start their own targets.

use farblock_tests::card::{self, Profile};
use farblock_tests::python;

#[test]
fn its_tests_pass_over_tcp() {
    python("-m pytest -q").succeeds();
}

#[test]
fn its_tests_pass_over_rdma() {
    card::run(Profile::ConnectxRoce, || {
        python("-m pytest -q --listen rdma://127.0.0.1:0").succeeds();
    });
}

#[test]
fn its_stubs_agree_with_the_native_module() {
    python("-m mypy.stubtest farblock._native").env("MYPYPATH", "src").succeeds();
}

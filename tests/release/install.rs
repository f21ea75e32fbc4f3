//! Installing from Git, as the README says.

use std::time::Duration;

use farblock_tests::{HOST, Run, Scratch, Serve, Transport, lab, python, repository, sh};

fn demo() -> Run {
    Run::new(repository().join("scripts/demo"))
}

#[test]
#[ignore = "make test-install"]
fn cargo_install_from_git_gives_binaries_that_work_anywhere() {
    if !repository().join(".git").exists() {
        return lab::cannot_run("this is not a Git checkout");
    }
    let (scratch, builds) = (Scratch::new(), concat!(env!("CARGO_TARGET_TMPDIR"), "/install"));
    // Cargo would take what it built from an earlier commit for up to date.
    sh(format!("rm -rf '{builds}'/debug/.fingerprint/farblock*"));
    Run::new(env!("CARGO"))
        .args(["install", "--locked", "--debug", "--root", &scratch.path("root"), "--git"])
        .arg(format!("file://{}", repository().display()))
        .args(["farblock-target", "farblock"])
        .env("CARGO_TARGET_DIR", builds)
        .env("CARGO_PROFILE_DEV_OPT_LEVEL", "0")
        .env("CARGO_PROFILE_DEV_DEBUG", "0")
        .within(scratch.folder("build"))
        .deadline(Duration::from_secs(1500))
        .succeeds();
    let output = demo().arg(scratch.path("root/bin")).within(scratch.folder("away")).succeeds();
    assert!(output.text().ends_with("The demo passed."), "{output}");
}

#[test]
#[ignore = "make test-install"]
fn pip_installs_the_package_from_its_folder_and_from_git() {
    if !repository().join(".git").exists() {
        return lab::cannot_run("this is not a Git checkout");
    }
    let (target, builds) =
        (Serve::namespace("memory = '1M'").start(), concat!(env!("CARGO_TARGET_TMPDIR"), "/pip"));
    let git = format!("git+file://{}#subdirectory=initiator/python", repository().display());
    for source in [".", &git] {
        let scratch = Scratch::new();
        sh(format!("rm -rf '{builds}'/debug/.fingerprint/farblock*"));
        python(&format!("-m pip install --no-cache-dir --target {} {source}", scratch.path("")))
            .env("CARGO_TARGET_DIR", builds)
            .env("CARGO_PROFILE_DEV_OPT_LEVEL", "0")
            .env("CARGO_PROFILE_DEV_DEBUG", "0")
            .env("MATURIN_PEP517_ARGS", "--profile dev")
            .succeeds();
        let script = format!(
            "import farblock\ndisk = farblock.connect('{}', host_nqn='{HOST}')\n\
             disk.write_at(1, b'far')\nprint(disk.read_at(1, 3), farblock.__file__)",
            target.namespace(Transport::Tcp)
        );
        // The current folder comes first in Python's path.
        let output = python("-c").arg(script).within(scratch.path("")).succeeds().text();
        assert_eq!(output, format!("b'far' {}", scratch.path("farblock/__init__.py")));
        for file in ["farblock/py.typed", "farblock/_native.pyi"] {
            assert!(std::fs::exists(scratch.path(file)).unwrap(), "{file}");
        }
    }
}

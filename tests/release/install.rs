//! Installing from Git, as the README says.

use std::time::Duration;

use farblock_tests::{Run, Scratch, lab, repository, sh};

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

//! The C library and the Python package.

use crate::{Run, Scratch, binaries, lab, repository};

/// A C program that is built against the installed library, as the manual says.
pub struct CProgram(Scratch);

impl CProgram {
    /// Builds a file of `initiator/c`, with every warning as an error and these `flags`.
    pub fn build(source: &str, flags: &str) -> Self {
        let (scratch, folder) = (Scratch::new(), repository().join("initiator/c"));
        let install = Run::new(folder.join("install")).arg(binaries().join("libfarblock_c.so"));
        install.arg(scratch.path("")).succeeds();
        let pkg_config = match lab::is_guest() {
            true => Run::new("pkgconf"),
            false => Run::new("env").args(lab::unpacked_from("pkgconf-bin", "pkgconf")),
        };
        let pkg_config = pkg_config.env("PKG_CONFIG_PATH", scratch.path("lib/pkgconfig"));
        let found = pkg_config.args(["--cflags", "--libs", "farblock"]).succeeds().text();
        let strict = format!("-std=c11 -Wall -Wextra -Wpedantic -Werror -g {flags} {found}");
        Run::new("cc")
            .arg(folder.join(source))
            .args(strict.split_whitespace())
            .arg(format!("-Wl,-rpath,{}", scratch.path("lib")))
            .args(["-o", &scratch.path("program")])
            .succeeds();
        Self(scratch)
    }

    /// The command that runs it.
    pub fn run(&self) -> Run {
        Run::new(self.0.path("program"))
    }
}

/// Python, with the tests' packages and the package under test, in the package's folder.
pub fn python(line: &str) -> Run {
    Run::new(repository().join("scripts/python"))
        .args(line.split_whitespace())
        .env("FARBLOCK_LIBRARIES", binaries())
        .env(binaries::VARIABLE, binaries())
        .within(repository().join("initiator/python"))
        .deadline(4 * crate::DEADLINE)
}

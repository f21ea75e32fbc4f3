//! The C library and the Python package.

use std::path::{Path, PathBuf};

use crate::{Run, binaries, lab, repository};

/// A C program that is built against the installed library, as the manual says.
pub struct CProgram(PathBuf);

impl CProgram {
    /// Builds a file of `initiator/c` in `prefix`, with every warning as an error and these `flags`.
    /// In the guest, it takes what was built there before.
    pub fn build(source: &str, prefix: impl AsRef<Path>, flags: &str) -> Self {
        let (prefix, folder) = (prefix.as_ref(), repository().join("initiator/c"));
        let program = prefix.join("program");
        if lab::is_guest() {
            return Self(program);
        }
        let install = Run::new(folder.join("install")).arg(binaries().join("libfarblock_c.so"));
        install.arg(prefix).succeeds();
        let pkg_config = Run::new("env").args(lab::unpacked_from("pkgconf-bin", "pkgconf"));
        let pkg_config = pkg_config.env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig"));
        let found = pkg_config.args(["--cflags", "--libs", "farblock"]).succeeds().text();
        let strict = format!("-std=c11 -Wall -Wextra -Wpedantic -Werror -g {flags} {found}");
        Run::new("cc")
            .arg(folder.join(source))
            .args(strict.split_whitespace())
            .arg(format!("-Wl,-rpath,{}", prefix.join("lib").display()))
            .arg("-o")
            .arg(&program)
            .succeeds();
        Self(program)
    }

    /// The command that runs it.
    pub fn run(&self) -> Run {
        Run::new(&self.0)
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

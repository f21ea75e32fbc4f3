//! The same random I/O as in `apis`, from C and from Python.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::targets::HOST;
use crate::work::{Sample, Work};
use crate::{Setup, on_core};

/// How much one of Python's batches of small reads fetches.
const BATCH_BYTES: usize = 4 << 20;

fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

/// Where `make bindings` puts the libraries.
fn libraries(setup: &Setup) -> PathBuf {
    setup.arguments.binaries.with_file_name("bindings")
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

/// Runs a program that prints how many I/Os it did.
fn measure(setup: &Setup, command: &mut Command) -> Result<Sample> {
    let done: f64 = on_core(setup.initiator_core, || output(command))?.parse()?;
    Ok(Sample { iops: done / f64::from(setup.arguments.seconds), p99_micros: None })
}

pub fn c(setup: &Setup, work: &Work, port: u16) -> Result<Sample> {
    let prefix = setup.scratch.path().canonicalize()?;
    let (program, lib) = (prefix.join("random"), prefix.join("lib"));
    if !program.exists() {
        let library = libraries(setup).join("libfarblock_c.so");
        output(Command::new(source("../../initiator/c/install")).args([&library, &prefix]))?;
        let mut cc = Command::new("cc");
        cc.args(["-O2", "-Wall", "-Werror"])
            .arg(source("bindings/random.c"))
            .arg("-o")
            .arg(&program);
        cc.arg("-I").arg(prefix.join("include")).arg("-L").arg(&lib).arg("-lfarblock");
        output(cc.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(&lib))?;
    }
    let numbers =
        [work.bytes, work.depth, setup.arguments.seconds as usize].map(|it| it.to_string());
    let direction = if work.writes() { "write" } else { "read" };
    measure(
        setup,
        Command::new(program).args([&setup.namespace(port), HOST, direction]).args(numbers),
    )
}

/// Builds it, once.
pub fn fio_engine(setup: &Setup) -> Result<PathBuf> {
    let folder = setup.scratch.path().canonicalize()?.join("fio");
    if !folder.exists() {
        let mut build = Command::new(source("../../initiator/fio/build"));
        build.arg(libraries(setup).join("libfarblock_c.so")).arg(&folder);
        output(build.args(&setup.arguments.fio_source).env_remove("LD_LIBRARY_PATH"))?;
    }
    Ok(folder.join("farblock.so"))
}

fn python(setup: &Setup, port: u16) -> Command {
    let mut command = Command::new(source("../../scripts/python"));
    command.env("FARBLOCK_LIBRARIES", libraries(setup)).arg(source("bindings/reads.py"));
    command.args([&setup.namespace(port), HOST]);
    command
}

/// A call takes as many reads as the work's depth, or a batch of small ones.
pub fn python_reads<const IS_REGISTERED: bool>(
    setup: &Setup,
    work: &Work,
    port: u16,
) -> Result<Sample> {
    let batch = if work.depth == 1 { 1 } else { work.depth.max(BATCH_BYTES / work.bytes) };
    let numbers = [work.bytes, batch, setup.arguments.seconds as usize].map(|it| it.to_string());
    let kind = if IS_REGISTERED { "registered" } else { "plain" };
    measure(setup, python(setup, port).args(numbers).arg(kind))
}

pub fn growth(setup: &Setup, port: u16) -> Result<String> {
    let mib: f64 = output(&mut python(setup, port))?.parse()?;
    Ok(format!(
        "Connecting, and moving 1 GiB of unregistered memory each way, grew Python by {mib:.1} MiB."
    ))
}

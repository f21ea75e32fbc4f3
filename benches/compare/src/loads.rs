//! The programs that make the load, and how to read what they print.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::targets::{HOST, NQN};
use crate::work::{Contest, Sample, Work};
use crate::{End, Setup, bindings};

pub fn output(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {name}"))?;
    ensure!(output.status.success(), "{name} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// fio, or something that takes its options.
fn job(mut command: Command, filename: &str) -> Command {
    command.args(["--output-format=json", "--name=compare", "--ioengine=io_uring", "--direct=1"]);
    command.arg(format!("--filename={filename}"));
    command
}

fn local_job(setup: &Setup, program: &Path, file: &Path) -> Command {
    let mut command = Command::new(program);
    // fio is linked with the RDMA libraries, and needs more of them than the stand-in has.
    if setup.arguments.stand_in {
        command.env_remove("LD_LIBRARY_PATH");
    }
    job(command, &file.display().to_string().replace(':', "\\:"))
}

fn pinned(mut job: Command, setup: &Setup) -> Command {
    job.arg(format!("--cpus_allowed={}", setup.initiator_core));
    job
}

fn bench_job(setup: &Setup, location: &str, host: &str) -> Command {
    let mut command = pinned(
        job(
            setup.command(End::Initiator, &setup.arguments.binaries.join("farblock-bench")),
            location,
        ),
        setup,
    );
    command.args([&format!("--host-nqn={host}"), "--destroy-data"]);
    command
}

fn timed(mut job: Command, setup: &Setup, work: &Work) -> Result<Sample> {
    job.args([
        format!("--rw={}", work.pattern),
        format!("--bs={}", work.bytes),
        format!("--iodepth={}", work.depth),
    ]);
    job.args(["--norandommap", "--time_based", &format!("--runtime={}", setup.arguments.seconds)]);
    let report: Value = serde_json::from_str(&output(&mut job)?)?;
    let side = &report["jobs"][0][if work.writes() { "write" } else { "read" }];
    let p99_micros = side["clat_ns"]["percentile"]["99.000000"].as_f64().map(|ns| ns / 1e3);
    Ok(Sample { iops: side["iops"].as_f64().context("the report has no IOPS")?, p99_micros })
}

/// Writes a whole namespace once.
pub fn fill(setup: &Setup, port: u16) -> Result<()> {
    fill_at(setup, &setup.namespace(port))
}

pub fn fill_at(setup: &Setup, location: &str) -> Result<()> {
    output(bench_job(setup, location, HOST).args(["--rw=write", "--bs=128k", "--iodepth=8"]))
        .map(drop)
}

pub fn fill_with_tls(setup: &Setup, port: u16) -> Result<()> {
    let mut job = bench_job(setup, &setup.namespace(port), HOST);
    job.arg("--tls-key-file").arg(setup.tls_key_file());
    output(job.args(["--rw=write", "--bs=128k", "--iodepth=8"])).map(drop)
}

pub fn bench(setup: &Setup, work: &Work, port: u16) -> Result<Sample> {
    bench_as(setup, work, port, HOST)
}

pub fn bench_at(setup: &Setup, work: &Work, location: &str) -> Result<Sample> {
    timed(bench_job(setup, location, HOST), setup, work)
}

pub fn bench_as(setup: &Setup, work: &Work, port: u16, host: &str) -> Result<Sample> {
    let mut job = bench_job(setup, &setup.namespace(port), host);
    if work.digests {
        job.args(["--header-digest", "--data-digest"]);
    } else if work.contest == Contest::Tls {
        job.arg("--tls-key-file").arg(setup.tls_key_file());
    }
    timed(job, setup, work)
}

pub fn fio(setup: &Setup, work: &Work) -> Result<Sample> {
    timed(pinned(local_job(setup, Path::new("fio"), &setup.file()), setup), setup, work)
}

pub fn fio_null(setup: &Setup, work: &Work) -> Result<Sample> {
    let mut job = pinned(local_job(setup, &setup.fio(), Path::new("null")), setup);
    job.args(["--ioengine=null", "--size=1g"]);
    timed(job, setup, work)
}

pub fn fio_engine(setup: &Setup, work: &Work, port: u16) -> Result<Sample> {
    let engine = bindings::fio_engine(setup)?;
    let name = setup.namespace(port).replace(':', "\\:");
    let mut job = pinned(job(Command::new(setup.fio()), &name), setup);
    job.arg(format!("--ioengine={}", engine.display()))
        .arg(format!("--connection=host_nqn={HOST}"));
    timed(job, setup, work)
}

pub fn local_bench(setup: &Setup, work: &Work) -> Result<Sample> {
    let mut job = local_job(setup, &setup.arguments.binaries.join("farblock-bench"), &setup.file());
    job.arg("--destroy-data");
    timed(pinned(job, setup), setup, work)
}

/// fio is not pinned, since the file system is not. It uses libaio, since io_uring would hand each
/// FUSE I/O to a thread.
pub fn fio_on_fuse(setup: &Setup, work: &Work, file: &Path) -> Result<Sample> {
    let mut job = local_job(setup, Path::new("fio"), file);
    job.arg("--ioengine=libaio");
    timed(job, setup, work)
}

pub fn perf(setup: &Setup, work: &Work, port: u16) -> Result<Sample> {
    let transport_id = format!(
        "trtype:{} adrfam:IPv4 traddr:{} trsvcid:{port} subnqn:{NQN} hostnqn:{HOST}",
        setup.transport(),
        setup.ip()
    );
    let mut command = Command::new(setup.spdk("spdk_nvme_perf")?);
    command.args(["--no-huge", "-s", "512", "-r", &transport_id, "-w", work.pattern]);
    // At the stand-in's rates, a histogram of latencies would slow SPDK down.
    command.args((!setup.arguments.stand_in).then_some("-L"));
    command.args([
        "-c",
        &format!("[{}]", setup.initiator_core),
        "-t",
        &setup.arguments.seconds.to_string(),
    ]);
    command.args(["-q", &work.depth.to_string(), "-o", &work.bytes.to_string()]);
    if work.digests {
        command.args(["-H", "-I"]);
    } else if work.contest == Contest::Tls {
        command.args(["-S", "ssl", "--psk-path"]).arg(setup.tls_key_file().canonicalize()?);
    }
    let report = output(&mut command)?;
    let iops = figure(&report, "Total").with_context(|| format!("no total in:\n{report}"))?;
    Ok(Sample { iops, p99_micros: figure(&report, "99.00000%") })
}

/// The first number after the colon, on the line that has `label` before it.
fn figure(report: &str, label: &str) -> Option<f64> {
    let (_, rest) = report
        .lines()
        .filter_map(|line| line.split_once(':'))
        .find(|line| line.0.trim() == label)?;
    rest.split_whitespace().next()?.trim_end_matches("us").parse().ok()
}

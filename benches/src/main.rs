//! `farblock-bench`: fio's jobs, run against NVMe over Fabrics namespaces and local files.
//!
//! [`cli`] and [`job`] parse the command line and the job files, [`disk`] opens and checks what
//! they name, [`workload`] chooses each I/O, [`run`] sends it through an [`engine`], and [`report`]
//! writes the results.

mod cli;
mod contents;
mod disk;
mod engine;
mod job;
mod manual;
mod numbers;
mod report;
mod run;
mod stats;
mod sweep;
mod system;
mod verify;
mod watermark;
mod workload;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use farblock_fabric::printable;

use crate::cli::Request;
use crate::report::{Earlier, Report, html, text};
use crate::run::Monitor;

fn main() -> ExitCode {
    farblock_manual::write_if_asked(manual::command);
    match benchmark() {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            log("error", &format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// Logs to standard error, so that standard output has only the results.
fn log(kind: &str, text: &str) {
    let lines: Vec<_> = text.lines().map(printable).collect();
    _ = writeln!(io::stderr(), "{kind}: {}", lines.join("\n"));
}

/// Returns false if a job failed or was interrupted.
fn benchmark() -> Result<bool> {
    let arguments = match cli::parse(std::env::args_os().skip(1))? {
        Request::Print(text) => return Ok(io::stdout().write_all(text.as_bytes()).is_ok()),
        Request::Run(arguments) => arguments,
    };
    let definitions = arguments.jobs.gather()?;
    let jobs = sweep::jobs(&definitions, &arguments.sweep)?;
    let notes = BTreeSet::from_iter(jobs.iter().flat_map(job::Job::notes));
    notes.iter().for_each(|note| log("note", note));
    arguments.key_files().filter_map(|(_, warning)| warning).for_each(|it| log("warning", &it));
    let earlier = arguments.compare.iter().map(|path| Earlier::read(path));
    let earlier = earlier.collect::<Result<Vec<_>>>()?;
    if arguments.parse_only {
        return Ok(true);
    }

    let tasks = disk::plan(&jobs, &arguments)?;
    disk::check_result_files(&tasks, &arguments)?;
    let mut output: Box<dyn Write> = match &arguments.output {
        Some(path) => Box::new(create(path)?),
        None => Box::new(io::stdout()),
    };
    let page = arguments.report.as_deref().map(create).transpose()?.map(BufWriter::new);
    for (path, is_shared) in disk::log_files(&tasks) {
        let opened = File::options().write(true).create(true).truncate(!is_shared).open(&path);
        opened.with_context(|| format!("cannot create {}", path.display()))?;
    }
    disk::lay_out(&tasks)?;
    let (formats, failed) = (&arguments.formats, "cannot write the results");
    if formats.text {
        text::preamble(&mut output, &tasks).context(failed)?;
    }

    let cpu_times = system::cpu_times();
    let report = |outcomes| Report::new(&tasks, outcomes, &cpu_times);
    // If the output is broken, the final results say so.
    let print = |outcomes| _ = formats.write(&mut output, &report(outcomes));
    let monitor = Monitor::new(&tasks, arguments.progress, arguments.status_interval, print);
    let (outcomes, is_whole) = run::all(&tasks, monitor)?;
    let report = report(outcomes);
    disk::describe_paths(&tasks);
    formats.write(&mut output, &report).context(failed)?;
    if let (Some(mut page), Some(path)) = (page, &arguments.report) {
        let written = html::page(&mut page, &report, &earlier).and_then(|()| page.flush());
        written.context("cannot write the report")?;
        log("note", &format!("the report is in {}", path.display()));
    }
    Ok(is_whole && report.entries.iter().all(|entry| entry.failure.is_none()))
}

fn create(path: &Path) -> Result<File> {
    File::create(path).with_context(|| format!("cannot create {}", path.display()))
}

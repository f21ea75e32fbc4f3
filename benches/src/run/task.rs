//! Sets up one task's thread: its processors, its memory and its engine.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};

use super::Outcome;
use super::worker::{Setup, Worker};
use crate::contents::Contents;
use crate::disk::{Kind, Task};
use crate::engine::{Engine, Fabric, Failure, PageCache, Ring};
use crate::job::Placement;
use crate::system;

/// Runs one task. `start` blocks until every concurrent task is ready.
pub fn run(task: &Task, setup: Setup, start: impl FnOnce()) -> Outcome {
    let attempt = || -> Result<Outcome> {
        place(&task.job.placement, task.copy)?;
        let (mut namespaces, mut backends) = (Vec::new(), Vec::new());
        for disk in &task.disks {
            match &disk.kind {
                Kind::Namespace(subsystem, info) => namespaces.push((subsystem, info)),
                Kind::Local(local) => backends.push(local.backend()?),
            }
        }
        if namespaces.is_empty() {
            return run_on(Ring::new(&backends, task.job)?, task, setup, start);
        }
        let mut engine =
            Fabric::new(namespaces.iter().map(|(subsystem, info)| (*subsystem, info.id)))?;
        // A queue connects on its first use, which must not count as latency.
        for (file, (_, info)) in namespaces.iter().enumerate() {
            let offset = task.regions[file].start;
            let first = engine.read_now(file, offset, info.block_size as usize);
            first.with_context(|| format!("read failed at offset {offset}"))?;
        }
        run_on(engine, task, setup, start)
    };
    attempt().unwrap_or_else(|error| Outcome {
        failure: Some(Failure::new(libc::EIO, format!("{error:#}"))),
        ..Outcome::default()
    })
}

fn place(placement: &Placement, copy: usize) -> Result<()> {
    match &placement.cpus_allowed[..] {
        [] => {}
        cpus if placement.split_cpus => system::pin(&[cpus[copy % cpus.len()]])?,
        cpus => system::pin(cpus)?,
    }
    if !placement.numa_cpu_nodes.is_empty() {
        system::pin(&system::cpus_of_nodes(&placement.numa_cpu_nodes)?)?;
    }
    placement.numa_mem_policy.iter().try_for_each(|policy| policy.apply())
}

fn run_on(engine: impl Engine, task: &Task, setup: Setup, start: impl FnOnce()) -> Result<Outcome> {
    if !task.has_partial_blocks() {
        return Ok(Worker::new(engine, setup)?.run(start));
    }
    let (job, blocks) = (task.job, task.disks.iter().map(|disk| disk.geometry().1));
    let contents = Contents::new(&job.data, setup.working_sets.clone());
    let files = task.regions.iter().cloned().zip(blocks);
    let cache = PageCache::new(engine, files, contents, job.fsync > 0 || job.fdatasync > 0);
    Ok(Worker::new(cache, setup)?.run(start))
}

/// The message for a task's failure. It saves the block that `verify_dump` asks for.
pub fn describe(task: &Task, failure: &Failure) -> String {
    let disk = failure.file.map_or_else(|| task.names(), |it| task.disks[it].name.clone());
    let mut text = format!("job {}: {disk}: {}", task.job.name, failure.text);
    if let Some((offset, blocks)) = &failure.dump {
        let name = Path::new(&disk).file_name().unwrap_or_default().display();
        for (kind, data) in ["received", "expected"].into_iter().zip(blocks) {
            let path = format!("{name}.{offset}.{kind}");
            text += &match File::create_new(&path).and_then(|mut file| file.write_all(data)) {
                Ok(()) => format!("\nwhat was {kind} is in {path}"),
                Err(error) => format!("\ncannot create {path}: {error}"),
            };
        }
    }
    text
}

//! Runs each task on its own thread. The tasks between two stonewalls run at the same time.

mod progress;
mod rate_limit;
#[cfg(test)]
mod tests;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, RwLock};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};

use self::progress::{Gauge, ProgressLine};
pub use self::worker::Outcome;
use self::worker::{Setup, Worker};
use crate::disk::{Kind, Task};
use crate::engine::{Engine, Fabric, Failure, Ring};
use crate::system;

/// The seed of a job that gives none, which makes runs repeatable.
const DEFAULT_SEED: u64 = 0x89;

/// Returns an outcome for each task that was started, and whether a signal cut the run short.
pub fn all(tasks: &[Task], show_progress: bool) -> Result<(Vec<Outcome>, bool)> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // The first signal ends the jobs, and the second the process.
        signal_hook::flag::register_conditional_shutdown(signal, 128 + signal, stop.clone())?;
        signal_hook::flag::register(signal, stop.clone())?;
    }
    let mut outcomes = Vec::new();
    for concurrent in tasks.chunk_by(|_, next| !next.job.stonewall || next.copy > 0) {
        if !stop.load(Ordering::Relaxed) {
            outcomes.extend(run_concurrently(concurrent, outcomes.len(), &stop, show_progress)?);
        }
    }
    Ok((outcomes, stop.load(Ordering::Relaxed)))
}

fn run_concurrently(
    tasks: &[Task],
    tasks_before: usize,
    stop: &AtomicBool,
    show_progress: bool,
) -> Result<Vec<Outcome>> {
    let gauges: Vec<_> = tasks.iter().map(|_| Gauge::default()).collect();
    let (stamp, gate) = (fastrand::u64(..), RwLock::new(()));
    thread::scope(|scope| {
        // Each channel disconnects once every thread has dropped its sender. Only errors are sent.
        let ((preparing, prepared), (running, ended)) = (mpsc::channel::<()>(), mpsc::channel());
        let closed = gate.write();
        let mut threads = Vec::new();
        for (index, (task, gauge)) in tasks.iter().zip(&gauges).enumerate() {
            let (preparing, running, gate) = (preparing.clone(), running.clone(), &gate);
            let seed = seed(task, tasks_before + index);
            let setup = Setup { job: task.job, regions: &task.regions, seed, stamp, stop, gauge };
            let spawned =
                thread::Builder::new().name("farblock-job".into()).spawn_scoped(scope, move || {
                    let outcome = run_task(task, setup, || {
                        drop(preparing);
                        drop(gate.read());
                    });
                    gauge.finish();
                    if let Some(failure) = &outcome.failure {
                        let (job, file) = (&task.job.name, failure.file);
                        let disk =
                            file.map_or_else(|| task.names(), |it| task.disks[it].name.clone());
                        _ = running.send(format!("job {job}: {disk}: {}", failure.text));
                    }
                    outcome
                });
            let spawned = spawned.inspect_err(|_| stop.store(true, Ordering::Relaxed));
            threads.push(spawned.context("cannot start a thread. Lower numjobs")?);
        }
        drop((preparing, running));
        _ = prepared.recv();
        drop(closed);

        let mut line = show_progress.then(|| ProgressLine::new(tasks, &gauges));
        loop {
            match ended.recv_timeout(Duration::from_secs(1)) {
                Ok(error) => {
                    line.iter_mut().for_each(ProgressLine::erase);
                    crate::log("error", &error);
                }
                Err(RecvTimeoutError::Timeout) => line.iter_mut().for_each(ProgressLine::draw),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        line.iter_mut().for_each(ProgressLine::erase);
        Ok(threads.into_iter().map(|thread| thread.join().expect("a job has panicked")).collect())
    })
}

/// A different seed for each thread.
fn seed(task: &Task, number: usize) -> u64 {
    let fallback = || if task.job.randrepeat { DEFAULT_SEED } else { fastrand::u64(..) };
    fastrand::Rng::with_seed(task.job.randseed.unwrap_or_else(fallback)).u64(..) ^ number as u64
}

/// Runs one task. `start` blocks until every concurrent task is ready.
fn run_task(task: &Task, setup: Setup, start: impl FnOnce()) -> Outcome {
    let attempt = || -> Result<Outcome> {
        match &task.job.cpus_allowed[..] {
            [] => {}
            cpus if task.job.split_cpus => system::pin(&[cpus[task.copy % cpus.len()]])?,
            cpus => system::pin(cpus)?,
        }
        let (mut namespaces, mut backends) = (Vec::new(), Vec::new());
        for disk in &task.disks {
            match &disk.kind {
                Kind::Namespace(subsystem, info) => namespaces.push((subsystem, info)),
                Kind::Local(local) => backends.push(local.backend()?),
            }
        }
        if namespaces.is_empty() {
            return Ok(Worker::new(Ring::new(&backends, task.job)?, setup)?.run(start));
        }
        let mut engine =
            Fabric::new(namespaces.iter().map(|(subsystem, info)| (*subsystem, info.id)))?;
        // A queue connects on its first use, which must not count as latency.
        for (file, (_, info)) in namespaces.iter().enumerate() {
            let offset = task.regions[file].start;
            let first = engine.read_now(file, offset, info.block_size as usize);
            first.with_context(|| format!("read failed at offset {offset}"))?;
        }
        Ok(Worker::new(engine, setup)?.run(start))
    };
    attempt().unwrap_or_else(|error| Outcome {
        failure: Some(Failure::new(libc::EIO, format!("{error:#}"))),
        ..Outcome::default()
    })
}

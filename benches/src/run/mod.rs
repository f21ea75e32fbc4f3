//! Runs each task on its own thread. The tasks between two stonewalls run at the same time.

mod control;
mod depth_search;
mod flow;
mod log;
mod monitor;
mod pacer;
mod phases;
mod progress;
mod rate_limit;
mod recorder;
pub mod steady_state;
mod task;
#[cfg(test)]
mod tests;
mod worker;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, RwLock};
use std::thread;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};

use self::control::Control;
use self::flow::Flow;
use self::log::Log;
use self::monitor::Message;
pub use self::monitor::Monitor;
use self::steady_state::Window;
use self::worker::Setup;
use crate::contents::WorkingSet;
use crate::disk::Task;
use crate::engine::Failure;
use crate::stats::Stats;

/// The seed of a job that gives none, which makes runs repeatable.
const DEFAULT_SEED: u64 = 0x89;

/// How many messages may wait for the main thread. A log that cannot keep up then slows its job.
const BACKLOG: usize = 64;

#[derive(Clone, Default)]
pub struct Outcome {
    pub stats: Stats,
    pub failure: Option<Box<Failure>>,
    pub steady_state: Option<Window>,
}

struct Run<'a> {
    tasks: &'a [Task<'a>],
    controls: Vec<Control>,
    /// A signal has ended the run.
    stop: Arc<AtomicBool>,
    /// It makes the data of each run its own.
    nonce: u64,
}

/// Returns an outcome for each task that was started, and whether the run was whole: no signal cut
/// it short, and its logs were written.
pub fn all(tasks: &[Task], mut monitor: Monitor) -> Result<(Vec<Outcome>, bool)> {
    let controls = tasks.iter().map(|_| Control::default()).collect();
    let run = Run { tasks, controls, stop: Arc::default(), nonce: fastrand::u64(..) };
    for signal in [SIGINT, SIGTERM] {
        // The first signal ends the jobs, and the second the process.
        signal_hook::flag::register_conditional_shutdown(signal, 128 + signal, run.stop.clone())?;
        signal_hook::flag::register(signal, run.stop.clone())?;
    }
    let mut stage = 0..0;
    for concurrent in tasks.chunk_by(|_, next| !next.job.stonewall || next.copy > 0) {
        if !run.stop.load(Relaxed) {
            stage = stage.end..stage.end + concurrent.len();
            run.stage(stage.clone(), &mut monitor)?;
        }
    }
    let is_whole = !run.stop.load(Relaxed) && !monitor.has_failed;
    Ok((monitor.outcomes(&run.controls[..stage.end]), is_whole))
}

impl Run<'_> {
    /// Runs the tasks with these indices side by side.
    fn stage(&self, stage: Range<usize>, monitor: &mut Monitor) -> Result<()> {
        let ids = self.tasks[stage.clone()].iter().map(|task| task.job.pacing.flow_id);
        let flows = &HashMap::<_, _>::from_iter(ids.map(|id| (id, Flow::default())));
        let (stamp, gate, is_watched) =
            (fastrand::u64(..), &RwLock::new(()), monitor.is_watching());
        let exitall = self.tasks.iter().any(|task| task.job.ending.exitall);
        thread::scope(|scope| {
            // Each channel disconnects once every thread has dropped its sender.
            let (preparing, prepared) = mpsc::channel::<()>();
            let ((sender, messages), closed) = (mpsc::sync_channel(BACKLOG), gate.write());
            for index in stage.clone() {
                let (task, preparing, sender) =
                    (&self.tasks[index], preparing.clone(), sender.clone());
                let work = move || {
                    let setup = Setup { stamp, is_watched, ..self.setup(index, flows, &sender) };
                    let outcome = task::run(task, setup, || {
                        drop(preparing);
                        drop(gate.read());
                    });
                    let error = outcome.failure.as_ref().map(|it| task::describe(task, it));
                    control::end(index, outcome, (self.tasks, &self.controls), exitall);
                    error.into_iter().for_each(|error| _ = sender.send(Message::Error(error)));
                };
                let spawned =
                    thread::Builder::new().name("farblock-job".into()).spawn_scoped(scope, work);
                let spawned = spawned.inspect_err(|_| self.stop.store(true, Relaxed));
                spawned.context("cannot start a thread. Lower numjobs")?;
            }
            drop((preparing, sender));
            _ = prepared.recv();
            drop(closed);
            monitor.watch(self.tasks, &self.controls, stage, (&messages, &self.stop));
            Ok(())
        })
    }

    fn setup<'a>(
        &'a self,
        index: usize,
        flows: &'a HashMap<u64, Flow>,
        sender: &'a SyncSender<Message>,
    ) -> Setup<'a> {
        let Task { job, ref regions, .. } = self.tasks[index];
        let earlier = self.tasks.iter().zip(&self.controls).take(index);
        let awaited = earlier.filter(|it| job.ending.wait_for.as_ref() == Some(&it.0.job.name));
        let shares_data = |other: &usize| {
            let both_do = job.data.dedupe_global && self.tasks[*other].job.data.dedupe_global;
            both_do && *other != index
        };
        let data_of = [index].into_iter().chain((0..self.tasks.len()).filter(shares_data));
        let send = move |batch| _ = sender.send(Message::Log(index, batch));
        let fallback = || if job.randrepeat { DEFAULT_SEED } else { fastrand::u64(..) };
        Setup {
            job,
            regions,
            // Each thread has a different one.
            seed: fastrand::Rng::with_seed(job.randseed.unwrap_or_else(fallback)).u64(..)
                ^ index as u64,
            stamp: 0,
            working_sets: data_of.map(|index| self.working_set(index)).collect(),
            stop: &self.stop,
            control: &self.controls[index],
            awaited: awaited.map(|it| it.1).collect(),
            share: (job.pacing.flow > 0).then(|| flows[&job.pacing.flow_id].join(job.pacing.flow)),
            log: (!job.logs.files(&job.name, index).is_empty()).then(|| Log::new(&job.logs, send)),
            is_watched: false,
        }
    }

    fn working_set(&self, index: usize) -> WorkingSet {
        let Task { job, regions, .. } = &self.tasks[index];
        let blocks = regions.iter().map(|it| (it.end - it.start) / job.smallest_block());
        let blocks = blocks.fold(0, u64::saturating_add);
        let writes = blocks.saturating_mul(job.data.dedupe_working_set_percentage) / 100;
        WorkingSet { seed: fastrand::Rng::with_seed(self.nonce ^ index as u64).u64(..), writes }
    }
}

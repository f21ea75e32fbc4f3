//! What the main thread does while jobs run: progress, logs, interim results and the steady state.

use std::mem;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use farblock_core::frontend::lock;

use super::Outcome;
use super::control::Control;
use super::log::Batch;
use super::progress::ProgressLine;
use super::steady_state::Watch;
use crate::disk::Task;

const SECOND: Duration = Duration::from_secs(1);

/// How often it wakes if it has more to do than to show the progress.
const TICK: Duration = Duration::from_millis(10);

pub enum Message {
    Error(String),
    /// With the index of its task.
    Log(usize, Batch),
}

pub struct Monitor<'a> {
    shows_progress: bool,
    status: Option<Status<'a>>,
    watches: Vec<Watch>,
    /// A log could not be written.
    pub(super) has_failed: bool,
}

/// `--status-interval`.
struct Status<'a> {
    interval: Duration,
    due: Instant,
    /// The threads have been asked for their results.
    has_asked: bool,
    print: Box<dyn FnMut(Vec<Outcome>) + 'a>,
}

impl<'a> Monitor<'a> {
    /// Every `interval`, `print` gets the results so far.
    pub fn new(
        tasks: &[Task],
        shows_progress: bool,
        interval: Option<Duration>,
        print: impl FnMut(Vec<Outcome>) + 'a,
    ) -> Self {
        let (mut watches, mut start) = (Vec::new(), 0);
        for members in tasks.chunk_by(|a, b| b.job.group_reporting && a.group == b.group) {
            let options = members[0].job.ending.steady_state();
            watches.extend(options.map(|it| Watch::new(start..start + members.len(), it)));
            start += members.len();
        }
        let status = interval.map(|interval| {
            let (due, print) = (Instant::now() + interval, Box::new(print));
            Status { interval, due, has_asked: false, print }
        });
        Self { shows_progress, status, watches, has_failed: false }
    }

    pub(super) fn is_watching(&self) -> bool {
        self.status.is_some() || !self.watches.is_empty()
    }

    /// Returns once the tasks with the indices of `stage` have ended.
    pub(super) fn watch(
        &mut self,
        tasks: &[Task],
        controls: &[Control],
        stage: Range<usize>,
        (messages, stop): (&Receiver<Message>, &AtomicBool),
    ) {
        let gauges = controls[stage.clone()].iter().map(|it| &it.gauge).collect();
        let mut line =
            self.shows_progress.then(|| ProgressLine::new(&tasks[stage.clone()], gauges));
        let (mut redraw, tick) =
            (Instant::now() + SECOND, if self.is_watching() { TICK } else { SECOND });
        let mut stopped_seconds = 0;
        loop {
            let error = match messages.recv_timeout(tick) {
                Ok(Message::Error(error)) => Some(error),
                Ok(Message::Log(index, batch)) => self.write_logs(&tasks[index], index, &batch),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => break,
            };
            let now = Instant::now();
            self.watches.iter_mut().for_each(|watch| watch.poll(now, controls));
            let has_status =
                self.status.as_mut().is_some_and(|it| it.is_ready(now, &controls[stage.clone()]));
            if error.is_some() || has_status {
                line.iter_mut().for_each(ProgressLine::erase);
            }
            error.iter().for_each(|error| crate::log("error", error));
            if has_status {
                let outcomes = self.outcomes(&controls[..stage.end]);
                (self.status.as_mut().expect("it is ready").print)(outcomes);
            }
            if now >= redraw {
                stopped_seconds += u64::from(stop.load(Relaxed));
                if stopped_seconds == 2 {
                    line.take().iter_mut().for_each(ProgressLine::erase);
                    crate::log(
                        "note",
                        "I/O is still in flight. Another Ctrl-C quits without results",
                    );
                }
                line.iter_mut().for_each(ProgressLine::draw);
                redraw = now + SECOND;
            }
        }
        line.iter_mut().for_each(ProgressLine::erase);
    }

    /// Gives the first error of the run.
    fn write_logs(
        &mut self,
        Task { job, .. }: &Task,
        index: usize,
        batch: &Batch,
    ) -> Option<String> {
        let error = job.logs.files(&job.name, index).into_iter().find_map(|(kind, path)| {
            let error = batch.append_to(&path, kind, &job.logs).err()?;
            Some(format!("cannot write {}: {error}", path.display()))
        });
        error.filter(|_| !mem::replace(&mut self.has_failed, true))
    }

    /// The latest that these tasks have given, which are the first of the run.
    pub(super) fn outcomes(&self, controls: &[Control]) -> Vec<Outcome> {
        let latest = |control: &Control| lock(&control.outcome).clone().unwrap_or_default();
        let mut outcomes = Vec::from_iter(controls.iter().map(latest));
        for watch in &self.watches {
            if let Some(first) = outcomes.get_mut(watch.members.start) {
                first.steady_state = Some(watch.window.clone());
            }
        }
        outcomes
    }
}

impl Status<'_> {
    /// Asks the threads when it is due. True once they have answered.
    fn is_ready(&mut self, now: Instant, controls: &[Control]) -> bool {
        let mut running = controls
            .iter()
            .filter(|it| it.has_started.load(Relaxed) && !it.has_ended.load(Relaxed));
        if now < self.due {
            return false;
        }
        if !mem::replace(&mut self.has_asked, true) {
            running.clone().for_each(|it| it.wants_outcome.store(true, Relaxed));
        }
        // A thread that is stuck in a system call does not hold up the others' results.
        let is_ready =
            now > self.due + SECOND / 4 || running.all(|it| !it.wants_outcome.load(Relaxed));
        if is_ready {
            (self.due, self.has_asked) = ((self.due + self.interval).max(now), false);
        }
        is_ready
    }
}

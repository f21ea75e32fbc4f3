//! A queue of lines, and the thread that writes them, so that nobody else waits for a reader.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{mem, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use tracing::Level;

use super::limit::Limiter;
use super::line::{Entry, Style};

/// How long the queue may be when a rate-limited line joins it, and when any line does.
const MAX_LIMITED_BYTES: usize = 1 << 20;
const MAX_BYTES: usize = 64 << 20;

/// How long a reader may take over a line before the daemon goes on without it, or ends without it.
const STALL_TIMEOUT: Duration = Duration::from_millis(250);
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Sink {
    style: Style,
    window: Duration,
    pub(super) state: Mutex<State>,
    has_work: Condvar,
    has_written: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    lines: VecDeque<String>,
    bytes: usize,
    /// How many lines have ever been queued, and how many of those have been written.
    queued: u64,
    written: u64,
    /// How many lines found the queue full, since that was last reported.
    dropped: u64,
    /// The reader has timed out, so nobody waits for it until it has caught up.
    pub is_stalled: bool,
    limiter: Limiter,
    window_ends: Option<Instant>,
}

impl Sink {
    pub fn start(style: Style, output: impl AsFd + Send + 'static, window: Duration) -> Arc<Self> {
        let (state, has_work, has_written) = Default::default();
        let sink = Arc::new(Self { style, window, state, has_work, has_written });
        let shared = sink.clone();
        let writer = thread::Builder::new().name("log".to_owned());
        writer.spawn(move || shared.run(output)).expect("a thread for the log can be started");
        sink
    }

    /// Writes a line. If the reader keeps up, it is there when this returns.
    pub fn write(&self, entry: &Entry) {
        let line = entry.line(self.style);
        let mut state = self.state.lock().unwrap();
        state.push(line, MAX_BYTES);
        self.has_work.notify_one();
        if !state.is_stalled {
            self.drain(state, STALL_TIMEOUT);
        }
    }

    /// Queues a line, unless its callsite is over the rate limit. This never waits for the reader.
    pub fn write_limited(&self, callsite: &'static str, entry: Entry) {
        let mut state = self.state.lock().unwrap();
        self.renew_if_due(&mut state);
        state.window_ends.get_or_insert_with(|| Instant::now() + self.window);
        if let Some(entry) = state.limiter.filter(callsite, entry) {
            state.push(entry.line(self.style), MAX_LIMITED_BYTES);
            self.has_work.notify_one();
        }
    }

    /// Reports the dropped lines, and waits for the queue to empty for as long as the reader makes
    /// progress.
    pub fn flush(&self) {
        let mut state = self.state.lock().unwrap();
        self.renew(&mut state);
        self.report_dropped(&mut state);
        self.has_work.notify_one();
        self.drain(state, EXIT_TIMEOUT);
    }

    fn drain(&self, mut state: MutexGuard<'_, State>, timeout: Duration) {
        let goal = state.queued;
        while state.written < goal {
            let before = state.written;
            let is_idle = |state: &mut State| state.written == before;
            (state, _) = self.has_written.wait_timeout_while(state, timeout, is_idle).unwrap();
            if state.written == before {
                state.is_stalled = true;
                return;
            }
        }
    }

    /// Callers do this as well as the writer thread, which may be blocked.
    fn renew_if_due(&self, state: &mut State) {
        if state.window_ends.is_some_and(|end| end <= Instant::now()) {
            self.renew(state);
        }
    }

    fn renew(&self, state: &mut State) {
        state.window_ends = None;
        for entry in state.limiter.renew() {
            state.push(entry.line(self.style), MAX_BYTES);
        }
    }

    fn report_dropped(&self, state: &mut State) {
        if let dropped @ 1.. = mem::take(&mut state.dropped) {
            let message = format!("left out {dropped} lines, because the log was not being read");
            let entry =
                Entry { level: Level::WARN, message, fields: vec![("left_out", dropped.into())] };
            state.push(entry.line(self.style), usize::MAX);
        }
    }

    fn run(&self, output: impl AsFd) {
        let mut state = self.state.lock().unwrap();
        loop {
            self.renew_if_due(&mut state);
            if state.lines.is_empty() {
                state.is_stalled = false;
                self.report_dropped(&mut state);
            }
            if let Some(line) = state.lines.pop_front() {
                state.bytes -= line.len();
                drop(state);
                write_all(&output, line.as_bytes());
                state = self.state.lock().unwrap();
                state.written += 1;
                self.has_written.notify_all();
            } else if let Some(end) = state.window_ends {
                let left = end.saturating_duration_since(Instant::now());
                (state, _) = self.has_work.wait_timeout(state, left).unwrap();
            } else {
                state = self.has_work.wait(state).unwrap();
            }
        }
    }
}

impl State {
    fn push(&mut self, line: String, max_bytes: usize) {
        if self.bytes > max_bytes {
            self.dropped += 1;
        } else {
            (self.bytes, self.queued) = (self.bytes + line.len(), self.queued + 1);
            self.lines.push_back(line);
        }
    }
}

/// A closed or failing output is no reason to stop the target, and there is nowhere to say so.
fn write_all(output: &impl AsFd, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        match rustix::io::write(output, bytes) {
            Ok(count @ 1..) => bytes = &bytes[count..],
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(output, PollFlags::OUT)], None),
            Err(Errno::INTR) => {}
            _ => return,
        }
    }
}

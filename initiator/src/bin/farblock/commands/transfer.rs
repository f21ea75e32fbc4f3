//! Shared by `read` and `write`: an ordered pipeline of requests, and a progress bar.

use std::collections::VecDeque;
use std::future;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const CHUNK_BYTES: u64 = 1 << 20;
const CHUNKS_IN_FLIGHT: usize = 16;

/// The length of the chunk at `offset`. Chunks end on block boundaries, so no two share a block and
/// wait for each other.
pub fn chunk_at(offset: u64) -> u64 {
    CHUNK_BYTES - offset % CHUNK_BYTES
}

/// Requests that have been started, oldest first.
pub struct Pipeline<'a, T>(VecDeque<Pin<Box<dyn Future<Output = T> + 'a>>>);

impl<'a, T: 'a> Pipeline<'a, T> {
    pub fn new() -> Self {
        Self(VecDeque::new())
    }

    /// Starts `request`. If that fills the pipeline, waits for the oldest and returns its outcome.
    pub fn push(&mut self, request: impl Future<Output = T> + 'a) -> Option<T> {
        let mut request = Box::pin(request);
        match request.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(outcome) => self.0.push_back(Box::pin(future::ready(outcome))),
            Poll::Pending => self.0.push_back(request),
        }
        if self.0.len() >= CHUNKS_IN_FLIGHT { self.next() } else { None }
    }
}

/// Waits for each request in turn.
impl<T> Iterator for Pipeline<'_, T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        self.0.pop_front().map(futures_lite::future::block_on)
    }
}

/// A bar on standard error, which shows only on a terminal.
pub fn progress(total: Option<u64>) -> ProgressBar {
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    let template = match total {
        Some(_) => "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
        None => "{spinner} {bytes}, {bytes_per_sec}",
    };
    let style = ProgressStyle::with_template(template).expect("the templates are well formed");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

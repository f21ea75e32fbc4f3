//! A bounded pipe between a thread that blocks and the body of a request or a response.

use std::io::{self, Read, Write};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::{Body, Buf, Bytes, Frame};
use tokio::sync::mpsc;

/// How long either end of an export or an import waits for the other to move.
pub const STREAM_TIMEOUT: Duration = Duration::from_secs(600);

const CHUNKS_IN_FLIGHT: usize = 4;

/// `None` is the end of the data. A pipe that closes without it has been cut.
type Chunk = Option<Bytes>;

pub fn pipe() -> (PipeWriter, PipeReader) {
    let (sender, chunks) = mpsc::channel(CHUNKS_IN_FLIGHT);
    (PipeWriter(sender), PipeReader { chunks, rest: Some(Bytes::new()) })
}

/// Dropping this without a `finish` or an end gives its reader an error.
pub struct PipeWriter(mpsc::Sender<Chunk>);

impl PipeWriter {
    /// Sends bytes from a task, or with `None` ends the data. False if the reader is gone.
    pub async fn send(&self, chunk: Option<Bytes>) -> bool {
        self.0.send(chunk).await.is_ok()
    }

    /// Whether the reader is gone.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Ends the data, from a thread that may block.
    pub fn finish(self) {
        _ = self.0.blocking_send(None);
    }
}

impl Write for PipeWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Some(Bytes::copy_from_slice(bytes)));
        sent.map(|()| bytes.len()).map_err(|_| io::Error::other("its reader has gone"))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A [`Body`] for a task, and a [`Read`] for a thread that may block.
pub struct PipeReader {
    chunks: mpsc::Receiver<Chunk>,
    /// What `read` has left of the last chunk.
    rest: Chunk,
}

fn cut() -> io::Error {
    io::Error::other("its sender has stopped")
}

impl Read for PipeReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.rest.as_ref().is_some_and(Bytes::is_empty) {
            self.rest = self.chunks.blocking_recv().ok_or_else(cut)?;
        }
        self.rest.as_mut().map_or(Ok(0), |rest| rest.reader().read(buffer))
    }
}

impl Body for PipeReader {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let frame = |chunk: Option<Chunk>| Ok(chunk.ok_or_else(cut)?.map(Frame::data));
        self.chunks.poll_recv(cx).map(|chunk| frame(chunk).transpose())
    }
}

//! A namespace as a seekable stream of bytes.

use std::io::{self, ErrorKind, SeekFrom};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncSeek, AsyncWrite, ReadBuf};

use super::namespace::Namespace;
use super::workers::MAX_CHILD_IO_BYTES;
use crate::types::{Bytes, Error, Result};

/// The most that one call reads or writes.
const CALL_BYTES: usize = 8 * MAX_CHILD_IO_BYTES;

/// A position in a [`Namespace`], with tokio's `AsyncRead`, `AsyncWrite` and `AsyncSeek`.
///
/// A write is accepted at once, and its error comes from the next call. So **flush before you drop
/// it**, which also makes the data durable. Reading at the end gives 0 bytes, and writing there
/// fails with [`ErrorKind::StorageFull`].
///
/// ```
/// use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> std::io::Result<()> {
/// # mod t { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/all/target.rs")); }
/// # let target = t::Target::new(); let url = &target.url(1);
/// let mut stream = farblock::Namespace::connect(url).await?.stream();
/// stream.write_u32(7).await?;
/// stream.flush().await?;
/// stream.rewind().await?;
/// assert_eq!(stream.read_u32().await?, 7);
/// # Ok(()) }
/// ```
#[derive(derive_more::Debug)]
#[debug("Stream({cursor:?})")]
pub struct Stream {
    cursor: Cursor,
    pending: Pending,
}

type Running<T> = Pin<Box<dyn Future<Output = Result<T>> + Send + Sync>>;

enum Pending {
    Nothing,
    Read(Running<Bytes>),
    Write(Running<()>),
    Flush(Running<()>),
}

/// The arithmetic that the async and blocking streams share.
#[derive(Debug)]
pub(crate) struct Cursor {
    pub namespace: Namespace,
    pub position: u64,
    pub has_written: bool,
}

impl Cursor {
    pub fn new(namespace: Namespace) -> Self {
        Self { namespace, position: 0, has_written: false }
    }

    /// A reservation refuses a flush as it does a write, which must not fail a mere reader.
    pub fn flush(&self) -> impl Future<Output = Result<()>> + use<> {
        let (namespace, has_written) = (self.namespace.clone(), self.has_written);
        async move {
            match namespace.flush().await {
                Err(Error::ReservationConflict) if !has_written => Ok(()),
                flushed => flushed,
            }
        }
    }

    /// How many of `wanted` bytes the next read takes.
    pub fn readable(&self, wanted: usize) -> io::Result<usize> {
        let left = self.namespace.info()?.size_bytes.saturating_sub(self.position);
        Ok(left.min(wanted.min(CALL_BYTES) as u64) as usize)
    }

    /// How many of `offered` bytes the next write takes.
    pub fn writable(&self, offered: usize) -> io::Result<usize> {
        match self.readable(offered)? {
            0 if offered > 0 => {
                Err(io::Error::new(ErrorKind::StorageFull, "the namespace ends here. Write less"))
            }
            length => Ok(length),
        }
    }

    pub fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
            SeekFrom::End(step) => self.namespace.info()?.size_bytes.checked_add_signed(step),
        };
        self.position = position.ok_or_else(|| {
            io::Error::new(ErrorKind::InvalidInput, "cannot seek before 0 or past 2^64 bytes")
        })?;
        Ok(self.position)
    }
}

impl Namespace {
    /// A position in the namespace, for code that reads and writes streams. It starts at 0.
    pub fn stream(&self) -> Stream {
        Stream { cursor: Cursor::new(self.clone()), pending: Pending::Nothing }
    }
}

impl Stream {
    /// Waits for the last write or flush, and forgets a read that its caller gave up.
    fn poll_idle(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outcome = match &mut self.pending {
            Pending::Write(running) | Pending::Flush(running) => {
                ready!(running.as_mut().poll(context))
            }
            Pending::Nothing | Pending::Read(_) => Ok(()),
        };
        self.pending = Pending::Nothing;
        Poll::Ready(Ok(outcome?))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            if let Pending::Read(running) = &mut self.pending {
                let data = ready!(running.as_mut().poll(context));
                self.pending = Pending::Nothing;
                let data = data?;
                // The read may have been started for a larger buffer than this one.
                let length = data.len().min(into.remaining());
                into.put_slice(&data[..length]);
                self.cursor.position += length as u64;
                return Poll::Ready(Ok(()));
            }
            ready!(self.poll_idle(context))?;
            let length = self.cursor.readable(into.remaining())?;
            if length == 0 {
                return Poll::Ready(Ok(()));
            }
            let (namespace, offset) = (self.cursor.namespace.clone(), self.cursor.position);
            self.pending =
                Pending::Read(Box::pin(async move { namespace.read_at(offset, length).await }));
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_idle(context))?;
        let length = self.cursor.writable(data.len())?;
        if length > 0 {
            let (namespace, offset) = (self.cursor.namespace.clone(), self.cursor.position);
            self.cursor.has_written = true;
            let data = Bytes::copy_from_slice(&data[..length]);
            self.pending =
                Pending::Write(Box::pin(async move { namespace.write_at(offset, data).await }));
            // The first poll starts it.
            _ = self.poll_idle(context)?;
            self.cursor.position += length as u64;
        }
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !matches!(self.pending, Pending::Flush(_)) {
            ready!(self.poll_idle(context))?;
            self.pending = Pending::Flush(Box::pin(self.cursor.flush()));
        }
        self.poll_idle(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(context)
    }
}

impl AsyncSeek for Stream {
    fn start_seek(mut self: Pin<&mut Self>, to: SeekFrom) -> io::Result<()> {
        self.cursor.seek(to)?;
        // A read that was given up holds the bytes of the old position.
        if matches!(self.pending, Pending::Read(_)) {
            self.pending = Pending::Nothing;
        }
        Ok(())
    }

    fn poll_complete(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<u64>> {
        self.poll_idle(context).map_ok(|()| self.cursor.position)
    }
}

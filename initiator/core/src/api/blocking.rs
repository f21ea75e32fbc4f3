//! The blocking API: the async one, for threads. It needs no runtime.
//!
//! ```
//! # fn main() -> Result<(), farblock::Error> {
//! # mod t { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/all/target.rs")); }
//! # let target = t::Target::new(); let url = &target.url(1);
//! let disk = farblock::blocking::Namespace::connect(url)?;
//! disk.write_at(4096, b"hello")?;
//! let mut greeting = [0; 5];
//! disk.read_at(4096, &mut greeting)?;
//! assert_eq!(&greeting, b"hello");
//! # Ok(()) }
//! ```

use std::io::{self, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::fd::BorrowedFd;

use farblock_fabric::UserSlice;
use futures_lite::future::block_on;

pub use super::polled::{discover, discover_cluster};
use super::stream::Cursor;
use super::workers::Request;
use super::{Transfer, namespace};
use crate::types::reservation::{Action, Notice, Report};
use crate::types::{
    Address, Command, Host, IoBuffer, Loan, Location, Memory, NamespaceInfo, Options, PathCounters,
    PathInfo, Response, Result, SubsystemInfo,
};

/// A connection to a namespace, whose calls block. Each does what the call of the same name on the
/// async [`Namespace`](crate::Namespace) does, with the same errors, and [`From`] turns either into
/// the other. When a call returns, nothing touches its memory any more.
///
/// Clones share the connection, and any number of threads may call at once.
#[derive(Clone, Debug, derive_more::From, derive_more::Into)]
pub struct Namespace(namespace::Namespace);

impl Namespace {
    /// Connects to a [`Location`], with the default options.
    pub fn connect(location: &str) -> Result<Self> {
        Self::connect_with(&[location.parse()?], &Options::default())
    }

    /// Connects to one namespace by one or more paths.
    pub fn connect_with(paths: &[Location], options: &Options) -> Result<Self> {
        namespace::Namespace::connect_blocking(paths, options).map(Self)
    }

    /// Another namespace of the same subsystem, on the same connection.
    pub fn sibling(&self, id: u32) -> Result<Self> {
        self.0.sibling(id).map(Self)
    }

    /// The namespace as it is now.
    pub fn info(&self) -> Result<NamespaceInfo> {
        self.0.info()
    }

    /// The subsystem that holds the namespace.
    pub fn subsystem(&self) -> SubsystemInfo {
        self.0.subsystem()
    }

    /// Who this connection is to the target.
    pub fn host(&self) -> &Host {
        self.0.host()
    }

    /// The state of each path.
    pub fn paths(&self) -> Vec<PathInfo> {
        self.0.paths()
    }

    /// What each path has carried.
    pub fn path_counters(&self) -> Vec<(Address, PathCounters)> {
        self.0.path_counters()
    }

    /// Has every queue authenticate again: see
    /// [`Subsystem::reauthenticate`](crate::polled::Subsystem::reauthenticate).
    pub fn reauthenticate(&self) {
        self.0.reauthenticate();
    }

    /// Lets RDMA move the data of `memory`, and of any slice of it, with no copy. **This opens it to
    /// the target**: see [`Namespace::register`](crate::Namespace::register).
    pub fn register(&self, memory: &Memory) -> Result<()> {
        self.0.register(memory)
    }

    /// Registers part of a dma-buf, for [`read_into`](Self::read_into) and
    /// [`write_from`](Self::write_from).
    pub fn register_dma_buf(
        &self,
        file: BorrowedFd<'_>,
        offset: u64,
        bytes: usize,
    ) -> Result<Memory> {
        self.0.register_dma_buf(file, offset, bytes)
    }

    /// Fills all of `into`.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.read_vectored_at(offset, &mut [IoSliceMut::new(into)])
    }

    /// Fills all of `into`, one slice after the other.
    pub fn read_vectored_at(&self, offset: u64, into: &mut [IoSliceMut<'_>]) -> Result<()> {
        // SAFETY: the slices stay borrowed until the transfer has been dropped.
        let slices = into.iter_mut().map(|it| unsafe { UserSlice::writable((&mut **it).into()) });
        self.transfer(Request::read_into(offset, slices.collect()))
    }

    /// Fills `into` with `ranges`, one after the other. They are read in parallel.
    ///
    /// # Errors
    /// [`Error::Unsupported`](crate::Error::Unsupported) unless they are as long as `into` together.
    pub fn read_ranges(&self, ranges: &[Range<u64>], into: &mut [u8]) -> Result<()> {
        let ranges = ranges.iter().map(|it| (it.start, it.end.saturating_sub(it.start)));
        // SAFETY: it stays borrowed until the transfer has been dropped.
        let into = unsafe { UserSlice::writable(into.into()) };
        self.transfer(Request::read_ranges(ranges.collect(), Loan::from_iter([into]))?)
    }

    /// Fills all of `buffer`, which may stand for a dma-buf.
    pub fn read_into(&self, offset: u64, buffer: &mut impl IoBuffer) -> Result<()> {
        // SAFETY: it stays borrowed until the transfer has been dropped.
        self.transfer(Request::read_into(offset, unsafe { Loan::borrowing(buffer) }))
    }

    /// Writes all of `data`.
    pub fn write_at(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.write(offset, &[IoSlice::new(data)], false)
    }

    /// Writes all of `data`, one slice after the other.
    pub fn write_vectored_at(&self, offset: u64, data: &[IoSlice<'_>]) -> Result<()> {
        self.write(offset, data, false)
    }

    /// Writes all of `data`, and returns once it is on stable media.
    pub fn write_durable_at(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.write(offset, &[IoSlice::new(data)], true)
    }

    /// Writes all of `buffer`, which may stand for a dma-buf, and leaves it as it is.
    pub fn write_from(&self, offset: u64, buffer: &mut impl IoBuffer) -> Result<()> {
        // SAFETY: it stays borrowed until the transfer has been dropped.
        self.transfer(Request::write(offset, unsafe { Loan::borrowing(buffer) }, false))
    }

    fn write(&self, offset: u64, data: &[IoSlice<'_>], durable: bool) -> Result<()> {
        // SAFETY: the slices stay borrowed until the transfer has been dropped.
        let slices = data.iter().map(|it| unsafe { UserSlice::read_only((**it).as_ref().into()) });
        self.transfer(Request::write(offset, Loan::from_iter(slices), durable))
    }

    fn transfer(&self, request: Request) -> Result<()> {
        Transfer::new(&self.0, vec![request]).wait()
    }

    /// Puts every write that has completed on stable media.
    pub fn flush(&self) -> Result<()> {
        block_on(self.0.flush())
    }

    /// Tells the target that the whole blocks within the range are unused.
    pub fn discard(&self, offset: u64, length: u64) -> Result<()> {
        block_on(self.0.discard(offset, length))
    }

    /// Sets the range to zeroes.
    pub fn write_zeroes(&self, offset: u64, length: u64) -> Result<()> {
        block_on(self.0.write_zeroes(offset, length))
    }

    /// Writes `data` only if the blocks hold `expected`, with no other host's write in between.
    pub fn compare_and_write(&self, offset: u64, expected: &[u8], data: &[u8]) -> Result<()> {
        block_on(self.0.compare_and_write(offset, expected, data))
    }

    /// Has the target copy `sources`, one after the other, to `offset`.
    pub fn copy(&self, sources: impl IntoIterator<Item = Range<u64>>, offset: u64) -> Result<()> {
        block_on(self.0.copy(sources, offset))
    }

    /// Has the target check that the blocks of a range can be read.
    pub fn verify(&self, offset: u64, length: u64) -> Result<()> {
        block_on(self.0.verify(offset, length))
    }

    /// Changes the namespace's reservations.
    pub fn reserve(&self, action: Action) -> Result<()> {
        block_on(self.0.reserve(action))
    }

    /// Asks who has registered, and who holds the reservation.
    pub fn reservations(&self) -> Result<Report> {
        block_on(self.0.reservations())
    }

    /// Calls `listener` when another host has changed this one's registration or access.
    pub fn on_reservation_notice(&self, listener: impl Fn(Notice) + Send + Sync + 'static) {
        self.0.on_reservation_notice(listener);
    }

    /// Sends any I/O command to this namespace.
    pub fn io_command(&self, command: Command, data: Vec<u8>) -> Result<Response> {
        block_on(self.0.io_command(command, data))
    }

    /// Sends any admin command.
    pub fn admin_command(&self, command: Command, data: Vec<u8>) -> Result<Response> {
        block_on(self.0.admin_command(command, data))
    }

    /// A position in the namespace, for code that reads and writes streams. It starts at 0.
    pub fn stream(&self) -> Stream {
        Stream(Cursor::new(self.0.clone()))
    }

    /// Disconnects within a second, and fails every call on every thread.
    pub fn close(&self) {
        self.0.close();
    }
}

/// A position in a [`Namespace`], with [`Read`], [`Write`] and [`Seek`].
///
/// It buffers nothing, and `flush` makes the data durable. Reading at the end gives 0 bytes, and
/// writing there fails with [`io::ErrorKind::StorageFull`].
#[derive(Debug)]
pub struct Stream(Cursor);

impl Stream {
    fn namespace(&self) -> Namespace {
        Namespace(self.0.namespace.clone())
    }
}

impl Read for Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let length = self.0.readable(into.len())?;
        if length > 0 {
            self.namespace().read_at(self.0.position, &mut into[..length])?;
            self.0.position += length as u64;
        }
        Ok(length)
    }
}

impl Write for Stream {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let length = self.0.writable(data.len())?;
        if length > 0 {
            self.0.has_written = true;
            self.namespace().write_at(self.0.position, &data[..length])?;
            self.0.position += length as u64;
        }
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(block_on(self.0.flush())?)
    }
}

impl Seek for Stream {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

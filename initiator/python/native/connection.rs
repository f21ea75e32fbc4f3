//! A connection to one namespace.

use std::os::fd::RawFd;

use farblock_core::bindings::{self, Loan, Request, Transfer, contain};
use farblock_core::frontend::subsystem_of;
use farblock_core::polled::Subsystem;
use farblock_core::reservation::{Action, Kind};
use farblock_core::{Error, Location, Namespace, Uuid};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::{failed, invalid, unsigned};
use crate::memory::{DmaBuf, Held, Region, with_descriptor};
use crate::pending::Pending;

#[pyclass(frozen, module = "farblock._native")]
pub struct Connection(Namespace);

/// Gives a `Connection`.
#[pyfunction]
pub fn connect(paths: Vec<String>, options: Vec<(String, String)>) -> PyResult<Pending> {
    bindings::require_unwinding().map_err(|error| failed(None, &error))?;
    let options = options.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let options = bindings::parse_options(options).map_err(invalid)?;
    let paths: Result<Vec<Location>, _> = paths.iter().map(|path| path.parse()).collect();
    let paths = paths.map_err(invalid)?;
    Ok(Pending::future(None, async move {
        Namespace::connect_with(&paths, &options).await.map(Connection)
    }))
}

/// Reads offsets or lengths. An array of 64-bit integers takes no call for each.
fn numbers(object: &Bound<'_, PyAny>) -> PyResult<Vec<u64>> {
    let is_native = |format: &[u8]| !matches!(format.first(), Some(b'<' | b'>' | b'!'));
    match PyBuffer::<i64>::get(object) {
        Ok(array) if is_native(array.format().to_bytes()) => {
            array.to_vec(object.py())?.into_iter().map(unsigned).collect()
        }
        _ => object.try_iter()?.map(|number| unsigned(number?.extract()?)).collect(),
    }
}

/// The offset and the length of each range of a batch.
fn ranges(
    offsets: &Bound<'_, PyAny>,
    lengths: Option<&Bound<'_, PyAny>>,
    memory: &[Held],
) -> PyResult<Vec<(u64, u64)>> {
    let offsets = numbers(offsets)?;
    let (count, bytes) = (offsets.len(), memory.iter().map(|it| it.slice.len()).sum::<usize>());
    let lengths = match lengths {
        Some(lengths) => numbers(lengths)?,
        None if bytes.is_multiple_of(count) => vec![(bytes / count.max(1)) as u64; count],
        None => {
            let advice = "Give lengths, or a buffer with one row for each offset";
            return Err(invalid(format!(
                "{bytes} bytes do not divide among {count} offsets. {advice}"
            )));
        }
    };
    let total = lengths.iter().fold(0, |sum: u64, &length| sum.saturating_add(length));
    if lengths.len() != count {
        Err(invalid(format!(
            "there are {count} offsets for {} ranges. Give one for each",
            lengths.len()
        )))
    } else if total != bytes as u64 {
        Err(invalid(format!(
            "the ranges have {total} bytes and the buffer {bytes}. Make them equal"
        )))
    } else {
        Ok(offsets.into_iter().zip(lengths).collect())
    }
}

fn hold(buffers: &[Bound<'_, PyAny>], is_filled: bool) -> PyResult<Vec<Held>> {
    buffers.iter().map(|buffer| Held::of(buffer, is_filled)).collect()
}

fn loan(memory: &[Held]) -> Loan {
    memory.iter().map(|held| held.slice).collect()
}

impl Connection {
    fn subsystem(&self) -> &Subsystem {
        subsystem_of(&self.0)
    }

    fn run<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> PyResult<T> {
        contain(self.subsystem(), work).map_err(|error| failed(Some(self.subsystem()), &error))
    }

    fn transfer(&self, requests: Vec<Request>, memory: Vec<Held>) -> Pending {
        Pending::transfer(self.subsystem(), (Transfer::new(&self.0, requests), memory), None)
    }
}

#[pymethods]
impl Connection {
    fn is_inherited(&self) -> bool {
        matches!(contain(self.subsystem(), || Ok(())), Err(Error::Forked))
    }

    fn identity(&self) -> PyResult<u128> {
        self.run(|| bindings::identity(self.subsystem(), self.0.info()?.id))
    }

    fn with_full_nqn(&self, locations: Vec<String>) -> PyResult<Vec<String>> {
        self.run(|| bindings::with_full_nqn(self.subsystem(), &locations))
    }

    /// The arguments of `farblock.Info`.
    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (info, fields) = (self.run(|| self.0.info())?, PyDict::new(py));
        fields.set_item("nqn", self.0.subsystem().nqn.to_string())?;
        fields.set_item("nsid", info.id)?;
        fields.set_item("uuid", info.uuid.map(|uuid| uuid.to_string()))?;
        fields.set_item("size", info.size_bytes)?;
        fields.set_item("block_size", info.block_size)?;
        fields.set_item("read_only", info.read_only)?;
        fields.set_item("max_compare_and_write", info.max_compare_and_write_bytes)?;
        fields.set_item("host_nqn", self.0.host().nqn().to_string())?;
        fields.set_item("host_id", Uuid::from_bytes(self.0.host().id()).to_string())?;
        Ok(fields)
    }

    /// The address, state and error of each.
    fn paths(&self) -> Vec<(String, String, Option<String>)> {
        let paths = self.0.paths().into_iter();
        paths.map(|it| (it.address.to_string(), it.state.to_string(), it.error)).collect()
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }

    fn register(&self, py: Python<'_>, buffer: &Bound<'_, PyAny>) -> PyResult<Region> {
        let held = Held::of(buffer, false)?;
        let registration =
            py.detach(|| self.run(|| bindings::register(self.subsystem(), held.slice)))?;
        Ok(Region(Some((registration, held)).into()))
    }

    fn register_dma_buf(
        &self,
        py: Python<'_>,
        fd: RawFd,
        offset: i64,
        size: i64,
    ) -> PyResult<DmaBuf> {
        let (offset, bytes) = (unsigned(offset)?, unsigned(size)? as usize);
        let registered = with_descriptor(fd, |file| {
            py.detach(|| {
                self.run(|| bindings::register_dma_buf(self.subsystem(), file, offset, bytes))
            })
        });
        Ok(registered??.into())
    }

    /// Gives `bytes`.
    fn read(&self, py: Python<'_>, offset: i64, length: i64) -> PyResult<Pending> {
        let (offset, bytes) = (unsigned(offset)?, unsigned(length)?);
        // A mistaken length must not get as far as a MemoryError.
        self.run(|| bindings::check(&self.0, &Request::read(offset, bytes as usize)))?;
        let (held, bytes) = Held::new_bytes(py, length as isize)?;
        let memory = vec![held];
        let transfer = Transfer::new(&self.0, vec![Request::read_into(offset, loan(&memory))]);
        Ok(Pending::transfer(self.subsystem(), (transfer, memory), Some(bytes.into_any())))
    }

    fn read_into(&self, offset: i64, buffers: Vec<Bound<'_, PyAny>>) -> PyResult<Pending> {
        let memory = hold(&buffers, true)?;
        Ok(self.transfer(vec![Request::read_into(unsigned(offset)?, loan(&memory))], memory))
    }

    fn write(
        &self,
        offset: i64,
        buffers: Vec<Bound<'_, PyAny>>,
        durable: bool,
    ) -> PyResult<Pending> {
        let memory = hold(&buffers, false)?;
        Ok(self.transfer(vec![Request::write(unsigned(offset)?, loan(&memory), durable)], memory))
    }

    fn read_batch(
        &self,
        offsets: &Bound<'_, PyAny>,
        buffers: Vec<Bound<'_, PyAny>>,
        lengths: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Pending> {
        let memory = hold(&buffers, true)?;
        let ranges = ranges(offsets, lengths, &memory)?;
        let request = self.run(|| Request::read_ranges(ranges, loan(&memory)))?;
        Ok(self.transfer(vec![request], memory))
    }

    fn write_batch(
        &self,
        offsets: &Bound<'_, PyAny>,
        buffers: Vec<Bound<'_, PyAny>>,
        lengths: Option<&Bound<'_, PyAny>>,
        durable: bool,
    ) -> PyResult<Pending> {
        let memory = hold(&buffers, false)?;
        let (all, mut at) = (loan(&memory), 0);
        let write = |(offset, length): (u64, u64)| {
            at += length as usize;
            Request::write(offset, all.part(at - length as usize..at), durable)
        };
        let requests = ranges(offsets, lengths, &memory)?.into_iter().map(write).collect();
        Ok(self.transfer(requests, memory))
    }

    fn flush(&self) -> Pending {
        self.transfer(vec![Request::flush()], Vec::new())
    }

    fn write_zeroes(&self, offset: i64, length: i64) -> PyResult<Pending> {
        let request = Request::write_zeroes(unsigned(offset)?, unsigned(length)?, true);
        Ok(self.transfer(vec![request], Vec::new()))
    }

    fn discard(&self, offset: i64, length: i64) -> PyResult<Pending> {
        let request = Request::discard(unsigned(offset)?, unsigned(length)?);
        Ok(self.transfer(vec![request], Vec::new()))
    }

    fn compare_and_write(
        &self,
        offset: i64,
        expected: Vec<u8>,
        data: Vec<u8>,
    ) -> PyResult<Pending> {
        let offset = unsigned(offset)?;
        let request = self.run(|| Request::compare_and_write(offset, &expected, &data))?;
        Ok(self.transfer(vec![request], Vec::new()))
    }

    /// `other` is the new key or the victim's, and `kind` is NVMe's number for it.
    fn reserve(&self, action: &str, key: u64, other: u64, kind: u8) -> PyResult<Pending> {
        let kind = Kind::ALL.iter().copied().find(|&known| known as u8 == kind);
        let action = match (action, kind) {
            ("register", _) => Action::Register { key },
            ("replace", _) => Action::Replace { key, new_key: other },
            ("unregister", _) => Action::Unregister { key },
            ("clear", _) => Action::Clear { key },
            ("acquire", Some(kind)) => Action::Acquire { key, kind },
            ("release", Some(kind)) => Action::Release { key, kind },
            ("preempt", Some(kind)) => Action::Preempt { key, victim: other, kind },
            ("preempt-and-abort", Some(kind)) => {
                Action::PreemptAndAbort { key, victim: other, kind }
            }
            _ => return Err(invalid("give a farblock.ReservationKind")),
        };
        Ok(self.transfer(vec![Request::reserve(action)], Vec::new()))
    }

    /// Gives the generation, the kind, whether it persists, and each host's ID, key and holding.
    fn reservations(&self) -> Pending {
        let disk = self.0.clone();
        Pending::future(Some(self.subsystem()), async move {
            let report = disk.reservations().await?;
            let hosts = report.registrants.iter();
            let hosts =
                hosts.map(|it| (Uuid::from_bytes(it.host_id).to_string(), it.key, it.holds));
            let kind = report.kind.map(|kind| kind as u8);
            Ok((report.generation, kind, report.persistent, Vec::from_iter(hosts)))
        })
    }
}

//! The registry of devices: a folder for each, which holds its record and is locked by its process.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};
use farblock_core::frontend::lock;

use crate::abi::DeviceInfo;
use crate::control::{Control, disk_path};
use crate::record::{Identity, Record, now};

pub struct Registry(PathBuf);

impl Registry {
    /// The registry within the runtime folder. It need not exist yet.
    pub fn within(runtime_folder: &Path) -> Self {
        Self(runtime_folder.join("devices"))
    }

    fn folder(&self, cookie: u64) -> PathBuf {
        self.0.join(format!("{cookie:016x}"))
    }

    pub fn records(&self) -> Result<Vec<Record>> {
        let folders = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            folders => folders.with_context(|| format!("cannot read {}", self.0.display()))?,
        };
        folders.flatten().filter_map(|folder| Record::load(&folder.path()).transpose()).collect()
    }

    /// The record of device `number`, even while that is still starting.
    pub fn record_of(&self, control: &Control, number: u32) -> Result<Option<Record>> {
        let Some(info) = control.info(number)? else { return Ok(None) };
        Record::load(&self.folder(info.cookie))
    }

    /// Keeps other processes from adding a record, until the file is dropped.
    pub(crate) fn lock(&self) -> Result<File> {
        let lock = || {
            fs::create_dir_all(&self.0)?;
            let file = File::open(&self.0)?;
            file.lock().map(|()| file)
        };
        lock().with_context(|| format!("cannot keep records in {}", self.0.display()))
    }

    /// Creates and locks a record that has no device yet.
    pub(crate) fn add(&self, identity: Identity) -> io::Result<DeviceLock> {
        let record = Record::new(identity);
        let folder = self.folder(record.cookie);
        fs::create_dir(&folder)?;
        let file = File::open(&folder)?;
        file.lock()?;
        let device_lock = DeviceLock { folder, record: record.into(), _file: file };
        device_lock.update(|_| {}).map(|()| device_lock)
    }

    /// Locks a record. `None` if another process holds its lock, or has just removed it.
    pub fn try_lock(&self, record: &Record) -> Result<Option<DeviceLock>> {
        let folder = self.folder(record.cookie);
        let file = match File::open(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        let record = Record::load(&folder)?;
        Ok(record.map(|record| DeviceLock { folder, record: record.into(), _file: file }))
    }
}

/// The exclusive lock on a record and its device. It is released when the process exits.
pub struct DeviceLock {
    folder: PathBuf,
    record: Mutex<Record>,
    _file: File,
}

impl DeviceLock {
    pub(crate) fn record(&self) -> Record {
        lock(&self.record).clone()
    }

    pub(crate) fn update(&self, change: impl FnOnce(&mut Record)) -> io::Result<()> {
        let mut record = lock(&self.record);
        change(&mut record);
        record.save(&self.folder)
    }

    /// Removes the device, which no process may be serving, and fails the I/O that it holds.
    pub(crate) fn remove_device(&self, control: &Control, in_use: bool) -> Result<()> {
        if let Some(DeviceInfo { number, .. }) = self.record().device(control)? {
            let removed = control.stop(number).and_then(|()| control.delete(number, in_use));
            removed.with_context(|| format!("cannot remove {}", disk_path(number)))?;
        }
        Ok(())
    }

    /// Removes the device and its record. The record stays for as long as one of its writes could
    /// land, so that the namespace's next device waits for that.
    pub fn remove(&self, control: &Control, in_use: bool) -> Result<()> {
        self.remove_device(control, in_use)?;
        if self.record().leases(now()).is_empty() {
            return Ok(fs::remove_dir_all(&self.folder)?);
        }
        Ok(self.update(|record| {
            record.number = None;
            record.idle_since.get_or_insert(now());
        })?)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use farblock_nvme::vendor::Association;
    use zerocopy::transmute;

    use super::*;
    use crate::record::SavedLease;

    #[test]
    fn the_next_process_gets_the_leases_and_they_run_out_only_once_known_to_be_idle() {
        let (runtime, seconds) = (tempfile::tempdir().unwrap(), Duration::from_secs);
        let registry = Registry::within(runtime.path());
        drop(registry.lock().unwrap());
        let (device_lock, name) =
            (registry.add(Identity::default()).unwrap(), Association::new([7; 16], 9));
        let saved = SavedLease { controller_id: 3, name: transmute!(name), bound: seconds(10) };
        device_lock.update(|record| record.leases.push(saved)).unwrap();
        let [found] = &registry.records().unwrap()[..] else { panic!("not one record") };
        assert!(registry.try_lock(found).unwrap().is_none());
        drop(device_lock);

        let mut record = registry.try_lock(found).unwrap().unwrap().record();
        let lease = &record.leases(seconds(1000))[0];
        assert_eq!((lease.cntlid.0, lease.name, lease.timeout), (3, name, seconds(10)));
        record.idle_since = Some(seconds(100));
        assert_eq!(record.leases(seconds(104))[0].timeout, seconds(6));
        assert_eq!(record.leases(seconds(5))[0].timeout, seconds(10));
        assert!(record.leases(seconds(111)).is_empty());
    }
}

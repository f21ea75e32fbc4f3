//! What a serving process leaves for the next.
//!
//! Each device has a folder, which its process keeps locked, with one file that is replaced whole.
//! The file is never synced, since a device does not outlive its kernel.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use zerocopy::transmute;

use super::abi::{DeviceInfo, state};
use super::{Control, disk_path};
use farblock_core::frontend::{self, Lease};
use farblock_core::polled::Subsystem;
use farblock_core::{NamespaceInfo, SubsystemInfo, Uuid};

const VERSION: u32 = 1;
const FILE: &str = "record.json";

/// What tells a namespace's data from any other.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Identity {
    nqn: String,
    nsid: u32,
    serial: String,
    /// The target is `farblockd`, whose serial number outlasts a restart.
    #[serde(default)]
    keeps_serial: bool,
    uuid: Option<[u8; 16]>,
    nguid: Option<[u8; 16]>,
    eui64: Option<[u8; 8]>,
}

impl Identity {
    pub fn of(subsystem: &Subsystem, namespace: &NamespaceInfo) -> Self {
        let SubsystemInfo { nqn, serial, .. } = subsystem.info();
        Self {
            nqn: nqn.to_string(),
            nsid: namespace.id,
            serial,
            keeps_serial: frontend::has_stable_serial(subsystem),
            uuid: namespace.uuid.map(Uuid::into_bytes),
            nguid: namespace.nguid,
            eui64: namespace.eui64,
        }
    }

    pub fn has_name_of(&self, other: &Self) -> bool {
        (&self.nqn, self.nsid) == (&other.nqn, other.nsid)
    }

    /// The identifiers that both have must agree. Where there are none, or on `farblockd`, the
    /// serial numbers must.
    pub fn is_same(&self, other: &Self) -> bool {
        fn agree<T: PartialEq>(a: Option<T>, b: Option<T>) -> Option<bool> {
            Some(a? == b?)
        }
        let (a, b) = (self, other);
        let verdicts = [agree(a.uuid, b.uuid), agree(a.nguid, b.nguid), agree(a.eui64, b.eui64)];
        let has_other_serial = (a.keeps_serial || b.keeps_serial) && a.serial != b.serial;
        a.has_name_of(b)
            && !has_other_serial
            && verdicts.into_iter().flatten().reduce(|a, b| a && b).unwrap_or(a == b)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SavedLease {
    controller_id: u16,
    name: [u8; 32],
    bound: Duration,
}

/// One device, or what is left of one whose writes may still land.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// A random number that the driver keeps with the device, since device numbers are reused.
    pub(super) mark: u64,
    pub(super) number: Option<u32>,
    pub(super) identity: Identity,
    pub(super) block_size: u32,
    pub(super) size_bytes: u64,
    pub(super) read_only: bool,
    /// Its namespace is reserved for this host until the device is removed.
    #[serde(default)]
    pub(super) claimed: bool,
    /// That claim is write-exclusive.
    #[serde(default)]
    pub(super) lets_others_read: bool,
    /// Tells that claim from a later one.
    #[serde(default)]
    pub(super) claim_key: u64,
    /// The epochs of the target's caches that may have acknowledged writes.
    #[serde(default)]
    pub(super) caches: Vec<u64>,
    /// The name that the user gave the device.
    #[serde(default)]
    pub(super) device_name: Option<String>,
    /// Only a process without the journal has left any.
    leases: Vec<SavedLease>,
    /// Since when nobody has used those leases, on the monotonic clock, if that is known.
    idle_since: Option<Duration>,
}

impl Record {
    /// The subsystem's name and the namespace's ID.
    pub fn name(&self) -> (&str, u32) {
        (&self.identity.nqn, self.identity.nsid)
    }

    /// What it was given with `--name`.
    pub fn device_name(&self) -> Option<&str> {
        self.device_name.as_deref()
    }

    /// The namespace's UUID, if it has one.
    pub fn uuid(&self) -> Option<Uuid> {
        self.identity.uuid.map(Uuid::from_bytes)
    }

    /// Whether its process may have left writes that only a flush would make durable.
    pub fn may_have_unflushed_writes(&self) -> bool {
        !self.caches.is_empty()
    }

    /// Whether its device takes no writes.
    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    /// Whether its namespace is reserved for this host.
    pub fn is_claimed(&self) -> bool {
        self.claimed
    }

    /// Its device, unless that is gone. Another that has taken the number does not count.
    pub(super) fn device(&self, control: &Control) -> anyhow::Result<Option<DeviceInfo>> {
        let info = self.number.map(|number| control.info(number)).transpose()?.flatten();
        Ok(info.filter(|info| info.mark == self.mark))
    }

    /// The number of its disk, while there is one.
    pub fn disk(&self, control: &Control) -> anyhow::Result<Option<u32>> {
        Ok(self.device(control)?.filter(|info| info.state != state::DEAD).map(|info| info.number))
    }

    pub(super) fn forget_leases(&mut self) {
        (self.leases, self.idle_since) = (Vec::new(), None);
    }

    /// The leases that may still be good at `now`, each with the time that it has left.
    pub(super) fn leases(&self, now: Duration) -> Vec<Arc<Lease>> {
        let idle = self.idle_since.map_or(Duration::ZERO, |since| now.saturating_sub(since));
        let restore = |saved: &SavedLease| {
            Some(Lease::new(
                saved.controller_id.into(),
                transmute!(saved.name),
                saved.bound.checked_sub(idle)?,
            ))
        };
        self.leases.iter().filter_map(restore).collect()
    }

    fn parse(text: &[u8]) -> anyhow::Result<Self> {
        let fields: serde_json::Value = serde_json::from_slice(text)?;
        if fields["version"] != VERSION {
            bail!("it has version {}, and this program reads {VERSION}", fields["version"]);
        }
        Ok(serde_json::from_value(fields)?)
    }

    fn load(folder: &Path) -> anyhow::Result<Option<Self>> {
        let path = folder.join(FILE);
        let record = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.map_err(Into::into).and_then(|text| Self::parse(&text)),
        };
        record.map(Some).map_err(|error| {
            anyhow::anyhow!(
                "cannot read {}: {error}. Use the farblock that wrote it, or remove its folder if \
                 its device is gone",
                path.display()
            )
        })
    }
}

/// The monotonic clock, which all processes share. A restart only makes a span seem shorter.
pub(super) fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

/// The folder of all records.
pub struct Registry(PathBuf);

impl Registry {
    /// The one within the runtime folder. It need not exist yet.
    pub fn within(runtime_folder: &Path) -> Self {
        Self(runtime_folder.join("devices"))
    }

    fn folder(&self, mark: u64) -> PathBuf {
        self.0.join(format!("{mark:016x}"))
    }

    /// Every record.
    pub fn records(&self) -> anyhow::Result<Vec<Record>> {
        let folders = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            folders => folders.with_context(|| format!("cannot read {}", self.0.display()))?,
        };
        folders.flatten().filter_map(|folder| Record::load(&folder.path()).transpose()).collect()
    }

    /// The record of device `number`, even while that is still starting.
    pub fn record_of(&self, control: &Control, number: u32) -> anyhow::Result<Option<Record>> {
        let Some(info) = control.info(number)? else { return Ok(None) };
        Record::load(&self.folder(info.mark))
    }

    /// Keeps other processes from adding a record, until the file is dropped.
    pub(super) fn lock(&self) -> anyhow::Result<File> {
        let lock = || {
            fs::create_dir_all(&self.0)?;
            let file = File::open(&self.0)?;
            file.lock().map(|()| file)
        };
        lock().with_context(|| format!("cannot keep records in {}", self.0.display()))
    }

    /// Starts a record that has no device yet.
    pub(super) fn add(&self, identity: Identity) -> io::Result<Tenure> {
        let (high, low) = Uuid::new_v4().as_u64_pair();
        let record = Record { version: VERSION, mark: high ^ low, identity, ..Record::default() };
        let folder = self.folder(record.mark);
        fs::create_dir(&folder)?;
        let lock = File::open(&folder)?;
        lock.lock()?;
        let tenure = Tenure { folder, record: record.into(), _lock: lock };
        tenure.update(|_| {}).map(|()| tenure)
    }

    /// Takes charge of a record. `None` if another process has it, or has just removed it.
    pub fn take(&self, record: &Record) -> anyhow::Result<Option<Tenure>> {
        let folder = self.folder(record.mark);
        let lock = match File::open(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            lock => lock?,
        };
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        let record = Record::load(&folder)?;
        Ok(record.map(|record| Tenure { folder, record: record.into(), _lock: lock }))
    }
}

/// The sole right to a record and its device. It ends with the process.
pub struct Tenure {
    folder: PathBuf,
    record: Mutex<Record>,
    _lock: File,
}

impl Tenure {
    pub(super) fn record(&self) -> Record {
        self.record.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut Record)) -> io::Result<()> {
        let mut record = self.record.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut record);
        let draft = self.folder.join("draft");
        fs::write(&draft, serde_json::to_vec(&*record)?)?;
        fs::rename(draft, self.folder.join(FILE))
    }

    /// Removes the device, which no process may be serving, and fails the I/O that it holds.
    pub(super) fn remove_device(&self, control: &Control, in_use: bool) -> anyhow::Result<()> {
        if let Some(DeviceInfo { number, .. }) = self.record().device(control)? {
            let removed = control.stop(number).and_then(|()| control.delete(number, in_use));
            removed.with_context(|| format!("cannot remove {}", disk_path(number)))?;
        }
        Ok(())
    }

    /// Removes the device. The record stays for as long as one of its writes could land, so that
    /// the namespace's next device waits for that.
    pub fn retire(&self, control: &Control, in_use: bool) -> anyhow::Result<()> {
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
    use farblock_nvme::vendor::Association;

    use super::*;

    #[test]
    fn data_is_the_same_only_if_every_shared_identifier_agrees() {
        let bare = Identity { nqn: "a".into(), nsid: 1, serial: "s".into(), ..Identity::default() };
        let named = Identity { uuid: Some([1; 16]), eui64: Some([2; 8]), ..bare.clone() };
        assert!(named.is_same(&Identity { serial: "t".into(), eui64: None, ..named.clone() }));
        assert!(!named.is_same(&Identity { eui64: Some([3; 8]), ..named.clone() }));
        assert!(!named.is_same(&Identity {
            serial: "t".into(),
            keeps_serial: true,
            ..named.clone()
        }));
        assert!(!named.is_same(&Identity { nsid: 2, ..named.clone() }));
        assert!(!named.is_same(&bare) && !bare.is_same(&named));
        assert!(bare.is_same(&bare));
        assert!(!bare.is_same(&Identity { serial: "t".into(), ..bare.clone() }));
    }

    #[test]
    fn a_successor_gets_the_leases_and_they_run_out_only_once_known_to_be_idle() {
        let (runtime, seconds) = (tempfile::tempdir().unwrap(), Duration::from_secs);
        let registry = Registry::within(runtime.path());
        drop(registry.lock().unwrap());
        let (tenure, name) =
            (registry.add(Identity::default()).unwrap(), Association::new([7; 16], 9));
        let saved = SavedLease { controller_id: 3, name: transmute!(name), bound: seconds(10) };
        tenure.update(|record| record.leases.push(saved)).unwrap();
        let [found] = &registry.records().unwrap()[..] else { panic!("not one record") };
        assert!(registry.take(found).unwrap().is_none());
        drop(tenure);

        let mut record = registry.take(found).unwrap().unwrap().record();
        let lease = &record.leases(seconds(1000))[0];
        assert_eq!((lease.cntlid.0, lease.name, lease.timeout), (3, name, seconds(10)));
        record.idle_since = Some(seconds(100));
        assert_eq!(record.leases(seconds(104))[0].timeout, seconds(6));
        assert_eq!(record.leases(seconds(5))[0].timeout, seconds(10));
        assert!(record.leases(seconds(111)).is_empty());
    }

    #[test]
    fn a_record_of_version_0_1_opens_whole() {
        let text = include_bytes!("../samples/record-0.1.json");
        let (record, before) =
            (Record::parse(text).unwrap(), serde_json::from_slice(text).unwrap());
        let (before, mut after): (serde_json::Map<_, _>, _) =
            (before, serde_json::to_value(&record).unwrap());
        after["identity"].as_object_mut().unwrap().remove("keeps_serial");
        before.iter().for_each(|(key, value)| assert_eq!(after[key], *value, "{key}"));
        assert!(record.claimed && !record.lets_others_read);
        assert_eq!(record.leases(now())[0].timeout, Duration::from_secs(180));
    }

    #[test]
    fn a_record_that_is_cut_short_or_of_another_version_is_refused() {
        let text = serde_json::to_vec(&Record { version: VERSION, ..Record::default() }).unwrap();
        Record::parse(&text).unwrap();
        assert!((0..text.len()).all(|length| Record::parse(&text[..length]).is_err()));
        let error = Record::parse(br#"{"version": 2}"#).unwrap_err();
        assert!(error.to_string().contains("version 2"), "{error}");
    }
}

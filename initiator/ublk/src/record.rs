//! The record of a device, which a serving process leaves for the one that recovers it.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use farblock_core::frontend::{self, Lease};
use farblock_core::polled::Subsystem;
use farblock_core::{NamespaceInfo, SubsystemInfo, Uuid};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use zerocopy::transmute;

use crate::abi::{DeviceInfo, state};
use crate::control::Control;

const VERSION: u32 = 1;
const FILE: &str = "record.json";

/// The identifiers that distinguish a namespace's data from any other.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub nqn: String,
    pub nsid: u32,
    serial: String,
    #[serde(default)]
    keeps_serial: bool,
    pub uuid: Option<[u8; 16]>,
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

    /// Whether both stand for the same data. The identifiers that both have must agree. So must the
    /// serial numbers, on `farblockd` or if they have no identifier in common.
    pub fn is_same(&self, other: &Self) -> bool {
        fn agree<T: PartialEq>(a: Option<T>, b: Option<T>) -> Option<bool> {
            Some(a? == b?)
        }
        let (a, b) = (self, other);
        let agreements = [agree(a.uuid, b.uuid), agree(a.nguid, b.nguid), agree(a.eui64, b.eui64)];
        let has_other_serial = (a.keeps_serial || b.keeps_serial) && a.serial != b.serial;
        a.has_name_of(b)
            && !has_other_serial
            && agreements.into_iter().flatten().reduce(|a, b| a && b).unwrap_or(a == b)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedLease {
    pub controller_id: u16,
    pub name: [u8; 32],
    pub bound: Duration,
}

/// The record of a device, or of a removed one whose writes may still land.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// A random number that the driver stores with the device, since device numbers are reused.
    #[serde(rename = "mark")]
    pub(crate) cookie: u64,
    pub(crate) number: Option<u32>,
    pub identity: Identity,
    pub(crate) block_size: u32,
    pub(crate) size_bytes: u64,
    pub read_only: bool,
    /// Its namespace is reserved for this host until the device is removed.
    #[serde(default)]
    pub claimed: bool,
    /// The claim is Write Exclusive, and not Exclusive Access.
    #[serde(default)]
    pub(crate) lets_others_read: bool,
    /// The claim's reservation key, which distinguishes it from a later claim.
    #[serde(default)]
    pub(crate) claim_key: u64,
    /// The epochs of the target's volatile caches that may hold acknowledged writes.
    #[serde(default)]
    pub(crate) caches: Vec<u64>,
    /// The name that was given with `--name`.
    #[serde(default)]
    pub device_name: Option<String>,
    /// The controllers to fence. Only version 0.1, which had no journal, wrote any.
    pub(crate) leases: Vec<SavedLease>,
    /// The monotonic time since which nobody has used those leases, if it is known.
    pub(crate) idle_since: Option<Duration>,
}

impl Record {
    pub(crate) fn new(identity: Identity) -> Self {
        let (high, low) = Uuid::new_v4().as_u64_pair();
        Self { version: VERSION, cookie: high ^ low, identity, ..Self::default() }
    }

    /// Whether its process may have left writes that only a flush would make durable.
    pub fn may_have_unflushed_writes(&self) -> bool {
        !self.caches.is_empty()
    }

    /// Its device, unless that is gone. Another device that has reused the number does not count.
    pub(crate) fn device(&self, control: &Control) -> Result<Option<DeviceInfo>> {
        let info = self.number.map(|number| control.info(number)).transpose()?.flatten();
        Ok(info.filter(|info| info.cookie == self.cookie))
    }

    pub fn disk(&self, control: &Control) -> Result<Option<u32>> {
        Ok(self.device(control)?.filter(|info| info.state != state::DEAD).map(|info| info.number))
    }

    /// The leases that may not have expired by `now`, each with the time that it has left.
    pub(crate) fn leases(&self, now: Duration) -> Vec<Arc<Lease>> {
        let idle = self.idle_since.map_or(Duration::ZERO, |since| now.saturating_sub(since));
        let restore = |saved: &SavedLease| {
            let left = saved.bound.checked_sub(idle)?;
            Some(Lease::new(saved.controller_id.into(), transmute!(saved.name), left))
        };
        self.leases.iter().filter_map(restore).collect()
    }

    fn parse(text: &[u8]) -> Result<Self> {
        let fields: serde_json::Value = serde_json::from_slice(text)?;
        let version = &fields["version"];
        ensure!(*version == VERSION, "it has version {version}, and this program reads {VERSION}");
        Ok(serde_json::from_value(fields)?)
    }

    /// Replaces the file atomically. It is never synced, since a device does not outlive its kernel.
    pub(crate) fn save(&self, folder: &Path) -> io::Result<()> {
        let temporary = folder.join("draft");
        fs::write(&temporary, serde_json::to_vec(self)?)?;
        fs::rename(temporary, folder.join(FILE))
    }

    pub(crate) fn load(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        let record = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.map_err(Into::into).and_then(|text| Self::parse(&text)),
        };
        record.map(Some).map_err(|error| {
            anyhow!(
                "cannot read {}: {error}. Use the farblock that wrote it, or remove its folder if \
                 its device is gone",
                path.display()
            )
        })
    }
}

/// The monotonic clock, which all processes share. A reboot only makes an interval seem shorter.
pub(crate) fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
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

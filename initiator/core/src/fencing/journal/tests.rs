//! Each [`PeerWatcher`] here stands for a process.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_nvme::vendor::Association;
use proptest::prelude::*;
use proptest::sample::Index;
use zerocopy::IntoBytes;

use super::lease_record::{Body, orphan_in};
use super::ranges::{BODY_BYTES, Ranges};
use super::record::{Credentials, Kind, Name, PeerRecord, Record};
use super::watcher::PeerWatcher;
use crate::fencing::lease::Lease;
use crate::types::{NamespaceDigest, SHUTDOWN_TIMEOUT, Uuid};

const TIMEOUT: Duration = Duration::from_secs(1000);
const CREDENTIALS: Credentials =
    Credentials { namespace: NamespaceDigest(Uuid::max()), keys: Vec::new() };

fn process(folder: &Path) -> Arc<PeerWatcher> {
    let watcher = PeerWatcher::of(vec![folder.into()]);
    watcher.follow(CREDENTIALS.topic());
    watcher
}

fn lease_record(watcher: &PeerWatcher, is_busy: bool, now: Timestamp) -> Record {
    let lease = Lease::new(3.into(), Association::new([7; 16], 9), TIMEOUT);
    watcher.create(Kind::Lease, &CREDENTIALS, Body::new(&lease, is_busy, now).as_bytes()).unwrap()
}

#[test]
fn only_an_abandoned_record_with_writes_in_flight_is_an_orphan_and_none_is_left_behind() {
    let folder = tempfile::tempdir().unwrap();
    let (writer, early) = (process(folder.path()), process(folder.path()));
    let [idle, busy] =
        [false, true].map(|is_busy| lease_record(&writer, is_busy, Timestamp::now()));
    idle.abandon();
    assert!(early.peers().orphans.is_empty());
    busy.abandon();
    let late = process(folder.path());
    let leases = [early, late].map(|watcher| {
        let [(_, _, lease)] = &watcher.peers().orphans[..] else { panic!("not one orphan") };
        assert_eq!((lease.cntlid.0, lease.name), (3, Association::new([7; 16], 9)));
        lease.clone()
    });
    leases[0].set_fenced();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn an_orphan_expires_by_the_time_of_its_owners_death_however_late_it_is_found() {
    let (folder, start) = (tempfile::tempdir().unwrap(), Timestamp(1));
    let record = lease_record(&process(folder.path()), true, start);
    let record = PeerRecord::open(&record.paths().next().unwrap()).unwrap();
    let expiry = |now| orphan_in(&record, now).map(|lease| lease.expiry.unwrap());
    assert_eq!(expiry(start), Some(start + SHUTDOWN_TIMEOUT + TIMEOUT));
    assert_eq!(expiry(start + TIMEOUT), Some(start + TIMEOUT / 2 + TIMEOUT));
    assert_eq!(expiry(start + 2 * TIMEOUT), None);
}

#[test]
fn a_proof_takes_the_identifier_and_the_key_and_is_lost_in_a_copy() {
    let folder = tempfile::tempdir().unwrap();
    let keyed = Credentials { keys: vec![Uuid::from_u128(1)], ..CREDENTIALS };
    let record = process(folder.path()).create(Kind::Ranges, &keyed, &[0; 8]).unwrap();
    let (path, copy) = (record.paths().next().unwrap(), folder.path().join("copy"));
    fs::copy(&path, &copy).unwrap();
    let [record, copy] = [path, copy].map(|path| PeerRecord::open(&path).unwrap());
    assert!(record.proves(&keyed) && record.proves(&CREDENTIALS));
    assert!(!record.proves(&Credentials { keys: vec![Uuid::from_u128(2)], ..CREDENTIALS }));
    assert!(
        !record.proves(&Credentials { namespace: NamespaceDigest(Uuid::nil()), keys: Vec::new() })
    );
    let keys = [vec![Uuid::from_u128(2)], keyed.keys.clone()].concat();
    assert!(record.proves(&Credentials { keys, ..CREDENTIALS }));
    assert!(!copy.proves(&keyed) && !copy.proves(&CREDENTIALS));
}

#[test]
fn other_things_under_a_records_name_are_left_alone_and_a_readers_lock_hides_no_orphan() {
    let folder = tempfile::tempdir().unwrap();
    let record = lease_record(&process(folder.path()), true, Timestamp::now());
    let (name, path) = (record.name, record.paths().next().unwrap());
    record.abandon();
    let named = |serial| folder.path().join(Name { serial, ..name }.to_string());
    symlink(&path, named(1)).unwrap();
    fs::create_dir(named(2)).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, named(3), 0o600.into()).unwrap();
    fs::write(named(4), [0xff; 4096]).unwrap();
    let reader = File::open(&path).unwrap();
    reader.lock().unwrap();
    assert_eq!(process(folder.path()).peers().orphans.len(), 1);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 5);
}

#[test]
fn one_folder_that_works_is_enough_and_none_is_only_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let missing = folder.path().join("missing");
    let watcher = PeerWatcher::of(vec![missing.clone(), folder.path().into()]);
    assert_eq!(lease_record(&watcher, true, Timestamp::now()).paths().count(), 1);
    let watcher = process(&missing);
    assert!(watcher.create(Kind::Ranges, &CREDENTIALS, &[0; 8]).is_err());
    assert!(watcher.peers().orphans.is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(16))]

    #[test]
    fn a_range_is_granted_exactly_when_the_earlier_conflicting_ones_are_gone(
        steps in prop::collection::vec(
            (0..3usize, 0..8u64, 1..4u64, any::<bool>(), any::<Option<Index>>()),
            1..120,
        ),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let processes = [(); 3].map(|()| {
            let watcher = process(folder.path());
            let record = watcher.create(Kind::Ranges, &CREDENTIALS, &[0; BODY_BYTES]).unwrap();
            Ranges::new(record, watcher, CREDENTIALS)
        });
        let (mut wanted, mut locks) = (Vec::new(), Vec::new());
        for (owner, start, length, is_exclusive, dropped) in steps {
            if let Some(dropped) = dropped.filter(|_| !locks.is_empty()) {
                let index = dropped.index(locks.len());
                drop((wanted.remove(index), locks.remove(index)));
            } else {
                wanted.push((owner, start..start + length, is_exclusive));
                locks.push((processes[owner].lock(start..start + length, is_exclusive), false));
            }
            for (index, (lock, is_granted)) in locks.iter_mut().enumerate() {
                let (owner, bytes, is_exclusive) = &wanted[index];
                let is_blocked = wanted[..index].iter().any(|other| {
                    other.0 != *owner
                        && (other.2 || *is_exclusive)
                        && other.1.clone().any(|at| bytes.contains(&at))
                });
                *is_granted = *is_granted || lock.try_acquire();
                prop_assert_eq!(*is_granted, !is_blocked);
            }
        }
    }
}

proptest! {
    #[test]
    fn a_name_reads_back(topic: u128, process: u64, serial: u64, is_lease: bool) {
        let kind = if is_lease { Kind::Lease } else { Kind::Ranges };
        let name = Name { topic, process, serial, kind };
        prop_assert_eq!(Name::parse(&name.to_string()), Some(name));
    }
}

use std::collections::BTreeSet;
use std::task::Waker;

use farblock_fabric::{Endpoint, Transport};
use farblock_nvme::Nqn;
use uuid::Uuid;

use super::*;
use crate::export::{Access, Geometry, Grant, NamespaceExport, WriteCache};
use crate::subsystem::ana::AnaState;

fn nqn() -> Nqn {
    "subsystem".parse().unwrap()
}

/// Two write-back namespaces, on standby.
fn standby() -> SubsystemExport {
    let namespace = |id| NamespaceExport {
        write_cache: WriteCache::Back,
        ..NamespaceExport::new(id, Uuid::from_u128(id.into()), None, Geometry::plain(512, 4096))
    };
    SubsystemExport::new(nqn(), "serial".into(), Access::AnyHost, [1, 2].map(namespace).into())
}

/// A target that has activated both namespaces.
fn activated() -> Target {
    let cores = farblock_fabric::cores::allowed().unwrap().into_iter().take(1).collect();
    let target = Target::start(vec![standby()], Settings { cores, ..Settings::default() }).unwrap();
    for id in [1, 2] {
        let file = tempfile::tempfile().unwrap();
        let storage = crate::export::Storage::new(farblock_backend::from_file(file).unwrap());
        target.activate(&nqn(), id, storage).unwrap();
    }
    target
}

#[test]
fn a_subsystem_lets_go_of_all_of_its_drives_or_of_none() {
    for failed in [None, Some(1), Some(2)] {
        let target = activated();
        failed.inspect(|&id| target.namespace(&nqn(), id).unwrap().state.note_lost_writes());
        assert_eq!(target.deactivate_all(&nqn()).is_err(), failed.is_some());
        assert_eq!([1, 2].map(|id| target.is_active(&nqn(), id)), [failed.is_some(); 2]);
    }
}

#[test]
fn a_grant_changes_the_ana_log_only_by_the_namespaces_that_it_shows() {
    let shared = SharedConfig::new(vec![standby()], &Settings::default(), [1; 16], 1).unwrap();
    for (read_only, ids, changes) in
        [(true, None, 0), (true, Some([1]), 1), (false, Some([1]), 1), (false, None, 2)]
    {
        let grant = Grant { read_only, namespaces: ids.map(BTreeSet::from), ..Grant::default() };
        let grants = [("host".parse().unwrap(), grant)].into();
        shared.reconfigure(
            vec![SubsystemExport { grants, ..standby() }],
            |_| true,
            Waker::noop().clone(),
        );
        assert_eq!(shared.snapshot().ana_changes, changes);
    }
}

#[test]
fn a_namespace_that_is_added_again_waits_for_the_write_that_it_left_running() {
    let target = activated();
    let removed = target.namespace(&nqn(), 1).unwrap();
    let _orphan = removed.state.write_lock.insert_orphan(0..512);
    target.reconfigure(Vec::new(), |_| true).unwrap();
    let mut export = standby();
    (export.namespaces[0].id, export.namespaces[1].id) = (2, 1);
    target.reconfigure(vec![export], |_| true).unwrap();
    let waits = |id| target.namespace(&nqn(), id).unwrap().state.write_lock.overlaps(&(0..512));
    assert_eq!([waits(1), waits(2)], [false, true], "the lock follows the UUID, not the NSID");
}

#[test]
fn a_snapshot_keeps_its_ana_states_and_the_next_has_the_change_with_its_count() {
    let shared = SharedConfig::new(vec![standby()], &Settings::default(), [1; 16], 1).unwrap();
    let [first, second] = [1, 2]
        .map(|port| Endpoint { transport: Transport::Tcp, socket: ([127, 0, 0, 1], port).into() });
    shared.change_ports(&[], &[first, second].map(|it| (it, crate::Address::from(it).into())));
    let old = shared.snapshot();
    shared.set_ana_state(&[second], 1, AnaState::Inaccessible, Waker::noop().clone());
    let new = shared.snapshot();
    let states =
        |config: &ConfigSnapshot| Vec::from_iter(config.ports.iter().map(|it| it.1.get(1)));
    assert_eq!(states(&old), [AnaState::Optimized; 2]);
    assert_eq!(states(&new), [AnaState::Optimized, AnaState::Inaccessible]);
    assert_eq!((new.epoch, new.ana_changes), (old.epoch + 1, old.ana_changes + 1));
    assert_eq!(shared.epoch(), new.epoch);
}

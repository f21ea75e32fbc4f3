//! What all the paths have said, and the snapshot that follows from it.
//!
//! The first scan of a namespace fixes what its NSID means for good. A path that shows other
//! data under that NSID is never used for it. A path that serves knows better than a standby, which
//! only repeats its configuration. A copied configuration gives two disks the same identifiers, so
//! serial numbers are compared too, and [`super::copy_check`] deals with those that were copied as
//! well.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use farblock_fabric::{Endpoint, Timestamp};
use farblock_nvme::{Nsid, vendor};

use super::copy_check::{CopyCheck, CopyStatus, Instance, Observation};
use super::scan::NamespaceScan;
use crate::session::{Association, NamespaceState, Preference, Route, Snapshot};
use crate::types::{Address, Error, NamespaceInfo, PathCounters, PathInfo, PathState};

/// What one live controller last showed.
pub(super) struct ControllerScan {
    pub association: Arc<Association>,
    pub instance: Option<Instance>,
    pub namespaces: BTreeMap<Nsid, NamespaceScan>,
    /// The scan round in which this scan began.
    pub round: u64,
}

pub(super) struct Path {
    pub address: Address,
    /// Where that last led, if it was to a gateway.
    pub endpoint: Option<Endpoint>,
    /// Its live controllers, and what each shows. There is more than one only if the first ran
    /// out of queues.
    pub live: Vec<ControllerScan>,
    /// What it showed last. That outlasts a loss, so that I/O waits for the path to come back.
    pub namespaces: BTreeMap<Nsid, NamespaceScan>,
    /// The `farblockd` that it led to last.
    pub instance: Option<Instance>,
    /// The serial number that it showed last.
    serial: Option<String>,
    /// The name of the target in its last scan. A restart of a `farblockd` does not change that.
    scanned_target: Option<vendor::Association>,
    /// The name of the target of its newest controller.
    pub target: Option<vendor::Association>,
    /// It shows the subsystem's serial number.
    is_admitted: bool,
    /// Why it is down, and since when.
    pub outage: Option<(Error, Timestamp)>,
    /// It is no longer wanted. It keeps its number, by which the I/O queues know it.
    pub is_withdrawn: bool,
    counters: Arc<Mutex<PathCounters>>,
}

pub(super) struct PathTable {
    pub paths: Vec<Path>,
    /// The serial number that a path must show.
    serial: Option<String>,
    first_seen: BTreeMap<Nsid, NamespaceScan>,
    copy_checks: BTreeMap<Nsid, CopyCheck>,
}

impl PathTable {
    pub(super) fn new(addresses: &[Address]) -> Self {
        let paths = addresses.iter().cloned().map(Path::new).collect();
        Self { paths, serial: None, first_seen: BTreeMap::new(), copy_checks: BTreeMap::new() }
    }

    /// Takes in a scan of a controller on the path `index`. True if that controller is new.
    pub(super) fn record(&mut self, index: usize, serial: String, scan: ControllerScan) -> bool {
        let is_alone =
            self.paths.iter().filter(|it| it.is_admitted && !it.is_withdrawn).count() == 1;
        let (path, target) = (&mut self.paths[index], scan.association.lease.name);
        // A target may make up a new serial number at each start. That passes, unless another path
        // still goes by the old one, or the address has moved from one `farblockd` to another.
        let has_moved = path.scanned_target.replace(target).is_some_and(|before| {
            before.is_farblock() && target.is_farblock() && !before.can_fence(&target)
        });
        if path.is_admitted && !path.is_withdrawn && is_alone && !has_moved {
            self.serial = Some(serial.clone());
        }
        path.serial = Some(serial);
        path.namespaces = scan.namespaces.clone();
        path.instance = scan.instance;
        path.outage = None;
        let known = path.live.iter().position(|it| Arc::ptr_eq(&it.association, &scan.association));
        match known {
            Some(position) => path.live[position] = scan,
            None => {
                let is_back = path.live.is_empty() && path.target.is_some();
                path.counters.lock().unwrap().reconnections += u64::from(is_back);
                path.live.push(scan);
                path.target = Some(target);
            }
        }
        known.is_none()
    }

    /// Admits the new paths, in their order, and then their namespaces. True if every controller
    /// must be scanned again, which will be round `next_round`.
    pub(super) fn reconcile(&mut self, next_round: u64) -> bool {
        self.serial =
            self.serial.take().or_else(|| self.paths.iter().find_map(|it| it.serial.clone()));
        for path in &mut self.paths {
            path.is_admitted = path.serial.is_some() && path.serial == self.serial;
        }
        let all =
            self.paths.iter().filter(|it| it.is_admitted).flat_map(|it| it.namespaces.values());
        for seen in all.clone().filter(|it| it.preference.is_some()).chain(all) {
            self.first_seen.entry(Nsid(seen.info.id)).or_insert_with(|| seen.clone());
        }
        let mut needs_rescan = false;
        for (nsid, first) in &self.first_seen {
            let admitted = self.paths.iter().enumerate().filter(|(_, path)| path.is_admitted);
            let scans = admitted.flat_map(|(index, it)| it.live.iter().map(move |it| (index, it)));
            let observations = Vec::from_iter(scans.filter_map(|(path, scan)| {
                let serves = scan.namespaces.get(nsid).filter(|it| first.is_same(it))?.preference;
                let ControllerScan { instance, round, .. } = *scan;
                Some(Observation { path, instance, serves: serves.is_some(), round })
            }));
            needs_rescan |=
                self.copy_checks.entry(*nsid).or_default().update(&observations, next_round);
        }
        needs_rescan
    }

    /// Whether some target is being asked, to tell a copy from a successor.
    pub(super) fn is_undecided(&self) -> bool {
        self.copy_checks.values().any(CopyCheck::is_open)
    }

    /// Whether a live controller is known to be the subsystem's, and not a copy's.
    pub(super) fn is_trusted(&self, association: &Arc<Association>) -> bool {
        let mut admitted = self.paths.iter().enumerate().filter(|(_, path)| path.is_admitted);
        admitted.any(|(index, path)| {
            let scan = path.live.iter().find(|it| Arc::ptr_eq(&it.association, association));
            scan.is_some_and(|scan| {
                scan.namespaces.values().all(|it| match self.status(index, scan.instance, it) {
                    Some(CopyStatus::Copy) => false,
                    Some(CopyStatus::Undecided) => it.preference.is_none(),
                    Some(CopyStatus::Accepted) | None => true,
                })
            })
        })
    }

    /// The next snapshot. Call [`PathTable::reconcile`] first.
    pub(super) fn snapshot(&mut self, previous: &Snapshot, now: Timestamp) -> Snapshot {
        // Until another path works, I/O waits for what a withdrawn one showed.
        if self.paths.iter().any(|it| it.is_admitted && !it.is_withdrawn && !it.live.is_empty()) {
            let withdrawn =
                self.paths.iter_mut().filter(|it| it.is_withdrawn && it.live.is_empty());
            withdrawn.for_each(|path| path.namespaces.clear());
        }
        let mut snapshot = Snapshot::default();
        let mut infos = BTreeMap::<Nsid, (bool, NamespaceInfo)>::new();
        for (index, path) in self.paths.iter().enumerate() {
            let status = |seen| self.status(index, path.instance, seen);
            let (matching, mismatched): (Vec<_>, Vec<_>) = (path.namespaces.values())
                .partition(|it| status(it).is_some_and(|status| status != CopyStatus::Copy));
            let serves = self.serves(index, path.instance, &path.namespaces);
            if !path.is_withdrawn {
                let mismatched = mismatched.first().map(|it| (Nsid(it.info.id), status(it)));
                snapshot.paths.push(path.info(&serves, matching.len(), mismatched));
                snapshot.counters.push(path.counters.clone());
            }
            for NamespaceScan { info, .. } in matching {
                // A path that serves it now knows better than one that is down or standing by.
                let serving = !path.live.is_empty() && serves.contains_key(&Nsid(info.id));
                let best = infos.entry(Nsid(info.id)).or_insert_with(|| (serving, info.clone()));
                let write_cache = best.1.write_cache || info.write_cache;
                match (best.0, serving) {
                    (false, true) => *best = (serving, info.clone()),
                    (true, false) => {}
                    _ => intersect(&mut best.1, info),
                }
                best.1.write_cache = write_cache;
            }
            snapshot.routes.extend(path.live.iter().map(|scan| Route {
                path: index,
                address: path.address.clone(),
                association: scan.association.clone(),
                counters: path.counters.clone(),
                serves: self.serves(index, scan.instance, &scan.namespaces).into(),
            }));
        }
        for (nsid, (serving, mut info)) in infos {
            let before = previous.namespaces.get(&nsid);
            if let Some(before) = before.filter(|_| !serving) {
                let write_cache = before.info.write_cache || info.write_cache;
                info = NamespaceInfo { write_cache, ..before.info.clone() };
            }
            let down_since = (!serving).then(|| {
                let earlier = before.and_then(|it| it.down_since);
                earlier.unwrap_or_else(|| self.last_worked(nsid, previous, now))
            });
            snapshot.namespaces.insert(nsid, NamespaceState { info, down_since });
        }
        snapshot
    }

    /// `None` if the path's serial number or the namespace's identifiers show that it is other
    /// data.
    fn status(
        &self,
        path: usize,
        instance: Option<Instance>,
        seen: &NamespaceScan,
    ) -> Option<CopyStatus> {
        let nsid = &Nsid(seen.info.id);
        let is_same = self.paths[path].is_admitted && self.first_seen.get(nsid)?.is_same(seen);
        is_same.then(|| self.copy_checks[nsid].status(path, instance))
    }

    fn serves(
        &self,
        path: usize,
        instance: Option<Instance>,
        namespaces: &BTreeMap<Nsid, NamespaceScan>,
    ) -> BTreeMap<Nsid, Preference> {
        let is_accepted = |it: &&_| self.status(path, instance, it) == Some(CopyStatus::Accepted);
        let accepted = namespaces.values().filter(is_accepted);
        accepted.filter_map(|it| Some((Nsid(it.info.id), it.preference?))).collect()
    }

    /// When the last of the paths that served a namespace in `previous` stopped working.
    fn last_worked(&self, nsid: Nsid, previous: &Snapshot, now: Timestamp) -> Timestamp {
        let served = previous.routes.iter().filter(|route| route.serves.contains_key(&nsid));
        let outages = served.map(|route| self.paths[route.path].outage.as_ref());
        outages.map(|outage| outage.map_or(now, |(_, since)| *since)).max().unwrap_or(now)
    }
}

/// Leaves in `info` what holds on another path too, since a command may take either.
fn intersect(info: &mut NamespaceInfo, other: &NamespaceInfo) {
    info.max_transfer_bytes = info.max_transfer_bytes.min(other.max_transfer_bytes);
    info.can_discard &= other.can_discard;
    info.can_write_zeroes &= other.can_write_zeroes;
    info.zeroes_can_deallocate &= other.zeroes_can_deallocate;
    info.max_compare_and_write_bytes =
        info.max_compare_and_write_bytes.min(other.max_compare_and_write_bytes);
    info.can_copy &= other.can_copy;
    info.can_verify &= other.can_verify;
    info.can_reserve &= other.can_reserve;
    info.can_persist_reservations &= other.can_persist_reservations;
    let (copy, other) = (&mut info.copy_limits, other.copy_limits);
    copy.ranges = copy.ranges.min(other.ranges);
    copy.range_bytes = copy.range_bytes.min(other.range_bytes);
    copy.total_bytes = copy.total_bytes.min(other.total_bytes);
}

impl Path {
    pub(super) fn new(address: Address) -> Self {
        Self {
            address,
            endpoint: None,
            live: Vec::new(),
            namespaces: BTreeMap::new(),
            instance: None,
            serial: None,
            scanned_target: None,
            target: None,
            is_admitted: false,
            outage: None,
            is_withdrawn: false,
            counters: Arc::default(),
        }
    }

    fn info(
        &self,
        serves: &BTreeMap<Nsid, Preference>,
        matching: usize,
        mismatched: Option<(Nsid, Option<CopyStatus>)>,
    ) -> PathInfo {
        let state = match serves.values().min() {
            _ if self.live.is_empty() => PathState::Connecting,
            _ if !self.is_admitted => PathState::Refused,
            Some(Preference::Optimized) => PathState::Live,
            Some(Preference::NonOptimized) => PathState::Standby,
            None if matching > 0 => PathState::Inaccessible,
            None if mismatched.is_some() => PathState::Refused,
            None => PathState::Live,
        };
        let error = match &self.outage {
            Some((Error::Unreachable { reason, .. }, _)) => Some(reason.clone()),
            Some((Error::Authentication { reason, .. }, _)) => {
                Some(format!("cannot authenticate: {reason}"))
            }
            Some((error, _)) => Some(error.to_string()),
            None if !self.is_admitted => self.serial.as_ref().map(|serial| {
                format!(
                    "it has another serial number, {serial:?}, so it may be other data. If it is \
                     the same, give both targets one serial number"
                )
            }),
            None => mismatched.map(|(nsid, status)| match status {
                Some(_) => format!(
                    "it and another farblockd have both served namespace {nsid} at once, so one is a \
                     copy. Give separate disks their own nqn, serial and uuid, and connect again. \
                     If they are a pair, demote this one"
                ),
                None => format!(
                    "its namespace {nsid} has other identifiers, so it is other data. Check what \
                     that target exports"
                ),
            }),
        };
        let controller_id = self.live.first().map(|scan| scan.association.lease.cntlid.0);
        let source = self.live.first().and_then(|scan| scan.association.source);
        let is_encrypted =
            self.live.first().is_some_and(|it| it.association.credentials.psk.is_some());
        PathInfo {
            address: self.address.clone(),
            source,
            is_encrypted,
            state,
            controller_id,
            error,
        }
    }
}

//! What all the paths have said, and the one view that follows from it.
//!
//! The first sighting of a namespace fixes what its ID means for good. A path that shows other
//! data under that ID is never used for it. A path that serves knows better than a standby, which
//! only repeats its configuration. A copied configuration gives two disks the same identifiers, so
//! serial numbers are compared too, and [`super::copies`] deals with those that were copied as well.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use farblock_fabric::Timestamp;
use farblock_nvme::vendor;

use super::copies::{CopyCheck, Instance, Report, Standing};
use super::scan::Sighting;
use crate::session::{Association, NamespaceView, Preference, Route, View};
use crate::{Address, Error, NamespaceInfo, PathInfo, PathState};

/// What one live controller last showed.
pub(super) struct Scan {
    pub association: Arc<Association>,
    pub instance: Option<Instance>,
    pub sightings: BTreeMap<u32, Sighting>,
    /// How many rescans had been asked for when this one began.
    pub round: u64,
}

pub(super) struct Path {
    pub address: Address,
    /// Its live controllers, and what each shows. There is more than one only if the first ran
    /// out of queues.
    pub live: Vec<Scan>,
    /// What it showed last. That outlasts a loss, so that I/O waits for the path to come back.
    pub sightings: BTreeMap<u32, Sighting>,
    /// The `farblockd` that it led to last.
    pub instance: Option<Instance>,
    /// The serial number that it showed last.
    serial: Option<String>,
    /// The name that its target gave last, which a restart of a `farblockd` does not change.
    target: vendor::Association,
    /// It has been taken for a way to this subsystem.
    is_admitted: bool,
    /// Why it is down, and since when.
    pub outage: Option<(Error, Timestamp)>,
    /// It is no longer wanted. It keeps its number, by which the queues know it.
    pub is_withdrawn: bool,
}

pub(super) struct Atlas {
    pub paths: Vec<Path>,
    /// The serial number that a path must show.
    serial: Option<String>,
    first_sightings: BTreeMap<u32, Sighting>,
    copy_checks: BTreeMap<u32, CopyCheck>,
}

impl Atlas {
    pub(super) fn new(addresses: &[Address]) -> Self {
        let paths = addresses.iter().cloned().map(Path::new).collect();
        Self { paths, serial: None, first_sightings: BTreeMap::new(), copy_checks: BTreeMap::new() }
    }

    /// A target may make up a new serial number at each start. That passes, unless another path
    /// still goes by the old one, or the address has moved from one `farblockd` to another.
    pub(super) fn note_serial(
        &mut self,
        index: usize,
        serial: String,
        target: vendor::Association,
    ) {
        let is_alone = self.paths.iter().filter(|it| it.is_admitted).count() == 1;
        let path = &mut self.paths[index];
        let before = mem::replace(&mut path.target, target);
        let has_moved = before.is_farblock() && target.is_farblock() && !before.can_fence(&target);
        if path.is_admitted && is_alone && !has_moved {
            self.serial = Some(serial.clone());
        }
        path.serial = Some(serial);
    }

    /// Takes in the paths that are new, in their order, and then their namespaces. True if every
    /// controller must be scanned again, which will be round `next_round`.
    pub(super) fn learn(&mut self, next_round: u64) -> bool {
        self.serial =
            self.serial.take().or_else(|| self.paths.iter().find_map(|it| it.serial.clone()));
        for path in &mut self.paths {
            path.is_admitted = path.serial.is_some() && path.serial == self.serial;
        }
        let all =
            self.paths.iter().filter(|it| it.is_admitted).flat_map(|it| it.sightings.values());
        for sighting in all.clone().filter(|it| it.preference.is_some()).chain(all) {
            self.first_sightings.entry(sighting.info.id).or_insert_with(|| sighting.clone());
        }
        let mut asks = false;
        for (id, first) in &self.first_sightings {
            let admitted = self.paths.iter().enumerate().filter(|(_, path)| path.is_admitted);
            let scans = admitted.flat_map(|(index, it)| it.live.iter().map(move |it| (index, it)));
            let reports = Vec::from_iter(scans.filter_map(|(path, scan)| {
                let serves = scan.sightings.get(id).filter(|it| first.is_same(it))?.preference;
                let Scan { instance, round, .. } = *scan;
                Some(Report { path, instance, serves: serves.is_some(), round })
            }));
            asks |= self.copy_checks.entry(*id).or_default().update(&reports, next_round);
        }
        asks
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
                scan.sightings.values().all(|it| match self.standing(index, scan.instance, it) {
                    Some(Standing::Copy) => false,
                    Some(Standing::Undecided) => it.preference.is_none(),
                    Some(Standing::Accepted) | None => true,
                })
            })
        })
    }

    /// Call [`Atlas::learn`] first.
    pub(super) fn view(&mut self, previous: &View, now: Timestamp) -> View {
        // Until another path works, I/O waits for what a withdrawn one showed.
        if self.paths.iter().any(|it| it.is_admitted && !it.is_withdrawn && !it.live.is_empty()) {
            let withdrawn =
                self.paths.iter_mut().filter(|it| it.is_withdrawn && it.live.is_empty());
            withdrawn.for_each(|path| path.sightings.clear());
        }
        let mut view = View::default();
        let mut infos = BTreeMap::<u32, (bool, NamespaceInfo)>::new();
        for (index, path) in self.paths.iter().enumerate() {
            let standing = |sighting| self.standing(index, path.instance, sighting);
            let (genuine, foreign): (Vec<_>, Vec<_>) = (path.sightings.values())
                .partition(|it| standing(it).is_some_and(|standing| standing != Standing::Copy));
            let serves = self.serves(index, path.instance, &path.sightings);
            if !path.is_withdrawn {
                let foreign = foreign.first().map(|it| (it.info.id, standing(it)));
                view.paths.push(path.info(&serves, genuine.len(), foreign));
            }
            for Sighting { info, .. } in genuine {
                // A path that serves it now knows better than one that is down or standing by.
                let serving = !path.live.is_empty() && serves.contains_key(&info.id);
                let best = infos.entry(info.id).or_insert_with(|| (serving, info.clone()));
                let write_cache = best.1.write_cache || info.write_cache;
                match (best.0, serving) {
                    (false, true) => *best = (serving, info.clone()),
                    (true, false) => {}
                    _ => narrow(&mut best.1, info),
                }
                best.1.write_cache = write_cache;
            }
            view.routes.extend(path.live.iter().map(|scan| Route {
                path: index,
                association: scan.association.clone(),
                serves: self.serves(index, scan.instance, &scan.sightings).into(),
            }));
        }
        for (id, (serving, mut info)) in infos {
            let before = previous.namespaces.get(&id);
            if let Some(before) = before.filter(|_| !serving) {
                let write_cache = before.info.write_cache || info.write_cache;
                info = NamespaceInfo { write_cache, ..before.info.clone() };
            }
            let down_since = (!serving).then(|| {
                let earlier = before.and_then(|it| it.down_since);
                earlier.unwrap_or_else(|| self.last_worked(id, previous, now))
            });
            view.namespaces.insert(id, NamespaceView { info, down_since });
        }
        view
    }

    /// `None` if its serial number or its identifiers show that it is other data.
    fn standing(
        &self,
        path: usize,
        instance: Option<Instance>,
        sighting: &Sighting,
    ) -> Option<Standing> {
        let id = &sighting.info.id;
        let is_same =
            self.paths[path].is_admitted && self.first_sightings.get(id)?.is_same(sighting);
        is_same.then(|| self.copy_checks[id].standing(path, instance))
    }

    fn serves(
        &self,
        path: usize,
        instance: Option<Instance>,
        sightings: &BTreeMap<u32, Sighting>,
    ) -> BTreeMap<u32, Preference> {
        let is_accepted = |it: &&_| self.standing(path, instance, it) == Some(Standing::Accepted);
        let accepted = sightings.values().filter(is_accepted);
        accepted.filter_map(|it| Some((it.info.id, it.preference?))).collect()
    }

    /// When the last of the paths that served a namespace in `previous` stopped working.
    fn last_worked(&self, id: u32, previous: &View, now: Timestamp) -> Timestamp {
        let served = previous.routes.iter().filter(|route| route.serves.contains_key(&id));
        served
            .map(|route| self.paths[route.path].outage.as_ref().map_or(now, |outage| outage.1))
            .max()
            .unwrap_or(now)
    }
}

/// Leaves in `info` what holds on another path too, since a command may take either.
fn narrow(info: &mut NamespaceInfo, other: &NamespaceInfo) {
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
        let (live, sightings, instance, serial, target, outage) = Default::default();
        let (is_admitted, is_withdrawn) = (false, false);
        Self {
            address,
            live,
            sightings,
            instance,
            serial,
            target,
            is_admitted,
            outage,
            is_withdrawn,
        }
    }

    fn info(
        &self,
        serves: &BTreeMap<u32, Preference>,
        genuine: usize,
        foreign: Option<(u32, Option<Standing>)>,
    ) -> PathInfo {
        let state = match serves.values().min() {
            _ if self.live.is_empty() => PathState::Connecting,
            _ if !self.is_admitted => PathState::Refused,
            Some(Preference::Optimized) => PathState::Live,
            Some(Preference::Standby) => PathState::Standby,
            None if genuine > 0 => PathState::Inaccessible,
            None if foreign.is_some() => PathState::Refused,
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
            None => foreign.map(|(id, standing)| match standing {
                Some(_) => format!(
                    "it and another farblockd have both served namespace {id} at once, so one is a \
                     copy. Give separate disks their own nqn, serial and uuid, and connect again. \
                     If they are a pair, demote this one"
                ),
                None => format!(
                    "its namespace {id} has other identifiers, so it is other data. Check what \
                     that target exports"
                ),
            }),
        };
        let controller_id = self.live.first().map(|scan| scan.association.lease.cntlid.0);
        PathInfo { address: self.address.clone(), state, controller_id, error }
    }
}

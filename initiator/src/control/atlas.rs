//! What all the paths have said, and the one view that follows from it.
//!
//! The first sighting of a namespace fixes what its ID means for good. A path that shows other
//! data under that ID is never used for it. A path that serves knows better than a standby, which
//! only repeats its configuration.

use std::collections::BTreeMap;
use std::sync::Arc;

use farblock_fabric::Moment;

use super::scan::Sighting;
use crate::session::{Association, NamespaceView, Preference, Route, View};
use crate::{Address, Error, NamespaceInfo, PathInfo, PathState};

pub(super) struct Path {
    pub address: Address,
    /// Its live controllers, and what each shows. There is more than one only if the first ran
    /// out of queues.
    pub live: Vec<(Arc<Association>, BTreeMap<u32, Sighting>)>,
    /// What it showed last. That outlasts a loss, so that I/O waits for the path to come back.
    pub sightings: BTreeMap<u32, Sighting>,
    /// The serial number that it showed last.
    serial: Option<String>,
    /// It has been taken for a way to this subsystem.
    is_admitted: bool,
    /// Why it is down, and since when.
    pub outage: Option<(Error, Moment)>,
    /// It is no longer wanted. It keeps its number, by which the queues know it.
    pub is_withdrawn: bool,
}

pub(super) struct Atlas {
    pub paths: Vec<Path>,
    first_sightings: BTreeMap<u32, Sighting>,
    /// Paths come from discovery, where a copied configuration gives two disks the same names.
    compares_serials: bool,
}

impl Atlas {
    pub(super) fn new(addresses: &[Address], compares_serials: bool) -> Self {
        let paths = addresses.iter().cloned().map(Path::new).collect();
        Self { paths, first_sightings: BTreeMap::new(), compares_serials }
    }

    /// A target may make up a new serial number at each start. That passes, unless another path
    /// still goes by the old one.
    pub(super) fn note_serial(&mut self, index: usize, serial: String) {
        if let Some(old) =
            self.paths[index].serial.replace(serial.clone()).filter(|it| *it != serial)
        {
            let is_kept =
                self.paths.iter().any(|it| it.is_admitted && it.serial.as_ref() == Some(&old));
            self.paths[index].is_admitted &= !is_kept;
        }
    }

    /// Takes in the paths that are new, in their order, and then their namespaces.
    fn learn(&mut self) {
        for index in 0..self.paths.len() {
            let Some(serial) = &self.paths[index].serial else { continue };
            let mut known = self.paths.iter().filter(|it| it.is_admitted).peekable();
            let agrees =
                known.peek().is_none() || known.any(|it| it.serial.as_ref() == Some(serial));
            self.paths[index].is_admitted |= agrees || !self.compares_serials;
        }
        let all =
            self.paths.iter().filter(|it| it.is_admitted).flat_map(|it| it.sightings.values());
        for sighting in all.clone().filter(|it| it.preference.is_some()).chain(all) {
            self.first_sightings.entry(sighting.info.id).or_insert_with(|| sighting.clone());
        }
    }

    pub(super) fn view(&mut self, previous: &View, now: Moment) -> View {
        self.learn();
        // Until another path works, I/O waits for what a withdrawn one showed.
        if self.paths.iter().any(|it| it.is_admitted && !it.is_withdrawn && !it.live.is_empty()) {
            let withdrawn =
                self.paths.iter_mut().filter(|it| it.is_withdrawn && it.live.is_empty());
            withdrawn.for_each(|path| path.sightings.clear());
        }
        let mut view = View::default();
        let mut infos = BTreeMap::<u32, (bool, NamespaceInfo)>::new();
        for (index, path) in self.paths.iter().enumerate() {
            let (genuine, foreign): (Vec<_>, Vec<_>) =
                path.sightings.values().partition(|it| self.is_genuine(path, it));
            let serves = self.serves(path, &path.sightings);
            if !path.is_withdrawn {
                let foreign = foreign.first().map(|it| it.info.id);
                view.paths.push(path.info(&serves, genuine.len(), foreign));
            }
            for Sighting { info, preference, .. } in genuine {
                // A path that serves it now knows better than one that is down or standing by.
                let serving = !path.live.is_empty() && preference.is_some();
                let best = infos.entry(info.id).or_insert_with(|| (serving, info.clone()));
                let write_cache = best.1.write_cache || info.write_cache;
                match (best.0, serving) {
                    (false, true) => *best = (serving, info.clone()),
                    (true, false) => {}
                    _ => narrow(&mut best.1, info),
                }
                best.1.write_cache = write_cache;
            }
            view.routes.extend(path.live.iter().map(|(association, sightings)| Route {
                path: index,
                association: association.clone(),
                serves: self.serves(path, sightings).into(),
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

    fn is_genuine(&self, path: &Path, sighting: &Sighting) -> bool {
        let first = self.first_sightings.get(&sighting.info.id);
        path.is_admitted && first.is_some_and(|first| first.is_same(sighting))
    }

    fn serves(
        &self,
        path: &Path,
        sightings: &BTreeMap<u32, Sighting>,
    ) -> BTreeMap<u32, Preference> {
        let genuine = sightings.values().filter(|it| self.is_genuine(path, it));
        genuine.filter_map(|it| Some((it.info.id, it.preference?))).collect()
    }

    /// When the last of the paths that served a namespace in `previous` stopped working.
    fn last_worked(&self, id: u32, previous: &View, now: Moment) -> Moment {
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
        let (live, sightings, serial, outage) = Default::default();
        Self { address, live, sightings, serial, is_admitted: false, outage, is_withdrawn: false }
    }

    fn info(
        &self,
        serves: &BTreeMap<u32, Preference>,
        genuine: usize,
        foreign: Option<u32>,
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
                     the same, give both targets one serial number, or use only paths that you name with their NQN"
                )
            }),
            None => foreign.map(|id| {
                format!(
                    "its namespace {id} has other identifiers, so it is other data. Check what \
                     that target exports"
                )
            }),
        };
        let controller_id =
            self.live.first().map(|(association, _)| association.lease.controller_id);
        PathInfo { address: self.address.clone(), state, controller_id, error }
    }
}

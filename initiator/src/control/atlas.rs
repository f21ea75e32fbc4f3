//! What all the paths have said, and the one view that follows from it.
//!
//! The first sighting of a namespace fixes what its ID means for good. A path that shows other
//! data under that ID is never used for it.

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
    /// Why it is down, and since when.
    pub outage: Option<(Error, Moment)>,
}

pub(super) struct Atlas {
    pub paths: Vec<Path>,
    first_sightings: BTreeMap<u32, Sighting>,
}

impl Atlas {
    pub(super) fn new(addresses: &[Address]) -> Self {
        let path = |address: &Address| Path {
            address: address.clone(),
            live: Vec::new(),
            sightings: BTreeMap::new(),
            outage: None,
        };
        Self { paths: addresses.iter().map(path).collect(), first_sightings: BTreeMap::new() }
    }

    pub(super) fn view(&mut self, previous: &View, now: Moment) -> View {
        for (id, sighting) in self.paths.iter().flat_map(|path| &path.sightings) {
            self.first_sightings.entry(*id).or_insert_with(|| sighting.clone());
        }
        let mut view = View::default();
        let mut infos = BTreeMap::<u32, (bool, NamespaceInfo)>::new();
        for (index, path) in self.paths.iter().enumerate() {
            let (genuine, foreign): (Vec<_>, Vec<_>) =
                path.sightings.values().partition(|it| self.is_genuine(it));
            let serves = self.serves(&path.sightings);
            view.paths.push(path.info(
                &serves,
                genuine.len(),
                foreign.first().map(|it| it.info.id),
            ));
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
                serves: self.serves(sightings).into(),
            }));
        }
        for (id, (serving, info)) in infos {
            let down_since = (!serving).then(|| {
                let earlier = previous.namespaces.get(&id).and_then(|it| it.down_since);
                earlier.unwrap_or_else(|| self.last_worked(id, previous, now))
            });
            view.namespaces.insert(id, NamespaceView { info, down_since });
        }
        view
    }

    fn is_genuine(&self, sighting: &Sighting) -> bool {
        self.first_sightings.get(&sighting.info.id).is_some_and(|first| first.is_same(sighting))
    }

    fn serves(&self, sightings: &BTreeMap<u32, Sighting>) -> BTreeMap<u32, Preference> {
        let genuine = sightings.values().filter(|it| self.is_genuine(it));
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
    fn info(
        &self,
        serves: &BTreeMap<u32, Preference>,
        genuine: usize,
        foreign: Option<u32>,
    ) -> PathInfo {
        let state = match serves.values().min() {
            _ if self.live.is_empty() => PathState::Connecting,
            Some(Preference::Optimized) => PathState::Live,
            Some(Preference::Standby) => PathState::Standby,
            None if genuine > 0 => PathState::Inaccessible,
            None if foreign.is_some() => PathState::Refused,
            None => PathState::Live,
        };
        let error = match &self.outage {
            Some((Error::Unreachable { reason, .. }, _)) => Some(reason.clone()),
Some((Error::Authentication { reason, .. }, _)) => Some(format!("cannot authenticate: {reason}")),
            Some((error, _)) => Some(error.to_string()),
            None => foreign.map(|id| {
                format!("its namespace {id} has other identifiers, so it is other data. Check what that target exports")
            }),
        };
        let controller_id =
            self.live.first().map(|(association, _)| association.lease.controller_id);
        PathInfo { address: self.address.clone(), state, controller_id, error }
    }
}

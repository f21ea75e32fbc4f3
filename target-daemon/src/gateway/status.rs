//! What a gateway knows of its pool's gateways and groups. None of this waits for Ceph.

use std::collections::BTreeMap;

use farblock_target_api::cluster::{self, Cluster};
use farblock_target_core::cluster::{GatewayState, GroupId, Slot};
use uuid::Uuid;

use super::Gateway;
use super::paths::endpoint;
use super::store::OBJECT;

impl Gateway {
    /// The gateway that serves an image, and why it cannot if it cannot.
    pub fn condition(&self, image: Uuid, group: GroupId) -> (Option<Slot>, Option<String>) {
        let board = self.board();
        let Some(found) = board.map.groups.get(&group) else { return (None, None) };
        let beat = found.owner.and_then(|slot| board.beat(slot));
        let fault = beat.and_then(|it| it.image_faults.get(&image).or(it.group_faults.get(&group)));
        (board.map.server(found), fault.cloned())
    }

    /// The status, and a sentence for each thing that needs the operator.
    pub fn status(&self) -> (Cluster, Vec<String>) {
        let (state, catalog, mut volumes) = (self.state(), self.store.catalog(), BTreeMap::new());
        let (board, own) = (state.board.clone(), state.membership.clone());
        let (takeovers, expulsions) = (state.takeovers, state.expulsions);
        let has_lease = state.has_lease();
        let mut warnings = Vec::from_iter((!has_lease).then(|| {
            let silent = || state.fault.clone().unwrap_or("Ceph does not answer".to_owned());
            let reason = if own.is_some() { silent() } else { self.why_outside(&state) };
            format!("this gateway serves nothing, and what it shows may be out of date: {reason}")
        }));
        drop(state);

        for entry in catalog.live().filter(|it| !it.record.is_snapshot()) {
            *volumes.entry(entry.group).or_default() += 1;
        }
        let map = &board.map;
        let groups = Vec::from_iter(map.groups.iter().map(|(&id, it)| cluster::Group {
            id,
            volumes: volumes.get(&id).copied().unwrap_or(0),
            paths: it.paths.clone(),
            gateway: map.server(it),
            fault: it.owner.and_then(|slot| board.beat(slot)?.group_faults.get(&id).cloned()),
        }));
        let gateways = Vec::from_iter(map.gateways.iter().map(|(&number, it)| cluster::Gateway {
            number,
            name: it.name.clone(),
            is_this: it.id == self.id,
            state: it.instance.map_or(cluster::GatewayState::Down, |_| shown(it.state)),
            listeners: it.listeners.iter().map(|it| endpoint(it).to_string()).collect(),
            groups: groups.iter().filter(|it| it.gateway == Some(number)).map(|it| it.id).collect(),
        }));

        let faults =
            groups.iter().filter_map(|it| Some(format!("group {}: {}", it.id, it.fault.as_ref()?)));
        warnings.extend(faults);
        let damage = catalog.damage.iter();
        warnings.extend(
            damage.map(|(key, fault)| format!("cannot read {key} of the object {OBJECT}: {fault}")),
        );
        (Cluster { has_lease, takeovers, expulsions, gateways, groups }, warnings)
    }
}

fn shown(state: GatewayState) -> cluster::GatewayState {
    match state {
        GatewayState::Starting => cluster::GatewayState::Starting,
        GatewayState::Serving => cluster::GatewayState::Serving,
        GatewayState::Draining | GatewayState::DrainingNow => cluster::GatewayState::Draining,
        GatewayState::NoListener => cluster::GatewayState::NoListener,
        GatewayState::Stopping => cluster::GatewayState::Stopping,
    }
}

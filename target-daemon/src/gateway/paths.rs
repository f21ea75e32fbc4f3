//! What a subsystem's hosts can ask of its gateways.

use std::sync::Weak;

use farblock_fabric::{Endpoint, Timestamp, Transport};
use farblock_target_core::cluster::{GroupId, Listener};
use farblock_target_core::export::{FenceRequest, Fenced, GatewayPath, Gateways};
use uuid::Uuid;

use super::Gateway;

/// How many port IDs each gateway has. The first few are left to listeners of other subsystems.
const PORTS_PER_GATEWAY: u16 = 1000;

#[derive(Debug)]
pub struct GroupPaths {
    pub gateway: Weak<Gateway>,
    pub pool_id: Uuid,
    pub group: GroupId,
}

pub(super) fn endpoint(listener: &Listener) -> Endpoint {
    let transport = if listener.is_rdma { Transport::Rdma } else { Transport::Tcp };
    Endpoint { transport, socket: listener.socket }
}

impl Gateways for GroupPaths {
    fn identity(&self) -> [u8; 16] {
        self.pool_id.into_bytes()
    }

    /// The gateways take turns, so that a list that is cut short still has each of them.
    fn paths(&self) -> (u64, Vec<GatewayPath>) {
        let Some(gateway) = self.gateway.upgrade() else { return Default::default() };
        let board = gateway.board();
        let slots = board.map.groups.get(&self.group).into_iter().flat_map(|it| &it.paths);
        let mut paths = Vec::new();
        for (slot, gateway) in slots.filter_map(|slot| board.map.gateways.get_key_value(slot)) {
            paths.extend((0..PORTS_PER_GATEWAY).zip(&gateway.listeners).map(|(index, it)| {
                GatewayPath {
                    endpoint: endpoint(it),
                    port_id: slot * PORTS_PER_GATEWAY + index,
                    tls: it.tls,
                }
            }));
        }
        paths.sort_by_key(|it| it.port_id % PORTS_PER_GATEWAY);
        (board.map.epoch, paths)
    }

    fn fence(&self, request: FenceRequest) -> Option<Fenced> {
        self.gateway.upgrade()?.state().fences.ask(request, Timestamp::now())
    }
}

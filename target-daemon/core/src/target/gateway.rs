//! What a target does for the other gateways of its subsystems. None of this waits.

use std::task::Waker;

use farblock_fabric::{Endpoint, Timestamp};
use farblock_nvme::{CntlId, Nqn};

use super::Target;
use crate::export::{FenceRequest, Fenced};
use crate::mailbox::{Cause, Draining};
use crate::namespace::range_lock::RangeLock;

impl Target {
    /// The listeners that serve subsystems, each with whether it requires TLS.
    pub fn storage_listeners(&self) -> Vec<(Endpoint, bool)> {
        let config = self.shared.snapshot();
        let ports = config.ports.iter().map(|(port, _)| port).filter(|port| port.name.is_some());
        ports.map(|port| (port.endpoint, port.tls)).collect()
    }

    /// Tells hosts to read the ANA states and the paths again, which have changed by themselves.
    pub fn announce(&self) {
        self.shared.publish(|config| {
            config.ana_changes += 1;
            config.generation += 1;
        });
        self.shared.drain(Vec::new(), Waker::noop().clone());
    }

    /// Carries out a Fence command that another gateway has got.
    pub fn fence(&self, request: &FenceRequest) -> Fenced {
        let (Ok(subsystem), Ok(host)) = (request.subsystem.parse(), request.host.parse()) else {
            return Fenced::Denied;
        };
        // A subsystem's removal has ended its controllers.
        let Ok(subsystem) = self.subsystem(&subsystem) else { return Fenced::Draining };
        let (id, host) = (CntlId(request.controller_id), (request.host_id.into_bytes(), host));
        subsystem.controllers.fence(id, request.token, &host, Timestamp::now())
    }

    /// Puts a namespace on standby, and does not wait for its running operations. Each worker lets go
    /// of the backend once its own have ended. No command that has arrived starts after that.
    pub fn stand_by(&self, subsystem: &Nqn, nsid: u32) {
        let Ok(namespace) = self.namespace(subsystem, nsid) else { return };
        let mut access = namespace.state.access.lock().unwrap();
        access.storage = None;
        access.stand_by();
        drop(access);
        self.shared.publish(|config| config.ana_changes += 1);
        self.shared.drain(vec![namespace.index], Waker::noop().clone());
    }

    /// Tells when the writes that are running now on these subsystems are over, and pauses none.
    pub fn watch_writes(&self, subsystems: &[Nqn]) -> Draining {
        let found = Vec::from_iter(subsystems.iter().filter_map(|nqn| self.subsystem(nqn).ok()));
        let indices = found.iter().flat_map(|it| &it.namespaces).map(|it| it.index).collect();
        self.shared.mailboxes.drain(
            indices,
            Cause::Bytes(RangeLock::EVERYTHING),
            Waker::noop().clone(),
        )
    }

    /// Ends every controller of a subsystem. None of their commands starts after this.
    pub fn end_controllers(&self, subsystem: &Nqn) {
        if let Ok(subsystem) = self.subsystem(subsystem) {
            subsystem.controllers.disconnect(None, Timestamp::now());
        }
    }
}

//! Which of a subsystem's connected hosts use a namespace.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use farblock_fabric::Timestamp;

use super::Subsystem;
use super::controller::Controller;
use crate::host::HostKey;
use crate::namespace::Namespace;

impl Subsystem {
    /// The connected hosts that have written to a namespace, or have just read it.
    pub(crate) fn users(&self, namespace: &Namespace, now: Timestamp) -> Vec<HostKey> {
        let usage = &namespace.state.usage;
        let connected = self.controllers.connected_hosts(now).into_iter();
        connected.filter(|host| usage.has_written(host) || usage.has_just_read(host, now)).collect()
    }

    /// The connected hosts that have written to a namespace.
    pub(crate) fn writers(&self, namespace: &Namespace, now: Timestamp) -> Vec<HostKey> {
        let connected = self.controllers.connected_hosts(now).into_iter();
        connected.filter(|host| namespace.state.usage.has_written(host)).collect()
    }

    /// The host that stands in the way of a Claim by `claimant`. For the reservation holder, that
    /// can only be a clone of itself: another controller with its host ID and a hold.
    pub(crate) fn other_writer(
        &self,
        namespace: &Namespace,
        claimant: &Controller,
        now: Timestamp,
    ) -> Option<HostKey> {
        let (access, id) = (namespace.state.access(), &claimant.host.id);
        if !access.reservations.is_holder(id) {
            return self.writers(namespace, now).into_iter().find(|host| host.0 != *id);
        }
        let is_clone = |other: &Arc<Controller>| {
            other.token != claimant.token
                && other.host.id == *id
                && other.is_live(now)
                && other.holds.lock().unwrap().has_intact(namespace, id, &access)
        };
        let mut all = self.controllers.list().into_iter().map(|(controller, _)| controller);
        all.find(is_clone).map(|clone| clone.host.key())
    }

    /// A host has shut a controller down with CC.SHN.
    pub(crate) fn note_shutdown(&self, controller: &Controller, now: Timestamp) {
        controller.is_shut_down.store(true, SeqCst);
        let was_last = !self.controllers.connected_hosts(now).contains(&controller.host.key());
        for namespace in &self.namespaces {
            namespace.state.usage.note_shutdown(&controller.host, was_last);
        }
    }
}

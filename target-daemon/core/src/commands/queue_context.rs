//! What a queue that has been let in knows of its controller, its subsystem and its rights.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_nvme::{Nsid, Qid, Status};

use crate::export::Limits;
use crate::namespace::AccessType;
use crate::namespace::holds::Holds;
use crate::subsystem::ana::{AnaState, AnaStates};
use crate::subsystem::config::ConfigSnapshot;
use crate::subsystem::controller::Controller;
use crate::subsystem::view::{AccessCheck, NamespaceRef, NamespaceView};
use crate::subsystem::{Subsystem, SubsystemRef, Tenant};

/// A queue reports its reads of a namespace at most this often.
const READ_REPORT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(crate) struct QueueParams {
    pub queue_id: Qid,
    pub depth: u16,
    /// Each CQE carries the head of the submission queue (SQHD).
    pub flow_control: bool,
}

/// The controller, subsystem and rights of a queue that has been let in.
pub(crate) struct QueueContext {
    /// The subsystem, with only the namespaces that this host may see.
    pub subsystem: SubsystemRef,
    /// The version of the whole subsystem that `subsystem` was taken from.
    pub whole: Weak<Subsystem>,
    /// The ANA states at the controller's listener, and the change count that goes with them.
    pub ana_states: AnaStates,
    pub ana_changes: u64,
    /// The generation of the NSID history that the host had scanned when `subsystem` was taken.
    pub scanned: u64,
    /// The reused NSIDs that are left out of `subsystem`, each with the generation that the host
    /// has yet to scan.
    pub hidden: Vec<(Nsid, u64)>,
    pub controller: Arc<Controller>,
    pub tenant: Arc<Tenant>,
    pub limits: Limits,
    pub params: QueueParams,
    /// The host may change neither blocks nor reservations.
    pub read_only: bool,
    /// The host is read-only, or may see only some namespaces.
    pub is_limited: bool,
    /// VWC and MNAN in Identify Controller. A host reads them once, so they never change.
    pub has_write_cache: bool,
    pub max_namespaces: usize,
    /// A change of the configuration has closed the queue.
    pub is_revoked: bool,
    /// When a command should next restart the keep-alive timer.
    pub keep_alive_reset_at: Timestamp,
    pub holds: Holds,
    /// The queue's view of each namespace that it has used, by its position in `subsystem`.
    pub views: Vec<Option<NamespaceRef>>,
    /// Rises whenever what those views have found out may no longer hold: when the namespaces,
    /// their access state, the ANA states or the queue's holds change. It is never 0.
    pub epoch: u64,
}

impl QueueContext {
    #[inline]
    pub(crate) fn is_admin(&self) -> bool {
        self.params.queue_id == Qid::ADMIN
    }

    /// The queue's view of the namespace with this NSID.
    #[inline(always)]
    pub(crate) fn namespace(&mut self, nsid: Nsid) -> Result<NamespaceRef, Status> {
        // NSIDs usually count up from 1.
        match self.views.get(nsid.0.wrapping_sub(1) as usize) {
            Some(Some(view)) if view.nsid() == nsid => Ok(view.clone()),
            _ => self.search_namespace(nsid),
        }
    }

    #[inline(never)]
    fn search_namespace(&mut self, nsid: Nsid) -> Result<NamespaceRef, Status> {
        let position = self.subsystem.position(nsid)?;
        self.views.resize(self.views.len().max(position + 1), None);
        let new = || NamespaceView::new(&self.subsystem, position);
        Ok(self.views[position].get_or_insert_with(new).clone())
    }

    /// Counts the host among the users of a namespace on which an operation has succeeded.
    #[inline(always)]
    pub(crate) fn report_use(&self, check: AccessCheck<'_>, has_written: bool, now: Timestamp) {
        let AccessCheck { namespace, access_type, .. } = check;
        if has_written {
            if namespace.write_reported_in.get() != self.epoch {
                self.report_write(namespace, now);
            }
        } else if access_type == AccessType::Read && now >= namespace.report_read_at.get() {
            self.report_read(namespace, now);
        }
    }

    #[cold]
    fn report_write(&self, namespace: &NamespaceView, now: Timestamp) {
        let (state, controller) = (&namespace.state, &self.controller);
        let connected = || self.subsystem.controllers.connected_hosts(now);
        // A write does not count if its host has been locked out since it started.
        let counts = state.usage.note_write(&controller.host, connected, || {
            let (access, host) = (state.access(), &controller.host.id);
            access.reservations.allows(host, true)
                && self.holds.check(namespace, AccessType::Write, host, &access).is_ok()
                && !controller.is_shut_down.load(SeqCst)
        });
        if counts {
            namespace.write_reported_in.set(self.epoch);
        }
    }

    #[cold]
    fn report_read(&self, namespace: &NamespaceView, now: Timestamp) {
        let connected = || self.subsystem.controllers.connected_hosts(now);
        namespace.state.usage.note_read(&self.controller.host, connected, now);
        namespace.report_read_at.set(now + READ_REPORT_INTERVAL);
    }

    /// Whether the host has finished a scan of its namespaces since `subsystem` was taken.
    #[inline]
    pub(crate) fn is_behind(&self) -> bool {
        self.scanned != self.controller.scan.generation()
    }

    /// The host has read the Changed Namespace List, which may finish a scan.
    pub(crate) fn end_scan(&self, now: Timestamp) {
        let Self { subsystem, controller, .. } = self;
        let would_show = |scanned| self.hidden.iter().any(|&(_, since)| since <= scanned);
        match controller.scan.note_log(&subsystem.id_history) {
            // Linux refuses the new namespace on one path while another path still has the old.
            Ok(()) if would_show(controller.scan.generation()) => {
                let all = subsystem.controllers.list().into_iter().map(|(other, _)| other);
                all.filter(|it| it.host.is(&controller.host)).for_each(|it| it.scan.request());
            }
            Err(listed) if would_show(listed) => {
                let (host, id) = (&controller.host.name, controller.id);
                tracing::info!(
                    host = %controller.host.nqn, subsystem = %subsystem.nqn, controller = id.0,
                    "ending controller {id} of {host}, which must reconnect to use a reused \
                     namespace ID"
                );
                subsystem.controllers.fence(id, controller.token, &controller.host.key(), now);
            }
            _ => {}
        }
    }

    /// Whether `subsystem` is what the host would be given by this configuration.
    pub(crate) fn is_current(&self, config: &ConfigSnapshot) -> bool {
        let whole = config.subsystems.get(&self.subsystem.nqn);
        whole.is_some_and(|it| Arc::as_ptr(it) == self.whole.as_ptr()) && !self.is_behind()
    }

    /// Takes up the ANA states. A controller whose listener has been removed is about to end, and
    /// can reach nothing meanwhile.
    pub(crate) fn follow_ana(&mut self, config: &ConfigSnapshot) {
        self.epoch += 1;
        let states = config.ana_states(&self.controller.port).copied();
        self.ana_states = states.unwrap_or(AnaStates::all(AnaState::Inaccessible));
        self.ana_changes = config.ana_changes;
    }

    /// Takes up what the host may see and do in the current version of the subsystem.
    pub(crate) fn follow(&mut self, whole: &Arc<Subsystem>) {
        self.epoch += 1;
        self.views.clear();
        self.whole = Arc::downgrade(whole);
        let host = &self.controller.host.nqn;
        let grant = whole.export.grants.get(host);
        self.scanned = self.controller.scan.generation();
        self.limits = whole.export.host_limits.of(host);
        (self.subsystem, self.hidden) = whole.seen_by(host, self.scanned);
        self.read_only = grant.is_some_and(|it| it.read_only);
        self.is_limited = grant.is_some_and(|it| it.read_only || it.namespaces.is_some());
    }
}

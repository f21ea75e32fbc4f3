//! What the admin queue knows of its controller, and what an admin command sees and yields.

use std::collections::BTreeSet;

use farblock_fabric::{Endpoint, Timestamp};
use farblock_nvme::admin::EventMask;
use farblock_nvme::fabrics::{Configuration, ControllerStatus};
use farblock_nvme::log::LogId;
use farblock_nvme::{Cid, Nsid};

use super::queue_context::QueueContext;
use crate::subsystem::NamespaceRef;
use crate::subsystem::config::{ConfigSnapshot, SharedConfig};
use crate::subsystem::controller_table::MAX_IO_QUEUES;

/// How many Asynchronous Event Requests may be outstanding: AERL + 1.
pub(crate) const MAX_ASYNC_EVENT_REQUESTS: usize = 4;

/// The controller state that only the admin queue uses, such as CC and CSTS. A controller reset
/// (CC.EN cleared) returns it to its default.
#[derive(Debug)]
pub(crate) struct AdminState {
    pub cc: Configuration,
    pub csts: ControllerStatus,
    pub io_queues: u16,
    pub events: EventMask,
    /// The critical warnings that the host has had an event for, and that are still raised.
    pub reported_warnings: u8,
    /// The change count in the last ANA log page that the host read.
    pub ana_seen: u64,
    /// The generation counter (GENCTR) in the last Discovery log page that the host read.
    pub discovery_seen: Option<u64>,
    /// The namespaces that were added, removed or changed since the host last read their list.
    pub changed_namespaces: BTreeSet<Nsid>,
    /// The log pages whose events have been reported. Those stay masked until the host reads the
    /// page.
    pub masked: Vec<LogId>,
}

impl Default for AdminState {
    fn default() -> Self {
        Self {
            cc: Configuration::new(),
            csts: ControllerStatus::new(),
            io_queues: MAX_IO_QUEUES,
            events: EventMask::new(),
            reported_warnings: 0,
            ana_seen: 0,
            discovery_seen: None,
            changed_namespaces: BTreeSet::new(),
            masked: Vec::new(),
        }
    }
}

/// What an admin command can see.
#[derive(Clone, Copy)]
pub(crate) struct AdminContext<'a> {
    pub context: &'a QueueContext,
    pub shared: &'a SharedConfig,
    pub config: &'a ConfigSnapshot,
    /// The target's address on this connection.
    pub local: Endpoint,
    pub now: Timestamp,
}

/// What the queue must do to complete an admin command that has succeeded.
pub(crate) enum Outcome {
    /// Complete with this command-specific result in the CQE.
    Done(u64),
    /// Send this data, and complete.
    Data(Vec<u8>),
    /// Complete once every write cache has been flushed.
    Flush,
    /// Complete when there is an asynchronous event.
    AwaitEvent,
    /// Abort the Asynchronous Event Request with this CID, if there is one, and report whether
    /// there was.
    AbortEventRequest(Cid),
    /// Set the namespace's Persist Through Power Loss (PTPL) state, and then complete.
    Persist(NamespaceRef, bool),
    /// Drop the outstanding Asynchronous Event Requests, and complete.
    Reset,
}

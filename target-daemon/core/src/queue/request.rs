//! What a queue keeps of each command in progress. `lifecycle` takes it from step to step.

use std::mem;
use std::sync::Arc;

use farblock_fabric::io::Io;
use farblock_fabric::{Buf, Purpose, Timestamp};
use farblock_nvme::{Cid, Command, Direction, Nsid, Status};

use super::channel::NamespaceChannel;
use super::reservation::ReservationChange;
use super::worker_context::WorkerContext;
use crate::admission::{DepthSlots, Spilled};
use crate::commands::nvm::{Buffers, NvmCommand};
use crate::commands::{QueueContext, Response};
use crate::mailbox::{Drain, Draining};
use crate::namespace::AccessType;
use crate::namespace::range_lock::RangeLockGuard;
use crate::subsystem::view::{AccessCheck, NamespaceRef};

/// Up to this size, the data of a command that moves no blocks does not wait behind I/O for memory.
const SMALL_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Request {
    /// Its place in its queue's table, which is not its CID.
    pub tag: u16,
    pub command: Command,
    pub task: Task,
    /// What it waits for while it is parked.
    pub stage: Stage,
    pub buffers: Buffers,
    /// In-capsule data that could not keep its buffer.
    pub spilled: Option<Box<Spilled>>,
    pub arrived: Timestamp,
    /// When the request entered its current stage.
    pub since: Timestamp,
    /// What an admitted NVM command holds of its namespace's `max_depth`.
    pub slots: Option<DepthSlots>,
    /// `None` for all but a few requests.
    pub coordination: Option<Box<Coordination>>,
}

/// What a request is waiting for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    /// The second command of its fused pair.
    AwaitingPartner,
    /// Memory, a cap or `max_depth`.
    #[default]
    AwaitingAdmission,
    /// The data that the host has been asked for, by R2T or RDMA READ.
    Fetching,
    AtGate,
    OnDisk,
    AwaitingEvent,
    AtAuthWorker,
}

/// What becomes of a command that works on no blocks, once it has run.
pub(super) enum Next {
    Respond(Response),
    /// It goes to the gate.
    Submit,
    Wait(Stage),
}

impl Request {
    /// Gives a request that has just been opened its task.
    #[inline(always)]
    pub(super) fn set_task(&mut self, task: Task) {
        // A request that is not in use has `Task::None`, which needs no drop.
        mem::forget(mem::replace(&mut self.task, task));
    }

    /// Keeps the data that came in the command's capsule, in its buffer if there is room.
    #[inline(always)]
    pub(super) fn keep(&mut self, cx: &WorkerContext<impl Io>, data: Option<Buf>) {
        match data.map(|data| cx.admission.keep(&cx.io, data)) {
            Some(Ok(kept)) => self.buffers.input = Some(kept),
            Some(Err(copy)) => self.spilled = Some(copy),
            None => {}
        }
    }

    #[inline]
    pub(super) fn second(&mut self) -> Option<&mut FusedWrite> {
        self.coordination.as_mut()?.second.as_mut()
    }

    /// Keeps every later write to the same bytes behind the request's running write.
    pub(super) fn lock_running_write(&mut self) {
        if let Task::Nvm(nvm) = &self.task
            && nvm.changes_blocks()
        {
            let barrier = || nvm.namespace.state.write_lock.insert_front(nvm.bytes.clone());
            self.coordination.get_or_insert_default().barrier.get_or_insert_with(barrier);
        }
    }

    #[inline]
    pub(super) fn length(&self) -> usize {
        self.command.sgl.length() as usize
    }

    /// The in-capsule data that has been spilled, for both commands of a fused pair.
    pub(super) fn all_spilled(&mut self) -> impl Iterator<Item = &mut Spilled> {
        let second = self.coordination.as_mut().and_then(|it| it.second.as_mut());
        let second = second.and_then(|second| second.spilled.as_deref_mut());
        self.spilled.as_deref_mut().into_iter().chain(second)
    }

    /// Whether some of that data has been dropped for want of room.
    #[inline(always)]
    pub(super) fn has_lost_data(&self) -> bool {
        let is_lost =
            |spilled: &Option<Box<Spilled>>| spilled.as_ref().is_some_and(|it| it.data().is_none());
        let second = self.coordination.as_ref().and_then(|it| it.second.as_ref());
        is_lost(&self.spilled) || second.is_some_and(|second| is_lost(&second.spilled))
    }

    /// Whether the host's grant, the ANA state, the reservations and the queue's holds allow the
    /// request, and it has not been aborted.
    #[inline(always)]
    pub(super) fn check_access(
        &self,
        context: &QueueContext,
        channels: &[NamespaceChannel],
    ) -> Result<(), Status> {
        self.task.check_grant(context)?;
        match self.task.access_check() {
            None | Some(AccessCheck { access_type: AccessType::Storage, .. }) => return Ok(()),
            Some(check) => channels[check.namespace.index].check_access(context, check)?,
        }
        self.coordination.as_ref().and_then(|it| it.aborted).map_or(Ok(()), Err)
    }

    /// The sizes of the buffers that the request lacks: for the host's data, for the target's, and
    /// for the data of a fused Write.
    #[inline(always)]
    pub(super) fn missing_buffers(&mut self) -> [usize; 3] {
        let (length, direction) = (self.length(), self.command.direction());
        let (has_input, output_bytes) = match &self.task {
            Task::Nvm(nvm) => (direction == Direction::ToTarget, nvm.output_bytes()),
            Task::Connect | Task::Reservation(_) => (true, 0),
            Task::Authenticate if direction == Direction::ToTarget => (true, 0),
            Task::Authenticate | Task::Admin | Task::Report(_) => {
                (false, if direction == Direction::ToHost { length } else { 0 })
            }
            Task::None | Task::Hold(_) => (false, 0),
        };
        let lacks_input = has_input && self.buffers.input.is_none();
        let lacks_second = self.second().is_some_and(|second| second.data.is_none());
        [usize::from(lacks_input) * length, output_bytes, usize::from(lacks_second) * length]
    }

    #[inline]
    pub(super) fn purpose(&self) -> Purpose {
        let is_small = !matches!(self.task, Task::Nvm(_)) && self.length() <= SMALL_BYTES;
        if is_small { Purpose::Capsule } else { Purpose::Transfer }
    }
}

/// The fields of an SQE by which a person finds it in a trace or in the host's log.
#[cold]
pub(super) fn describe(command: &Command) -> String {
    let (cid, nsid) = (Cid::from(command.id), Nsid::from(command.nsid));
    match command.fabrics_type() {
        Some(kind) => format!("CID {cid} (Fabrics command, FCTYPE {:#04x})", kind.0),
        None => format!("CID {cid} (opcode {:#04x}, NSID {nsid})", command.opcode),
    }
}

#[derive(Default)]
#[repr(u8)]
pub(super) enum Task {
    /// There is nothing to do, or the command has not been parsed.
    #[default]
    None,
    Connect,
    /// Authentication Send or Receive.
    Authenticate,
    Admin,
    Nvm(NvmCommand),
    Reservation(Box<ReservationChange>),
    /// Reservation Report.
    Report(NamespaceRef),
    Hold(NamespaceRef),
}

impl Task {
    #[inline]
    pub(super) fn access_check(&self) -> Option<AccessCheck<'_>> {
        let namespace = match self {
            Self::Nvm(nvm) => return Some(nvm.access_check()),
            Self::Reservation(change) => &change.namespace,
            Self::Report(namespace) => namespace,
            Self::None | Self::Connect | Self::Authenticate | Self::Admin | Self::Hold(_) => {
                return None;
            }
        };
        Some(AccessCheck { namespace, access_type: AccessType::Path, end: 0 })
    }

    /// The namespace whose blocks the command works on.
    #[inline]
    pub(super) fn nvm_namespace(&self) -> Option<&NamespaceRef> {
        let Self::Nvm(nvm) = self else { return None };
        Some(&nvm.namespace)
    }

    /// Checks the command against what its host may do now, which may be less than when it arrived.
    #[inline]
    pub(super) fn check_grant(&self, context: &QueueContext) -> Result<(), Status> {
        if context.is_limited { self.check_limited_grant(context) } else { Ok(()) }
    }

    #[inline(never)]
    fn check_limited_grant(&self, context: &QueueContext) -> Result<(), Status> {
        // A flush of all namespaces changes nothing, and shows nothing.
        let Some(check) = self.access_check().filter(|it| it.access_type != AccessType::Storage)
        else {
            return Ok(());
        };
        context.subsystem.position(check.namespace.nsid()).map_err(Status::permanent)?;
        let is_change = match self {
            Self::Nvm(nvm) => nvm.is_write(),
            task => matches!(task, Self::Reservation(_)),
        };
        if context.read_only && is_change {
            return Err(Status::WRITE_PROTECTED.permanent());
        }
        Ok(())
    }
}

/// How a request depends on other requests: a fused command, locks and drains.
#[derive(Default)]
pub(super) struct Coordination {
    /// The Write that is fused to this Compare.
    pub second: Option<FusedWrite>,
    /// The request's entry in the write lock, or in the flush lock.
    pub guard: Option<RangeLockGuard>,
    pub bulk_guard: Option<RangeLockGuard>,
    pub draining: Option<Draining>,
    pub drains: Vec<Arc<Drain>>,
    /// Keeps later writes to the same bytes behind the request's disk operation.
    pub barrier: Option<RangeLockGuard>,
    /// Why the request must never start: its host was preempted, or its namespace was handed over.
    pub aborted: Option<Status>,
    /// The host has had its CQE, though the disk operation is still running.
    pub is_overdue: bool,
    /// The disk operation has run for so long that its drive counts as stalled.
    pub is_stalled: bool,
}

/// The SQE of a fused Write, and its data if that has arrived.
pub(super) struct FusedWrite {
    pub command: Command,
    /// The data, or an empty buffer for it.
    pub data: Option<Buf>,
    pub is_filled: bool,
    /// In-capsule data that could not keep its buffer.
    pub spilled: Option<Box<Spilled>>,
}

impl FusedWrite {
    pub(super) fn give(&mut self, mut room: Buf) {
        if let Some(copy) = self.spilled.take() {
            room.copy_from_slice(copy.data().expect("a request that lost data is not admitted"));
            self.is_filled = true;
        }
        self.data = Some(room);
    }
}

//! Taking a request through `admission`: what it needs, and what it does once it has that.

use std::rc::Rc;
use std::time::Duration;

use farblock_fabric::io::Io;
use farblock_fabric::{Purpose, Timestamp};
use farblock_nvme::{Direction, Status};

use super::Queue;
use super::request::{Request, Stage};
use super::task::Task;
use super::worker_context::WorkerContext;
use crate::admission::{Admitted, Flow, Needs, PacedCommand, Spilled};

/// Up to this size, the data of a command that moves no blocks does not wait behind I/O for memory.
const SMALL_BYTES: usize = 16 << 10;

/// Once a queue's transfers have stood still for this long, its commands no longer count towards
/// `max_depth`. Otherwise a dead path would use up the depth that its host needs on its other
/// paths.
const STALL_RELEASES_DEPTH: Duration = Duration::from_millis(500);

impl Request {
    fn length(&self) -> usize {
        self.command.sgl.length() as usize
    }

    /// The in-capsule data that has been spilled, for both commands of a fused pair.
    fn all_spilled(&mut self) -> impl Iterator<Item = &mut Spilled> {
        let second = self.coordination.as_mut().and_then(|it| it.second.as_mut());
        let second = second.and_then(|second| second.spilled.as_deref_mut());
        self.spilled.as_deref_mut().into_iter().chain(second)
    }

    /// The sizes of the buffers that the request lacks: for the host's data, for the target's, and
    /// for the data of a fused Write.
    #[inline]
    pub(super) fn missing_buffers(&mut self) -> [usize; 3] {
        let (length, direction) = (self.length(), self.command.direction());
        let (has_input, output_bytes) = match &self.task {
            Task::Connect | Task::Reservation(_) => (true, 0),
            Task::Authenticate if direction == Direction::ToTarget => (true, 0),
            Task::Authenticate | Task::Admin | Task::Report(_) => {
                (false, if direction == Direction::ToHost { length } else { 0 })
            }
            Task::Hold(_) => (false, 0),
            Task::Nvm(nvm) => (direction == Direction::ToTarget, nvm.output_bytes()),
        };
        let lacks_input = has_input && self.buffers.input.is_none();
        let lacks_second = self.second().is_some_and(|second| second.data.is_none());
        [usize::from(lacks_input) * length, output_bytes, usize::from(lacks_second) * length]
    }

    fn purpose(&self) -> Purpose {
        let is_small = !matches!(self.task, Task::Nvm(_)) && self.length() <= SMALL_BYTES;
        if is_small { Purpose::Capsule } else { Purpose::Transfer }
    }
}

impl Queue {
    /// Starts a new request that lacks buffers of these sizes, or makes it wait.
    pub(super) fn admit_or_enqueue(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        tag: u16,
        sizes: [usize; 3],
    ) {
        let flow = self.flow(cx, tag);
        if flow.first().is_some() || !self.try_admit(cx, tag, sizes, &flow) {
            let id = self.id(tag);
            cx.admission.enqueue(
                &self.accounts,
                &flow,
                id,
                self.requests[tag.into()].all_spilled(),
            );
        }
    }

    /// Starts a request whose turn has come. False if it must go on waiting.
    pub(crate) fn admit(&mut self, cx: &mut WorkerContext<impl Io>, tag: u16) -> bool {
        let flow = self.flow(cx, tag);
        let sizes = self.requests[tag.into()].missing_buffers();
        self.try_admit(cx, tag, sizes, &flow)
    }

    fn flow(&self, cx: &mut WorkerContext<impl Io>, tag: u16) -> Rc<Flow> {
        let request = &self.requests[tag.into()];
        let index = request.task.nvm_namespace().map(|namespace| namespace.index);
        cx.admission.flow(&self.accounts, request.purpose(), index)
    }

    fn try_admit(
        &mut self,
        cx: &mut WorkerContext<impl Io>,
        tag: u16,
        sizes: [usize; 3],
        flow: &Flow,
    ) -> bool {
        let has_lost_data =
            self.requests[tag.into()].all_spilled().any(|copy| copy.data().is_none());
        let request = &self.requests[tag.into()];
        let mut needs = Needs { sizes, drive_is_idle: true, has_lost_data, paced: None };
        if let Some(namespace) = request.task.nvm_namespace()
            && let Some(context) = self.state.context()
        {
            let channel = &cx.channels[namespace.index];
            needs.drive_is_idle = channel.running == 0;
            needs.paced = Some(PacedCommand {
                bytes: request.length() as u64,
                host: context.tenant.key,
                caps: [
                    (&context.tenant.rate_limiter, &context.limits),
                    (&namespace.state.rate_limiter, &channel.limits),
                ],
                depth_table: &namespace.state.depth_table,
                max_depth: channel.max_depth.filter(|_| !self.has_stalled(cx.now)),
            });
        }
        let Some(admitted) = cx.admission.admit(&mut cx.io, flow, &needs, cx.now) else {
            return false;
        };
        if has_lost_data {
            self.log_dropped_data(tag);
            self.complete(cx, tag, Status::INTERNAL_PATH_ERROR.into());
        } else {
            self.start_admitted(cx, tag, admitted);
        }
        true
    }

    /// Gives a request its buffers, and gets its data from the spill or from the host.
    #[inline]
    fn start_admitted(&mut self, cx: &mut WorkerContext<impl Io>, tag: u16, admitted: Admitted) {
        let request = &mut self.requests[tag.into()];
        let [input, output, second] = admitted.buffers;
        request.buffers.output = output;
        request.slots = admitted.slots;
        if let Some(buffer) = second {
            request.second().expect("only a fused pair lacks a third buffer").give(buffer);
        }
        match (input, request.spilled.take()) {
            (Some(mut into), Some(copy)) => {
                into.copy_from_slice(copy.data().expect("it has not been dropped"));
                self.fetched(cx, tag, Ok(into));
            }
            (Some(into), None) => {
                (request.stage, request.since) = (Stage::Fetching, cx.now);
                self.connection.fetch(&mut cx.io, tag, &request.command, into);
            }
            (None, _) => self.proceed(cx, tag),
        }
    }

    fn has_stalled(&self, now: Timestamp) -> bool {
        self.stalled_since().is_some_and(|since| now > since + STALL_RELEASES_DEPTH)
    }

    /// See [`STALL_RELEASES_DEPTH`].
    pub(super) fn release_depth_if_stalled(&mut self, now: Timestamp) {
        if self.has_stalled(now) {
            self.requests.iter_mut().for_each(|(_, request)| request.slots = None);
        }
    }
}

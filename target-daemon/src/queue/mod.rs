//! One connection's life: opened, bound by Connect, watched, closed, and gone once its last disk
//! operation is over. `request` follows a command through it.

mod request;

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use farblock_fabric::io::{Incoming, Io};
use farblock_fabric::target::{Arrival, Link};
use farblock_fabric::{Endpoint, LinkError, Moment};
use slab::Slab;

use self::request::{Request, Stage, Task};
use crate::admission::Share;
use crate::commands::Answer;
use crate::commands::admin::Admin;
use crate::commands::connect::Binding;
use crate::context::Context;
use crate::mailbox::Place;

/// How long a host has to connect, to deliver data that it was asked for, or to take any of what
/// is waiting for it.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Queue {
    pub link: Link,
    pub place: Place,
    local: Endpoint,
    peer: Endpoint,
    opened: Moment,
    binding: Option<Binding>,
    /// Its host's, once it is bound.
    share: Rc<Share>,
    admin: Admin,
    /// By tag.
    requests: Slab<Request>,
    /// SQHD.
    head: u16,
    /// When a command should next restart the keep-alive timer.
    feed_at: Moment,
    /// The link's progress at the last check, and since when it has been that.
    stall: Option<(u64, Moment)>,
    phase: Phase,
    /// It is on its worker's list of queues to poll and flush.
    pub listed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Open,
    /// It finishes its requests and ignores new ones, which the host will send again elsewhere.
    Draining,
    Closing,
    Closed,
}

impl Queue {
    pub(crate) fn accept<I: Io>(
        cx: &mut Context<I>,
        incoming: Incoming<I>,
        place: Place,
    ) -> io::Result<Self> {
        Ok(Self {
            local: incoming.local,
            peer: incoming.peer,
            link: Link::accept(&mut cx.io, incoming, place.owner)?,
            place,
            opened: cx.now,
            binding: None,
            share: cx.admission.small.clone(),
            admin: Admin::default(),
            requests: Slab::new(),
            head: 0,
            feed_at: Moment::default(),
            stall: None,
            phase: Phase::Open,
            listed: false,
        })
    }

    fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Draining)
    }

    /// Whether nothing refers to it any more.
    pub(crate) fn is_gone(&self) -> bool {
        self.phase == Phase::Closed && self.requests.is_empty()
    }

    /// Acts on everything that its link has produced.
    pub(crate) fn take(&mut self, cx: &mut Context<impl Io>, arrivals: &mut VecDeque<Arrival>) {
        while let Some(arrival) = arrivals.pop_front() {
            match arrival {
                Arrival::Closed => self.phase = Phase::Closed,
                Arrival::Command(command, data) if self.phase == Phase::Open => {
                    if let Err(error) = self.receive(cx, command, data) {
                        self.fail(cx, &error, arrivals);
                    }
                }
                Arrival::Data(tag, data) if self.is_open() => self.fetched(cx, tag, data),
                Arrival::Failed(error) => self.fail(cx, &error, arrivals),
                Arrival::Command(..) | Arrival::Data(..) => {}
            }
        }
    }

    pub(crate) fn fail(
        &mut self,
        cx: &mut Context<impl Io>,
        error: &LinkError,
        arrivals: &mut VecDeque<Arrival>,
    ) {
        if self.is_open() && !matches!(error, LinkError::Closed) {
            tracing::warn!("closing a connection from {}: {error}", self.peer);
        }
        self.close(cx, arrivals);
    }

    /// Breaks the connection and drops every request that has not reached the disk.
    pub(crate) fn close(&mut self, cx: &mut Context<impl Io>, arrivals: &mut VecDeque<Arrival>) {
        if !self.is_open() {
            return;
        }
        self.phase = Phase::Closing;
        self.requests.retain(|_, request| request.stage == Stage::OnDisk);
        cx.forget(self.place.owner);
        // The gate must know before the host does, which may resend at once.
        if let Some(Binding { subsystem, controller, queue_id, .. }) = &self.binding {
            let writes = self.requests.iter().filter_map(|(tag, request)| match &request.task {
                Task::Media(job) if job.changes_blocks() => {
                    Some((tag as u16, job.extent(subsystem)))
                }
                _ => None,
            });
            subsystem.roster.leave(controller, (*queue_id, self.place), writes, cx.now);
            if *queue_id == 0 && !subsystem.nqn.is_discovery() {
                let (host, name, id) = (&controller.host.nqn, &subsystem.nqn, controller.id);
                tracing::info!("controller {id} of {host} has left {name}");
            }
        }
        self.link.close(&mut cx.io, arrivals);
    }

    pub(crate) fn drain(&mut self) {
        if self.phase == Phase::Open {
            self.phase = Phase::Draining;
        }
    }

    /// Does what depends on the time.
    pub(crate) fn tick(&mut self, cx: &mut Context<impl Io>, arrivals: &mut VecDeque<Arrival>) {
        if !self.is_open() {
            return;
        }
        if let Err(error) = self.check_deadlines(cx) {
            return self.fail(cx, &error, arrivals);
        }
        let busy = self.requests.iter().any(|(_, request)| request.stage != Stage::AwaitingEvent);
        if self.phase == Phase::Draining && !busy && self.stall.is_none() {
            // The admin queue would take its controller's other queues with it.
            let holds_others = self.binding.as_ref().is_some_and(|binding| {
                binding.queue_id == 0 && binding.subsystem.roster.io_queues(&binding.controller) > 0
            });
            if !holds_others {
                return self.close(cx, arrivals);
            }
        }
        let Some(binding) = self.binding.as_ref().filter(|binding| binding.queue_id == 0) else {
            return;
        };
        if binding.controller.expiry() <= cx.now {
            binding.subsystem.roster.sweep(cx.now);
        }
        let waiting = self.event_requests().next();
        if let Some((tag, _)) = waiting
            && let Some(event) = self.admin.take_event(binding)
        {
            self.complete(cx, tag, Answer::success(event.value().into(), None));
        }
    }

    /// Since when its host has done nothing about a transfer that is under way.
    pub(crate) fn stalled_since(&self) -> Option<Moment> {
        self.stall.filter(|_| self.is_open()).map(|(_, since)| since)
    }

    fn check_deadlines(&mut self, cx: &Context<impl Io>) -> Result<(), LinkError> {
        let now = cx.now;
        let overdue = |since: Moment| now > since + PATIENCE;
        self.stall = self
            .link
            .progress(&cx.io)
            .map(|at| self.stall.filter(|stall| stall.0 == at).unwrap_or((at, now)));
        let any_overdue = |stage, extra| {
            self.requests.iter().any(|(_, it)| it.stage == stage && overdue(it.since + extra))
        };
        if self.binding.is_none() && overdue(self.opened) {
            Err(LinkError::Misbehaved("it did not connect to a subsystem in time"))
        } else if any_overdue(Stage::Fetching, Duration::ZERO) {
            Err(LinkError::Misbehaved("it did not deliver a command's data in time"))
        } else if self.stall.is_some_and(|(_, since)| overdue(since)) {
            Err(LinkError::Misbehaved("it stalled in the middle of a transfer"))
        } else if any_overdue(Stage::AwaitingMemory, PATIENCE)
            || any_overdue(Stage::AtGate, PATIENCE)
        {
            Err(io::Error::other("a command has waited a minute behind a stalled drive").into())
        } else {
            Ok(())
        }
    }
}

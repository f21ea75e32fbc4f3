//! One connection's life: opened, bound by Connect and `authentication`, watched, closed, and gone
//! once its last disk operation is over. `request` follows a command through it.

mod admin;
mod authentication;
mod changes;
mod deadlines;
mod disk;
mod fused;
mod grant;
mod request;
mod reserve;
mod sweeps;

use std::collections::VecDeque;
use std::fmt::Display;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use farblock_fabric::io::{Incoming, Io};
use farblock_fabric::target::{Connection, MAX_TRANSFER_BYTES, TargetEvent};
use farblock_fabric::{ConnectionError, Endpoint, Size, Timestamp};
use slab::Slab;

use self::authentication::Trial;
pub(crate) use self::deadlines::DRIVE_PATIENCE;
use self::fused::FirstHalf;
use self::request::{Request, Stage, Task};
use crate::admission::Shares;
use crate::ana::Port;
use crate::aside::Holder;
use crate::census::Seat;
use crate::commands::admin::Admin;
use crate::commands::connect::{Application, Binding, Shape};
use crate::context::Context;
use crate::holds::Holds;
use crate::mailbox::Place;
use crate::usage::Reported;

pub(crate) struct Queue {
    pub link: Connection,
    pub place: Place,
    local: Endpoint,
    port: Arc<Port>,
    peer: Endpoint,
    opened: Timestamp,
    /// From Connect on.
    shape: Option<Shape>,
    /// From Connect until it has proved its host's key.
    application: Option<Box<Application>>,
    /// While it authenticates, for the first time or again.
    trial: Option<Box<Trial>>,
    binding: Option<Binding>,
    /// That of the contents that it goes by.
    version: u64,
    /// Its host, subsystem or listener has been removed.
    is_expelled: bool,
    /// Its address's, until a subsystem lets its host in.
    seat: Seat,
    shares: Rc<Shares>,
    pub aside: Rc<Holder>,
    admin: Admin,
    holds: Holds,
    reported: Reported,
    /// By tag.
    requests: Slab<Request>,
    /// How many of those have been answered, and are still at a drive.
    overdue: usize,
    first_half: Option<Box<FirstHalf>>,
    /// SQHD.
    head: u16,
    /// When a command should next restart the keep-alive timer.
    feed_at: Timestamp,
    /// The link's progress at the last check, and since when it has been that.
    stall: Option<(u64, Timestamp)>,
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
        seat: Seat,
        place: Place,
    ) -> io::Result<Self> {
        Ok(Self {
            local: incoming.local,
            port: cx.contents.port(incoming.local).ok_or(io::ErrorKind::AddrNotAvailable)?,
            peer: incoming.peer,
            link: Connection::accept(&mut cx.io, incoming, place.owner)?,
            place,
            opened: cx.now,
            shape: None,
            application: None,
            trial: None,
            binding: None,
            version: cx.contents.version,
            is_expelled: false,
            shares: cx.admission.shares_of(&seat.party),
            aside: Holder::new(&cx.admission.holders),
            seat,
            overdue: 0,
            first_half: None,
            admin: Admin::default(),
            holds: Holds::default(),
            reported: Reported::default(),
            requests: Slab::new(),
            head: 0,
            feed_at: Timestamp::default(),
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
    pub(crate) fn take(&mut self, cx: &mut Context<impl Io>, arrivals: &mut VecDeque<TargetEvent>) {
        while let Some(arrival) = arrivals.pop_front() {
            self.catch_up(cx, arrivals);
            match arrival {
                TargetEvent::Closed => self.phase = Phase::Closed,
                TargetEvent::Command(command, data) if self.phase == Phase::Open => {
                    if let Err(error) = self.receive(cx, command, data) {
                        self.fail(cx, &error, arrivals);
                    }
                }
                TargetEvent::Data(tag, data) if self.is_open() => self.fetched(cx, tag, data),
                TargetEvent::Failed(error) => self.fail(cx, &error, arrivals),
                TargetEvent::Command(..) | TargetEvent::Data(..) => {}
            }
        }
    }

    pub(crate) fn fail(
        &mut self,
        cx: &mut Context<impl Io>,
        error: &ConnectionError,
        arrivals: &mut VecDeque<TargetEvent>,
    ) {
        let has_left = matches!(error, ConnectionError::Closed);
        if self.is_open() && !self.log_abandoned_trial(has_left) && !has_left {
            self.log_drop(error);
        }
        self.close(cx, arrivals);
    }

    fn log_drop(&self, reason: &dyn Display) {
        let peer = self.peer;
        let Some(Binding { subsystem, controller, queue_id: queue, .. }) = &self.binding else {
            return tracing::warn!(%peer, %reason, "closing a connection from {peer}: {reason}");
        };
        let (host, subsystem, controller) = (&controller.host.nqn, &subsystem.nqn, controller.id);
        tracing::warn!(
            %host, %peer, %subsystem, controller, queue, %reason,
            "closing a connection from {peer} ({host}, queue {queue} of controller {controller}): \
             {reason}"
        );
    }

    #[cold]
    fn log_long_transfer(&self, bytes: u32) {
        let (Some((subsystem, controller)), peer) = (self.association(), self.peer) else { return };
        let (host, most) = (&controller.host.nqn, Size(MAX_TRANSFER_BYTES as u64));
        tracing::warn!(
            %host, %peer, %subsystem,
            "{host} at {peer} has sent a command for {bytes} bytes, and the limit is {most}"
        );
    }

    #[cold]
    fn log_dropped_data(&self) {
        let (Some((subsystem, controller)), peer) = (self.association(), self.peer) else { return };
        let host = &controller.host.nqn;
        tracing::warn!(
            %host, %peer, %subsystem,
            "{host} at {peer} must send a command again, because there was no room for its data \
             while it waited. Raise buffer_memory, or lower the host's queue size"
        );
    }

    /// Breaks the connection and drops every request that has not reached the disk.
    pub(crate) fn close(
        &mut self,
        cx: &mut Context<impl Io>,
        arrivals: &mut VecDeque<TargetEvent>,
    ) {
        if !self.is_open() {
            return;
        }
        self.phase = Phase::Closing;
        self.requests.retain(|_, request| request.stage == Stage::OnDisk);
        (self.first_half, self.trial) = (None, None);
        self.application.take().inspect(|it| it.withdraw(cx.now));
        cx.forget(|id| id.owner == self.place.owner);
        // The gate must know before the host does, which may resend at once.
        if let Some(Binding { subsystem, controller, queue_id, .. }) = &self.binding {
            let writes = self.requests.iter().filter_map(|(tag, request)| match &request.task {
                Task::Media(job) if job.changes_blocks() => Some((tag as u16, job.extent())),
                _ => None,
            });
            subsystem.roster.leave(controller, (*queue_id, self.place), writes, cx.now);
            if *queue_id == 0 && !subsystem.nqn.is_discovery() {
                let (host, subsystem, controller) =
                    (&controller.host.nqn, &subsystem.nqn, controller.id);
                tracing::info!(%host, %subsystem, controller, "controller {controller} of {host} has left {subsystem}");
            }
        }
        self.link.close(&mut cx.io, arrivals);
    }

    pub(crate) fn drain(&mut self) {
        if self.phase == Phase::Open {
            self.phase = Phase::Draining;
        }
    }
}

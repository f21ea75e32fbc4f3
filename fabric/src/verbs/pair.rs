//! One connection, and the queues that it is given once its device is known.

use std::collections::VecDeque;
use std::io;

use super::cm::Id;
use super::device::{Device, Scope};
use super::inbox::Inbox;
use super::objects::explain;
use super::sends::SendQueue;
use super::sys;
use crate::io::{Capsule, ConnId, ConnectionEvent, Event, QpEvent};
use crate::{ConnectionError, Role};

/// The most entries in a send queue, which is most of a connection's memory. Requests beyond them
/// wait their turn. One is left unused, since a device that needs a spare would double the queue.
const SEND_ENTRIES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Connecting,
    Established,
    /// It has failed or been disconnected, and its owner hears nothing more until it is gone.
    Broken,
}

pub(super) struct Pair {
    // The ID comes first: dropping it stops the device from using the memory below.
    pub id: Id,
    pub queues: Option<Queues>,
    /// Kept here too, because its queue pair can be there without its queues.
    scope: Option<Scope>,
    pub owner: ConnId,
    pub state: State,
    pub depth: u16,
    /// What a host will connect with.
    pub private_data: Vec<u8>,
    /// How many RDMA READs at once a target will issue.
    pub reads: u8,
    /// It is on the list of pairs that have something to post.
    pub listed: bool,
}

pub(super) struct Queues {
    pub device: usize,
    pub number: u32,
    /// Its completion queue, and how many entries of that it has reserved.
    pub reservation: (usize, usize),
    pub sends: SendQueue,
    /// `None` if it shares the device's.
    pub inbox: Option<Inbox>,
}

impl Pair {
    pub(super) fn new(id: Id, owner: ConnId, depth: u16, private_data: &[u8], reads: u8) -> Self {
        let (state, private_data) = (State::Connecting, private_data.into());
        Self {
            id,
            queues: None,
            scope: None,
            owner,
            state,
            depth,
            private_data,
            reads,
            listed: false,
        }
    }

    pub(super) fn event(&self, event: QpEvent) -> Event {
        Event::Connection(self.owner, ConnectionEvent::QueuePair(event))
    }

    pub(super) fn fail(&mut self, error: impl Into<ConnectionError>, events: &mut VecDeque<Event>) {
        if self.state != State::Broken {
            self.state = State::Broken;
            events.push_back(self.event(QpEvent::Failed(error.into())));
        }
    }

    /// Destroys its queue pair. Only then may its queues, and the buffers in them, go.
    pub(super) fn stop(self) -> (Id, Option<Queues>) {
        self.id.destroy_pair();
        (self.id, self.queues)
    }

    /// Gives it queues on `device`, which then stays open until this pair is destroyed. `place`
    /// is where the reactor keeps it.
    pub(super) fn equip(
        &mut self,
        place: usize,
        (device_place, device): (usize, &mut Device),
        role: Role,
    ) -> io::Result<()> {
        let (depth, most) = (usize::from(self.depth), device.limits.max_qp_wr as usize);
        let receives = if device.shared.is_some() { 0 } else { depth };
        if receives > most {
            return Err(io::Error::other(format!("the RDMA device allows a depth of only {most}")));
        }
        let sends = 1 << (2 * depth).next_power_of_two().min(SEND_ENTRIES).min(most).ilog2();
        let queue = device.queue_with_room(sends + receives)?;
        let scope = self.scope.insert(device.scope()?).clone();
        let completions = device.queues[queue].raw();
        let create = |max_inline_data| {
            let mut attributes = sys::ibv_qp_init_attr {
                send_cq: completions,
                recv_cq: completions,
                qp_type: sys::IBV_QPT_RC,
                cap: sys::ibv_qp_cap {
                    max_send_wr: sends as u32 - 1,
                    max_recv_wr: receives as u32,
                    max_send_sge: 2,
                    max_recv_sge: if receives > 0 { 2 } else { 0 },
                    max_inline_data,
                },
                ..Default::default()
            };
            if let Some(shared) = &device.shared {
                attributes.srq = shared.queue();
            }
            // SAFETY: this pair keeps the domain, and a device is closed only when no pair is bound
            // to it.
            let raw = unsafe { self.id.create_pair(&scope.domain, &mut attributes) }?;
            io::Result::Ok((raw, attributes.cap.max_inline_data as usize))
        };
        // No device says how much it can send inline, and some can't at all.
        let (raw, inline_bytes) =
            create(Capsule::MAX_BYTES as u32).or_else(|_| create(0)).map_err(explain)?;
        let (context, takes_data) = (device.context, role == Role::Target);
        // SAFETY: the queue pair has just been made. Both dropping this pair and `stop` destroy it
        // before its queues go, and after `stop` those are only cancelled.
        let (number, inbox, sends_queue) = unsafe {
            (
                raw.as_ref().qp_num,
                (receives > 0)
                    .then(|| Inbox::of_pair(context, &scope, (raw, place), receives, takes_data))
                    .transpose()?,
                SendQueue::new(scope, (raw, place), sends, inline_bytes, self.reads)?,
            )
        };
        let reservation = (queue, sends + receives);
        self.queues =
            Some(Queues { device: device_place, number, reservation, inbox, sends: sends_queue });
        device.queues[queue].room -= sends + receives;
        device.pairs.insert(number, place);
        device.depth += depth;
        if let Some(inbox) = &mut device.shared {
            inbox.activate(device.depth);
        }
        Ok(())
    }
}

//! One connection, and the queues that it is given once its device is known.

use std::collections::VecDeque;
use std::io;

use super::cm::CmId;
use super::device::{Device, QpDomain};
use super::objects::explain;
use super::recv_queue::RecvQueue;
use super::send_queue::SendQueue;
use super::{WrId, sys};
use crate::transport::io::{Capsule, ConnId, ConnectionEvent, Event, QpEvent};
use crate::{ConnectionError, Role};

/// The most entries in a send queue, which is most of a connection's memory. Requests beyond them
/// wait their turn. One is left unused, since a device that needs a spare would double the queue.
const SEND_ENTRIES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Connecting,
    Established,
    /// It has failed or been disconnected, and raises no more events until it is destroyed.
    Broken,
}

pub(super) struct QueuePair {
    // The ID comes first: dropping it stops the device from using the memory below.
    pub id: CmId,
    pub queues: Option<Queues>,
    /// Set before the queue pair is made, so that the domain outlives it even if `queues` fails.
    pub qp_domain: Option<QpDomain>,
    pub conn: ConnId,
    pub state: State,
    pub depth: u16,
    /// The private data of a host's connect request.
    pub private_data: Vec<u8>,
    /// How many RDMA READs at once a target will issue.
    pub reads: u8,
    /// It is on the list of pairs that have something to post.
    pub pending: bool,
}

pub(super) struct Queues {
    role: Role,
    pub device: usize,
    pub number: u32,
    /// Its completion queue, and how many entries of that it has reserved.
    pub reservation: (usize, usize),
    pub sends: SendQueue,
    /// `None` if it uses the device's SRQ.
    pub recv_queue: Option<RecvQueue>,
}

impl QueuePair {
    pub(super) fn new(id: CmId, conn: ConnId, depth: u16, private_data: &[u8], reads: u8) -> Self {
        let (state, private_data) = (State::Connecting, private_data.into());
        Self {
            id,
            queues: None,
            qp_domain: None,
            conn,
            state,
            depth,
            private_data,
            reads,
            pending: false,
        }
    }

    pub(super) fn event(&self, event: QpEvent) -> Event {
        Event::Connection(self.conn, ConnectionEvent::QueuePair(event))
    }

    #[cold]
    pub(super) fn fail(&mut self, error: impl Into<ConnectionError>, events: &mut VecDeque<Event>) {
        if self.state != State::Broken {
            self.state = State::Broken;
            events.push_back(self.event(QpEvent::Failed(error.into())));
        }
    }

    /// Handles a work request that has succeeded. True if the pair now has more to post.
    #[inline(always)]
    pub(super) fn completed(
        &mut self,
        id: WrId,
        bytes: usize,
        srq: Option<&mut RecvQueue>,
        events: &mut VecDeque<Event>,
    ) -> bool {
        let (conn, Some(queues)) = (self.conn, &mut self.queues) else { return false };
        let mut emit =
            |event| events.push_back(Event::Connection(conn, ConnectionEvent::QueuePair(event)));
        match id {
            WrId::Send { is_read, sequence, .. } => {
                let done = |tag, buffer| emit(QpEvent::Done(tag, buffer));
                queues.sends.retire(is_read, sequence, done);
                queues.sends.backlog() > 0
            }
            WrId::Receive { slot, .. } | WrId::SharedReceive { slot } => {
                if self.state == State::Connecting && queues.role == Role::Target {
                    self.id.notify_established();
                    self.state = State::Established;
                }
                let recv_queue = queues.recv_queue.as_mut().or(srq).expect("a pair has receives");
                let (capsule, data) = recv_queue.take(slot, bytes);
                emit(QpEvent::Received(capsule, data));
                queues.recv_queue.is_some()
            }
        }
    }

    /// Destroys its queue pair. Only then may its queues, and the buffers in them, go.
    pub(super) fn stop(self) -> (CmId, Option<Queues>) {
        self.id.destroy_qp();
        (self.id, self.queues)
    }

    /// Gives it queues on `device`, which then stays open until this pair is destroyed. `qp_index`
    /// is where the reactor keeps it.
    pub(super) fn create_queues(
        &mut self,
        qp_index: usize,
        (device_index, device): (usize, &mut Device),
        role: Role,
    ) -> io::Result<()> {
        let (depth, max_wr) = (usize::from(self.depth), device.limits.max_qp_wr as usize);
        let receives = if device.srq.is_some() { 0 } else { depth };
        if receives > max_wr {
            let text = format!("the RDMA device allows a depth of only {max_wr}");
            return Err(io::Error::other(text));
        }
        let entries = 1 << (2 * depth).next_power_of_two().min(SEND_ENTRIES).min(max_wr).ilog2();
        let queue = device.queue_with_room(entries + receives)?;
        let qp_domain = self.qp_domain.insert(device.qp_domain()?).clone();
        let completions = device.queues[queue].raw();
        let create = |max_inline_data| {
            let mut attributes = sys::ibv_qp_init_attr {
                send_cq: completions,
                recv_cq: completions,
                qp_type: sys::IBV_QPT_RC,
                cap: sys::ibv_qp_cap {
                    max_send_wr: entries as u32 - 1,
                    max_recv_wr: receives as u32,
                    max_send_sge: 2,
                    max_recv_sge: if receives > 0 { 2 } else { 0 },
                    max_inline_data,
                },
                ..Default::default()
            };
            if let Some(srq) = &device.srq {
                attributes.srq = srq.queue();
            }
            // SAFETY: this pair keeps the domain, and a device is closed only when no pair is bound
            // to it.
            let raw = unsafe { self.id.create_qp(&qp_domain.domain, &mut attributes) }?;
            io::Result::Ok((raw, attributes.cap.max_inline_data as usize))
        };
        // No device says how much it can send inline, and some can't at all.
        let (raw, inline_bytes) =
            create(Capsule::MAX_BYTES as u32).or_else(|_| create(0)).map_err(explain)?;
        let (qp, takes_data) = ((raw, qp_index), role == Role::Target);
        // SAFETY: the queue pair has just been made. Both dropping this pair and `stop` destroy it
        // before its queues go, and after `stop` those are only cancelled.
        let (number, recv_queue, sends) = unsafe {
            let own = || RecvQueue::of_qp(&qp_domain, qp, receives, takes_data);
            let recv_queue = (receives > 0).then(own).transpose()?;
            let sends =
                SendQueue::new((qp_domain, device), qp, entries as u16, inline_bytes, self.reads)?;
            (raw.as_ref().qp_num, recv_queue, sends)
        };
        let reservation = (queue, entries + receives);
        self.queues =
            Some(Queues { role, device: device_index, number, reservation, recv_queue, sends });
        device.queues[queue].room -= entries + receives;
        device.pairs.insert(number, qp_index);
        device.depth += depth;
        if let Some(recv_queue) = &mut device.srq {
            recv_queue.activate(device.depth);
        }
        Ok(())
    }
}

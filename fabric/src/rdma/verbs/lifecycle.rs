//! Making and destroying connections.
//!
//! Teardown goes: disconnect, which stops the queue pair; destroy it, after which the device uses
//! none of its memory; empty its completion queue; and only then let its buffers go. That waits for
//! no event that some device might never raise.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use farblock_nvme::rdma::{Reject, Rejection};
use zerocopy::{FromBytes, IntoBytes};

use super::cm::{CmEvent, CmId, EventChannel, no_device};
use super::device::Device;
use super::queue_pair::{QueuePair, State};
use super::{ConnectRequest, POLL_BATCH, Rdma, sys};
use crate::system::ring::{Cqe, Ring, Source, UserData};
use crate::transport::io::{ConnId, ConnectionEvent, Event, QpEvent, QpId};
use crate::{ConnectionError, Pool, Role, Timestamp, memlock};

/// How long a stopped pair has to report the shared receives that it took. Destroying it sooner
/// can discard those completions, and the receives would never be posted again.
const LINGER: Duration = Duration::from_millis(20);

impl Rdma {
    fn cm_channel(&mut self, ring: &mut Ring) -> io::Result<Arc<EventChannel>> {
        if let Some(channel) = &self.cm_channel {
            return Ok(channel.clone());
        }
        let channel = EventChannel::new()?;
        ring.watch(channel.fd(), libc::POLLIN, UserData(Source::ConnectionManager, 0));
        Ok(self.cm_channel.insert(channel).clone())
    }

    pub(crate) fn connect(
        &mut self,
        to: SocketAddr,
        depth: u16,
        private_data: &[u8],
        conn: ConnId,
        ring: &mut Ring,
    ) -> io::Result<QpId> {
        let id = CmId::new(&self.cm_channel(ring)?, self.pairs.vacant_key())?;
        id.resolve_address(to).map_err(unroutable)?;
        let pair = QueuePair::new(id, conn, depth, private_data, 0);
        Ok(QpId(self.pairs.insert(pair)))
    }

    /// Moves a connect request to this reactor and gives it queues, or rejects it. Its receives
    /// must be posted before it is accepted.
    pub(crate) fn adopt(
        &mut self,
        ConnectRequest { id, reads }: ConnectRequest,
        depth: u16,
        conn: ConnId,
        ring: &mut Ring,
        pool: &Pool,
    ) -> io::Result<QpId> {
        if reads == 0 {
            id.reject(Reject::from(Rejection::READ_DEPTH).as_bytes());
            return Err(io::Error::other(Rejection::READ_DEPTH.to_string()));
        }
        let qp_index = self.pairs.insert(QueuePair::new(id, conn, depth, &[], reads));
        let adopted = self.cm_channel(ring).and_then(|cm_channel| {
            self.pairs[qp_index].id.migrate(&cm_channel, qp_index)?;
            self.create_queues(qp_index, ring, pool)
        });
        if adopted.is_err() {
            let (id, _) = self.pairs.remove(qp_index).stop();
            id.reject(Reject::from(Rejection::NO_RESOURCES).as_bytes());
            self.close_unused_devices(id, ring);
        }
        adopted.map(|()| QpId(qp_index))
    }

    pub(crate) fn accept(
        &mut self,
        QpId(qp_index): QpId,
        private_data: &[u8],
        events: &mut VecDeque<Event>,
    ) {
        let pair = &mut self.pairs[qp_index];
        let recv_queue = pair.queues.as_ref().and_then(|queues| queues.recv_queue.as_ref());
        if recv_queue.is_some_and(|recv_queue| !recv_queue.is_full()) {
            pair.id.reject(Reject::from(Rejection::NO_RESOURCES).as_bytes());
            let remedy =
                if memlock::limit().is_some() { "the memlock limit" } else { "buffer_memory" };
            let text = format!("no buffers are left for its receives. Raise {remedy}");
            pair.fail(io::Error::other(text), events);
        } else if let Err(error) = pair.id.accept(private_data, pair.reads) {
            pair.fail(error, events);
        }
    }

    /// Gives a pair queues on the device that its ID is bound to, opening that if need be.
    fn create_queues(&mut self, qp_index: usize, ring: &mut Ring, pool: &Pool) -> io::Result<()> {
        let pair = &mut self.pairs[qp_index];
        let context = pair.id.context().ok_or_else(|| no_device("carries this connection"))?;
        let device = match self.devices.iter().find(|(_, device)| device.context == context) {
            Some((device, _)) => device,
            None => {
                // A later device gets fewer shared receives, since the first keeps those that it
                // has.
                let sharers = if self.devices.is_empty() { 1 } else { 8 * self.devices.len() };
                self.devices_opened += 1;
                let device = Device::open(context, self.role, self.devices_opened, pool, sharers)?;
                let user_data = UserData(Source::CompletionChannel, device.serial);
                ring.watch(device.channel.fd(), libc::POLLIN, user_data);
                // The kernel must have the descriptor before it can be closed and reused.
                ring.submit();
                self.devices.insert(device)
            }
        };
        pair.reads = pair.reads.min(at_most_255(self.devices[device].limits.max_qp_init_rd_atom));
        pair.create_queues(qp_index, (device, &mut self.devices[device]), self.role)?;
        self.mark_pending(qp_index);
        Ok(())
    }

    pub(crate) fn cm_channel_ready(
        &mut self,
        cqe: Cqe,
        ring: &mut Ring,
        pool: &mut Pool,
        events: &mut VecDeque<Event>,
    ) {
        let Some(cm_channel) = self.cm_channel.clone() else { return };
        loop {
            match cm_channel.next() {
                Ok(event) => {
                    let qp_index = event.context_id;
                    if self.pairs.get(qp_index).is_some_and(|pair| pair.state != State::Broken)
                        && let Err(error) = self.advance(&event, ring, pool, events)
                    {
                        self.pairs[qp_index].fail(error, events);
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) => break,
            }
        }
        if !cqe.more {
            ring.watch(cm_channel.fd(), libc::POLLIN, cqe.user_data);
        }
    }

    fn advance(
        &mut self,
        event: &CmEvent,
        ring: &mut Ring,
        pool: &mut Pool,
        events: &mut VecDeque<Event>,
    ) -> Result<(), ConnectionError> {
        let qp_index = event.context_id;
        let cause = || io::Error::from_raw_os_error(event.status.saturating_abs());
        match event.kind {
            sys::RDMA_CM_EVENT_ADDR_RESOLVED => {
                self.pairs[qp_index].id.resolve_route().map_err(unroutable)?;
            }
            sys::RDMA_CM_EVENT_ROUTE_RESOLVED => {
                self.create_queues(qp_index, ring, pool)?;
                self.refill(pool, events);
                let pair = &self.pairs[qp_index];
                let device = pair.queues.as_ref().map(|queues| &self.devices[queues.device]);
                let reads = device.map_or(0, |device| at_most_255(device.limits.max_qp_rd_atom));
                pair.id.connect(&pair.private_data, reads)?;
            }
            sys::RDMA_CM_EVENT_ESTABLISHED => {
                let pair = &mut self.pairs[qp_index];
                pair.state = State::Established;
                if self.role == Role::Host {
                    events.push_back(pair.event(QpEvent::Established));
                }
            }
            sys::RDMA_CM_EVENT_REJECTED => {
                return Err(match Reject::read_from_prefix(&event.private_data) {
                    Ok((reject, _)) if reject.reason.0 != 0 => {
                        ConnectionError::Rejected(reject.reason)
                    }
                    _ if self.role == Role::Host => ConnectionError::Refused,
                    _ => ConnectionError::Closed,
                });
            }
            sys::RDMA_CM_EVENT_ADDR_ERROR | sys::RDMA_CM_EVENT_ROUTE_ERROR => {
                return Err(unroutable(cause()).into());
            }
            sys::RDMA_CM_EVENT_UNREACHABLE | sys::RDMA_CM_EVENT_CONNECT_ERROR => {
                let text = format!("the RDMA connection could not be set up: {}", cause());
                return Err(io::Error::other(text).into());
            }
            sys::RDMA_CM_EVENT_DEVICE_REMOVAL | sys::RDMA_CM_EVENT_ADDR_CHANGE => {
                return Err(io::Error::other("the RDMA device or its address has gone").into());
            }
            _ => return Err(ConnectionError::Closed),
        }
        Ok(())
    }

    pub(crate) fn disconnect(&mut self, QpId(qp_index): QpId) {
        let pair = &mut self.pairs[qp_index];
        pair.state = State::Broken;
        pair.id.disconnect();
        let shares = pair.queues.as_ref().is_some_and(|queues| queues.recv_queue.is_none());
        let due = if shares { Timestamp::now() + LINGER } else { Timestamp::default() };
        self.closing.push((due, qp_index));
    }

    /// When [`Rdma::destroy_closed`] next has something to do.
    pub(crate) fn deadline(&self) -> Timestamp {
        self.closing.iter().map(|&(due, _)| due).min().unwrap_or(Timestamp::NEVER)
    }

    /// Destroys the disconnected pairs that have lingered long enough.
    #[inline]
    pub(crate) fn destroy_closed(&mut self, ring: &mut Ring, events: &mut VecDeque<Event>) {
        while let Some(due) = self.closing.iter().position(|&(due, _)| due <= Timestamp::now()) {
            let (_, qp_index) = self.closing.swap_remove(due);
            let id = self.destroy(qp_index, events);
            self.close_unused_devices(id, ring);
        }
    }

    fn destroy(&mut self, qp_index: usize, events: &mut VecDeque<Event>) -> CmId {
        if let Some(queues) = &self.pairs[qp_index].queues {
            self.drain(queues.device, queues.reservation.0, events);
        }
        let QueuePair { conn, depth, .. } = self.pairs[qp_index];
        let (id, queues) = self.pairs.remove(qp_index).stop();
        self.pending.retain(|&pending| pending != qp_index);
        let emit = |event| Event::Connection(conn, ConnectionEvent::QueuePair(event));
        if let Some(queues) = queues {
            let (device, (queue, entries)) = (&mut self.devices[queues.device], queues.reservation);
            device.pairs.remove(&queues.number);
            device.depth -= usize::from(depth);
            device.queues[queue].room += entries;
            // No completion of this pair may be left for the next that gets its index or number.
            self.drain(queues.device, queue, events);
            let cancelled = queues.sends.cancel();
            events.extend(cancelled.map(|(tag, buffer)| emit(QpEvent::Cancelled(tag, buffer))));
        }
        events.push_back(emit(QpEvent::Closed));
        id
    }

    /// Empties a completion queue. That ends, because nothing is posted meanwhile.
    fn drain(&mut self, device: usize, queue: usize, events: &mut VecDeque<Event>) {
        while self.poll_queue(device, queue, POLL_BATCH, events) == POLL_BATCH {}
    }

    /// `last` goes after the devices, since the library may close one when its last ID goes.
    fn close_unused_devices(&mut self, last: CmId, ring: &mut Ring) {
        let pairs = &self.pairs;
        self.devices.retain(|_, device| {
            let used = !device.pairs.is_empty()
                || pairs.iter().any(|(_, pair)| pair.id.context() == Some(device.context));
            if !used {
                ring.unwatch(UserData(Source::CompletionChannel, device.serial));
            }
            used
        });
        drop(last);
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        // As in `close_unused_devices`, the IDs must outlive the devices.
        let mut ids = Vec::new();
        for pair in self.pairs.drain() {
            pair.id.disconnect();
            ids.push(pair.stop().0);
        }
        self.devices.clear();
    }
}

fn at_most_255(limit: i32) -> u8 {
    limit.clamp(1, 255) as u8
}

fn unroutable(error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::ENODEV | libc::EADDRNOTAVAIL) => no_device("has a route to that address"),
        _ => io::Error::other(format!(
            "the address cannot be reached over RDMA: {error}. Check that `ping` reaches it through \
             an interface that `rdma link` lists"
        )),
    }
}

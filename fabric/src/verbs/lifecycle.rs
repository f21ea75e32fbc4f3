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

use super::cm::{Channel, Id, Notice, no_device};
use super::device::Device;
use super::pair::{Pair, State};
use super::{ConnectRequest, POLL_BATCH, Rdma, sys};
use crate::io::{ConnId, ConnectionEvent, Event, QpEvent, QpId};
use crate::reactor::ring::{Label, Reaped, Ring, Source};
use crate::{ConnectionError, Pool, Role, Timestamp, memlock};

/// How long a stopped pair has to report the shared receives that it took. Destroying it sooner
/// can discard those completions, and the receives would never be posted again.
const LINGER: Duration = Duration::from_millis(20);

impl Rdma {
    fn manager(&mut self, ring: &mut Ring) -> io::Result<Arc<Channel>> {
        if let Some(channel) = &self.manager {
            return Ok(channel.clone());
        }
        let channel = Channel::new()?;
        ring.watch(channel.fd(), libc::POLLIN, Label(Source::ConnectionManager, 0));
        Ok(self.manager.insert(channel).clone())
    }

    pub(crate) fn connect(
        &mut self,
        to: SocketAddr,
        depth: u16,
        private_data: &[u8],
        owner: ConnId,
        ring: &mut Ring,
    ) -> io::Result<QpId> {
        let id = Id::new(&self.manager(ring)?, self.pairs.vacant_key())?;
        id.resolve_address(to).map_err(unroutable)?;
        let pair = Pair::new(id, owner, depth, private_data, 0);
        Ok(QpId(self.pairs.insert(pair)))
    }

    /// Makes a request this reactor's and gives it queues, or rejects it. Its receives must be
    /// posted before it is accepted.
    pub(crate) fn adopt(
        &mut self,
        ConnectRequest { id, reads }: ConnectRequest,
        depth: u16,
        owner: ConnId,
        ring: &mut Ring,
        pool: &Pool,
    ) -> io::Result<QpId> {
        if reads == 0 {
            id.reject(Reject::from(Rejection::READ_DEPTH).as_bytes());
            return Err(io::Error::other(Rejection::READ_DEPTH.to_string()));
        }
        let place = self.pairs.insert(Pair::new(id, owner, depth, &[], reads));
        let adopted = self.manager(ring).and_then(|manager| {
            self.pairs[place].id.migrate(&manager, place)?;
            self.equip(place, ring, pool)
        });
        if adopted.is_err() {
            let (id, _) = self.pairs.remove(place).stop();
            id.reject(Reject::from(Rejection::NO_RESOURCES).as_bytes());
            self.close_unused_devices(id, ring);
        }
        adopted.map(|()| QpId(place))
    }

    pub(crate) fn accept(
        &mut self,
        QpId(place): QpId,
        private_data: &[u8],
        events: &mut VecDeque<Event>,
    ) {
        let pair = &mut self.pairs[place];
        let inbox = pair.queues.as_ref().and_then(|queues| queues.inbox.as_ref());
        if inbox.is_some_and(|inbox| !inbox.is_full()) {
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
    fn equip(&mut self, place: usize, ring: &mut Ring, pool: &Pool) -> io::Result<()> {
        let pair = &mut self.pairs[place];
        let context = pair.id.context().ok_or_else(|| no_device("carries this connection"))?;
        let device = match self.devices.iter().find(|(_, device)| device.context == context) {
            Some((device, _)) => device,
            None => {
                // A later device makes do with less, since the first keeps what it has.
                let sharers = if self.devices.is_empty() { 1 } else { 8 * self.devices.len() };
                self.devices_opened += 1;
                let kind = (context, self.all_are_iwarp || context.is_iwarp());
                let device = Device::open(kind, self.role, self.devices_opened, pool, sharers)?;
                let label = Label(Source::CompletionChannel, device.serial);
                ring.watch(device.channel.fd(), libc::POLLIN, label);
                // The kernel must have the descriptor before it can be closed and reused.
                ring.submit();
                self.devices.insert(device)
            }
        };
        pair.reads = pair.reads.min(at_most_255(self.devices[device].limits.max_qp_init_rd_atom));
        pair.equip(place, (device, &mut self.devices[device]), self.role)?;
        self.list(place);
        Ok(())
    }

    /// The connection manager's channel is readable.
    pub(crate) fn manager_ready(
        &mut self,
        reaped: Reaped,
        ring: &mut Ring,
        pool: &mut Pool,
        events: &mut VecDeque<Event>,
    ) {
        let Some(manager) = self.manager.clone() else { return };
        loop {
            match manager.next() {
                Ok(notice) => {
                    let place = notice.mark;
                    if self.pairs.get(place).is_some_and(|pair| pair.state != State::Broken)
                        && let Err(error) = self.advance(&notice, ring, pool, events)
                    {
                        self.pairs[place].fail(error, events);
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) => break,
            }
        }
        if !reaped.more {
            ring.watch(manager.fd(), libc::POLLIN, reaped.label);
        }
    }

    fn advance(
        &mut self,
        notice: &Notice,
        ring: &mut Ring,
        pool: &mut Pool,
        events: &mut VecDeque<Event>,
    ) -> Result<(), ConnectionError> {
        let place = notice.mark;
        let cause = || io::Error::from_raw_os_error(notice.status.saturating_abs());
        match notice.kind {
            sys::RDMA_CM_EVENT_ADDR_RESOLVED => {
                self.pairs[place].id.resolve_route().map_err(unroutable)?;
            }
            sys::RDMA_CM_EVENT_ROUTE_RESOLVED => {
                self.equip(place, ring, pool)?;
                self.refill(pool, events);
                let pair = &self.pairs[place];
                let device = pair.queues.as_ref().map(|queues| &self.devices[queues.device]);
                let reads = device.map_or(0, |device| at_most_255(device.limits.max_qp_rd_atom));
                pair.id.connect(&pair.private_data, reads)?;
            }
            sys::RDMA_CM_EVENT_ESTABLISHED => {
                let pair = &mut self.pairs[place];
                pair.state = State::Established;
                if self.role == Role::Host {
                    events.push_back(pair.event(QpEvent::Established));
                }
            }
            sys::RDMA_CM_EVENT_REJECTED => {
                return Err(match Reject::read_from_prefix(&notice.private_data) {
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

    pub(crate) fn disconnect(&mut self, QpId(place): QpId) {
        let pair = &mut self.pairs[place];
        pair.state = State::Broken;
        pair.id.disconnect();
        let shares = pair.queues.as_ref().is_some_and(|queues| queues.inbox.is_none());
        self.closing
            .push((if shares { Timestamp::now() + LINGER } else { Timestamp::default() }, place));
    }

    /// When [`Rdma::settle`] next has something to do.
    pub(crate) fn deadline(&self) -> Timestamp {
        self.closing.iter().map(|&(due, _)| due).min().unwrap_or(Timestamp::NEVER)
    }

    /// Destroys the disconnected pairs whose time has come.
    pub(crate) fn settle(&mut self, ring: &mut Ring, events: &mut VecDeque<Event>) {
        while let Some(due) = self.closing.iter().position(|&(due, _)| due <= Timestamp::now()) {
            let (_, place) = self.closing.swap_remove(due);
            let id = self.destroy(place, events);
            self.close_unused_devices(id, ring);
        }
    }

    fn destroy(&mut self, place: usize, events: &mut VecDeque<Event>) -> Id {
        if let Some(queues) = &self.pairs[place].queues {
            self.drain(queues.device, queues.reservation.0, events);
        }
        let Pair { owner, depth, .. } = self.pairs[place];
        let (id, queues) = self.pairs.remove(place).stop();
        self.listed.retain(|&listed| listed != place);
        let tell = |event| Event::Connection(owner, ConnectionEvent::QueuePair(event));
        if let Some(queues) = queues {
            let (device, (queue, entries)) = (&mut self.devices[queues.device], queues.reservation);
            device.pairs.remove(&queues.number);
            device.depth -= usize::from(depth);
            device.queues[queue].room += entries;
            // No completion of this pair may be left for the next that takes its place or number.
            self.drain(queues.device, queue, events);
            let cancelled = queues.sends.cancel();
            events.extend(cancelled.map(|(tag, buffer)| tell(QpEvent::Cancelled(tag, buffer))));
        }
        events.push_back(tell(QpEvent::Closed));
        id
    }

    /// Empties a completion queue. That ends, because nothing is posted meanwhile.
    fn drain(&mut self, device: usize, queue: usize, events: &mut VecDeque<Event>) {
        while self.poll_queue(device, queue, events) == POLL_BATCH {}
    }

    /// `last` goes after the devices, since the library may close one when its last ID goes.
    fn close_unused_devices(&mut self, last: Id, ring: &mut Ring) {
        let pairs = &self.pairs;
        self.devices.retain(|_, device| {
            let used = !device.pairs.is_empty()
                || pairs.iter().any(|(_, pair)| pair.id.context() == Some(device.context));
            if !used {
                ring.unwatch(Label(Source::CompletionChannel, device.serial));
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

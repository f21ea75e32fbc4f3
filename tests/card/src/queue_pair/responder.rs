//! The half of a queue pair that serves the peer's requests, one at a time and in order.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::receives::{ReceiveQueue, Receives};
use crate::completions::{Completion, Completions, PairId};
use crate::memory::{self, Protection};
use crate::report;
use crate::sys::{self, ibv_sge};
use crate::wire::{Header, MAX_PAYLOAD, Opcode, Reader, Writer};

/// While a test has this set, RDMA READs of this process's memory wait, as on a slow link.
pub static HOLDS_READS: AtomicBool = AtomicBool::new(false);
pub static HAS_HELD_READ: AtomicBool = AtomicBool::new(false);

/// Why the responder has stopped at a request.
pub enum Stop {
    /// The peer must first take some responses, and will ring when it has.
    NoRoom,
    /// The request must be tried again later.
    NotReady,
    /// The peer's request fails with this status.
    Refused(sys::ibv_wc_status),
}

pub struct Responder {
    pair: PairId,
    protection: Protection,
    pub receives: Arc<ReceiveQueue>,
    /// How much of the current RDMA READ has been answered.
    answered_bytes: Cell<u32>,
    /// Whether a SEND that finds no receive waits for one.
    pub retries_rnr: bool,
}

impl Responder {
    pub fn new(pair: PairId, protection: Protection, receives: Arc<ReceiveQueue>) -> Self {
        Self { pair, protection, receives, answered_bytes: Cell::new(0), retries_rnr: false }
    }

    pub fn serve(
        &self,
        requests: &mut Reader,
        responses: &mut Writer,
        completions: &mut Completions,
    ) -> Result<(), Stop> {
        let mut receives = self.receives.lock().unwrap();
        while let Some((header, payload)) = requests.peek() {
            // Whatever comes of the request, there must be room to say so.
            if !responses.has_room(0) {
                return Err(Stop::NoRoom);
            }
            let is_acknowledged = match header.opcode {
                Opcode::Read => self.read(header, responses).map(|()| false),
                Opcode::Write => self.write(header, payload).map(|()| header.ends_message()),
                _ => self.receive(header, payload, &mut receives, completions).map(|()| true),
            }?;
            if is_acknowledged && header.wants_ack {
                responses.push(Header { opcode: Opcode::Ack, ..Default::default() });
            }
            requests.pop(header);
        }
        Ok(())
    }

    /// `make bench-costs` counts the calls of this, one for each I/O.
    #[inline(never)]
    fn receive(
        &self,
        header: Header,
        payload: &[u8],
        receives: &mut Receives,
        completions: &mut Completions,
    ) -> Result<(), Stop> {
        if receives.is_empty() {
            return Err(match self.retries_rnr {
                true => Stop::NotReady,
                false => refuse(header, sys::IBV_WC_RNR_RETRY_EXC_ERR, "no receive is posted"),
            });
        }
        if !receives.fill(header.length, payload) {
            completions.push(receives.complete(self.pair, sys::IBV_WC_LOC_LEN_ERR));
            return Err(refuse(header, sys::IBV_WC_REM_INV_REQ_ERR, "the receive is too short"));
        }
        let invalidated_key = (header.opcode == Opcode::SendWithInvalidate).then_some(header.key);
        if let Some(key) = invalidated_key.filter(|_| self.protection.checks) {
            memory::invalidate(&self.protection.domain, key)
                .map_err(|reason| refuse(header, sys::IBV_WC_REM_ACCESS_ERR, reason))?;
        }
        let completion = receives.complete(self.pair, sys::IBV_WC_SUCCESS);
        completions.push(Completion { length: header.length, invalidated_key, ..completion });
        Ok(())
    }

    #[inline(never)]
    fn write(&self, header: Header, payload: &[u8]) -> Result<(), Stop> {
        let (segment, _pinned) = self.pin(header, sys::IBV_ACCESS_REMOTE_WRITE)?;
        // SAFETY: the program has opened these bytes to the peer.
        unsafe { memory::scatter(&[segment], header.offset as usize, payload) };
        Ok(())
    }

    #[inline(never)]
    fn read(&self, header: Header, responses: &mut Writer) -> Result<(), Stop> {
        if HOLDS_READS.load(Relaxed) {
            HAS_HELD_READ.store(true, Relaxed);
            return Err(Stop::NotReady);
        }
        let (segment, _pinned) = self.pin(header, sys::IBV_ACCESS_REMOTE_READ)?;
        loop {
            let offset = self.answered_bytes.get();
            let payload = (header.length - offset).min(MAX_PAYLOAD as u32) as u16;
            let response = Header { opcode: Opcode::ReadResponse, offset, payload, ..header };
            let room = responses.push(response).ok_or(Stop::NoRoom)?;
            // SAFETY: the program has opened these bytes to the peer.
            unsafe { memory::gather(&[segment], offset as usize, room) };
            if response.ends_message() {
                self.answered_bytes.set(0);
                return Ok(());
            }
            self.answered_bytes.set(offset + u32::from(payload));
        }
    }

    /// The whole of the memory that a request names, if the peer has `access` to it.
    fn pin(
        &self,
        header: Header,
        access: sys::ibv_access_flags,
    ) -> Result<(ibv_sge, memory::Pinned), Stop> {
        let segment = ibv_sge { addr: header.address, length: header.length, lkey: header.key };
        match self.protection.remote(segment, access) {
            Ok(pinned) => Ok((segment, pinned)),
            Err(reason) => Err(refuse(header, sys::IBV_WC_REM_ACCESS_ERR, reason)),
        }
    }
}

#[cold]
fn refuse(header: Header, status: sys::ibv_wc_status, reason: &str) -> Stop {
    let Header { length, address, key, .. } = header;
    let request = match header.opcode {
        Opcode::Read => format!("RDMA READ of {length} bytes at {address:#x} with key {key:#x}"),
        Opcode::Write => format!("RDMA WRITE of {length} bytes at {address:#x} with key {key:#x}"),
        _ => format!("SEND of {length} bytes"),
    };
    report::fault(format_args!("refused a peer's {request}: {reason}"));
    Stop::Refused(status)
}

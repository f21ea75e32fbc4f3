//! Making a queue pair, with everything that must outlive it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::{io, ptr};

use super::cm::CmId;
use super::device::{Device, OpenDevice, QpDomain, Reservation};
use super::library::library;
use super::objects::{Access, CapsuleSlots, Handle, MemoryRegion, explain};
use super::staging::STAGING_BYTES;
use super::sys;
use crate::Mapping;
use crate::transport::io::Capsule;

/// The most entries in a send queue, which is most of a connection's memory. Requests beyond them
/// wait their turn. One is left unused, since a device that needs a spare would double the queue.
const SEND_ENTRIES: usize = 128;

/// What a reactor needs to use a queue pair.
pub(super) struct Resources {
    /// It is valid until the reactor asks for the pair to be destroyed.
    pub qp: Handle<sys::ibv_qp>,
    pub number: u32,
    pub device: Arc<Device>,
    pub port: u8,
    pub source: SocketAddr,
    pub reservation: Reservation,
    pub qp_domain: QpDomain,
    /// One for each entry of the send queue, which has a power of two.
    pub send_slots: CapsuleSlots,
    /// `None` if it uses the device's shared receive queue.
    pub receive_slots: Option<CapsuleSlots>,
    pub inline_bytes: usize,
    /// How many RDMA READs at once it may issue.
    pub reads: u8,
    _staging: Option<MemoryRegion>,
}

/// A queue pair, which is destroyed when this is dropped. That can block for minutes.
pub(super) struct OwnedQp(pub Arc<Resources>);

impl OwnedQp {
    /// Gives `id` a queue pair for `depth` commands. It must be [detached](CmId::detach) before the
    /// result is dropped. `staging` is the memory of a pair that needs a domain of its own.
    pub(super) fn create(
        id: &CmId,
        open: &mut OpenDevice,
        (depth, reads): (u16, u8),
        staging: Option<&Arc<Mapping>>,
    ) -> io::Result<Self> {
        let device = open.device.clone();
        let (depth, limits) = (usize::from(depth), &device.adapter.limits);
        let (receives, max_wr) =
            (if device.srq.is_some() { 0 } else { depth }, limits.max_qp_wr as usize);
        if receives > max_wr {
            let text = format!("the RDMA device allows a depth of only {max_wr}");
            return Err(io::Error::other(text));
        }
        let entries = 1 << (2 * depth).next_power_of_two().min(SEND_ENTRIES).min(max_wr).ilog2();
        let reservation = open.reserve(entries + receives)?;
        let (qp_domain, staging) = match staging {
            Some(memory) => {
                let own = QpDomain::new(&device.adapter, memory, None)?;
                let region = own.register(memory, (0, STAGING_BYTES), Access::RemoteWrite)?;
                (own, Some(region))
            }
            None => (device.common.clone().expect("only a staged pair has its own domain"), None),
        };
        let slots = |count| CapsuleSlots::new(&qp_domain.domain, count);
        let send_slots = slots(entries)?;
        let receive_slots = (receives > 0).then(|| slots(receives)).transpose()?;
        let create = |max_inline_data| {
            let mut attributes = sys::ibv_qp_init_attr {
                qp_context: ptr::without_provenance_mut(device.serial),
                send_cq: reservation.queue.raw(),
                recv_cq: reservation.queue.raw(),
                srq: device.srq.as_ref().map_or(ptr::null_mut(), |(queue, _)| queue.raw.as_ptr()),
                qp_type: sys::IBV_QPT_RC,
                cap: sys::ibv_qp_cap {
                    max_send_wr: entries as u32 - 1,
                    max_recv_wr: receives as u32,
                    max_send_sge: 2,
                    max_recv_sge: (receives > 0).into(),
                    max_inline_data,
                },
                ..Default::default()
            };
            // SAFETY: the result keeps the domain and the queues, and a new pair is readable.
            unsafe {
                let qp = id.create_qp(&qp_domain.domain, &mut attributes)?;
                io::Result::Ok((qp.into(), qp.as_ref().qp_num, attributes.cap.max_inline_data))
            }
        };
        // No device says how much it can send inline, and some can't at all.
        let (qp, number, inline_bytes) =
            create(Capsule::MAX_BYTES as u32).or_else(|_| create(0)).map_err(explain)?;
        Ok(Self(Arc::new(Resources {
            qp,
            number,
            port: id.device_port(),
            source: id.addresses().0,
            reads: reads.min(at_most_255(limits.max_qp_init_rd_atom)),
            device,
            reservation,
            qp_domain,
            send_slots,
            receive_slots,
            inline_bytes: inline_bytes as usize,
            _staging: staging,
        })))
    }
}

impl Drop for OwnedQp {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { library().ibv_destroy_qp(self.0.qp.as_ptr()) };
    }
}

pub(super) fn at_most_255(limit: i32) -> u8 {
    limit.clamp(1, 255) as u8
}

//! The process's devices: their limits, their ports, and their asynchronous events.

use std::ffi::c_int;
use std::net::IpAddr;
use std::os::fd::IntoRawFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::events::{Events, Subject};
use crate::object::Object;
use crate::settings::SETTINGS;
use crate::{api, sys};

/// A device's one context, which is open from the first use of the card on.
pub type Device = Object<sys::ibv_context, State>;

pub struct State {
    pub number: usize,
    pub events: Events<(Subject, sys::ibv_event_type)>,
    is_down: AtomicBool,
    is_removed: AtomicBool,
}

/// Each device has one port. An event about that has its number for a subject.
pub const PORT: u8 = 1;

pub static DEVICES: LazyLock<Vec<Arc<Device>>> =
    LazyLock::new(|| (0..SETTINGS.devices).map(Device::open).collect());

/// The device that has a loopback address.
pub fn with_address(ip: IpAddr) -> &'static Device {
    let number = if let IpAddr::V4(ip) = ip { ip.octets()[1].into() } else { 0 };
    DEVICES.get(number).unwrap_or(&DEVICES[0])
}

/// The device of an object's context.
pub fn of(context: *mut sys::ibv_context) -> &'static Device {
    DEVICES.iter().find(|device| device.raw() == context).expect("the context is the card's")
}

impl Device {
    fn open(number: usize) -> Arc<Self> {
        let events = Events::new().expect("the card needs a descriptor for its events");
        // A test sees by this whether the program has let go of the device.
        let file = memfd_create(format!("rdma-device-{number}"), MemfdFlags::CLOEXEC);
        let raw = sys::ibv_context {
            device: Box::leak(describe(number).into()),
            ops: api::operations::table(),
            cmd_fd: file.expect("the card needs a descriptor for each device").into_raw_fd(),
            async_fd: events.fd(),
            num_comp_vectors: 1,
            ..Default::default()
        };
        Self::new(raw, State { number, events, is_down: false.into(), is_removed: false.into() })
    }

    pub fn raise(&self, subject: Subject, event: sys::ibv_event_type) {
        self.events.push(subject, (subject, event));
    }

    pub fn set_port(&self, is_up: bool) {
        self.is_down.store(!is_up, SeqCst);
        self.raise(
            PORT.into(),
            if is_up { sys::IBV_EVENT_PORT_ACTIVE } else { sys::IBV_EVENT_PORT_ERR },
        );
    }

    pub fn remove(&self) {
        self.is_removed.store(true, SeqCst);
        self.raise(0, sys::IBV_EVENT_DEVICE_FATAL);
    }

    pub fn is_removed(&self) -> bool {
        self.is_removed.load(SeqCst)
    }

    /// Whether new connections can be made through it.
    pub fn is_up(&self) -> bool {
        !self.is_down.load(SeqCst) && !self.is_removed()
    }
}

fn describe(number: usize) -> sys::ibv_device {
    let profile = SETTINGS.profile;
    let mut device = sys::ibv_device {
        node_type: profile.node_type,
        transport_type: profile.transport,
        ..Default::default()
    };
    let name = format!("{}{number}", profile.name.to_string_lossy());
    for (to, from) in device.name.iter_mut().zip(name.bytes()) {
        *to = from as _;
    }
    device
}

pub fn limits() -> sys::ibv_device_attr {
    const PLENTY: c_int = 1 << 17;
    let profile = SETTINGS.profile;
    let if_shared = |limit| if profile.max_srq_wr > 0 { limit } else { 0 };
    sys::ibv_device_attr {
        vendor_id: profile.vendor_id,
        device_cap_flags: sys::IBV_DEVICE_MEM_MGT_EXTENSIONS,
        phys_port_cnt: 1,
        max_mr_size: u64::MAX,
        max_pd: PLENTY,
        max_mr: PLENTY,
        max_cq: PLENTY,
        max_qp: PLENTY,
        max_cqe: profile.max_cqe as c_int,
        max_qp_wr: profile.max_qp_wr as c_int,
        max_sge: profile.max_sge as c_int,
        max_sge_rd: profile.max_sge_rd as c_int,
        max_qp_rd_atom: profile.max_rd_atom.into(),
        max_qp_init_rd_atom: profile.max_rd_atom.into(),
        max_srq: if_shared(PLENTY),
        max_srq_wr: profile.max_srq_wr as c_int,
        max_srq_sge: if_shared(profile.max_sge as c_int),
        ..Default::default()
    }
}

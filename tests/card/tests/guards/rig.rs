//! The two ends of a connection, in one process. Nothing is freed unless a test does it.

use std::net::SocketAddr;
use std::ptr::{self, null_mut};
use std::slice;

use farblock_card::api::*;
use farblock_card::sys::*;
use rustix::net::SocketAddrAny;

use crate::process::wait_for;

pub const LOCAL: u32 = IBV_ACCESS_LOCAL_WRITE;
pub const OPEN: u32 = LOCAL | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

/// The entries of each send and receive queue.
pub const DEPTH: u64 = 4;

pub fn never_block(fd: i32) {
    assert_eq!(unsafe { libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK) }, 0);
}

pub fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

/// An event of the connection manager, which has been acknowledged.
pub struct Event {
    pub id: Id,
    pub status: i32,
    pub private_data: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct Id(pub *mut rdma_cm_id);

impl Id {
    /// It has a channel of its own.
    pub fn new() -> Self {
        let (channel, mut id) = (rdma_create_event_channel(), null_mut());
        never_block(unsafe { (*channel).fd });
        assert_eq!(unsafe { rdma_create_id(channel, &mut id, null_mut(), RDMA_PS_TCP) }, 0);
        Self(id)
    }

    pub fn bind(self, address: &str) -> i32 {
        let mut address = SocketAddrAny::from(address.parse::<SocketAddr>().unwrap());
        unsafe { rdma_bind_addr(self.0, address.as_mut_ptr().cast()) }
    }

    pub fn listen(address: &str) -> Self {
        let id = Self::new();
        assert_eq!((id.bind(address), rdma_listen(id.0, 1)), (0, 0));
        id
    }

    pub fn port(self) -> u16 {
        u16::from_be(rdma_get_src_port(self.0))
    }

    /// Starts to resolve `address`.
    pub fn towards(address: &str) -> Self {
        let (id, mut to) =
            (Self::new(), SocketAddrAny::from(address.parse::<SocketAddr>().unwrap()));
        assert_eq!(unsafe { rdma_resolve_addr(id.0, null_mut(), to.as_mut_ptr().cast(), 1) }, 0);
        id
    }

    /// The next event of its channel, which the caller must acknowledge.
    pub fn take(self) -> *mut rdma_cm_event {
        let mut event = null_mut();
        wait_for(|| {
            (unsafe { rdma_get_cm_event((*self.0).channel, &mut event) } == 0).then_some(event)
        })
    }

    #[track_caller]
    pub fn expect(self, kind: rdma_cm_event_type) -> Event {
        let raw = self.take();
        unsafe {
            assert_eq!((*raw).event, kind);
            let conn = (*raw).param.conn;
            let private_data = match conn.private_data_len.into() {
                0 => Vec::new(),
                length => slice::from_raw_parts(conn.private_data.cast(), length).into(),
            };
            let event = Event { id: Self((*raw).id), status: (*raw).status, private_data };
            rdma_ack_cm_event(raw);
            event
        }
    }
}

#[derive(Clone, Copy)]
pub struct Options {
    pub completions: i32,
    pub shares_receives: bool,
    pub rnr_retry_count: u8,
    /// How many RDMA READs an end serves, and how many it issues.
    pub reads: (u8, u8),
    pub private_data: &'static [u8],
}

pub const USUAL: Options = Options {
    completions: 64,
    shares_receives: false,
    rnr_retry_count: 7,
    reads: (2, 2),
    private_data: &[],
};

impl Options {
    pub fn parameters(self) -> rdma_conn_param {
        rdma_conn_param {
            private_data: self.private_data.as_ptr().cast(),
            private_data_len: self.private_data.len() as u8,
            responder_resources: self.reads.0,
            initiator_depth: self.reads.1,
            rnr_retry_count: self.rnr_retry_count,
            ..Default::default()
        }
    }
}

/// Registered memory.
#[derive(Clone, Copy)]
pub struct Memory {
    pub region: *mut ibv_mr,
    pub segment: ibv_sge,
    pub remote_key: u32,
}

impl Memory {
    pub fn new(pd: *mut ibv_pd, bytes: &[u8], access: u32) -> Self {
        let (start, length) = (Vec::leak(bytes.into()).as_mut_ptr(), bytes.len());
        let region = unsafe { ibv_reg_mr(pd, start.cast(), length, access as i32) };
        let ibv_mr { lkey, rkey, .. } = *unsafe { region.as_ref() }.unwrap();
        let segment = ibv_sge { addr: start as u64, length: length as u32, lkey };
        Self { region, segment, remote_key: rkey }
    }

    pub fn shifted(self, bytes: i64) -> Self {
        let addr = self.segment.addr.wrapping_add_signed(bytes);
        Self { segment: ibv_sge { addr, ..self.segment }, ..self }
    }

    pub fn bytes(self) -> &'static mut [u8] {
        unsafe { slice::from_raw_parts_mut(self.segment.addr as _, self.segment.length as usize) }
    }
}

/// A signalled work request, to be changed at will and posted.
pub struct Request {
    pub raw: ibv_send_wr,
    pub segments: Vec<ibv_sge>,
}

impl Request {
    pub fn send(from: Memory) -> Self {
        let raw = ibv_send_wr { opcode: IBV_WR_SEND, ..Default::default() };
        Self { raw, segments: vec![from.segment] }.flags(IBV_SEND_SIGNALED)
    }

    pub fn rdma(opcode: ibv_wr_opcode, own: Memory, peer: Memory) -> Self {
        let mut request = Self::send(own);
        request.raw.opcode = opcode;
        request.raw.wr.rdma.remote_addr = peer.segment.addr;
        request.raw.wr.rdma.rkey = peer.remote_key;
        request
    }

    pub fn flags(mut self, flags: u32) -> Self {
        self.raw.send_flags = flags;
        self
    }

    pub fn id(mut self, wr_id: u64) -> Self {
        self.raw.wr_id = wr_id;
        self
    }
}

pub struct End {
    pub id: Id,
    pub pd: *mut ibv_pd,
    pub cq: *mut ibv_cq,
    pub srq: *mut ibv_srq,
    pub qp: *mut ibv_qp,
}

impl End {
    pub fn new(id: Id, options: Options) -> Self {
        unsafe {
            let context = (*id.0).verbs;
            let (pd, channel) = (ibv_alloc_pd(context), ibv_create_comp_channel(context));
            [(*channel).fd, (*context).async_fd].into_iter().for_each(never_block);
            let cq = ibv_create_cq(context, options.completions, null_mut(), channel, 0);
            let attr = ibv_srq_attr { max_wr: DEPTH as u32, max_sge: 2, srq_limit: 0 };
            let mut shared = ibv_srq_init_attr { attr, ..Default::default() };
            let srq =
                if options.shares_receives { ibv_create_srq(pd, &mut shared) } else { null_mut() };
            let cap = ibv_qp_cap {
                max_send_wr: DEPTH as u32,
                max_recv_wr: DEPTH as u32,
                max_send_sge: 2,
                max_recv_sge: 2,
                max_inline_data: 16,
            };
            let (send_cq, recv_cq, qp_type) = (cq, cq, IBV_QPT_RC);
            let mut wanted =
                ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type, ..Default::default() };
            assert_eq!(rdma_create_qp(id.0, pd, &mut wanted), 0);
            Self { id, pd, cq, srq, qp: (*id.0).qp }
        }
    }

    /// An end that is ready to connect to `port`.
    pub fn routed(port: u16, options: Options) -> Self {
        let id = Id::towards(&format!("127.0.0.1:{port}"));
        id.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
        assert_eq!(rdma_resolve_route(id.0, 1), 0);
        id.expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
        Self::new(id, options)
    }

    pub fn connecting(port: u16, options: Options) -> Self {
        let end = Self::routed(port, options);
        assert_eq!(unsafe { rdma_connect(end.id.0, &mut options.parameters()) }, 0);
        end
    }

    pub fn accepted(request: Id, options: Options) -> Self {
        let end = Self::new(request, options);
        assert_eq!(unsafe { rdma_accept(request.0, &mut options.parameters()) }, 0);
        request.expect(RDMA_CM_EVENT_ESTABLISHED);
        end
    }

    pub fn memory(&self, bytes: &[u8], access: u32) -> Memory {
        Memory::new(self.pd, bytes, access)
    }

    fn operations(&self) -> &ibv_context_ops {
        unsafe { &(*(*self.cq).context).ops }
    }

    pub fn post(&self, Request { mut raw, mut segments }: Request) {
        (raw.sg_list, raw.num_sge) = (segments.as_mut_ptr(), segments.len() as i32);
        let post = self.operations().post_send.unwrap();
        assert_eq!(unsafe { post(self.qp, &mut raw, &mut null_mut()) }, 0);
    }

    pub fn receive(&self, wr_id: u64, mut into: Memory) {
        let mut wr =
            ibv_recv_wr { wr_id, next: null_mut(), sg_list: &mut into.segment, num_sge: 1 };
        let status = match (self.operations(), self.srq.is_null()) {
            (ops, true) => unsafe { ops.post_recv.unwrap()(self.qp, &mut wr, &mut null_mut()) },
            (ops, false) => unsafe {
                ops.post_srq_recv.unwrap()(self.srq, &mut wr, &mut null_mut())
            },
        };
        assert_eq!(status, 0);
    }

    pub fn poll(&self) -> Option<ibv_wc> {
        let mut wc = ibv_wc::default();
        (unsafe { self.operations().poll_cq.unwrap()(self.cq, 1, &mut wc) } == 1).then_some(wc)
    }

    /// Expects the next completion to be this one.
    #[track_caller]
    pub fn expect(&self, wr_id: u64, status: ibv_wc_status) -> ibv_wc {
        let wc = wait_for(|| self.poll());
        assert_eq!((wc.wr_id, wc.status), (wr_id, status));
        wc
    }

    pub fn arm(&self) {
        assert_eq!(unsafe { self.operations().req_notify_cq.unwrap()(self.cq, 0) }, 0);
    }

    /// Takes an event of its completion queue, without polling, and does not acknowledge it.
    pub fn has_fired(&self) -> bool {
        let (mut cq, mut context) = (null_mut(), null_mut());
        let status = unsafe { ibv_get_cq_event((*self.cq).channel, &mut cq, &mut context) };
        status == 0 && ptr::eq(cq, self.cq)
    }

    pub fn wait_until_fired(&self) {
        wait_for(|| self.has_fired().then_some(()));
    }

    /// Expects this asynchronous event, and does not acknowledge it.
    #[track_caller]
    pub fn expect_async(&self, kind: ibv_event_type) -> ibv_async_event {
        let mut event = ibv_async_event::default();
        wait_for(|| {
            (unsafe { ibv_get_async_event((*self.cq).context, &mut event) } == 0).then_some(())
        });
        assert_eq!((unsafe { event.element.qp }, event.event_type), (self.qp, kind));
        event
    }

    pub fn fail(&self) {
        let mut attr = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
        assert_eq!(unsafe { ibv_modify_qp(self.qp, &mut attr, IBV_QP_STATE as i32) }, 0);
    }
}

/// The end that asked, and the end that accepted.
pub fn connect_with(options: Options) -> (End, End) {
    let listener = Id::listen("127.0.0.1:0");
    let active = End::connecting(listener.port(), options);
    let passive = End::accepted(listener.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id, options);
    active.id.expect(RDMA_CM_EVENT_ESTABLISHED);
    (active, passive)
}

pub fn connect() -> (End, End) {
    connect_with(USUAL)
}

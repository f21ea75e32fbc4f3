//! Decides when each of a worker's requests may start, and keeps those that must wait.
//!
//! A flow is one host's requests to one namespace. A request starts once `pacing` finds it within
//! the namespace's `max_depth` and the caps, and `memory` grants all of its buffers at once. Until
//! then it waits in its flow's FIFO and holds no transfer buffer. Whatever they wait for, the flows
//! are served in turn, one request each.
//!
//! Data that came in a waiting request's capsule stays in the pool while there is room. Otherwise
//! it is [`Spilled`].

mod memory;
mod pacing;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};

use farblock_fabric::io::Io;
use farblock_fabric::{Account, Buf, Purpose, Timestamp};

use self::memory::{Budget, QUEUE_SPILL_BYTES, Usage};
pub(crate) use self::memory::{HOST_SPILL_BYTES, Spilled};
pub(crate) use self::pacing::{DepthSlots, PacedCommand};
use self::pacing::{Pace, Pacer};
use crate::ids::RequestId;
use crate::listen::limits::Peer;

/// One host's requests to one namespace, or its admin requests of one [`Purpose`].
pub(crate) struct Flow {
    purpose: Purpose,
    /// The flow's buffers. They count in `host` and `namespace` too.
    account: Rc<Account>,
    host: Rc<Account>,
    namespace: Rc<Account>,
    pace: Rc<Pace>,
    waiting: RefCell<VecDeque<RequestId>>,
    /// The request that was last tried found no memory, while its host held little. That is noted
    /// at once, because a host that waits for its own buffers holds little once they come back.
    is_starved: Cell<bool>,
}

impl Flow {
    fn new(purpose: Purpose, host: &Rc<Account>, namespace: &Rc<Account>) -> Rc<Self> {
        Rc::new(Self {
            purpose,
            account: Account::new(&[host, namespace]),
            host: host.clone(),
            namespace: namespace.clone(),
            pace: Rc::default(),
            waiting: RefCell::default(),
            is_starved: Cell::new(false),
        })
    }

    /// A buffer of `bytes`, or none for 0. `None` if the pool has no room.
    #[inline(always)]
    fn allocate(&self, io: &mut impl Io, bytes: usize) -> Option<Option<Buf>> {
        match bytes {
            0 => Some(None),
            _ => Some(Some(io.allocate(self.purpose, bytes)?.charged_to(&self.account))),
        }
    }

    #[cold]
    fn host_holds_little(&self, io: &impl Io) -> bool {
        let budget = Budget::new(self.purpose, io.capacity(self.purpose));
        match self.purpose {
            Purpose::Transfer => self.host.bytes() <= budget.reserve(),
            Purpose::Capsule => self.host.bytes() == 0,
        }
    }

    #[inline]
    pub(crate) fn has_waiting(&self) -> bool {
        !self.waiting.borrow().is_empty()
    }

    pub(crate) fn first(&self) -> Option<RequestId> {
        self.waiting.borrow().front().copied()
    }
}

/// What all of one host's queues on a worker have in common.
struct HostAccounts {
    transfers: Rc<Account>,
    spill: Rc<Account>,
    /// The flows that use transfer memory: first the one for large admin data, and then one for
    /// each namespace index.
    flows: RefCell<Vec<Option<Rc<Flow>>>>,
    /// The flow for small admin data, which uses capsule memory so that it never waits behind I/O.
    small_admin: Rc<Flow>,
}

pub(crate) struct QueueAccounts {
    host: Rc<HostAccounts>,
    /// The queue's part of its host's spill.
    spill: Rc<Account>,
}

pub(crate) struct Needs<'a> {
    /// The sizes of its buffers. Zero stands for none.
    pub sizes: [usize; 3],
    /// Whether its namespace's drive has none of this worker's operations.
    pub drive_is_idle: bool,
    /// Its spilled data has been dropped. It will be refused, and leaves its turn to the next.
    pub has_lost_data: bool,
    /// `None` unless it is a command to a namespace's blocks.
    pub paced: Option<PacedCommand<'a>>,
}

pub(crate) struct Admitted {
    pub buffers: [Option<Buf>; 3],
    pub slots: Option<DepthSlots>,
}

pub(crate) struct Admission {
    /// All that requests hold of the memory for transfers, and of that for capsules.
    transfers: Rc<Account>,
    capsules: Rc<Account>,
    /// By their position in a host's flows.
    namespaces: BTreeMap<usize, Rc<Account>>,
    hosts: BTreeMap<Peer, Weak<HostAccounts>>,
    host_spill_bytes: usize,
    /// While a host has spilled less, its queues are read, so their other namespaces go on.
    pause_bytes: usize,
    pub pacer: Pacer,
    /// The flows that have requests waiting. It is the first one's turn.
    waiting: VecDeque<Rc<Flow>>,
}

impl Admission {
    /// `capsule_bytes` is the size of the pool's part for capsules.
    pub(crate) fn new(worker: usize, host_spill_bytes: usize, capsule_bytes: usize) -> Self {
        let capsule_budget = Budget::new(Purpose::Capsule, capsule_bytes);
        Self {
            transfers: Account::new(&[]),
            capsules: Account::new(&[]),
            namespaces: BTreeMap::new(),
            hosts: BTreeMap::new(),
            host_spill_bytes,
            // A small `buffer_memory` keeps the spill small too, where TCP allows that.
            pause_bytes: capsule_budget.bytes.min(host_spill_bytes / 2),
            pacer: Pacer::new(worker),
            waiting: VecDeque::new(),
        }
    }

    pub(crate) fn open_accounts(&mut self, peer: &Peer) -> QueueAccounts {
        let host = self.hosts.get(peer).and_then(Weak::upgrade).unwrap_or_else(|| {
            let host = Rc::new(HostAccounts {
                transfers: Account::new(&[]),
                spill: Account::new(&[]),
                flows: RefCell::default(),
                small_admin: Flow::new(Purpose::Capsule, &Account::new(&[]), &self.capsules),
            });
            self.hosts.retain(|_, other| other.strong_count() > 0);
            self.hosts.insert(peer.clone(), Rc::downgrade(&host));
            host
        });
        QueueAccounts { spill: Account::new(&[&host.spill]), host }
    }

    /// The flow of a queue's request to the namespace with this index.
    #[inline(always)]
    pub(crate) fn flow(
        &mut self,
        QueueAccounts { host, .. }: &QueueAccounts,
        purpose: Purpose,
        namespace: Option<usize>,
    ) -> Rc<Flow> {
        if purpose == Purpose::Capsule {
            return host.small_admin.clone();
        }
        let position = namespace.map_or(0, |index| index + 1);
        let known = host.flows.borrow().get(position).cloned().flatten();
        known.unwrap_or_else(|| self.add_flow(host, position))
    }

    #[cold]
    fn add_flow(&mut self, host: &HostAccounts, position: usize) -> Rc<Flow> {
        let new_account = || Account::new(&[&self.transfers]);
        let namespace = self.namespaces.entry(position).or_insert_with(new_account);
        let flow = Flow::new(Purpose::Transfer, &host.transfers, namespace);
        let mut flows = host.flows.borrow_mut();
        if flows.len() <= position {
            flows.resize(position + 1, None);
        }
        flows[position].insert(flow).clone()
    }

    /// Lets a request keep the buffer that its in-capsule data came in, or else returns a copy.
    #[inline(always)]
    pub(crate) fn keep(&self, io: &impl Io, data: Buf) -> Result<Buf, Box<Spilled>> {
        let budget = Budget::new(Purpose::Capsule, io.capacity(Purpose::Capsule));
        if budget.fits_outside_reserve(self.capsules.bytes() + data.len()) {
            Ok(data.charged_to(&self.capsules))
        } else {
            Err(Spilled::new(&data))
        }
    }

    /// Gives a flow's first request all that it needs, or nothing.
    #[inline(always)]
    pub(crate) fn admit(
        &mut self,
        io: &mut impl Io,
        flow: &Flow,
        needs: Needs<'_>,
        now: Timestamp,
    ) -> Option<Admitted> {
        let Needs { sizes: [input, output, second], drive_is_idle, has_lost_data, paced } = needs;
        if let Some(command) = &paced
            && !self.pacer.permits(&flow.pace, command, now)
        {
            flow.is_starved.set(false);
            return None;
        }
        let bytes = input + output + second;
        let buffers = if (bytes == 0 || self.allows(io, flow, bytes, drive_is_idle))
            && let Some(input) = flow.allocate(io, input)
            && let Some(output) = flow.allocate(io, output)
            && let Some(second) = flow.allocate(io, second)
        {
            [input, output, second]
        } else {
            flow.is_starved.set(flow.host_holds_little(io));
            return None;
        };
        flow.is_starved.set(false);
        let slots = match &paced {
            Some(command) if !has_lost_data => self.pacer.start(&flow.pace, command, now),
            _ => None,
        };
        Some(Admitted { buffers, slots })
    }

    /// Whether the budget has room for a flow's next `bytes`.
    #[inline(always)]
    fn allows(&self, io: &impl Io, flow: &Flow, bytes: usize, drive_is_idle: bool) -> bool {
        let total = match flow.purpose {
            Purpose::Transfer => &self.transfers,
            Purpose::Capsule => &self.capsules,
        };
        let (total, budget) = (total.bytes(), Budget::new(flow.purpose, io.capacity(flow.purpose)));
        budget.is_ample_for(total + bytes) || {
            let (host, namespace) = (flow.host.bytes(), flow.namespace.bytes());
            let used = Usage { flow: flow.account.bytes(), host, namespace, total };
            budget.allows(used, bytes, drive_is_idle)
        }
    }

    /// Makes a request wait behind the others of its flow, and charges the data that it has spilled.
    #[inline(never)]
    pub(crate) fn enqueue<'a>(
        &mut self,
        accounts: &QueueAccounts,
        flow: &Rc<Flow>,
        request: RequestId,
        spilled: impl Iterator<Item = &'a mut Spilled>,
    ) {
        for copy in spilled {
            copy.charge(&accounts.spill, self.host_spill_bytes - accounts.host.spill.bytes());
        }
        let mut requests = flow.waiting.borrow_mut();
        if requests.is_empty() {
            self.waiting.push_back(flow.clone());
        }
        requests.push_back(request);
    }

    /// Whether a queue has spilled so much that it should not be read, if its transport allows.
    #[inline]
    pub(crate) fn should_pause(&self, queue: &QueueAccounts) -> bool {
        queue.spill.bytes() > QUEUE_SPILL_BYTES && queue.host.spill.bytes() > self.pause_bytes
    }

    pub(crate) fn waiting_flows(&self) -> usize {
        self.waiting.len()
    }

    /// The first request of the flow whose turn it is.
    pub(crate) fn next(&self) -> Option<RequestId> {
        self.waiting.front()?.first()
    }

    pub(crate) fn end_turn(&mut self, was_admitted: bool) {
        let Some(flow) = self.waiting.pop_front() else { return };
        if was_admitted {
            flow.waiting.borrow_mut().pop_front();
        }
        if flow.has_waiting() {
            self.waiting.push_back(flow);
        }
    }

    pub(crate) fn forget(&mut self, is_gone: impl Fn(&RequestId) -> bool) {
        self.waiting.retain(|flow| {
            flow.waiting.borrow_mut().retain(|request| !is_gone(request));
            flow.has_waiting()
        });
    }

    /// Whether a host that is far below its quota waits for memory that others hold. One whose
    /// queue `is_stalled` does not count, since it could do nothing with more.
    pub(crate) fn is_under_pressure(&self, is_stalled: impl Fn(RequestId) -> bool) -> bool {
        let mut starved = self.waiting.iter().filter(|flow| flow.is_starved.get());
        starved.any(|flow| !flow.first().is_some_and(&is_stalled))
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use proptest::prelude::*;

    use super::*;

    fn peer(number: u8) -> Peer {
        Peer::Unbound(Ipv4Addr::new(127, 0, 0, number).into())
    }

    fn request(host: u8, tag: u16) -> RequestId {
        RequestId { conn_id: host.into(), tag }
    }

    #[test]
    fn a_queue_is_read_until_its_own_host_has_spilled_half_of_its_limit() {
        let mut admission = Admission::new(0, 1 << 20, 64 << 20);
        let queues = [0, 0, 1].map(|host| admission.open_accounts(&peer(host)));
        let mut copies = Vec::new();
        let mut spill = |queue: usize, bytes: usize| {
            let flow = admission.flow(&queues[queue], Purpose::Transfer, Some(0));
            let mut copy = Spilled::new(&vec![0; bytes]);
            admission.enqueue(&queues[queue], &flow, request(0, 0), std::iter::once(&mut *copy));
            copies.push(copy);
            queues.each_ref().map(|queue| admission.should_pause(queue))
        };
        assert_eq!(spill(2, 900 << 10), [false, false, true]);
        assert_eq!(spill(0, 500 << 10), [false, false, true]);
        assert_eq!(spill(1, 16 << 10), [true, false, true]);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn waiting_hosts_are_served_in_turn_and_each_in_its_own_order(
            counts in prop::collection::vec(1..20u16, 1..5),
        ) {
            let mut admission = Admission::new(0, 0, 64 << 20);
            for (host, &count) in (0..).zip(&counts) {
                let accounts = admission.open_accounts(&peer(host));
                let flow = admission.flow(&accounts, Purpose::Transfer, Some(0));
                for tag in 0..count {
                    admission.enqueue(&accounts, &flow, request(host, tag), std::iter::empty());
                }
            }
            for tag in 0..20 {
                for (host, _) in (0..).zip(&counts).filter(|(_, count)| tag < **count) {
                    prop_assert_eq!(admission.next(), Some(request(host, tag)));
                    admission.end_turn(true);
                }
            }
            prop_assert_eq!(admission.waiting_flows(), 0);
        }

        #[test]
        fn spilled_data_is_dropped_only_past_its_own_hosts_limit(
            steps in prop::collection::vec((0..4usize, 1..400usize, 0..40usize), 100),
        ) {
            const LIMIT: usize = 2000;
            let mut admission = Admission::new(0, LIMIT, 64 << 20);
            let hosts = [0, 0, 1, 1];
            let queues = hosts.map(|host| admission.open_accounts(&peer(host)));
            let mut kept = Vec::<(u8, Box<Spilled>)>::new();
            for (queue, length, finished) in steps {
                let (host, accounts, data) = (hosts[queue], &queues[queue], vec![7; length]);
                let own = kept.iter().filter(|(other, _)| *other == host);
                let held: usize = own.filter_map(|(_, copy)| copy.data()).map(<[u8]>::len).sum();
                let flow = admission.flow(accounts, Purpose::Transfer, Some(queue));
                let mut copy = Spilled::new(&data);
                admission.enqueue(accounts, &flow, request(host, 0), std::iter::once(&mut *copy));
                prop_assert_eq!(copy.data(), (held + length <= LIMIT).then_some(&data[..]));
                kept.push((host, copy));
                if finished < kept.len() {
                    kept.swap_remove(finished);
                }
            }
            drop(kept);
            prop_assert!(queues.iter().all(|it| it.spill.bytes() + it.host.spill.bytes() == 0));
        }
    }
}

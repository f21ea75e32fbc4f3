//! Who may have a worker's memory for transfers, and who waits.
//!
//! A host may hold at most half of it. The last quarter is only for hosts that hold nothing, so
//! hosts that stall cannot shut the others out. Each host waits in a line of its own, and the lines
//! take turns.
//!
//! Data in a capsule comes unasked, into memory that receives and keep-alives need too. Requests may
//! keep a quarter of that. Beyond it, as when a drive has stalled, their data is set aside on the heap
//! and they wait in line like any other.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};

use farblock_fabric::io::Owner;
use farblock_fabric::{Account, Buf, Purpose};
use farblock_nvme::Nqn;

use crate::context::RequestId;

/// One host's part of one worker's memory.
pub(crate) struct Share {
    pub account: Rc<Account>,
    line: RefCell<VecDeque<RequestId>>,
}

impl Share {
    fn new(account: Rc<Account>) -> Rc<Self> {
        Rc::new(Self { account, line: RefCell::default() })
    }

    /// The request that has waited longest.
    pub(crate) fn first(&self) -> Option<RequestId> {
        self.line.borrow().front().copied()
    }
}

pub(crate) struct Admission {
    /// For the small data of admin commands, which has memory of its own and no limits.
    pub small: Rc<Share>,
    /// The in-capsule data that requests are keeping.
    capsules: Rc<Account>,
    hosts: BTreeMap<Nqn, Weak<Share>>,
    total: Rc<Account>,
    /// The shares whose lines are not empty.
    waiting: VecDeque<Rc<Share>>,
}

impl Admission {
    pub(crate) fn new() -> Self {
        let small = Share::new(Account::new(None));
        Self {
            small,
            capsules: Account::new(None),
            hosts: BTreeMap::new(),
            total: Account::new(None),
            waiting: VecDeque::new(),
        }
    }

    pub(crate) fn share_of(&mut self, host: &Nqn) -> Rc<Share> {
        self.hosts.get(host).and_then(Weak::upgrade).unwrap_or_else(|| {
            let share = Share::new(Account::new(Some(self.total.clone())));
            self.hosts.retain(|_, share| share.strong_count() > 0);
            self.hosts.insert(host.clone(), Rc::downgrade(&share));
            share
        })
    }

    /// The share that memory for `purpose` counts against, for a request of `host`'s.
    pub(crate) fn share_for<'a>(&'a self, purpose: Purpose, host: &'a Rc<Share>) -> &'a Rc<Share> {
        if purpose == Purpose::Capsule { &self.small } else { host }
    }

    /// Lets a request keep the buffer that its data came in, out of `capacity` for such buffers.
    /// Or else frees it, and gives a copy.
    pub(crate) fn keep(&self, data: Buf, capacity: usize) -> Result<Buf, Box<[u8]>> {
        match self.capsules.bytes() < capacity / 4 {
            true => Ok(data.charged_to(&self.capsules)),
            false => Err((*data).into()),
        }
    }

    /// Whether a host may have `bytes` more, out of `capacity` in all.
    pub(crate) fn allows(&self, share: &Share, bytes: usize, capacity: usize) -> bool {
        let held = share.account.bytes();
        held == 0
            || held + bytes <= capacity / 2 && self.total.bytes() + bytes <= capacity - capacity / 4
    }

    /// Whether a host that has much less than it may is waiting for what others hold.
    pub(crate) fn is_under_pressure(&self, capacity: usize) -> bool {
        self.waiting.iter().any(|share| share.account.bytes() <= capacity / 4)
    }

    pub(crate) fn enqueue(&mut self, share: &Rc<Share>, request: RequestId) {
        let mut line = share.line.borrow_mut();
        if line.is_empty() {
            self.waiting.push_back(share.clone());
        }
        line.push_back(request);
    }

    /// How many lines there are.
    pub(crate) fn lines(&self) -> usize {
        self.waiting.len()
    }

    /// The first request of the line whose turn it is.
    pub(crate) fn next(&self) -> Option<RequestId> {
        self.waiting.front()?.first()
    }

    /// Ends that line's turn.
    pub(crate) fn rotate(&mut self, admitted: bool) {
        let Some(share) = self.waiting.pop_front() else { return };
        if admitted {
            share.line.borrow_mut().pop_front();
        }
        if share.first().is_some() {
            self.waiting.push_back(share);
        }
    }

    /// Takes a queue's requests out of the lines.
    pub(crate) fn forget(&mut self, owner: Owner) {
        self.waiting.retain(|share| {
            share.line.borrow_mut().retain(|request| request.owner != owner);
            share.first().is_some()
        });
    }
}

//! Who may have a worker's memory for transfers, and who waits.
//!
//! A host may hold half of it, and so may a namespace, but one host's requests to one namespace a
//! little less. The last quarter is only for a host that holds nothing for the namespace that it
//! asks of. So neither hosts nor drives that stall can shut the others out. Each host waits for each
//! namespace in a line of its own, and the lines take turns. `pacing` holds lines back too.
//!
//! Data in a capsule comes unasked, into memory that receives and keep-alives need too. Requests may
//! keep a quarter of that. Beyond it, as when a drive has stalled, their data is set aside on the heap
//! and they wait in line like any other.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};

use farblock_fabric::{Account, Buf, Purpose};
use farblock_nvme::Nqn;

use crate::context::RequestId;
use crate::pacing::Pace;

/// What one host's requests to one namespace have of one worker's memory.
pub(crate) struct Share {
    pub account: Rc<Account>,
    host: Rc<Account>,
    namespace: Rc<Account>,
    line: RefCell<VecDeque<RequestId>>,
    /// `None` for admin data.
    pub pace: Option<Pace>,
}

impl Share {
    fn new(host: Rc<Account>, namespace: Rc<Account>, pace: Option<Pace>) -> Rc<Self> {
        let account = Account::new(&[&host, &namespace]);
        Rc::new(Self { account, host, namespace, line: RefCell::default(), pace })
    }

    /// The request that has waited longest.
    pub(crate) fn first(&self) -> Option<RequestId> {
        self.line.borrow().front().copied()
    }
}

/// One host's shares, by the index of the namespace. That of large admin data has none.
pub(crate) struct Shares {
    account: Rc<Account>,
    all: RefCell<BTreeMap<Option<usize>, Rc<Share>>>,
}

impl Default for Shares {
    fn default() -> Self {
        Self { account: Account::new(&[]), all: RefCell::default() }
    }
}

pub(crate) struct Admission {
    /// For the small data of admin commands, which has memory of its own and no limits.
    small: Rc<Share>,
    /// The in-capsule data that requests are keeping.
    capsules: Rc<Account>,
    hosts: BTreeMap<Nqn, Weak<Shares>>,
    namespaces: BTreeMap<Option<usize>, Rc<Account>>,
    total: Rc<Account>,
    /// The shares whose lines are not empty.
    waiting: VecDeque<Rc<Share>>,
}

impl Admission {
    pub(crate) fn new() -> Self {
        Self {
            small: Share::new(Account::new(&[]), Account::new(&[]), None),
            capsules: Account::new(&[]),
            hosts: BTreeMap::new(),
            namespaces: BTreeMap::new(),
            total: Account::new(&[]),
            waiting: VecDeque::new(),
        }
    }

    pub(crate) fn shares_of(&mut self, host: &Nqn) -> Rc<Shares> {
        self.hosts.get(host).and_then(Weak::upgrade).unwrap_or_else(|| {
            let shares = Rc::default();
            self.hosts.retain(|_, shares| shares.strong_count() > 0);
            self.hosts.insert(host.clone(), Rc::downgrade(&shares));
            shares
        })
    }

    /// The share that a request's memory counts against.
    pub(crate) fn share(
        &mut self,
        purpose: Purpose,
        host: &Shares,
        namespace: Option<usize>,
        pace: impl FnOnce() -> Option<Pace>,
    ) -> Rc<Share> {
        if purpose == Purpose::Capsule {
            return self.small.clone();
        }
        let new = || {
            let account =
                self.namespaces.entry(namespace).or_insert_with(|| Account::new(&[&self.total]));
            Share::new(host.account.clone(), account.clone(), pace())
        };
        host.all.borrow_mut().entry(namespace).or_insert_with(new).clone()
    }

    /// The index of a namespace that has gone may come to mean another.
    pub(crate) fn forget_idle_shares(&mut self) {
        for shares in self.hosts.values().filter_map(Weak::upgrade) {
            shares.all.borrow_mut().retain(|_, it| it.account.bytes() > 0 || it.first().is_some());
        }
    }

    /// Lets a request keep the buffer that its data came in, out of `capacity` for such buffers.
    /// Or else frees it, and gives a copy.
    pub(crate) fn keep(&self, data: Buf, capacity: usize) -> Result<Buf, Box<[u8]>> {
        match self.capsules.bytes() < capacity / 4 {
            true => Ok(data.charged_to(&self.capsules)),
            false => Err((*data).into()),
        }
    }

    /// Whether a share may have `bytes` more, out of `capacity` in all. If its drive is idle, what
    /// others hold for it is not the drive's doing.
    pub(crate) fn allows(&self, share: &Share, bytes: usize, capacity: usize, idle: bool) -> bool {
        let fits = |account: &Account, eighths| account.bytes() + bytes <= capacity / 8 * eighths;
        if share.account.bytes() == 0 {
            let has_room = |account: &Account| account.bytes() == 0 || fits(account, 5);
            has_room(&share.host) && (idle || has_room(&share.namespace))
        } else {
            fits(&share.account, 3)
                && fits(&share.host, 4)
                && fits(&share.namespace, 4)
                && fits(&self.total, 6)
        }
    }

    /// Whether a host that has much less than it may is waiting for what others hold.
    pub(crate) fn is_under_pressure(&self, capacity: usize) -> bool {
        let mut short =
            self.waiting.iter().filter(|it| !it.pace.as_ref().is_some_and(Pace::is_held));
        short.any(|share| share.host.bytes() <= capacity / 4)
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

    /// Takes requests out of the lines.
    pub(crate) fn forget(&mut self, is_gone: impl Fn(&RequestId) -> bool) {
        self.waiting.retain(|share| {
            share.line.borrow_mut().retain(|request| !is_gone(request));
            share.first().is_some()
        });
    }
}

//! Who may have a worker's memory for transfers, and who waits.
//!
//! A host may hold half of it, and so may a namespace, but one host's requests to one namespace a
//! little less. The last quarter is only for a host that holds nothing for the namespace that it
//! asks of, and the last sixteenth only for short transfers. So neither hosts nor drives that stall
//! can shut the others out. Each host waits for each namespace in a line of its own, and the lines
//! take turns. `pacing` holds lines back too.
//!
//! The memory for capsules must never run out, since keep-alives need it over RDMA. So all that stays
//! in it has a bound, in 32nds: 20 for posted receives, 6 for the data that came with requests, 2 for
//! small admin data, and 1 for capsules that have partly come over TCP. Data that may not stay, as
//! when a drive has stalled, goes [`aside`](crate::aside).

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};

use farblock_fabric::target::MAX_TRANSFER_BYTES;
use farblock_fabric::{Account, Buf, Purpose};

use crate::aside::{Holder, Room, SetAside, Total};
use crate::handles::RequestId;
use crate::listen::limits::Peer;
use crate::pacing::Pace;

/// The longest transfer that counts as short.
const SHORT_BYTES: usize = 128 << 10;

/// What one host's requests to one namespace have of one worker's memory.
pub(crate) struct Share {
    purpose: Purpose,
    pub account: Rc<Account>,
    host: Rc<Account>,
    namespace: Rc<Account>,
    line: RefCell<VecDeque<RequestId>>,
    /// `None` for admin data.
    pub pace: Option<Pace>,
}

impl Share {
    fn new(purpose: Purpose, parents: [&Rc<Account>; 2], pace: Option<Pace>) -> Rc<Self> {
        let (account, [host, namespace]) = (Account::new(&parents), parents.map(Rc::clone));
        Rc::new(Self { purpose, account, host, namespace, line: RefCell::default(), pace })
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
    /// For the small data of admin commands, which is in the memory for capsules.
    small: Rc<Share>,
    aside: Total,
    overdraft: Total,
}

pub(crate) struct Admission {
    /// Every host's small admin data.
    small: Rc<Account>,
    /// The in-capsule data that requests are keeping.
    capsules: Rc<Account>,
    /// How much may be set aside, and how much is: in all, and for each namespace.
    pub room: Room,
    aside: Total,
    aside_for: BTreeMap<Option<usize>, Total>,
    /// How many queues have set some aside.
    pub holders: Total,
    hosts: BTreeMap<Peer, Weak<Shares>>,
    namespaces: BTreeMap<Option<usize>, Rc<Account>>,
    total: Rc<Account>,
    /// The shares whose lines are not empty.
    waiting: VecDeque<Rc<Share>>,
}

impl Admission {
    pub(crate) fn new(room: Room) -> Self {
        Self {
            small: Account::new(&[]),
            capsules: Account::new(&[]),
            room,
            aside: Total::default(),
            aside_for: BTreeMap::new(),
            holders: Total::default(),
            hosts: BTreeMap::new(),
            namespaces: BTreeMap::new(),
            total: Account::new(&[]),
            waiting: VecDeque::new(),
        }
    }

    pub(crate) fn shares_of(&mut self, host: &Peer) -> Rc<Shares> {
        self.hosts.get(host).and_then(Weak::upgrade).unwrap_or_else(|| {
            let shares = Rc::new(Shares {
                account: Account::new(&[]),
                all: RefCell::default(),
                small: Share::new(Purpose::Capsule, [&Account::new(&[]), &self.small], None),
                aside: Total::default(),
                overdraft: Total::default(),
            });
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
            return host.small.clone();
        }
        let new = || {
            let account =
                self.namespaces.entry(namespace).or_insert_with(|| Account::new(&[&self.total]));
            Share::new(purpose, [&host.account, account], pace())
        };
        host.all.borrow_mut().entry(namespace).or_insert_with(new).clone()
    }

    /// A share is paced by the drive that its index meant when it was made, and that can change.
    pub(crate) fn forget_idle_shares(&mut self) {
        for shares in self.hosts.values().filter_map(Weak::upgrade) {
            shares.all.borrow_mut().retain(|_, it| it.account.bytes() > 0 || it.first().is_some());
        }
    }

    /// Lets a request keep the buffer that its data came in, out of `capacity` for such buffers.
    /// Or else frees it, and gives a copy.
    pub(crate) fn keep(&self, data: Buf, capacity: usize) -> Result<Buf, Box<SetAside>> {
        match self.capsules.bytes() + data.len() <= capacity / 32 * 6 {
            true => Ok(data.charged_to(&self.capsules)),
            false => Err(SetAside::new(&data)),
        }
    }

    /// The request that has this copy must wait.
    pub(crate) fn park(
        &mut self,
        copy: &mut SetAside,
        (host, queue): (&Shares, &Rc<Holder>),
        namespace: Option<usize>,
    ) {
        let namespace = self.aside_for.entry(namespace).or_default();
        copy.park(self.room, [&self.aside, &host.aside, namespace], &host.overdraft, queue);
    }

    /// Whether a share may have `bytes` more, out of `capacity` for its purpose. If its drive is
    /// idle, what others hold for it is not the drive's doing.
    pub(crate) fn allows(&self, share: &Share, bytes: usize, capacity: usize, idle: bool) -> bool {
        let fits = |account: &Account, eighths| account.bytes() + bytes <= capacity / 8 * eighths;
        if share.purpose == Purpose::Capsule {
            let (own, all) = (share.account.bytes() + bytes, self.small.bytes() + bytes);
            all <= capacity / 16 && (own == bytes || own <= capacity / 64 && all <= capacity / 32)
        } else if share.account.bytes() == 0 {
            let has_room = |account: &Account| account.bytes() == 0 || fits(account, 5);
            // The smallest pool has only two of the longest transfers, and can spare neither.
            let leaves_some = self.total.bytes() + bytes <= capacity / 16 * 15
                || self.total.bytes() <= MAX_TRANSFER_BYTES;
            has_room(&share.host)
                && (idle || has_room(&share.namespace))
                && (bytes <= SHORT_BYTES || leaves_some || share.namespace.bytes() == 0)
        } else {
            fits(&share.account, 3)
                && fits(&share.host, 4)
                && fits(&share.namespace, 4)
                && fits(&self.total, 6)
        }
    }

    /// Whether a host that has much less than it may is waiting for what others hold. One that
    /// `is_stalled` itself could do nothing with more.
    pub(crate) fn is_under_pressure(
        &self,
        capacity: usize,
        is_stalled: impl Fn(RequestId) -> bool,
    ) -> bool {
        let mut short =
            self.waiting.iter().filter(|it| !it.pace.as_ref().is_some_and(Pace::is_held));
        let little = |it: &Share| if it.purpose == Purpose::Capsule { 0 } else { capacity / 4 };
        short.any(|it| it.host.bytes() <= little(it) && !it.first().is_some_and(&is_stalled))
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

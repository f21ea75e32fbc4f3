//! In-capsule data that has had to leave the pool while its command waits.
//!
//! Such data arrives unasked, so the target cannot make it wait at the host. Once the budget for
//! capsules is used up, it is copied to the heap, which needs no pinning. Each host has a limit of
//! its own there, which no other host can use up. Past that limit the data is dropped. Its command
//! still waits for its turn and only then gets a path error, so that the host does not resend it
//! before there is room.
//!
//! Over TCP it seldom comes to that, because a queue that has spilled much is left unread.

use std::rc::Rc;

use farblock_fabric::Account;

/// What each host may spill on a worker: over RDMA, 32 of the deepest queues full of small writes.
pub(crate) const HOST_SPILL_BYTES: usize = 32 << 20;

/// Once a host has spilled half of its limit, or as much as the budget for capsules if that is less,
/// each of its TCP queues that has spilled more than this is not read until some has been written.
pub(super) const QUEUE_SPILL_BYTES: usize = 64 << 10;

/// A copy of one command's in-capsule data.
pub(crate) struct Spilled {
    /// `None` once it has been dropped.
    data: Option<Box<[u8]>>,
    /// The account that it is charged to, once its command waits.
    account: Option<Rc<Account>>,
}

impl Spilled {
    /// A copy that is not charged yet. A connection has at most two such, those of a fused pair.
    pub(super) fn new(data: &[u8]) -> Box<Self> {
        let mut copy = Vec::new();
        let data = copy.try_reserve_exact(data.len()).ok().map(|()| {
            copy.extend_from_slice(data);
            copy.into()
        });
        Box::new(Self { data, account: None })
    }

    /// `None` if the data has been dropped.
    pub(crate) fn data(&self) -> Option<&[u8]> {
        self.data.as_deref()
    }

    fn len(&self) -> usize {
        self.data().map_or(0, <[u8]>::len)
    }

    /// Charges the data to `account`, or drops it if it needs more than `room`.
    pub(super) fn charge(&mut self, account: &Rc<Account>, room: usize) {
        if self.len() > room {
            self.data = None;
        }
        account.add(self.len() as isize);
        self.account = Some(account.clone());
    }
}

impl Drop for Spilled {
    fn drop(&mut self) {
        if let Some(account) = &self.account {
            account.add(-(self.len() as isize));
        }
    }
}

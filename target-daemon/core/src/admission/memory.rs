//! The one rule by which a worker shares out buffer memory.
//!
//! It applies to two budgets: the pool's memory for transfers, and the part of its memory for
//! capsules that requests may hold. A flow is one host's requests to one namespace.
//!
//! - **Quota.** A host may hold half of a budget, and so may a namespace. A flow may hold only as
//!   much as it leaves free outside the reserve, so that the next flow finds room for a deep queue.
//! - **Reserve.** The last quarter serves only flows that hold nothing, and for these it extends
//!   the quotas too. So however much stalled hosts or drives hold, others get a command at a time.
//!   Long transfers leave the last quarter of the reserve to short ones.
//!
//! # The invariant
//!
//! Every pool buffer of a request is charged to a budget until it is dropped, and no budget is
//! exceeded. Each flow has at most one request that was served from the reserve. The only other data
//! that a request holds is [`Spilled`], within a limit for each host. So a worker's
//! requests hold at most its pool, plus that limit for each connected host.

use std::rc::Rc;

use farblock_fabric::target::MAX_TRANSFER_BYTES;
use farblock_fabric::{Account, Purpose};

const SHORT_BYTES: usize = 128 << 10;

/// What a budget's accounts hold now, as they concern one flow.
#[derive(Clone, Copy, Debug)]
pub(super) struct Usage {
    pub flow: usize,
    pub host: usize,
    pub namespace: usize,
    pub total: usize,
}

/// The memory of one purpose that requests may hold.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    pub bytes: usize,
}

impl Budget {
    /// The budget in a part of the pool that has `capacity` bytes.
    #[inline]
    pub(super) fn new(purpose: Purpose, capacity: usize) -> Self {
        match purpose {
            Purpose::Transfer => Self { bytes: capacity },
            // The transports need the rest to receive into, or a keep-alive could find no room.
            Purpose::Capsule => Self { bytes: capacity / 4 },
        }
    }

    fn quota(self) -> usize {
        self.bytes / 2
    }

    pub(super) fn reserve(self) -> usize {
        self.bytes / 4
    }

    /// Whether the budget can hold `total` bytes without its reserve.
    #[inline]
    pub(super) fn fits_outside_reserve(self, total: usize) -> bool {
        total + self.reserve() <= self.bytes
    }

    /// Whether so little is held in `total` that [`Self::allows`] has nothing to refuse.
    #[inline]
    pub(super) fn is_ample_for(self, total: usize) -> bool {
        total <= self.bytes / 4
    }

    #[inline(never)]
    pub(super) fn allows(self, used: Usage, bytes: usize, drive_is_idle: bool) -> bool {
        let total = used.total + bytes;
        if used.flow > 0 {
            return used.host.max(used.namespace) + bytes <= self.quota()
                && self.fits_outside_reserve(total + used.flow + bytes);
        }
        let within_quota = |held| held == 0 || held + bytes <= self.quota() + self.reserve();
        // The smallest pool has room for only two of the longest transfers. Another host or
        // namespace must get the second, even if a stalled one has the first.
        let may_empty_reserve =
            bytes <= SHORT_BYTES || used.namespace == 0 || used.total <= MAX_TRANSFER_BYTES;
        let to_leave = if may_empty_reserve { 0 } else { self.reserve() / 4 };
        total + to_leave <= self.bytes
            && within_quota(used.host)
            // A namespace's quota guards against its drive. If that is idle, hosts hold the memory.
            && (drive_is_idle || within_quota(used.namespace))
    }
}

/// What each host may spill on a worker: over RDMA, 32 of the deepest queues full of small writes.
pub(crate) const HOST_SPILL_BYTES: usize = 32 << 20;

/// Once a host has spilled half of its limit, or as much as the budget for capsules if that is less,
/// each of its TCP queues that has spilled more than this is not read until some has been written.
pub(super) const QUEUE_SPILL_BYTES: usize = 64 << 10;

/// A copy of in-capsule data that has had to leave the pool while its command waits.
///
/// Such data arrives unasked, so the target cannot make it wait at the host. Once the budget for
/// capsules is used up, it is copied to the heap, which needs no pinning. Each host has a limit of
/// its own there, which no other host can use up. Past that limit the data is dropped. Its command
/// still waits for its turn and only then gets a path error, so that the host does not resend it
/// before there is room.
///
/// Over TCP it seldom comes to that, because a queue that has spilled much is left unread.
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MIB: usize = 1 << 20;

    /// A host and a namespace.
    type Flow = (u8, u8);

    /// A budget, and the requests that hold some of it.
    struct Model {
        budget: Budget,
        held: Vec<(Flow, usize)>,
    }

    impl Model {
        fn new(mebibytes: usize) -> Self {
            Self { budget: Budget::new(Purpose::Transfer, mebibytes * MIB), held: Vec::new() }
        }

        fn usage(&self, flow: Flow) -> Usage {
            let sum = |counts: &dyn Fn(Flow) -> bool| {
                self.held.iter().filter(|it| counts(it.0)).map(|it| it.1).sum()
            };
            Usage {
                flow: sum(&|other| other == flow),
                host: sum(&|other| other.0 == flow.0),
                namespace: sum(&|other| other.1 == flow.1),
                total: sum(&|_| true),
            }
        }

        fn take(&mut self, flow: Flow, bytes: usize, drive_is_idle: bool) -> bool {
            let is_allowed = self.budget.allows(self.usage(flow), bytes, drive_is_idle);
            assert!(is_allowed || !self.budget.is_ample_for(self.usage(flow).total + bytes));
            self.held.extend(is_allowed.then_some((flow, bytes)));
            is_allowed
        }

        /// Takes up to 60 transfers of 1 MiB, and says how many it got.
        fn fill(&mut self, flow: Flow, drive_is_idle: bool) -> usize {
            (0..60).take_while(|_| self.take(flow, MIB, drive_is_idle)).count()
        }
    }

    fn size() -> impl Strategy<Value = usize> {
        (12..=20).prop_map(|shift| 1usize << shift)
    }

    #[test]
    fn a_stalled_host_or_drive_leaves_the_others_a_deep_queue() {
        for other in [(1, 0), (0, 1), (1, 1)] {
            let mut model = Model::new(96);
            assert_eq!(model.fill((0, 0), false), 36);
            assert!(model.fill(other, false) >= 12, "{other:?}");
        }
    }

    #[test]
    fn twenty_four_stalled_hosts_leave_room_for_the_longest_transfer_by_default() {
        let mut model = Model::new(192);
        (0..24).for_each(|host| _ = model.fill((host, 0), true));
        assert!(model.take((24, 0), MIB, false));
    }

    #[test]
    fn one_stalled_transfer_leaves_another_host_the_rest_of_the_smallest_pool() {
        let mut model = Model::new(2);
        assert_eq!([model.fill((0, 0), true), model.fill((1, 0), true)], [1, 1]);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn the_budget_is_never_exceeded_and_only_first_requests_use_the_reserve(
            mebibytes in 2..24usize,
            steps in prop::collection::vec(((0..6u8, 0..4u8), size(), any::<bool>(), 0..200usize), 300),
        ) {
            let (mut model, capacity) = (Model::new(mebibytes), mebibytes * MIB);
            for (flow, bytes, drive_is_idle, finished) in steps {
                if model.take(flow, bytes, drive_is_idle) {
                    let used = model.usage(flow);
                    prop_assert!(used.total <= capacity);
                    prop_assert!(used.host <= capacity / 4 * 3);
                    if used.flow > bytes {
                        prop_assert!(used.total <= capacity / 4 * 3);
                        prop_assert!(used.host.max(used.namespace) <= capacity / 2);
                    }
                }
                if finished < model.held.len() {
                    model.held.swap_remove(finished);
                }
            }
            model.held.clear();
            prop_assert!(model.take((0, 0), 2 * MIB, false), "the longest Compare must fit");
        }

        #[test]
        fn one_stalled_host_or_drive_shuts_nobody_else_out(
            mebibytes in 4..24usize,
            host_has_stalled: bool,
            requests in prop::collection::vec((0..50u8, size()), 300),
        ) {
            let mut model = Model::new(mebibytes);
            for (other, bytes) in requests {
                let flow = if host_has_stalled { (0, other) } else { (other, 0) };
                model.take(flow, bytes, host_has_stalled);
            }
            prop_assert!(model.take((1, 99), MIB, false));
        }

        #[test]
        fn any_number_of_hosts_that_stall_long_transfers_leave_room_for_a_short_one(
            mebibytes in 2..24usize,
            requests in prop::collection::vec((0..100u8, 1..=4usize), 300),
        ) {
            let mut model = Model::new(mebibytes);
            for (host, quarters) in requests {
                model.take((host, 0), quarters * MIB / 4, true);
            }
            prop_assert!(model.take((100, 0), SHORT_BYTES, true));
        }
    }
}

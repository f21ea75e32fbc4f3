//! What a test can ask of its own process's card, beyond what a real library offers.

use std::sync::atomic::Ordering::Relaxed;

use crate::queue_pair::{HAS_HELD_READ, HOLDS_READS};
use crate::{memory, sys};

/// Makes peers' RDMA READs of this process wait, with all that follows them, or lets them go on.
#[unsafe(no_mangle)]
pub extern "C" fn farblock_card_hold_reads(holds: bool) {
    HOLDS_READS.store(holds, Relaxed);
}

/// Whether an RDMA READ has ever been made to wait in that way.
#[unsafe(no_mangle)]
pub extern "C" fn farblock_card_has_held_read() -> bool {
    HAS_HELD_READ.load(Relaxed)
}

/// Counts the regions of `length` bytes. If there are any, it gives the remote key of one.
#[unsafe(no_mangle)]
pub extern "C" fn farblock_card_find_regions(length: usize, remote_key: &mut u32) -> usize {
    let keys = memory::remote_keys(length as u64);
    *remote_key = keys.first().copied().unwrap_or_default();
    keys.len()
}

/// Counts the regions that were registered without relaxed ordering.
#[unsafe(no_mangle)]
pub extern "C" fn farblock_card_strictly_ordered_regions() -> usize {
    memory::count_without(sys::IBV_ACCESS_RELAXED_ORDERING)
}

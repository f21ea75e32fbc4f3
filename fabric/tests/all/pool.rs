//! Buffers never overlap, and all of their memory comes back.

use farblock_fabric::{Account, Buf, CHUNK_BYTES, Pool, PoolSize, Purpose, SplitBuffer};
use proptest::prelude::*;

fn pool() -> Pool {
    let size = PoolSize { transfer_bytes: 6 * CHUNK_BYTES, capsule_bytes: CHUNK_BYTES / 4 };
    let mut pool = Pool::new(size).unwrap();
    while pool.grow(Purpose::Transfer).or_else(|| pool.grow(Purpose::Capsule)).is_some() {}
    pool
}

fn length() -> impl Strategy<Value = usize> {
    prop_oneof![1..20_000usize, 1..CHUNK_BYTES, 1..3 * CHUNK_BYTES]
}

proptest! {
    #[test]
    fn buffers_are_aligned_apart_and_within_one_chunk(
        steps in prop::collection::vec((length(), any::<bool>(), any::<prop::sample::Index>()), 1..80),
    ) {
        let (mut pool, account, mut live) = (pool(), Account::new(&[]), Vec::<Buf>::new());
        for (bytes, small, victim) in steps {
            let purpose = if small { Purpose::Capsule } else { Purpose::Transfer };
            if bytes % 3 == 0 && !live.is_empty() {
                live.swap_remove(victim.index(live.len()));
            }
            let Some(new) = pool.take(purpose, bytes) else {
                if !live.is_empty() {
                    live.swap_remove(victim.index(live.len()));
                }
                continue;
            };
            let range = new.as_ptr_range();
            prop_assert_eq!((new.len(), range.start as usize % 4096), (bytes, 0));
            // Direct I/O refuses a block that straddles two of the machine's pages.
            let block = (1 << bytes.ilog2()).min(rustix::param::page_size());
            prop_assert_eq!(range.start as usize % block, 0);
            prop_assert_eq!(new.contiguous_bytes(), bytes.min(CHUNK_BYTES));
            let mut others = live.iter().map(|other| other.as_ptr_range());
            prop_assert!(others.all(|other| other.end <= range.start || range.end <= other.start));
            live.push(new.charged_to(&account));
            // Counting empties the free lists, and most steps must find them in use.
            if bytes % 8 == 0 {
                prop_assert_eq!(account.bytes(), pool.used_bytes());
            }
        }
        live.clear();
        prop_assert_eq!((pool.used_bytes(), account.bytes()), (0, 0));
        prop_assert!(pool.take(Purpose::Transfer, 6 * CHUNK_BYTES).is_some());
    }

    #[test]
    fn the_parts_of_a_buffer_make_up_the_whole(cuts in prop::collection::vec(1..9000usize, 0..20)) {
        let mut pool = pool();
        let mut rest = pool.take(Purpose::Transfer, cuts.iter().sum::<usize>() + 1).unwrap();
        let mut lender = SplitBuffer::new(&mut rest);
        let mut parts: Vec<_> = cuts.iter().map(|&bytes| lender.cut(&mut rest, bytes)).collect();
        parts.push(rest);
        let mut expected = Vec::new();
        for (part, mark) in parts.iter_mut().zip(1..) {
            part.fill(mark);
            expected.extend(vec![mark; part.len()]);
        }
        parts.into_iter().rev().for_each(|part| lender.take_back(part));
        prop_assert_ne!(pool.used_bytes(), 0);
        prop_assert_eq!(&*lender.finish(), expected);
        prop_assert_eq!(pool.used_bytes(), 0);
    }
}

#[test]
fn the_pages_of_short_buffers_serve_any_size_once_those_are_dropped() {
    let mut pool = pool();
    let all = Vec::from_iter(std::iter::from_fn(|| pool.take(Purpose::Transfer, 4096)));
    assert_eq!(all.len(), 6 * CHUNK_BYTES / 4096);
    drop(all);
    assert!(pool.take(Purpose::Transfer, 6 * CHUNK_BYTES).is_some());
}

#[test]
fn a_burst_of_short_buffers_leaves_later_ones_out_of_the_way_of_the_longest() {
    let size = PoolSize { transfer_bytes: 2 * CHUNK_BYTES, capsule_bytes: 0 };
    let mut pool = Pool::new(size).unwrap();
    while pool.grow(Purpose::Transfer).is_some() {}
    let mut burst = Vec::from_iter(std::iter::from_fn(|| pool.take(Purpose::Transfer, 4096)));
    burst.swap(0, 510);
    drop(burst);
    let _stalled = [(); 2].map(|()| pool.take(Purpose::Transfer, 4096).unwrap());
    assert!(pool.take(Purpose::Transfer, CHUNK_BYTES).is_some());
}

/// Under the sanitiser, a dropped buffer is zeroed anyway.
#[test]
#[cfg(not(asan))]
fn memory_goes_back_to_the_kernel_only_in_whole_huge_pages() {
    let mut pool = pool();
    pool.take(Purpose::Transfer, 6 * CHUNK_BYTES).unwrap().fill(7);
    for chunk in [5, 4, 3] {
        assert_eq!(pool.shrink(Purpose::Transfer), Some(chunk));
    }
    while pool.grow(Purpose::Transfer).is_some() {}
    let whole = pool.take(Purpose::Transfer, 6 * CHUNK_BYTES).unwrap();
    assert_eq!(Vec::from_iter(whole.iter().copied().step_by(CHUNK_BYTES)), [7, 7, 7, 7, 0, 0]);
}

#[test]
fn a_chunk_that_is_in_use_is_not_given_back() {
    let mut pool = pool();
    let mut buffer = pool.take(Purpose::Transfer, CHUNK_BYTES + 1).unwrap();
    buffer.fill(7);
    let released: Vec<_> = std::iter::from_fn(|| pool.shrink(Purpose::Transfer)).collect();
    assert_eq!(released, [5, 4, 3, 2]);
    assert!(buffer.iter().all(|&byte| byte == 7));
}

#[test]
fn giving_back_the_smallest_part_leaves_its_neighbour_alone() {
    let mut pool = pool();
    let mut neighbour = pool.take(Purpose::Transfer, 6 * CHUNK_BYTES).unwrap();
    neighbour.fill(7);
    assert_eq!(pool.shrink(Purpose::Capsule), Some(6));
    assert!(neighbour.iter().all(|&byte| byte == 7));
}

#[test]
#[should_panic = "still in use"]
fn a_buffer_is_not_whole_while_a_part_is_out() {
    let mut part = pool().take(Purpose::Transfer, 4096).unwrap();
    SplitBuffer::new(&mut part).finish();
}

#[test]
fn a_buffer_that_is_lengthened_shows_nothing_of_its_last_user() {
    let mut pool = pool();
    pool.take(Purpose::Transfer, 4096).unwrap().fill(7);
    let mut buffer = pool.take(Purpose::Transfer, 512).unwrap();
    buffer.fill(1);
    buffer.resize(4096);
    assert!(*buffer == [&[1; 512][..], &[0; 3584]].concat());
}

#[test]
fn a_buffer_outlives_its_pool() {
    let mut buffer = pool().take(Purpose::Transfer, CHUNK_BYTES).unwrap();
    buffer.fill(7);
    assert!(buffer.iter().all(|&byte| byte == 7));
}

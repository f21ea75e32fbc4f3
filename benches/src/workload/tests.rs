use std::{iter, slice};

use proptest::prelude::*;

use super::*;
use crate::job::tests::job;

const BLOCK: u64 = 4096;

fn pass(workload: &mut Workload) -> Vec<Access> {
    iter::from_fn(|| workload.next(None)).collect()
}

fn accesses(options: &str, blocks: u64) -> Vec<Access> {
    pass(&mut Workload::new(&job(options), slice::from_ref(&(0..blocks * BLOCK)), 1))
}

fn first_blocks(options: &str, blocks: u64) -> Vec<u64> {
    accesses(options, blocks).iter().map(|access| access.offset / BLOCK).collect()
}

fn share(all: &[Access], which: impl Fn(&Access) -> bool) -> f64 {
    all.iter().filter(|access| which(access)).count() as f64 / all.len() as f64
}

/// Each block's share of 100,000 reads, the most popular first.
fn popularity(distribution: &str, blocks: u64) -> Vec<f64> {
    let options = format!("rw=randread io_size=400000k random_distribution={distribution}");
    let mut shares = vec![0.; blocks as usize];
    first_blocks(&options, blocks).into_iter().for_each(|block| shares[block as usize] += 1e-5);
    shares.sort_by(|a, b| f64::total_cmp(b, a));
    shares
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!((found - expected).abs() < 0.01, "{found} is not {expected}");
}

proptest! {
    #[test]
    fn each_pass_covers_every_block_exactly_once(
        rw in "rw=(read|write|trim|randread|randwrite|randrw|randtrimwrite)",
        sizes in "bs=4k|bsrange=4k-32k|bssplit=4k/20:8k/:32k/",
        first in 0..1000u64,
        blocks in 8..1500u64,
        seed: u64,
    ) {
        let region = first * BLOCK..(first + blocks) * BLOCK;
        let mut workload = Workload::new(&job(&format!("{rw} {sizes}")), slice::from_ref(&region), seed);
        for _ in 0..2 {
            let all = pass(&mut workload);
            let each = |it: &Access| (it.offset..it.offset + it.length).step_by(BLOCK as usize);
            let mut touched: Vec<_> = all.iter().flat_map(each).collect();
            touched.sort_unstable();
            prop_assert!(touched.into_iter().eq(region.clone().step_by(BLOCK as usize)));
            workload.rewind();
        }
    }

    #[test]
    fn every_access_is_aligned_inside_the_region_and_repeatable(
        rw in "rw=(rw|read:8k|write:-8k|randrw|randread:5|randtrim)",
        sizes in "bs=4k|bs=4k,12k|bsrange=8k-32k|bssplit=4k/50:32k/50",
        curve in r"random|zipf:0\.5|zipf:1\.2|pareto:0\.9|normal:99|zoned:50/1:50/99|zoned_abs:100/1g",
        more in "|norandommap|ba=16k|io_size=3m|number_ios=7",
        bytes in 8 * BLOCK..300 * BLOCK,
        seed: u64,
    ) {
        let job = job(&format!("{rw} {sizes} random_distribution={curve} {more}"));
        let mut workload = Workload::new(&job, slice::from_ref(&(BLOCK..BLOCK + bytes)), seed);
        let all = pass(&mut workload.clone());
        prop_assert!(!all.is_empty());
        for &Access { offset, length, .. } in &all {
            prop_assert!(offset >= BLOCK && offset + length <= BLOCK + bytes);
            prop_assert!(offset % BLOCK == 0 && length % BLOCK == 0);
            prop_assert!((BLOCK..=job.largest_block()).contains(&length));
        }
        prop_assert_eq!(all, pass(&mut workload));
    }
}

#[test]
fn sequential_jobs_skip_go_backwards_and_wrap() {
    assert_eq!(first_blocks("rw=write:4k", 6), [0, 2, 4]);
    assert_eq!(first_blocks("rw=read:-8k", 4), [3, 2, 1, 0]);
    assert_eq!(first_blocks("io_size=20k", 3), [0, 1, 2, 0, 1]);
    assert_eq!(first_blocks("number_ios=2", 9), [0, 1]);
}

#[test]
fn a_random_order_has_no_favourite_stride() {
    let blocks = first_blocks("rw=randread", 1 << 16);
    let mut strides = vec![0; 1 << 16];
    blocks
        .windows(2)
        .for_each(|pair| strides[usize::from(pair[1].wrapping_sub(pair[0]) as u16)] += 1);
    assert!(strides.into_iter().all(|count| count < 16));
}

#[test]
fn blockalign_replaces_the_block_size_as_the_grid() {
    for (options, expected) in [("bs=8k ba=4k", &[0, 1, 2, 3][..]), ("bs=512 ba=8k", &[0, 2, 4])] {
        let mut offsets: Vec<_> = accesses(&format!("rw=randread io_size=1m {options}"), 5)
            .iter()
            .map(|it| it.offset)
            .collect();
        offsets.sort_unstable();
        offsets.dedup();
        assert!(offsets.into_iter().eq(expected.iter().map(|block| block * BLOCK)), "{options}");
    }
}

#[test]
fn norandommap_misses_as_many_blocks_as_chance_does() {
    let mut blocks = first_blocks("rw=randread norandommap", 50_000);
    blocks.sort_unstable();
    blocks.dedup();
    assert_near(blocks.len() as f64 / 50_000., 1. - (-1f64).exp());
}

#[test]
fn mixes_splits_and_zones_get_their_shares() {
    let options =
        "rw=randrw rwmixwrite=30 bssplit=4k/60:8k/:16k/ random_distribution=zoned:80/10:20/";
    let all = accesses(options, 100_000);
    assert_near(share(&all, |it| it.direction == Direction::Read), 0.7);
    assert_near(share(&all, |it| it.length == 4096), 0.6);
    assert_near(share(&all, |it| it.length == 16384), 0.2);
    assert_near(share(&all, |it| it.offset < 10_000 * BLOCK), 0.8);
}

#[test]
fn skewed_distributions_follow_their_laws() {
    let zeta: f64 = (1..=50_000).map(|k| f64::from(k).powf(-1.2)).sum();
    let zipf = popularity("zipf:1.2", 50_000);
    assert_near(zipf[0], 1. / zeta);
    assert_near(zipf[1], 2f64.powf(-1.2) / zeta);
    // A fifth of the blocks get four fifths of the reads.
    assert_near(popularity("pareto:0.2", 100)[..20].iter().sum(), 0.8);
    // One deviation either way is a sixth of the blocks.
    assert_near(popularity("normal", 120)[..20].iter().sum(), 0.68);
}

/// The expectation is from fio 3.33, which covers the whole region and not only its first part.
#[test]
fn a_pass_that_is_cut_short_is_carried_on_by_the_next() {
    for rw in ["write", "randwrite"] {
        for limit in ["io_size=16k", "number_ios=4", "io_size=16k time_based runtime=1"] {
            let mut workload = Workload::new(
                &job(&format!("rw={rw} {limit}")),
                slice::from_ref(&(0..16 * BLOCK)),
                1,
            );
            for _ in 0..2 {
                let mut blocks = Vec::new();
                for _ in 0..4 {
                    blocks.extend(pass(&mut workload).iter().map(|it| it.offset / BLOCK));
                    workload.rewind();
                }
                blocks.sort_unstable();
                assert!(blocks.into_iter().eq(0..16), "{rw} {limit}");
            }
        }
    }
}

#[test]
fn a_timed_sequential_mix_reaches_the_end_of_its_region() {
    let mut workload =
        Workload::new(&job("rw=rw time_based runtime=1"), slice::from_ref(&(0..100 * BLOCK)), 1);
    let mut reads = Vec::new();
    for _ in 0..5 {
        reads.extend(pass(&mut workload).into_iter().filter(|it| it.direction == Direction::Read));
        workload.rewind();
    }
    assert!(reads.iter().map(|it| it.offset / BLOCK).take(200).eq((0..100).chain(0..100)));
}

#[test]
fn each_direction_keeps_its_own_size_and_grid() {
    for more in ["", "norandommap", "random_distribution=zipf:1.2"] {
        for Access { direction, offset, length, .. } in
            accesses(&format!("rw=randrw bs=4k,64k {more}"), 1001)
        {
            let size = if direction == Direction::Read { 4096 } else { 65536 };
            assert_eq!((length, offset % size), (size, 0), "{more}");
        }
    }
}

/// fio 3.33 took 12,860 I/Os for this.
#[test]
fn mixed_sizes_take_as_many_ios_as_in_fio_within_a_tenth() {
    let count = accesses("rw=randread bssplit=4k/50:64k/50", 65536).len();
    assert!(count.abs_diff(12_860) < 1286, "{count}");
}

/// The I/Os to a file `a` of 4 blocks and a file `b` of 8, as in `a0 b0`.
fn over_two_files(options: &str, count: usize) -> String {
    let mut workload = Workload::new(&job(options), &[0..4 * BLOCK, 0..8 * BLOCK], 1);
    let all = iter::repeat_with(|| {
        let all = pass(&mut workload);
        workload.rewind();
        all
    });
    let name = |it: Access| format!("{}{}", ["a", "b"][it.file], it.offset / BLOCK);
    Vec::from_iter(all.flatten().take(count).map(name)).join(" ")
}

/// Each order is from the `write_iolog` of fio 3.33.
#[test]
fn several_files_are_served_as_in_fio() {
    let twice = "a0 b0 a1 b1 a2 b2 a3 b3 b4 b5 b6 b7 a0 b0 a1 b1";
    let timed = "time_based runtime=1";
    for (options, expected) in [
        ("loops=2", twice),
        ("io_size=80k", twice),
        (timed, twice),
        ("file_service_type=roundrobin:3", "a0 a1 a2 b0 b1 b2 a3 b3 b4 b5 b6 b7"),
        (
            &format!("file_service_type=sequential {timed}"),
            "a0 a1 a2 a3 b0 b1 b2 b3 b4 b5 b6 b7 a0",
        ),
    ] {
        assert_eq!(over_two_files(options, expected.split(' ').count()), expected, "{options}");
    }
    let files = |options: &str| over_two_files(options, 12).replace(|c: char| c < 'a', "");
    assert_eq!(files("rw=randwrite"), "ababababbbbb");
    assert_eq!(files("rw=randwrite norandommap"), "abababababab");
    assert_eq!(files(&format!("rw=randwrite {timed}")), "abababababab");
}

proptest! {
    #[test]
    fn each_pass_covers_every_block_of_every_file_once(
        rw in "rw=(write|randwrite|randrw) (bs=4k|bsrange=4k-16k)",
        service in "roundrobin|roundrobin:5|random|random:3|sequential",
        lengths in prop::collection::vec(4..40u64, 1..5),
        seed: u64,
    ) {
        let regions = Vec::from_iter(lengths.iter().map(|blocks| BLOCK..(1 + blocks) * BLOCK));
        let job = job(&format!("{rw} file_service_type={service}"));
        let mut workload = Workload::new(&job, &regions, seed);
        let blocks = |file, range: Range<u64>| range.step_by(BLOCK as usize).map(move |it| (file, it));
        for _ in 0..2 {
            let all = pass(&mut workload).into_iter();
            let mut touched =
                Vec::from_iter(all.flat_map(|it| blocks(it.file, it.offset..it.offset + it.length)));
            touched.sort_unstable();
            let expected = regions.iter().enumerate().flat_map(|(file, it)| blocks(file, it.clone()));
            prop_assert!(touched.into_iter().eq(expected));
            workload.rewind();
        }
    }
}

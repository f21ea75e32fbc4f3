//! Tests of the worker, on a fake disk that completes one I/O at a time, in random order.

use std::time::Duration;

use farblock_fabric::Timestamp;

use super::rate_limit::RateLimit;
use super::worker::Worker;
use super::*;
use crate::engine::{Done, Engine, Operation};
use crate::job::Direction;
use crate::job::tests::job;
use crate::workload::Access;

const BYTES: usize = 64 << 12;

#[derive(Default)]
struct FakeDisk {
    data: Vec<u8>,
    in_flight: Vec<(usize, Operation<Vec<u8>>)>,
    done: Option<Done<Vec<u8>>>,
    deepest: usize,
    /// The file of each flush. All files are parts of `data`.
    flushed: Vec<usize>,
    writes: u64,
    /// Which write is acknowledged but not done, counting from 1.
    lost_write: u64,
    unreadable: Option<u64>,
}

impl Engine for &mut FakeDisk {
    type Buffer = Vec<u8>;

    fn buffer(&mut self, _pool: usize, bytes: usize) -> Option<Vec<u8>> {
        Some(vec![0; bytes])
    }

    fn submit(&mut self, file: usize, operation: Operation<Vec<u8>>, token: usize) {
        self.flushed.extend(matches!(operation, Operation::Flush).then_some(file));
        self.in_flight.push((token, operation));
        self.deepest = self.deepest.max(self.in_flight.len());
    }

    fn wait(&mut self, _: Timestamp) {
        let (token, operation) =
            self.in_flight.swap_remove(fastrand::usize(..self.in_flight.len()));
        let (result, buffer) = match operation {
            Operation::Read { offset, buffer } if self.unreadable == Some(offset) => {
                (Err(Failure::new(libc::EIO, "bad block")), Some(buffer))
            }
            Operation::Read { offset, buffer } => {
                (Ok(()), Some(self.data[offset as usize..][..buffer.len()].to_vec()))
            }
            Operation::Write { offset, buffer, .. } => {
                self.writes += 1;
                if self.writes != self.lost_write {
                    self.data[offset as usize..][..buffer.len()].copy_from_slice(&buffer);
                }
                (Ok(()), Some(buffer))
            }
            Operation::Trim { offset, length } => {
                self.data[offset as usize..][..length as usize].fill(0);
                (Ok(()), None)
            }
            Operation::Flush => (Ok(()), None),
        };
        self.done = Some(Done { token, result, buffer });
    }

    fn completion(&mut self) -> Option<Done<Vec<u8>>> {
        self.done.take()
    }
}

fn run(options: &str, disk: &mut FakeDisk) -> Outcome {
    fastrand::seed(1);
    disk.data.resize(BYTES, 0);
    let (job, stop, control) = (&job(options), &AtomicBool::new(false), &Control::default());
    let each = (BYTES / job.files()) as u64;
    let regions = &Vec::from_iter((0..BYTES as u64).step_by(each as usize).map(|it| it..it + each));
    let working_sets = vec![WorkingSet { seed: 1, writes: 4 }];
    let (awaited, share, log, is_watched) = Default::default();
    let (seed, stamp) = (1, 1);
    let setup = Setup {
        job,
        regions,
        seed,
        stamp,
        working_sets,
        stop,
        control,
        awaited,
        share,
        log,
        is_watched,
    };
    let outcome = Worker::new(&mut *disk, setup).unwrap().run(|| {});
    assert!(disk.in_flight.is_empty());
    outcome
}

#[test]
fn a_job_does_just_the_io_that_it_names() {
    for (options, expected) in [
        ("rw=randread loops=3", [192, 0, 0, 0]),
        ("rw=write fsync=16", [0, 64, 0, 4]),
        ("rw=write end_fsync=1", [0, 64, 0, 1]),
        ("rw=trim bs=8k", [0, 0, 32, 0]),
        ("rw=randtrimwrite verify=md5", [64, 64, 64, 0]),
        ("rw=randwrite norandommap verify=crc32c loops=2", [128, 128, 0, 0]),
        ("rw=write verify=crc32c do_verify=0", [0, 64, 0, 0]),
        ("rw=randwrite verify=md5 verify_backlog=10 end_fsync=1", [64, 64, 0, 1]),
        (
            "rw=randwrite verify=md5 verify_backlog=16 verify_backlog_batch=5 loops=2",
            [128, 128, 0, 0],
        ),
        ("rw=write iodepth_low=2 fsync_on_close=1", [0, 64, 0, 1]),
        ("rw=write io_size=1m fsync_on_close=1", [0, 256, 0, 4]),
        ("rw=write ramp_time=2ms", [0, 64, 0, 0]),
    ] {
        let mut disk = FakeDisk::default();
        let Outcome { stats, failure, .. } = run(&format!("iodepth=8 {options}"), &mut disk);
        assert!(failure.is_none(), "{options}: {failure:?}");
        let [reads, writes, trims] = stats.flows.map(|flow| flow.count());
        assert_eq!([reads, writes, trims, stats.syncs.summary.count], expected, "{options}");
        assert_eq!(disk.deepest, 8, "{options}");
    }
}

#[test]
fn each_file_gets_the_flushes_that_are_asked_for_and_no_others() {
    for (options, expected) in
        [("", &[][..]), ("end_fsync=1", &[0, 1]), ("fsync=16", &[0, 1, 0, 1])]
    {
        let mut disk = FakeDisk::default();
        run(&format!("filename=a:b rw=write {options}"), &mut disk);
        assert_eq!(disk.flushed, expected, "{options}");
    }
}

#[test]
fn whatever_a_job_writes_is_known_for_the_benchmarks_own() {
    let buffers = [
        "",
        "zero_buffers",
        "refill_buffers",
        "scramble_buffers=0",
        "verify=crc32c",
        "buffer_pattern=0x616263",
        "verify=pattern verify_pattern=0x61626364",
        "verify=md5 verify_pattern=7",
        "buffer_compress_percentage=60 buffer_compress_chunk=700",
        "buffer_compress_percentage=99",
        "buffer_compress_percentage=50 buffer_compress_chunk=0 buffer_pattern=0x616263",
        "dedupe_percentage=50",
    ];
    for rw in ["write", "randrw", "randrw bsrange=512-16k", "randtrimwrite bs=1k"] {
        for buffers in buffers {
            // The disk starts without watermarks, so that reads put foreign data into the buffers.
            let before = Vec::from_iter((0..BYTES).map(|at| (at % 251) as u8));
            let mut disk = FakeDisk { data: before.clone(), ..FakeDisk::default() };
            run(&format!("iodepth=4 rw={rw} {buffers}"), &mut disk);
            let sectors = disk.data.chunks(512).zip(before.chunks(512)).zip((0..).step_by(512));
            let written = Vec::from_iter(sectors.filter(|((now, before), _)| now != before));
            assert!(written.len() > 100, "{rw} {buffers}");
            for ((sector, _), offset) in written {
                assert_eq!(
                    crate::watermark::find_foreign(sector, offset, &[b"abc", b"abcd"]),
                    None,
                    "{rw} {buffers}"
                );
            }
        }
    }
}

#[test]
fn a_job_that_runs_out_of_time_still_verifies_all_that_it_wrote() {
    let options = "rw=randwrite bsrange=4k-16k iodepth=4 verify=crc32c time_based runtime=20ms";
    let Outcome { stats, failure, .. } = run(options, &mut FakeDisk::default());
    assert!(failure.is_none() && stats.runtime >= Duration::from_millis(20));
    assert_eq!(stats.flows[0].bytes, stats.flows[1].bytes);
}

#[test]
fn verify_notices_a_lost_write_though_an_earlier_pass_left_good_data() {
    let mut disk = FakeDisk { lost_write: 64 + 3, ..FakeDisk::default() };
    let failure = run("rw=write verify=crc32c loops=2", &mut disk).failure.unwrap();
    assert!(failure.text.starts_with("verify failed at offset 8192:"), "{failure:?}");
}

#[test]
fn a_backlog_finds_a_lost_write_before_the_pass_is_over() {
    let mut disk = FakeDisk { lost_write: 11, ..FakeDisk::default() };
    let failure = run("rw=write verify=crc32c verify_backlog=8", &mut disk).failure.unwrap();
    assert!(failure.text.starts_with("verify failed at offset 40960:"), "{failure:?}");
    assert_eq!(disk.writes, 16);
}

#[test]
fn a_pause_starts_once_the_queue_is_empty() {
    let job = job("thinktime=5 thinktime_spin=2 thinktime_blocks=2 thinktime_blocks_type=issue");
    let (mut pacer, at) = (pacer::Pacer::new(&job, None).unwrap(), |us: u64| Timestamp(1000 * us));
    for in_flight in 0..2 {
        assert_eq!(pacer.permit(at(0), in_flight), Ok(None));
        pacer.issue(Access { direction: Direction::Read, file: 0, offset: 0, length: 1 }, 1);
    }
    assert_eq!(pacer.permit(at(0), 2), Err(Timestamp::NEVER));
    assert_eq!(pacer.permit(at(10), 0), Err(at(10)));
    assert_eq!(pacer.permit(at(12), 0), Err(at(15)));
    assert_eq!(pacer.permit(at(15), 0), Ok(None));
}

#[test]
fn a_job_that_is_too_slow_fails_once_it_has_settled() {
    let access = Access { direction: Direction::Read, file: 0, offset: 0, length: 4096 };
    for (options, fails_at) in [
        ("rate_iops_min=9", None),
        ("rate_iops_min=11", Some(31)),
        ("rate_min=41k", Some(31)),
        ("max_latency=4", Some(0)),
    ] {
        let job = job(options);
        let mut pacer = pacer::Pacer::new(&job, None).unwrap();
        pacer.restart(Timestamp(0));
        let fails =
            |tenth: &u64| pacer.complete(Timestamp(tenth * 100_000_000), access, 5000).is_err();
        assert_eq!((0..100).find(fails), fails_at, "{options}");
    }
}

#[test]
fn poisson_arrivals_keep_the_rate_and_vary_as_much_as_their_mean() {
    fastrand::seed(1);
    let mut limit =
        RateLimit::new(&job("rate_iops=1000 rate_process=poisson"), Timestamp(0)).unwrap();
    let (mut gaps, mut last) = (crate::stats::Summary::default(), 0);
    for _ in 0..10_000 {
        limit.count(Access { direction: Direction::Read, file: 0, offset: 0, length: 4096 });
        let due = limit.permit(Timestamp(0)).unwrap_err().0;
        gaps.record(due - std::mem::replace(&mut last, due));
    }
    assert!(
        [gaps.mean(), gaps.deviation()].iter().all(|it| (0.95e6..1.05e6).contains(it)),
        "{gaps:?}"
    );
}

#[test]
fn verify_only_checks_every_pass_that_the_job_wrote() {
    for rw in ["write", "randwrite"] {
        let options = format!("rw={rw} verify=crc32c io_size=32k loops=3");
        for lost_write in [0, 20] {
            let mut disk = FakeDisk { lost_write, ..FakeDisk::default() };
            run(&format!("{options} do_verify=0"), &mut disk);
            let failure = run(&format!("{options} verify_only"), &mut disk).failure;
            assert_eq!(failure.is_some(), lost_write > 0, "{rw}: {failure:?}");
        }
    }
}

#[test]
fn an_error_ends_the_job_and_gives_its_offset() {
    let mut disk = FakeDisk { unreadable: Some(12288), ..FakeDisk::default() };
    let Outcome { stats, failure, .. } = run("rw=read", &mut disk);
    assert_eq!(failure.unwrap().text, "read failed at offset 12288, length 4096: bad block");
    assert_eq!(stats.flows[0].count(), 3);
}

#[test]
fn each_direction_keeps_its_own_rate() {
    let mut rate_limit = RateLimit::new(&job("rw=rw rate=8k, rate_iops=,4"), Timestamp(0)).unwrap();
    let access = |direction| Access { direction, file: 0, offset: 0, length: 4096 };
    assert_eq!(rate_limit.permit(Timestamp(0)), Ok(None));
    rate_limit.count(access(Direction::Read));
    assert_eq!(rate_limit.permit(Timestamp(0)), Ok(Some(Direction::Write)));
    rate_limit.count(access(Direction::Write));
    assert_eq!(rate_limit.permit(Timestamp(0)), Err(Timestamp(250_000_000)));
    assert_eq!(rate_limit.permit(Timestamp(499_999_999)), Ok(Some(Direction::Write)));
    assert_eq!(rate_limit.permit(Timestamp(500_000_000)), Ok(None));
}

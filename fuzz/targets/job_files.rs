//! Job files of `farblock-bench`, up to the I/Os that they ask for. None of those is carried out.
//!
//! An input is a job file, and after each form feed a file that it can include: `1`, then `2`.

#![no_main]

use std::fs;

use libfuzzer_sys::{Corpus, fuzz_target};

use self::bench::{job, sweep, system, workload};

#[allow(dead_code, unused_imports, reason = "the rest of the program is not here")]
#[path = "../../benches/src"]
mod bench {
    pub mod job;
    pub mod sweep;
    pub mod system;
    pub mod workload;
}

const FILES: [&str; 3] = ["job.fio", "1", "2"];

/// Takes the place of the program's notes to its user.
fn log(_kind: &str, _text: &str) {}

fuzz_target!(init: farblock_fuzz::start(seeds()), |input: &[u8]| -> Corpus {
    if may_include_from_elsewhere(input) {
        return Corpus::Reject;
    }
    let mut texts = input.splitn(FILES.len(), |&byte| byte == b'\x0c');
    for name in FILES {
        fs::write(farblock_fuzz::scratch().join(name), texts.next().unwrap_or_default()).unwrap();
    }
    let sources = job::Sources { files: vec![FILES[0].into()], ..Default::default() };
    match sources.gather().and_then(|definitions| sweep::jobs(&definitions, &[])) {
        Ok(jobs) => jobs.iter().take(3).for_each(check),
        Err(error) => {
            let message = format!("{error:#}");
            let places = [", line ", "job ", "there is no job"];
            assert!(places.iter().any(|it| message.contains(it)), "{message:?} names no place");
        }
    }
    Corpus::Keep
});

/// The fuzzer must read no file but its own, in whichever encoding it asks.
fn may_include_from_elsewhere(input: &[u8]) -> bool {
    let ascii = input.iter().filter(|byte| (1..128).contains(*byte)).map(|&byte| char::from(byte));
    let text = String::from_iter(ascii);
    text.contains("include") && text.contains('/')
}

/// A job that has been taken asks only for I/O of its own kind and size, within its region.
fn check(job: &job::Job) {
    let (smallest, largest) = (job.smallest_block(), job.largest_block());
    assert!(smallest > 0 && job.iodepth > 0 && job.numjobs > 0 && job.read_percent <= 100);
    assert!(job.percentiles.iter().all(|it| 0. < *it && *it <= 100.));
    assert!(job.placement.cpus_allowed.is_sorted_by(|a, b| a < b));
    let bytes = job.size.map_or(largest * 5, |size| size.of(largest * 5)).max(largest);
    // A map of more blocks would only slow the fuzzer down.
    if bytes / smallest > 1 << 20 && job.pattern.random && largest > smallest {
        return;
    }
    let start = job.offset.of(bytes).min(i64::MAX as u64 - bytes);
    let regions = vec![start..start + bytes; job.filenames.len().clamp(1, 3)];
    let mut workload = workload::Workload::new(job, &regions, 1);
    for _pass in 0..2 {
        for access in std::iter::from_fn(|| workload.next(None)).take(12) {
            let is_inside =
                start <= access.offset && access.offset + access.length <= start + bytes;
            assert!(is_inside, "{access:?} is outside the {bytes} bytes at {start}");
            assert!(access.file < regions.len(), "{access:?}");
            assert!((smallest..=largest).contains(&access.length), "{access:?}");
            assert!(job.pattern.directions.contains(&access.direction), "{access:?}");
        }
        workload.rewind();
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let made = [
        "[global] kb_base=1000 ioengine=psync direct=0 [a] include\t1 [b] stonewall \x0cinclude\t2 \x0cbs=1k",
        "[a] rw=randrw:4 bssplit=4k/50:8k/:64k,512/100 random_distribution=zoned:60/10:30/20:10/",
        "[a] rw=randtrimwrite bsrange=1k-16k blockalign=512 random_distribution=zipf:1.2",
        "[a] rw=write:-8k size=(1m-2*$pagesize)/2 offset=10% offset_increment=0x10 io_size=1g",
        "[a] rw=randread random_distribution=pareto:0.3 rate=1m,2m cpus_allowed=0,2-3 loops=2",
        "[a] rw=randwrite random_distribution=normal:20 rate_iops=5 numjobs=$ncpus sync=dsync",
        "[a] rw=randread random_distribution=zoned_abs:50/4k:50/1m number_ios=3 randseed=7",
        "[a] filename=a\\:b directory=${UNSET}d percentile_list=50:99.9 startdelay=2ms fsync=8",
        "[a] rw=randrw rwmixwrite=30 bs=4k,8k norandommap cpus_allowed_policy=split nrfiles=1",
        "[global] filename=a:b [a] filename=c file_service_type=random:2 filesize=1m size=64k",
        "[a] filename=tcp://a/nqn.x:y/1:rdma://b file_service_type=sequential [b] filename=trtype=tcp",
    ];
    let mut seeds = made.map(|text| text.replace(' ', "\n").into_bytes()).to_vec();
    seeds.push("\u{feff}[a]\r\nbs=1k".encode_utf16().flat_map(u16::to_le_bytes).collect());
    seeds.push(include_bytes!("../../configs/database.fio").into());
    seeds.push(include_bytes!("../../configs/latency.fio").into());
    seeds.push(include_bytes!("../../configs/verify.fio").into());
    seeds
}

//! Each test runs the same jobs in fio and in `farblock-bench`, and compares what they did.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Debug;
use std::fs;

use farblock_tests::{KIB, MIB, Output, Run, binaries, fio};
use serde_json::Value;
use tempfile::TempDir;

/// A finished run, in a folder that had only `disk`, of 1 MiB.
struct Ran {
    folder: TempDir,
    output: Output,
}

impl Ran {
    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder.path().join(name))
            .unwrap_or_else(|_| panic!("no {name}: {}", self.output.stderr))
    }

    fn files(&self) -> BTreeSet<String> {
        let names = fs::read_dir(&self.folder).unwrap().map(|it| it.unwrap().file_name());
        names.map(|name| name.into_string().unwrap()).collect()
    }

    fn log(&self, name: &str) -> Vec<Vec<u64>> {
        let numbers = |line: &str| line.split(", ").map(|it| it.parse().unwrap()).collect();
        String::from_utf8(self.read(name)).unwrap().lines().map(numbers).collect()
    }

    /// Each set of results. fio puts its notes before them.
    fn results(&self) -> Vec<Value> {
        let text = self.output.text();
        let all = serde_json::Deserializer::from_str(&text[text.find('{').unwrap()..]);
        all.into_iter().map_while(Result::ok).collect()
    }

    fn jobs(&self) -> Vec<Value> {
        self.results().pop().unwrap()["jobs"].as_array().unwrap().clone()
    }

    /// How many I/Os each job did.
    fn counts(&self) -> Vec<u64> {
        let count = |job: &Value| {
            ["read", "write", "trim"].map(|it| job[it]["total_ios"].as_u64().unwrap())
        };
        self.jobs().iter().map(|job| count(job).iter().sum()).collect()
    }
}

/// fio's run, and then the benchmark's.
fn both(options: &str) -> [Ran; 2] {
    [fio(), Run::new(binaries().join("farblock-bench"))].map(|program| {
        // A tmpfs may have no direct I/O.
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        fs::write(folder.path().join("disk"), vec![0; MIB]).unwrap();
        let program = program.args(["--output-format=json", "--verify_state_save=0"]);
        Ran { output: program.args(options.split_whitespace()).within(&folder).output(), folder }
    })
}

/// Gives what `observe` finds of both runs.
#[track_caller]
fn same<T: PartialEq + Debug>(options: &str, observe: impl Fn(&Ran) -> T) -> T {
    let [fios, ours] = both(options);
    let (expected, found) = (observe(&fios), observe(&ours));
    assert_eq!(found, expected, "{options}\n{}", ours.output.stderr);
    found
}

const JOB: &str = "--name=a --filename=disk --direct=1";

#[test]
fn each_io_has_the_same_direction_size_and_offset() {
    for options in [
        "--bs=32k --zonemode=strided --zonesize=64k --zoneskip=128k",
        "--bs=32k --zonemode=strided --zonesize=96k --zonerange=64k --zoneskip=192k --io_size=704k",
        "--bs=32k --zonemode=strided --zonesize=64k --zoneskip=128k --offset=128k --size=512k",
        "--rw=write --size=80k --verify=crc32c --verify_backlog=8",
        "--rw=write --size=80k --verify=md5 --verify_backlog=8 --verify_backlog_batch=2",
        "--rw=write:12k --io_size=32k --verify=crc32c --verify_backlog=1",
        "--rw=write --bs=2300 --size=230000 --fdatasync=1 --direct=0",
        "--rw=read --bs=1000 --size=10000 --direct=0",
        "--rw write --filesize 64k --thinktime 100",
    ] {
        let options = format!("{JOB} {options} --write_iops_log=a --log_offset=1");
        let log = same(&options, |ran| {
            Vec::from_iter(ran.log("a_iops.1.log").iter().map(|it| it[1..].to_vec()))
        });
        assert!(log.len() >= 4, "{options}");
    }
}

#[test]
fn patterns_are_written_the_same() {
    for options in [
        "--buffer_pattern=0xabc",
        "--buffer_pattern=258 --bs=12k",
        "--buffer_pattern=0xdeadbeef\"word\"-12",
        "--verify=pattern --verify_pattern=0x010203",
        "--verify=pattern --verify_pattern=0xaa555aa5 --verify_interval=512",
    ] {
        let [fios, ours] =
            both(&format!("{JOB} --rw=write --size=48k {options}")).map(|it| it.read("disk"));
        assert!(
            fios == ours && fios[..48 * KIB] != [0; 48 * KIB],
            "{options}: {:?} {:?}",
            &fios[..20],
            &ours[..20]
        );
    }
}

#[test]
fn data_compresses_and_repeats_as_much() {
    for options in [
        "--buffer_compress_percentage=25",
        "--buffer_compress_percentage=80 --buffer_compress_chunk=4k",
        "--buffer_compress_percentage=99",
        "--dedupe_percentage=70",
        "--dedupe_percentage=50 --dedupe_mode=working_set --buffer_compress_percentage=50",
    ] {
        let [fios, ours] = both(&format!("{JOB} --rw=write --size=32m {options}")).map(|ran| {
            let data = ran.read("disk");
            let zeroes = data.iter().filter(|byte| **byte == 0).count();
            let distinct = HashSet::<_>::from_iter(data.chunks(4096)).len() * 4096;
            [zeroes, distinct].map(|bytes| 100. * bytes as f64 / data.len() as f64)
        });
        assert!((0..2).all(|it| (fios[it] - ours[it]).abs() < 4.), "{options}: {fios:?} {ours:?}");
    }
}

#[test]
fn the_same_files_are_made() {
    for options in [
        "--name=a --nrfiles=3 --size=96k --numjobs=2 --rw=write",
        "--filename=disk --name=a --numjobs=2 --write_bw_log=x --name=b --write_lat_log=y",
        "--filename=disk --name=a --numjobs=2 --write_iops_log=x --per_job_logs=0",
    ] {
        assert!(same(options, Ran::files).len() > 1);
    }
    let damaged =
        format!("{JOB} --verify=pattern --verify_pattern=7 --verify_dump=1 --verify_fatal=1");
    let [_, ours] = both(&damaged);
    assert_eq!(
        ["received", "expected"].map(|it| ours.read(&format!("disk.0.{it}"))),
        [[0; 4096], [7; 4096]]
    );
}

#[test]
fn a_pattern_alone_is_verified_with_a_header() {
    let jobs = "--name=w --rw=write --buffer_pattern=7 --name=r --stonewall --verify_pattern=7";
    let failures = |ran: &Ran| Vec::from_iter(ran.jobs().iter().map(|job| job["error"] != 0));
    assert_eq!(same(&format!("--filename=disk --direct=1 {jobs}"), failures), [false, true]);
}

#[test]
fn a_job_ends_the_same_others() {
    // `slow` would take an hour, and `next` does 256 reads unless it is ended.
    let slow = "--name=slow --rate_iops=10 --time_based --runtime=1h";
    let (quick, next) =
        ("--name=quick --startdelay=1", "--name=next --stonewall --exit_what=group");
    let failing = "--name=bad --startdelay=1 --verify=md5";
    for (options, runs_next) in [
        (format!("--exitall {slow} {quick} {next}"), true),
        (format!("--exitall --exit_what=stonewall {slow} {quick} --new_group {next}"), true),
        (format!("--exitall --exit_what=all {slow} {quick} {next}"), false),
        (format!("--exitall_on_error=1 {slow} {failing} {next}"), true),
    ] {
        let last = same(&format!("--filename=disk --direct=1 {options}"), |ran| ran.counts()[2]);
        assert_eq!(last, if runs_next { 256 } else { 0 }, "{options}");
    }
}

#[test]
fn a_job_waits_for_the_one_that_it_names() {
    let writer = "--name=w --rw=write --thinktime=2ms --buffer_pattern=7";
    let reader = "--name=r --wait_for=w --rw=randread --verify=pattern --verify_pattern=7";
    assert_eq!(
        same(&format!("--filename=disk --direct=1 {writer} {reader}"), Ran::counts),
        [256; 2]
    );
}

#[test]
fn flows_keep_their_proportion() {
    let jobs =
        "--exitall --name=a --flow=1 --time_based --runtime=1h --name=b --flow=4 --io_size=32m";
    for ran in both(&format!("--filename=disk --direct=1 --flow_sleep=10 --thread {jobs}")) {
        let [a, b] = ran.counts()[..] else { panic!() };
        assert!(b == 8192 && (2000..3000).contains(&a), "{a} {b}");
    }
}

#[test]
fn thinking_takes_its_time() {
    for options in [
        "--thinktime=4000",
        "--thinktime=16ms --thinktime_blocks=4",
        "--thinktime=4ms --iodepth=4 --ioengine=libaio",
    ] {
        for ran in both(&format!("{JOB} {options}")) {
            assert!(ran.jobs()[0]["read"]["runtime"].as_u64().unwrap() >= 950, "{options}");
        }
    }
}

#[test]
fn a_job_that_is_too_slow_fails_alike() {
    for options in [
        "--max_latency=1us",
        "--latency_target=1us --latency_window=10ms",
        "--thinktime=20ms --rate_min=1m",
    ] {
        assert_ne!(same(&format!("{JOB} {options}"), |ran| ran.jobs()[0]["error"].clone()), 0);
    }
}

#[test]
fn a_latency_target_that_is_easy_finds_the_whole_depth() {
    let options = "--ioengine=libaio --iodepth=8 --latency_target=60s --latency_window=50ms --time_based --runtime=1h";
    let found = same(&format!("{JOB} {options}"), |ran| {
        ["latency_depth", "latency_target", "latency_window"].map(|it| ran.jobs()[0][it].clone())
    });
    assert_eq!(found, [8, 60_000_000_000_u64, 50_000]);
}

/// The path of every value, without the keys that are numbers.
fn shape(path: &str, value: &Value) -> BTreeSet<String> {
    let field = |(key, value): (&String, _)| match key.parse::<f64>() {
        Ok(_) => shape(path, value),
        Err(_) => shape(&format!("{path}/{key}"), value),
    };
    match value {
        Value::Object(fields) => fields.iter().flat_map(field).collect(),
        Value::Array(items) => items.iter().flat_map(|item| shape(path, item)).collect(),
        _ => [format!("{path}: {}", value.is_string())].into(),
    }
}

#[test]
fn a_steady_job_ends_with_the_same_results_and_logs_over_time() {
    let options = "--rw=randrw --rate_iops=200 --time_based=1 --runtime=1h --ss=iops:50% --ss_dur=2 \
        --ss_ramp=1 --write_iops_log=a --write_bw_log=a --write_lat_log=a --log_avg_msec=250 \
        --status-interval=1 --output-format=json+";
    same(&format!("{JOB} {options}"), |ran| {
        let (job, count) =
            (ran.jobs().remove(0), |job: &Value| job["read"]["total_ios"].as_u64().unwrap());
        let counts = Vec::from_iter(ran.results().iter().map(|it| count(&it["jobs"][0])));
        assert!(counts.len() > 1 && counts.is_sorted() && counts[0] < count(&job), "{counts:?}");
        let bins = job["read"]["clat_ns"]["bins"].as_object().unwrap();
        assert_eq!(bins.values().filter_map(Value::as_u64).sum::<u64>(), count(&job));
        // The medians are of the sizes that the units imply.
        for (kind, range) in [("iops", 100..400), ("bw", 400..1600), ("clat", 1000..1 << 30)] {
            let mut log = ran.log(&format!("a_{kind}.1.log"));
            assert!(
                log.is_sorted_by_key(|line| line[0])
                    && log.iter().all(|line| line[2..][1..] == [0, 0])
            );
            log.sort_by_key(|line| line[1]);
            assert!(range.contains(&log[log.len() / 2][1]), "{kind}: {log:?}");
        }
        let steady = &job["steadystate"];
        (shape("", &job), ["ss", "duration", "attained"].map(|it| steady[it].clone()))
    });
}

#[test]
fn terse_lines_have_the_same_fields() {
    for version in 2..=5 {
        let options = format!(
            "{JOB} --rw=write --verify=md5 --disk_util=0 --minimal --terse-version={version}"
        );
        let form = same(&options, |ran| {
            let text = ran.output.text();
            let fields = Vec::from_iter(text.split(';').filter(|it| !it.starts_with("fio-3.")));
            let form = |field: &&str| field.replace(|c: char| c.is_ascii_digit(), "");
            (fields[..5].join(";"), Vec::from_iter(fields.iter().map(form)))
        });
        assert_eq!(form.0, format!("{version};a;0;0;1024"));
    }
}

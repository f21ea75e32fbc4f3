use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::target::{Drive, NQN, Target};
use crate::{Bench, assert_has, finish};

#[test]
fn every_pattern_runs_on_a_namespace_and_on_a_file() {
    let (bench, target) = (Bench::new(), Target::new());
    let patterns = ["read", "write", "trim", "rw", "trimwrite"];
    let jobs = patterns.map(|rw| format!("--name={rw} --rw={rw} --name=r{rw} --rw=rand{rw}"));
    for filename in [target.url(1), "file".into()] {
        let globals = format!("--filename={filename} --size=256k --iodepth=8 --stonewall");
        let results =
            bench.jobs(&format!("{globals} --header-digest --data-digest {}", jobs.join(" ")));
        for (index, kib) in [256, 256, 256, 256, 512].into_iter().flat_map(|it| [it; 2]).enumerate()
        {
            let done = ["read", "write", "trim"].map(|it| &results[index][it]["io_kbytes"]);
            assert_eq!(done.iter().filter_map(|it| it.as_u64()).sum::<u64>(), kib);
            assert_eq!(results[index]["groupid"], index);
        }
    }
}

#[test]
fn copies_of_a_job_write_their_own_regions_and_nothing_else() {
    let (bench, target) = (Bench::new(), Target::new());
    let regions = "--offset=25% --offset_increment=2m --size=1m --numjobs=2 --group_reporting";
    let jobs = bench
        .jobs(&format!("--name=a --filename={} --rw=randwrite --bs=64k {regions}", target.url(1)));
    assert_eq!(jobs.as_array().unwrap().len(), 1);
    assert_eq!(jobs[0]["write"]["io_bytes"], 2 << 20);
    for (index, block) in target.drive().contents().chunks(4096).enumerate() {
        assert_eq!(block != [0; 4096], matches!(index / 256, 2 | 4), "block {index}");
    }
}

#[test]
fn verify_gives_the_offset_of_a_changed_byte() {
    let (bench, target) = (Bench::new(), Target::new());
    let on_target = || target.drive().memory.write(70_001, &[!target.drive().contents()[70_001]]);
    let in_file = || {
        let mut data = fs::read(bench.path("file")).unwrap();
        data[70_001] ^= 1;
        fs::write(bench.path("file"), data).unwrap();
    };
    for (filename, damage) in [(target.url(1), &on_target as &dyn Fn()), ("file".into(), &in_file)]
    {
        let job = format!("--name=a --filename={filename} --size=1m --iodepth=8 --verify=crc32c");
        bench.jobs(&format!("{job} --rw=randwrite --bsrange=4k-64k"));
        let checks = ["--rw=read --bs=128k", "--rw=write --bs=32k --verify_only"]
            .map(|it| format!("{job} {it}"));
        checks.iter().for_each(|check| assert_eq!(bench.jobs(check)[0]["read"]["io_kbytes"], 1024));
        damage();
        checks
            .iter()
            .for_each(|it| assert_has(&bench.failure(it), "verify failed at offset 70001:"));
    }
}

#[test]
fn a_rate_is_never_exceeded_and_a_runtime_is_filled() {
    let limits = "--rate_iops=100 --time_based --runtime=200ms --iodepth=4";
    let jobs = Bench::new().jobs(&format!("--name=a --size=8k {limits}"));
    assert!(jobs[0]["read"]["total_ios"].as_u64().unwrap() <= 21);
    assert!(jobs[0]["job_runtime"].as_u64().unwrap() >= 200);
}

#[test]
fn a_job_file_takes_the_environment_and_the_flags_before_it() {
    let bench = Bench::new();
    fs::write(bench.path("job.fio"), "[a]\nsize=${SIZE}k\n[b]\nsize=1m\n").unwrap();
    let mut command = bench.command("--bs 8k --output-format json --section=a job.fio");
    let jobs = &finish(command.env("SIZE", "64")).json()["jobs"];
    assert_eq!((jobs.as_array().unwrap().len(), &jobs[0]["read"]["total_ios"]), (1, &8.into()));
    assert_eq!(fs::metadata(bench.path("a.0.0")).unwrap().len(), 64 << 10);
}

#[test]
fn a_job_file_waits_for_the_one_before_it_whichever_sections_are_chosen() {
    let bench = Bench::new();
    fs::write(bench.path("first.fio"), "[a]\n[b]\n").unwrap();
    fs::write(bench.path("second.fio"), "[c]\n[d]\n").unwrap();
    for (sections, expected) in [("", &[0, 0, 1, 1][..]), ("--section=b --section=d", &[0, 1])] {
        let jobs = bench.jobs(&format!("--size=8k {sections} first.fio second.fio"));
        let groups = Vec::from_iter(jobs.as_array().unwrap().iter().map(|job| &job["groupid"]));
        assert!(groups.iter().copied().eq(expected), "{sections}: {groups:?}");
    }
}

#[test]
fn a_job_that_does_not_fit_its_namespace_is_told_why() {
    let (bench, target) = (Bench::new(), Target::new());
    for (option, reason) in [
        ("--bs=512 --direct=1", "multiple of 4096"),
        ("--offset=1g", "past its end"),
        ("--size=4k --bs=8k", "less than a block"),
        ("--bs=1g --iodepth=4096 --numjobs=4096", "machine's memory"),
        ("--cpus_allowed=1023", "cpus_allowed"),
        ("--numa_cpu_nodes=999", "no NUMA node 999"),
        ("--numa_mem_policy=bind:999", "numa_mem_policy"),
    ] {
        assert_has(
            &bench.failure(&format!("--name=a --filename={} {option}", target.url(1))),
            reason,
        );
    }
}

/// Starts a slow job, and returns once its progress line has shown I/O.
fn under_way(bench: &Bench, options: &str) -> Child {
    let job = "--name=a --size=64k --rate_iops=50 --time_based --runtime=120";
    let mut command = bench.command(&format!("--eta=always --output-format=json {job} {options}"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut shown = String::new();
    while !shown.contains(" IOPS][eta ") {
        let mut byte = [0];
        child.stderr.as_mut().unwrap().read_exact(&mut byte).unwrap();
        shown.push(byte[0].into());
    }
    child
}

#[test]
fn a_lost_target_fails_the_job_with_an_offset() {
    let (bench, target) = (Bench::new(), Target::new());
    let child = under_way(&bench, &format!("--filename={} --deadline=1", target.url(1)));
    drop(target);
    let ended = child.wait_with_output().unwrap();
    assert_eq!(ended.status.code(), Some(1));
    assert_has(&String::from_utf8_lossy(&ended.stderr), "read failed at offset ");
    assert_eq!(serde_json::from_slice::<Value>(&ended.stdout).unwrap()["jobs"][0]["error"], 5);
}

#[test]
fn an_error_is_told_while_other_jobs_go_on() {
    let bench = Bench::new();
    let slow = "--name=slow --rate_iops=1 --time_based --runtime=60";
    let mut command =
        bench.command(&format!("--output-format=json --size=64k {slow} --name=bad --verify=md5"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert_has(&lines.find(|line| line.starts_with("error")).unwrap(), "failed at offset ");
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let results: Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
    assert!(results["jobs"][0]["read"]["total_ios"].as_u64().unwrap() < 60);
}

#[test]
fn a_choice_of_namespaces_is_listed_one_to_a_line() {
    let [one, two] = [1, 2].map(|id| Drive::new(id, 1 << 20, 4096));
    let (bench, target) = (Bench::new(), Target::serving(&[(NQN, &[&one, &two])]));
    let url = target.url(1);
    let subsystem = url.strip_suffix("/1").unwrap();
    assert_has(
        &bench.failure(&format!("--name=a --filename={subsystem}")),
        &format!("\n  {url}\n"),
    );
}

#[test]
fn an_interrupted_run_still_reports() {
    let bench = Bench::new();
    let child = under_way(&bench, "");
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let ended = child.wait_with_output().unwrap();
    assert_eq!(ended.status.code(), Some(1));
    let results: Value = serde_json::from_slice(&ended.stdout).unwrap();
    assert!((1..6000).contains(&results["jobs"][0]["read"]["total_ios"].as_u64().unwrap()));
}

#[test]
fn every_example_runs() {
    let (bench, target) = (Bench::new(), Target::new());
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../configs");
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = files.filter(|file| file.extension() == Some("fio".as_ref())).collect();
    assert!(!files.is_empty());
    for file in files {
        let text = fs::read_to_string(file).unwrap();
        let shortened =
            |line: &str| match line.starts_with("runtime=") || line.starts_with("ramp_time=") {
                true => format!("{line}ms\n"),
                false => format!("{line}\n"),
            };
        fs::write(bench.path("job.fio"), text.lines().map(shortened).collect::<String>()).unwrap();
        assert_eq!(bench.jobs(&format!("--filename={} job.fio", target.url(1)))[0]["error"], 0);
    }
}

/// Which blocks of 4 KiB are not blank.
fn written_blocks(contents: &[u8]) -> Vec<usize> {
    let blocks = contents.chunks(4096).enumerate();
    blocks.filter(|(_, block)| *block != [0; 4096]).map(|(index, _)| index).collect()
}

/// The blocks are those that fio 3.33 writes, of a file of 4 blocks and one of 8.
#[test]
fn a_job_with_two_filenames_writes_the_parts_of_both_that_fio_does() {
    for (options, expected) in [
        ("", [0..4, 0..8]),
        ("--size=20k", [0..3, 0..2]),
        ("--size=50%", [0..2, 0..4]),
        ("--offset=50%", [2..4, 4..8]),
        ("--offset=4k --size=16k", [1..3, 1..3]),
        ("--io_size=12k", [0..2, 0..1]),
        ("--filesize=8k", [0..2, 0..2]),
        ("--filesize=16k --offset=8k", [2..4, 2..4]),
        ("--filesize=16k --size=8k", [0..1, 0..1]),
        ("--filesize=16k --size=50%", [0..2, 0..2]),
        ("--rw=randwrite --verify=crc32c --iodepth=4 --end_fsync=1", [0..4, 0..8]),
    ] {
        let (bench, drives) = (Bench::new(), [16, 32].map(|kib| Drive::new(1, kib << 10, 4096)));
        let targets = drives.each_ref().map(|drive| Target::serving(&[(NQN, &[drive])]));
        for (name, drive) in ["a", "b"].iter().zip(&drives) {
            fs::write(bench.path(name), drive.contents()).unwrap();
        }
        for [a, b] in [["a", "b"].map(String::from), targets.each_ref().map(|it| it.url(1))] {
            let jobs =
                bench.jobs(&format!("--filename={a} --name=j --filename={b} --rw=write {options}"));
            assert_eq!(jobs[0]["write"]["total_ios"], expected[0].len() + expected[1].len());
        }
        for ((name, drive), blocks) in ["a", "b"].iter().zip(&drives).zip(expected) {
            for contents in [fs::read(bench.path(name)).unwrap(), drive.contents()] {
                assert_eq!(written_blocks(&contents), Vec::from_iter(blocks.clone()), "{options}");
            }
        }
    }
}

#[test]
fn an_error_names_the_one_of_several_files_that_has_it() {
    let (bench, job) = (Bench::new(), "--name=j --filename=a:b --size=16k --verify=crc32c");
    bench.jobs(&format!("{job} --rw=write"));
    fs::write(bench.path("b"), [0; 8192]).unwrap();
    assert_has(&bench.failure(job), "job j: b: verify failed at offset ");
}

#[test]
fn records_that_are_not_whole_blocks_stay_in_their_region_and_can_be_written_again() {
    let (bench, target) = (Bench::new(), Target::new());
    for syncs in ["--fdatasync=1", "--fdatasync=7", ""] {
        let job = format!(
            "--name=a --filename={} --rw=write --bs=2300 --offset=8k --size=23000",
            target.url(1)
        );
        assert_eq!(bench.jobs(&format!("{job} {syncs}"))[0]["write"]["io_bytes"], 23_000);
        assert_eq!(written_blocks(&target.drive().contents()), [2, 3, 4, 5, 6, 7]);
        target.drive().memory.write(7 * 4096, &[0; 4096]);
        bench.jobs(&format!("--name=a --rw=write --bs=2300 --size=23000 {syncs}"));
    }
}

#[test]
fn trims_need_no_buffers() {
    let job = "--name=a --rw=trim --bs=1g --iodepth=4096 --numjobs=4096 --parse-only";
    assert!(Bench::new().run(job).succeeded);
}

#[test]
fn a_job_runs_on_the_paths_that_work() {
    let (bench, target) = (Bench::new(), Target::new());
    let dead = Target::new().url(1);
    let job =
        format!("--name=a --filename={dead}+{} --size=64k --policy round-robin", target.url(1));
    let ended = bench.run(&format!("{job} --output-format=json"));
    assert_eq!(ended.json()["jobs"][0]["read"]["io_kbytes"], 64);
    assert_has(&ended.errors, "has had 0 reads");
    assert_has(&ended.errors, &format!("the path {} is live, and has had 1", target.address()));
    assert_has(&bench.failure("--name=a --policy=fastest"), "least-queue-depth");
}

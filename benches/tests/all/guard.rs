use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use crate::target::Target;
use crate::{Bench, assert_has, finish};

/// Makes `disk`, of 8 MiB, with a real tool.
fn format(bench: &Bench, tool: &str) -> Vec<u8> {
    File::create(bench.path("disk")).unwrap().set_len(8 << 20).unwrap();
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {tool} disk");
    let ended = finish(Command::new("sh").args(["-c", &script]).current_dir(&bench.0));
    assert!(ended.succeeded, "{}", ended.errors);
    fs::read(bench.path("disk")).unwrap()
}

#[test]
fn formatted_media_are_read_but_not_written_without_the_flag() {
    for (tool, found) in [("mkfs.ext4 -qF", "ext4 file system"), ("mkswap", "swap space")] {
        let (bench, target) = (Bench::new(), Target::new());
        let image = format(&bench, tool);
        target.drive().memory.write(0, &image);
        let contents = || [fs::read(bench.path("disk")).unwrap(), target.drive().contents()];
        let job = |filename: &str| format!("--name=a --filename={filename} --size=64k");
        for filename in ["disk".into(), target.url(1)] {
            bench.jobs(&job(&filename));
            for rw in ["write", "randrw", "trim", "write --offset=4m"] {
                let message = bench.failure(&format!("{} --rw={rw}", job(&filename)));
                assert_has(&message, found);
                assert_has(&message, "--destroy-data");
            }
        }
        assert_has(
            &bench.failure("--name=a --filename=disk --offset=8m --size=1m --rw=write"),
            found,
        );
        assert!(contents().iter().all(|now| *now == image));
        for filename in ["disk".into(), target.url(1)] {
            bench.jobs(&format!("{} --rw=write --destroy-data", job(&filename)));
        }
        assert!(contents().iter().all(|now| *now != image));
    }
}

#[test]
fn swap_space_is_found_whatever_the_size_of_its_pages() {
    let bench = Bench::new();
    for kib in [4, 8, 16, 32, 64] {
        format(&bench, &format!("mkswap --pagesize {}", kib << 10));
        assert_has(&bench.failure("--name=a --filename=disk --rw=write"), "swap space");
    }
}

/// The places are those at which libblkid looks.
#[test]
fn a_signature_is_found_in_each_place_where_it_can_be() {
    let bench = Bench::new();
    for (places, magic, found) in [
        (&[510][..], &b"\x55\xaa"[..], "MBR"),
        (&[512, 4096, (1 << 20) - 512], b"EFI PART", "GPT"),
        (&[1024, 2048, 4096, 8192], b"OCFSV2", "OCFS2"),
        (&[0, 512, 1024, 1536], b"LABELONE", "LVM"),
    ] {
        for &at in places {
            let mut image = vec![0; 1 << 20];
            image[at..][..magic.len()].copy_from_slice(magic);
            fs::write(bench.path("disk"), image).unwrap();
            assert_has(&bench.failure("--name=a --filename=disk --rw=write"), found);
        }
    }
}

#[test]
fn a_refusal_comes_before_any_job_has_written() {
    let bench = Bench::new();
    format(&bench, "mkswap");
    bench.failure("--rw=write --size=64k --name=a --name=b --stonewall --filename=disk");
    assert_has(&bench.failure("--readonly --name=a --rw=write --size=64k"), "--readonly");
    assert!(!bench.path("a.0.0").exists());
}

#[test]
fn a_file_that_is_in_use_or_measured_is_not_overwritten() {
    let bench = Bench::new();
    let image = format(&bench, "mkswap");
    assert_has(&bench.failure("--name=a --filename=disk --output=./disk"), "another file");
    let exported = File::open(bench.path("disk")).unwrap();
    exported.lock().unwrap();
    assert_has(&bench.failure("--name=a --filename=disk --rw=write --destroy-data"), "in use");
    assert_has(
        &bench.failure("--name=a --filename=disk --size=9m --rw=write --destroy-data"),
        "in use",
    );
    assert!(fs::read(bench.path("disk")).unwrap() == image);
}

#[test]
fn results_replace_no_file_system_export_or_job_file() {
    let bench = Bench::new();
    let image = format(&bench, "mkfs.ext4 -qF");
    let job = "[a]\nsize=64k\n";
    fs::write(bench.path("job.fio"), job).unwrap();
    fs::write(bench.path("export"), "data").unwrap();
    let exported = File::open(bench.path("export")).unwrap();
    exported.lock().unwrap();
    for flag in ["output", "report"] {
        for (name, reason) in [("disk", "ext4"), ("export", "in use"), ("./job.fio", "job file")] {
            assert_has(&bench.failure(&format!("job.fio --destroy-data --{flag}={name}")), reason);
        }
    }
    assert_has(&bench.failure("job.fio --output=out --report=./out"), "other results");
    let contents = ["disk", "export", "job.fio"].map(|it| fs::read(bench.path(it)).unwrap());
    assert!(contents == [image, "data".into(), job.into()]);
    for _ in 0..2 {
        assert!(bench.run("job.fio --output=out --report=/dev/null").succeeded);
    }
}

#[test]
fn results_replace_only_earlier_results() {
    let bench = Bench::new();
    for flags in
        ["--output=out", "--output=out --output-format=json", "--report=out", "--output=out"]
    {
        assert!(bench.run(&format!("{flags} --name=a --size=64k")).succeeded, "{flags}");
    }
    fs::write(bench.path("notes"), "Run farblock-bench on Monday.").unwrap();
    assert_has(&bench.failure("--output=notes --name=a --size=64k"), "other than");
    assert_eq!(fs::read(bench.path("notes")).unwrap(), b"Run farblock-bench on Monday.");
}

#[test]
fn a_job_that_only_reads_never_changes_a_file_that_exists() {
    let bench = Bench::new();
    bench.jobs("--name=a --filename=own --size=8k");
    fs::write(bench.path("archive"), [7; 10240]).unwrap();
    fs::write(bench.path("empty"), "").unwrap();
    for name in ["archive", "empty", "own"] {
        let before = fs::read(bench.path(name)).unwrap();
        for options in [
            "--size=1m",
            "--filesize=1m --rw=randread --destroy-data",
            "--offset=8k --size=4k",
            "--size=1m --rw=write --verify=md5 --verify_only",
            "--size=1m --name=b --rw=write --size=16k --destroy-data",
        ] {
            let message = bench.failure(&format!("--filename={name} --name=a {options}"));
            assert_has(&message, "never lengthens");
            assert!(fs::read(bench.path(name)).unwrap() == before, "{name} {options}");
        }
    }
}

#[test]
fn one_byte_of_other_data_stops_a_write_wherever_in_its_region_it_is() {
    for filled in [false, true] {
        let (bench, target) = (Bench::new(), Target::new());
        let file = File::create(bench.path("disk")).unwrap();
        file.set_len(8 << 20).unwrap();
        let contents = || [fs::read(bench.path("disk")).unwrap(), target.drive().contents()];
        let jobs =
            ["disk".into(), target.url(1)].map(|it| format!("--name=a --filename={it} --bs=256k"));
        for job in jobs.iter().filter(|_| filled) {
            bench.jobs(&format!("{job} --rw=write"));
        }
        let (at, before) = (5_000_100, contents());
        file.write_all_at(&[before[0][at] ^ 1], at as u64).unwrap();
        target.drive().memory.write(at as _, &[before[1][at] ^ 1]);
        let before = contents();
        for job in &jobs {
            for rw in ["write", "randrw --number_ios=1", "trim --offset=4m --size=1m"] {
                let message = bench.failure(&format!("{job} --rw={rw}"));
                assert_has(&message, "data at offset 4999680");
                assert_has(&message, "--destroy-data");
            }
        }
        assert_has(
            &bench.failure(&format!("{} --rw=write --offset=8m --size=1m", jobs[0])),
            "4999680",
        );
        assert!(contents() == before);
        for job in &jobs {
            bench.jobs(&format!("{job} --rw=write --size=1m"));
        }
    }
}

#[test]
fn a_small_file_of_another_program_is_neither_overwritten_nor_added_to() {
    let bench = Bench::new();
    for contents in [&b"SQLite format 3\0"[..], &[&[0; 8192][..], b"end"].concat()] {
        fs::write(bench.path("db"), contents).unwrap();
        for region in ["--size=4k", "--size=1m", "--offset=1m --size=4k"] {
            let message = bench.failure(&format!("--name=a --filename=db --rw=write {region}"));
            assert_has(&message, "did not write");
        }
        assert!(fs::read(bench.path("db")).unwrap() == contents);
    }
}

#[test]
fn each_run_may_overwrite_what_the_runs_before_it_have_left() {
    let (bench, target) = (Bench::new(), Target::new());
    for filename in ["file".into(), target.url(1)] {
        for options in [
            "--size=230000",
            "--size=230000 --rw=randrw --bsrange=4k-32k --iodepth=4",
            "--size=300000 --rw=rw --refill_buffers",
            "--size=1m --rw=randwrite --verify=crc32c --io_size=256k",
            "--size=1m --rw=randtrim --number_ios=9",
            "--size=1m --rw=write --bs=64k",
            "--size=1m --rw=write --bs=64k",
        ] {
            bench.jobs(&format!("--name=a --filename={filename} {options}"));
        }
    }
}

#[test]
fn a_filename_flag_never_lets_a_job_file_use_a_disk_of_its_own() {
    let bench = Bench::new();
    let options = "rw=write\nsize=64k";
    for text in
        [format!("[global]\nfilename=own\n[a]\n{options}"), format!("[a]\nfilename=own\n{options}")]
    {
        fs::write(bench.path("job.fio"), text).unwrap();
        for line in ["--filename=given job.fio", "job.fio --filename=given --destroy-data"] {
            assert_has(&bench.failure(line), "job.fio, line 2: filename=own: the command line has");
        }
    }
    assert!(!bench.path("own").exists() && !bench.path("given").exists());
    assert_eq!(bench.jobs("--filename=own job.fio")[0]["write"]["io_kbytes"], 64);

    let text = format!("[global]\n{options}\n[a]\ndirectory=.\nfilename=own\n[b]");
    fs::write(bench.path("job.fio"), text).unwrap();
    assert_has(
        &bench.failure("--directory=elsewhere job.fio"),
        "directory=.: the command line has",
    );
    bench.jobs("--filename=given --section=b job.fio");
    assert!(bench.path("given").exists());
}

#[test]
fn logs_replace_only_earlier_logs() {
    let (bench, job) = (Bench::new(), "--name=a --size=16k --write_bw_log");
    for _ in 0..2 {
        bench.jobs(job);
        assert_eq!(fs::read_to_string(bench.path("a_bw.1.log")).unwrap().lines().count(), 4);
    }
    fs::write(bench.path("a_bw.1.log"), "my notes").unwrap();
    assert_has(&bench.failure(job), "other than the benchmark's results");
    assert_has(&bench.failure(&format!("{job} --filename=a_bw.1.log")), "a_bw.1.log");
    assert_eq!(fs::read(bench.path("a_bw.1.log")).unwrap(), b"my notes");
}

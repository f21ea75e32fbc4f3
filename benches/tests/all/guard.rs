use std::fs::{self, File};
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
        let job = |place: &str| format!("--name=a --filename={place} --size=64k");
        for place in ["disk".into(), target.url(1)] {
            bench.jobs(&job(&place));
            for rw in ["write", "randrw", "trim", "write --offset=4m"] {
                let message = bench.failure(&format!("{} --rw={rw}", job(&place)));
                assert_has(&message, found);
                assert_has(&message, "--destroy-data");
            }
        }
        assert_has(&bench.failure("--name=a --filename=disk --size=9m"), found);
        assert!(contents().iter().all(|now| *now == image));
        for place in ["disk".into(), target.url(1)] {
            bench.jobs(&format!("{} --rw=write --destroy-data", job(&place)));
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
    assert_has(&bench.failure("--name=a --filename=disk --size=9m --destroy-data"), "in use");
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

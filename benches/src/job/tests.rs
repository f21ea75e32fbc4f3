use std::path::Path;

use proptest::prelude::*;

use super::sources::define;
use super::*;

fn jobs(text: impl AsRef<[u8]>) -> Result<Vec<Job>> {
    let sections = file::parse(text.as_ref(), Path::new("test.fio"))?;
    define(sections, &mut Vec::new()).into_iter().map(|it| Job::new(it, Vec::new())).collect()
}

/// A job from options with spaces between them.
pub fn job(options: &str) -> Job {
    jobs(format!("[job]\n{}", options.replace(' ', "\n"))).unwrap().remove(0)
}

#[test]
fn the_defaults_are_fios() {
    let job = job("");
    assert_eq!(job.pattern.directions, [Direction::Read]);
    assert_eq!((job.largest_block(), job.iodepth, job.numjobs, job.loops), (4096, 1, 1, 1));
    assert_eq!((job.read_percent, job.percentiles.len()), (50, 17));
}

#[test]
fn sizes_mean_what_they_do_in_fio() {
    for (options, bytes) in [
        ("size=4k", 4096),
        ("size=4KB", 4096),
        ("size=4KiB", 4000),
        ("size=4096b", 4096),
        ("size=2G", 2 << 30),
        ("size=0x1000", 4096),
        ("size=(1m-2*4k)/2", 520_192),
        ("size=8-2-1", 5),
        ("size=4KiB kb_base=1000", 4096),
        ("kb_base=1000 size=4k", 4000),
        ("size=2*$pagesize", 2 * rustix::param::page_size() as u64),
    ] {
        assert_eq!(job(options).size, Some(Amount::Bytes(bytes)), "{options}");
    }
}

#[test]
fn times_are_seconds_unless_they_say_otherwise() {
    for (text, milliseconds) in [("2", 2000), ("2M", 120_000), ("2ms", 2), ("2000usec", 2)] {
        assert_eq!(job(&format!("runtime={text}")).runtime.as_millis(), milliseconds);
    }
}

#[test]
fn commas_separate_reads_writes_and_trims() {
    for (text, kib) in [
        ("256k", [256, 256, 256]),
        ("8k,32k", [8, 32, 32]),
        ("8k,32k,", [8, 32, 4]),
        (",8k", [4, 8, 8]),
        (",8k,", [4, 8, 4]),
    ] {
        assert_eq!(job(&format!("bs={text}")).bs, kib.map(|it| it << 10), "{text}");
    }
}

#[test]
fn a_global_section_reaches_only_the_jobs_after_it() {
    let all = jobs("[global]\niodepth=2\n[a]\n[b]\niodepth=3\n[global]\nloops=5\n[c]").unwrap();
    let seen: Vec<_> = all.iter().map(|job| (&*job.name, job.iodepth, job.loops)).collect();
    assert_eq!(seen, [("a", 2, 1), ("b", 3, 1), ("c", 2, 5)]);
}

#[test]
fn every_filename_adds_to_the_jobs_files() {
    let (one, two) = ("tcp://[::1]:4420/nqn.2026-12.org.example:db/1", "rdma://node2/nqn.x:y");
    for (lines, expected) in [
        ("[a]\nfilename=a\nfilename=b:c\nnrfiles=3", &["a", "b", "c"][..]),
        ("[global]\nfilename=a\n[other]\nfilename=c\n[a]\nfilename=b:a", &["a", "b"]),
        ("[a]\nfilename=:a\\:b::/dev/c\\:0:", &["a:b", "/dev/c:0"]),
        ("[a]\nfilename=./tcp:./1:mnt/nqn.x_y-n1", &["./tcp", "./1", "mnt/nqn.x_y-n1"]),
        (&format!("[a]\nfilename={one}:{two}:"), &[one, two]),
        (
            &format!("[a]\nfilename={one}:{two}").replace(':', "\\:").replace("\\:rdma", ":rdma"),
            &[one, two],
        ),
    ] {
        assert_eq!(jobs(lines).unwrap().pop().unwrap().filenames, expected, "{lines}");
    }
}

#[test]
fn an_address_in_another_form_never_becomes_a_local_file() {
    let spdk = "trtype=RDMA adrfam=IPv4 traddr=192.0.2.1 trsvcid=4421 subnqn=nqn.x\\:db ns=2";
    for (name, remedy) in [
        (spdk, "as rdma://192.0.2.1:4421/nqn.x:db/2"),
        ("'trtype:tcp traddr:2001:db8::1'", "as tcp://[2001:db8::1]:4420/NQN/NSID"),
        ("trtype=PCIe traddr=0000.04.00.0 ns=1", "/dev/nvme0n1"),
        ("192.0.2.1", "looks like an address"),
        ("node1:4420", "looks like an address"),
        ("node1\\:4420/db/1", "looks like an address"),
        ("node1/nqn.2026-12.org.example:db/1", "looks like an address"),
        ("nqn.2026-12.org.example:db", "looks like an address"),
        ("tcp:/node1", "looks like an address"),
    ] {
        let message = format!("{:#}", jobs(format!("[a]\nfilename={name}")).unwrap_err());
        assert!(message.contains(remedy), "{message}");
    }
}

#[test]
fn a_refusal_gives_the_line_the_option_and_the_reason() {
    for (line, reason) in [
        ("thinktime_iotime=5", "not supported"),
        ("zonecapacity=4m", "may write more"),
        ("filesize=1m-4m", "one size"),
        ("file_service_type=zipf", "roundrobin"),
        ("ioengine=/opt/spdk_nvme", "tcp://HOST"),
        ("ioengine=null", "not supported"),
        ("verify=null", "not supported"),
        ("verify_pattern=%o", "not supported"),
        ("steadystate=iops", "a limit"),
        ("directory=a:b", "one folder"),
        ("filename=:", "give it a value"),
        ("filename=-", "not supported"),
        ("size=1.5g", "whole number"),
        ("size=99999999p", "too large"),
        ("bs=0", "from 1"),
        ("iodepth", "give it a value"),
        ("runtime=1 week", "seconds"),
        ("bssplit=4k/50:8k/60", "110"),
        ("rw=sideways", "trimwrite"),
        ("percentile_list=101", "up to 100"),
        ("cpus_allowed=3-1", "0,5,8-15"),
    ] {
        let message = format!("{:#}", jobs(format!("[a]\n{line}")).unwrap_err());
        assert!(message.starts_with(&format!("test.fio, line 2: {line}: ")), "{message}");
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn a_refusal_lists_every_option_once() {
    let text = b"[global]\nfdp=1\n[a]\nbs=0\n[b]\nprio=1\n[c]";
    let sections = file::parse(text, Path::new("x")).unwrap();
    let message =
        crate::sweep::jobs(&define(sections, &mut Vec::new()), &[]).unwrap_err().to_string();
    let starts = ["x, line 2: fdp=1", "x, line 4: bs=0", "x, line 6: prio=1", "Without"];
    assert_eq!(message.lines().count(), starts.len(), "{message}");
    assert!(message.lines().zip(starts).all(|(line, start)| line.starts_with(start)), "{message}");
}

#[test]
fn a_plus_joins_the_paths_of_one_namespace() {
    let paths = ["rdma://ib0@[::1]:4420/nqn.x:a+b/1", "tcp://node2/nqn.x:a+b/1"];
    let names = job(&format!("filename={}:tcp://node3", paths.join("+"))).filenames;
    assert_eq!(
        Vec::from_iter(names.iter().map(|it| names::paths(it))),
        [&paths[..], &["tcp://node3"]]
    );
}

#[test]
fn options_that_would_cancel_each_other_are_refused() {
    for (lines, reason) in [
        ("rw=write\nverify=md5\nverify_only\ndo_verify=0", "checks nothing"),
        ("rate=1m\nrate_iops=50", "only one"),
        ("verify=pattern", "needs a verify_pattern"),
        ("verify=md5\ndedupe_percentage=5", "Take out one"),
        ("ss=iops:1\nss_dur=5\nss_interval=2", "a multiple"),
        ("zonemode=strided\nzonesize=1m\nrw=randread", "only for sequential"),
        ("flow=1\nwait_for=b", "Take out one"),
        ("verify=pattern\nverify_pattern=0x010203\nbsrange=4k-8k", "must divide"),
        ("zonesize=1m", "needs zonemode"),
        ("filename=a:b\nnrfiles=1", "which is 2"),
        ("filename=a:tcp://node1", "its own job"),
        ("rw=trimwrite\nbs=4k,4k,64k", "the same bs"),
    ] {
        let message = format!("{:#}", jobs(format!("[a]\n{lines}")).unwrap_err());
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn options_that_leave_the_workload_alone_are_taken() {
    let job = job("description= eta-newline=1 eta-interval=2 cmd_type=nvme iomem_align=4k");
    assert_eq!(job.description, None);
}

#[test]
fn an_include_is_found_beside_its_file_and_cannot_loop() {
    let folder = tempfile::tempdir().unwrap();
    let (outer, inner) = (folder.path().join("outer.fio"), folder.path().join("inner.fio"));
    std::fs::write(&outer, "[a]\ninclude inner.fio\n").unwrap();
    std::fs::write(&inner, "iodepth=9\n").unwrap();
    assert_eq!(file::read(&outer).unwrap()[0].settings[0].to_string(), "iodepth=9");
    std::fs::write(&inner, "include inner.fio\n").unwrap();
    assert!(file::read(&outer).unwrap_err().to_string().contains("circle"));
}

#[test]
fn a_job_file_may_have_one_mebibyte_and_no_more() {
    let folder = tempfile::tempdir().unwrap();
    let read = |bytes: usize| {
        let path = folder.path().join("job.fio");
        std::fs::write(&path, format!("[a]\n;{}", "x".repeat(bytes - 5))).unwrap();
        file::read(&path)
    };
    assert_eq!(read(1 << 20).unwrap().len(), 1);
    for error in [read((1 << 20) + 1), file::read(Path::new("/dev/zero"))].map(Result::unwrap_err) {
        assert!(error.to_string().contains("may have 1 MiB"), "{error}");
    }
}

#[test]
fn includes_count_each_time_towards_the_limit() {
    // Ten files that each include the next ten times would come to ten thousand million lines.
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    for level in 0..10 {
        write(&format!("{level}.fio"), &format!("include {}.fio\n", level + 1).repeat(10));
    }
    write("10.fio", &format!("bs=4k ;{}", "x".repeat(1000)));
    let read = |level: u32| {
        write("job.fio", &format!("[a]\ninclude {level}.fio"));
        file::read(&folder.path().join("job.fio"))
    };
    assert_eq!(read(7).unwrap()[0].settings.len(), 1000);
    let message = format!("{:#}", read(0).unwrap_err());
    assert!(message.contains("9.fio, line ") && message.contains("come to 1 MiB"), "{message}");
}

#[test]
fn variables_inherited_options_and_sections_cannot_outgrow_the_limits() {
    let refusal = |text: String| format!("{:#}", jobs(text).unwrap_err());
    let filled_in = format!("[a]\ndescription={}", "${PATH}".repeat(149_000));
    assert!(filled_in.len() < 1 << 20 && refusal(filled_in).contains("come to 1 MiB"));

    let inherited =
        |count| format!("[global]\nname={}\n{}", "x".repeat(995), "[a]\n".repeat(count));
    assert_eq!(jobs(inherited(1000)).unwrap().len(), 1000);
    assert!(refusal(inherited(1100)).contains("come to 1 MiB"));

    assert_eq!(jobs("[a]\n".repeat(4096)).unwrap().len(), 4096);
    assert!(refusal("[a]\n".repeat(4097)).contains("line 4097: a job file may have 4096 sections"));
}

#[test]
fn a_cpu_that_is_listed_twice_is_kept_once() {
    assert_eq!(job("cpus_allowed=7,2-4,3,0-2,4-5").placement.cpus_allowed, [0, 1, 2, 3, 4, 5, 7]);
    let cpus = values::cpus(&["0-999"; 1000].join(",")).unwrap();
    assert_eq!((cpus.len(), cpus.capacity() < 4000), (1000, true));
}

proptest! {
    #[test]
    fn how_a_file_is_saved_does_not_matter(
        end in "\n|\r\n|\r",
        gap in "[ \t\u{a0}]{0,2}",
        comment in "([;#][ -~é]{0,12})?",
        encoding in 0..4,
        depth in 1..=4096usize,
    ) {
        let lines = ["", "[my job]", &format!("iodepth{gap}={gap}{depth}"), "", "norandommap"];
        let text = lines.map(|line| format!("{gap}{line}{gap}{comment}")).join(&end);
        let marked = format!("\u{feff}{text}");
        let bytes = match encoding {
            0 => text.into_bytes(),
            1 => marked.into_bytes(),
            2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        };
        let job = jobs(bytes).unwrap().remove(0);
        prop_assert_eq!((&*job.name, job.iodepth, job.norandommap), ("my job", depth, true));
    }

    #[test]
    fn any_value_is_taken_or_refused_by_name(
        name in "bs|bsrange|bssplit|size|rw|rate|runtime|random_distribution|cpus_allowed|filename|filesize",
        value in "(read:|zoned:|zipf:)?([0-9]{1,20}|[-+*/():,%.kxé]){0,6}",
    ) {
        match jobs(format!("[a]\n{name}={value}")) {
            Ok(all) => prop_assert!(all[0].smallest_block() > 0),
            Err(error) => prop_assert!(error.to_string().contains(&name)),
        }
    }

    #[test]
    fn any_bytes_are_taken_or_refused_by_line(bytes: Vec<u8>) {
        if let Err(error) = jobs([b"[a]\n", &bytes[..]].concat()) {
            prop_assert!(error.to_string().starts_with("test.fio, line "));
        }
    }
}

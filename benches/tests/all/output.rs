use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::{Bench, assert_has, finish};

/// The path and type of every value.
fn shape(path: &str, value: &Value) -> BTreeSet<String> {
    let kind = match value {
        Value::Object(fields) => {
            return fields
                .iter()
                .flat_map(|(key, it)| shape(&format!("{path}/{key}"), it))
                .collect();
        }
        Value::Array(items) => return items.iter().flat_map(|item| shape(path, item)).collect(),
        Value::Number(number) if number.is_f64() => "real",
        Value::Number(_) => "whole",
        _ => "text",
    };
    [format!("{path}: {kind}")].into()
}

/// `fio.json` is what fio 3.33 wrote for the same job, without its `disk_util`.
#[test]
fn json_has_the_fields_types_and_units_of_fio() {
    let job = "--bs=4k --name=a --filename=file --size=256k --rw=write --verify=crc32c --fsync=8";
    let ours = Bench::new().run(&format!("--output-format=json {job}")).json();
    let fios: Value = serde_json::from_str(include_str!("fio.json")).unwrap();
    let (our_shape, fios_shape) = (shape("", &ours), shape("", &fios));
    assert_eq!(our_shape.symmetric_difference(&fios_shape).collect::<Vec<_>>(), [""; 0]);
    for field in ["io_bytes", "io_kbytes", "total_ios"] {
        assert_eq!(ours["jobs"][0]["write"][field], fios["jobs"][0]["write"][field]);
    }
    for results in [ours, fios] {
        let number = |path| results["jobs"][0]["write"].pointer(path).unwrap().as_f64().unwrap();
        let milliseconds = number("/runtime");
        assert!((64_000. / number("/iops") - milliseconds).abs() <= 1.);
        assert!((number("/bw_bytes") / 1024. - number("/bw")).abs() <= 1.);
        assert!((1e3..milliseconds * 1e6).contains(&number("/lat_ns/mean")));
    }
}

#[test]
fn text_reads_like_fios() {
    let job = "--name=a --size=64k --percentile_list=50:99.999 --lat_percentiles";
    let output = Bench::new().run(job).output;
    for part in [
        "a: (g=0): rw=read, bs=(R) 4096B-4096B, (W) 4096B-4096B, (T) 4096B-4096B, ",
        "\na: (groupid=0, jobs=1): err= 0: pid=",
        "\n  read: IOPS=",
        "\n    clat percentiles (",
        "\n    lat percentiles (",
        "\n     | 50.000th=[",
        "\n  IO depths    : 1=100.0%, 2=0.0%",
        "\n     issued rwts: total=16,0,0,0 ",
        "\nRun status group 0 (all jobs):\n   READ: bw=",
        "io=64.0KiB (65.5kB), run=",
    ] {
        assert_has(&output, part);
    }
}

#[test]
fn a_sweep_runs_every_point_and_names_stay_text() {
    let (bench, name) = (Bench::new(), "<img src=x onerror=\"a('&')\">\u{1b}[2J");
    let named = |command: &mut Command| {
        finish(command.arg(format!("--name={name}")).arg(format!("--filename={name}")))
    };
    let sweep = "--sweep=iodepth=1,4 --sweep=bs=4k,16k --size=64k --output-format=json";
    let results = named(&mut bench.command(sweep)).json();
    for (index, (depth, count)) in [(1, 16), (4, 16), (1, 4), (4, 4)].into_iter().enumerate() {
        let job = &results["jobs"][index];
        assert_eq!(
            (&job["latency_depth"], &job["read"]["total_ios"]),
            (&depth.into(), &count.into())
        );
        assert_eq!(job["jobname"], name);
    }
    let page = fs::read_to_string(bench.path("farblock-bench.html")).unwrap();
    assert_has(&page, "<h2>&#60;img src=x onerror=&#34;a(&#39;&#38;&#39;)&#34;&#62;");
    assert_has(&page, "<td>read, iodepth=4, bs=16k</td>");
    // So few I/Os support no percentile.
    assert_has(&page, "<figcaption>Mean latency against throughput, by iodepth");
    assert!(!page.contains("percentile"));
    for absent in ["<img", "<script", "http", "NaN", "\u{1b}"] {
        assert!(!page.contains(absent), "{absent}");
    }
    let text = named(&mut bench.command("")).output;
    assert!(text.contains("<img") && !text.contains('\u{1b}'));
}

#[test]
fn a_report_sets_runs_side_by_side() {
    let bench = Bench::new();
    let job = "--size=8m --rate_iops=4000 --sweep=rw=read,randwrite --output-format=json";
    assert!(bench.run(&format!("{job} --name=old --output=before.json")).succeeded);
    assert!(bench.run(&format!("{job} --name=new --compare=before.json")).succeeded);
    let page = fs::read_to_string(bench.path("farblock-bench.html")).unwrap();
    for part in [
        "<td>write, rw=randwrite (before.json)</td>",
        "<td>this run over before.json</td>",
        "<td>1.00×</td>",
        "<figcaption>IOPS over time: read",
        "<figcaption>99th percentile against throughput",
        "<td>–</td>",
        "<th>CPU an I/O</th>",
        " CPUs, ",
    ] {
        assert_has(&page, part);
    }
    assert_has(&bench.failure("--name=a --compare=farblock-bench.html"), "holds no results");

    let jobs = bench
        .jobs("--name=a --filename=unused --size=8k --sweep=filename=x,y --sweep=rate_iops=900");
    assert_eq!([0, 1].map(|it| jobs[it]["job options"]["filename"].clone()), ["x", "y"]);
    assert!(!bench.path("unused").exists());
}

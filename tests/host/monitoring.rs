//! Metrics and `top`.

use std::fs::{self, File};
use std::io::{Write, pipe};
use std::net::TcpStream;
use std::os::fd::OwnedFd;

use farblock_tests::data::pattern;
use farblock_tests::fixtures::monitoring::{FREE_PORT, metric, metrics_address, send, serve};
use farblock_tests::raw;
use farblock_tests::{HOST, KIB, NQN, Scratch, binaries};
use farblock_tests::{run, wait_for, wait_until};
use serde_json::{Value, json};

#[test]
fn metrics_count_what_a_host_does_and_follow_a_reload() {
    let target = serve(&["memory = '8M'", "path = 'missing'"]).start();
    let host = raw::Host { name: r#"a"b\c"#.to_owned(), ..raw::Host::new(target.tcp()) };
    let controller = host.connect();
    let mut queue = controller.queue(1, 16);
    (0..3).for_each(|_| _ = queue.write(0, &pattern(1, 4 * KIB)).result());
    (0..5).for_each(|_| _ = queue.read(0, 8 * KIB).result());
    let address = metrics_address(&target);
    let _stalled = TcpStream::connect(&address).unwrap();
    for (kind, own) in [("namespace", r#"nsid="1""#), ("host", r#"host="a\"b\\c""#)] {
        for (op, commands, bytes) in [(r#"op="read""#, 5, 40 * KIB), (r#"op="write""#, 3, 12 * KIB)]
        {
            let value =
                |name, more| metric(&target, &format!("farblock_{kind}_{name}"), &[own, op, more]);
            assert_eq!(value("commands_total", ""), f64::from(commands));
            assert_eq!(value("latency_seconds_bucket", "+Inf"), f64::from(commands));
            assert_eq!(value("bytes_total", ""), bytes as f64);
        }
    }
    let offline = |id| metric(&target, "farblock_namespace_offline", &[id]);
    assert_eq!([offline(r#"nsid="1""#), offline(r#"nsid="2""#)], [0.0, 1.0]);
    assert!(send(&address, "GET /v1/status").starts_with("HTTP/1.1 404"));
    assert!(send(&address, "PUT /metrics").starts_with("HTTP/1.1 405"));

    let config = fs::read_to_string(target.config_file()).unwrap();
    let reload = |keys: &str| {
        fs::write(target.config_file(), config.replace(FREE_PORT, keys)).unwrap();
        target.ask("reload")
    };
    let taken = target.tcp().replace("tcp://", "");
    reload(&format!("metrics_address = '{taken}'")).fails().says(&[&taken, "metrics_address"]);
    assert_eq!(metric(&target, "farblock_reload_failed", &[]), 1.0);
    assert!(reload("").succeeds().text().contains("stop serving metrics"));
    assert_eq!(target.status()["metrics_address"], Value::Null);
    let port = address.rsplit(':').next().unwrap();
    let sockets = format!(" 0100007F:{:04X} 00000000:0000 0A", port.parse::<u16>().unwrap());
    wait_until("the port to close", || {
        !fs::read_to_string("/proc/net/tcp").unwrap().contains(&sockets)
    });
    reload(FREE_PORT).succeeds();
    assert_eq!(metric(&target, "farblock_reload_failed", &[]), 0.0);
}

#[test]
fn top_reports_rates_and_gives_the_terminal_back() {
    let mut target = serve(&["memory = '8M'", "path = 'missing'"]).start();
    let controller = raw::Host::new(target.tcp()).connect();
    let mut queue = controller.queue(1, 16);
    let report = wait_for("a report with reads in it", || {
        let mut top = target.ask("top --json --interval 0.2").spawn();
        while top.is_running() {
            queue.read(0, 8 * KIB).result();
        }
        Some(top.wait().exited(0).json()).filter(|it| it["total"]["reads_per_second"] != 0.0)
    });
    let (offline, busy, host) =
        (&report["namespaces"][0], &report["namespaces"][1], &report["hosts"][0]);
    assert!(offline["state"].as_str().unwrap().contains("does not exist"), "{report}");
    assert_eq!([&busy["name"], &host["name"]], [&json!(format!("{NQN}/1")), &json!(HOST)]);
    for row in [busy, host] {
        let rate = |name: &str| row[name].as_f64().unwrap();
        assert_eq!((rate("bytes_read_per_second") / rate("reads_per_second")).round(), 8192.0);
        assert_eq!(rate("writes_per_second"), 0.0);
    }
    let plain = target.ask("top --interval 0.1").succeeds().text();
    assert!(
        plain.contains("OFFLINE") && plain.contains(HOST) && !plain.contains('\x1b'),
        "{plain}"
    );

    let (scratch, (input, mut keys)) = (Scratch::new(), pipe().unwrap());
    let (screen, program) = (scratch.file("screen", ""), binaries().join("farblockd"));
    let top =
        format!("{} top --interval 0.1 --control {}", program.display(), target.control_socket());
    let line = format!("stty rows 24 cols 80; old=$(stty -g); {top} && test $old = $(stty -g)");
    let terminal = run("script --quiet --return --flush --command").args([&line, &screen]);
    let terminal = terminal.env("TERM", "xterm").env("SHELL", "/bin/sh");
    let mut terminal = terminal.input_from(File::from(OwnedFd::from(input))).spawn();
    let shown = || String::from_utf8_lossy(&fs::read(&screen).unwrap()).into_owned();
    wait_until("the tables", || shown().contains("HOSTS"));
    target.kill();
    wait_until("top to miss the daemon", || shown().contains("waiting"));
    let seen = shown().len();
    target.restart();
    wait_until("top to find the daemon again", || shown()[seen..].contains("HOSTS"));
    keys.write_all(b"q").unwrap();
    terminal.wait().exited(0);
    assert!(shown().contains("\x1b[?1049l"), "it stayed on the alternate screen");
}

#[test]
fn waiting_for_a_cap_is_told_from_the_drives_time_for_each_host_and_namespace() {
    let target =
        serve(&["memory = '8M'\nmax_iops = 10", "path = 'disk'\nsize = '8M'\nblock_size = 4096"])
            .start();
    let controller = raw::Host::new(target.tcp()).connect();
    let mut queue = controller.queue(1, 16);
    (0..15).for_each(|_| _ = queue.read(0, 4 * KIB).result());
    let read = raw::command(2, 2, &[0, 0, 0]);
    queue.execute(read, raw::Data::Expect(4 * KIB)).result();

    let of = |name: &str, nsid| metric(&target, &format!("farblock_{name}_total"), &[nsid]);
    let [capped, free] = [r#"nsid="1""#, r#"nsid="2""#];
    let commands =
        |nsid| metric(&target, "farblock_host_namespace_commands_total", &[HOST, nsid, "read"]);
    assert_eq!([commands(capped), commands(free)], [15.0, 1.0]);
    let waited = of("namespace_wait_seconds", capped);
    assert!(waited > 0.0 && of("host_namespace_wait_seconds", capped) == waited);
    assert_eq!(of("namespace_wait_seconds", free), 0.0);
    let all = metric(&target, "farblock_namespace_latency_seconds_sum", &[capped, "read"]);
    assert!(waited + of("namespace_drive_seconds", capped) <= all + 1e-5);
    assert!(of("namespace_drive_seconds", free) > 0.0);
    let top = target.ask("top --by-namespace --interval 100ms").succeeds().text();
    assert!(top.contains("WAIT    DRIVE") && top.contains(&format!("{HOST} on {NQN}/2")), "{top}");
}

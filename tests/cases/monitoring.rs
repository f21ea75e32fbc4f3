//! Metrics, `top` and the health of drives.

use std::fs::{self, File};
use std::io::{Read, Write, pipe};
use std::net::TcpStream;
use std::os::fd::OwnedFd;

use farblock_nvme::admin::AdminOpcode;
use farblock_tests::data::pattern;
use farblock_tests::raw::{self, Data, command};
use farblock_tests::{HOST, KIB, NQN, Scratch, Serve, Target, binaries, device, kernel, lab};
use farblock_tests::{run, sh, wait_for, wait_until};
use serde_json::{Value, json};

const FREE_PORT: &str = "metrics_address = '127.0.0.1:0'";

fn serve(namespaces: &[&str]) -> Serve {
    let table = |(keys, id)| format!("[[subsystem.namespace]]\nid = {id}\n{keys}\n");
    let tables = String::from_iter(namespaces.iter().zip(1..).map(table));
    Serve::config(&format!(
        "{FREE_PORT}\n[[subsystem]]\nnqn = '{NQN}'\nallow_any_host = true\n{tables}"
    ))
}

fn metrics_address(target: &Target) -> String {
    target.status()["metrics_address"].as_str().unwrap().to_owned()
}

fn send(address: &str, request: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(std::time::Duration::from_secs(120))).unwrap();
    write!(stream, "{request} HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

/// The value of the only series of `name` that has all of `labels`.
#[track_caller]
fn metric(target: &Target, name: &str, labels: &[&str]) -> f64 {
    let answer = send(&metrics_address(target), "GET /metrics");
    let is_it = |line: &&str| {
        line.split(['{', ' ']).next() == Some(name) && labels.iter().all(|it| line.contains(it))
    };
    let [line] = Vec::from_iter(answer.lines().filter(is_it))[..] else { panic!("{answer}") };
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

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

/// What a host is to be told as the drive says it.
fn figures(log: &Value) -> [Value; 7] {
    let keys = ["critical_warning", "temperature", "avail_spare", "spare_thresh", "percent_used"];
    let keys = [&keys[..], &["power_on_hours", "media_errors"]].concat();
    std::array::from_fn(|index| log.get(keys[index]).unwrap().clone())
}

#[test]
fn a_host_sees_the_health_of_the_drive_and_is_told_of_a_warning() {
    lab::in_guest(|| {
        let drive = || figures(&run("nvme smart-log /dev/nvme0 -o json").succeeds().json());
        let wait_for_reading = |target: &Target| {
            wait_for("a reading", || {
                Some(target.status()["drives"].clone()).filter(|it| it[0]["health"].is_object())
            })
        };
        sh(format!("addpart {0} 1 2048 32768; addpart {0} 2 40960 32768", lab::DRIVE));
        let volume =
            format!("path = '{}'", device::mapped("volume", "0 32768 linear /dev/nvme0n1p2 0"));
        let mut target = serve(&["path = '/dev/nvme0n1p1'", &volume, "memory = '8M'"]).start();
        let drives = wait_for_reading(&target);
        assert_eq!(drives.as_array().unwrap().len(), 1);
        assert_eq!([&drives[0]["serial"], &drives[0]["error"]], [&json!("lab0"), &Value::Null]);
        let host = kernel::Host::connect(target.tcp());
        let shown = |options: &str| figures(&host.report(&format!("smart-log {options}")));
        let healthy = drive();
        assert_eq!(healthy[..2], [0, 323]);
        ["", "-n 1", "-n 2"].into_iter().for_each(|options| assert_eq!(shown(options), healthy));

        let mut watcher = raw::Host::new(target.tcp()).connect();
        let wanted = command(AdminOpcode::SET_FEATURES.0, 0, &[0x0b, 0b10]);
        watcher.admin.execute(wanted, Data::None).result();
        watcher.admin.submit(command(AdminOpcode::EVENT_REQUEST.0, 0, &[]), Data::None);
        run("nvme set-feature /dev/nvme0 --feature-id 4 --value 300").succeeds();
        // A health event, for a temperature threshold, with the SMART log to read.
        assert_eq!(watcher.admin.next_reply().unwrap().result(), 0x02_01_01);
        let hot = drive();
        assert_eq!(hot[0], 0b10);
        assert_eq!([shown(""), shown("-n 2")], [hot.clone(), hot.clone()]);
        assert_eq!(shown("-n 3")[..3], [0, 0, 100]);
        assert!(target.ask("status").succeeds().text().contains("WARNING: temperature"));
        let raised = |name| metric(&target, "farblock_drive_critical_warning", &[name]);
        assert_eq!([raised("temperature"), raised("spare")], [1.0, 0.0]);
        assert_eq!(metric(&target, "farblock_drive_temperature_celsius", &["lab0"]), 50.0);
        drop((host, watcher));
        target.stop().says(&["nvme0 has a critical warning: temperature"]);

        device::dmsetup("remove volume").succeeds();
        let mut target = serve(&["path = '/dev/ng0n1'"]).start();
        wait_for_reading(&target);
        assert_eq!(figures(&kernel::Host::connect(target.tcp()).report("smart-log")), hot);
        target.stop();

        let weak = ["setpriv", "--bounding-set=-sys_admin"];
        let target = serve(&["path = '/dev/nvme0n1'"]).through(&weak).start();
        let error = wait_for("a refusal", || {
            target.status()["drives"][0]["error"].as_str().map(str::to_owned)
        });
        assert!(error.contains("CAP_SYS_ADMIN"), "{error}");
        assert_eq!(metric(&target, "farblock_drive_unreadable", &[]), 1.0);
    });
}

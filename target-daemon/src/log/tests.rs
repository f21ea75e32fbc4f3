use std::io::{BufRead, BufReader, PipeReader, pipe};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tracing::{error, info};

use super::limit::Limiter;
use super::*;

const HOUR: Duration = Duration::from_secs(3600);

/// Runs `events` with a log that nobody reads until they are over.
fn log(style: Style, window: Duration, events: impl FnOnce()) -> (Arc<Sink>, PipeReader) {
    let (reader, writer) = pipe().unwrap();
    let sink = Sink::start(style, writer, window);
    tracing::subscriber::with_default(subscriber(Level::INFO, sink.clone()), events);
    (sink, reader)
}

fn lines(reader: PipeReader) -> impl Iterator<Item = String> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || BufReader::new(reader).lines().try_for_each(|it| sender.send(it)));
    std::iter::repeat_with(move || receiver.recv_timeout(Duration::from_secs(60)).unwrap().unwrap())
}

fn refuse(host: &str, peer: &str) {
    warn!(target: "farblock_target_core::connect", host, peer, controller = 7, "refused {host}");
}

fn refusal(host: &str, peer: &str) -> Entry {
    let fields = vec![("host", host.into()), ("peer", peer.into())];
    Entry { level: Level::WARN, message: format!("refused {host}"), fields }
}

#[test]
fn a_name_cannot_forge_a_line_or_a_priority() {
    let (_, reader) = log(Style { priority: true, json: false }, HOUR, || {
        refuse("a\n<0>b\x1b", "192.0.2.2:1");
        info!("c");
        error!("d");
    });
    let wanted = [r"<4>warning: refused a\n<0>b\u{1b}", "<6>c", "<3>error: d"];
    assert_eq!(Vec::from_iter(lines(reader).take(3)), wanted);
}

#[test]
fn json_has_the_time_the_level_and_each_field_as_it_was() {
    let (host, before) = ("\"é\\\n}", SystemTime::now() - Duration::from_secs(1));
    let (_, reader) = log(Style { json: true, priority: false }, HOUR, || refuse(host, "[::1]:1"));
    let mut line: Value = serde_json::from_str(&lines(reader).next().unwrap()).unwrap();
    let time = line.as_object_mut().unwrap().remove("time").unwrap();
    assert!(humantime::parse_rfc3339(time.as_str().unwrap()).unwrap() > before);
    let message = format!("refused {host}");
    let wanted = json!({
        "level": "warn", "message": message, "host": host, "peer": "[::1]:1", "controller": 7,
    });
    assert_eq!(line, wanted);
}

#[test]
fn noisy_hosts_do_not_hide_a_quiet_one_and_every_line_is_accounted_for() {
    let mut limiter = Limiter::default();
    let mut passes = |host: &str, peer: &str| limiter.filter("a", refusal(host, peer)).is_some();
    let repeated = (0..5000).filter(|port| passes("noisy", &format!("192.0.2.2:{port}"))).count();
    assert_eq!(repeated, 10);
    assert!(passes("neighbour", "192.0.2.2:1"));
    let invented =
        (0..5000).filter(|n| passes(&format!("{n}"), &format!("tcp://[::2]:{n}"))).count();
    assert_eq!(invented, 50);
    assert!(passes("quiet", "192.0.2.3:1"));
    let crowd = (0..5000).filter(|n| passes("crowd", &format!("[fd00::{n}]:1"))).count();
    assert!(crowd < 500);
    assert!(limiter.filter("b", refusal("noisy", "192.0.2.2:1")).is_some());

    let mut says = |text: &str| {
        let entry = Entry { level: Level::ERROR, message: text.to_owned(), fields: Vec::new() };
        limiter.filter("c", entry).is_some()
    };
    assert!((0..10).all(|_| says("one drive has stalled")) && says("another has stalled"));

    let left_out = 15_000 - repeated - invented - crowd;
    let summaries = Vec::from_iter(limiter.renew().map(|it| it.message));
    assert_eq!(summaries, [format!("left out {left_out} more like this: refused crowd")]);
    assert!(limiter.filter("a", refusal("noisy", "192.0.2.2:1")).is_some());
}

#[test]
fn what_was_left_out_is_said_without_another_event() {
    let window = Duration::from_millis(200);
    let (_, reader) = log(Style::default(), window, || (0..1000).for_each(|_| refuse("a", "")));
    let (mut lines, mut told) = (lines(reader), 0);
    while told < 1000 {
        let line = lines.next().unwrap();
        let count = line.strip_prefix("warning: left out ").and_then(|it| it.split(' ').next());
        told += count.map_or(1, |count| count.parse().unwrap());
    }
    assert_eq!(told, 1000);
}

#[test]
fn an_absent_reader_stalls_nobody_and_later_gets_all_of_the_daemons_own_lines() {
    let own = Vec::from_iter((0..2000).map(|n| format!("{n:1000}")));
    let (sink, reader) = log(Style::default(), HOUR, || {
        own.iter().for_each(|line| info!("{line}"));
        (0..12).for_each(|_| refuse("a", ""));
    });
    let ending = thread::spawn(move || sink.flush());
    let mut lines = Vec::from_iter(lines(reader).take(own.len() + 2));
    lines[own.len()..].sort();
    assert_eq!(lines[..own.len()], own);
    let notices = [
        "warning: left out 10 lines, because the log was not being read",
        "warning: left out 2 more like this: refused a",
    ];
    assert_eq!(lines[own.len()..], notices);
    ending.join().unwrap();
}

/// Workers run these crates. Each line here is too long for the pipe, which nobody reads.
#[test]
fn no_line_from_the_data_path_waits_for_the_reader() {
    let data_path = [
        std::any::type_name::<farblock_target_core::Target>(),
        std::any::type_name::<farblock_fabric::Reactor>(),
    ];
    for name in data_path {
        assert!(!DAEMON_CRATES.contains(&name.split("::").next().unwrap()), "{name}");
    }
    let long = "x".repeat(256 << 10);
    let (sink, _reader) = log(Style::default(), HOUR, || {
        error!(target: "farblock_target_core::queue", "{long}");
        error!(target: "farblock_target_backend", "{long}");
        error!(target: "farblock_fabric::tcp", "{long}");
    });
    assert!(!sink.state.lock().unwrap().is_stalled);
    let (sink, _reader) = log(Style::default(), HOUR, || error!(target: "farblockd", "{long}"));
    assert!(sink.state.lock().unwrap().is_stalled, "the daemon's own line did not wait");
}

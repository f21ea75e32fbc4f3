//! The daemon's log, as a program and the journal read it.

use farblock_tests::{HOST, NQN, OTHER_HOST, Scratch, Serve, binaries, farblockd, run, sh};
use serde_json::Value;

#[test]
fn a_flood_of_refusals_is_counted_in_json_and_hides_no_other_host() {
    let config = format!("[[subsystem]]\nnqn = '{NQN}'\n[[subsystem.host]]\nnqn = 'nobody'");
    let serve = Serve::config(&config);
    let mut target = serve.command().env("FARBLOCK_LOG_FORMAT", "json").spawn();
    let parse = |log: &str| -> Vec<Value> {
        log.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    };
    let address = target.wait_for_log(|log| {
        let address = |line: &Value| {
            line["message"].as_str()?.strip_prefix("listening on ").map(String::from)
        };
        parse(log).iter().find_map(address)
    });
    let noisy = format!("{HOST}\"}}\\");
    for host in [&noisy[..]; 40].into_iter().chain([OTHER_HOST]) {
        let info = run(format!("{} info {address}/{NQN}/1", binaries().join("farblock").display()));
        info.args(["--host-nqn", host, "--host-id", "00000000-0000-0000-0000-000000000001"])
            .fails();
    }
    let lines = parse(&target.stop().stderr);
    let refusals = |host: &str| {
        let about = lines.iter().filter(|line| line["host"] == host && line["level"] == "warn");
        Vec::from_iter(about.map(|line| line["left_out"].as_u64().unwrap_or(1)))
    };
    assert_eq!(refusals(&noisy).iter().sum::<u64>(), 40, "{lines:#?}");
    assert!(refusals(&noisy).len() < 40);
    assert_eq!(refusals(OTHER_HOST), [1]);
    assert!(lines.iter().any(|line| line["message"] == "stopped, with every write flushed"));
}

#[test]
fn lines_carry_a_priority_only_when_they_go_to_the_journal() {
    let scratch = Scratch::new();
    let (log, program) = (scratch.file("log", ""), binaries().join("farblockd"));
    let check = format!("check --config {}", scratch.path("missing.toml"));
    let stream = sh(format!("stat -c %d:%i {log}")).text();
    let line =
        format!("JOURNAL_STREAM={stream} {} {check} 2>{log} || cat {log}", program.display());
    assert!(sh(line).text().starts_with("<3>error: cannot read"));
    let elsewhere = farblockd(check).env("JOURNAL_STREAM", stream).fails();
    assert!(elsewhere.stderr.starts_with("error: cannot read"));
}

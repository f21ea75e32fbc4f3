//! What a release has stored opens whole.
//!
//! Version 0.1.0 wrote `tests/samples/0.1.0`. It served the files `kept` and `removed` from a
//! configuration, `replica` as one of a pair, and `unnamed` from the command line. A host reserved
//! `kept` and `replica` with key 7.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use farblock_tests::raw::{Report, Sharer};
use farblock_tests::{KIB, MIB, NQN, Scratch, Serve, Target, repository, sh};
use serde_json::{Value, json};

const PAIR: &str = "nqn.2026-12.org.example:pair";

/// Gives `serve` the sample's state folder, with new files in `scratch` in place of its own.
fn install(serve: &Serve, scratch: &Scratch) {
    let sample = repository().join("tests/samples/0.1.0").display().to_string();
    sh(format!("cp -r {sample}/state {}", serve.state_dir()));
    for entry in fs::read_dir(format!("{}/drives", serve.state_dir())).unwrap() {
        let file = entry.unwrap().path();
        let mut record: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        let name = record["path"].as_str().unwrap().rsplit('/').next().unwrap();
        let path = scratch.file(name, vec![1; MIB]);
        let metadata = fs::metadata(&path).unwrap();
        let born = metadata.created().map(|time| time.duration_since(UNIX_EPOCH).unwrap());
        let born = born.map(|it| format!(" born {}.{:09}", it.as_secs(), it.subsec_nanos()));
        record["fingerprint"] =
            json!(format!("file {}{}", metadata.ino(), born.unwrap_or_default()));
        record["path"] = json!(path);
        fs::write(file, record.to_string()).unwrap();
    }
    sh(format!("cp {sample}/pair-reservations {}", scratch.path("")));
}

/// The serial number, and the UUID, NGUID and block size of the last namespace.
fn identifiers(target: &Target) -> Value {
    let subsystem = target.status()["subsystems"][0].take();
    let it = subsystem["namespaces"].as_array().unwrap().last().unwrap();
    json!([subsystem["serial"], it["uuid"], it["nguid"], it["block_size"]])
}

#[test]
fn a_state_folder_keeps_its_identifiers_reservations_and_used_ids() {
    let scratch = Scratch::new();
    let serve = Serve::namespace(&format!("path = '{}'\nsize = '1M'", scratch.path("kept")));
    install(&serve, &scratch);
    let (mut target, serial) = (serve.start(), "4aa7bd6867b0036f6a69");
    // The second time, from what this version has made of it.
    for _ in 0..2 {
        let (uuid, nguid) =
            ("04d15f2d-cf7d-497c-9abd-9a7f52e9e501", "4fd923acdf3257718b488fe7b87a4930");
        assert_eq!(identifiers(&target), json!([serial, uuid, nguid, 4096]));
        let held = Report { generation: 1, kind: 1, persistent: true, keys: vec![(7, true)] };
        assert_eq!(Sharer::connect(target.tcp(), "host").report(), held);
        target.stop();
        target.restart();
    }

    let add = target.ask(format!("namespace add {NQN} {} --json", scratch.path("removed")));
    assert_eq!(add.succeeds().json()["namespace"]["id"], 6, "it was namespace 5");
    let (uuid, nguid) =
        ("31ad4ae8-d7b8-48ca-8d9b-4c7ad01efb3c", "e20bd334cf635746a7743f6573f13473");
    assert_eq!(identifiers(&target), json!([serial, uuid, nguid, 512]));
}

#[test]
fn a_generated_name_is_kept() {
    let scratch = Scratch::new();
    let serve =
        Serve::arguments(&format!("{} --size 1M --allow-any-host", scratch.path("unnamed")));
    install(&serve, &scratch);
    let target = serve.start();
    let nqn = "nqn.2014-08.org.nvmexpress:uuid:0f664dd0-d132-4e0f-8c47-f0d2bd64684f";
    assert_eq!(target.status()["subsystems"][0]["nqn"], nqn);
    let (uuid, nguid) =
        ("7c911964-d81e-44b0-a8c6-2f0b8213facd", "e7bb1a9a7b955ed0a6e0ad6f42d60481");
    assert_eq!(identifiers(&target), json!(["4679925b2ea3b9bfeaaa", uuid, nguid, 512]));
}

#[test]
fn a_pair_is_promoted_with_its_reservations_and_held_to_its_label() {
    let scratch = Scratch::new();
    let store = scratch.path("pair-reservations");
    let node = |id| {
        Serve::config(&format!(
            "[[subsystem]]\nnqn = '{PAIR}'\nallow_any_host = true\nserial = 'pair'\n\
             promotable = true\ncontroller_ids = [1, 99]\n[[subsystem.namespace]]\nid = {id}\n\
             path = '{}'\nsize = '1M'\nblock_size = 512\nreservations = '{store}'\n\
             uuid = '5e1f0c52-7b0d-4c55-9d53-0a6f3c1b2d41'",
            scratch.path("replica")
        ))
    };
    let serve = node(1);
    install(&serve, &scratch);
    let label = || fs::read(&store).unwrap()[64 * KIB..68 * KIB].to_vec();
    let before = label();
    node(2).after(&serve).start().ask("promote").fails().says(&["id = 1", "has 2"]);

    let target = serve.start();
    target.ask("promote").succeeds();
    let held = target.status()["subsystems"][0]["namespaces"][0]["reservations"].take();
    let holder = &held["registrants"][0];
    assert_eq!(
        json!([held["type"], holder["key"], holder["holder"], holder["host_id"]]),
        json!([1, "0x7", true, "f4767ed7-a5e5-4ef5-9ef5-7f4f1522c19e"])
    );
    assert_eq!(label(), before);
}

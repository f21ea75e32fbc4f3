use std::fs;

use farblock_target_core::AnaState;
use farblock_target_core::export::Access;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::config::{Config, Source};

/// What nvmetcli saved on Linux 6.12. Its ports are 2 and 1, and its namespaces 3, 2 and 1.
const SAVED: &str = include_str!("../../tests/nvmetcli.json");
const NQN: &str = "nqn.2026-12.org.example:db";
const HOST: &str = "nqn.2026-12.org.example:node1";

struct Case {
    saved: Value,
    import: Import,
    folder: TempDir,
}

impl Case {
    fn new() -> Self {
        let (saved, folder) = (serde_json::from_str(SAVED).unwrap(), TempDir::new().unwrap());
        Self { saved, import: Import::default(), folder }
    }

    fn with(mut self, pointer: &str, value: Value) -> Self {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        match self.saved.pointer_mut(parent).unwrap() {
            Value::Array(list) => list.push(value),
            parent => parent[key] = value,
        }
        self
    }

    /// Gives the running kernel an attribute.
    fn running(self, path: &str, value: &str) -> Self {
        let file = self.folder.path().join(path);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, format!("{value}\n")).unwrap();
        self
    }

    fn convert(&self) -> Result<ConfigWriter> {
        self.import.convert(self.saved.to_string().as_bytes(), Configfs(self.folder.path()))
    }

    #[track_caller]
    fn config(&self, note: &str) -> Config {
        let ConfigWriter { text, notes, .. } = self.convert().unwrap();
        assert!(notes.iter().any(|it| it.contains(note)) && text.contains(note), "{text}");
        let file = self.folder.path().join("farblock.toml");
        fs::write(&file, text).unwrap();
        Config::read(&file).unwrap()
    }

    #[track_caller]
    fn refusal(&self) -> String {
        format!("{:#}", self.convert().err().expect("a refusal"))
    }
}

#[test]
fn what_hosts_know_is_kept() {
    let config = Case::new().config("namespace 3 of nqn.2026-12.org.example:db is disabled");
    let listeners =
        config.listeners.iter().map(|it| (it.address.to_string(), Vec::from_iter(&it.ana)));
    let wanted = [
        ("rdma://192.0.2.1:4420".to_owned(), vec![(&2, &AnaState::Inaccessible)]),
        ("tcp://192.0.2.1:4420".to_owned(), vec![(&2, &AnaState::NonOptimized)]),
    ];
    assert_eq!(Vec::from_iter(listeners), wanted);
    let [subsystem] = &config.subsystems[..] else { panic!() };
    assert_eq!(subsystem.serial.as_deref(), Some("212018a0e400683201c1"));
    assert_eq!(subsystem.model.as_deref(), Some("Linux"));
    assert_eq!(subsystem.controller_ids, Some(100..=199));
    assert_eq!(subsystem.access, Access::Hosts(vec![HOST.parse().unwrap()]));
    let [drive, file] = &subsystem.namespaces[..] else { panic!() };
    assert_eq!(drive.uuid, "b93f4a8a-6b9b-4e2d-9ed5-8245169e3170".parse().ok());
    assert_eq!((drive.id, drive.nguid, drive.block_bytes), (1, Some(uuid::Uuid::nil()), None));
    assert_eq!(file.nguid, "bf9c7d3a-61b5-4ab0-a41f-eb016333204a".parse().ok());
    assert_eq!((file.id, file.ana_group, file.block_bytes), (2, 2, Some(4096)));
}

#[test]
fn access_is_widened_only_on_request() {
    let mut case = Case::new()
        .with("/subsystems/-", json!({ "nqn": "private", "attr": { "allow_any_host": 1, "serial": "212018a0e400683201c1" } }))
        .with("/subsystems/-", json!({ "nqn": "unused" }))
        .with("/ports/0/subsystems/-", json!("private"));
    let [public, private] = &case.config("unused is left out").subsystems[..] else { panic!() };
    assert_eq!((&public.listeners, &public.serial), (&None, &private.serial));
    assert_eq!(private.listeners, Some(vec!["tcp://192.0.2.1:4420".parse().unwrap()]));
    case.import.ports = vec![1];
    let config = case.config("private is left out");
    assert_eq!((config.listeners.len(), config.subsystems.len()), (1, 1));
    (case.import.ports, case.import.merge_ports) = (Vec::new(), true);
    let config = case.config("private can now be reached at rdma://192.0.2.1:4420");
    assert_eq!((config.listeners.len(), config.subsystems.len()), (2, 2));

    let both = Case::new().with("/subsystems/0/attr/allow_any_host", json!("1"));
    assert_ne!(both.config("only its listed hosts").subsystems[0].access, Access::AnyHost);
}

#[test]
fn a_port_with_tls_is_never_served_in_the_clear() {
    let tls = || Case::new().with("/ports/0/addr/tsas", json!("tls1.3"));
    for (treq, note) in [("required", "tls_key_file"), ("not required", "now requires TLS")] {
        let config = tls().with("/ports/0/addr/treq", json!(treq)).config(note);
        assert_eq!(Vec::from_iter(config.listeners.iter().map(|it| it.tls)), [false, true]);
    }
    let mut case = tls()
        .with("/subsystems/-", json!({ "nqn": "secret" }))
        .with("/ports/0/subsystems/-", json!("secret"));
    let listeners = case.config("keyring").subsystems[1].listeners.clone();
    assert_eq!(listeners, Some(vec!["tcp://192.0.2.1:4420".parse().unwrap()]));
    case.import.merge_ports = true;
    assert!(case.refusal().contains("secret is served only with TLS"));
}

#[test]
fn reservations_are_dropped_only_on_request() {
    let saved = Case::new().with("/subsystems/0/namespaces/2/resv/enable", json!("1"));
    let running = Case::new().running(&format!("subsystems/{NQN}/namespaces/1/resv_enable"), "1");
    for mut case in [saved, running] {
        let refusal = case.refusal();
        assert!(refusal.contains("namespace 1") && refusal.contains("--drop-reservations"));
        case.import.drop_reservations = true;
        case.config("reserve namespace 1");
    }
    Case::new().with("/subsystems/0/namespaces/0/resv/enable", json!("1")).config("is disabled");
}

#[test]
fn a_host_that_may_have_a_key_is_let_in_without_one_only_on_request() {
    let unsaid = || Case::new().with("/hosts", json!([{ "nqn": HOST }]));
    let mut case = unsaid();
    assert!(case.refusal().contains("--assume-no-keys"));
    case.import.assume_no_keys = true;
    case.config("by its NQN alone");
    // A kernel without authentication has the host's folder, and nothing about keys in it.
    let case = unsaid();
    fs::create_dir_all(case.folder.path().join("hosts").join(HOST)).unwrap();
    assert!(case.config("durable").subsystems[0].grants.is_empty());
}

#[test]
fn what_cannot_be_kept_safely_is_refused() {
    let drive = "/subsystems/0/namespaces/2";
    for (pointer, value, cause) in [
        ("/hosts/0/dhchap/key", json!(Key::generate(None).reveal()), "--key-dir"),
        ("/hosts/0/dhchap/key", json!("DHHC-1:00:secret:"), "damaged"),
        ("/hosts/0/dhchap/ctrl_key", json!("DHHC-1:00:secret:"), "damaged"),
        ("/ports/1/addr/tsas", json!("tls1.3"), "port 1: it asks for a secure channel"),
        ("/ports/0/addr/tsas", json!("tls1.2"), "port 2: it asks for a secure channel"),
        ("/ports/1/addr/treq", json!("required"), "port 1: it asks for a secure channel"),
        ("/ports/1/addr/adrfam", json!("ib"), "ipv4 or ipv6"),
        ("/ports/1/addr/trtype", json!("tcp"), "ports 1 and 2 are both"),
        ("/subsystems/0/allowed_hosts/-", json!("a,b"), "this is a list"),
        ("/ports", json!([]), "no rdma or tcp port"),
        ("/subsystems", json!([]), "no subsystems"),
        ("/subsystems/0/passthru/0/device/path", json!("/dev/nvme0"), "through to /dev/nvme0"),
        ("/subsystems/0/attr/cntlid_max", json!("99"), "100 to 65519"),
        ("/subsystems/0/attr/allow_any_host", json!("maybe"), "0 or 1"),
        (&format!("{drive}/nsid"), json!("2"), "namespace 2 twice"),
        (&format!("{drive}/ana_grpid"), json!(129), "1 to 128"),
        (&format!("{drive}/device/uuid"), json!("12"), "32 hexadecimal"),
        (&format!("{drive}/device/path"), json!("disk"), "starts with /"),
        (&format!("{drive}/device/path"), json!("/run/scratch/file.img"), "each once"),
    ] {
        let refusal = Case::new().with(pointer, value).refusal();
        assert!(refusal.contains(cause) && !refusal.contains("secret"), "{pointer}: {refusal}");
    }
}

#[test]
fn every_other_difference_is_said() {
    let drive = "/subsystems/0/namespaces/2";
    let six = json!({ "trtype": "tcp", "adrfam": "ipv6", "traddr": "::", "trsvcid": 4420 });
    for (pointer, value, note) in [
        ("/ports/0/addr/trtype", json!("loop"), "its transport is loop"),
        ("/ports/0/addr/trtype", json!("fc"), "its transport is fc"),
        ("/ports/0/addr", six, "tcp://[::]:4420 takes IPv6 only"),
        ("/ports/0/subsystems", json!([]), "serves no subsystem"),
        ("/ports/0/referrals/-", json!({ "name": "a" }), "referrals of port 2"),
        ("/ports/0/ana_groups/0/ana/state", json!("change"), "not change"),
        ("/discovery/nqn", json!("mine"), "not to mine"),
        ("/subsystems/0/attr", json!({}), "no serial number"),
        ("/subsystems/0/attr/pi_enable", json!("1"), "protection information"),
        ("/subsystems/0/attr/qid_max", json!("4"), "4 queues"),
        ("/subsystems/0/attr/ieee_oui", json!("0x0002c9"), "ieee_oui"),
        ("/subsystems/0/attr/novelty", json!("1"), "novelty"),
        (&format!("{drive}/device/uuid"), json!(""), "a different disk"),
    ] {
        Case::new().with(pointer, value).config(note);
    }
}

#[test]
fn the_enabled_referrals_of_all_ports_are_kept_once() {
    let referral = |host: &str, enable: u8| {
        let addr = json!({ "trtype": "tcp", "adrfam": "ipv4", "traddr": host, "trsvcid": "8009" });
        json!({ "name": "a", "enable": enable, "addr": addr })
    };
    let case = Case::new()
        .with("/ports/0/referrals", json!([referral("192.0.2.7", 1), referral("192.0.2.8", 0)]))
        .with("/ports/1/referrals/-", referral("192.0.2.7", 1));
    assert_eq!(case.config("it is disabled").referrals, ["tcp://192.0.2.7:8009".parse().unwrap()]);
}

#[test]
fn a_group_that_a_port_does_not_name_is_inaccessible_there() {
    let config = Case::new().with("/ports/0/ana_groups", json!([])).config("");
    assert_eq!(Vec::from_iter(&config.listeners[1].ana), [(&2, &AnaState::Inaccessible)]);
}

#[test]
fn the_running_kernel_says_what_the_file_does_not() {
    let drive = format!("subsystems/{NQN}/namespaces/1");
    let buffered = Case::new().running(&format!("{drive}/buffered_io"), "1").config("page cache");
    assert_eq!(buffered.subsystems[0].namespaces[0].block_bytes, Some(4096));
    let keyed =
        Case::new().running(&format!("hosts/{HOST}/dhchap_key"), &Key::generate(None).reveal());
    assert!(keyed.refusal().contains("--key-dir"));
    let stale = Case::new().running(&format!("{drive}/device_uuid"), "other");
    assert!(stale.refusal().contains("the running kernel has other"));
}

#[test]
fn keys_go_into_private_files_and_replace_none() {
    let [own, controller] = [(); 2].map(|()| Key::generate(None));
    let mut case = Case::new()
        .with("/hosts/0/dhchap/key", json!(own.reveal()))
        .running(&format!("hosts/{HOST}/dhchap_ctrl_key"), &controller.reveal());
    case.import.key_dir = Some(case.folder.path().join("keys").display().to_string());
    let writer = case.convert().unwrap();
    assert!(!Key::is_in(&writer.text));
    // Twice, as an operator may run it.
    writer
        .keys
        .iter()
        .chain(&writer.keys)
        .for_each(|(path, key)| save(path.as_ref(), key).unwrap());
    let config = case.config("durable");
    let files = config.subsystems[0].grants[&HOST.parse().unwrap()].key_files.clone();
    let host = files.dhchap.unwrap();
    assert!(save(&host, &controller).unwrap_err().to_string().contains("--key-dir"));
    for (path, key) in [(host, own), (files.controller.unwrap(), controller)] {
        let file = key_file::read::<Key>(&path).unwrap();
        assert_eq!((file.keys, file.warning), (key.into(), None));
    }
}

#[test]
fn names_stay_text() {
    let path = "/a\"b\\c\n[[listener]]\r\u{7f}é'''";
    let config = Case::new()
        .with("/subsystems/0/namespaces/0/device/path", json!(path))
        .with("/subsystems/0/namespaces/1/device/path", json!(path))
        .config("cannot look at");
    assert_eq!(config.listeners.len(), 2);
    let wanted = Source::Path { path: path.into(), create_bytes: None };
    assert_eq!(config.subsystems[0].namespaces[1].source, wanted);
}

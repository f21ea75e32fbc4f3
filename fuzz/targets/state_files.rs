//! The files that `farblockd` and `farblock connect` read back, and the configuration file.
//!
//! The first byte of an input says which, and the rest is their contents.

#![no_main]

use std::fs;
use std::path::Path;

use farblock_backend::drive;
use farblock_fuzz::{scratch, store};
use farblock_target::{config, state};
use farblock_ublk::Registry;
use libfuzzer_sys::fuzz_target;
use serde_json::{Value, json};

const NQN: &str = "nqn.2026-12.org.example:db";

fuzz_target!(init: farblock_fuzz::start(seeds()), |input: &[u8]| {
    scratch();
    match input {
        [b's', rest @ ..] => state_folder(rest),
        [b'r', rest @ ..] => _ = store::run(rest),
        [b'u', rest @ ..] => ublk_record(rest),
        [b'c', rest @ ..] => configuration(rest),
        _ => {}
    }
});

/// Form feeds part the files. Whatever they held, a start that works leaves a folder from which the
/// next start gives hosts the same names and identifiers.
fn state_folder(input: &[u8]) {
    let dir = scratch().join("state");
    _ = fs::remove_dir_all(&dir);
    let name = uuid::Uuid::new_v5(&uuid::Uuid::NAMESPACE_OID, NQN.as_bytes());
    let own = format!("subsystems/{name}.json");
    let names = ["drives/a.json", &own, "drives/b.json", "target.json"];
    for (name, text) in names.iter().zip(input.split(|&byte| byte == b'\x0c')) {
        // The daemon looks at the drive that a record names, and the fuzzer must keep to its own.
        let record = serde_json::from_slice::<Value>(text).unwrap_or_default();
        if record["path"].as_str().is_some_and(|path| path.contains('/')) {
            return;
        }
        fs::create_dir_all(dir.join(name).parent().unwrap()).unwrap();
        fs::write(dir.join(name), text).unwrap();
    }
    let Ok(first) = start(&dir) else { return };
    let second = start(&dir).expect("the daemon refuses what it has saved");
    assert_eq!(second, first, "identifiers have changed with a restart");
}

/// What `farblockd serve` does with its state folder, for one namespace.
fn start(dir: &Path) -> anyhow::Result<(String, state::Identity)> {
    thread_local!(static SERVED: (config::Config, drive::DriveInfo) = served());
    let (config, info) = SERVED.with(Clone::clone);
    let mut state = state::State::read(dir)?;
    assert!(state.damage().all(|fault| fault.contains(".json is damaged")));
    let (nqn, serial) = state.subsystem(&config.subsystems[0], None)?;
    let wanted = &config.subsystems[0].namespaces[0];
    let request = state::LoadRequest::new(&nqn, wanted);
    let found = state.identify(request, info)?;
    let identity = found.identity;
    assert!(drive::is_block_size(identity.block_bytes) && !identity.uuid.is_nil());
    assert!(serial.is_ascii() && (1..=20).contains(&serial.len()));
    state.record_drive(found);
    state.retire_all_but(&config);
    state.retired_files(&nqn, None);
    state.save(&state::Folder::lock(dir).unwrap()).unwrap();
    Ok((serial, identity))
}

fn served() -> (config::Config, drive::DriveInfo) {
    let text = format!("[[subsystem]]\nnqn = '{NQN}'\nallow_any_host = true\n");
    fs::write("served.toml", text + "[[subsystem.namespace]]\nid = 1\npath = 'disk'").unwrap();
    fs::write("disk", vec![0; 1 << 17]).unwrap();
    let mut config = config::Config::read("served.toml".as_ref()).unwrap();
    let source = config::Source::Path { path: "disk".into(), create_bytes: None };
    config.subsystems[0].namespaces[0].source = source;
    let mut info = drive::DriveInfo::inspect("disk".as_ref(), true).unwrap();
    info.fingerprint.text = "mine".into();
    (config, info)
}

/// A record is refused by its name, or else is read the same once it has been written again.
fn ublk_record(text: &[u8]) {
    let file = Path::new("devices/0000000000000007/record.json");
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    let registry = Registry::within(scratch());
    let read = |text: &[u8]| {
        fs::write(file, text).unwrap();
        registry.records().map(|mut records| records.pop().expect("a record has been passed over"))
    };
    match read(text) {
        Ok(record) => {
            let again = read(&serde_json::to_vec(&record).unwrap()).unwrap();
            assert_eq!(format!("{again:?}"), format!("{record:?}"));
            registry.try_lock(&record).unwrap();
        }
        Err(error) => assert!(error.to_string().contains("record.json"), "{error}"),
    }
}

/// A configuration is refused by its name, or else is sound, and stays so through a live change.
fn configuration(text: &[u8]) {
    fs::write("fuzzed.toml", text).unwrap();
    let file = config::File::read("fuzzed.toml".as_ref()).unwrap();
    let mut config = match file.parse() {
        Ok(config) => config,
        Err(error) => return assert!(error.to_string().contains("fuzzed.toml"), "{error}"),
    };
    for namespace in config.namespaces() {
        assert!((1..=65_536).contains(&namespace.id) && (1..=128).contains(&namespace.ana_group));
        assert!(namespace.block_bytes.is_none_or(drive::is_block_size));
        assert!(namespace.path().is_none_or(Path::is_absolute));
    }
    if let Some(subsystem) = config.subsystems.first_mut() {
        subsystem.model = Some("new".into());
        let keys = vec![("model".into(), json!("new"))];
        let edited = file.edited(&[config::Edit::Set(config::Table::Subsystem(0), keys)]).unwrap();
        assert!(
            edited.parse().unwrap().is_equivalent(&config),
            "an edit has changed something else"
        );
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let id = |number| uuid::Uuid::from_u128(number);
    let folder = |files: [Value; 4]| files.map(|file| file.to_string()).join("\x0c");
    let own = json!({"version": 1, "path": "disk", "fingerprint": "mine", "block_size": 4096,
        "uuid": id(1), "nguid": id(2), "size_bytes": 8192});
    let other = json!({"version": 1, "path": "old", "fingerprint": "mind", "block_size": 512,
        "uuid": id(3), "nguid": id(0), "retired": true, "left": [NQN, 2], "former_path": "disc"});
    let subsystem =
        json!({"version": 1, "nqn": NQN, "serial": "s", "namespaces": {"1": id(1), "2": id(3)}});
    let target = json!({"version": 1, "default_nqn": NQN});
    let span = json!({"secs": 10, "nanos": 0});
    let device = json!({"version": 1, "mark": 7, "number": 0, "block_size": 512,
        "identity": {"nqn": NQN, "nsid": 1, "serial": "s", "uuid": vec![1; 16], "nguid": null},
        "size_bytes": 512, "read_only": false, "claimed": true, "device_name": "db",
        "leases": [{"controller_id": 1, "name": vec![0; 32], "bound": span}], "idle_since": span});
    let many_keys = "buffer_memory = '1.5G'\nmetrics_address = '[::1]:9442'\n\
        listener = [{address = 'tcp://[::1]:1', inaccessible = [2]}]\n\
        referral = [{address = 'rdma://[::1]:2'}]\n\
        [[subsystem]]\nnqn = 'a'\nserial = 's'\nmodel = 'm'\ncontroller_ids = [1, 9]\n\
        promotable = false\nhost_max_iops = 100\ndhchap_hashes = ['sha256']\ndhchap_groups = ['null']\n\
        host = [{nqn = 'b', max_bandwidth = '1M', namespaces = [2], dhchap_key_file = 'k'}]\n\
        [[subsystem.namespace]]\nid = 2\nmemory = '1M'\nwrite_cache = 'back'\nana_group = 2\n\
        uuid = '00000000-0000-0000-0000-000000000001'\nnguid = 'none'\n";
    let texts = [
        ("s", &*folder([own, subsystem, other, target])),
        ("u", &device.to_string()),
        ("c", many_keys),
        ("c", include_str!("../../configs/scratch.toml")),
        ("c", include_str!("../../configs/standby.toml")),
        ("c", include_str!("../../configs/storage-node.toml")),
    ];
    let stores = store::seeds().into_iter().map(|seed| [b"r", &seed[..]].concat());
    texts.map(|(kind, text)| [kind, text].concat().into_bytes()).into_iter().chain(stores).collect()
}

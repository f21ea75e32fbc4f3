use std::fs;

use proptest::prelude::*;

use super::parse::SECTIONS;
use super::table::ConfigError;
use super::*;

const FULL: &str = r#"state_dir = "state"
control_socket = "/run/control"
cores = [2, 3]
buffer_memory = "64M"

[[listener]]
address = "rdma://192.0.2.1"

[[subsystem]]
nqn = "nqn.2026-12.org.example:db"
serial = "DB 1"
allow_any_host = false

[[subsystem.host]]
nqn = "node1"

[[subsystem.namespace]]
id = 7
path = "./disks/a.img"
size = "1G"
block_size = 4096
uuid = "00000000-0000-0000-0000-000000000001"
nguid = "00000000000000000000000000000002"
read_only = true
write_cache = "back"

[[subsystem.namespace]]
id = 2
memory = 1024
"#;

fn parse(text: impl AsRef<[u8]>) -> Result<Config, ConfigError> {
    parse::parse(text.as_ref(), Path::new("/etc/f.toml"))
}

#[track_caller]
fn assert_mistake(text: impl AsRef<[u8]>, line: usize, words: &str) {
    let message = parse(text).unwrap_err().to_string();
    let right =
        message.starts_with(&format!("/etc/f.toml, line {line}: ")) && message.contains(words);
    assert!(right, "wanted line {line} and {words:?} in: {message}");
}

#[test]
fn every_key_is_read() {
    let file = Namespace {
        limits: Limits::NONE,
        max_depth: NamespaceExport::DEFAULT_MAX_DEPTH,
        id: 7,
        source: Source::Path { path: "/etc/disks/a.img".into(), create_bytes: Some(1 << 30) },
        block_bytes: Some(4096),
        uuid: Some(Uuid::from_u128(1)),
        nguid: Some(Uuid::from_u128(2)),
        read_only: true,
        write_cache: WriteCache::Back,
        ana_group: 1,
        shared_reservations: None,
        is_promotable: false,
        origin: Some("/etc/f.toml, line 17".into()),
    };
    let memory = Namespace {
        origin: Some("/etc/f.toml, line 27".into()),
        ..Namespace::new(2, Source::Memory { bytes: 1024 })
    };
    let expected = Config {
        file: Some("/etc/f.toml".into()),
        listens_by_default: false,
        referrals: Vec::new(),
        locations: Locations {
            state_dir: Some("/etc/state".into()),
            control_socket: Some("/run/control".into()),
        },
        cores: vec![2, 3],
        offline_timeout: None,
        host_timeout: None,
        drive_timeout: None,
        user: None,
        metrics_address: None,
        buffer_memory: Some(64 << 20),
        max_connections: None,
        max_host_connections: None,
        listeners: vec![Address::of_target("rdma://192.0.2.1:4420").unwrap().into()],
        pools: Default::default(),
        hosts: Default::default(),
        require_keys: false,
        subsystems: Indexed::from_iter([Subsystem {
            nqn: "nqn.2026-12.org.example:db".parse().ok(),
            serial: Some("DB 1".into()),
            model: None,
            grantees: vec![Grantee::Nqn("node1".parse().unwrap())],
            access: Access::Hosts(vec!["node1".parse().unwrap()]),
            grants: Default::default(),
            terms: Default::default(),
            host_limits: Default::default(),
            listeners: None,
            controller_ids: None,
            is_promotable: false,
            namespaces: Indexed::from_iter([file, memory]),
        }]),
    };
    assert_eq!(parse(FULL), Ok(expected));
}

#[test]
fn a_standby_is_told_all_that_it_cannot_read_from_the_drive() {
    let text = FULL
        .replace("192.0.2.1\"", "192.0.2.1\"\nnon_optimized = [1]\ninaccessible = [2, 3]")
        .replace("host = false", "host = false\ncontroller_ids = [100, 199]")
        .replace("\"back\"", "\"back\"\nana_group = 3\nreservations = 'held'");
    let config = parse(&text).unwrap();
    let Subsystem { controller_ids, namespaces, .. } = &config.subsystems[0];
    let states = [AnaState::NonOptimized, AnaState::Inaccessible, AnaState::Inaccessible];
    assert_eq!(config.listeners[0].ana, (1..).zip(states).collect());
    assert_eq!(*controller_ids, Some(100..=199));
    assert_eq!(namespaces[0].shared_reservations, Some("/etc/held".into()));
    assert!(
        starts_on_standby(&config, &namespaces[0]) && !starts_on_standby(&config, &namespaces[1])
    );

    for (right, wrong, line, words) in [
        ("inaccessible = [2, 3]", "inaccessible = [1]", 9, "already used on line 8"),
        ("[100, 199]", "[199, 100]", 15, "the first ID and the last"),
        ("[100, 199]", "[1, 65520]", 15, "from 1 to 65519"),
        ("ana_group = 3", "ana_group = 129", 29, "from 1 to 128"),
        ("size = \"1G\"", "", 30, "Add `size`"),
        ("controller_ids = [100, 199]", "", 30, "Add `controller_ids`"),
    ] {
        assert_mistake(text.replace(right, wrong), line, words);
    }
}

#[test]
fn a_promotable_subsystem_stands_by_and_names_the_reservations_of_each_namespace() {
    let text = FULL
        .replace("host = false", "host = false\ncontroller_ids = [1, 9]\npromotable = true")
        .replace("\"back\"", "\"back\"\nreservations = 'held'");
    assert_mistake(&text, 30, "Add `reservations`");
    let config = parse(text.rsplit_once("[[subsystem.namespace]]").unwrap().0).unwrap();
    assert!(starts_on_standby(&config, &config.subsystems[0].namespaces[0]));
}

#[test]
fn a_referral_is_an_address_that_a_host_can_connect_to() {
    let refer =
        |to: [&str; 2]| String::from_iter(to.map(|it| format!("[[referral]]\naddress = '{it}'\n")));
    let config = parse(refer(["rdma://node2", "tcp://[::1]:8009"])).unwrap();
    assert_eq!(
        config.referrals,
        ["rdma://node2:4420", "tcp://[::1]:8009"].map(|it| it.parse().unwrap())
    );
    assert_mistake(refer(["tcp://a", "tcp://a:4420"]), 4, "already used on line 2");
    for wrong in ["tcp://0.0.0.0", "rdma://[::]", "tcp://a:0"] {
        assert_mistake(refer(["tcp://a", wrong]), 4, "hosts cannot connect");
    }
}

#[test]
fn timeouts_and_max_depth_are_whole_numbers_from_1() {
    let text = format!("host_timeout = 3\ndrive_timeout = 2\n{FULL}max_depth = 65535");
    let config = parse(&text).unwrap();
    let timeouts = [config.host_timeout, config.drive_timeout];
    assert_eq!(timeouts, [3, 2].map(|seconds| Some(Duration::from_secs(seconds))));
    assert_eq!(config.subsystems[0].namespaces[1].max_depth, NonZeroU16::MAX);
    assert_mistake(text.replace("timeout = 2", "timeout = 0"), 2, "from 1 to");
    for wrong in ["0", "65536"] {
        assert_mistake(text.replace("65535", wrong), 32, "from 1 to 65535");
    }
}

#[test]
fn the_locations_are_found_despite_a_mistake_elsewhere() {
    let locations = |text: &[u8]| parse::parse_locations(text, Path::new("/etc/f.toml"));
    for text in [
        FULL.replace("cores", "coress").into_bytes(),
        FULL.replace("id = 7", "id = 0").into_bytes(),
        format!("\u{feff}{}", FULL.replace("\"1G\"", "\"1G")).into_bytes(),
        [FULL.as_bytes(), b"# caf\xe9"].concat(),
    ] {
        assert!(parse(&text).is_err());
        assert_eq!(locations(&text), Ok(parse(FULL).unwrap().locations));
    }
    assert_eq!(locations(b"\ncontrol_socket = 1").unwrap_err().line, 2);
}

#[test]
fn the_defaults_let_nobody_in() {
    let config = parse("[[subsystem]]\nnqn = 'a'").unwrap();
    assert_eq!(config.subsystems[0].access, Access::Hosts(Vec::new()));
    assert_eq!(config.listeners, [Address::of_target("tcp://127.0.0.1:4420").unwrap().into()]);
}

#[test]
fn a_bom_and_crlf_change_nothing() {
    for text in [FULL.to_owned(), FULL.replace("id = 2", "idd = 2")] {
        assert_eq!(parse(format!("\u{feff}{}", text.replace('\n', "\r\n"))), parse(&text));
    }
}

#[test]
fn other_encodings_are_named() {
    assert_mistake(b"\n# caf\xe9\n", 2, "UTF-8");
    assert_mistake(FULL.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(), 1, "UTF-8");
}

#[test]
fn each_mistake_gives_its_line_and_remedy() {
    for (right, wrong, line, words) in [
        ("state_dir", "statedir", 1, "nearest known key is `state_dir`"),
        ("\"state\"", "\"~/state\"", 1, "full path"),
        ("[2, 3]", "[2, 2]", 3, "already used on line 3"),
        ("[2, 3]", "[-1]", 3, "from 0 to"),
        ("[2, 3]", "[]", 3, "at least one"),
        ("\"64M\"", "64M", 4, "not valid TOML"),
        ("cores =", "cores\u{a0}=", 3, "\\u{a0}"),
        ("[[listener]]", "[listener]", 6, "[[listener]]"),
        ("[[listener]]", "[[listeners]]", 6, "`listener`"),
        ("rdma://", "", 7, "rdma:// or tcp://"),
        ("2026-12.org.example:db", "2014-08.org.nvmexpress.discovery", 10, "discovery"),
        ("DB 1", "twenty-one characters", 11, "1 to 20"),
        ("host = false", "host = true", 12, "not listed"),
        ("host = false", "host = 'no'", 12, "true or false"),
        ("nqn = \"node1\"", "", 14, "has no `nqn`"),
        ("\"node1\"", "'n'\ndhchap_key_file = 'DHHC-1:00:AAAA:'", 16, "not the key itself"),
        ("\"node1\"", "'n'\ndhchap_controller_key_file = 'k'", 16, "Add `dhchap_key_file`"),
        ("\"node1\"", "'n'\nnamespaces = [1, 0]", 16, "from 1 to 65536"),
        ("host = false", "host = false\ndhchap_hashes = ['md5']", 13, "sha256, sha384, sha512"),
        ("host = false", "host = false\ndhchap_groups = []", 13, "at least one"),
        ("id = 7", "id = 0", 18, "from 1 to 65536"),
        ("id = 7", "id = 65537", 18, "from 1 to 65536"),
        ("\"1G\"", "512", 20, "at least one block, which is 4096"),
        ("4096", "520", 21, "power of two"),
        ("4096", "256", 21, "power of two"),
        ("0001\"", "0000\"", 22, "zero"),
        ("0002\"", "\"", 23, "32 hexadecimal"),
        ("read_only", "ReadOnly", 24, "`read_only`"),
        ("read_only", "cores", 24, "belongs in the top of the file"),
        ("\"back\"", "\"on\"", 25, "\"through\" or \"back\""),
        ("memory = 1024", "", 27, "neither"),
        ("memory = 1024", "memory = '0'", 29, "above zero"),
        ("memory = 1024", "memory = 1024\npath = 'b'", 29, "not both"),
        ("memory = 1024", "memory = 1024\nsize = 1024", 30, "Remove"),
    ] {
        assert_mistake(FULL.replace(right, wrong), line, words);
    }
}

#[test]
fn each_mistake_about_a_defined_host_gives_its_line_and_remedy() {
    let defined = "[[host]]\nnqn = 'nqn.a'\nname = 'a'\n[[subsystem]]\nnqn = 's'\n";
    for (more, line, words) in [
        ("[[host]]\nnqn = 'nqn.a'", 7, "already used on line 2"),
        ("[[host]]\nnqn = 'a'", 7, "already used on line 3"),
        ("[[host]]\nnqn = '*'", 7, "matches no others"),
        ("[[host]]\nnqn = '@web'", 7, "marks a group"),
        ("[[host]]\nnqn = 'b'\nname = 'nqn.b'", 8, "start as an NQN does"),
        ("[[host]]\nnqn = 'b'\ngroups = ['a b']", 8, "is not a name"),
        ("[[host]]\nnqn = 'b'\ntls_key_file = 'NVMeTLSkey-1:01:AAAA:'", 8, "not the key itself"),
        ("host = [{ name = 'b' }]", 6, "no [[host]] has this name"),
        ("host = [{ nqn = 'a' }]", 6, "Give it as `name`"),
        ("host = [{ nqn = 'nqn.a' }, { name = 'a' }]", 6, "already used"),
        ("host = [{ name = 'a', group = 'web' }]", 6, "Keep one"),
        ("host = [{ group = 'web', tls_key_file = 'k' }]", 6, "a group has no keys"),
        ("host = [{ name = 'a', tls_key_file = 'k', allow_no_key = true }]", 6, "`tls_key_file`"),
        ("host = [{ group = 'web' }]\nallow_any_host = true", 7, "not listed"),
        ("[[listener]]\naddress = 'rdma://192.0.2.1'\ntls = true", 8, "RDMA has no TLS"),
    ] {
        assert_mistake(format!("{defined}{more}"), line, words);
    }
}

#[test]
fn a_key_of_either_kind_in_one_subsystem_needs_one_in_the_others_or_in_the_definition() {
    for (own, definition, has_fault) in [
        ("tls_key_file", "", true),
        ("dhchap_key_file", "", true),
        ("dhchap_key_file", "tls_key_file = 'd'", false),
    ] {
        let config = parse(format!(
            "[[host]]\nnqn = 'h'\ngroups = ['web']\n{definition}\n\
             [[subsystem]]\nnqn = 'a'\nhost = [{{ nqn = 'h', {own} = 'k' }}]\n\
             [[subsystem]]\nnqn = 'b'\nhost = [{{ group = 'web' }}]"
        ));
        let grants = config.unwrap().subsystems[1].grants.clone();
        assert_eq!(grants.values().any(|it| it.fault.is_some()), has_fault);
    }
}

#[test]
fn a_duplicate_names_both_lines() {
    let other = "[[subsystem]]\nnqn = 'b'\n[[subsystem.namespace]]\nid = 7\n";
    for (more, first) in [
        ("[[listener]]\naddress = 'RDMA://192.0.2.1:4420'", 7),
        ("[[subsystem]]\nnqn = 'nqn.2026-12.org.example:db'", 10),
        ("[[subsystem.host]]\nnqn = 'node1'", 15),
        ("[[subsystem.namespace]]\nmemory = 512\nid = 7", 18),
        (&format!("{other}path = '/etc/disks//a.img'"), 19),
        (&format!("{other}memory = 512\nuuid = '{}'", Uuid::from_u128(1).simple()), 22),
        (&format!("{other}memory = 512\nnguid = '{}'", Uuid::from_u128(2)), 23),
    ] {
        let text = format!("{FULL}{more}");
        assert_mistake(&text, text.lines().count(), &format!("already used on line {first}."));
    }
}

fn starts_on_standby(config: &Config, namespace: &Namespace) -> bool {
    config.starts_on_standby(config.subsystems[0].nqn.as_ref().unwrap(), namespace)
}

#[test]
fn only_the_listeners_that_serve_a_subsystem_keep_its_group_open() {
    let closes = |keys: &str| {
        let text = format!(
            "listener = [{{ address = 'tcp://a', inaccessible = [1] }}, {{ address = 'tcp://b' }}]\n\
             [[subsystem]]\nnqn = 'a'\n{keys}"
        );
        let config = parse::parse(text.as_bytes(), Path::new("/f.toml")).unwrap();
        config.closes(&config.subsystems[0], 1)
    };
    assert_eq!(
        ["", "listeners = ['tcp://a']", "listeners = ['tcp://b']"].map(closes),
        [false, true, false]
    );
}

#[test]
fn values_are_read_as_people_type_them() {
    let text = "offline_timeout = '5m'\nhost_timeout = '1500ms'\n[[subsystem]]\nnqn = 'a'\n\
        namespace = [{ id = 1, memory = '3.84TB', block_size = 4096, write_cache = 'write-back' }]";
    let config = parse::parse(text.as_bytes(), Path::new("/f.toml")).unwrap();
    let times = [config.offline_timeout, config.host_timeout].map(|it| it.unwrap().as_millis());
    let namespace = config.namespaces().next().unwrap();
    // 3.84 * 2**40 is 1030792151.04 blocks.
    assert_eq!((times, namespace.bytes()), ([300_000, 1500], Some(1_030_792_151 * 4096)));
    assert_eq!(namespace.write_cache, WriteCache::Back);
    assert_mistake("host_timeout = '500ms'", 1, "1 to 86400 seconds");
    assert_mistake("[[listener]]\naddress = 'rdma://ib0@node1'", 2, "only a host names a source");
}

#[test]
fn every_example_loads() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../configs");
    let entries = [folder.join("cluster"), folder].map(|it| fs::read_dir(it).unwrap());
    let files = entries.into_iter().flatten().map(|entry| entry.unwrap().path());
    let files: Vec<_> = files.filter(|file| file.extension() == Some("toml".as_ref())).collect();
    assert!(!files.is_empty());
    for file in files {
        assert!(!Config::read(&file).unwrap().subsystems.is_empty());
    }
}

#[test]
fn the_manual_has_every_key_and_its_example_loads() {
    let manual = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/reference/configuration.md");
    let manual = fs::read_to_string(manual).unwrap();
    for key in SECTIONS.iter().flat_map(|section| section.keys) {
        assert!(manual.contains(&format!("`{key}`")) || manual.contains(&format!("{key}]]`")));
    }
    let example = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(parse(example).unwrap().subsystems.len(), 1);
}

proptest! {
    #[test]
    fn any_edit_loads_or_names_a_line_of_the_file(
        at in 0..FULL.len(),
        cut in 0..20usize,
        new in r#"[\[\]"'=\n\r.,#{}0-9a-zé -]{0,6}"#,
    ) {
        let text = [&FULL[..at], &new, &FULL[FULL.len().min(at + cut)..]].concat();
        if let Err(error) = parse(&text) {
            prop_assert!((1..=text.split('\n').count()).contains(&error.line));
        }
    }

    #[test]
    fn a_key_with_a_letter_too_many_is_recognised(
        key in proptest::sample::select(
            &["buffer_memory", "address", "serial", "allow_any_host", "block_size", "write_cache"][..]
        ),
        at in 0..6usize,
        letter in "[a-z]",
    ) {
        let typo = [&key[..at], &letter, &key[at..]].concat();
        let message = parse(FULL.replace(key, &typo)).unwrap_err().message;
        prop_assert!(message.ends_with(&format!("`{key}`")), "{}", message);
    }
}

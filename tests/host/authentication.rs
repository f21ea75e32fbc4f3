//! `farblockd` makes hosts prove their keys.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use farblock_nvme::auth::{Failure, Hash, HostExchange, Key, Keys, Names, Reason, Terms};
use farblock_nvme::fabrics::{
    ANY_CONTROLLER, Authentication, Configuration, Connected, FabricsType, Property,
};
use farblock_nvme::nvm::IoOpcode;
use farblock_tests::farblockd;
use farblock_tests::raw::{self, Data, Queue, block_command, command};
use farblock_tests::{HOST, NQN, OTHER_HOST, Scratch, Serve, Target};

const AUTHENTICATION_REQUIRED: u16 = 0x191;

/// A target at which [`HOST`] has both keys, and [`OTHER_HOST`] none.
struct KeyedTarget {
    target: Target,
    keys: Keys,
    scratch: Scratch,
}

impl KeyedTarget {
    fn start() -> Self {
        let (scratch, keys) = (Scratch::new(), new_keys());
        let files = [("host", &keys.host), ("controller", keys.controller.as_ref().unwrap())]
            .map(|(name, key)| scratch.private_file(name, key.current.reveal()));
        let target = Serve::config(&format!(
            "[[subsystem]]\nnqn = '{NQN}'\ncontroller_ids = [1, 4]\n\
             [[subsystem.host]]\nnqn = '{OTHER_HOST}'\n\
             [[subsystem.host]]\nnqn = '{HOST}'\ndhchap_key_file = '{}'\ndhchap_controller_key_file = '{}'\n\
             [[subsystem.namespace]]\nid = 1\nmemory = '1M'",
            files[0], files[1]
        ))
        .start();
        Self { target, keys, scratch }
    }

    /// A queue of [`HOST`] that has been told to authenticate, and its controller's ID.
    fn connect(&self, controller_id: u16, queue_id: u16) -> (Queue, u16) {
        let (queue, reply) =
            raw::Host::new(self.target.tcp()).try_connect(controller_id, queue_id, 32);
        let connected = Connected::from_value(reply.result() as u32);
        assert!(connected.authenticate());
        (queue, connected.controller_id())
    }

    /// An enabled controller's admin queue, and its ID.
    fn admin(&self) -> (Queue, u16) {
        let (mut admin, id) = self.connect(ANY_CONTROLLER, 0);
        prove(&mut admin, &self.keys).unwrap();
        assert_eq!(enable(&mut admin), 0);
        (admin, id)
    }

    fn wait_for_log(&mut self, words: &str) {
        self.target.process.wait_for_log(|log| log.contains(words).then_some(()));
    }
}

fn new_keys() -> Keys {
    Keys {
        host: Key::generate(Some(Hash::Sha384)).into(),
        controller: Some(Key::generate(None).into()),
    }
}

pub fn exchange(keys: &Keys) -> HostExchange {
    let names = Names { host: HOST.parse().unwrap(), subsystem: NQN.parse().unwrap() };
    HostExchange::new(names, keys.clone(), Terms::default(), 7)
}

fn send(queue: &mut Queue, message: &[u8]) -> u16 {
    let command = FabricsType::AUTH_SEND.command(Authentication::new(message.len() as u32));
    queue.execute(command, Data::InCapsule(message)).code()
}

fn receive(queue: &mut Queue) -> raw::Reply {
    queue.execute(FabricsType::AUTH_RECEIVE.command(Authentication::new(4096)), Data::Expect(4096))
}

fn ask(queue: &mut Queue, message: &[u8]) -> Vec<u8> {
    assert_eq!(send(queue, message), 0);
    receive(queue).into_data()
}

pub fn prove(queue: &mut Queue, keys: &Keys) -> Result<(), Failure> {
    prove_by(queue, exchange(keys))
}

pub fn prove_by(queue: &mut Queue, mut exchange: HostExchange) -> Result<(), Failure> {
    let reply = exchange.reply(&ask(queue, &exchange.negotiate()))?;
    if let Some(last) = exchange.confirm(&ask(queue, &reply))? {
        assert_eq!(send(queue, &last), 0);
    }
    Ok(())
}

pub fn enable(admin: &mut Queue) -> u16 {
    let value = Configuration::STANDARD.with_enable(true).value();
    let property = Property::new(Property::CONFIGURATION, value.into());
    admin.execute(FabricsType::PROPERTY_SET.command(property), Data::None).code()
}

#[test]
fn no_command_does_anything_before_its_queue_has_authenticated() {
    let keyed = KeyedTarget::start();
    let (mut admin, id) = keyed.connect(ANY_CONTROLLER, 0);
    let refuses_all = |queue: &mut Queue| {
        for opcode in (0..=255).filter(|&it| it != 0x7f) {
            assert_eq!(
                queue.execute(command(opcode, 1, &[]), Data::None).code(),
                AUTHENTICATION_REQUIRED
            );
        }
        let write = (block_command(IoOpcode::WRITE, 0, 1), Data::InCapsule(&[1; 512]));
        assert_eq!(
            (queue.statuses([write]), enable(queue)),
            ([AUTHENTICATION_REQUIRED], AUTHENTICATION_REQUIRED)
        );
    };
    refuses_all(&mut admin);
    assert_eq!(receive(&mut admin).code(), 0x0c, "there is nothing to fetch");
    let mut exchange = exchange(&keyed.keys);
    let reply = exchange.reply(&ask(&mut admin, &exchange.negotiate())).unwrap();
    refuses_all(&mut admin);
    let last = exchange.confirm(&ask(&mut admin, &reply)).unwrap().unwrap();
    refuses_all(&mut admin);
    assert!(keyed.target.controllers().is_empty());
    assert_eq!((send(&mut admin, &last), enable(&mut admin)), (0, 0));
    assert_eq!(keyed.target.controllers()[0]["authenticated"], true);

    // An impostor with the host's name but no key neither gets in nor replaces the real queue.
    let (mut impostor, _) = keyed.connect(id, 1);
    refuses_all(&mut impostor);
    let (mut queue, _) = keyed.connect(id, 1);
    prove(&mut queue, &keyed.keys).unwrap();
    let mut guess = self::exchange(&new_keys());
    let reply = guess.reply(&ask(&mut impostor, &guess.negotiate())).unwrap();
    assert_eq!([reply, guess.negotiate()].map(|it| send(&mut impostor, &it)), [0, 0x0c], "one try");
    assert_eq!(
        guess.confirm(&receive(&mut impostor).into_data()),
        Err(Failure::Refused(Reason::FAILED))
    );
    assert!(impostor.next_reply().is_none());
    assert_eq!(queue.read(0, 512).into_data(), [0; 512]);
    let other = raw::Host { name: OTHER_HOST.into(), ..raw::Host::new(keyed.target.tcp()) };
    assert_eq!(other.try_connect(id, 2, 32).1.code(), 0x182);
}

#[test]
fn unauthenticated_hosts_cannot_take_every_controller_id() {
    let keyed = KeyedTarget::start();
    let mut first = keyed.admin();
    let mut impostors = [(); 3].map(|()| keyed.connect(ANY_CONTROLLER, 0));
    let second = keyed.admin();
    assert_eq!(second.1, impostors[0].1);
    assert!(impostors[0].0.next_reply().is_none());
    let _others = [(); 2].map(|()| keyed.admin());
    let refusal = raw::Host::new(keyed.target.tcp()).try_connect(ANY_CONTROLLER, 0, 32).1;
    assert_eq!((refusal.code(), enable(&mut first.0)), (0x181, 0));
}

#[test]
fn a_new_key_holds_for_every_later_proof_and_disconnects_nobody() {
    let mut keyed = KeyedTarget::start();
    let (_admin, id) = keyed.admin();
    let (mut queue, _) = keyed.connect(id, 1);
    prove(&mut queue, &keyed.keys).unwrap();
    let ((mut halfway, _), old) = (keyed.connect(id, 2), keyed.keys.clone());
    ask(&mut halfway, &exchange(&old).negotiate());

    keyed.keys.host = Key::generate(None).into();
    keyed.scratch.private_file("host", keyed.keys.host.current.reveal());
    let unrelated = keyed.target.ask(format!("host limit {NQN} --max-iops 9999")).succeeds();
    assert!(!unrelated.text().contains("key"));
    assert!(keyed.target.ask("reload").succeeds().text().contains("change the keys of host"));
    assert!(halfway.next_reply().is_none());
    queue.read(0, 512).result();
    prove(&mut queue, &keyed.keys).unwrap();
    queue.read(0, 512).result();
    assert_eq!(prove(&mut queue, &old), Err(Failure::Refused(Reason::FAILED)));
    assert!(queue.next_reply().is_none());
    keyed.wait_for_log("it has a different key");

    // A host that has proved nothing cannot stay once it has a key.
    let mut other =
        raw::Host { name: OTHER_HOST.into(), ..raw::Host::new(keyed.target.tcp()) }.connect();
    let file = keyed.scratch.path("host");
    keyed.target.ask(format!("host add {NQN} {OTHER_HOST} --dhchap-key-file {file}")).succeeds();
    assert!(other.admin.next_reply().is_none());
    keyed.wait_for_log("it has been given a key");
}

#[test]
fn a_host_that_is_disconnected_keeps_its_limits_and_must_prove_its_key_again() {
    let keyed = KeyedTarget::start();
    let mut other =
        raw::Host { name: OTHER_HOST.into(), ..raw::Host::new(keyed.target.tcp()) }.connect();
    keyed.target.ask(format!("host add {NQN} {HOST} --read-only")).succeeds();
    let disconnect =
        |flag| keyed.target.ask(format!("host disconnect {NQN} {HOST} {flag}")).succeeds().text();
    for _ in 0..2 {
        let ((mut admin, id), data) = (keyed.admin(), [1; 512]);
        let (mut queue, _) = keyed.connect(id, 1);
        prove(&mut queue, &keyed.keys).unwrap();
        assert!(disconnect("--dry-run").contains(HOST));
        assert_eq!(queue.write(0, &data).code(), 0x20);
        assert!(disconnect("").contains(HOST));
        assert!(admin.next_reply().is_none() && queue.next_reply().is_none());
    }
    assert_eq!(disconnect(""), "");
    assert!(other.status().ready());
    keyed.target.ask(format!("host disconnect {NQN} nobody")).fails().says(&["there is no host"]);
}

#[test]
fn a_key_file_that_is_of_no_use_shuts_out_only_its_host_and_no_key_is_ever_shown() {
    let mut keyed = KeyedTarget::start();
    let text = keyed.keys.host.current.reveal();
    keyed.scratch.private_file("host", &text[..text.len() - 9]);
    let mut shown = vec![
        keyed.target.ask("reload").fails().says(&[HOST, "damaged"]),
        farblockd("check --config").arg(keyed.target.config_file()).fails().says(&["damaged"]),
        keyed
            .target
            .ask(format!("host add {NQN} {HOST} --dhchap-key-file {text}"))
            .output()
            .exited(2)
            .says(&["an argument holds a key"]),
        keyed.target.ask(format!("host add {NQN} {HOST} {text}")).output().exited(2),
        farblockd("check --config")
            .arg(keyed.scratch.file("bad.toml", format!("user = {text}")))
            .fails(),
    ];
    keyed.admin();
    shown.push(keyed.target.stop());
    keyed.target.restart();
    shown.push(keyed.target.ask("status").succeeds());
    assert!(shown.last().unwrap().text().contains("LOCKED OUT"));
    let refusal = raw::Host::new(keyed.target.tcp()).try_connect(ANY_CONTROLLER, 0, 32).1;
    assert_eq!(refusal.completion.status().into_bits(), 0x181, "Linux tries again without DNR");
    raw::Host { name: OTHER_HOST.into(), ..raw::Host::new(keyed.target.tcp()) }.connect();

    // As Windows would save it, and open to all.
    let utf16 =
        format!("\u{feff}{text}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let file = keyed.scratch.private_file("host", utf16);
    for mode in [0o644, 0o602] {
        fs::set_permissions(&file, PermissionsExt::from_mode(mode)).unwrap();
        let check = farblockd("check --config").arg(keyed.target.config_file());
        shown.push(check.fails().says(&["everyone can", &file, "chmod 600"]));
        shown.push(keyed.target.ask("reload").succeeds().says(&["cannot connect", "everyone can"]));
        assert_eq!(
            raw::Host::new(keyed.target.tcp()).try_connect(ANY_CONTROLLER, 0, 32).1.code(),
            0x181
        );
    }
    fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
    shown.push(keyed.target.ask("reload").succeeds().says(&["others can read", &file]));
    keyed.admin();
    shown.extend([keyed.target.ask("status --json").succeeds(), keyed.target.stop()]);
    for output in shown
        .iter()
        .map(|it| it.text() + &it.stderr)
        .chain([fs::read_to_string(keyed.target.config_file()).unwrap()])
    {
        assert!(!output.contains(&text[10..20]), "{output}");
    }
}

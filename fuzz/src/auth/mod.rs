//! Authentication messages, key text and TLS identities. Nothing that was made without the key may be accepted.
//!
//! An impostor has what a real one could have: another key, a recording of an honest exchange, and
//! whatever it has just been sent. It plays a host before the real target, or a controller before
//! the host's side of an exchange.

mod host;

use std::fs;

use farblock_fabric::key_file;
use farblock_nvme::KeySet;
use farblock_nvme::auth::{ControllerExchange, Group, Hash, HostExchange, Key, Keys, Names, Terms};
use farblock_nvme::tls::{Form, Identity, TlsKey};
use farblock_sim::NQN;
use zerocopy::{FromBytes, IntoBytes};

use crate::script::{self, Step};
use crate::stage::HOST;

/// The host's key, the controller's, and one that is neither. They guard nothing but this test.
const KEYS: [&str; 3] = [
    "DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:",
    "DHHC-1:02:QEFCQ0RFRkdISUpLTE1OT1BRUlNUVVZXWFlaW1xdXl9gYWJjZGVmZ2hpamtsbW5voBXMjQ==:",
    "DHHC-1:03:gIGCg4SFhoeIiYqLjI2Oj5CRkpOUlZaXmJmam5ydnp+goaKjpKWmp6ipqqusra6vsLGys7S1tre4ubq7vL2+v6rfDIU=:",
];

// What an input is, by bits 2 and 3 of its setting.
const FALSE_HOST: u8 = 0;
const FALSE_CONTROLLER: u8 = 2 << 2;
const KEY_TEXT: u8 = 3 << 2;

/// With all of these in the setting, the group is not the null one. That is slow, so it is rare.
const WITH_GROUP: u8 = 0xf0;

// Where a message comes from, by the lowest two bits of a step's `how`.
const OWN: u8 = 0;
const RECORDED: u8 = 1;
const ECHOED: u8 = 2;

// What is then done to it, by the next bits.
const PATCHED: u8 = 4;
const RESIZED: u8 = 8;

/// Plays one input, and gives the causes for which it was refused, or `accepted`.
pub fn run(input: &[u8]) -> Vec<String> {
    let (setting, steps) = script::read(input);
    let has_group = setting & WITH_GROUP == WITH_GROUP;
    let groups = vec![if has_group { Group::Ffdhe2048 } else { Group::Null }];
    let (terms, most) = (Terms { groups, ..Terms::default() }, if has_group { 5 } else { 40 });
    let steps = &steps[..steps.len().min(most)];
    match setting & 0b1100 {
        KEY_TEXT => key_text(steps.as_bytes()),
        FALSE_CONTROLLER => false_controller(steps, &terms),
        _ => host::run(setting, steps, terms),
    }
}

fn names() -> Names {
    Names { host: HOST.parse().unwrap(), subsystem: NQN.parse().unwrap() }
}

/// Those of [`KEYS`] with these indices.
fn keys(host: usize, controller: Option<usize>) -> Keys {
    let key = |index: usize| KEYS[index].parse().unwrap();
    Keys::new(key(host), controller.map(key))
}

/// The message of a step. `own` is what the impostor's side of the exchange would send.
fn compose(step: &Step, own: Option<Vec<u8>>, recording: &[Vec<u8>], heard: &[u8]) -> Vec<u8> {
    let mut message = match step.how % 4 {
        OWN => own.unwrap_or_default(),
        RECORDED => recording[usize::from(step.who / 4) % recording.len()].clone(),
        ECHOED => heard.into(),
        _ => step.body.into(),
    };
    if step.how & RESIZED != 0 {
        let bytes = u16::from_le_bytes([step.body[32], step.body[33]]);
        message.resize(usize::from(bytes % 9000), step.body[34]);
    }
    if step.how & PATCHED != 0 {
        step.patch(&mut message);
    }
    message
}

/// All five messages of a mutual exchange, in the null group.
fn record() -> Vec<Vec<u8>> {
    let (keys, terms) = (keys(0, Some(1)), Terms { groups: vec![Group::Null], ..Terms::default() });
    let mut host = HostExchange::new(names(), keys.clone(), terms.clone(), 1);
    let mut controller = ControllerExchange::default();
    let mut answer = |message: &[u8]| controller.advance(message, &names(), &keys, &terms).unwrap();
    let negotiate = host.negotiate();
    let challenge = answer(&negotiate).answer.unwrap();
    let reply = host.reply(&challenge).unwrap();
    let success = answer(&reply).answer.unwrap();
    let last = host.confirm(&success).unwrap().unwrap();
    vec![negotiate, challenge, reply, success, last]
}

/// The impostor knows the host's key, as another target might, but not the controller's. Steps of
/// an even kind are its Challenge, and the others its Success1.
fn false_controller(steps: &[Step], terms: &Terms) -> Vec<String> {
    let mut host = HostExchange::new(names(), keys(0, Some(1)), terms.clone(), 1);
    let (mut impostor, recording) = (ControllerExchange::default(), record());
    let (mut heard, mut causes) = (host.negotiate(), Vec::new());
    for step in steps {
        let its_keys = keys(0, [Some(2), Some(0), None][usize::from(step.who % 4 % 3)]);
        let own = impostor.advance(&heard, &names(), &its_keys, terms).ok();
        let message = compose(step, own.and_then(|it| it.answer), &recording, &heard);
        let outcome = match step.kind % 2 {
            0 => host.reply(&message).map(|reply| heard = reply),
            _ => host.confirm(&message).map(|_| panic!("a controller has passed without its key")),
        };
        if let Err(failure) = outcome {
            causes.push(failure.to_string());
            heard = host.failure(failure).unwrap_or_else(|| host.negotiate());
        }
    }
    causes
}

/// Text is a key only if that key is written so, and no refusal repeats it.
fn key_text(bytes: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(bytes);
    _ = (text.parse::<Hash>(), text.parse::<Group>());
    if let Some(identity) = Identity::parse(bytes.split(|&byte| byte == 0).next().unwrap_or(bytes))
    {
        assert!(bytes.starts_with(identity.to_string().as_bytes()));
        let key = TlsKey::generate(identity.hash);
        let derived = Form::ALL.map(|form| key.psk(&identity.names, form));
        assert!(derived[0].is_some(), "an identity of version 1 has room for any names");
    }
    let tls = text.trim_end_matches('\0').parse::<KeySet<TlsKey>>();
    for key in tls.iter().flat_map(KeySet::iter) {
        assert!(text.contains(key.reveal().trim_end_matches(':')) && Key::is_in(&text));
    }
    let parsed = text.parse::<Key>();
    if let Ok(key) = &parsed {
        assert_eq!(key.reveal().trim_end_matches(':'), text.trim().trim_end_matches(':'));
        assert!(Key::is_in(&text) && !format!("{key:?}").contains(&key.reveal()[10..20]));
    }
    let file = tempfile::Builder::new().suffix(".key").tempfile().unwrap();
    fs::write(&file, bytes).unwrap();
    vec![match key_file::read::<Key>(file.path()) {
        Ok(read) => {
            assert!(parsed.is_err() || parsed.as_ref() == Ok(&read.keys.current));
            "accepted".into()
        }
        Err(error) => {
            let message = error.to_string();
            assert!(parsed.is_err(), "a key is refused in a file: {message}");
            let cause = message.rsplit_once(".key: ").expect("it names the file").1;
            let is_repeated = |word: &str| word.len() > 32 && cause.contains(word);
            assert!(!text.split([':', ' ']).any(is_repeated), "{message}");
            cause.into()
        }
    }]
}

/// The inputs that the fuzzer starts from.
pub fn seeds() -> Vec<Vec<u8>> {
    let text = |bytes: &[u8]| {
        let mut bytes = bytes.to_vec();
        bytes.resize(bytes.len().next_multiple_of(size_of::<Step>()), 0);
        script::write(KEY_TEXT, <[Step]>::ref_from_bytes(&bytes).unwrap())
    };
    let wide = format!("\u{feff}{}\r\n", KEYS[0]).encode_utf16().collect::<Vec<_>>();
    let mut seeds = KEYS.map(|key| text(key.as_bytes())).to_vec();
    seeds.extend([wide.as_bytes(), b"NVMeTLSkey-1:01:", b"hmac(sha256)", b"ffdhe2048"].map(text));
    let tls = "NVMeTLSkey-1:01:q6urq6urq6urq6urq6urq6urq6urq6urq6urq6urq6sIy4rZ:";
    let identities = [format!("NVMe0R01 {HOST} {NQN}"), format!("NVMe1G02 {HOST} {NQN} AAAA")];
    let rotations = [KEYS[..2].join("\n"), KEYS.join("\n"), format!("{tls}\r\n{tls}")];
    seeds.extend(identities.iter().chain(&rotations).map(|it| text(it.as_bytes())));
    for (setting, first, second) in [
        (0, (0, OWN), (0, OWN)),
        (0, (0, OWN), (2, OWN)),
        (0, (4, RECORDED), (12, RECORDED)),
        (0, (0, OWN), (0, ECHOED | PATCHED)),
        (WITH_GROUP, (0, OWN), (0, OWN)),
    ] {
        let step = |kind, (who, how)| Step::new(kind, who, how).number(1).body(&[3]);
        seeds.push(script::write(FALSE_CONTROLLER | setting, &[step(0, first), step(1, second)]));
    }
    seeds.extend(host::seeds());
    seeds
}

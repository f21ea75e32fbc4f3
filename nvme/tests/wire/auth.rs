//! DH-HMAC-CHAP's keys and messages. The guest's tests hold both sides against Linux.

use farblock_nvme::KeySet;
use farblock_nvme::auth::{
    Concatenation, ControllerExchange, Failure, Group, Hash, HostExchange, Key, KeyError, Keys,
    Names, Reason, Terms,
};
use farblock_nvme::tls::Psk;
use proptest::prelude::*;

/// The bytes 0 to 31, encoded by Python's base64 and zlib.
const KEY: &str = "DHHC-1:02:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:";

fn names() -> Names {
    Names { host: "host".parse().unwrap(), subsystem: "subsystem".parse().unwrap() }
}

fn keys(is_mutual: bool) -> Keys {
    Keys::new(KEY.parse().unwrap(), is_mutual.then(|| Key::generate(None)))
}

fn only(hash: Hash, group: Group) -> Terms {
    Terms { hashes: vec![hash], groups: vec![group] }
}

/// Runs an exchange, in which `alter` sees each message with its number.
fn exchange(
    (host, controller): (&Keys, &Keys),
    terms: &Terms,
    mut alter: impl FnMut(usize, &mut Vec<u8>),
) -> Result<(), (&'static str, Failure)> {
    let mut ours = HostExchange::new(names(), host.clone(), Terms::default(), 9);
    let mut theirs = ControllerExchange::default();
    let mut send = |number, mut message| {
        alter(number, &mut message);
        let progress = theirs
            .advance(&message, &names(), controller, terms)
            .map_err(|it| ("controller", it))?;
        let mut answer = progress.answer.unwrap_or_default();
        alter(number + 1, &mut answer);
        Ok((answer, progress.is_complete))
    };
    let (challenge, is_complete) = send(0, ours.negotiate())?;
    assert!(!is_complete);
    let (success, mut is_complete) = send(2, ours.reply(&challenge).map_err(|it| ("host", it))?)?;
    if let Some(last) = ours.confirm(&success).map_err(|it| ("host", it))? {
        is_complete = send(4, last)?.1;
    }
    is_complete.then_some(()).ok_or(("controller", Failure::OutOfTurn))
}

#[test]
fn a_reply_has_the_proof_that_pythons_hmac_gives() {
    let mut host = HostExchange::new(names(), keys(false), Terms::default(), 0x0506);
    let challenge = [&[1, 1, 0, 0, 6, 5, 32, 0, 1, 0, 0, 0, 4, 3, 2, 1][..], &[7; 32]].concat();
    let proof = [
        172, 245, 188, 209, 134, 162, 52, 235, 95, 171, 216, 181, 133, 189, 162, 188, 110, 193,
        147, 243, 151, 15, 89, 244, 151, 185, 144, 64, 185, 231, 252, 82,
    ];
    let expected =
        [&[1, 2, 0, 0, 6, 5, 32, 0, 0, 0, 0, 0, 0, 0, 0, 0][..], &proof, &[0; 32]].concat();
    assert_eq!(host.reply(&challenge), Ok(expected));
}

#[test]
fn every_hash_and_group_works_one_way_and_mutually() {
    for (&hash, &group) in Hash::ALL.iter().cycle().zip(Group::ALL) {
        for keys in [keys(false), keys(true)] {
            assert_eq!(
                exchange((&keys, &keys), &only(hash, group), |_, _| ()),
                Ok(()),
                "{hash} {group}"
            );
        }
        assert_eq!((hash.to_string().parse(), group.to_string().parse()), (Ok(hash), Ok(group)));
    }
}

#[test]
fn each_side_finds_a_key_that_is_wrong_or_missing() {
    let (right, other) = (keys(true), Key::generate(None));
    let with = |controller: Keys| exchange((&right, &controller), &Terms::default(), |_, _| ());
    assert_eq!(
        with(Keys { host: other.into(), ..right.clone() }),
        Err(("controller", Failure::WrongKey))
    );
    assert_eq!(with(keys(true)), Err(("host", Failure::WrongKey)));
    assert_eq!(with(keys(false)), Err(("controller", Failure::NoControllerKey)));
    let unproved = exchange((&right, &right), &Terms::default(), |number, it| {
        if number == 3 {
            it[8] = 0;
        }
    });
    assert_eq!(unproved, Err(("host", Failure::NoControllerKey)));
}

#[test]
fn a_controller_tells_the_host_that_nothing_is_common() {
    let mut host = HostExchange::new(names(), keys(false), only(Hash::Sha256, Group::Null), 3);
    for (terms, reason) in [
        (only(Hash::Sha512, Group::Null), Reason::HASH),
        (only(Hash::Sha256, Group::Ffdhe3072), Reason::GROUP),
    ] {
        let mut controller = ControllerExchange::default();
        let failure =
            controller.advance(&host.negotiate(), &names(), &keys(false), &terms).unwrap_err();
        let message = controller.failure(failure).unwrap();
        assert_eq!(message, [0, 0xf1, 0, 0, 3, 0, 1, reason.0]);
        assert_eq!(host.reply(&message), Err(Failure::Refused(reason)));
    }
}

#[test]
fn a_public_value_of_small_order_is_refused() {
    let (keys, terms) = (keys(false), only(Hash::Sha256, Group::Ffdhe2048));
    let hex =
        String::from_iter(include_str!("../../src/auth/primes/ffdhe2048.hex").split_whitespace());
    let prime =
        Vec::from_iter((0..256).map(|at| u8::from_str_radix(&hex[2 * at..][..2], 16).unwrap()));
    let ending = |start: &[u8], last| [&start[..255], &[last]].concat();
    for value in [vec![0; 256], ending(&[0; 256], 1), ending(&prime, 0xfe), prime, vec![0xff; 256]]
    {
        for (altered, side) in [(1, "host"), (2, "controller")] {
            let outcome = exchange((&keys, &keys), &terms, |number, it| {
                if number == altered {
                    it.splice(it.len() - 256.., value.clone());
                }
            });
            assert_eq!(outcome, Err((side, Failure::Malformed)));
        }
    }
}

#[test]
fn a_reply_is_good_for_one_challenge() {
    let (keys, terms, mut heard) = (keys(false), only(Hash::Sha256, Group::Null), None);
    let mut replay = |number, it: &mut Vec<u8>| {
        if number == 2 {
            *it = heard.get_or_insert(it.clone()).clone();
        }
    };
    assert_eq!(exchange((&keys, &keys), &terms, &mut replay), Ok(()));
    assert_eq!(
        exchange((&keys, &keys), &terms, &mut replay),
        Err(("controller", Failure::WrongKey))
    );
}

#[test]
fn a_key_reads_back_and_shows_itself_only_when_asked() {
    let key: Key = format!(" {KEY}\r\n").parse().unwrap();
    assert_eq!((key.reveal().as_str(), format!("{key:?}").as_str()), (KEY, "Key { .. }"));
    for transformation in Hash::ALL.iter().copied().map(Some).chain([None]) {
        let key = Key::generate(transformation);
        assert_eq!(key.reveal().parse(), Ok(key.clone()));
        assert_ne!(key, Key::generate(transformation));
    }
    for (text, error) in [
        (KEY.replace("AAEC", "AAED"), KeyError::Damaged),
        (KEY[..50].into(), KeyError::Damaged),
        (KEY.replace(":02:", ":04:"), KeyError::NotAKey),
        (format!("{KEY}\n{KEY}"), KeyError::NotAKey),
        (KEY.replace("DHHC", "NVMeTLSkey"), KeyError::Tls),
    ] {
        assert_eq!(text.parse::<Key>(), Err(error));
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2048))]

    #[test]
    fn no_damage_to_a_message_lets_a_wrong_key_pass(altered in 0..4usize, at in 0..96usize, byte: u8, cut: bool, is_host: bool) {
        let (host, mut controller) = (keys(true), keys(true));
        if is_host {
            controller = Keys { host: Key::generate(None).into(), ..host.clone() };
        }
        let outcome = exchange((&host, &controller), &only(Hash::Sha256, Group::Null), |number, it| {
            match it.get_mut(at).filter(|_| number == altered) {
                Some(_) if cut => it.truncate(at),
                Some(place) => *place = byte,
                None => {}
            }
        });
        prop_assert!(outcome.is_err());
    }
}

/// The keys that a host and a controller end up with, after secure concatenation.
fn concatenate(keys: &Keys, terms: &Terms, takes: Concatenation) -> Result<[Psk; 2], Failure> {
    let mut host = HostExchange::new(names(), keys.clone(), Terms::default(), 9).concatenating();
    let mut controller = ControllerExchange::new(takes);
    let mut send = |message: &[u8]| controller.advance(message, &names(), keys, terms);
    let challenge = send(&host.negotiate())?.answer.unwrap();
    let success = send(&host.reply(&challenge)?)?;
    let last = host.confirm(&success.answer.unwrap())?;
    assert_eq!((last.is_some(), success.is_complete), (keys.controller.is_some(), last.is_none()));
    Ok([host.psk(), controller.proved().unwrap().1.as_ref()].map(|psk| psk.unwrap().clone()))
}

#[test]
fn secure_concatenation_gives_both_sides_one_new_key_and_needs_a_group() {
    let required = |keys, terms| concatenate(keys, terms, Concatenation::Required);
    let (one_way, mutual, terms) = (&keys(false), &keys(true), &Terms::default());
    let ([a, b], [c, d]) = (required(one_way, terms).unwrap(), required(mutual, terms).unwrap());
    assert!(a == b && c == d && a.secret() != c.secret());
    assert!(a.identity.to_string().starts_with("NVMe1G01 host subsystem "));
    let unfit = [only(Hash::Sha256, Group::Null), only(Hash::Sha512, Group::Ffdhe2048)];
    assert_eq!(
        unfit.each_ref().map(|it| required(one_way, it)),
        [Failure::Group, Failure::Hash].map(Err)
    );
    assert_eq!(concatenate(one_way, terms, Concatenation::Refused), Err(Failure::SecureChannel));

    let plain = HostExchange::new(names(), keys(false), Terms::default(), 9).negotiate();
    let outcome =
        ControllerExchange::new(Concatenation::Required).advance(&plain, &names(), one_way, terms);
    assert_eq!(outcome, Err(Failure::SecureChannel));
}

#[test]
fn a_controller_in_a_rotation_suits_hosts_with_the_old_keys_and_with_the_new() {
    let [old, new] = [(); 2].map(|()| Keys::new(Key::generate(None), Some(Key::generate(None))));
    let join = |new: &KeySet<Key>, old: &KeySet<Key>| KeySet {
        old: Some(old.current.clone()),
        ..new.clone()
    };
    let controller = new.controller.as_ref().zip(old.controller.as_ref()).map(|(a, b)| join(a, b));
    let both = Keys { host: join(&new.host, &old.host), controller };
    let terms = only(Hash::Sha256, Group::Null);
    for host in [&old, &new, &both] {
        assert_eq!(exchange((host, &both), &terms, |_, _| ()), Ok(()));
    }
    assert_eq!(exchange((&old, &new), &terms, |_, _| ()), Err(("controller", Failure::WrongKey)));
}

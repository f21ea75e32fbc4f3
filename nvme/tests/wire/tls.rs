//! TLS keys and their identities. The guest's tests hold the derived keys against Linux.

use farblock_nvme::auth::{Hash, Key, KeyError, Names};
use farblock_nvme::tls::{Form, Identity, TlsKey};
use farblock_nvme::{KeyKind, KeySet};
use proptest::prelude::*;

const KEY: &str = "NVMeTLSkey-1:01:q6urq6urq6urq6urq6urq6urq6urq6urq6urq6urq6sIy4rZ:";
const NAMES: &str = "nqn.2026-12.org.example:h nqn.2026-12.org.example:s";

fn names(host: &str, subsystem: &str) -> Names {
    Names { host: host.parse().unwrap(), subsystem: subsystem.parse().unwrap() }
}

#[test]
fn identities_have_the_digests_that_nvme_cli_gives_with_each_derivation() {
    let (key, (host, subsystem)) = (KEY.parse::<TlsKey>().unwrap(), NAMES.split_once(' ').unwrap());
    let keys = Form::ALL.map(|form| key.psk(&names(host, subsystem), form).unwrap());
    let expected = [
        format!("NVMe1R01 {NAMES} 8Hii+Yo/nBNCUct1HFzhU7uZR3+EqgB5fK8G4i1WCW0="),
        format!("NVMe1R01 {NAMES} aXOkn3/2qfuPFqTw/2nZMoev6v2PI/bS8RK2BYZsLgo="),
        format!("NVMe0R01 {NAMES}"),
        format!("NVMe0R01 {NAMES}"),
    ];
    assert_eq!(keys.each_ref().map(|psk| psk.identity.to_string()), expected);
    assert_ne!(keys[2].secret(), keys[3].secret());
}

#[test]
fn a_key_reads_back_and_shows_itself_only_when_asked() {
    let key: TlsKey = KEY.parse().unwrap();
    assert_eq!((key.reveal().as_str(), format!("{key:?}").as_str()), (KEY, "TlsKey { .. }"));
    let retained = KEY.replace(":01:", ":00:").parse().unwrap();
    for key in [TlsKey::generate(Hash::Sha256), TlsKey::generate(Hash::Sha384), retained] {
        assert_eq!(key.reveal().parse(), Ok(key.clone()));
        assert!(key.successor() != key && key.successor().reveal()[..16] == key.reveal()[..16]);
    }
    for (text, error) in [
        (KEY.replace("q6ur", "q6us"), KeyError::Damaged),
        (KEY.replace(":01:", ":02:"), KeyError::Damaged),
        (KEY.replace(":01:", ":03:"), KeyError::NotATlsKey),
        (Key::generate(None).reveal(), KeyError::Dhchap),
    ] {
        assert_eq!(text.parse::<TlsKey>(), Err(error));
    }
}

#[test]
fn a_file_has_the_new_key_above_the_old_and_no_third() {
    let (old, new) = (KEY.parse::<TlsKey>().unwrap(), TlsKey::generate(Hash::Sha384));
    let text = format!("\n{} \r\n\r\n\u{feff}{KEY}\r\n", new.reveal());
    assert_eq!(text.parse(), Ok(KeySet { current: new, old: Some(old.clone()) }));
    assert_eq!(format!("{KEY}\n{KEY}").parse(), Ok(KeySet::from(old)));
    assert_eq!((text + KEY).parse::<KeySet<TlsKey>>(), Err(KeyError::TooMany));
}

proptest! {
    #[test]
    fn an_identity_reads_back(
        host in "[a-m]{1,223}|nqn\\.a:[a-m]{1,9}( [a-m]{1,9}){0,3}",
        subsystem in "[a-m]{1,223}|nqn\\.a:[a-m]{1,9}( [a-m]{1,9}){0,3}",
        form in 0..4usize,
    ) {
        let key = TlsKey::generate(Hash::Sha384);
        match key.psk(&names(&host, &subsystem), Form::ALL[form]) {
            Some(psk) => prop_assert_eq!(Identity::parse(psk.identity.to_string().as_bytes()), Some(psk.identity)),
            None => prop_assert!(form == 2 && host.len() + subsystem.len() > 245),
        }
    }

    #[test]
    fn whatever_reads_as_an_identity_is_written_the_same(text in "NVMe[0-2][RGx]0[0-3]( [a-c .\u{feff}\0]{0,4}){0,4}") {
        if let Some(identity) = Identity::parse(text.as_bytes()) {
            prop_assert_eq!(identity.to_string(), text);
        }
    }
}

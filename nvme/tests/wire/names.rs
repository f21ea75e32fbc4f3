//! NQNs, and text in fields of fixed width.

use farblock_nvme::{Nqn, NqnError, Text};
use proptest::collection::vec;
use proptest::prelude::*;
use zerocopy::{IntoBytes, transmute};

fn text(limit: usize) -> impl Strategy<Value = String> {
    let character = prop_oneof![40 => proptest::char::range(' ', '~'), 1 => any::<char>()];
    vec(character, 0..limit).prop_map(String::from_iter)
}

#[test]
fn what_a_person_gives_must_be_one_visible_name() {
    for (text, error) in [
        ("a,b", NqnError::List),
        ("nqn.a,", NqnError::List),
        ("a b", NqnError::List),
        ("a;b", NqnError::List),
        ("nqn.a nqn.b", NqnError::List),
        ("nqn.a; nqn.b", NqnError::List),
        ("*", NqnError::Wildcard),
        ("nqn.2026-12.org.example:*", NqnError::Wildcard),
        ("nqn.a\u{200b}", NqnError::Invisible('\u{200b}')),
        ("nqn.\u{feff}a", NqnError::Invisible('\u{feff}')),
        ("\u{feff}", NqnError::Empty),
    ] {
        assert_eq!(Nqn::from_input(text), Err(error), "{text:?}");
    }
    for text in ["testnqn", "nqn.2026-12.org.example:rack 4", "nqn.2026-12.org.example:é"] {
        assert_eq!(Nqn::from_input(text).unwrap().as_str(), text);
    }
}

#[test]
fn a_peers_byte_order_mark_is_kept_and_shown() {
    let nqn = Nqn::from_wire(&Text::terminated("\u{feff}host")).unwrap();
    assert_eq!((nqn.as_str(), &*nqn.to_string()), ("\u{feff}host", "<byte-order mark>host"));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2048))]

    #[test]
    fn a_name_is_accepted_by_the_rules_and_then_survives_the_wire(text in text(240)) {
        let parsed = text.parse::<Nqn>();
        prop_assert_eq!(&format!("\u{feff}{text}").parse(), &parsed);
        let text = text.trim_start_matches('\u{feff}').to_owned();
        let plain = !text.contains(char::is_control) && text.trim() == text;
        prop_assert_eq!(parsed.is_ok(), plain && (1..=223).contains(&text.len()));
        if let Ok(nqn) = parsed {
            let field = nqn.to_wire();
            prop_assert_eq!(nqn.as_str(), &text);
            prop_assert!(field.as_bytes()[text.len()..].iter().all(|&byte| byte == 0));
            prop_assert_eq!(Nqn::from_wire(&field), Ok(nqn.clone()));
            prop_assert_eq!(Nqn::from_wire(&Text::spaced(&text)), Ok(nqn));
        }
    }

    #[test]
    fn a_name_from_a_peer_is_its_own_bytes_or_an_error(
        mut bytes in prop_oneof![vec(any::<u8>(), 0..=256), vec(0..0x7fu8, 0..40)],
    ) {
        bytes.resize(256, 0);
        let field: Text<256> = transmute!(<[u8; 256]>::try_from(&bytes[..]).unwrap());
        if let Ok(nqn) = Nqn::from_wire(&field) {
            let rest = bytes.strip_prefix(nqn.as_str().as_bytes()).unwrap();
            prop_assert!(rest.iter().take_while(|&&byte| byte != 0).all(|&byte| byte == b' '));
            prop_assert!(!nqn.as_str().contains(char::is_control));
        }
    }

    #[test]
    fn text_is_cut_between_characters_and_padded(text in vec(any::<char>(), 0..24)) {
        let text = String::from_iter(text);
        let mut kept = text.clone();
        while kept.len() > 20 {
            kept.pop();
        }
        for (field, padding) in [(Text::<20>::spaced(&text), b' '), (Text::terminated(&text), 0)] {
            let mut expected = kept.clone().into_bytes();
            expected.resize(20, padding);
            prop_assert_eq!(field.as_bytes(), expected);
        }
    }

    #[test]
    fn a_peers_text_never_shows_control_characters(bytes: [u8; 20]) {
        let field: Text<20> = transmute!(bytes);
        prop_assert!(!field.to_string().contains(char::is_control));
    }
}

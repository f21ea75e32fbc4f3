//! A key, and the one that it replaces while a rotation is under way.

use std::str::FromStr;

use crate::auth::{Key, KeyError};

/// What DH-HMAC-CHAP keys and TLS keys have in common.
pub trait KeyKind: FromStr<Err = KeyError> + Clone + PartialEq {
    /// The key as nvme-cli writes it.
    fn text(&self) -> String;

    /// A new random key with the same hash.
    fn successor(&self) -> Self;
}

/// The keys that count as one owner's. As text, each has a line, and the current one comes first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeySet<K> {
    /// The key to use wherever the peer has it.
    pub current: K,
    /// The key that some peers may still have in its place.
    pub old: Option<K>,
}

/// Where a key stands in a rotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyAge {
    /// It is the current key.
    Current,
    /// It is still accepted.
    Old,
    /// It is no longer accepted.
    Removed,
}

impl<K: KeyKind> KeySet<K> {
    /// The current key, and then the old one.
    pub fn iter(&self) -> impl Iterator<Item = &K> + Clone {
        std::iter::once(&self.current).chain(&self.old)
    }

    /// Where `key` stands among these.
    pub fn age_of(&self, key: &K) -> KeyAge {
        match self.iter().position(|own| own == key) {
            Some(0) => KeyAge::Current,
            Some(_) => KeyAge::Old,
            None => KeyAge::Removed,
        }
    }
}

impl<K> From<K> for KeySet<K> {
    fn from(current: K) -> Self {
        Self { current, old: None }
    }
}

impl<K: KeyKind> FromStr for KeySet<K> {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        // Files that are joined with `cat` keep their byte-order marks.
        let lines = text.split(['\n', '\r']).map(|line| line.trim_matches('\u{feff}').trim());
        let mut lines = lines.filter(|line| !line.is_empty());
        let current: K = lines.next().unwrap_or_default().parse()?;
        let old = lines.next().map(str::parse).transpose()?;
        match lines.next() {
            Some(line) if Key::is_in(line) => Err(KeyError::TooMany),
            Some(_) => Err(KeyError::Damaged),
            None => Ok(Self { old: old.filter(|old| *old != current), current }),
        }
    }
}

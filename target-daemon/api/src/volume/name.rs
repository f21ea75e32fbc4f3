//! The names of volumes, snapshots and pools.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MAX_CHARACTERS: usize = 63;

/// A volume, as in `db`, or one of its snapshots, as in `db@monday`. A volume sorts just before its
/// snapshots.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Name {
    volume: String,
    snapshot: Option<String>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{text:?} is not a name: {reason}")]
pub struct NameError {
    text: String,
    reason: &'static str,
}

/// Checks the name of a pool, or either half of a [`Name`].
pub fn check_word(text: &str) -> Result<String, NameError> {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "._-".contains(it);
    let starts_well = text.starts_with(|it: char| it.is_ascii_alphanumeric());
    if starts_well && text.len() <= MAX_CHARACTERS && text.chars().all(is_allowed) {
        return Ok(text.to_owned());
    }
    let reason = "give up to 63 ASCII letters, digits, dots, hyphens and underscores, and start \
                  with a letter or a digit";
    Err(NameError { text: text.chars().take(2 * MAX_CHARACTERS).collect(), reason })
}

impl Name {
    /// The volume itself, or the one that this is a snapshot of.
    pub fn volume(&self) -> Self {
        Self { volume: self.volume.clone(), snapshot: None }
    }

    /// The part after the `@`, if this names a snapshot.
    pub fn snapshot(&self) -> Option<&str> {
        self.snapshot.as_deref()
    }

    /// A snapshot of the same volume.
    pub fn at(&self, snapshot: &str) -> Result<Self, NameError> {
        Ok(Self { volume: self.volume.clone(), snapshot: Some(check_word(snapshot)?) })
    }

    pub fn is_snapshot_of(&self, volume: &Self) -> bool {
        self.snapshot.is_some() && self.volume == volume.volume
    }
}

impl FromStr for Name {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let (volume, snapshot) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        let volume = check_word(volume)?;
        if volume.bytes().all(|it| it.is_ascii_digit()) {
            let reason = "hosts would take a number for a namespace ID. Add a letter";
            return Err(NameError { text: volume, reason });
        }
        Ok(Self { volume, snapshot: snapshot.map(check_word).transpose()? })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.volume)?;
        self.snapshot.iter().try_for_each(|snapshot| write!(f, "@{snapshot}"))
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.to_string()
    }
}

impl TryFrom<String> for Name {
    type Error = NameError;

    fn try_from(text: String) -> Result<Self, NameError> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_name_is_safe_in_a_path_and_an_nqn_and_prints_as_it_was_typed(text in "[a1.@/: é-]{0,6}") {
            if let Ok(name) = text.parse::<Name>() {
                prop_assert_eq!(name.to_string(), &*text);
                prop_assert!(text.is_ascii() && !text.contains(['/', ':', ' ']));
                prop_assert!(text.starts_with(['a', '1']) && text.parse::<u64>().is_err());
            }
        }
    }
}

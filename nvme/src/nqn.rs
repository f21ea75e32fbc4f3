//! The names of hosts and subsystems.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::Text;

const BYTE_ORDER_MARK: char = '\u{feff}';

/// An NVMe Qualified Name.
///
/// Any printable text of at most 223 bytes is accepted, because Linux accepts names such as
/// `testnqn` and people use them. A byte-order mark before the text is no part of the name.
/// [`Nqn::from_input`] is stricter, for a name that a person is giving to something.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Nqn(Arc<str>);

/// Why some text is not an [`Nqn`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NqnError {
    /// It has no characters.
    #[error("an NQN cannot be empty. One looks like nqn.2026-12.org.example:name")]
    Empty,
    /// It has this many bytes.
    #[error("an NQN has at most {max} bytes, and this one has {0}. Shorten it", max = Nqn::MAX_BYTES)]
    TooLong(usize),
    /// It is not printable UTF-8.
    #[error("an NQN must be printable UTF-8. Remove the control characters")]
    Unprintable,
    /// It starts or ends with white space, which peers would disagree about.
    #[error("an NQN cannot start or end with a space. Remove the space")]
    Padded,
    /// It is a list of names.
    #[error("an NQN is one name, and this is a list. Give each name by itself")]
    List,
    /// It has a wildcard.
    #[error("an NQN is one name, and * matches no others. Give each name in full")]
    Wildcard,
    /// It has this character, which cannot be seen.
    #[error("this NQN has the invisible character U+{:04X}. Type it again", u32::from(*.0))]
    Invisible(char),
}

impl Nqn {
    /// The longest name, in bytes.
    pub const MAX_BYTES: usize = 223;

    const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";

    /// The well-known name of the discovery service.
    pub fn discovery() -> Self {
        Self(Self::DISCOVERY.into())
    }

    /// The standard name for something that has a UUID and no domain.
    pub fn from_uuid(uuid: impl fmt::Display) -> Result<Self, NqnError> {
        format!("nqn.2014-08.org.nvmexpress:uuid:{uuid}").parse()
    }

    /// Whether this is the well-known name of the discovery service.
    pub fn is_discovery(&self) -> bool {
        &*self.0 == Self::DISCOVERY
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Reads a name from its field in a structure.
    pub fn from_wire(field: &Text<256>) -> Result<Self, NqnError> {
        let text = str::from_utf8(field.bytes()).map_err(|_| NqnError::Unprintable)?;
        Self::exact(text.trim_end_matches(' '))
    }

    /// Reads a name that a person has given, and refuses what [`Nqn::check_input`] does.
    pub fn from_input(text: &str) -> Result<Self, NqnError> {
        let nqn: Self = text.parse()?;
        nqn.check_input().map(|()| nqn)
    }

    /// Refuses a legal name that cannot be what a person meant: a list, a pattern, or one that
    /// looks like another.
    pub fn check_input(&self) -> Result<(), NqnError> {
        let is_invisible = |&character: &char| {
            matches!(
                character,
                '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}'
                    | '\u{2060}'..='\u{2069}' | BYTE_ORDER_MARK
            )
        };
        let mut words = self.0.split(|it: char| it == ';' || it.is_whitespace());
        // The standard lets the part after the domain have spaces.
        let is_standard = words.next().is_some_and(|word| word.starts_with("nqn."));
        if let Some(character) = self.0.chars().find(is_invisible) {
            Err(NqnError::Invisible(character))
        } else if self.0.contains(',') || words.any(|word| !is_standard || word.starts_with("nqn."))
        {
            Err(NqnError::List)
        } else if self.0.contains('*') {
            Err(NqnError::Wildcard)
        } else {
            Ok(())
        }
    }

    /// The name as a field of a structure.
    pub fn to_wire(&self) -> Text<256> {
        Text::terminated(&self.0)
    }

    fn exact(text: &str) -> Result<Self, NqnError> {
        if text.is_empty() {
            Err(NqnError::Empty)
        } else if text.len() > Self::MAX_BYTES {
            Err(NqnError::TooLong(text.len()))
        } else if text.contains(char::is_control) {
            Err(NqnError::Unprintable)
        } else if text.trim() != text {
            Err(NqnError::Padded)
        } else {
            Ok(Self(text.into()))
        }
    }
}

impl FromStr for Nqn {
    type Err = NqnError;

    fn from_str(text: &str) -> Result<Self, NqnError> {
        Self::exact(text.trim_start_matches(BYTE_ORDER_MARK))
    }
}

impl fmt::Display for Nqn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Only a peer's name can have one, and the log must show why that is not the listed name.
        match self.0.strip_prefix(BYTE_ORDER_MARK) {
            Some(rest) => f.pad(&format!("<byte-order mark>{rest}")),
            None => f.pad(&self.0),
        }
    }
}

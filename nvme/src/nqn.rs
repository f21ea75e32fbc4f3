//! The names of hosts and subsystems.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::Text;

/// An NVMe Qualified Name.
///
/// Any printable text of at most 223 bytes is accepted, because Linux accepts names such as
/// `testnqn` and people use them.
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
        text.trim_end_matches(' ').parse()
    }

    /// The name as a field of a structure.
    pub fn to_wire(&self) -> Text<256> {
        Text::terminated(&self.0)
    }
}

impl FromStr for Nqn {
    type Err = NqnError;

    fn from_str(text: &str) -> Result<Self, NqnError> {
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

impl fmt::Display for Nqn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

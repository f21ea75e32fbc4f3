//! Text in fields of fixed width.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// A field of `N` bytes that holds text, padded with spaces or zeroes.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(transparent)]
pub struct Text<const N: usize>([u8; N]);

impl<const N: usize> Text<N> {
    /// `text` padded with spaces, as serial numbers and addresses are. Cut if it is too long.
    pub fn spaced(text: &str) -> Self {
        Self::padded(text, b' ')
    }

    /// `text` padded with zeroes, as NQNs are. Cut if it is too long.
    pub fn terminated(text: &str) -> Self {
        Self::padded(text, 0)
    }

    fn padded(text: &str, padding: u8) -> Self {
        let text = &text[..text.floor_char_boundary(N)];
        let mut field = [padding; N];
        field[..text.len()].copy_from_slice(text.as_bytes());
        Self(field)
    }

    /// The bytes before the first zero.
    pub fn bytes(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

/// Shows the text without its padding. A peer chose it, so control characters are replaced.
impl<const N: usize> fmt::Display for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = String::from_utf8_lossy(self.bytes());
        f.pad(&text.trim_matches(' ').replace(char::is_control, "\u{fffd}"))
    }
}

impl<const N: usize> fmt::Debug for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.to_string())
    }
}

//! DH-HMAC-CHAP's keys.

use std::fmt;
use std::str::FromStr;

use zeroize::Zeroizing;

use super::{Hash, Secret};
use crate::{KeyKind, Nqn, tls};

pub(crate) const PREFIX: &str = "DHHC-1:";

/// A DH-HMAC-CHAP key. It is compared in constant time, and only [`Key::reveal`] shows it.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    secret: Secret,
    transformation: Option<Hash>,
}

/// Why some text is not a key of the kind that is needed. It never repeats the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// It is something else.
    #[error(
        "a key is one line that starts with DHHC-1:00: to DHHC-1:03:. Make one with `farblock key generate`"
    )]
    NotAKey,
    /// It is something else, where a TLS key is needed.
    #[error(
        "a TLS key is one line that starts with NVMeTLSkey-1:00: to NVMeTLSkey-1:02:. Make one \
         with `farblock key generate --tls`"
    )]
    NotATlsKey,
    /// It is for TLS.
    #[error(
        "this is a TLS key. Give it as one, or make a key for DH-HMAC-CHAP with `farblock key \
         generate`"
    )]
    Tls,
    /// It is for DH-HMAC-CHAP.
    #[error(
        "this is a DH-HMAC-CHAP key. Give it as one, or make a key for TLS with `farblock key \
         generate --tls`"
    )]
    Dhchap,
    /// It has three keys or more.
    #[error("it has more than two keys. Keep the new key on the first line, and the old one below")]
    TooMany,
    /// Its encoding, length or checksum is wrong.
    #[error("the key is damaged or incomplete. Copy it again")]
    Damaged,
}

impl Key {
    /// A new random key. With a transformation, it is hashed with its owner's NQN before use, and
    /// is as long as that hash. Without, it has 32 bytes.
    pub fn generate(transformation: Option<Hash>) -> Self {
        Self { secret: Secret::random(transformation.map_or(32, Hash::bytes)), transformation }
    }

    /// Whether `text` may have a key of either kind in it, whole or damaged, and so must not be shown.
    pub fn is_in(text: &str) -> bool {
        let text = text.to_ascii_uppercase();
        text.contains(PREFIX) || text.contains(&tls::PREFIX.to_ascii_uppercase())
    }

    /// The key as nvme-cli writes it.
    pub fn reveal(&self) -> String {
        let id = self.transformation.map_or(0, |hash| hash as u8);
        format!("{PREFIX}{id:02}:{}", self.secret.encode())
    }

    /// What goes into the proofs of `owner`.
    pub(super) fn transformed(&self, owner: &Nqn) -> Zeroizing<Vec<u8>> {
        match self.transformation {
            Some(hash) => {
                hash.hmac(self.secret.bytes(), &[owner.as_str().as_bytes(), b"NVMe-over-Fabrics"])
            }
            None => self.secret.bytes().to_vec().into(),
        }
    }
}

impl FromStr for Key {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let text = text.trim();
        if text.starts_with("NVMeTLSkey-") {
            return Err(KeyError::Tls);
        }
        let fields = text.strip_prefix(PREFIX).and_then(|it| it.split_once(':'));
        let (id, encoded) = fields.ok_or(KeyError::NotAKey)?;
        let transformation = match id {
            _ if Self::is_in(encoded) => return Err(KeyError::NotAKey),
            "00" => None,
            "01" => Some(Hash::Sha256),
            "02" => Some(Hash::Sha384),
            "03" => Some(Hash::Sha512),
            _ => return Err(KeyError::NotAKey),
        };
        Ok(Self { secret: Secret::decode(encoded, &[32, 48, 64])?, transformation })
    }
}

impl KeyKind for Key {
    fn text(&self) -> String {
        self.reveal()
    }

    fn successor(&self) -> Self {
        Self { secret: Secret::random(self.secret.bytes().len()), ..*self }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

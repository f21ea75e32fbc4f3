//! Keys, and the text in which nvme-cli writes them.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use super::{Hash, random};
use crate::Nqn;

const PREFIX: &str = "DHHC-1:";

/// A DH-HMAC-CHAP key. It is compared in constant time, and only [`Key::reveal`] shows it.
#[derive(Clone)]
pub struct Key {
    secret: Arc<Zeroizing<Vec<u8>>>,
    transformation: Option<Hash>,
}

/// Why some text is not a [`Key`]. It never repeats the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// It is something else.
    #[error(
        "a key is one line that starts with DHHC-1:00: to DHHC-1:03:. Make one with `farblock key generate`"
    )]
    NotAKey,
    /// It is for TLS.
    #[error("this is a TLS key. Make one for DH-HMAC-CHAP with `farblock key generate`")]
    Tls,
    /// Its encoding, length or checksum is wrong.
    #[error("the key is damaged or incomplete. Copy it again")]
    Damaged,
}

impl Key {
    /// A new random key. With a transformation, it is hashed with its owner's NQN before use, and
    /// is as long as that hash. Without, it has 32 bytes.
    pub fn generate(transformation: Option<Hash>) -> Self {
        Self { secret: Arc::new(random(transformation.map_or(32, Hash::bytes))), transformation }
    }

    /// Whether `text` may have a key in it, whole or damaged, and so must not be shown.
    pub fn is_in(text: &str) -> bool {
        text.to_ascii_uppercase().contains(PREFIX)
    }

    /// The key as nvme-cli writes it.
    pub fn reveal(&self) -> String {
        let checksum = crc32fast::hash(&self.secret).to_le_bytes();
        let encoded = STANDARD.encode(Zeroizing::new([&self.secret[..], &checksum].concat()));
        format!("{PREFIX}{:02}:{encoded}:", self.transformation.map_or(0, |hash| hash as u8))
    }

    /// What goes into the proofs of `owner`.
    pub(super) fn transformed(&self, owner: &Nqn) -> Zeroizing<Vec<u8>> {
        match self.transformation {
            Some(hash) => {
                hash.hmac(&self.secret, &[owner.as_str().as_bytes(), b"NVMe-over-Fabrics"])
            }
            None => (*self.secret).clone(),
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
        let decoded = STANDARD.decode(encoded.strip_suffix(':').unwrap_or(encoded));
        let decoded = Zeroizing::new(decoded.map_err(|_| KeyError::Damaged)?);
        let (secret, checksum) = decoded.split_last_chunk().ok_or(KeyError::Damaged)?;
        let is_whole = [32, 48, 64].contains(&secret.len());
        if !is_whole || crc32fast::hash(secret).to_le_bytes() != *checksum {
            return Err(KeyError::Damaged);
        }
        Ok(Self { secret: Arc::new(secret.to_vec().into()), transformation })
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        bool::from(self.secret.ct_eq(&other.secret)) && self.transformation == other.transformation
    }
}

impl Eq for Key {}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

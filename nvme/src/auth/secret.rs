//! The bytes of a key of either kind, and the text in which nvme-cli writes them.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use super::{KeyError, random};

/// Bytes that are compared in constant time, and wiped when their last copy goes.
#[derive(Clone)]
pub(crate) struct Secret(Arc<Zeroizing<Vec<u8>>>);

impl Secret {
    pub fn random(bytes: usize) -> Self {
        random(bytes).into()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Base64 of the bytes and their CRC-32, and a colon.
    pub fn encode(&self) -> String {
        let checksum = crc32fast::hash(&self.0).to_le_bytes();
        STANDARD.encode(Zeroizing::new([self.bytes(), &checksum].concat())) + ":"
    }

    /// Reads what [`Secret::encode`] writes, if it has one of these lengths.
    pub fn decode(text: &str, lengths: &[usize]) -> Result<Self, KeyError> {
        let decoded = STANDARD.decode(text.strip_suffix(':').unwrap_or(text));
        let decoded = Zeroizing::new(decoded.map_err(|_| KeyError::Damaged)?);
        let (secret, checksum) = decoded.split_last_chunk().ok_or(KeyError::Damaged)?;
        if !lengths.contains(&secret.len()) || crc32fast::hash(secret).to_le_bytes() != *checksum {
            return Err(KeyError::Damaged);
        }
        Ok(Zeroizing::new(secret.to_vec()).into())
    }
}

impl From<Zeroizing<Vec<u8>>> for Secret {
    fn from(bytes: Zeroizing<Vec<u8>>) -> Self {
        Self(Arc::new(bytes))
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl Eq for Secret {}

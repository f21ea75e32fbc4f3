//! The hash functions.

use std::fmt;
use std::str::FromStr;

use hkdf::Hkdf;
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256, Sha384, Sha512};
use zeroize::Zeroizing;

use super::{UnknownName, by_name};

/// A hash function, for an exchange or for the transformation of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hash {
    /// SHA-256.
    Sha256 = 1,
    /// SHA-384.
    Sha384 = 2,
    /// SHA-512.
    Sha512 = 3,
}

impl Hash {
    /// All of them, the shortest first.
    pub const ALL: &[Self] = &[Self::Sha256, Self::Sha384, Self::Sha512];

    /// The length of its digest.
    pub fn bytes(self) -> usize {
        16 + 16 * self as usize
    }

    pub(super) fn digest(self, data: &[u8]) -> Zeroizing<Vec<u8>> {
        Zeroizing::new(match self {
            Self::Sha256 => Sha256::digest(data).to_vec(),
            Self::Sha384 => Sha384::digest(data).to_vec(),
            Self::Sha512 => Sha512::digest(data).to_vec(),
        })
    }

    pub(crate) fn hmac(self, key: &[u8], parts: &[&[u8]]) -> Zeroizing<Vec<u8>> {
        fn with<M: Mac + KeyInit>(key: &[u8], parts: &[&[u8]]) -> Vec<u8> {
            let mut mac = M::new_from_slice(key).expect("HMAC takes keys of any length");
            parts.iter().for_each(|part| mac.update(part));
            mac.finalize().into_bytes().to_vec()
        }
        Zeroizing::new(match self {
            Self::Sha256 => with::<Hmac<Sha256>>(key, parts),
            Self::Sha384 => with::<Hmac<Sha384>>(key, parts),
            Self::Sha512 => with::<Hmac<Sha512>>(key, parts),
        })
    }

    /// HKDF with no salt. It gives as many bytes as `key` has.
    pub(crate) fn hkdf(self, key: &[u8], info: &[u8]) -> Zeroizing<Vec<u8>> {
        let mut derived = Zeroizing::new(vec![0; key.len()]);
        let expanded = match self {
            Self::Sha256 => Hkdf::<Sha256>::new(None, key).expand(info, &mut derived),
            Self::Sha384 => Hkdf::<Sha384>::new(None, key).expand(info, &mut derived),
            Self::Sha512 => Hkdf::<Sha512>::new(None, key).expand(info, &mut derived),
        };
        expanded.expect("a key is far shorter than HKDF's limit");
        derived
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha{}", 8 * self.bytes())
    }
}

impl FromStr for Hash {
    type Err = UnknownName;

    /// Also takes `SHA-256`, and Linux's `hmac(sha256)`.
    fn from_str(name: &str) -> Result<Self, UnknownName> {
        let name = name.trim_start_matches("hmac(").trim_end_matches(')');
        by_name(Self::ALL, &name.replace('-', ""))
    }
}

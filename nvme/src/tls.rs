//! The pre-shared keys of NVMe/TCP's TLS 1.3, and the identities under which hosts offer them.
//!
//! An operator configures a [`TlsKey`]. From it and the host's NQN comes the retained key, and from
//! that and an [`Identity`] comes the [`Psk`] of one host for one subsystem. Peers differ in the
//! identity's version and in how they derive, which together are a [`Form`].

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use zeroize::Zeroizing;

use crate::auth::{self, Hash, Key, KeyError, Names, Secret};
use crate::{KeyKind, Nqn};

pub(crate) const PREFIX: &str = "NVMeTLSkey-1:";

/// A configured key for TLS. It is compared in constant time, and only [`TlsKey::reveal`] shows it.
#[derive(Clone, PartialEq, Eq)]
pub struct TlsKey {
    /// As long as the digest of its hash.
    secret: Secret,
    /// It is the retained key as it is, whichever host has it.
    is_retained: bool,
}

/// How HKDF-Expand-Label lays out its input. The two give different keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Derivation {
    /// As RFC 8446 has it: SPDK, and nvme-cli from 2.16.
    Standard,
    /// With a little-endian length and no length prefixes: nvme-cli before that, or with `--compat`.
    Compat,
}

/// One way from a key to a [`Psk`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    /// The identity is of version 1, which ends in a digest of the key, and not of version 0.
    pub has_digest: bool,
    /// How each key is derived from the one before.
    pub derivation: Derivation,
}

/// What a host calls the key that it offers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The key comes from secure concatenation, and not from a configured key.
    pub is_generated: bool,
    /// SHA-256 or SHA-384, which also decides the cipher suite.
    pub hash: Hash,
    /// For whom the key is.
    pub names: Names,
    /// In Base64. Version 0 has none.
    pub digest: Option<String>,
}

/// A key as TLS takes it.
#[derive(Clone, PartialEq, Eq)]
pub struct Psk {
    /// Its name.
    pub identity: Identity,
    secret: Secret,
}

impl TlsKey {
    /// A new random key. TLS has no cipher suite with SHA-512, so that is taken for SHA-384.
    pub fn generate(hash: Hash) -> Self {
        Self { secret: Secret::random(hash.bytes().min(Hash::Sha384.bytes())), is_retained: false }
    }

    /// SHA-256 or SHA-384.
    pub fn hash(&self) -> Hash {
        if self.secret.bytes().len() == Hash::Sha256.bytes() { Hash::Sha256 } else { Hash::Sha384 }
    }

    /// The key as nvme-cli writes it.
    pub fn reveal(&self) -> String {
        let id = if self.is_retained { 0 } else { self.hash() as u8 };
        format!("{PREFIX}{id:02}:{}", self.secret.encode())
    }

    /// What the host of `names` uses for that subsystem. `None` if the names are too long for this
    /// form: RFC 8446 has 255 bytes for an identity of version 0.
    pub fn psk(&self, names: &Names, Form { has_digest, derivation }: Form) -> Option<Psk> {
        let (hash, configured) = (self.hash(), self.secret.bytes());
        let retained = match self.is_retained {
            true => configured.to_vec().into(),
            false => derivation.expand(hash, configured, "HostNQN", names.host.as_str())?,
        };
        let digest = has_digest.then(|| digest(hash, &retained, names));
        let identity = Identity { is_generated: false, hash, names: names.clone(), digest };
        Psk::derive(&retained, identity, derivation)
    }
}

fn digest(hash: Hash, key: &[u8], Names { host, subsystem }: &Names) -> String {
    STANDARD.encode(hash.hmac(key, &[format!("{host} {subsystem} NVMe-over-Fabrics").as_bytes()]))
}

impl FromStr for TlsKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let text = text.trim();
        if text.starts_with(auth::key::PREFIX) {
            return Err(KeyError::Dhchap);
        }
        let fields = text.strip_prefix(PREFIX).and_then(|it| it.split_once(':'));
        let (id, encoded) = fields.ok_or(KeyError::NotATlsKey)?;
        let lengths: &[usize] = match id {
            _ if Key::is_in(encoded) => return Err(KeyError::NotATlsKey),
            "00" => &[32, 48],
            "01" => &[32],
            "02" => &[48],
            _ => return Err(KeyError::NotATlsKey),
        };
        Ok(Self { secret: Secret::decode(encoded, lengths)?, is_retained: id == "00" })
    }
}

impl KeyKind for TlsKey {
    fn text(&self) -> String {
        self.reveal()
    }

    fn successor(&self) -> Self {
        Self { is_retained: self.is_retained, ..Self::generate(self.hash()) }
    }
}

impl fmt::Debug for TlsKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TlsKey").finish_non_exhaustive()
    }
}

impl Derivation {
    fn expand(
        self,
        hash: Hash,
        key: &[u8],
        label: &str,
        context: &str,
    ) -> Option<Zeroizing<Vec<u8>>> {
        let (length, label) = (key.len() as u16, format!("tls13 {label}"));
        let (label, context) = (label.as_bytes(), context.as_bytes());
        let info = match self {
            Self::Standard => {
                let prefixes = ([label.len() as u8], [u8::try_from(context.len()).ok()?]);
                [&length.to_be_bytes()[..], &prefixes.0, label, &prefixes.1, context].concat()
            }
            Self::Compat => [&length.to_le_bytes(), label, context].concat(),
        };
        Some(hash.hkdf(key, &info))
    }
}

impl Form {
    /// All of them, the most common first.
    pub const ALL: [Self; 4] = [
        Self { has_digest: true, derivation: Derivation::Standard },
        Self { has_digest: true, derivation: Derivation::Compat },
        Self { has_digest: false, derivation: Derivation::Standard },
        Self { has_digest: false, derivation: Derivation::Compat },
    ];
}

impl Identity {
    /// Reads what a ClientHello offers. `None` if that is no identity of NVMe's.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (header, rest) = str::from_utf8(bytes).ok()?.strip_prefix("NVMe")?.split_once(' ')?;
        let &[version @ (b'0' | b'1'), kind @ (b'R' | b'G'), b'0', hash @ (b'1' | b'2')] =
            header.as_bytes()
        else {
            return None;
        };
        let (names, digest) = match version {
            b'0' => (rest, None),
            _ => rest.rsplit_once(' ').map(|(names, digest)| (names, Some(digest.into())))?,
        };
        // An NQN of the standard form may have spaces.
        let (host, subsystem) = names.split_at(names.find(" nqn.").or(names.rfind(' '))?);
        let name = |text: &str| text.parse::<Nqn>().ok().filter(|nqn| nqn.as_str() == text);
        Some(Self {
            is_generated: kind == b'G',
            hash: if hash == b'1' { Hash::Sha256 } else { Hash::Sha384 },
            names: Names { host: name(host)?, subsystem: name(&subsystem[1..])? },
            digest,
        })
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { is_generated, hash, names: Names { host, subsystem }, digest } = self;
        let (version, kind) = (u8::from(digest.is_some()), if *is_generated { 'G' } else { 'R' });
        write!(f, "NVMe{version}{kind}{:02} {host} {subsystem}", *hash as u8)?;
        digest.iter().try_for_each(|digest| write!(f, " {digest}"))
    }
}

impl Psk {
    /// From the key that a DH-HMAC-CHAP exchange has generated.
    pub(crate) fn generated(key: &[u8], hash: Hash, names: &Names) -> Self {
        let digest = Some(digest(hash, key, names));
        let identity = Identity { is_generated: true, hash, names: names.clone(), digest };
        Self::derive(key, identity, Derivation::Standard).expect("a digest is short")
    }

    fn derive(key: &[u8], identity: Identity, derivation: Derivation) -> Option<Self> {
        let context = match &identity.digest {
            Some(digest) => format!("{:02} {digest}", identity.hash as u8),
            None => identity.to_string(),
        };
        let secret = derivation.expand(identity.hash, key, "nvme-tls-psk", &context)?.into();
        Some(Self { identity, secret })
    }

    /// The bytes to give to the TLS library.
    pub fn secret(&self) -> &[u8] {
        self.secret.bytes()
    }
}

impl fmt::Debug for Psk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Psk").field("names", &self.identity.names).finish_non_exhaustive()
    }
}

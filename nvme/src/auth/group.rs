//! Diffie-Hellman in the groups of RFC 7919, whose primes are in `primes/`.

use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;

use crypto_bigint::modular::{BoxedMontyForm, BoxedMontyParams};
use crypto_bigint::{BoxedUint, Odd};
use zeroize::Zeroizing;

use super::{UnknownName, by_name, random};

/// A Diffie-Hellman group. With any but the null one, an eavesdropper cannot test guesses at a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Group {
    /// No Diffie-Hellman.
    Null = 0,
    /// 2048 bits.
    Ffdhe2048 = 1,
    /// 3072 bits.
    Ffdhe3072 = 2,
    /// 4096 bits.
    Ffdhe4096 = 3,
    /// 6144 bits.
    Ffdhe6144 = 4,
    /// 8192 bits.
    Ffdhe8192 = 5,
}

/// By each group's ID: its prime, and the bytes of an exponent, which are above the RFC's least.
const SIZES: [(&str, usize); 6] = [
    ("", 0),
    (include_str!("primes/ffdhe2048.hex"), 32),
    (include_str!("primes/ffdhe3072.hex"), 40),
    (include_str!("primes/ffdhe4096.hex"), 48),
    (include_str!("primes/ffdhe6144.hex"), 48),
    (include_str!("primes/ffdhe8192.hex"), 56),
];

impl Group {
    /// All of them: the cheapest first, and the null group last.
    pub const ALL: &[Self] = &[
        Self::Ffdhe2048,
        Self::Ffdhe3072,
        Self::Ffdhe4096,
        Self::Ffdhe6144,
        Self::Ffdhe8192,
        Self::Null,
    ];

    /// The length of its public values.
    pub(super) fn bytes(self) -> usize {
        [0, 256, 384, 512, 768, 1024][self as usize]
    }

    fn modulus(self) -> &'static BoxedMontyParams {
        static MODULI: [OnceLock<BoxedMontyParams>; 6] = [const { OnceLock::new() }; 6];
        MODULI[self as usize].get_or_init(|| {
            let hex = String::from_iter(SIZES[self as usize].0.split_whitespace());
            let prime = BoxedUint::from_be_hex(&hex, 8 * self.bytes() as u32).expect("it is hex");
            BoxedMontyParams::new_vartime(Odd::new(prime).expect("it is prime"))
        })
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            _ => write!(f, "ffdhe{}", 8 * self.bytes()),
        }
    }
}

impl FromStr for Group {
    type Err = UnknownName;

    fn from_str(name: &str) -> Result<Self, UnknownName> {
        by_name(Self::ALL, name)
    }
}

/// One side's secret, for one exchange. In the null group, it and all that it gives are empty.
pub(super) struct Exponent {
    group: Group,
    secret: Zeroizing<Vec<u8>>,
}

impl Exponent {
    pub(super) fn random(group: Group) -> Self {
        Self { group, secret: random(SIZES[group as usize].1) }
    }

    /// What to tell the other side.
    pub(super) fn public(&self) -> Vec<u8> {
        let mut generator = vec![0; self.group.bytes()];
        generator.last_mut().into_iter().for_each(|last| *last = 2);
        self.raise(&generator).expect("the generator is in the group").to_vec()
    }

    /// The secret that both sides have, from the other's public value. `None` if that has the
    /// wrong length, or would make it one that anyone can guess.
    pub(super) fn raise(&self, base: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
        if base.len() != self.group.bytes() {
            return None;
        } else if self.group == Group::Null {
            return Some(Zeroizing::default());
        }
        let number =
            |bytes: &[u8]| BoxedUint::from_be_slice_truncated(bytes, 8 * bytes.len() as u32);
        let (modulus, base, one) = (self.group.modulus(), number(base), BoxedUint::one());
        // The primes are safe ones, so only 1 and -1 have a small order.
        if base <= one || base >= modulus.modulus().wrapping_sub(&one) {
            return None;
        }
        let power = BoxedMontyForm::new(base, modulus).pow(&Zeroizing::new(number(&self.secret)));
        Some(Zeroizing::new(power.retrieve().to_be_bytes().into()))
    }
}

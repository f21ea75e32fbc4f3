//! The proof of a key, which both sides compute alike.

use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use super::{Failure, Hash, Key, Names, SecureChannel, random};
use crate::KeySet;
use crate::tls::Psk;

/// What one side asks the other to sign.
pub(super) struct Question {
    pub challenge: Vec<u8>,
    pub sequence: u32,
}

impl Question {
    pub(super) fn random(hash: Hash) -> Self {
        // Some hosts take sequence 0 to mean that there is no challenge.
        let sequence = u32::from_le_bytes(random(4)[..].try_into().expect("four bytes")).max(1);
        Self { challenge: random(hash.bytes()).to_vec(), sequence }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Prover {
    Host,
    Controller,
}

/// All that both sides of an exchange have agreed on.
pub(super) struct Agreement {
    pub names: Names,
    pub transaction: u16,
    pub hash: Hash,
    pub secure_channel: SecureChannel,
    /// From Diffie-Hellman. Empty in the null group.
    pub secret: Zeroizing<Vec<u8>>,
}

impl Agreement {
    pub(super) fn prove(&self, prover: Prover, key: &Key, question: &Question) -> Vec<u8> {
        let Self { names, transaction, hash, secure_channel, secret } = self;
        let (role, own, other) = match prover {
            Prover::Host => ("HostHost", &names.host, &names.subsystem),
            Prover::Controller => ("Controller", &names.subsystem, &names.host),
        };
        let challenge = match secret.is_empty() {
            true => question.challenge.clone().into(),
            false => hash.hmac(&hash.digest(secret), &[&question.challenge]),
        };
        let (sequence, transaction) = (question.sequence.to_le_bytes(), transaction.to_le_bytes());
        let tail = format!("{role}{own}\0{other}");
        let parts = [&challenge[..], &sequence, &transaction, &[secure_channel.0], tail.as_bytes()];
        hash.hmac(&key.transformed(own), &parts).to_vec()
    }

    /// The one of `keys` with which `proof` was made.
    pub(super) fn check<'a>(
        &self,
        prover: Prover,
        keys: &'a KeySet<Key>,
        question: &Question,
        proof: &[u8],
    ) -> Result<&'a Key, Failure> {
        let is_right = |key: &&Key| self.prove(prover, key, question).ct_eq(proof).into();
        keys.iter().find(is_right).ok_or(Failure::WrongKey)
    }

    /// The key for TLS, if the exchange is to generate one, from the controller's challenge and the
    /// host's.
    pub(super) fn psk(&self, challenges: [&[u8]; 2]) -> Option<Psk> {
        (self.secure_channel != SecureChannel::NONE).then(|| {
            let generated = self.hash.hmac(&self.hash.digest(&self.secret), &challenges);
            Psk::generated(&generated, self.hash, &self.names)
        })
    }
}

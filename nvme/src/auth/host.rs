//! The host's side of an exchange.

use zerocopy::IntoBytes;

use super::group::Exponent;
use super::messages::{self, Challenge, Negotiate, Offer, Reader, Reply, Success};
use super::proof::{Agreement, Prover, Question};
use super::{Failure, Keys, Names, SecureChannel, Terms};
use crate::tls::Psk;

/// The host's side of one exchange. It proves the current host key, and is mutual if there is a
/// controller key.
pub struct HostExchange {
    names: Names,
    keys: Keys,
    terms: Terms,
    transaction: u16,
    secure_channel: SecureChannel,
    psk: Option<Psk>,
    /// Once it has replied.
    asked: Option<(Agreement, Question)>,
}

impl HostExchange {
    /// `transaction` should differ from that of the queue's last exchange.
    pub fn new(names: Names, keys: Keys, terms: Terms, transaction: u16) -> Self {
        let secure_channel = SecureChannel::NONE;
        Self { names, keys, terms, transaction, secure_channel, psk: None, asked: None }
    }

    /// Makes it generate a key for TLS, which is secure concatenation.
    pub fn concatenating(self) -> Self {
        Self { secure_channel: SecureChannel::NEW_PSK, terms: self.terms.for_tls(), ..self }
    }

    /// The key that it has generated for TLS. Use it only after [`HostExchange::confirm`].
    pub fn psk(&self) -> Option<&Psk> {
        self.psk.as_ref()
    }

    /// The first message.
    pub fn negotiate(&self) -> Vec<u8> {
        let mut offer = Offer::default();
        offer.protocol = Offer::DH_HMAC_CHAP;
        let hashes = offer.hashes.iter_mut().zip(&self.terms.hashes);
        offer.hash_count = hashes.map(|(id, hash)| *id = *hash as u8).count() as u8;
        let groups = offer.groups.iter_mut().zip(&self.terms.groups);
        offer.group_count = groups.map(|(id, group)| *id = *group as u8).count() as u8;
        let fields = Negotiate { secure_channel: self.secure_channel, offers: 1 };
        let parts = [fields.as_bytes(), offer.as_bytes()];
        messages::write(messages::NEGOTIATE, self.transaction, &parts)
    }

    /// Answers the controller's challenge.
    pub fn reply(&mut self, challenge: &[u8]) -> Result<Vec<u8>, Failure> {
        let (transaction, Terms { hashes, groups }) = (self.transaction, &self.terms);
        let mut reader = Reader::open(challenge, messages::CHALLENGE, transaction)?;
        let fields: Challenge = reader.read()?;
        let &hash = hashes.iter().find(|&&it| it as u8 == fields.hash).ok_or(Failure::Hash)?;
        let &group = groups.iter().find(|&&it| it as u8 == fields.group).ok_or(Failure::Group)?;
        let exponent = Exponent::random(group);
        if usize::from(fields.hash_bytes) != hash.bytes() {
            return Err(Failure::Malformed);
        }
        let theirs = Question {
            challenge: reader.bytes(hash.bytes())?.into(),
            sequence: fields.sequence.get(),
        };
        let secret =
            exponent.raise(reader.bytes(fields.public_bytes.into())?).ok_or(Failure::Malformed)?;
        let (names, secure_channel) = (self.names.clone(), self.secure_channel);
        let agreement = Agreement { names, transaction, hash, secure_channel, secret };
        let proof = agreement.prove(Prover::Host, &self.keys.host.current, &theirs);
        let is_concatenated = secure_channel != SecureChannel::NONE;
        let own = match self.keys.controller {
            Some(_) => Question::random(hash),
            None if is_concatenated => Question { sequence: 0, ..Question::random(hash) },
            None => Question { challenge: vec![0; hash.bytes()], sequence: 0 },
        };
        let mut reply = Reply::default();
        (reply.hash_bytes, reply.public_bytes) = (fields.hash_bytes, fields.public_bytes);
        (reply.has_challenge, reply.sequence) =
            ((is_concatenated || self.keys.controller.is_some()).into(), own.sequence.into());
        let parts = [reply.as_bytes(), &proof, &own.challenge, &exponent.public()];
        let message = messages::write(messages::REPLY, transaction, &parts);
        self.psk = agreement.psk([&theirs.challenge, &own.challenge]);
        self.asked = Some((agreement, own));
        Ok(message)
    }

    /// Reads the controller's verdict and proof. Gives the last message, if there is one.
    pub fn confirm(&mut self, success: &[u8]) -> Result<Option<Vec<u8>>, Failure> {
        let mut reader = Reader::open(success, messages::SUCCESS_1, self.transaction)?;
        let (agreement, question) = self.asked.take().ok_or(Failure::OutOfTurn)?;
        let fields: Success = reader.read()?;
        let Some(keys) = &self.keys.controller else { return Ok(None) };
        if fields.has_proof == 0 {
            return Err(Failure::NoControllerKey);
        }
        let proof = reader.bytes(fields.hash_bytes.into())?;
        agreement.check(Prover::Controller, keys, &question, proof)?;
        Ok(Some(messages::write(messages::SUCCESS_2, self.transaction, &[&[0; 10]])))
    }

    /// The message that ends the exchange. `None` if the controller has ended it.
    pub fn failure(&self, failure: Failure) -> Option<Vec<u8>> {
        failure.message(messages::FAILURE_2, self.transaction)
    }
}

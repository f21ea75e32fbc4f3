//! The controller's side of an exchange.

use zerocopy::IntoBytes;

use super::group::Exponent;
use super::messages::{self, Challenge, Header, Negotiate, Offer, Reader, Reply, Success};
use super::proof::{Agreement, Prover, Question};
use super::{Failure, Group, Hash, Key, Keys, Names, SecureChannel, Terms};
use crate::tls::Psk;

/// The controller's side of one exchange.
#[derive(Default)]
pub struct ControllerExchange {
    transaction: u16,
    step: Step,
    chosen: Option<(Hash, Group)>,
    concatenation: Concatenation,
    secure_channel: SecureChannel,
    proved: Option<(Key, Option<Psk>)>,
}

/// Whether a controller lets an exchange generate a key for TLS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Concatenation {
    /// The queue cannot go on to TLS.
    #[default]
    Refused,
    /// The queue is in plain text, and the host must go on to TLS.
    Required,
    /// The queue has TLS, whose key the host may replace.
    Renewable,
}

/// What has last been sent. Any failure goes back to the start.
#[derive(Default)]
enum Step {
    #[default]
    Nothing,
    Challenge(Hash, Question, Exponent),
    Proof,
}

impl ControllerExchange {
    /// An exchange that has not begun.
    pub fn new(concatenation: Concatenation) -> Self {
        Self { concatenation, ..Self::default() }
    }

    /// Takes the host's next message, whichever is due.
    pub fn advance(
        &mut self,
        message: &[u8],
        names: &Names,
        keys: &Keys,
        terms: &Terms,
    ) -> Result<Progress, Failure> {
        match std::mem::take(&mut self.step) {
            Step::Nothing => self.challenge(message, terms),
            Step::Challenge(hash, question, exponent) => {
                self.verify(message, (hash, &question, &exponent), names, keys)
            }
            Step::Proof => {
                Reader::open(message, messages::SUCCESS_2, self.transaction)?;
                Ok(Progress { answer: None, is_complete: true })
            }
        }
    }

    /// The hash and the group, once it has challenged.
    pub fn chosen(&self) -> Option<(Hash, Group)> {
        self.chosen
    }

    /// The key that the host has proved, and the key for TLS if one has been generated.
    pub fn proved(&self) -> Option<&(Key, Option<Psk>)> {
        self.proved.as_ref()
    }

    /// The message that ends the exchange. `None` if the host has ended it.
    pub fn failure(&self, failure: Failure) -> Option<Vec<u8>> {
        failure.message(messages::FAILURE_1, self.transaction)
    }

    fn challenge(&mut self, negotiate: &[u8], terms: &Terms) -> Result<Progress, Failure> {
        self.transaction = Reader(negotiate).read::<Header>()?.transaction.get();
        let mut reader = Reader::open(negotiate, messages::NEGOTIATE, self.transaction)?;
        let fields: Negotiate = reader.read()?;
        let terms = match (self.concatenation, fields.secure_channel) {
            (Concatenation::Refused | Concatenation::Renewable, SecureChannel::NONE) => {
                terms.clone()
            }
            (Concatenation::Required, SecureChannel::NEW_PSK)
            | (Concatenation::Renewable, SecureChannel::REPLACE_PSK) => terms.clone().for_tls(),
            _ => return Err(Failure::SecureChannel),
        };
        self.secure_channel = fields.secure_channel;
        let offers: Vec<Offer> =
            (0..fields.offers).map(|_| reader.read()).collect::<Result<_, _>>()?;
        let offer =
            offers.iter().find(|it| it.protocol == Offer::DH_HMAC_CHAP).ok_or(Failure::Protocol)?;
        let hashes = offer.hashes.get(..offer.hash_count.into()).ok_or(Failure::Malformed)?;
        let groups = offer.groups.get(..offer.group_count.into()).ok_or(Failure::Malformed)?;
        let &hash =
            terms.hashes.iter().find(|&&it| hashes.contains(&(it as u8))).ok_or(Failure::Hash)?;
        let &group =
            terms.groups.iter().find(|&&it| groups.contains(&(it as u8))).ok_or(Failure::Group)?;
        let (question, exponent) = (Question::random(hash), Exponent::random(group));
        let mut fields = Challenge::default();
        (fields.hash, fields.hash_bytes) = (hash as u8, hash.bytes() as u8);
        (fields.group, fields.public_bytes) = (group as u8, (group.bytes() as u16).into());
        fields.sequence = question.sequence.into();
        let parts = [fields.as_bytes(), &question.challenge, &exponent.public()];
        let answer = Some(messages::write(messages::CHALLENGE, self.transaction, &parts));
        (self.step, self.chosen) = (Step::Challenge(hash, question, exponent), Some((hash, group)));
        Ok(Progress { answer, is_complete: false })
    }

    fn verify(
        &mut self,
        reply: &[u8],
        (hash, own, exponent): (Hash, &Question, &Exponent),
        names: &Names,
        keys: &Keys,
    ) -> Result<Progress, Failure> {
        let Self { transaction, secure_channel, .. } = *self;
        let mut reader = Reader::open(reply, messages::REPLY, transaction)?;
        let fields: Reply = reader.read()?;
        let (proof, challenge) = (reader.bytes(hash.bytes())?, reader.bytes(hash.bytes())?);
        let (has_challenge, is_concatenated) =
            (fields.has_challenge != 0, secure_channel != SecureChannel::NONE);
        // The key for TLS needs the host's challenge. With sequence 0, it asks for no proof.
        let is_mutual = has_challenge && !(is_concatenated && fields.sequence == 0);
        if usize::from(fields.hash_bytes) != hash.bytes()
            || has_challenge && challenge == own.challenge
            || is_concatenated && !has_challenge
        {
            return Err(Failure::Malformed);
        }
        let secret =
            exponent.raise(reader.bytes(fields.public_bytes.into())?).ok_or(Failure::Malformed)?;
        let agreement =
            Agreement { names: names.clone(), transaction, hash, secure_channel, secret };
        let host_key = agreement.check(Prover::Host, &keys.host, own, proof)?;
        let mut proof = Vec::new();
        if is_mutual {
            let own = keys.controller.as_ref().ok_or(Failure::NoControllerKey)?;
            // Only one key can be proved, and only a host's new key shows that it has the new ones.
            let has_new_keys = keys.host.old.is_some() && *host_key == keys.host.current;
            let key = own.old.as_ref().filter(|_| !has_new_keys).unwrap_or(&own.current);
            let theirs = Question { challenge: challenge.into(), sequence: fields.sequence.get() };
            (proof, self.step) = (agreement.prove(Prover::Controller, key, &theirs), Step::Proof);
        }
        self.proved = Some((host_key.clone(), agreement.psk([&own.challenge, challenge])));
        let mut success = Success::default();
        (success.hash_bytes, success.has_proof) = (fields.hash_bytes, is_mutual.into());
        let answer =
            Some(messages::write(messages::SUCCESS_1, transaction, &[success.as_bytes(), &proof]));
        Ok(Progress { answer, is_complete: !is_mutual })
    }
}

/// What has come of a message that was in order.
#[derive(Debug, PartialEq, Eq)]
pub struct Progress {
    /// What the host is to fetch next.
    pub answer: Option<Vec<u8>>,
    /// The host has proved its key, and owes no further message.
    pub is_complete: bool,
}

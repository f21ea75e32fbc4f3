//! The keys with which one controller's queues connect.

use std::sync::{Arc, Mutex};

use farblock_nvme::auth::Key;
use farblock_nvme::tls::{Psk, TlsKey};
use farblock_nvme::{KeyAge, KeySet};

use crate::types::Options;

/// What a controller's admin queue has got in with, and its I/O queues then use too.
#[derive(Clone, Default)]
pub(crate) struct Credentials {
    /// `None` in plain text.
    pub psk: Option<Psk>,
    /// The configured key that `psk` comes from, unless secure concatenation has generated that.
    pub tls_key: Option<TlsKey>,
    pub dhchap: DhchapChoice,
}

impl Credentials {
    /// Whether a new controller would first try a better key than this one has, by the key files as
    /// they were last read.
    pub fn are_outdated(&self, options: &Options) -> bool {
        let keys = options.keys();
        let dhchap = keys.host.zip(self.dhchap.0.lock().unwrap().chosen.clone());
        let tls = keys.tls.zip(self.tls_key.as_ref());
        dhchap.is_some_and(|(all, used)| all.0.last().age_of(&used) == KeyAge::Old)
            || tls.is_some_and(|(all, used)| all.source.last().age_of(used) == KeyAge::Old)
            || self.psk.is_none() && options.requires_tls()
    }
}

/// Which of the two DH-HMAC-CHAP keys of a rotation to prove. An exchange has room for only one.
#[derive(Clone, Default)]
pub(crate) struct DhchapChoice(Arc<Mutex<Choice>>);

#[derive(Default)]
struct Choice {
    chosen: Option<Key>,
    other: Option<Key>,
}

impl DhchapChoice {
    /// The key that was chosen before if it is still among `keys`, and otherwise the current one.
    pub fn choose(&self, keys: &KeySet<Key>) -> Key {
        let mut choice = self.0.lock().unwrap();
        let key = keys.iter().find(|&key| choice.chosen.as_ref() == Some(key));
        let key = key.unwrap_or(&keys.current);
        *choice =
            Choice { chosen: Some(key.clone()), other: keys.iter().find(|&it| it != key).cloned() };
        key.clone()
    }

    /// Goes over to the other key, after a refusal. False if there is none.
    pub fn switch(&self) -> bool {
        let mut choice = self.0.lock().unwrap();
        choice.other.take().map(|other| choice.chosen = Some(other)).is_some()
    }

    /// Goes back to the current key.
    pub fn reset(&self) {
        *self.0.lock().unwrap() = Choice::default();
    }
}

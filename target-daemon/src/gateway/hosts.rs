//! A pool's own copy of the hosts' definitions, which all of its gateways go by.
//!
//! Each gateway may have a `[[host]]` table for a host, and those may differ. So the copy remembers
//! what each gateway's table last said, and takes from it only the fields that have changed since.
//! An old table then never undoes what was done at another gateway.

use std::collections::BTreeMap;

use farblock_nvme::{KeyKind, KeySet};
use farblock_target_core::export::{Grant, HostKeys, Key, KeyError, Keys, TlsKey};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use uuid::Uuid;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
pub enum Field {
    #[strum(to_string = "name")]
    Name,
    #[strum(to_string = "groups")]
    Groups,
    #[strum(to_string = "key")]
    Dhchap,
    #[strum(to_string = "controller key")]
    Controller,
    #[strum(to_string = "TLS key")]
    Tls,
}

impl Field {
    pub const ALL: [Self; 5] =
        [Self::Name, Self::Groups, Self::Dhchap, Self::Controller, Self::Tls];

    const KEYS: [Self; 3] = [Self::Dhchap, Self::Controller, Self::Tls];

    /// The key of a `[[host]]` table that gives it.
    pub fn setting(self) -> &'static str {
        match self {
            Self::Name => "name",
            Self::Groups => "groups",
            Self::Dhchap => "dhchap_key_file",
            Self::Controller => "dhchap_controller_key_file",
            Self::Tls => "tls_key_file",
        }
    }
}

/// The fields that a host has. Groups and keys are lines.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, derive_more::Debug)]
#[debug("{:?}", _0.keys())]
pub struct Definition(BTreeMap<Field, String>);

/// What one gateway's file says of a host.
#[derive(Clone, Default, PartialEq)]
pub struct Table {
    pub own: Definition,
    /// The keys that the host has only in subsystems there. They protect a host that has no others.
    pub inherited: Definition,
}

/// A digest of each field of a [`Table`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Digests {
    own: BTreeMap<Field, u64>,
    inherited: BTreeMap<Field, u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SharedHost {
    /// `None` once the host has been deleted. The entry stays, so that a table that some gateway
    /// still has does not pass for a new one.
    pub definition: Option<Definition>,
    /// For each gateway that has a table, what that last said.
    seen: BTreeMap<Uuid, Digests>,
}

impl Definition {
    pub fn new(name: Option<&str>, groups: &[String], keys: &HostKeys) -> Self {
        fn lines<K: KeyKind>(keys: Option<&KeySet<K>>, reveal: fn(&K) -> String) -> String {
            Vec::from_iter(keys.into_iter().flat_map(KeySet::iter).map(reveal)).join("\n")
        }
        let dhchap = keys.dhchap.as_ref();
        let values = [
            name.unwrap_or_default().to_owned(),
            groups.join("\n"),
            lines(dhchap.map(|it| &it.host), Key::reveal),
            lines(dhchap.and_then(|it| it.controller.as_ref()), Key::reveal),
            lines(keys.tls.as_ref(), TlsKey::reveal),
        ];
        Self(Field::ALL.into_iter().zip(values).filter(|it| !it.1.is_empty()).collect())
    }

    pub fn name(&self) -> Option<&str> {
        self.0.get(&Field::Name).map(String::as_str)
    }

    pub fn groups(&self) -> Vec<String> {
        self.0
            .get(&Field::Groups)
            .into_iter()
            .flat_map(|it| it.lines())
            .map(str::to_owned)
            .collect()
    }

    /// What the host must prove, whatever this gateway's own tables say.
    pub fn grant(&self) -> Grant {
        let keys = self.keys();
        let suspended =
            keys.as_ref().err().map(|it| format!("its keys in Ceph cannot be read: {it}"));
        Grant { keys: keys.unwrap_or_default(), allow_no_key: true, suspended, ..Grant::default() }
    }

    fn keys(&self) -> Result<HostKeys, KeyError> {
        let parse = |field| self.0.get(&field).map(|it| it.parse()).transpose();
        let (host, controller) = (parse(Field::Dhchap)?, parse(Field::Controller)?);
        let tls = self.0.get(&Field::Tls).map(|it| it.parse()).transpose()?;
        Ok(HostKeys { dhchap: host.map(|host| Keys { host, controller }), tls })
    }

    /// The fields that differ in `new`, each with whether that has it.
    pub fn changes(&self, new: &Self) -> impl Iterator<Item = (Field, bool)> {
        let changed = Field::ALL.into_iter().filter(|it| self.0.get(it) != new.0.get(it));
        changed.map(|field| (field, new.0.contains_key(&field)))
    }

    fn digests(&self) -> BTreeMap<Field, u64> {
        let digest = |text| {
            u64::from_le_bytes(*Sha256::digest(text).first_chunk().expect("it has 32 bytes"))
        };
        self.0.iter().map(|(&field, text)| (field, digest(text))).collect()
    }

    fn set(&mut self, field: Field, value: Option<&String>) {
        self.0.remove(&field);
        self.0.extend(value.map(|it| (field, it.clone())));
    }
}

impl SharedHost {
    /// A host that is locked out.
    pub fn unreadable() -> Self {
        let definition = Definition([(Field::Dhchap, "unreadable".to_owned())].into());
        Self { definition: Some(definition), ..Self::default() }
    }

    /// A host that the pool has never known.
    pub fn new(gateway: Uuid, table: &Table) -> Self {
        let mut host = Self::default();
        host.merge(gateway, table, &Field::ALL);
        host
    }

    pub fn is_deleted(&self) -> bool {
        self.definition.is_none()
    }

    pub fn has_table_at(&self, gateway: Uuid) -> bool {
        self.seen.contains_key(&gateway)
    }

    /// Takes in a gateway's table. The fields that a call has `given` count even if they have not
    /// changed, and only a call brings a deleted host back.
    pub fn merge(&mut self, gateway: Uuid, table: &Table, given: &[Field]) {
        let now = Digests { own: table.own.digests(), inherited: table.inherited.digests() };
        let before = self.seen.insert(gateway, now.clone());
        if self.definition.is_none() && !given.is_empty() {
            let mut revived = table.own.clone();
            revived.set(Field::Groups, None);
            self.definition = Some(revived);
        }
        let Some(shared) = &mut self.definition else { return };
        for field in Field::ALL {
            let has_changed =
                before.as_ref().is_some_and(|it| it.own.get(&field) != now.own.get(&field));
            if has_changed || given.contains(&field) {
                shared.set(field, table.own.0.get(&field));
            }
        }

        // A key from here never leaves the host without one, and replaces only its own forerunner.
        let (held, first) = (shared.digests(), Some(&table.own).filter(|_| before.is_none()));
        for field in Field::KEYS {
            let kind = if field == Field::Controller { Field::Dhchap } else { field };
            let is_free = |it: &u64| {
                before.as_ref().is_some_and(|before| before.inherited.get(&kind) == Some(it))
            };
            let mut sources = first.into_iter().chain([&table.inherited]);
            if let Some(source) = sources
                .find(|it| it.0.contains_key(&kind))
                .filter(|_| held.get(&kind).is_none_or(is_free))
            {
                shared.set(field, source.0.get(&field));
            }
        }
    }

    /// A table that is taken out of a gateway's file takes its groups with it, but never a key.
    pub fn lose_table(&mut self, gateway: Uuid) {
        let had_groups =
            self.seen.remove(&gateway).is_some_and(|it| it.own.contains_key(&Field::Groups));
        if let Some(shared) = self.definition.as_mut().filter(|_| had_groups) {
            shared.set(Field::Groups, None);
        }
    }

    pub fn drop_name(&mut self) {
        self.definition.iter_mut().for_each(|it| it.set(Field::Name, None));
    }
}
